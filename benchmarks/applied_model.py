"""Time the application of a linear classifier to a run: `python -m benchmarks.applied_model [sealed COUNT | live]`.

The embeddings are at hand, and the model is already fitted.
"""

import contextlib
import shutil
import sys
import time
from pathlib import Path

import psutil

import meltline
from benchmarks import inputs
from benchmarks.long_run import create_long_run
from meltline_results.storage.reader import open_run_file
from tests.helpers.commands import list_child_processes, start_command, stop_command
from tests.helpers.dashboard import create_http_client
from tests.helpers.in_process_pipeline import record_in_process
from tests.helpers.linear_models import fit_size_model
from tests.helpers.polling import wait_until

_LIVE_PARTICLE_COUNT = 100_000


def time_sealed_run(particle_count: int) -> None:
    """Print the time that a finished melt of `particle_count` simulated particles takes."""
    first_model, second_model = _fit_models(inputs.create_frame_directory(3, 60))
    path = shutil.copy(create_long_run(particle_count, first_model), inputs.prepare_output_path())
    start_s = time.monotonic()
    start_cpu_s = time.process_time()
    meltline.apply_model(path, second_model)
    print(
        f"{_describe_run(path)}: {time.monotonic() - start_s:.1f} s, {time.process_time() - start_cpu_s:.1f} s of CPU"
    )


def time_live_run() -> None:
    """Print the time until the dashboard of `watch` counts the real particles by the model's classes."""
    run_directories = inputs.list_real_runs()
    first_model, second_model = _fit_models(run_directories[0])
    particles_per_copy = len(record_in_process(run_directories, inputs.prepare_output_path()).particles)
    input_directory = inputs.copy_real_runs(-(-_LIVE_PARTICLE_COUNT // particles_per_copy))
    path = meltline.process(input_directory, inputs.prepare_output_path(), model=first_model).path
    with (
        start_command("watch", input_directory, "-o", path, "--model", first_model, "--port", 0) as process,
        contextlib.closing(create_http_client(process)) as client,
    ):
        wait_until(lambda: "meltline_recording 1" in client.get("/metrics").text)
        time.sleep(5)
        (recorder,) = list_child_processes(process, "recorder")
        start_recorder_cpu_s = _read_cpu_s(recorder)
        start_s = time.monotonic()
        start_cpu_s = time.process_time()
        meltline.apply_model(path, second_model)
        caller_cpu_s = time.process_time() - start_cpu_s
        wait_until(lambda: 'class="silt"' in client.get("/metrics").text)
        print(
            f"{_describe_run(path)}: {time.monotonic() - start_s:.1f} s; CPU {caller_cpu_s:.1f} s in the caller, "
            f"{_read_cpu_s(recorder) - start_recorder_cpu_s:.1f} s in the recorder"
        )
        stop_command(process)


def _fit_models(input_directory: Path) -> tuple[Path, Path]:
    """Return two models on the same encoder. Both have the class that the simulated line's trigger names."""
    directory = inputs.create_empty_directory("applied-models")
    run = record_in_process(input_directory, directory / "run.h5")
    return (
        fit_size_model(run, directory / "first", ["dust", "pollen", "tephra"]),
        fit_size_model(run, directory / "second", ["clay", "silt", "sand", "pollen", "tephra"]),
    )


def _describe_run(path: Path) -> str:
    with open_run_file(path) as reader:
        return f"{reader.commit['particles']:,} particles, {path.stat().st_size / 1e6:,.0f} MB"


def _read_cpu_s(process: psutil.Process) -> float:
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


if __name__ == "__main__":
    if sys.argv[1] == "sealed":
        time_sealed_run(int(sys.argv[2]))
    else:
        time_live_run()
