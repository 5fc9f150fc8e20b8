"""Tests that each FlowCam run in an input is counted once, and that each skipped duplicate is reported.

A selection is a list that VisualSpreadsheet saves from a subset of a run's particles.
"""

import shutil

import cv2
import numpy as np
import pytest

from meltline_core.errors import InputError
from tests.helpers.flowcam_lists import read_list_lines
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run

EVERY_FIFTH_ROW = slice(2, None, 5)
DIAMETER_COLUMN_INDEX = 8


def write_selection(run_directory, output_directory, row_slice=EVERY_FIFTH_ROW):
    """Save the rows in `row_slice` as the selection `dust.lst`, with new ids and copies of the run's sidecar files."""
    header_lines, rows = read_list_lines(run_directory / "ice.lst")
    selected_rows = [f"{row_id}|{row.partition('|')[2]}" for row_id, row in enumerate(rows[row_slice], 1)]
    text = "".join(header_lines + selected_rows).replace("ice_0", "dust_images_0")
    output_directory.mkdir(exist_ok=True)
    (output_directory / "dust.lst").write_text(text)
    shutil.copy(run_directory / "ice.ctx", output_directory / "dust.ctx")
    shutil.copy(run_directory / "ice_run_summary.txt", output_directory / "dust_run_summary.txt")


def assert_skipped_with_note(summary, reference_summary, skipped_name):
    """Assert that `skipped_name` is reported in a note, and that the totals are those of `reference_summary`."""
    assert summary["particles"] == reference_summary["particles"]
    assert summary["imaged_volume_ml"] == reference_summary["imaged_volume_ml"]
    assert not summary["rejections"]
    assert skipped_name in summary["notes"][0]
    assert "left out" in summary["notes"][0]


@pytest.mark.parametrize("selection_directory", ["ice", "ice/dust", "a selection", "."])
def test_selection_is_skipped_in_any_directory(record_run, run_directory, selection_directory):
    reference_summary = record_run(run_directory).summary()
    write_selection(run_directory, run_directory.parent / selection_directory)
    assert_skipped_with_note(record_run(run_directory.parent).summary(), reference_summary, "dust.lst")


@pytest.mark.parametrize("form", ["run", "frames", "export"])
def test_copied_directory_is_skipped(record_run, flowcam_directories, tmp_path, form):
    reference_summary = record_run(flowcam_directories[form]).summary()
    for name in ("ice", "ice - Copy"):
        shutil.copytree(flowcam_directories[form], tmp_path / name)
    assert_skipped_with_note(record_run(tmp_path).summary(), reference_summary, "ice - Copy/")


def test_sorted_copy_of_export_is_skipped(record_run, export_directory):
    reference_summary = record_run(export_directory).summary()
    header, *rows = (export_directory / "ice.csv").read_text().splitlines(keepends=True)
    rows.sort(key=lambda row: row.split(",")[DIAMETER_COLUMN_INDEX])
    (export_directory / "by size.csv").write_text("".join([header, *rows]))
    assert_skipped_with_note(record_run(export_directory).summary(), reference_summary, "by size.csv")


def test_exported_images_in_subdirectory_of_their_run_are_skipped(record_run, run_directory, export_directory):
    reference_summary = record_run(run_directory).summary()
    shutil.copytree(export_directory, run_directory / "images", ignore=shutil.ignore_patterns("*.csv"))
    assert_skipped_with_note(record_run(run_directory).summary(), reference_summary, "ice_00001.png")


def test_selection_that_overlaps_another_is_rejected(record_run, run_directory, tmp_path):
    selections_directory = tmp_path / "selections"
    selections_directory.mkdir()
    write_selection(run_directory, selections_directory / "a", slice(0, 100))
    write_selection(run_directory, selections_directory / "b", slice(80, 140))
    summary = record_run(selections_directory).summary()
    assert summary["particles"] == 100
    assert "some of its particles are also in ../a/dust.lst" in summary["rejections"][0]["reason"]


def test_same_measurements_with_other_timestamps_are_separate_sample(record_run, run_directory):
    list_path = shutil.copytree(run_directory, run_directory.with_name("later")) / "ice.lst"
    list_path.write_text(list_path.read_text().replace("|20", "|21"))
    assert len(record_run(run_directory.parent).summary()["samples"]) == 2


def test_export_of_other_run_in_list_directory_is_read(record_run, run_directory, tmp_path):
    for csv_path in simulate_run(tmp_path / "firn", 12, "export", seed=1).glob("*.csv"):
        shutil.copy(csv_path, run_directory)
    summary = record_run(run_directory).summary()
    assert summary["imaged_volume_ml"] == pytest.approx(72 * SMALL_OPTICS.frame_volume_ml, rel=1e-3)


def test_export_in_parent_directory_of_other_run_is_read(record_run, tmp_path):
    parent_directory = simulate_run(tmp_path / "top", 12, "export", seed=1)
    for image_path in parent_directory.glob("*.png"):
        image_path.unlink()
    (parent_directory / "top.csv").rename(parent_directory / "data_export.csv")
    simulate_run(parent_directory / "old", 10, "export", seed=2)
    summary = record_run(parent_directory).summary()
    assert summary["imaged_volume_ml"] == pytest.approx(22 * SMALL_OPTICS.frame_volume_ml, rel=1e-3)


def test_summary_without_particle_rows_is_rejected(record_run, export_directory, run_directory):
    (export_directory / "ice.csv").write_bytes(b"")
    for path in [*run_directory.glob("*.tif"), run_directory / "ice.lst"]:
        path.unlink()
    rejections = record_run([export_directory, run_directory.parent.parent]).summary()["rejections"]
    assert sorted(rejection["file"] for rejection in rejections) == ["ice_run_summary.txt", "ice_summary.csv"]


def test_crops_named_after_their_frame_are_not_read_as_frames(record_run, tmp_path):
    crop = np.pad(np.full((9, 9), 20, np.uint8), 9, constant_values=200)
    for index in range(3):
        cv2.imwrite(str(tmp_path / f"frame12_p{index}.png"), crop)
    assert record_run(tmp_path).summary()["samples"][0]["kind"] == "images"


def test_input_with_only_archives_raises_error_that_suggests_unpacking(record_run, tmp_path):
    (tmp_path / "runs.zip").write_bytes(b"PK")
    (tmp_path / "contents.csv").write_text("file,bytes\nruns.zip,2\n")
    with pytest.raises(InputError, match="unpack"):
        record_run(tmp_path)
