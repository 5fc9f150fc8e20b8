"""Time one command, call or request, and format the result as a cell of a table.

Commands run in a workspace: a directory in which the inputs have short names, so that a command line is its own title.
"""

import resource
import shlex
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks import inputs
from benchmarks.memory import measure_peak_memory_bytes
from tests.helpers.commands import MELTLINE_COMMAND

FAILED_CELL = "failed"
WORKSPACE = inputs.WORK_DIRECTORY.resolve() / "workspace"
PARTICLE_COUNTS = (10_000, 300_000, 3_000_000)


class Timing(NamedTuple):
    """The title of a table's row, and one of its cells."""

    title: str
    cell: str


type Timings = Iterator[Timing]


class Group(NamedTuple):
    """A table of timings, with a column for each input size."""

    measure_timings: Callable[[int], Timings]
    size_unit: str
    sizes: tuple[int, ...]
    """The small, large and xlarge sizes, or fewer."""


def create_workspace(linked_paths: Mapping[str, Path] | None = None) -> None:
    """Empty the workspace, and link each of `linked_paths` into it under its key. No step may modify those."""
    inputs.create_empty_directory(WORKSPACE.name)
    for name, path in (linked_paths or {}).items():
        # A run's reviews and caches are written beside the target of a symbolic link, and would outlast the workspace.
        if path.suffix == ".h5":
            (WORKSPACE / name).hardlink_to(path)
        else:
            (WORKSPACE / name).symlink_to(path.resolve())


def time_commands(*command_lines: str, **values: object) -> Timings:
    """Run each command line in the workspace. Outputs whose names start with `out` are deleted after each.

    `values` fill the placeholders of the lines. A title has their names instead, so that it is the same at every size.
    """
    for command_line in command_lines:
        title = command_line.format(**{name: name.upper() for name in values})
        yield Timing(f"`{title}`", _measure_command(shlex.split(command_line.format(**values))))
        for path in WORKSPACE.glob("out*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def time_call(title: str, function: Callable[..., object], *arguments: object, **options: object) -> Timing:
    """Time one call of `function`."""
    start_s = time.perf_counter()
    try:
        function(*arguments, **options)
    except Exception:
        traceback.print_exc()
        return Timing(title, FAILED_CELL)
    return Timing(title, format_elapsed_time(start_s))


def format_elapsed_time(start_s: float) -> str:
    """Return the cell for the time since `start_s`, which is a value of `time.perf_counter`."""
    return f"{1000 * (time.perf_counter() - start_s):,.0f} ms"


def send_request(client: httpx.Client, route: str, body: object = None) -> httpx.Response:
    """GET `route`, or POST `body` to it, and raise an error unless the response is a success."""
    response = client.get(route) if body is None else client.post(route, json=body)
    if not response.is_success:
        raise RuntimeError(f"{route} answered {response.status_code}: {response.text}")
    return response


def time_get_requests(client: httpx.Client, *routes: str) -> Timings:
    """Time a GET request to each of `routes`."""
    for route in routes:
        yield time_call(f"`{route}`", send_request, client, route)


def _measure_command(arguments: list[str]) -> str:
    start_cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start_s = time.perf_counter()
    with (WORKSPACE / "stderr.txt").open("w+") as stderr:
        process = psutil.Popen(
            [*MELTLINE_COMMAND, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            cwd=WORKSPACE,
        )
        peak_bytes = measure_peak_memory_bytes(process)
        elapsed_s = time.perf_counter() - start_s
        if process.returncode:
            stderr.seek(0)
            print(f"{shlex.join(arguments)} exited with {process.returncode}: {stderr.read()}", file=sys.stderr)
            return FAILED_CELL
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s
    return f"{elapsed_s:.1f} s, {cpu_s:.1f} s, {peak_bytes / 1e6:,.0f} MB"
