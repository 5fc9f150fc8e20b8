"""Annotation files are read in every supported format, and exported annotations can be read back."""

import json
import shutil

import cv2
import numpy as np
import pytest

import meltline
from meltline.training_data.annotations import read_annotated_fields
from meltline_core.errors import InputError, SettingsError
from meltline_core.geometry import compute_box_centres
from meltline_core.schema.slides import Slide
from meltline_core.settings.pipeline import Settings
from meltline_drivers.slides.annotations import read_ndpa
from tests.helpers.real_data import SLIDE_DATA_DIRECTORY
from tests.helpers.simulated_slides import SLIDE_PLANE_COUNT, TILE_PX
from tests.helpers.skip_markers import needs_real_slides

EXPECTED_BOX = [10, 20, 50, 80]


@pytest.fixture
def dataset_directory(tmp_path):
    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images" / "a.png"), np.full((100, 200), 200, np.uint8))
    return tmp_path


def build_labelme_json(*shapes):
    return json.dumps(
        {"shapes": [{"label": "Pinus", "shape_type": shape_type, "points": points} for shape_type, points in shapes]}
    )


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.json": build_labelme_json(("rectangle", [[50, 20], [10, 80]]), ("line", [[1, 1], [9, 9]]))},
        {"images/A.JSON": "\ufeff" + build_labelme_json(("polygon", [[10, 30], [30, 20], [50, 80]]))},
        {"labels/a.txt": "\r\n1 0.15 0.5 0.2 0.6\r\n", "data.yaml": "names:\n  0: Alnus\n  1: Pinus"},
        {"images/a.txt": "0\t0,05 0,2 0,25 0,2 0,25 0,8", "images/classes.txt": "Pinus\n"},
        {
            "coco.json": json.dumps(
                {
                    "images": [{"id": 3, "file_name": "C:\\old\\a.png"}],
                    "categories": [{"id": 7, "name": " Pinus"}],
                    "annotations": [{"image_id": 3, "category_id": 7, "bbox": [10, 20, 40, 60]}],
                }
            )
        },
    ],
)
def test_all_formats_yield_same_box(dataset_directory, files):
    for name, text in files.items():
        (dataset_directory / name).parent.mkdir(exist_ok=True)
        (dataset_directory / name).write_text(text)
    (field,) = read_annotated_fields(dataset_directory, Settings())
    assert field.annotations.class_names.tolist() == ["Pinus"]
    assert field.annotations.boxes[0] == pytest.approx(EXPECTED_BOX)


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.txt", "0 30 50 40 60", "line 1, is not valid YOLO"),
        ("a.json", '{"shapes": [', "not valid JSON"),
        ("a.json", '{"shapes": [{"label": "x"}]}', "missing key 'points'"),
        ("a.png.ndpa", "<annotations/>", "only an NDPI file"),
        ("a.json", build_labelme_json(("point", [[1, 1]])), "annotation has no size"),
        ("a.json", '{"shapes": [], "imageWidth": 800}', "was drawn on 800 × 100"),
        ("b.txt", "", "contains no annotated grains"),
    ],
)
def test_invalid_annotation_error_names_cause(dataset_directory, name, text, expected_message):
    (dataset_directory / "images" / name).write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_annotated_fields(dataset_directory, Settings())


def test_ndpa_export_round_trips(record_with_detector, copy_slide):
    input_directory = copy_slide("ndpi")
    run = record_with_detector(input_directory)
    assert run.export(input_directory / "slide.ndpi.ndpa").row_count == len(run.particles)

    (field,) = read_annotated_fields(input_directory, Settings())
    expected_centres = run.particles.sort_values("particle_id")[["x_px", "y_px"]].to_numpy()
    assert compute_box_centres(field.annotations.boxes) == pytest.approx(expected_centres, abs=0.01)


def test_labelme_export_round_trips_per_tile_with_all_planes(record_with_detector, get_simulated_slide, tmp_path):
    input_directory, _ = get_simulated_slide("tiles")
    run = record_with_detector(input_directory)
    run.export(tmp_path / "out", "labelme")
    assert (tmp_path / "out" / "slide" / "512x_0y" / "1z.json").exists()

    fields = read_annotated_fields(tmp_path / "out", Settings())
    assert len(fields) == 6
    assert {(field.open_stack().plane_count, field.um_per_px) for field in fields} == {(SLIDE_PLANE_COUNT, 0.6)}
    centres_x_px = np.concatenate([compute_box_centres(field.annotations.boxes)[:, 0] for field in fields])
    assert np.sort(centres_x_px) == pytest.approx(np.sort(run.particles.x_px % TILE_PX), abs=0.02)
    with pytest.raises(SettingsError, match="NDPA files belong to NDPI slides"):
        run.export(tmp_path / "a.ndpa")


def test_paleopollen_export_writes_one_directory_per_grain(record_with_detector, get_simulated_slide, tmp_path):
    input_directory, scan = get_simulated_slide("tiles")
    run = record_with_detector(input_directory)
    run.export(tmp_path / "out", "paleopollen")
    grain_directories = sorted((tmp_path / "out").iterdir())
    assert len(grain_directories) == len(run.particles)

    grain_directory = grain_directories[-1]
    metadata = json.loads((grain_directory / "metadata_1.json").read_text())
    corners_json = metadata["pollen_image_global_coordinates"].replace("(", "[").replace(")", "]")
    (left, top), (right, bottom) = json.loads(corners_json)
    sharpest_image = cv2.imread(str(grain_directory / metadata["in_focus_image"]))[..., ::-1]
    sharpest_plane = int(metadata["in_focus_image"][0])
    assert (sharpest_image == scan.planes[sharpest_plane][top:bottom, left:right]).all()
    assert grain_directory.name.startswith(f"slide_{metadata['tile_image_coordinates']}_")
    assert sorted(path.name for path in grain_directory.glob("*.png")) == ["0z.png", "1z.png", "2z.png", "mask_1.png"]


@pytest.mark.parametrize("name", ["a.h5", "a.csv", "a.parquet", "a.zip", "a.html"])
def test_general_export_formats_support_slides(record_with_detector, get_simulated_slide, tmp_path, name):
    input_directory, _ = get_simulated_slide("ndpi")
    run = record_with_detector(input_directory, sheet=input_directory / "samples.csv")
    assert run.export(tmp_path / name).row_count == len(run.particles)
    assert set(run.particles.depth_m) == {1.25}
    if name == "a.h5":
        exported_run = meltline.open_run(tmp_path / name)
        particle_id = run.particles.particle_id.iloc[-1]
        assert exported_run.summary()["samples"] == run.summary()["samples"]
        assert (np.array(exported_run.stack(particle_id)) == np.array(run.stack(particle_id))).all()


@needs_real_slides
def test_real_annotation_files_are_read(tmp_path):
    slide = Slide(planes=1, width_px=2, height_px=2, centre_nm=(0, 0))
    ndpa_annotations = read_ndpa(next(SLIDE_DATA_DIRECTORY.glob("ndpa-sample/*")), slide, 1)
    assert len(ndpa_annotations) >= 7
    assert ndpa_annotations.class_names[0]

    maize_fields = read_annotated_fields(SLIDE_DATA_DIRECTORY / "maize-germination-yolo", Settings())
    assert len(maize_fields) == 75
    assert sum((field.annotations.class_names == "Germinated").sum() for field in maize_fields) == 385

    for name in ("paleopollen-sample", "tofsi-stack"):
        shutil.copytree(SLIDE_DATA_DIRECTORY / name, tmp_path / name)
    plane_counts_and_classes = [
        (field.open_stack().plane_count, sorted(field.annotations.class_names))
        for field in read_annotated_fields(tmp_path, Settings())
    ]
    assert plane_counts_and_classes == [(9, ["ind", "iso"]), (5, ["Quercus"])]
