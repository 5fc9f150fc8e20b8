"""Tests each FlowCam input format (list, frames, export, images), as written and as resaved by other programs."""

import csv
import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest

from tests.helpers.flowcam_lists import read_list_lines
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run

MEASUREMENT_COLUMNS = ["diameter_abd_um", "diameter_esd_um", "length_um", "intensity"]


def resave_csv(
    path,
    *,
    delimiter=",",
    decimal_separator=".",
    has_title=False,
    has_uppercase_header=False,
    has_empty_rows=False,
    encoding="utf-8",
):
    """Rewrite the CSV file at `path` with the same values in another layout, as a spreadsheet program might."""
    header, *rows = csv.reader(path.read_text().splitlines())
    if has_uppercase_header:
        header = [column_name.upper() for column_name in header]
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, delimiter=delimiter)
        if has_title:
            writer.writerows([["Core 7, bag 12"], []])
        writer.writerow(header)
        for row in rows:
            writer.writerow([cell.replace(".", decimal_separator) for cell in row])
            if has_empty_rows:
                writer.writerow([""] * len(row))


def test_list_frames_and_export_of_same_sample_give_same_results(record_run, flowcam_directories):
    list_run = record_run(flowcam_directories["run"])
    frame_run = record_run(flowcam_directories["frames"])
    export_run = record_run(flowcam_directories["export"])
    ground_truth = json.loads((flowcam_directories["run"] / "truth.json").read_text())
    row_index = 5
    expected_crop = list_run.crop(list_run.particles.particle_id[row_index])
    expected_mask = list_run.mask(list_run.particles.particle_id[row_index])
    for run in (frame_run, export_run):
        np.testing.assert_allclose(
            run.particles[MEASUREMENT_COLUMNS], list_run.particles[MEASUREMENT_COLUMNS], atol=0.006
        )
        assert (run.crop(run.particles.particle_id[row_index]) == expected_crop).all()
    assert (frame_run.mask(frame_run.particles.particle_id[row_index]) == expected_mask).all()
    for run in (list_run, frame_run, export_run):
        assert run.summary()["imaged_volume_ml"] == pytest.approx(ground_truth["imaged_volume_ml"], rel=1e-4)


def test_rolling_background_detects_same_particles_as_calibration_image(record_run, frame_directory):
    expected_particles = record_run(frame_directory).particles
    (frame_directory / "cal_image_000001.tif").unlink()
    particles = record_run(frame_directory).particles
    assert particles.frame.tolist() == expected_particles.frame.tolist()
    np.testing.assert_allclose(particles.diameter_abd_um, expected_particles.diameter_abd_um, rtol=0.02)


def test_frames_without_ctx_file_give_only_counts_unless_instrument_is_configured(record_run, frame_directory):
    reference_summary = record_run(frame_directory).summary()
    (frame_directory / "ice.ctx").unlink()
    run = record_run(frame_directory)
    summary = run.summary()
    assert summary["particles"] == reference_summary["particles"]
    assert run.particles.diameter_abd_um.isna().all()
    assert run.particles.area_px2.notna().all()
    for key in ("imaged_volume_ml", "concentration_per_ml", "size_by_number"):
        assert summary[key] is None
    assert "give um_per_px" in " ".join(summary["samples"][0]["notes"])

    instrument = {
        "um_per_px": SMALL_OPTICS.um_per_px,
        "flow_cell_depth_um": 80,
        "volume_cf": 0.85,
        "region_px": SMALL_OPTICS.region_px,
    }
    configured_summary = record_run(frame_directory, instrument=instrument).summary()
    assert configured_summary["concentration_per_ml"] == reference_summary["concentration_per_ml"]


def test_images_without_table_are_measured(record_run, export_directory):
    expected_particles = record_run(export_directory).particles
    for csv_path in export_directory.glob("*.csv"):
        csv_path.unlink()
    particles = record_run(export_directory, instrument={"um_per_px": SMALL_OPTICS.um_per_px}).particles
    assert particles.source_file.tolist() == expected_particles.source_file.tolist()
    assert np.mean(np.isclose(particles.diameter_abd_um, expected_particles.diameter_abd_um, rtol=0.02)) > 0.9


def test_each_run_directory_in_tree_is_one_sample(record_run, tmp_path):
    root_directory = tmp_path / "tree"
    for seed, (name, form) in enumerate([("a/1", "run"), ("a/2 (x.y)", "frames"), ("b/1", "export")]):
        simulate_run(root_directory / name, 12, form, seed=seed)
    shutil.copy(root_directory / "b/1/1.csv", root_directory / "everything.csv")
    (root_directory / "a/loop").symlink_to(root_directory)
    summary = record_run([root_directory, root_directory / "a"]).summary()
    assert [sample["name"] for sample in summary["samples"]] == ["a/1", "a/2 (x.y)", "b/1"]
    assert summary["imaged_volume_ml"] == pytest.approx(36 * SMALL_OPTICS.frame_volume_ml, rel=1e-3)
    assert "everything.csv is left out" in summary["notes"][0]


@pytest.mark.parametrize(
    "csv_options",
    [
        {"delimiter": ";", "decimal_separator": ","},
        {"delimiter": "\t"},
        {"has_title": True, "has_empty_rows": True},
        {"has_uppercase_header": True, "encoding": "utf-8-sig"},
    ],
    ids=str,
)
def test_resaved_export_gives_same_rows(record_run, export_directory, csv_options):
    expected_particles = record_run(export_directory).particles.drop(columns="particle_id")
    resave_csv(export_directory / "ice.csv", **csv_options)
    particles = record_run(export_directory).particles.drop(columns="particle_id")
    pd.testing.assert_frame_equal(particles, expected_particles)


def test_list_with_crlf_uppercase_file_names_and_reversed_columns_gives_same_rows(record_run, run_directory):
    expected_particles = record_run(run_directory).particles
    header_lines, rows = read_list_lines(run_directory / "ice.lst")
    version_line, field_count_line, *field_lines = header_lines
    reversed_rows = ["|".join(reversed(row.removesuffix("\n").split("|"))) + "\n" for row in rows]
    text = "".join([version_line, field_count_line, *reversed(field_lines), *reversed_rows])
    (run_directory / "ice.lst").unlink()
    (run_directory / "RENAMED.LST").write_text(text, newline="\r\n")
    (run_directory / "ice_000002.tif").rename(run_directory / "ICE_000002.TIF")
    run = record_run(run_directory)
    columns = [*MEASUREMENT_COLUMNS, "has_pixels", "frame"]
    pd.testing.assert_frame_equal(run.particles[columns], expected_particles[columns])
    assert run.summary()["imaged_volume_ml"] == pytest.approx(60 * SMALL_OPTICS.frame_volume_ml)


def test_colour_frames_give_colour_crops(record_run, frame_directory):
    greyscale_particles = record_run(frame_directory).particles
    blue_offset = np.array([1, 0, 0], np.uint8)
    for path in frame_directory.glob("rawfile*"):
        cv2.imwrite(str(path), cv2.imread(str(path)) + blue_offset)
    run = record_run(frame_directory)
    assert run.particles.area_px2.tolist() == greyscale_particles.area_px2.tolist()
    assert run.crop(run.particles.particle_id[0]).shape[2] == 3
