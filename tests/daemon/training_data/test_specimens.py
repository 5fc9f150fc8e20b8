"""Classifier examples from annotated fields and single-grain stacks, and joint evaluation with a detector.

A field is one image of a slide with annotated grains. A stack holds several focal planes of one view.
"""

import json
import zipfile
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

from meltline.cli.app import app
from meltline.training_data.annotations import read_annotated_fields
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline.training_data.specimens import FieldCropOptions
from meltline_core.errors import InputError
from meltline_core.settings.pipeline import Settings
from meltline_models.detection.count_evaluation import TaxonCount, evaluate_counts
from meltline_models.detection.dataset import select_field_split
from meltline_models.detection.detections import Detections
from meltline_models.detection.evaluation import DetectionRun
from tests.helpers.simulated_slides import DETECTOR_NAME

SIDE_PX = 192
RADIUS_PX = 18
CENTRES = [(48, 48), (144, 48), (48, 144), (144, 144)]
COLOURS = {"Alnus": (60, 60, 200), "Pinus": (200, 90, 60), None: (60, 150, 60)}
"""The RGB colour of the discs of each class. None is the class of the discs that are not annotated."""


def write_field(path, seed, class_names):
    """Write a disc for each of `class_names`, and a YOLO file that annotates those whose name is not None."""
    rng = np.random.default_rng(seed)
    image = np.full((SIDE_PX, SIDE_PX, 3), 225, np.uint8)
    centres = CENTRES + rng.integers(-12, 12, (4, 2))
    lines = []
    for (x, y), name in zip(centres.tolist(), class_names, strict=True):
        cv2.circle(image, (x, y), RADIUS_PX, COLOURS[name], -1, cv2.LINE_AA)
        cv2.circle(image, (x, y), RADIUS_PX - 1, (50, 40, 60), 2, cv2.LINE_AA)
        if name:
            fractions = np.array([x, y, 2 * RADIUS_PX, 2 * RADIUS_PX]) / SIDE_PX
            lines.append(" ".join(map(str, [list(COLOURS).index(name), *fractions])))
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), (image + rng.integers(0, 12, image.shape, np.uint8))[..., ::-1])
    path.with_suffix(".txt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def annotated_directory(tmp_path_factory):
    """Return 16 fields in two subdirectories, each with two Alnus, one Pinus and one unannotated disc."""
    directory = tmp_path_factory.mktemp("specimens") / "data"
    for index in range(16):
        path = directory / f"slide {index % 2}" / f"Snap-{index:03}.png"
        write_field(path, index, np.random.default_rng(index).permutation(["Alnus", "Alnus", "Pinus", None]))
    (directory / "classes.txt").write_text("Alnus\nPinus\n")
    return directory


def count_classes(dataset):
    return Counter(dataset.classes[label] for label in dataset.labels)


def get_centre_colour(image):
    return image[image.shape[0] // 2, image.shape[1] // 2].astype(int)


def run_command(*arguments):
    """Run `meltline` in this process, assert that it succeeds, and return its stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_annotations_take_precedence_over_directory_names(annotated_directory):
    dataset = read_labelled_dataset(annotated_directory)
    assert count_classes(dataset) == {"Alnus": 32, "Pinus": 16}
    for image, label in zip(dataset.images, dataset.labels, strict=True):
        assert max(image.shape[:2]) <= 52
        assert get_centre_colour(image) == pytest.approx(COLOURS[dataset.classes[label]], abs=12)
    assert count_classes(read_labelled_dataset(annotated_directory, class_directory_level="outer")) == {
        "slide 0": 8,
        "slide 1": 8,
    }


def test_classifier_and_detector_assign_fields_to_same_splits(annotated_directory):
    dataset = read_labelled_dataset(annotated_directory)
    fields = read_annotated_fields(annotated_directory, Settings())
    for split_name in ("train", "validation", "test"):
        expected = {field.name: 3 for field in select_field_split(fields, split_name)}
        assert expected
        assert Counter(dataset.select_split(split_name).run_names.tolist()) == expected


def test_augmented_copies_of_field_are_in_same_split(annotated_directory):
    field = read_annotated_fields(annotated_directory, Settings())[0]
    copies = [replace(field, name=f"{index // 3}_jpg.rf.{index:032x}.jpg") for index in range(90)]
    for split_name in ("train", "validation", "test"):
        original_names = [copy.name.partition("_")[0] for copy in select_field_split(copies, split_name)]
        assert set(Counter(original_names).values()) == {3}


def test_unmatched_detections_are_debris_and_excluded_grains_are_not(annotated_directory):
    dataset = read_labelled_dataset(
        annotated_directory, excluded_classes=["Pinus"], field_options=FieldCropOptions(detector=DETECTOR_NAME)
    )
    assert dataset.classes == ("Alnus", "debris")
    colours = np.array([get_centre_colour(image) for image in dataset.select_rows(dataset.labels == 1).images])
    counts = {name: (np.abs(colours - colour).max(axis=1) <= 12).sum() for name, colour in COLOURS.items()}
    assert counts["Alnus"] == counts["Pinus"] == 0
    assert counts[None] >= 16


def test_zipped_annotations_are_rejected_instead_of_using_directory_classes(annotated_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for path in annotated_directory.rglob("*.*"):
            archive.write(path, path.relative_to(annotated_directory))
    with pytest.raises(InputError, match="unpack them first"):
        read_labelled_dataset(tmp_path / "data.zip")


def test_annotations_without_images_are_rejected_instead_of_using_directory_classes(tmp_path):
    for name in ("slide 1", "slide 2"):
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "a.png"), np.zeros((20, 20), np.uint8))
    content = {"images": [{"id": 1, "file_name": "b.jpg"}], "annotations": [], "categories": []}
    (tmp_path / "coco.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="contains no annotated grains"):
        read_labelled_dataset(tmp_path)


def test_sharpest_plane_of_single_grain_stack_is_read_despite_sidecar_files(tmp_path):
    sharp_plane = np.random.default_rng(0).integers(0, 255, (40, 40), np.uint8)
    for name, sharp_index in (("Alnus", 0), ("Pinus", 3)):
        planes = [
            sharp_plane if index == sharp_index else cv2.GaussianBlur(sharp_plane, (0, 0), 2) for index in range(5)
        ]
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "grain.tif", np.stack(planes), photometric="minisblack")
        (tmp_path / name / "grain.txt").write_text("Objective 40x")
        (tmp_path / name / "grain.json").write_text('{"exposure_ms": 4}')
    dataset = read_labelled_dataset(tmp_path)
    assert dataset.classes == ("Alnus", "Pinus")
    assert all(np.array_equal(image, sharp_plane) for image in dataset.images)


def test_annotation_in_stack_is_cropped_from_sharpest_plane(tmp_path):
    sharp_plane = np.random.default_rng(0).integers(0, 255, (100, 100), np.uint8)
    planes = [cv2.GaussianBlur(sharp_plane, (0, 0), 3), sharp_plane, cv2.GaussianBlur(sharp_plane, (0, 0), 2)]
    tifffile.imwrite(tmp_path / "a.tif", np.stack(planes), photometric="minisblack")
    shapes = [{"label": "Pinus", "shape_type": "polygon", "points": [[30, 30], [70, 40], [50, 70]]}]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes}))
    (crop,) = read_labelled_dataset(tmp_path).images
    assert np.array_equal(crop, sharp_plane[23:77, 23:77])


def test_16_bit_fields_in_one_directory_share_white_level(tmp_path):
    for name, grain_level in (("bright", 3200), ("faint", 800)):
        image = cv2.circle(np.full((64, 64), 16, np.uint16), (32, 32), 9, grain_level, -1)
        cv2.imwrite(str(tmp_path / f"{name}.png"), image)
        (tmp_path / f"{name}.txt").write_text("0 0.5 0.5 0.3 0.3")
    assert [crop.max() for crop in read_labelled_dataset(tmp_path).images] == [3200 >> 4, 800 >> 4]


def test_count_errors_separate_misclassified_from_false_and_uncounted_detections(annotated_directory):
    field = read_annotated_fields(annotated_directory, Settings())[0]
    boxes = np.concatenate([field.annotations.boxes[np.argsort(field.annotations.class_names)], [(0, 0, 9, 9)] * 3])
    names = np.array(["alnus", "pinus", "unknown", "pinus", "debris", "Betula"], object)
    result = evaluate_counts(DetectionRun([field], [Detections.from_boxes(boxes, np.ones(6))]), names, "taxa")
    assert result.taxa == {
        "alnus": TaxonCount(marked=2, counted=1, correct=1, error=-1, relative_error=-0.5),
        "pinus": TaxonCount(marked=1, counted=2, correct=0, error=1, relative_error=1),
        "Betula": TaxonCount(marked=0, counted=1, correct=0, error=1, relative_error=None),
    }
    assert (result.total.error, result.not_counted) == (1, {"debris": 1, "unknown": 1})


@pytest.mark.slow
def test_evaluate_and_process_give_same_counts_with_classifier_trained_on_boxes(
    annotated_directory, record_run, tmp_path
):
    pytest.importorskip("torch", reason="training needs the 'train' extra")
    run_command("train", "classifier", annotated_directory, "-o", tmp_path / "taxa", "--network", "few")
    evaluate_arguments = (
        "evaluate",
        DETECTOR_NAME,
        annotated_directory,
        "--classifier",
        tmp_path / "taxa",
        "--grain-px",
        2 * RADIUS_PX,
    )
    test_evaluation = json.loads(run_command(*evaluate_arguments, "--part", "test", "--json"))
    field_count = len(select_field_split(read_annotated_fields(annotated_directory, Settings()), "test"))
    assert (test_evaluation["fields"], test_evaluation["fields_trained_on"]) == (field_count, 0)
    taxa = test_evaluation["counts"]["taxa"]
    assert (taxa["Alnus"]["marked"], taxa["Pinus"]["marked"]) == (2 * field_count, field_count)
    for taxon_count in taxa.values():
        assert abs(taxon_count["error"]) <= 1
        assert taxon_count["correct"] == taxon_count["counted"]

    full_evaluation = json.loads(run_command(*evaluate_arguments, "--json", "-o", tmp_path / "card.md"))
    assert full_evaluation["fields_trained_on"] == 16 - field_count
    assert "## Counts" in (tmp_path / "card.md").read_text()
    run = record_run(
        [annotated_directory], model=[DETECTOR_NAME, tmp_path / "taxa"], slides={"grain_px": 2 * RADIUS_PX}
    )
    expected = {name: taxon_count["counted"] for name, taxon_count in full_evaluation["counts"]["taxa"].items()}
    assert Counter(run.particles.class_name) == expected | full_evaluation["counts"]["not_counted"]
