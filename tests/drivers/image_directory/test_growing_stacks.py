"""Tests that a specimen's multi-page TIFF is recorded as one particle, even if it is written one plane at a time."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from tests.helpers.in_process_watch import record_finished_input, record_steps
from tests.helpers.stepped_source import SteppedSource

PLANES = np.random.default_rng(0).integers(100, 200, (5, 64, 64), np.uint8)
POLL_INTERVAL_S = 0.5


@pytest.fixture
def source(tmp_path, monkeypatch):
    # The scanner delays the next directory listing according to the CPU time of the previous one.
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    return SteppedSource(tmp_path / "share")


def append_plane(path, plane):
    tifffile.imwrite(path, plane, append=True, metadata=None)


def write_stack_with_tifffile(path, planes):
    path.unlink(missing_ok=True)
    for plane in planes:
        append_plane(path, plane)


def write_stack_with_libtiff(path, planes):
    path.unlink(missing_ok=True)
    path.write_bytes(imagecodecs.tiff_encode(planes, photometric="minisblack"))


def advance_clock(source, duration_s):
    for _ in range(round(duration_s / POLL_INTERVAL_S)):
        source._poll_after(POLL_INTERVAL_S)


def test_growing_stack_is_dispatched_only_when_complete(source):
    complete_path = source.input_directory / "a.tif"
    tifffile.imwrite(complete_path, PLANES[::-1], photometric="minisblack")
    advance_clock(source, 40)
    growing_path = source.input_directory / "b.tif"
    for plane, interval_s in zip(PLANES, [1.5, 12, 12, 12, 40], strict=True):
        append_plane(growing_path, plane)
        advance_clock(source, interval_s)
    dispatched_contents = [work_group.file_contents for work_group in source.work_groups]
    assert dispatched_contents == [[complete_path.read_bytes()], [growing_path.read_bytes()]]


def test_single_page_tiff_is_dispatched_within_seconds(source):
    append_plane(source.input_directory / "a.tif", PLANES[0])
    advance_clock(source, 8)  # In a new directory, the scanner first waits for a particle list.
    assert source.dispatched_count == 1
    append_plane(source.input_directory / "b.tif", PLANES[1])
    advance_clock(source, 5)
    assert source.dispatched_count == 2
    assert source.scanner.pending_count == 0


def test_deferred_stack_is_recorded_at_stop(input_directory, output_path):
    tifffile.imwrite(input_directory / "a.tif", PLANES, photometric="minisblack")
    run = record_steps(input_directory, output_path, [1])
    assert len(run.particles) == 1
    assert run.summary()["items"]["pending"] == 0


@pytest.mark.parametrize("recorded_plane_count", [1, 3])
@pytest.mark.parametrize(
    "write_stack", [write_stack_with_tifffile, write_stack_with_libtiff], ids=["tifffile", "libtiff"]
)
def test_stack_extended_after_recording_is_rejected(input_directory, output_path, write_stack, recorded_plane_count):
    write_stack(input_directory / "a.tif", PLANES[:recorded_plane_count])
    record_finished_input(input_directory, output_path)
    write_stack(input_directory / "a.tif", PLANES)
    run = record_finished_input(input_directory, output_path)
    assert len(run.particles) == 1
    assert [rejection["file"] for rejection in run.summary()["rejections"]] == ["a.tif"]


def test_different_stack_with_recorded_file_name_is_second_particle(input_directory, output_path):
    tifffile.imwrite(input_directory / "a.tif", PLANES[:2], photometric="minisblack")
    record_finished_input(input_directory, output_path)
    tifffile.imwrite(input_directory / "a.tif", PLANES[::-1], photometric="minisblack")
    run = record_finished_input(input_directory, output_path)
    assert len(run.particles) == 2
    assert run.summary()["rejections"] == []
