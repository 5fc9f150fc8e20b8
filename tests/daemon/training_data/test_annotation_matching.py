"""Matching annotations to images when several directories contain the same file name."""

import json

import cv2
import numpy as np
import pytest

from meltline.training_data.annotations import read_annotated_fields
from meltline_core.errors import InputError
from meltline_core.settings.pipeline import Settings

pytestmark = pytest.mark.unit


def write_files(directory, image_paths, annotations):
    """Write blank images and annotation files. `annotations` maps each COCO or VOC path to labels by image name."""
    for path in [*image_paths, *annotations]:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
    for path in image_paths:
        cv2.imwrite(str(directory / path), np.full((60, 60), 200, np.uint8))
    for path, labels in annotations.items():
        text = format_voc(*labels.values()) if path.endswith(".xml") else format_coco(labels)
        (directory / path).write_text(text)


def format_voc(label):
    box = "<xmin>5</xmin><ymin>5</ymin><xmax>25</xmax><ymax>25</ymax>"
    return f"<annotation><object><name>{label}</name><bndbox>{box}</bndbox></object></annotation>"


def format_coco(labels):
    content = {
        "images": [{"id": name, "file_name": name} for name in labels],
        "categories": [{"id": label, "name": label} for label in labels.values()],
        "annotations": [
            {"image_id": name, "category_id": label, "bbox": [5, 5, 20, 20]} for name, label in labels.items()
        ],
    }
    return json.dumps(content)


def read_labels(directory, warnings):
    """Return the annotated class names by image path, and append the reader's warnings to `warnings`."""
    return {
        field.name: field.annotations.class_names.tolist()
        for field in read_annotated_fields(directory, Settings(), warnings.append)
    }


TWO_IMAGE_LAYOUTS = [
    ("images/a/1.png", "images/b/1.png", {"annotations/all.json": {"a/1.png": "Alnus", "b/1.png": "Betula"}}),
    ("a/1.png", "b/1.png", {"all.json": {"C:\\data\\a\\1.png": "Alnus", "/home/lab/b/1.png": "Betula"}}),
    ("a/1.png", "b/1.png", {"a/coco.json": {"1.png": "Alnus"}, "b/coco.json": {"1.png": "Betula"}}),
    (
        "images/Train/1.png",
        "images/Test/1.png",
        {
            "annotations/instances_Train.json": {"1.png": "Alnus"},
            "annotations/instances_Test.json": {"1.png": "Betula"},
        },
    ),
    ("a/img/1.png", "b/img/1.png", {"a/xml/1.xml": {"": "Alnus"}, "b/xml/1.xml": {"": "Betula"}}),
    ("img/a/1.png", "img/b/1.png", {"xml/a/1.xml": {"": "Alnus"}, "xml/b/1.xml": {"": "Betula"}}),
]
"""Each layout is the Alnus image's path, the Betula image's path, and the `annotations` of `write_files`."""


@pytest.mark.parametrize(("alnus_path", "betula_path", "annotations"), TWO_IMAGE_LAYOUTS)
def test_directories_distinguish_images_with_same_name(tmp_path, alnus_path, betula_path, annotations):
    write_files(tmp_path, [alnus_path, betula_path], annotations)
    warnings = []
    assert read_labels(tmp_path, warnings) == {alnus_path: ["Alnus"], betula_path: ["Betula"]}
    assert not warnings


@pytest.mark.parametrize(("betula_path", "annotations"), [layout[1:] for layout in TWO_IMAGE_LAYOUTS])
def test_annotation_of_missing_image_is_not_applied_to_image_with_same_name(tmp_path, betula_path, annotations):
    write_files(tmp_path, [betula_path], annotations)
    warnings = []
    assert read_labels(tmp_path, warnings) == {betula_path: ["Betula"]}
    assert len(warnings) == 1
    assert "another image of that name" in warnings[0]


def test_voc_annotation_matches_image_instead_of_segmentation_mask(tmp_path):
    write_files(tmp_path, ["JPEGImages/1.jpg", "SegmentationClass/1.png"], {"Annotations/1.xml": {"": "Alnus"}})
    assert read_labels(tmp_path, []) == {"JPEGImages/1.jpg": ["Alnus"]}


def test_name_that_matches_two_images_equally_is_rejected(tmp_path):
    write_files(tmp_path, ["a/1.png", "b/1.png"], {"coco.json": {"1.png": "Alnus"}})
    with pytest.raises(InputError, match=r"could be .*a/1\.png or .*b/1\.png"):
        read_labels(tmp_path, [])


def test_yolo_split_reads_class_names_from_dataset_yaml(tmp_path):
    write_files(tmp_path, ["valid/images/1.png"], {})
    (tmp_path / "valid" / "labels").mkdir()
    (tmp_path / "valid" / "labels" / "1.txt").write_text("1 0.5 0.5 0.3 0.3")
    (tmp_path / "dataset.yaml").write_text("names: [Alnus, Betula]")
    assert read_labels(tmp_path / "valid", []) == {"images/1.png": ["Betula"]}
