"""Syncing a file while it is written."""

import errno
import threading

import pytest

from meltline_core.io import writeback


def test_failure_of_a_background_sync_is_raised(tmp_path, monkeypatch):
    has_failed = threading.Event()

    def fail_sync(_):
        has_failed.set()
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(writeback, "_SYNC_INTERVAL_S", 0.001)
    monkeypatch.setattr("os.fdatasync", fail_sync)
    (tmp_path / "file").touch()
    paths = [tmp_path / "missing", tmp_path / "file"]
    with pytest.raises(OSError, match="Input/output error"), writeback.sync_in_background(lambda: paths):
        assert has_failed.wait(30)
