"""Run the `meltline` command in a subprocess."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil

MELTLINE_COMMAND = [sys.executable, "-m", "meltline"]


def run_command(*arguments, **options):
    """Run `meltline` to completion and return the `CompletedProcess`. `options` go to `subprocess.run`."""
    return subprocess.run(
        [*MELTLINE_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


def run_json_command(*arguments):
    """Run `meltline` with `--json`, assert that it succeeds, and return the parsed output."""
    result = run_command(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@contextlib.contextmanager
def start_command(*arguments, **options):
    """Yield a background `meltline` process, and kill it and its children when the block ends."""
    process = subprocess.Popen(
        [*MELTLINE_COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
    try:
        yield process
    finally:
        for remaining_process in [*list_child_processes(process), process]:
            with contextlib.suppress(psutil.Error):
                remaining_process.kill()
        process.communicate()


def stop_command(process, signal_number=signal.SIGINT):
    """Signal `process`, assert that it exits without a traceback, and return its stdout and stderr."""
    process.send_signal(signal_number)
    stdout, stderr = process.communicate(timeout=90)
    assert "Traceback" not in stderr, stderr
    return stdout, stderr


def list_child_processes(process, role=None):
    """Return the children of `process`, or only those with `role`, such as "worker"."""
    child_processes = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children():
            with contextlib.suppress(psutil.Error):
                if role is None or child.cmdline()[-1:] == [role]:
                    child_processes.append(child)
    return child_processes
