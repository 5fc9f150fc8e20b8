"""Time the commands that record real FlowCam runs, and those that need the recording."""

import contextlib
import time

import meltline
from benchmarks.interfaces.run_inputs import REAL_RUN_COPY_COUNTS, copy_protist_runs
from benchmarks.interfaces.timing import (
    WORKSPACE,
    Group,
    Timing,
    Timings,
    create_workspace,
    format_elapsed_time,
    time_call,
    time_commands,
)
from meltline.remote.curve_keys import SOURCE_KEYS_DIRECTORY_NAME, generate_keys
from meltline_results.storage.reader import open_run_file
from tests.helpers.commands import start_command
from tests.helpers.dashboard import create_http_client
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until
from tests.helpers.ports import find_free_port

_TIMEOUT_S = 600


def measure_timings(copy_count: int) -> Timings:
    """Yield the timings for `copy_count` copies of the real runs."""
    create_workspace({"runs": copy_protist_runs(copy_count)})
    yield from time_commands(
        "process runs -o run.h5",
        "summary run.h5",
        "map run.h5 -o out.html",
        "apply run.h5 --model flowcam-general",
        "apply run.h5 --restore 0",
    )
    particle_count = meltline.open_run(WORKSPACE / "run.h5").summary()["particles"]
    yield _time_watch(particle_count)
    yield from time_commands("recover killed.h5")
    yield _time_remote_source(particle_count)


def _time_watch(particle_count: int) -> Timing:
    """Time `watch` until it has counted every particle, and then kill it, which leaves `killed.h5` to recover."""
    start_s = time.perf_counter()
    with (
        start_command("watch", "runs", "-o", "killed.h5", "--port", 0, cwd=WORKSPACE) as process,
        contextlib.closing(create_http_client(process)) as client,
    ):
        wait_until(lambda: client.get("/api/status").json().get("particles") == particle_count, _TIMEOUT_S)
        return Timing("`watch runs`, until all are counted", format_elapsed_time(start_s))


def _time_remote_source(particle_count: int) -> Timing:
    """Time `source` until a line on this computer has stored every particle."""
    line_directory = WORKSPACE / "line"
    line_directory.mkdir()
    generate_keys(line_directory / "keys")
    address = f"tcp://127.0.0.1:{find_free_port()}"
    settings_path = line_directory / "line.toml"
    settings_path.write_text(f'flowcam.listen = "{address}"\ntubes.flowcam = []\ndashboard.port = 0')
    keys_directory = line_directory / "keys" / SOURCE_KEYS_DIRECTORY_NAME
    with (
        start_line(settings_path) as line,
        start_command("source", "runs", "--to", address, "--keys", keys_directory, cwd=WORKSPACE),
    ):

        def has_all_particles() -> bool:
            with open_run_file(line.list_run_files()[-1]) as reader:
                return reader.commit["particles"] == particle_count

        return time_call("`source runs`, until all are stored", wait_until, has_all_particles, _TIMEOUT_S)


GROUP = Group(measure_timings, "copies of 3,000 real particles", REAL_RUN_COPY_COUNTS)
