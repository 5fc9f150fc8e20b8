"""Crop classifier examples from annotated fields: each annotated grain, and a detector's false positives as debris.

An annotated field is a rectangle of a slide or an image, with the true boxes of its grains, such as pollen.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meltline.training_data.example import LabelledExample, WarningCallback
from meltline.training_data.files import add_error_location
from meltline_core.geometry import are_boxes_centred_in, compute_box_diameters, intersect_rects
from meltline_core.schema.annotations import Annotations
from meltline_core.schema.class_names import is_debris
from meltline_core.settings.pipeline import Settings
from meltline_core.types import Array, Image, ProgressCallback, ignore_progress
from meltline_imaging.boxes import compute_iou_matrix
from meltline_imaging.focal_planes import compute_crop_rect, measure_sharpness
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.detections import Detections
from meltline_models.detection.detector import Detector
from meltline_models.detection.evaluation import MATCH_IOU, DetectionRun
from meltline_models.detection.manifest import DetectorModel

DEBRIS_CLASS = "debris"
_MIN_DEBRIS_COUNT = 10
_TARGET_DEBRIS_COUNT = 50


@dataclasses.dataclass(frozen=True)
class FieldCropOptions:
    """Options for converting annotated fields to crops."""

    settings: Settings = dataclasses.field(default_factory=Settings)
    detector: str | None = None
    """The name or directory of the detector whose false positives form the debris class. None adds no debris."""
    report_progress: ProgressCallback = ignore_progress


def crop_specimens(
    fields: Sequence[AnnotatedField], options: FieldCropOptions, warn: WarningCallback
) -> list[LabelledExample]:
    """Return an example for each annotated grain and each debris box. Its `run_name` is the name of its field."""
    examples = []
    for field, debris_boxes in zip(fields, _select_debris_boxes(fields, options, warn), strict=True):
        annotations = select_centred_annotations(field)
        crops = read_sharpest_crops(field, np.concatenate([annotations.boxes, debris_boxes]))
        class_names = list(annotations.class_names) + [DEBRIS_CLASS] * len(debris_boxes)
        for crop, class_name in zip(crops, class_names, strict=True):
            example = LabelledExample(
                crop,
                Path(),
                class_name=class_name,
                run_name=field.name,
                um_per_px=field.um_per_px or np.nan,
                is_simulated=field.is_simulated,
            )
            examples.append(example)
    return examples


def select_centred_annotations(field: AnnotatedField) -> Annotations:
    """Return the annotations centred in `field.rect`, without those that overlap it from a neighbouring field."""
    return field.annotations[are_boxes_centred_in(field.annotations.boxes, field.rect)]


def read_sharpest_crops(annotated_field: AnnotatedField, boxes: Array) -> list[Image]:
    """Return for each box the crop that a run would pass to a classifier: with a border, from its sharpest plane."""
    if not len(boxes):
        return []
    extent = annotated_field.extent
    rects = [intersect_rects(compute_crop_rect(box), extent) or extent for box in boxes]
    best_crops: list[Image] = [np.empty((0, 0), np.uint8)] * len(rects)
    best_sharpnesses = [-1.0] * len(rects)
    with add_error_location(annotated_field.name):
        stack = annotated_field.open_stack()
        for plane_index in reversed(range(stack.plane_count)):
            for box_index, rect in enumerate(rects):
                crop = np.array(stack.read_region(plane_index, rect), order="C")
                sharpness = measure_sharpness(crop)
                if sharpness > best_sharpnesses[box_index]:
                    best_sharpnesses[box_index] = sharpness
                    best_crops[box_index] = crop
    return best_crops


def estimate_grain_px(model: DetectorModel, fields: Sequence[AnnotatedField]) -> float | None:
    """Return the median diameter of the annotated grains if `model` needs a pixel size that a field lacks."""
    if not model.manifest.scale.um_per_px or all(field.um_per_px for field in fields):
        return None
    diameters_by_field = []
    for field in fields:
        is_grain = [not is_debris(class_name) for class_name in field.annotations.class_names]
        diameters_by_field.append(compute_box_diameters(field.annotations.boxes)[is_grain])
    diameters_px = np.concatenate(diameters_by_field)
    return float(np.median(diameters_px)) if len(diameters_px) else None


def _select_debris_boxes(
    fields: Sequence[AnnotatedField], options: FieldCropOptions, warn: WarningCallback
) -> list[Array]:
    """Return each field's debris boxes. They are empty without a detector, or if they are too few to form a class."""
    empty_boxes_by_field = [np.empty((0, 4))] * len(fields)
    if not options.detector:
        return empty_boxes_by_field
    boxes_by_field = _find_false_positives(fields, DetectorModel.open(options.detector), options)
    debris_count = sum(map(len, boxes_by_field))
    has_annotated_debris = any(
        class_name.casefold() == DEBRIS_CLASS for field in fields for class_name in field.annotations.class_names
    )
    if debris_count < _MIN_DEBRIS_COUNT and not has_annotated_debris:
        warn(f"{options.detector} makes only {debris_count} false detections, too few for a class '{DEBRIS_CLASS}'")
        return empty_boxes_by_field
    return boxes_by_field


def _find_false_positives(
    fields: Sequence[AnnotatedField], model: DetectorModel, options: FieldCropOptions
) -> list[Array]:
    """Return for each field the boxes of the highest-scoring false positives.

    These are the ones above the detector's threshold, up to the number of annotations. A detector makes few errors in
    the fields that it was trained on, so lower-scoring ones are added until there are `_TARGET_DEBRIS_COUNT`.
    """
    grain_px = options.settings.slides.grain_px or estimate_grain_px(model, fields)
    detector = Detector(model, thread_count=0)
    detection_run = DetectionRun.from_fields(detector, fields, grain_px, options.report_progress)
    false_positives_by_field = [
        detections[_are_unmatched(field, detections)]
        for field, detections in zip(fields, detection_run.detections, strict=True)
    ]
    scores = np.concatenate([detections.scores for detections in false_positives_by_field])
    above_threshold_count = int((scores >= model.manifest.threshold).sum())
    annotation_count = sum(len(field.annotations) for field in fields)
    selected_count = max(min(above_threshold_count, annotation_count), _TARGET_DEBRIS_COUNT)

    is_selected = np.zeros(len(scores), bool)
    is_selected[np.argsort(-scores, kind="stable")[:selected_count]] = True
    field_ends = np.cumsum([len(detections) for detections in false_positives_by_field])
    masks_by_field = np.split(is_selected, field_ends[:-1])
    return [detections.boxes[mask] for detections, mask in zip(false_positives_by_field, masks_by_field, strict=True)]


def _are_unmatched(field: AnnotatedField, detections: Detections) -> Array:
    """Return for each detection whether it neither matches nor is centred in an annotation or an ignored region."""
    annotated_boxes = np.concatenate([field.annotations.boxes, field.ignore_regions])
    is_unmatched = compute_iou_matrix(detections.boxes, annotated_boxes).max(axis=1, initial=0) < MATCH_IOU
    for box in annotated_boxes:
        is_unmatched &= ~are_boxes_centred_in(detections.boxes, box)
    return np.asarray(is_unmatched)
