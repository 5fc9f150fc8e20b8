"""Measure the delay from a frame being on disk to its being in the live counts: `python -m benchmarks.latency`."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np

import meltline
from benchmarks import inputs
from meltline_simulators.flowcam.camera import FlowCamOptics

_FRAME_COUNT = 1320


def measure_delays_s(particles_per_frame: int) -> list[float]:
    """Write frames at the camera's rate under `watch`, and return the delay of each one's commit."""
    source_directory = inputs.create_frame_directory(particles_per_frame, _FRAME_COUNT)
    output_path = inputs.prepare_output_path()
    watched_directory = shutil.copytree(
        source_directory, output_path.with_name("watched"), ignore=shutil.ignore_patterns("rawfile*")
    )
    write_times_s: list[float] = []
    commit_times_s: list[float] = []
    is_ready = Event()
    stop = meltline.Stop()

    def on_progress(progress: meltline.Progress) -> None:
        is_ready.set()
        commit_times_s.extend([time.monotonic()] * (progress.committed - len(commit_times_s)))
        if progress.done == _FRAME_COUNT:
            stop.request()

    def write_frames() -> None:
        is_ready.wait()
        start_s = time.monotonic()
        for number, path in enumerate(sorted(source_directory.glob("rawfile*"))):
            time.sleep(max(start_s + number / FlowCamOptics().frames_per_s - time.monotonic(), 0))
            shutil.copyfile(path, watched_directory / path.name)
            write_times_s.append(time.monotonic())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_frames)
        meltline.watch(watched_directory, output_path, stop=stop, model="icecore-sim", on_progress=on_progress)
    return [commit_s - write_s for commit_s, write_s in zip(commit_times_s, write_times_s, strict=True)]


if __name__ == "__main__":
    print("| Particles a frame | Median | 99 % | Longest |\n|---|---|---|---|")
    for particles_per_frame in (3, 100):
        quantiles_s = np.quantile(measure_delays_s(particles_per_frame), [0.5, 0.99, 1])
        print(f"| {particles_per_frame} | {' | '.join(f'{value:.2f} s' for value in quantiles_s)} |", flush=True)
