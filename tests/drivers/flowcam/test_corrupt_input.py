"""Tests corrupt FlowCam files: each is rejected by name, the other files are recorded, and totals stay correct."""

import cv2
import numpy as np
import pytest
import tifffile

from meltline_simulators.flowcam.file_formats import CALIBRATION_FRAME_COUNT
from tests.helpers.flowcam_lists import read_list_lines
from tests.helpers.simulated_flowcam import SMALL_OPTICS


def truncate_file(path, retained_fraction=0.5):
    content = path.read_bytes()
    path.write_bytes(content[: int(retained_fraction * len(content))])


def edit_list_rows(path, edit_rows):
    header_lines, rows = read_list_lines(path)
    path.write_text("".join(header_lines + edit_rows(rows)), encoding="utf-8")


def edit_csv_rows(path, edit_rows):
    header, *rows = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, *edit_rows(rows)]), encoding="utf-8")


def get_single_rejection(run):
    (rejection,) = run.summary()["rejections"]
    return rejection


def assert_volume_ends_at_last_row(run):
    frame_count = run.particles.frame.max() - CALIBRATION_FRAME_COUNT
    assert run.summary()["imaged_volume_ml"] == pytest.approx(frame_count * SMALL_OPTICS.frame_volume_ml)


@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_rows_of_truncated_collage_are_recorded_without_pixels(record_run, run_directory, retained_fraction):
    reference_summary = record_run(run_directory).summary()
    truncate_file(run_directory / "ice_000002.tif", retained_fraction)
    run = record_run(run_directory)
    assert get_single_rejection(run)["file"] == "ice_000002.tif"
    assert (~run.particles.has_pixels).sum() == 40
    assert run.summary()["concentration_per_ml"] == reference_summary["concentration_per_ml"]


def test_rows_of_truncated_mask_keep_their_pixels(record_run, run_directory):
    truncate_file(run_directory / "ice_000002_bin.tif")
    run = record_run(run_directory)
    assert "ice_000002_bin.tif" in get_single_rejection(run)["reason"]
    assert run.particles.has_pixels.all()


def test_collage_too_small_for_its_rows_is_rejected(record_run, run_directory):
    cv2.imwrite(str(run_directory / "ice_000001.tif"), np.full((20, 20), 99, np.uint8))
    assert "outside this image" in get_single_rejection(record_run(run_directory))["reason"]


def test_blank_collage_is_not_classified(record_run, run_directory):
    cv2.imwrite(str(run_directory / "ice_000001.tif"), np.zeros((480, 640), np.uint8))
    run = record_run(run_directory, model="icecore-sim")
    assert "40 of its 40 crops are blank" in get_single_rejection(run)["reason"]
    assert (run.particles.class_name[:40] == "unclassified").all()


def test_invalid_row_reduces_volume_proportionally(record_run, run_directory):
    reference_summary = record_run(run_directory).summary()
    list_path = run_directory / "ice.lst"
    lines = list_path.read_text().split("\n")
    lines[60] = lines[60].replace("0.2752", "oops")
    list_path.write_text("\n".join(lines))
    run = record_run(run_directory)
    rejection = get_single_rejection(run)
    assert rejection["file"] == "ice.lst"
    assert rejection["reason"] == "line 61: cal_const: 'oops' is not a number"
    assert run.summary()["particles"] == reference_summary["particles"] - 1
    assert run.summary()["raw_concentration_per_ml"] == pytest.approx(reference_summary["raw_concentration_per_ml"])


@pytest.mark.parametrize("has_summary", [True, False])
def test_volume_of_truncated_list_ends_at_last_row(record_run, run_directory, has_summary):
    truncate_file(run_directory / "ice.lst")
    if not has_summary:
        (run_directory / "ice_run_summary.txt").unlink()
    run = record_run(run_directory)
    assert "cut short" in get_single_rejection(run)["reason"]
    assert_volume_ends_at_last_row(run)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"017\nnum-fields|9\nid|int32\n", id="truncated header"),
        pytest.param(b"\x89PNG\r\n" + bytes(range(256)) * 9, id="binary"),
    ],
)
def test_unreadable_list_does_not_affect_other_runs(record_run, run_directory, content):
    reference_summary = record_run(run_directory).summary()
    (run_directory.parent / "bad").mkdir()
    (run_directory.parent / "bad" / "bad.lst").write_bytes(content)
    run = record_run(run_directory.parent)
    assert get_single_rejection(run)["file"] == "bad.lst"
    assert run.summary()["concentration_per_ml"] == reference_summary["concentration_per_ml"]


def test_ctx_file_with_invalid_number_is_rejected(record_run, run_directory):
    ctx_path = run_directory / "ice.ctx"
    ctx_path.write_text(ctx_path.read_text().replace("Depth=80", "Depth=deep"))
    rejection = get_single_rejection(record_run(run_directory))
    assert rejection["file"] == "ice.ctx"
    assert rejection["reason"] == "FlowCellDepth: 'deep' is not a number"


def test_volume_excludes_rejected_frames_and_includes_empty_frames(record_run, frame_directory):
    background = cv2.imread(str(frame_directory / "cal_image_000001.tif"), cv2.IMREAD_GRAYSCALE)
    partly_black_frame = background.copy()
    partly_black_frame[200:] = 0
    truncate_file(frame_directory / "rawfile_000000.tif")
    cv2.imwrite(str(frame_directory / "rawfile_000010.tif"), background[:100])
    tifffile.imwrite(frame_directory / "rawfile_000020.tif", partly_black_frame)
    cv2.imwrite(str(frame_directory / "rawfile_000030.tif"), background)
    summary = record_run(frame_directory).summary()
    rejected_names = [rejection["file"] for rejection in summary["rejections"]]
    assert rejected_names == ["rawfile_000000.tif", "rawfile_000010.tif", "rawfile_000020.tif"]
    assert summary["imaged_volume_ml"] == pytest.approx(57 * SMALL_OPTICS.frame_volume_ml)
    assert summary["items"] == {"seen": 60, "committed": 57, "rejected": 3, "pending": 0}


def test_exported_image_whose_size_differs_from_its_row_is_rejected(record_run, export_directory):
    cv2.imwrite(str(export_directory / "ice_00003.png"), np.full((300, 300), 99, np.uint8))
    run = record_run(export_directory)
    assert get_single_rejection(run)["file"] == "ice_00003.png"
    assert np.flatnonzero(~run.particles.has_pixels).tolist() == [2]


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize(
    "edit_rows",
    [
        pytest.param(lambda rows: [*rows[:-1:2], rows[-1]], id="alternate rows deleted"),
        pytest.param(lambda rows: rows[30:], id="first rows deleted"),
        pytest.param(lambda rows: rows + rows[-50:], id="last rows repeated"),
        pytest.param(lambda rows: [*rows[:20], rows[20][:30], "\0" * 1_200_000, *rows[70:]], id="null bytes"),
    ],
)
def test_missing_or_repeated_rows_do_not_change_concentration(record_run, run_directory, edit_rows, has_summary):
    reference_summary = record_run(run_directory).summary()
    edit_list_rows(run_directory / "ice.lst", edit_rows)
    if not has_summary:
        (run_directory / "ice_run_summary.txt").unlink()
    summary = record_run(run_directory).summary()
    assert {rejection["file"] for rejection in summary["rejections"]} == {"ice.lst"}
    assert summary["particles"] <= reference_summary["particles"]
    assert summary["raw_concentration_per_ml"] == pytest.approx(reference_summary["raw_concentration_per_ml"])


@pytest.mark.parametrize("null_byte_count", [0, 100, 100_000, 1_200_000])
def test_list_that_ends_early_or_in_null_bytes_keeps_its_rows(record_run, run_directory, null_byte_count):
    edit_list_rows(run_directory / "ice.lst", lambda rows: [*rows[:40], "\0" * null_byte_count])
    (run_directory / "ice_run_summary.txt").unlink()
    ctx_path = run_directory / "ice.ctx"
    ctx_path.write_text(ctx_path.read_text().replace("Total=60", "Total=600"))
    run = record_run(run_directory)
    assert len(run.particles) == 40
    assert get_single_rejection(run)["file"] == "ice.lst"
    assert_volume_ends_at_last_row(run)


def test_run_with_word_images_in_collage_names_is_not_treated_as_selection(record_run, run_directory):
    def truncate_and_rename_collages(rows):
        return [row.replace("ice_0", "dust_images_2_0") for row in rows[:40]]

    edit_list_rows(run_directory / "ice.lst", truncate_and_rename_collages)
    assert "summary counts" in get_single_rejection(record_run(run_directory))["reason"]


@pytest.mark.parametrize("final_text", ["AcceptableBottom=4", "RawImageTotal=6", "RawImageTotal=60\n", "VolumeCF=0.8"])
def test_truncated_ctx_file_is_not_used_for_volume(record_run, run_directory, final_text):
    ctx_path = run_directory / "ice.ctx"
    text = ctx_path.read_text()
    ctx_path.write_text(text[: text.index(final_text)] + final_text)
    (run_directory / "ice_run_summary.txt").unlink()
    run = record_run(run_directory)
    assert get_single_rejection(run)["file"] == "ice.ctx"
    assert run.summary()["imaged_volume_ml"] is None


@pytest.mark.parametrize(
    "edit_rows",
    [
        pytest.param(lambda rows: [",,px,px,px,px,,µm/px,µm,µm,,,µm,µm,\n", *rows], id="units"),
        pytest.param(lambda rows: [*rows, "Total,,,,,,,,512.5,600.1,,,,,\n"], id="total"),
        pytest.param(
            lambda rows: [*rows, f",{sum(range(len(rows) + 1))},9,9,9,9,9,9,512.5,600.1,9,9,9,9,\n"], id="column sums"
        ),
        pytest.param(lambda rows: [*rows, "checked on Monday\n"], id="comment"),
    ],
)
def test_non_particle_line_in_export_does_not_change_totals(record_run, export_directory, edit_rows):
    reference_summary = record_run(export_directory).summary()
    edit_csv_rows(export_directory / "ice.csv", edit_rows)
    run = record_run(export_directory)
    assert "is not a particle" in get_single_rejection(run)["reason"]
    for key in ("particles", "imaged_volume_ml", "mass_concentration_ng_ml"):
        assert run.summary()[key] == reference_summary[key]


def test_utf8_export_may_use_no_break_space_and_unicode_minus_in_numbers(record_run, tmp_path):
    table = "Particle ID,Diameter (ABD) (µm),Sum Intensity,Feret Angle Max\n1,2.5,12\u00a0345.5,\u221265\n"
    (tmp_path / "ice.csv").write_text(table, encoding="utf-8")
    particles = record_run(tmp_path).particles
    assert particles[["sum_intensity", "feret_angle_max_deg"]].values.tolist() == [[12345.5, -65]]
