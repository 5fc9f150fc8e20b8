"""Tests the FlowCam driver on files from real instruments, against the values that VisualSpreadsheet wrote."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from meltline_drivers.flowcam.ctx_file import read_ctx_file
from meltline_drivers.flowcam.summary import read_summary
from meltline_models.model_directory import SHIPPED_MODELS_DIRECTORY
from tests.helpers.flowcam_lists import read_list_lines
from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY, list_complete_real_runs
from tests.helpers.skip_markers import needs_real_flowcam_data

pytestmark = needs_real_flowcam_data
STATION_40_DIRECTORY = FLOWCAM_DATA_DIRECTORY / "station40-vs4.0-run" / "416_Station40_09012015_10x"
"""A run of a diluted sample, with timestamps in UTC."""


@pytest.fixture
def local_time_directory():
    """Return a run that has timestamps in local time, and both a list and a data CSV. Tests must not modify it."""
    return list_complete_real_runs()[1]


def copy_run_without_images(directory, parent_directory, *excluded_patterns):
    """Copy `directory` into `parent_directory` as writable files, and return the copy."""
    ignore = shutil.ignore_patterns("*.tif", *excluded_patterns)
    return shutil.copytree(directory, parent_directory / directory.name, ignore=ignore, copy_function=shutil.copyfile)


def replace_file_text(directory, pattern, old_text, new_text):
    path = next(directory.glob(pattern))
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


def read_list_table(path):
    """Return the cells of a `.lst` file as a DataFrame of strings."""
    header_lines, rows = read_list_lines(path)
    field_names = [line.split("|")[0] for line in header_lines[2:]]
    return pd.DataFrame([row.removesuffix("\n").split("|") for row in rows], columns=field_names)


@pytest.mark.parametrize(
    ("dataset_name", "row_count", "crop_count"),
    [
        ("morphocut-comics", 506, 506),
        ("pml-library", 33, 33),
        ("rflowcam-2015-lst", 7937, 0),
        ("station40-vs4.0-run", 3122, 3122),
        ("ukceh-mono-export", 475, 475),
        ("vickot-vs4.19-runs", 3000, 3000),
        ("zooimage-vs1.5-run", 1414, 162),
        ("icelearning-examples", 9, 9),
    ],
)
def test_dataset_gives_exact_row_and_crop_counts(record_run, dataset_name, row_count, crop_count):
    run = record_run(FLOWCAM_DATA_DIRECTORY / dataset_name)
    assert len(run.particles) == row_count
    assert run.particles.has_pixels.sum() == crop_count
    assert len(run.rejections) == 0
    assert run.particles.particle_id.is_unique


@pytest.mark.parametrize("directory", list_complete_real_runs(), ids=lambda directory: directory.name[-45:])
def test_volume_concentration_and_diameters_match_vendor_values(record_run, directory):
    run = record_run(directory)
    summary = run.summary()
    vendor_summary_text = next(directory.glob("*_run_summary.txt")).read_text()
    vendor_volume_ml = float(re.search(r"Fluid Volume Imaged:\s*([\d.]+)", vendor_summary_text)[1])
    assert summary["imaged_volume_ml"] == pytest.approx(vendor_volume_ml, rel=0.002)
    assert not summary["provisional"]

    expected_concentration_per_ml = summary["particles"] / vendor_volume_ml
    for csv_path in directory.glob("*_summary.csv"):
        expected_concentration_per_ml = float(re.search(r"Particles / ml,\s*(\d+)", csv_path.read_text())[1])
    assert summary["raw_concentration_per_ml"] == pytest.approx(expected_concentration_per_ml, rel=0.002)

    vendor_table = read_list_table(next(directory.glob("*.lst")))
    np.testing.assert_allclose(run.particles.diameter_abd_um, vendor_table.abd_diameter.astype(float), rtol=1e-6)
    np.testing.assert_allclose(run.particles.diameter_esd_um, vendor_table.esd_diameter.astype(float), rtol=1e-6)


def test_data_csv_gives_same_results_as_its_list(record_run, local_time_directory):
    list_run = record_run(local_time_directory)
    export_run = record_run(local_time_directory / f"{local_time_directory.name}.csv")
    for column in ("diameter_abd_um", "fiber_curl", "geodesic_length_um", "convexity", "frame", "instrument_time_s"):
        np.testing.assert_allclose(list_run.particles[column], export_run.particles[column], rtol=2e-3, atol=1e-3)
    assert export_run.particles.has_pixels.all()
    assert export_run.summary()["imaged_volume_ml"] == list_run.summary()["imaged_volume_ml"]


def test_local_timestamps_are_converted_to_utc(record_run, local_time_directory):
    first_time_utc = record_run(local_time_directory).particles.time_utc.min()
    start_utc_s = read_ctx_file(next(local_time_directory.glob("*.ctx"))).start_utc_s
    assert 0 < first_time_utc.timestamp() - start_utc_s < 20


def test_missing_masks_are_rebuilt_from_outlines(record_run, tmp_path):
    ignore = shutil.ignore_patterns("*_bin.tif")
    run = record_run(shutil.copytree(STATION_40_DIRECTORY, tmp_path / STATION_40_DIRECTORY.name, ignore=ignore))
    sampled_rows = run.particles[::20].itertuples()
    has_exact_area = [run.mask(row.particle_id).sum() == row.filled_area_px2 for row in sampled_rows]
    assert np.mean(has_exact_area) > 0.98


def test_missing_collages_do_not_bias_class_concentrations(record_run, tmp_path):
    sample_name = STATION_40_DIRECTORY.name
    ignore_odd_collages = shutil.ignore_patterns("*[13579].tif", "*[13579]_bin.tif")
    partial_directory = shutil.copytree(STATION_40_DIRECTORY, tmp_path / sample_name, ignore=ignore_odd_collages)
    # The predictions need only be repeatable, so `um_per_px_range` is changed to include this run's pixel size.
    model_directory = shutil.copytree(SHIPPED_MODELS_DIRECTORY / "flowcam-general", tmp_path / "model")
    manifest_path = model_directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"um_per_px_range": [0.5, 0.6]}))
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text(f"sample,volume_before_ml,volume_after_ml\n{sample_name},1,3\n")

    complete_summary = record_run(STATION_40_DIRECTORY, model=model_directory, sheet=sheet_path).summary()
    partial_summary = record_run(partial_directory, model=model_directory, sheet=sheet_path).summary()

    complete_classes = complete_summary["classes"]
    partial_classes = partial_summary["classes"]
    most_common_class = max(complete_classes, key=lambda class_name: complete_classes[class_name]["count"])
    lower_limit, upper_limit = partial_classes[most_common_class]["concentration_interval_per_ml"]
    assert lower_limit < complete_classes[most_common_class]["concentration_per_ml"] < upper_limit
    assert partial_classes["unclassified"]["count"] == partial_summary["flags"]["without_pixels"] > 1000
    total_per_ml = sum(statistics["concentration_per_ml"] or 0 for statistics in partial_classes.values())
    assert total_per_ml == pytest.approx(complete_summary["concentration_per_ml"])


def test_diluted_run_outside_model_pixel_size_range_has_only_raw_concentration(record_run):
    summary = record_run(STATION_40_DIRECTORY, model="flowcam-general").summary()
    assert summary["flags"]["out_of_range"] == 3122
    assert summary["raw_concentration_per_ml"] == pytest.approx(3122 / 0.2510, rel=0.002)
    assert summary["concentration_per_ml"] is None
    assert all(statistics["corrected"] is None for statistics in summary["classes"].values())
    assert any("SampleDilution of 0.3333" in note for note in summary["samples"][0]["notes"])


def test_ctx_and_summary_files_of_older_software_versions_are_read():
    assert read_ctx_file(FLOWCAM_DATA_DIRECTORY / "bigelow-vs3.4-ctx" / "201-045311.ctx").is_triggered
    summaries = [read_summary(path) for path in (FLOWCAM_DATA_DIRECTORY / "bernhardt-summaries").iterdir()]
    assert len(summaries) == 2
    for summary in summaries:
        assert summary.particle_count
        assert summary.volume_ml


@pytest.mark.parametrize("excluded_patterns", [["*.ctx"], [], ["*summary*"]])
@pytest.mark.parametrize("timezone", ["America/New_York", None])
def test_utc_timestamps_are_not_shifted(record_run, tmp_path, excluded_patterns, timezone):
    directory = copy_run_without_images(STATION_40_DIRECTORY, tmp_path, *excluded_patterns)
    if "*.ctx" not in excluded_patterns:
        replace_file_text(directory, "*.ctx", "SoftwareVersion=4.0.27", "SoftwareVersion=3.4.5")
    first_time_utc = record_run(directory, instrument={"timezone": timezone}).particles.time_utc.min()
    assert f"{first_time_utc:%F %T}" == "2017-02-01 00:00:25"


def test_timezone_setting_is_used_if_ctx_start_time_is_invalid(record_run, local_time_directory, tmp_path):
    directory = copy_run_without_images(local_time_directory, tmp_path)
    replace_file_text(directory, "*.ctx", "RunStartTime=2024-04-08", "RunStartTime=08/04/2024")
    notes = " ".join(record_run(directory).summary()["samples"][0]["notes"])
    assert "RunStartTime" in notes
    assert "--timezone" in notes
    first_time_utc = record_run(directory, instrument={"timezone": "Europe/Stockholm"}).particles.time_utc.min()
    assert f"{first_time_utc:%F %T}" == "2024-04-08 09:11:01"


@pytest.mark.parametrize("excluded_patterns", [[], ["*.ctx"]])
def test_volume_of_uncalibrated_run_is_scaled_by_pixel_size_setting(
    record_run, local_time_directory, tmp_path, excluded_patterns
):
    directory = copy_run_without_images(local_time_directory, tmp_path, "*.csv", *excluded_patterns)
    replace_file_text(directory, "*.lst", "|0.5544|", "|1.0000|")
    replace_file_text(directory, "*summary.txt", "0.0290", "0.0944")
    assert record_run(directory).summary()["imaged_volume_ml"] is None
    calibrated_summary = record_run(directory, instrument={"um_per_px": 0.5544}).summary()
    assert calibrated_summary["imaged_volume_ml"] == pytest.approx(0.029028, rel=1e-3)


def test_data_csv_in_subdirectory_of_its_run_is_skipped(record_run, local_time_directory, tmp_path):
    directory = copy_run_without_images(local_time_directory, tmp_path, "*.csv")
    copy_run_without_images(local_time_directory, directory, "*.lst", "*.ctx", "*.edg", "*.txt")
    summary = record_run(directory).summary()
    assert summary["particles"] == 1000
    assert summary["rejections"] == []
