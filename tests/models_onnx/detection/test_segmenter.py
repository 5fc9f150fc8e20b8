"""The segmenter: reading masks and polygons, decoding instances, pixel metrics, and counting on a slide.

A segmenter is a detector that predicts outlines and classes. A field is one annotated image. Rondels and stomata are
two classes of phytolith. LabelMe and VIA are annotation tools.
"""

import csv
import json

import cv2
import numpy as np
import pytest

import meltline
from meltline.training_data.annotations import read_annotated_fields
from meltline_core.errors import InputError
from meltline_core.geometry import to_image_coordinates
from meltline_core.schema.annotations import Annotations
from meltline_core.settings.pipeline import Settings
from meltline_drivers.slides.annotations import build_ellipse_polygon
from meltline_drivers.slides.via import read_via_table
from meltline_imaging.polygons import rasterise_outlines
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.detections import Detections
from meltline_models.detection.instance_decoding import decode_instances
from meltline_models.detection.mask_metrics import compute_mask_metrics
from tests.helpers.commands import run_command, run_json_command
from tests.helpers.real_data import MICROFOSSIL_DATA_DIRECTORY

COLOURS = {"rondel": (60, 60, 200), "stoma": (70, 170, 70)}


def draw_field(seed, column_count=2, row_count=2):
    """Return an image whose cells each hold one stoma or two touching rondels, and the (class, outline) pairs."""
    rng = np.random.default_rng(seed)
    image = np.full((128 * row_count, 128 * column_count, 3), 225, np.uint8)
    shapes = []
    for cell in np.ndindex(column_count, row_count):
        centre = 128 * np.array(cell) + 64 + rng.integers(-8, 9, 2)
        direction = np.eye(2)[rng.integers(2)]
        if sum(cell) % 2:
            shapes += [("rondel", build_ellipse_polygon(centre + sign * 23 * direction, (24, 24))) for sign in (-1, 1)]
        else:
            shapes.append(("stoma", build_ellipse_polygon(centre, (40, 24), rng.uniform(0, 3))))
    for name, outline in shapes:
        image[rasterise_outlines(image.shape[:2], [outline], [1]) > 0] = COLOURS[name]
        cv2.polylines(image, [outline.astype(np.int32)], True, (20, 20, 20), 2)
    return (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8), shapes


def rasterise_class(shapes, class_name, value):
    """Return a mask that is `value` inside the outlines of `class_name`, and 0 elsewhere."""
    outlines = [points for name, points in shapes if name == class_name]
    return rasterise_outlines((256, 256), outlines, [value] * len(outlines))


def write_labelme(path, shapes):
    entries = [{"label": name, "points": points.tolist(), "shape_type": "polygon"} for name, points in shapes]
    path.with_suffix(".json").write_text(json.dumps({"shapes": entries}))


def build_via_regions(shapes):
    """Return VIA's shape attributes and region attributes for each of `shapes`."""
    regions = []
    for name, points in shapes:
        shape = {"name": "polygon", "all_points_x": points[:, 0].tolist(), "all_points_y": points[:, 1].tolist()}
        regions.append((shape, {"Class": name, "by": "x"}))
    return regions


def write_via_json(path, shapes):
    entries = [
        {"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in build_via_regions(shapes)
    ]
    (path.parent / "via.json").write_text(
        json.dumps({"_via_img_metadata": {"1": {"filename": path.name, "regions": entries}}})
    )


def write_via_table(path, shapes, **dialect):
    with (path.parent / "via.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [
            (path.name, json.dumps(shape), json.dumps(attributes)) for shape, attributes in build_via_regions(shapes)
        ]
        csv.writer(file, **dialect).writerows(
            [("#filename", "region_shape_attributes", "region_attributes"), (), *rows]
        )


def write_index_mask(path, shapes):
    """Write one mask whose pixel values are line indices of `classes.txt`."""
    (path.parent / "masks").mkdir()
    (path.parent / "classes.txt").write_text("_background_\nrondel\nstoma\n")
    mask = rasterise_outlines(
        (256, 256), [points for _, points in shapes], [1 + (name == "stoma") for name, _ in shapes]
    )
    cv2.imwrite(str(path.parent / "masks" / path.name), mask)


def write_class_masks(path, shapes):
    """Write one binary mask for each class, next to the image at `path`."""
    for name in COLOURS:
        cv2.imwrite(str(path.with_name(f"{path.stem}_mask_{name}.png")), rasterise_class(shapes, name, 255))


@pytest.mark.parametrize(
    "write_annotations",
    [
        write_labelme,
        write_via_json,
        write_via_table,
        lambda *arguments: write_via_table(*arguments, delimiter=";"),
        write_index_mask,
        write_class_masks,
    ],
)
def test_every_annotation_format_gives_same_pixels(tmp_path, write_annotations):
    image, shapes = draw_field(0)
    cv2.imwrite(str(tmp_path / "a.png"), image)
    write_annotations(tmp_path / "a.png", shapes)
    (field,) = read_annotated_fields(tmp_path, Settings(), mask_pattern="")
    for name in COLOURS:
        annotations = field.annotations[field.annotations.class_names == name]
        outlines = map(to_image_coordinates, annotations.outlines, annotations.boxes, strict=True)
        mask = rasterise_outlines((256, 256), outlines, [1] * len(annotations))
        assert (mask != rasterise_class(shapes, name, 1)).sum() < 0.01 * mask.sum()


def test_region_without_class_is_rejected(tmp_path):
    write_via_table(tmp_path / "a.png", [(name, draw_field(0)[1][0][1]) for name in ("stoma", "")])
    with pytest.raises(InputError, match=r"a region of a\.png needs exactly one 'class'"):
        read_via_table(tmp_path / "via.csv")


def test_invalid_mask_error_names_file(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), draw_field(0)[0])
    for mask, expected_message in ((np.ones((99, 99), np.uint8), "99 × 99"), (draw_field(1)[0], "colours")):
        cv2.imwrite(str(tmp_path / "a_mask.png"), mask)
        with pytest.raises(InputError, match=rf"a_mask\.png: the mask has .*{expected_message}"):
            read_annotated_fields(tmp_path, Settings(), mask_pattern="")


@pytest.mark.skipif(not MICROFOSSIL_DATA_DIRECTORY.is_dir(), reason="the real annotations are not there")
def test_real_masks_and_outlines_are_read():
    fields = read_annotated_fields(
        MICROFOSSIL_DATA_DIRECTORY / "emds5", Settings(), mask_pattern="EMDS5-{class}-*-GTM.png"
    )
    assert len(fields) == len(list(MICROFOSSIL_DATA_DIRECTORY.glob("emds5/*Original/*")))
    assert all(len(field.annotations) for field in fields)
    assert all(f"-{name}-" in field.name for field in fields for name in field.annotations.class_names)
    paths = list(MICROFOSSIL_DATA_DIRECTORY.glob("diez-pastor-outlines/*/*.csv"))
    assert len(paths) == 16
    for path in paths:
        (annotations,) = read_via_table(path).values()
        assert annotations.class_names.tolist() == [path.parent.name]
        assert len(annotations.outlines[0]) > 10


def test_mask_metrics_are_computed_for_each_class():
    def build_square(left):
        return np.array([(0, 0), (9, 0), (9, 9), (0, 9)]) + np.array([left + 0.5, 0.5])

    ground_truth = Annotations.from_outlines([("A", build_square(0)), ("B", build_square(20))])
    predicted = Annotations.from_outlines([("", build_square(5)), ("", build_square(20))])
    field = AnnotatedField("", None, (0, 0, 40, 20), (0, 0, 40, 20), 1.0, ground_truth)
    detections = Detections(predicted.boxes, np.ones(2), np.eye(2)[[0, 0]], predicted.outlines)
    metrics = compute_mask_metrics([field], [detections], ("a", "b"))
    assert vars(metrics["A"]) == {"pixels": 100, "precision": 0.25, "recall": 0.5, "dice": 1 / 3, "jaccard": 0.2}
    assert (metrics["B"].dice, metrics["(any)"].jaccard) == (0, 0.6)


def test_touching_objects_are_separated_along_predicted_contact_pixels():
    class_maps = np.zeros((1, 3, 64, 64), np.float32)
    contact_map = np.zeros((1, 1, 64, 64), np.float32)
    class_maps[0, 0] = 1
    class_maps[0, :, 10:30, 8:48] = np.array([0.1, 0.2, 0.7])[:, None, None]
    assert decode_instances([class_maps, contact_map], 30).boxes.tolist() == [[8, 10, 48, 30]]
    contact_map[..., 26:30] = 1
    detections = decode_instances([class_maps, contact_map], 30)
    assert detections.boxes.tolist() == [[8, 10, 28, 30], [28, 10, 48, 30]]
    assert detections.class_probabilities.argmax(axis=1).tolist() == [1, 1]


@pytest.mark.slow
def test_segmenter_counts_and_measures_touching_objects(tmp_path):
    pytest.importorskip("torch", reason="training needs the 'train' extra")
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    for seed, name in enumerate("abcdefghijkl"):
        image, shapes = draw_field(seed)
        cv2.imwrite(str(data_directory / f"{name}.png"), image)
        write_labelme(data_directory / f"{name}.png", shapes)
    input_options = ("--um-per-px", 0.5, "--pattern", "{field}.png")
    training_options = ("--steps", 90, "--no-pretrained", "--working-um-per-px", 0.75)
    result = run_command(
        "train", "segmenter", data_directory, "-o", tmp_path / "unet", *input_options, *training_options
    )
    assert result.returncode == 0, result.stderr
    evaluation = run_json_command("evaluate", tmp_path / "unet", data_directory, "--part", "test", *input_options)
    assert min(metrics["dice"] for metrics in evaluation["pixels"].values()) > 0.9
    assert "Jaccard" in (tmp_path / "unet" / "card.md").read_text()

    image, _ = draw_field(99, column_count=20, row_count=3)
    (tmp_path / "slide").mkdir()
    for left in range(0, 2560, 320):
        cv2.imwrite(str(tmp_path / "slide" / f"{left}_0.png"), image[:, left : left + 320])
    settings = Settings().with_overrides(instrument={"um_per_px": 0.5}, slides={"pattern": "{x}_{y}.png"})
    run = meltline.process(tmp_path / "slide", tmp_path / "run.h5", model=tmp_path / "unet", settings=settings)
    diameters_by_class = run.particles.groupby("class_name").diameter_abd_um
    assert run.summary()["items"]["committed"] > 1
    assert diameters_by_class.size().to_dict() == {"rondel": 60, "stoma": 30}
    assert diameters_by_class.median().tolist() == pytest.approx([24, (40 * 24) ** 0.5], rel=0.08)
