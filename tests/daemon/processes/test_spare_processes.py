"""Children that are launched before their configuration is known."""

import fcntl

import psutil
import pytest

import meltline
from meltline.processes.process_group import ProcessGroup
from meltline.processes.process_launch import launch_spare_processes
from meltline_core.errors import InputError
from meltline_core.settings.pipeline import PipelineSettings
from tests.helpers.commands import list_child_processes
from tests.helpers.fault_injection import inject_code


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_spare_holds_lock_until_it_exits(tmp_path, monkeypatch):
    inject_code(monkeypatch, tmp_path, "recorder", "time.sleep(60)")
    lock_path = tmp_path / "lock"
    with launch_spare_processes(["recorder"]) as spares:
        (spare,) = list_child_processes(psutil.Process(), "recorder")
        process_group = ProcessGroup(spares)
        with lock_path.open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            child = process_group.start_child("recorder", PipelineSettings(), (lock_file.fileno(),))
        try:
            assert child.pid == spare.pid
            assert is_locked(lock_path)
        finally:
            process_group.close()
    assert not is_locked(lock_path)


def test_failed_preflight_leaves_no_process_or_descriptor(tmp_path):
    process = psutil.Process()
    descriptor_count = process.num_fds()
    children = process.children()
    with pytest.raises(InputError):
        meltline.process(tmp_path / "missing", tmp_path / "run.h5")
    assert set(process.children()) <= set(children)
    assert process.num_fds() <= descriptor_count
