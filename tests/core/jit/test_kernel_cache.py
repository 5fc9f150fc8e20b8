"""The cache of compiled kernels, with several processes, corrupt entries and a read-only installation."""

import logging
import os
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

import meltline_core
from meltline.logging_config import ChildLogReceiver
from meltline_core import heartbeat
from meltline_core.jit import cache, compile_kernel, notice

PROGRAM_SOURCE = """
import logging, sys
import numpy as np
from meltline_core.jit import compile_kernel
from scaling import scale_value

@compile_kernel
def compute_result(value):
    return scale_value(value) + np.round(0.25)

logging.basicConfig()
logging.getLogger("meltline_core").setLevel(logging.DEBUG)
print(compute_result(7), "scipy.linalg" in sys.modules)
"""
SCALING_SOURCE = """
from meltline_core.jit import compile_kernel
FACTOR = {}

@compile_kernel
def scale_value(value):
    return value * FACTOR
"""
LOCK_HOLDER_SOURCE = """
import pathlib, sys
from meltline_core.jit import cache
path = pathlib.Path(sys.argv[1])
with cache.lock_entry(path.parent, path.name):
    path.write_bytes(path.read_bytes()[:100])
    print(flush=True)
    sys.stdin.read()
"""
COMPILED_MESSAGE = "compiled compute_result"
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
"""Makes file permissions apply to root."""


def add_one(value):
    return value + 1


def read_x(point):
    return point.x


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(notice, "_logged_messages", set())
    return tmp_path / "cache"


@pytest.fixture
def program_directory(tmp_path, cache_directory):
    """Return a directory with a program of two kernels, and with the copy of `meltline_core` that it imports."""
    directory = tmp_path / "installation"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(meltline_core.__file__).parent, directory / "meltline_core", ignore=ignore)
    (directory / "program.py").write_text(PROGRAM_SOURCE)
    (directory / "scaling.py").write_text(SCALING_SOURCE.format(2))
    return directory


def start_program(directory, prefix=()):
    command = [*prefix, sys.executable, "-B", str(directory / "program.py")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_processes_compile_once_and_again_after_change_in_another_file(program_directory, cache_directory):
    processes = [start_program(program_directory) for _ in range(3)]
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [stdout.split()[0] for stdout, _ in outputs] == ["14.0"] * 3
    assert sum(stderr.count(COMPILED_MESSAGE) for _, stderr in outputs) == 1
    # Loading does not import Numba's compiler, which imports SciPy's linear algebra.
    assert [stdout.split()[1] for stdout, _ in outputs].count("False") == 2
    assert [path.suffix for path in cache_directory.iterdir()] == [".kernel"]

    (program_directory / "scaling.py").write_text(SCALING_SOURCE.format(3))
    assert start_program(program_directory).communicate(timeout=120)[0].split()[0] == "21.0"


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root needs setpriv to lose access")
def test_read_only_installation_runs_with_and_without_writable_cache(program_directory, tmp_path, monkeypatch):
    prefix = UNPRIVILEGED_PREFIX if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", program_directory], check=True)
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    home_directory = tmp_path / "home"
    home_directory.mkdir(0o555)
    stdout, stderr = start_program(program_directory, prefix).communicate(timeout=120)
    assert stdout.startswith("14.0") and stderr.count("set NUMBA_CACHE_DIR") == 1

    home_directory.chmod(0o755)
    stdout, stderr = start_program(program_directory, prefix).communicate(timeout=120)
    assert stdout.startswith("14.0") and f"stored in {home_directory}" in stderr

    subprocess.run(["chmod", "-R", "a-w", home_directory], check=True)
    assert start_program(program_directory, prefix).communicate(timeout=120) == ("14.0 False\n", "")


def test_waiting_is_no_hang_and_killed_compiler_leaves_no_lock(cache_directory, monkeypatch):
    compile_kernel(add_one)(1)
    (entry_path,) = cache_directory.iterdir()
    command = [sys.executable, "-c", LOCK_HOLDER_SOURCE, entry_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        monkeypatch.setattr(heartbeat, "_write_byte", lambda _: lock_holder.kill())
        assert compile_kernel(add_one)(2) == 3
        assert lock_holder.poll() is not None
    assert list(cache_directory.iterdir()) == [entry_path]
    assert cache.read_entry(entry_path.name)


def test_suspended_compiler_delays_others_only_until_timeout(cache_directory, monkeypatch):
    compile_kernel(add_one)(1)
    (entry_path,) = cache_directory.iterdir()
    entry_path.unlink()
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_S", 0.1)
    with cache.lock_entry(cache_directory, entry_path.name):
        assert compile_kernel(add_one)(2) == 3


def test_reordered_fields_of_argument_get_their_own_entry(cache_directory):
    assert compile_kernel(read_x)(namedtuple("Point", "x y")(1, 2)) == 1
    assert compile_kernel(read_x)(namedtuple("Point", "y x")(1, 2)) == 2


def test_parent_logs_its_childrens_notice_once(cache_directory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger(notice.__name__), "disabled", False)
    source = "import sys; from meltline.logging_config import *; from meltline_core.jit import notice; "
    source += "configure_child_logging(sys.argv[1]); notice.log_compilation(Path('cache')); logging.shutdown()"
    for _ in range(2):
        receiver = ChildLogReceiver()
        command = [sys.executable, "-c", source, receiver.get_child_argument()]
        subprocess.run(command, pass_fds=[receiver.write_descriptor], check=True)
        receiver.start_receiving()
        receiver.wait_for_last_record()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
