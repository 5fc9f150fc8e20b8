"""Tile seams, window grids, non-maximum suppression, detector metrics and field splits.

A seam is the boundary between two regions that are searched separately. A window is the part of a slide that one work
item searches. A field is one annotated image, and a split is the training, validation or test set.
"""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltline_core.geometry import compute_box_centres, compute_total_area_px2, intersect_rects, partition_covered_area
from meltline_core.schema.annotations import Annotations
from meltline_core.schema.slides import Slide, WindowGrid
from meltline_drivers.slides.format_registry import open_scenes
from meltline_imaging.boxes import compute_iou_matrix
from meltline_imaging.grain_segmentation import segment_grain
from meltline_imaging.nms import find_suppressor_indices
from meltline_models.detection.architectures import ARCHITECTURE_SPECS
from meltline_models.detection.dataset import AnnotatedField, select_field_split
from meltline_models.detection.detections import Detections
from meltline_models.detection.detector import Detector, TiledDetector
from meltline_models.detection.evaluation import DetectionRun
from meltline_models.detection.manifest import DetectorModel
from tests.helpers.simulated_slides import DETECTOR_NAME, UM_PER_PX

pytestmark = pytest.mark.unit


_sides = st.integers(1, 30)
rects = st.builds(
    lambda x, y, width, height: (x, y, x + width, y + height), st.integers(0, 30), st.integers(0, 30), _sides, _sides
)


def build_field(labelled_boxes=(), name=""):
    """Return a field of 100 × 100 pixels without an image. `labelled_boxes` holds (class name, box) pairs."""
    return AnnotatedField(name, None, (0, 0, 100, 100), (0, 0, 100, 100), 1.0, Annotations.from_boxes(labelled_boxes))


def test_grain_centred_on_seam_is_detected_once(get_simulated_slide):
    scene = open_scenes(get_simulated_slide("ndpi")[0] / "slide.ndpi")[0][0]
    detector = Detector(DetectorModel.open(DETECTOR_NAME))
    scale_factor = detector.manifest.scale.compute_scale_factor(UM_PER_PX, None)
    tiled_detector = TiledDetector(detector, scene, scene.extent, scale_factor)
    boxes = tiled_detector.detect_in_region(scene.extent, 0.8).boxes[2:-2:2]
    assert len(boxes) >= 4
    for box, (x, y) in zip(boxes, compute_box_centres(boxes).round().astype(int).tolist(), strict=True):
        spans = product(pairwise((x - 150, x, x + 170)), pairwise((y - 130, y, y + 190)))
        quadrants = [
            intersect_rects((left, top, right, bottom), scene.extent) for (left, right), (top, bottom) in spans
        ]
        assert all(quadrants)
        detections = Detections.concatenate([tiled_detector.detect_in_region(rect, 0.3) for rect in quadrants])
        assert (compute_iou_matrix(box[None], detections.boxes) > 0.5).sum() == 1


@given(st.lists(rects, max_size=6), rects)
def test_covered_area_partition_equals_union_without_overlap(rectangles, bounds):
    union, coverage_counts = np.zeros((2, 60, 60), int)
    for left, top, right, bottom in filter(None, (intersect_rects(rect, bounds) for rect in rectangles)):
        union[top:bottom, left:right] = 1
    for index, (left, top, right, bottom) in partition_covered_area(rectangles, bounds):
        coverage_counts[top:bottom, left:right] += 1
        assert intersect_rects(rectangles[index], (left, top, right, bottom)) == (left, top, right, bottom)
    assert (coverage_counts == union).all()


@given(*[st.integers(1, 9000)] * 4, st.integers(1, 200), st.integers(1, 3000))
def test_each_pixel_belongs_to_exactly_one_window(width, height, chunk_width, chunk_height, planes, context_px):
    grid = WindowGrid.from_slide(Slide(planes=planes, chunk_px=(chunk_width, chunk_height)), context_px)
    extent = (0, 0, width, height)
    windows = [intersect_rects(grid.compute_owned_rect(*cell), extent) for cell in grid.iter_intersecting_cells(extent)]
    assert compute_total_area_px2(windows) == width * height
    assert compute_total_area_px2(rect for _, rect in partition_covered_area(windows, extent)) == width * height


@given(st.lists(rects, max_size=12), st.floats(0.1, 0.9))
def test_suppression_removes_exactly_the_boxes_that_overlap_a_better_one(rectangles, iou_threshold):
    boxes = np.array(rectangles, float).reshape(-1, 4)
    scores = np.sin(np.arange(len(boxes)))
    suppressors = find_suppressor_indices(boxes, scores, iou_threshold)
    ious = compute_iou_matrix(boxes, boxes)
    survivors = np.unique(suppressors)
    assert (ious[np.ix_(survivors, survivors)][~np.eye(len(survivors), dtype=bool)] < iou_threshold).all()
    assert (ious[np.arange(len(boxes)), suppressors] >= iou_threshold).all()
    assert (scores[suppressors] >= scores).all()


def test_taxon_is_combined_across_focal_planes_and_overlapping_grains_are_not_merged():
    spec = ARCHITECTURE_SPECS["multifocal"]

    def decode_plane(*anchors):
        """Return the detections of one focal plane. Each anchor is (box, class index, score)."""
        class_scores = np.array([np.eye(2)[taxon] * score for _, taxon, score in anchors])
        boxes = np.array([box for box, _, _ in anchors], float)
        return spec.decode_outputs([class_scores[None], boxes[None]], 36)

    box = (0, 0, 40, 40)
    shifted_box = (10, 0, 50, 40)  # The IoU is 0.6.
    assert len(decode_plane((box, 0, 0.9), (shifted_box, 0, 0.8))) == 1
    anchors = [(box, 0, 0.9), (box, 1, 0.7), (box, 1, 0.6), (shifted_box, 0, 0.8)]
    detections = spec.merge_detections([decode_plane(anchor) for anchor in anchors])
    assert detections.scores.tolist() == [0.9, 0.8]
    assert detections.class_probabilities.argmax(axis=1).tolist() == [1, 0]


def test_metrics_match_worked_example():
    grains = [("a", (10, 10, 30, 30)), ("b", (40, 40, 50, 50)), ("a", (85, 10, 105, 30)), ("b", (60, 60, 80, 80))]
    boxes = np.array([grains[0][1], (10, 60, 30, 80), grains[1][1], grains[2][1], (11, 10, 31, 30)], float)
    detections = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.1]), np.eye(2)[[0, 0, 0, 0, 0]])
    result = DetectionRun([build_field(grains)], [detections], ("a", "b")).compute_evaluation(0.5, target_precision=0.9)
    assert result.map == pytest.approx((1 + 0.75 + 0.75) / 4)
    assert (result.precision, result.recall) == (0.75, 0.75)
    assert list(vars(result.outcomes).values()) == [1, 1, 1, 1, 1, 0.25, pytest.approx(1 / 6)]
    assert (result.by_taxon["b"].recall, result.by_size["0 to 15 µm"].grains) == (0.5, 1)
    assert (result.for_wanted_precision.threshold, result.for_wanted_precision.recall) == (0.9, 0.25)


def test_training_field_is_not_held_out_when_fields_are_added():
    fields = [build_field([("a", (0, 0, 9, 9))], str(number)) for number in range(2000)]
    training_names = {field.name for field in select_field_split(fields[:60], "train")}
    assert training_names < {field.name for field in select_field_split(fields, "train")}
    assert [len(select_field_split(fields[:3], split_name)) for split_name in ("train", "validation", "test")] == [
        1,
        1,
        1,
    ]


def test_grain_mask_includes_pale_interior_and_excludes_touching_object():
    y, x = np.mgrid[:120, :140]
    radius = np.hypot((x - 70) / 45, (y - 60) / 35)
    crop = np.where((radius < 1) & (radius > 0.9), 120, 225).astype(np.uint8)
    crop[50:70, 114:] = 60
    mask = segment_grain(crop, np.array([28.0, 22, 116, 97])) > 0
    assert (mask & (radius < 1)).sum() / (mask | (radius < 1)).sum() > 0.93
