"""The copy of a run file whose images are copied in the background."""

import errno
import threading

import h5py
import numpy as np
import pytest

from meltline_results.storage import file_copy


@pytest.fixture
def run_path(record_run, flowcam_directories):
    return record_run(flowcam_directories["run"]).path


def intercept_image_copy(monkeypatch, before_copy):
    copy_ranges = file_copy._copy_ranges

    def copy_after_callback(*arguments):
        if threading.current_thread() is not threading.main_thread():
            before_copy()
        copy_ranges(*arguments)

    monkeypatch.setattr(file_copy, "_copy_ranges", copy_after_callback)


def test_unedited_copy_has_the_same_bytes(run_path, tmp_path):
    with file_copy.copy_run_file(run_path, tmp_path / "copy.h5"):
        pass
    assert (tmp_path / "copy.h5").read_bytes() == run_path.read_bytes()


def test_copy_can_be_edited_before_its_images_are_copied(run_path, tmp_path, monkeypatch):
    is_edited = threading.Event()
    intercept_image_copy(monkeypatch, lambda: is_edited.wait(30))
    with h5py.File(run_path) as source:
        expected_pixels = source["crops/pixels"][...]
        expected_frames = source["particles/frame"][...] + 1
    with file_copy.copy_run_file(run_path, tmp_path / "copy.h5"):
        with h5py.File(tmp_path / "copy.h5", "r+") as copy:
            assert not np.array_equal(copy["crops/pixels"], expected_pixels)
            copy["particles/frame"][...] += 1
            copy["added"] = np.arange(10_000)
        is_edited.set()
    with h5py.File(tmp_path / "copy.h5") as copy:
        assert np.array_equal(copy["crops/pixels"], expected_pixels)
        assert np.array_equal(copy["particles/frame"], expected_frames)
        assert np.array_equal(copy["added"], np.arange(10_000))


def test_failure_of_the_image_copy_is_raised(run_path, tmp_path, monkeypatch):
    def raise_disk_full():
        raise OSError(errno.ENOSPC, "No space left on device")

    intercept_image_copy(monkeypatch, raise_disk_full)
    with pytest.raises(OSError, match="No space"), file_copy.copy_run_file(run_path, tmp_path / "copy.h5"):
        pass
