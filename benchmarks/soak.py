"""Measure memory and speed over 3 million particles: `python -m benchmarks.soak [PARTICLES_PER_FRAME]`."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import meltline
from benchmarks import inputs

_PARTICLE_COUNT = 3_000_000
_PARTICLES_PER_ROW = 300_000


def measure_memory_mb() -> float:
    """Return the sum of the proportional set sizes, in which a shared library counts once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def main(particles_per_frame: int) -> None:
    """Process simulated frames, and print the rate and the peak memory for each tenth of the run."""
    input_directory = inputs.create_frame_directory(
        particles_per_frame, int(1.1 * _PARTICLE_COUNT / particles_per_frame)
    )
    output_path = inputs.prepare_output_path()
    particle_counts = [0]
    measurements = []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            meltline.process,
            input_directory,
            output_path,
            model="icecore-sim",
            on_progress=lambda progress: particle_counts.append(progress.particles),
        )
        while not future.done():
            measurements.append((time.monotonic(), particle_counts[-1], measure_memory_mb()))
            time.sleep(1)
    times_s, counts, memories_mb = np.array(measurements).T
    print("| Up to particle | Particles/s | Peak memory, MB |\n|---|---|---|")
    for end_count in range(_PARTICLES_PER_ROW, _PARTICLE_COUNT + 1, _PARTICLES_PER_ROW):
        is_in_row = (counts > end_count - _PARTICLES_PER_ROW) & (counts <= end_count)
        rate = np.ptp(counts[is_in_row]) / np.ptp(times_s[is_in_row])
        print(f"| {end_count:,} | {rate:,.0f} | {memories_mb[is_in_row].max():,.0f} |")
    start_s = time.monotonic()
    total = future.result().summary()["particles"]
    print(f"\nSealing {total:,} particles took {np.ptp(times_s[counts == total]):.0f} s", end="")
    print(f" and their summary {time.monotonic() - start_s:.1f} s.")
    print(f"Peak memory {memories_mb.max():,.0f} MB; {output_path.stat().st_size / total:,.0f} bytes a particle.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
