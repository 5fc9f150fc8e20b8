"""Tests input files that are overwritten, edited, renamed or copied after they were recorded.

Files are identified by content: new content is recorded under any name, and recorded content is never recorded again.
"""

import shutil
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from meltline.pipeline.file_loader import read_image
from meltline_core.settings.pipeline import Settings
from meltline_drivers.discovery import file_tracker
from meltline_drivers.discovery.file_tracker import FileTracker
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.source_state import SourceState
from tests.helpers.in_process_watch import KILL_STEP, SETTLE_TIME_S, record_finished_input, record_steps
from tests.helpers.run_files import assert_same_rows
from tests.helpers.traceable_inputs import INPUT_KINDS, TABLE_KINDS, encode_image, write_or_append_file


def count_particles_by_sample(run):
    return {sample["name"]: sample["particles"] for sample in run.summary()["samples"]}


def write_incrementally(input_run, directory, interval_s=0.25):
    """Perform the file writes of `input_run` in order, yielding `interval_s` after each."""
    for name, content in input_run.file_writes:
        write_or_append_file(directory / name, content)
        yield interval_s


def write_noiseless_frames(directory, frames_with_particle):
    """Write 8 frames of 80 x 40 px. Those whose number is not in `frames_with_particle` are byte-identical."""
    directory.mkdir(exist_ok=True)
    background = np.tile(np.arange(190, 210, dtype=np.uint8).repeat(4), (40, 1))
    (directory / "cal_image_000001.tif").write_bytes(encode_image(background))
    for frame_number in range(8):
        frame = background.copy()
        if frame_number in frames_with_particle:
            cv2.circle(frame, (10 + 7 * frame_number, 20), 4, 40, -1)
        (directory / f"rawfile_{frame_number:06d}.tif").write_bytes(encode_image(frame))


def write_masks(directory, widths_px):
    """Write `0.png`, `1.png` and so on, each a binary image of a rectangle that is 3 px high."""
    directory.mkdir(exist_ok=True)
    for index, width_px in enumerate(widths_px):
        mask = np.pad(np.zeros((3, width_px), np.uint8), 5, constant_values=255)
        cv2.imwrite(str(directory / f"{index}.png"), mask)


@pytest.mark.parametrize("should_restart", [False, True])
def test_frames_that_overwrite_run_are_second_sample(run_factory, input_directory, output_path, should_restart):
    first_input = run_factory.create_run("frames", 20).write_files(input_directory / "ice")
    second_input = run_factory.create_run("frames", 50)

    def generate_steps():
        yield SETTLE_TIME_S
        for index, interval_s in enumerate(write_incrementally(second_input, input_directory / "ice")):
            yield KILL_STEP if should_restart and index == 8 else interval_s

    run = record_steps(input_directory, output_path, generate_steps())
    assert count_particles_by_sample(run) == {"ice": 40, "ice #2": 100}
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers


@pytest.mark.parametrize(("old_first_frame", "new_first_frame"), [(0, 1), (1, 0)])
def test_run_in_cleared_directory_is_second_sample(
    run_factory, input_directory, output_path, old_first_frame, new_first_frame
):
    run_factory.create_run("frames", 20, old_first_frame).write_files(input_directory / "ice")

    def generate_steps():
        yield SETTLE_TIME_S
        for path in list((input_directory / "ice").iterdir()):
            path.unlink()
        yield from write_incrementally(run_factory.create_run("frames", 50, new_first_frame), input_directory / "ice")

    run = record_steps(input_directory, output_path, generate_steps())
    assert count_particles_by_sample(run) == {"ice": 40, "ice #2": 100}


@pytest.mark.parametrize("kind", INPUT_KINDS)
def test_reprocessing_adds_shorter_run_that_overwrote_first(run_factory, input_directory, output_path, kind):
    first_input = run_factory.create_run(kind, 12).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    second_input = run_factory.create_run(kind, 6).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers
    assert count_particles_by_sample(run) == {"ice": len(first_input.particles), "ice #2": len(second_input.particles)}


# Filling a collage can take longer than the timeout, so the list has the longer interval.
@pytest.mark.parametrize(("kind", "interval_s"), [("list", 7.5), ("export", 1.0)])
def test_rows_written_before_their_images_do_not_get_pixels_of_previous_run(
    run_factory, input_directory, output_path, kind, interval_s
):
    first_input = run_factory.create_run(kind, 12).write_files(input_directory / "ice")
    second_input = run_factory.create_run(kind, 12)

    def generate_steps():
        yield SETTLE_TIME_S
        yield from write_incrementally(second_input, input_directory / "ice", interval_s)

    run = record_steps(input_directory, output_path, generate_steps())
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers
    assert not run.summary()["rejections"]


def test_rows_with_missing_collage_are_recorded_when_list_is_overwritten(run_factory, input_directory, output_path):
    skipped_names = ["ice_000002.tif", "ice_run_summary.txt"]
    run_factory.create_run("list", 8).write_files(input_directory / "ice", skipped_names)

    def generate_steps():
        yield SETTLE_TIME_S
        run_factory.create_run("list", 4).write_files(input_directory / "ice")
        yield SETTLE_TIME_S

    run = record_steps(input_directory, output_path, generate_steps())
    assert count_particles_by_sample(run) == {"ice": 8, "ice #2": 4}


@pytest.mark.parametrize(
    "edit_rows",
    [
        pytest.param(lambda rows: rows[:4] + rows[8:], id="middle deleted"),
        pytest.param(lambda rows: rows[:8], id="end deleted"),
        pytest.param(lambda rows: [rows[0], *reversed(rows[1:])], id="reordered"),
    ],
)
def test_list_edited_after_recording_is_rejected(run_factory, input_directory, output_path, edit_rows):
    row_count = 12
    input_run = run_factory.create_run("list", row_count).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    list_path = input_directory / "ice/ice.lst"
    lines = list_path.read_bytes().splitlines(keepends=True)
    list_path.write_bytes(b"".join(lines[:-row_count] + edit_rows(lines[-row_count:])))
    record_finished_input(input_directory, output_path)
    run = record_finished_input(input_directory, output_path)
    (rejection,) = run.summary()["rejections"]
    assert rejection["file"] == "ice.lst"
    assert "edited" in rejection["reason"]
    assert run_factory.count_particles(run) == input_run.particle_numbers
    assert run.summary()["imaged_volume_ml"] == pytest.approx(0.05)


def test_export_resaved_with_semicolons_is_not_recorded_again(run_factory, input_directory, output_path):
    input_run = run_factory.create_run("export", 6).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    csv_path = input_directory / "ice/ice.csv"
    csv_path.write_text(csv_path.read_text().replace(",16,16,", ",16.0,16.0,").replace(",", ";"))
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == input_run.particle_numbers
    assert run.summary()["rejections"] == []


def test_images_are_recorded_once_when_overwritten_renamed_and_copied(run_factory, input_directory, output_path):
    first_input = run_factory.create_run("images", 5).write_files(input_directory / "ice")
    second_input = run_factory.create_run("images", 7)

    def generate_steps():
        yield SETTLE_TIME_S
        second_input.write_files(input_directory / "ice")
        yield SETTLE_TIME_S
        (input_directory / "ice").rename(input_directory / "bag 12")
        yield SETTLE_TIME_S
        shutil.copytree(input_directory / "bag 12", input_directory / "backup")
        shutil.copyfile(input_directory / "bag 12/crop0.png", input_directory / "bag 12/favourite.png")
        yield SETTLE_TIME_S

    run = record_steps(input_directory, output_path, generate_steps())
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers
    assert count_particles_by_sample(run) == {"ice": 5, "ice #2": 7}
    notes = " ".join(run.summary()["notes"])
    assert "backup/crop0.png" in notes
    assert "favourite.png is left out" in notes


@pytest.mark.parametrize("kind", INPUT_KINDS)
def test_copy_is_not_recorded_after_original_is_overwritten(run_factory, input_directory, output_path, kind):
    first_input = run_factory.create_run(kind, 6).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    shutil.copytree(input_directory / "ice", input_directory / "kept")
    second_input = run_factory.create_run(kind, 6).write_files(input_directory / "ice")
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers


def test_list_directory_reused_for_images_is_read(run_factory, input_directory, output_path):
    list_input = run_factory.create_run("list", 4).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    shutil.rmtree(input_directory / "ice")
    image_input = run_factory.create_run("images", 8).write_files(input_directory / "ice")
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == list_input.particle_numbers + image_input.particle_numbers


@pytest.mark.parametrize("is_corrupt", [False, True])
@pytest.mark.parametrize(
    ("form", "pattern", "affected_row_count"), [("run", "ice_000002.tif", 40), ("export", "ice_0000[3-7].png", 5)]
)
def test_reprocessing_adds_pixels_to_rows_that_had_none(
    flowcam_directories, input_directory, output_path, form, pattern, affected_row_count, is_corrupt
):
    shutil.copytree(flowcam_directories[form], input_directory / "ice")
    delayed_paths = list((input_directory / "ice").glob(pattern))
    for path in delayed_paths:
        if is_corrupt:
            path.write_bytes(b"II*\0")
        else:
            path.unlink()
    particles = record_finished_input(input_directory, output_path).particles
    assert (~particles.has_pixels).sum() == affected_row_count

    for path in delayed_paths:
        shutil.copyfile(flowcam_directories[form] / path.name, path)
    assert record_finished_input(input_directory, output_path).particles.has_pixels.all()
    reference_run = record_finished_input(input_directory, output_path.with_name("reference.h5"))
    assert_same_rows(output_path, reference_run.path)


@pytest.mark.parametrize("second_directory_name", ["ice", "firn"])
def test_identical_empty_frames_all_count_towards_volume(input_directory, output_path, second_directory_name):
    instrument = {"um_per_px": 1, "flow_cell_depth_um": 100, "volume_cf": 1}
    write_noiseless_frames(input_directory / "ice", {2, 5})
    record_finished_input(input_directory, output_path, instrument=instrument)
    write_noiseless_frames(input_directory / second_directory_name, {3})
    samples = record_finished_input(input_directory, output_path, instrument=instrument).summary()["samples"]
    frame_volume_ml = 80 * 40 * 100e-12
    assert sorted(sample["particles"] for sample in samples) == [1, 2]
    assert [sample["imaged_volume_ml"] for sample in samples] == pytest.approx([8 * frame_volume_ml] * 2)


def test_identical_masks_are_distinct_particles(input_directory, output_path):
    write_masks(input_directory, [3, 3, 3])
    record_finished_input(input_directory, output_path)
    (input_directory / "1.png").rename(input_directory / "renamed.png")
    assert len(record_finished_input(input_directory, output_path).particles) == 3


@pytest.mark.parametrize("is_first_deleted", [False, True])
def test_mask_with_same_name_and_content_in_two_samples_counts_in_both(input_directory, output_path, is_first_deleted):
    write_masks(input_directory / "ice", [3, 4, 5, 6])
    record_finished_input(input_directory, output_path)
    if is_first_deleted:
        shutil.rmtree(input_directory / "ice")
    write_masks(input_directory / "firn", [3, 7, 8, 9])
    record_finished_input(input_directory, output_path)
    shutil.copytree(input_directory / "firn", input_directory / "backup")
    run = record_finished_input(input_directory, output_path)
    assert count_particles_by_sample(run) == {"ice": 4, "firn": 4}


def test_frames_resaved_with_other_compression_are_not_recorded_again(run_factory, input_directory, output_path):
    input_run = run_factory.create_run("frames", 6).write_files(input_directory / "ice")
    record_finished_input(input_directory, output_path)
    for path in (input_directory / "ice").iterdir():
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        cv2.imwrite(str(path), image, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == input_run.particle_numbers


@pytest.mark.parametrize(("kind", "name"), [("images", "crop2.png"), ("frames", "rawfile_000002.tif")])
def test_image_read_before_its_last_bytes_are_written_is_recorded_once(
    run_factory, input_directory, output_path, kind, name
):
    input_run = run_factory.create_run(kind, 3).write_files(input_directory / "ice")
    path = input_directory / "ice" / name
    complete_content = path.read_bytes()
    for content in (complete_content[:-3], complete_content):
        path.write_bytes(content)
        run = record_finished_input(input_directory, output_path)
        assert run_factory.count_particles(run) == input_run.particle_numbers


def test_rejection_is_recorded_once_when_its_reason_changes(run_factory, input_directory, output_path):
    run_factory.create_run("list", 4).write_files(input_directory / "ice")
    (input_directory / "bad").mkdir()
    (input_directory / "bad/bad.lst").write_text("version one\nnum-fields|3\n")
    record_finished_input(input_directory, output_path)
    (input_directory / "bad/bad.lst").write_text("version two\nnum-fields|3\n")  # The reason quotes the first line.
    rejections = record_finished_input(input_directory, output_path).summary()["rejections"]
    assert [rejection["file"] for rejection in rejections] == ["bad.lst"]


def test_sample_names_are_unique_when_directory_names_have_number_suffixes(run_factory, input_directory, output_path):
    names = ["ice #1", "ice", "ice #2"]
    for name in names:
        run_factory.create_run("list", 4).write_files(input_directory / name)
    run = record_finished_input([input_directory / name for name in names], output_path)
    assert count_particles_by_sample(run) == dict.fromkeys(names, 4)


def test_slow_file_system_is_checked_in_batches_until_change_is_detected(input_directory, monkeypatch):
    names = [f"{index}.png" for index in range(40)]
    tracker = FileTracker(SourceState(Settings(), "live", read_image), input_directory, "share")
    for name in names:
        (input_directory / name).write_bytes(b"old")
        tracker.mark_examined(name, stat_file(input_directory, name))
    changed_name = names[-1]
    (input_directory / changed_name).write_bytes(b"changed")
    stat_duration_s = 0.125
    checked_names = []

    def record_stat_call(directory, name):
        checked_names.append(name)
        return stat_file(directory, name)

    monkeypatch.setattr(file_tracker, "stat_file", record_stat_call)
    monkeypatch.setattr(file_tracker, "time", SimpleNamespace(monotonic=lambda: stat_duration_s * len(checked_names)))
    assert tracker.select_changed(names) == []
    assert len(checked_names) <= 10
    for _ in range(3):
        tracker.select_changed(names)
    assert tracker.select_changed(names) == [changed_name]


@pytest.mark.parametrize("kind", TABLE_KINDS)
@pytest.mark.parametrize("directory_names", [("run0", "run1"), ("backup of ice", "ice"), ("ice", "ice copy")])
def test_run_and_its_copy_are_recorded_once_in_any_listing_order(
    run_factory, input_directory, output_path, kind, directory_names
):
    input_run = run_factory.create_run(kind, 6)
    for name in directory_names:
        input_run.write_files(input_directory / name)
    run = record_finished_input(input_directory, output_path)
    assert run_factory.count_particles(run) == input_run.particle_numbers


def test_run_that_overwrites_rejected_copy_does_not_get_its_pixels(run_factory, input_directory, output_path):
    first_input = run_factory.create_run("export", 6).write_files(input_directory / "ice")
    second_input = run_factory.create_run("export", 6)

    def generate_steps():
        yield SETTLE_TIME_S
        csv_path = input_directory / "ice/ice.csv"
        lines = csv_path.read_bytes().splitlines(keepends=True)
        csv_path.write_bytes(b"".join(lines[:4]))
        shutil.copytree(input_directory / "ice", input_directory / "backup")
        shutil.rmtree(input_directory / "ice")
        yield 2 * SETTLE_TIME_S
        yield from write_incrementally(second_input, input_directory / "backup")
        yield SETTLE_TIME_S

    run = record_steps(input_directory, output_path, generate_steps())
    assert run_factory.count_particles(run) == first_input.particle_numbers + second_input.particle_numbers
