"""Measure the CPU time of each stage of the pipeline: `python -m benchmarks.stages [INPUT] [--workers N]`.

The source and the recorder are single processes, so the busiest thread of either limits the rate on many cores. CPU
time, unlike the rate, can be measured on a small or busy machine. Start-up is excluded, and sealing is listed apart.
"""

import argparse
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import meltline
from benchmarks import inputs

_ROLES = ("source", "recorder", "supervisor", "worker")
_US_PER_S = 1e6


@dataclass(frozen=True)
class CpuTimes:
    """The user and system time that a process has used so far."""

    total_s: float = 0.0
    thread_s: dict[int, float] = field(default_factory=dict)
    """The time of each running thread, by its id."""


class StageMonitor:
    """Reads the CPU times of the pipeline's processes at the first progress report, and at each later commit."""

    def __init__(self) -> None:
        self.progress: meltline.Progress | None = None
        self.start_s = 0.0
        self.end_s = 0.0
        self._roles: dict[psutil.Process, str] = {}
        self._first_times: dict[psutil.Process, CpuTimes] = {}
        self._last_times: dict[psutil.Process, CpuTimes] = {}
        self._overhead_s = 0.0
        """The time that this monitor has added to the supervisor's."""

    def record_progress(self, progress: meltline.Progress) -> None:
        """Read the CPU times, unless `progress` reports no new items."""
        if self.progress and progress.done == self.progress.done:
            self.progress = progress
            return
        start_cpu_s = time.thread_time()
        self.end_s = time.perf_counter()
        if self.progress is None:
            self.start_s = self.end_s
            self._roles = {child: child.cmdline()[-1] for child in psutil.Process().children(recursive=True)}
            self._roles[psutil.Process()] = "supervisor"
        for process in self._roles:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._last_times[process] = _read_cpu_times(process)
                self._first_times.setdefault(process, self._last_times[process])
        self.progress = progress
        self._overhead_s += time.thread_time() - start_cpu_s

    def compute_cpu_s(self, role: str) -> tuple[float, float]:
        """Return the CPU time of the busiest thread with `role`, and that of all processes with it."""
        total_s = 0.0
        thread_s: defaultdict[int, float] = defaultdict(float)
        for process, last_times in self._last_times.items():
            if self._roles[process] != role:
                continue
            first_times = self._first_times[process]
            total_s += last_times.total_s - first_times.total_s
            for thread_id, used_s in last_times.thread_s.items():
                thread_s[thread_id] = used_s - first_times.thread_s.get(thread_id, 0.0)
        overhead_s = self._overhead_s if role == "supervisor" else 0.0
        return max(max(thread_s.values(), default=0.0) - overhead_s, 0.0), max(total_s - overhead_s, 0.0)


def _read_cpu_times(process: psutil.Process) -> CpuTimes:
    times = process.cpu_times()
    thread_s = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    return CpuTimes(times.user + times.system, thread_s)


def print_stage_times(input_directory: Path, model: str | None, worker_count: int | None, unit: str) -> None:
    """Process `input_directory`, and print each stage's CPU time for a `unit`, which is `particle` or `frame`."""
    monitor = StageMonitor()
    output_path = inputs.prepare_output_path()
    settings_path = output_path.with_name("settings.toml")
    settings_path.write_text(f"[pipeline]\nworkers = {worker_count}" if worker_count else "")
    meltline.process(
        input_directory, output_path, model=model, settings=settings_path, on_progress=monitor.record_progress
    )
    sealing_s = time.perf_counter() - monitor.end_s
    progress = monitor.progress
    assert progress and progress.committed and not progress.rejected and not progress.pending
    unit_count = progress.particles if unit == "particle" else progress.committed
    print(f"| Stage | Busiest thread, CPU µs a {unit} | All threads, CPU µs a {unit} |\n|---|---|---|")
    pipeline_s = 0.0
    for role in _ROLES:
        thread_s, total_s = monitor.compute_cpu_s(role)
        pipeline_s += total_s
        print(f"| {role} | {thread_s / unit_count * _US_PER_S:.1f} | {total_s / unit_count * _US_PER_S:.1f} |")
    print(f"| all | | {pipeline_s / unit_count * _US_PER_S:.1f} |\n")
    print(
        f"{progress.particles:,} particles in {progress.committed:,} items, "
        f"{unit_count / (monitor.end_s - monitor.start_s):,.0f} {unit}s/s; sealed {sealing_s:.2f} s later; "
        f"{output_path.stat().st_size / 1e6:,.0f} MB"
    )


def main() -> None:
    """Create the input that the arguments name, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="?", default="runs", choices=["runs", "unclassified", "sparse", "dense"])
    parser.add_argument("--workers", type=int, help="the number of workers; by default the pipeline's choice")
    parser.add_argument("--copies", type=int, default=8, help="the number of copies of the real runs")
    arguments = parser.parse_args()
    if arguments.input == "sparse":
        print_stage_times(inputs.create_frame_directory(3, 4000), "icecore-sim", arguments.workers, "frame")
    elif arguments.input == "dense":
        print_stage_times(inputs.create_frame_directory(100, 600), "icecore-sim", arguments.workers, "frame")
    else:
        model = inputs.train_real_run_model() if arguments.input == "runs" else None
        print_stage_times(inputs.copy_real_runs(arguments.copies), model, arguments.workers, "particle")


if __name__ == "__main__":
    main()
