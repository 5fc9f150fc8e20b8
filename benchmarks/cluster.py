"""Measure throughput by the number of Dask workers, and the head node's CPU cost: `python -m benchmarks.cluster`."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import meltline
from benchmarks import inputs, slide_inputs
from meltline_core.formatting import format_number
from tests.helpers.dask_cluster import LocalDaskCluster

_HEAD_ROLES = ("source", "scheduler", "recorder")


class _Workload(NamedTuple):
    title: str
    input_directory: Path
    model: str
    counter_name: str
    stack_count: int | None = None
    """For a slide: rates are rescaled from windows to this many stacks."""


class _Measurement(NamedTuple):
    count: int
    time_s: float
    cpu_s_by_role: dict[str, float]


def _read_cpu_times() -> dict[str, float]:
    cpu_s_by_role = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            cpu_times = child.cpu_times()
            for role in set(child.cmdline()) & set(_HEAD_ROLES):
                cpu_s_by_role[role] = cpu_times.user + cpu_times.system
    return cpu_s_by_role


def _measure_workload(workload: _Workload, cluster: LocalDaskCluster) -> str:
    """Describe the rates after the first commit, by which time every worker has started."""
    measurements: list[_Measurement] = []

    def record_progress(progress: meltline.Progress) -> None:
        count = getattr(progress, workload.counter_name)
        previous_count = measurements[-1].count if measurements else 0
        if count > previous_count:
            measurements.append(_Measurement(count, time.monotonic(), _read_cpu_times()))

    output_path = inputs.prepare_output_path()
    meltline.process(
        workload.input_directory,
        output_path,
        model=workload.model,
        scheduler=cluster.address,
        on_progress=record_progress,
    )
    first = measurements[0]
    last = measurements[-2]
    total_count = workload.stack_count or measurements[-1].count
    measured_count = (last.count - first.count) * total_count / measurements[-1].count
    rate = format_number(measured_count / (last.time_s - first.time_s))
    role_limits = [
        f"{role} {format_number(measured_count / (last.cpu_s_by_role[role] - first.cpu_s_by_role[role]))}"
        for role in _HEAD_ROLES
    ]
    size_kb = format_number(output_path.stat().st_size / total_count / 1000)
    return f"{rate} a second; a core is full at: {', '.join(role_limits)}; {size_kb} kB each"


def main() -> None:
    """Run each workload with one worker, then two, up to the number of cores."""
    workloads = (
        _Workload("Pollen stacks", slide_inputs.create_tile_directory(16, 12), "pollen-detector", "committed", 16 * 12),
        _Workload("Particles of real runs", inputs.copy_real_runs(8), inputs.train_real_run_model(), "particles"),
    )
    with contextlib.closing(LocalDaskCluster(inputs.create_empty_directory("cluster"))) as cluster:
        for worker_count in range(1, (os.process_cpu_count() or 1) + 1):
            cluster.add_worker()
            for workload in workloads:
                print(f"{workload.title}, {worker_count} workers: {_measure_workload(workload, cluster)}", flush=True)


if __name__ == "__main__":
    main()
