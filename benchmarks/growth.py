"""Time `watch` on many sample directories, and the addition of a run to a large run file.

`python -m benchmarks.growth [--directories COUNT] [--gigabytes SIZE]`, where 0 omits that part. The inputs repeat real
FlowCam runs. Recording the directories takes minutes, so they and their run file are kept for the next call.
"""

import argparse
import contextlib
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.growth_inputs import create_large_run_file, read_real_run, shorten_run, write_run
from benchmarks.inputs import WORK_DIRECTORY, create_empty_directory
from meltline_core.errors import OutputError
from meltline_results.storage.reader import open_run_file
from meltline_results.storage.run_paths import RunPaths

_RUN_PARTICLE_COUNT = 1000
_SETTLING_TIME_S = 65
"""A directory that has changed is polled continuously for a minute."""
_IDLE_MEASUREMENT_S = 30
_TIMEOUT_S = 600
_PORT = 8797


def _build_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "meltline", *map(str, arguments)]


def _read_particle_count(path: Path) -> int:
    with contextlib.suppress(OutputError), open_run_file(path) as reader:
        return int(reader.commit["particles"])
    return 0


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"the new run was not recorded within {_TIMEOUT_S} s")
        time.sleep(0.2)


def _read_cpu_times_s(process: psutil.Process) -> dict[str, float]:
    """Return the CPU time of `process` and of each of its children, by role and process id."""
    roles = {process: "supervisor"} | {child: child.cmdline()[-1] for child in process.children(recursive=True)}
    return {f"{role} {member.pid}": sum(member.cpu_times()[:2]) for member, role in roles.items()}


@contextlib.contextmanager
def _start_watch(label: str, input_directory: Path, path: Path, particle_count: int) -> Iterator[psutil.Popen]:
    """Start `watch`, print the time until `path` has `particle_count` particles, and yield the running process."""
    start_s = time.monotonic()
    command = _build_command("watch", input_directory, "-o", path, "--port", _PORT)
    with psutil.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            _wait_until(lambda: _read_particle_count(path) >= particle_count)
            cpu_times_s = _read_cpu_times_s(process)
            details = ", ".join(f"{name.split()[0]} {cpu_s:.1f}" for name, cpu_s in cpu_times_s.items())
            print(f"{label}: {time.monotonic() - start_s:.1f} s, {sum(cpu_times_s.values()):.1f} s of CPU ({details})")
            yield process
        finally:
            members = [process, *process.children(recursive=True)]
            for member in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
            _wait_until(lambda: not RunPaths(path).is_being_written)


def _time_process_command(label: str, input_directory: Path, path: Path) -> None:
    """Run `process`, and print its wall time, the CPU time of all its processes and the bytes that they wrote."""
    start_s = time.monotonic()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(_build_command("process", input_directory, "-o", path), stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    written_mb = (after.ru_oublock - before.ru_oublock) * 512 / 1e6
    print(f"{label}: {time.monotonic() - start_s:.1f} s, {cpu_s:.1f} s of CPU, {written_mb:,.0f} MB written")


def _prepare_recorded_directories(directory_count: int) -> tuple[Path, Path]:
    """Return a directory of `directory_count` short runs and their sealed run file, creating them if necessary."""
    directory = WORK_DIRECTORY / f"growth-{directory_count}"
    input_directory = directory / "input"
    recorded_path = directory / "recorded.h5"
    if not recorded_path.exists() or RunPaths(recorded_path).journal_path.exists():
        create_empty_directory(directory.name)
        files = shorten_run(read_real_run(), directory / "collage.tif")
        for index in range(directory_count):
            write_run(input_directory / f"sample_{index:05}", files, day_index=index + 1)
        _time_process_command(f"recording {directory_count:,} directories", input_directory, recorded_path)
    return input_directory, recorded_path


def measure_watch(directory_count: int) -> None:
    """Print how long a restarted `watch` takes to record a new run, and its CPU load once it is idle."""
    input_directory, recorded_path = _prepare_recorded_directories(directory_count)
    path = Path(shutil.copy(recorded_path, create_empty_directory("growth-output") / "run.h5"))
    new_directory = input_directory / "sample_new"
    shutil.rmtree(new_directory, ignore_errors=True)
    write_run(new_directory, read_real_run(), day_index=0)
    particle_count = _read_particle_count(path) + _RUN_PARTICLE_COUNT
    label = f"watch on {directory_count:,} directories, from its start to a new run"
    with _start_watch(label, input_directory, path, particle_count) as process:
        time.sleep(_SETTLING_TIME_S)
        before_s = _read_cpu_times_s(process)
        time.sleep(_IDLE_MEASUREMENT_S)
        after_s = _read_cpu_times_s(process)
    loads = {name: (cpu_s - before_s.get(name, 0)) / _IDLE_MEASUREMENT_S for name, cpu_s in after_s.items()}
    details = ", ".join(f"{name.split()[0]} {load:.1%}" for name, load in loads.items())
    print(f"idle: {sum(loads.values()):.1%} of a core ({details})")


def measure_extension(size_gb: float) -> None:
    """Print the cost of adding a run to a file of `size_gb`: by `process`, by `watch`, and after a crash."""
    directory = create_empty_directory("growth-extension")
    input_directory = directory / "input"
    path = directory / "large.h5"
    files = read_real_run()
    try:
        write_run(input_directory / "first", files, day_index=0)
        _time_process_command("process of one run into a new file", input_directory, directory / "new.h5")
        create_large_run_file(path, input_directory, int(size_gb * 1e9))
        with open_run_file(path) as reader:
            print(f"{path.stat().st_size / 1e9:.1f} GB: {reader.commit['particles']:,} particles", end=" ")
            print(f"in {len(reader.samples):,} samples")
        _time_process_command("process of one run into that file", input_directory, path)
        for day_index, label in enumerate(("watch", "watch after kill -9"), start=1):
            write_run(input_directory / f"day_{day_index}", files, day_index)
            particle_count = _read_particle_count(path) + _RUN_PARTICLE_COUNT
            with _start_watch(f"{label}, from its start to a new run", input_directory, path, particle_count):
                print(f"undo log: {RunPaths(path).undo_log_path.stat().st_size / 1e6:.1f} MB")
    finally:
        shutil.rmtree(directory)


def main() -> None:
    """Run the parts that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directories", type=int, default=5000, help="the number of sample directories")
    parser.add_argument("--gigabytes", type=float, default=20, help="the size of the large run file")
    arguments = parser.parse_args()
    if arguments.directories:
        measure_watch(arguments.directories)
    if arguments.gigabytes:
        measure_extension(arguments.gigabytes)


if __name__ == "__main__":
    main()
