"""Process a simulated slide or sector of its real size: `python -m benchmarks.real_sizes slide|sector`.

The inputs repeat a few images as hard links, so they take little disk space. The rate in the first and the last
quarter of the work shows whether anything slows down with the size.
"""

import argparse
import contextlib
import math
import resource
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import psutil

import meltline
from benchmarks import inputs, slide_inputs
from benchmarks.phytoliths import simulate_sector_scan
from meltline_core.settings.pipeline import Settings
from meltline_simulators.phytoliths.optics import SimulatedMicroscope

_SLIDE_SIDE_PX = 91_000
"""Feng et al.'s scans are 20.5 mm square, at 0.225 µm a pixel."""
_SECTOR_SIDE_PX = 22_000
_SECTOR_PLANE_COUNT = 185
_PATCH_SIDE_PX = 2200
_PATCH_PLANES = slice(18, 30)
_ENCODING_THREAD_COUNT = 4
_SAMPLING_INTERVAL_S = 0.25


class _Observation(NamedTuple):
    time_s: float
    memory_bytes: int
    read_bytes: int
    """What the child processes have read so far."""
    committed_count: int


def _monitor_run(input_directory: Path, options: Mapping[str, object]) -> list[_Observation]:
    """Process `input_directory`, print the totals, and return regular observations of the run."""
    observations = []
    committed_counts = [0]
    is_running = True

    def sample_processes() -> None:
        while is_running:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                memory_bytes = sum(child.memory_info().rss for child in children)
                read_bytes = sum(child.io_counters().read_chars for child in children)
                observations.append(_Observation(time.monotonic(), memory_bytes, read_bytes, committed_counts[-1]))
            time.sleep(_SAMPLING_INTERVAL_S)

    output_path = inputs.prepare_output_path()
    start_s = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample_processes)
        try:
            run = meltline.process(
                input_directory,
                output_path,
                on_progress=lambda progress: committed_counts.append(progress.committed),
                **options,
            )
        finally:
            is_running = False
        sampling.result()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    summary = run.summary()
    print(f"{time.monotonic() - start_s:.0f} s in all, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    print(f"At most {max(row.memory_bytes for row in observations) / 1e6:,.0f} MB resident in all child processes")
    print(f"{summary['items']}; {summary['particles']:,} particles in {output_path.stat().st_size / 1e6:,.0f} MB")
    return observations


def _print_rates(
    observations: list[_Observation], compute_done: Callable[[_Observation], float], total: float, unit: str
) -> None:
    """Print the mean rate from the first observation with any work done, and the rates in two quarters of `total`."""
    done, first_indices = np.unique(np.maximum.accumulate(list(map(compute_done, observations))), return_index=True)
    times_s = np.array([observations[index].time_s for index in first_indices])
    start = done[done > 0][0]
    for title, low, high in (("Overall", 0, 1), ("First quarter", 0, 0.25), ("Last quarter", 0.75, 1)):
        bounds = start + np.array([low, high]) * (min(total, done[-1]) - start)
        print(f"{title}: {np.ptp(bounds) / np.ptp(np.interp(bounds, done, times_s)):.3g} {unit}/s")


def measure_slide(side_px: int) -> None:
    """Search a square slide, stored as nine PNG planes for each tile, with the shipped detector."""
    side_tile_count = math.ceil(side_px / slide_inputs.TILE_PX)
    stack_count = side_tile_count**2
    directory = slide_inputs.create_tile_directory(side_tile_count, side_tile_count)
    print(f"{stack_count:,} stacks of nine planes", flush=True)
    observations = _monitor_run(directory, {"model": "pollen-detector"})
    stacks_per_window = stack_count / max(row.committed_count for row in observations)
    _print_rates(observations, lambda row: row.committed_count * stacks_per_window, stack_count, "stacks")


def _create_sector_planes(side_px: int) -> list[Path]:
    """Return a few JPEG planes, each of which tiles a plane of a small sector."""

    def write_contents(directory: Path) -> None:
        def write_plane(number: int, patch: np.ndarray) -> None:
            repeats = math.ceil(side_px / _PATCH_SIDE_PX)
            cv2.imwrite(str(directory / f"{number:02}.jpg"), np.tile(patch, (repeats, repeats, 1))[:side_px, :side_px])

        patches = simulate_sector_scan(SimulatedMicroscope(), _PATCH_SIDE_PX, 48, 3)[1][_PATCH_PLANES]
        with ThreadPoolExecutor(_ENCODING_THREAD_COUNT) as pool:
            list(pool.map(write_plane, range(len(patches)), patches))

    return sorted(slide_inputs.create_cached_directory(f"sector-{side_px}", write_contents).glob("*.jpg"))


def measure_sector(side_px: int, plane_count: int) -> None:
    """Stack and segment a sector that has one JPEG file for each plane. Its progress is the bytes that are read."""
    source_paths = _create_sector_planes(side_px)
    directory = inputs.create_empty_directory("sector")
    for plane in range(plane_count):
        (directory / f"sector_z{plane:03}.jpg").hardlink_to(source_paths[plane * len(source_paths) // plane_count])
    plane_bytes = np.mean([path.stat().st_size for path in directory.iterdir()])
    print(f"{plane_count} planes of {side_px:,} px square, {plane_bytes / 1e6:.0f} MB each", flush=True)
    microscope = SimulatedMicroscope()
    slide_settings = {"in_3d": True, "z_step_um": microscope.z_step_um * len(source_paths) / plane_count}
    settings = Settings().with_overrides(instrument={"um_per_px": microscope.um_per_px}, slides=slide_settings)
    observations = _monitor_run(directory, {"settings": settings})
    stacking_observations = [row for row in observations if not row.committed_count]
    # What was read before the planes is the processes' start-up.
    start_bytes = max(row.read_bytes for row in stacking_observations) - plane_count * plane_bytes
    _print_rates(stacking_observations, lambda row: (row.read_bytes - start_bytes) / plane_bytes, plane_count, "planes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("slide", "sector"))
    parser.add_argument("--side-px", type=int, help="a smaller size than the real one")
    parser.add_argument("--planes", type=int, default=_SECTOR_PLANE_COUNT, help="the sector's number of planes")
    arguments = parser.parse_args()
    if arguments.work == "slide":
        measure_slide(arguments.side_px or _SLIDE_SIDE_PX)
    else:
        measure_sector(arguments.side_px or _SECTOR_SIDE_PX, arguments.planes)
