"""Measure meltline and each baseline on the same input in the same run: `python -m benchmarks.speed [ROW...]`."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import baseline_runner, inputs, phytoliths, rates, slide_inputs, startup
from benchmarks.baselines import sorometry
from meltline_core.formatting import format_number
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_simulators.phytoliths.optics import SimulatedMicroscope

_REPEAT_COUNT = 3
_RUN_COPY_COUNT = 12
_SLIDE_COLUMN_COUNT = 16
_SLIDE_ROW_COUNT = 12


class Timers(NamedTuple):
    """Two functions that each do the work once and return its rate per second, or its duration in seconds."""

    measure_meltline: Callable[[], float]
    measure_baseline: Callable[[], float]


class Row(NamedTuple):
    """One row of the speed table."""

    title: str
    target_ratio: str
    create_timers: Callable[[], Timers]


def create_run_timers(is_classified: bool, run_directories: list[Path] | None = None) -> Timers:
    """Time real FlowCam runs, by default all, against MorphoCut."""
    model = inputs.train_real_run_model() if is_classified else None
    run_directories = run_directories or inputs.list_real_runs()
    return Timers(
        partial(rates.measure_particle_rate, inputs.copy_real_runs(_RUN_COPY_COUNT, run_directories), model),
        partial(baseline_runner.measure_morphocut_rate, run_directories),
    )


def create_frame_timers(particles_per_frame: int, frame_count: int, lzw: bool = False) -> Timers:
    """Time simulated raw frames against PyOPIA."""
    directory = inputs.create_frame_directory(particles_per_frame, frame_count, lzw)
    return Timers(
        partial(rates.measure_item_rate, directory, "icecore-sim"),
        partial(baseline_runner.measure_pyopia_rate, directory),
    )


def create_crop_timers() -> Timers:
    """Time the classifier and its preprocessing on held-out real crops in memory, with one thread for each core."""
    classifier = Classifier(ClassifierModel.open("flowcam-general"), "cpu")
    return Timers(
        partial(rates.measure_crop_rate, classifier, rates.load_crop_batches(20), os.process_cpu_count() or 1),
        baseline_runner.measure_resnet18_rate,
    )


def create_image_timers() -> Timers:
    """Time a directory with one real image for each particle against ResNet-18."""
    return Timers(
        partial(rates.measure_particle_rate, inputs.extract_real_images(), "flowcam-general"),
        baseline_runner.measure_resnet18_rate,
    )


def create_stack_timers(create_slide: Callable[[int, int], Path]) -> Timers:
    """Time a slide against Feng et al.'s network. meltline also crops, outlines and measures each grain."""
    slide_directory = create_slide(_SLIDE_COLUMN_COUNT, _SLIDE_ROW_COUNT)
    return Timers(
        partial(rates.measure_stack_rate, slide_directory, _SLIDE_COLUMN_COUNT * _SLIDE_ROW_COUNT),
        baseline_runner.measure_feng_rate,
    )


def create_focus_timers() -> Timers:
    """Time focus stacking. The baseline stops at the orthoimage, while meltline also extracts each object."""
    microscope = SimulatedMicroscope()
    _, planes = phytoliths.simulate_sector_scan(microscope, 2048, 48, 5)
    megapixels = len(planes) * planes[0][..., 0].size / 1e6

    def measure_pixel_rate(function: Callable[..., object], *arguments: object) -> float:
        start_s = time.perf_counter()
        function(*arguments)
        return megapixels / (time.perf_counter() - start_s)

    return Timers(
        partial(measure_pixel_rate, phytoliths.segment_3d_objects, planes, microscope),
        partial(measure_pixel_rate, sorometry.stack_planes, planes),
    )


def create_startup_timers() -> Timers:
    """Time a whole command against importing NumPy, h5py, pandas, ONNX Runtime and pyzmq."""
    startup.measure_process_duration_s()  # This fills the cache of compiled kernels.
    return Timers(startup.measure_process_duration_s, startup.measure_import_duration_s)


ROWS = {
    "runs": Row("Real FlowCam runs, particles/s", "20×", partial(create_run_timers, is_classified=True)),
    "large": Row(
        "The run with the largest particles alone, particles/s",
        "20×",
        partial(create_run_timers, is_classified=True, run_directories=[inputs.LARGE_PARTICLE_RUN]),
    ),
    "sparse": Row("Raw frames of 3 particles, frames/s", "60×", partial(create_frame_timers, 3, 4000)),
    "dense": Row("Raw frames of 100 particles, frames/s", "20×", partial(create_frame_timers, 100, 600)),
    "crops": Row("Classifying real crops, crops/s", "109×", create_crop_timers),
    "pollen": Row(
        "Pollen stacks as PNG tiles, stacks/s", "25×", partial(create_stack_timers, slide_inputs.create_tile_directory)
    ),
    "ndpi": Row(
        "Pollen stacks in an NDPI file, stacks/s", "25×", partial(create_stack_timers, slide_inputs.create_ndpi_slide)
    ),
    "focus": Row("Focus stacking from memory, megapixels/s", "4.6×", create_focus_timers),
    "startup": Row(
        "`process` of one real run of 1,000 particles, with start-up, s", "3× or less", create_startup_timers
    ),
    "unclassified": Row(
        "Real FlowCam runs with no model, particles/s", "none", partial(create_run_timers, is_classified=False)
    ),
    "lzw": Row("LZW frames of 3 particles, frames/s", "none", partial(create_frame_timers, 3, 1000, lzw=True)),
    "images": Row("A real image file a particle, also measured, images/s", "none", create_image_timers),
}


def print_row(row: Row) -> None:
    """Alternate between meltline and the baseline, and print their median rates as a Markdown table row."""
    timers = row.create_timers()
    meltline_rates = []
    baseline_rates = []
    for _ in range(_REPEAT_COUNT):
        meltline_rates.append(timers.measure_meltline())
        baseline_rates.append(timers.measure_baseline())
    meltline_rate = statistics.median(meltline_rates)
    baseline_rate = statistics.median(baseline_rates)
    print(
        f"| {row.title} | {format_number(meltline_rate)} | {format_number(baseline_rate)} "
        f"| {meltline_rate / baseline_rate:.1f}× | {row.target_ratio} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Work | meltline | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for row_name in sys.argv[1:] or ROWS:
        print_row(ROWS[row_name])
