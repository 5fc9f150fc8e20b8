"""Tests that each file in an input directory is either recorded, or reported in the summary as unread or pending."""

import logging
import shutil
from unittest import mock

import numpy as np
import pytest

import meltline
from meltline_drivers.flowcam import reader
from tests.helpers.in_process_watch import ABANDON_STEP, SETTLE_TIME_S, record_finished_input, record_steps
from tests.helpers.traceable_inputs import encode_image

SCREENSHOT_PNG = encode_image(np.pad(np.zeros((200, 300), np.uint8), 300, constant_values=230), ".png")


def find_notes(run, substring):
    return [note for note in run.summary()["notes"] if substring in note]


def find_single_note(run, substring):
    (note,) = find_notes(run, substring)
    return note


def test_directory_name_starting_with_decimal_point_is_not_hidden(run_factory, input_directory, output_path):
    first_input = run_factory.create_run("list", 4).write_files(input_directory / "ice")
    second_input = run_factory.create_run("list", 4).write_files(input_directory / ".5um filtered")
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers


@pytest.mark.parametrize(
    ("relative_path", "expected_text"),
    [
        ("firn.zip", "unpack"),
        ("ice/old.7z", "unpack"),
        ("firn.vbd", "export its data as CSV"),
        (".backup/ice.lst", "hidden"),
        ("crops/particle.webp", "not read"),
    ],
)
def test_unread_file_is_reported_in_note(run_factory, input_directory, output_path, relative_path, expected_text):
    run_factory.create_run("list", 4).write_files(input_directory / "ice")
    path = input_directory / relative_path
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"VispBinaryFile" if path.suffix == ".vbd" else b"PK")
    run = record_finished_input(input_directory, output_path)
    reported_path = relative_path.removesuffix("/ice.lst")  # The note names a hidden directory, not its files.
    assert expected_text in find_single_note(run, reported_path)


def test_complete_run_has_no_notes_on_unread_files(flowcam_directories, record_run):
    for directory in flowcam_directories.values():
        assert find_notes(record_run(directory), "not read") == []


@pytest.mark.parametrize(
    "relative_path",
    [
        "Screenshot 2024-04-08.png",
        "settings.png",
        "documents/flow cell.png",
        "ice/@eaDir/ice_000001.tif/SYNOFILE_THUMB_M.png",
    ],
)
def test_screenshot_or_thumbnail_is_not_recorded_as_particle(run_factory, input_directory, output_path, relative_path):
    run_factory.create_run("list", 4).write_files(input_directory / "ice")
    path = input_directory / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(SCREENSHOT_PNG)
    run = record_finished_input(input_directory, output_path)
    assert run.summary()["particles"] == 4
    assert run.summary()["raw_concentration_per_ml"] == pytest.approx(80)
    reported_path = relative_path.partition("/ice_")[0]  # The note names a thumbnail directory, not its files.
    assert "not read" in find_single_note(run, reported_path)


def test_sample_sheet_row_matches_sample_whose_directory_has_note(run_factory, input_directory, output_path, tmp_path):
    run_factory.create_run("list", 4).write_files(input_directory)
    (input_directory / "old.zip").write_bytes(b"PK")
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text("sample,depth_top_m,depth_bottom_m\nshare,1,2\n")
    run_path = record_finished_input(input_directory, output_path).path
    run = meltline.open_run(run_path, sample_sheet=sheet_path)
    assert run.summary()["samples"][0]["depth_top_m"] == 1
    assert not find_notes(run, "sample sheet")


def test_export_volume_is_read_from_summary_with_default_file_name(input_directory, output_path):
    rows = "".join(f"{row_id},{row_id + 5}.5,9.1,3.2\n" for row_id in range(1, 21))
    (input_directory / "data_export.csv").write_text(f"Particle ID,Diameter (ABD),Length,Width\n{rows}")
    (input_directory / "summary_export.csv").write_text("List File,run9.lst\n\nCount,20  of  20\nParticles / ml,400\n")
    summary = record_finished_input(input_directory, output_path).summary()
    assert summary["imaged_volume_ml"] == pytest.approx(0.05)
    assert summary["raw_concentration_per_ml"] == pytest.approx(400)


def test_rejection_is_logged(run_factory, input_directory, output_path, caplog):
    run_factory.create_run("frames", 3).write_files(input_directory / "ice")
    (input_directory / "ice/rawfile_000001.tif").write_bytes(b"II*\0")
    with caplog.at_level(logging.INFO):
        record_finished_input(input_directory, output_path)
    assert "rejected ice/rawfile_000001.tif" in caplog.text


@pytest.mark.parametrize("final_step", ["stop", ABANDON_STEP])
def test_rows_without_collage_at_exit_are_pending_until_recorded(run_factory, input_directory, output_path, final_step):
    input_run = run_factory.create_run("list", 8)
    input_run.write_files(input_directory / "ice", skipped_names=["ice_000002.tif", "ice_run_summary.txt"])
    run = record_steps(input_directory, output_path, [SETTLE_TIME_S, final_step])
    assert run.summary()["items"]["pending"] == 1
    assert "pending" in find_single_note(run, "ice/ice_000002.tif")

    input_run.write_files(input_directory / "ice")
    run = record_steps(input_directory, output_path, [SETTLE_TIME_S])
    assert run_factory.count_particles(run) == input_run.particle_numbers
    assert run.summary()["items"]["pending"] == 0
    assert not find_notes(run, "pending")


@pytest.mark.parametrize("name", ["rawfile_000001.tif", "rawfile_000003.tif"])
def test_frame_completed_immediately_before_stop_is_recorded(run_factory, input_directory, output_path, name):
    input_run = run_factory.create_run("frames", 4).write_files(input_directory / "ice")
    frame_path = input_directory / "ice" / name
    frame_path.write_bytes(frame_path.read_bytes()[:100])

    def generate_steps():
        yield 3.5
        input_run.write_files(input_directory / "ice")

    run = record_steps(input_directory, output_path, generate_steps())
    assert run_factory.count_particles(run) == input_run.particle_numbers
    assert run.summary()["items"] == {"seen": 4, "committed": 4, "rejected": 0, "pending": 0}


def test_input_that_was_never_scanned_is_pending(run_factory, input_directory, output_path):
    run_factory.create_run("list", 4).write_files(input_directory / "ice")
    run = record_steps(input_directory, output_path, [1, ABANDON_STEP], has_worker=False)
    assert run.summary()["items"]["pending"] == 1
    assert find_single_note(run, "pending")


def test_resumed_run_parses_only_new_list(run_factory, input_directory, output_path, tmp_path):
    for run_index in range(30):
        run_factory.create_run("list", 4).write_files(input_directory / f"run {run_index}")
        run_factory.create_run("images", 130)  # Advances the timestamps of later rows by two hours.
    record_finished_input(input_directory, output_path)
    new_input = run_factory.create_run("list", 4).write_files(tmp_path / "added")

    def generate_steps():
        shutil.move(tmp_path / "added", input_directory)
        yield SETTLE_TIME_S

    with mock.patch.object(reader, "parse_rows", wraps=reader.parse_rows) as parse_rows:
        run = record_steps(input_directory, output_path, generate_steps())
    assert len(run.particles) == 124
    assert run.summary()["items"]["pending"] == 0
    assert new_input.particle_numbers <= run_factory.count_particles(run)
    assert parse_rows.call_count <= 4
