"""Measure many cores and a GPU: `python -m benchmarks.large_machine [GROUP...]`.

Each row is one run. The rows that need CUDA are left out on a machine without an NVIDIA driver.
"""

import os
import sys
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import xxhash
from scipy.spatial import KDTree

import meltline
from benchmarks import baseline_runner, inputs, rates, slide_inputs
from meltline_core.formatting import format_number
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.execution_providers import has_nvidia_driver

_RUN_COPY_COUNT = 100
_SLIDE_COLUMN_COUNT = 36
_SLIDE_ROW_COUNT = 30
_SAME_FIND_DISTANCE_PX = 3

type _Rows = Iterator[tuple[str, str]]


def list_settings(*worker_counts: int) -> dict[str, dict[str, object]]:
    """Return the pipeline settings to time, by their description. The first are the reference for the results."""
    settings: dict[str, dict[str, object]] = {"CPU, default workers": {"device": "cpu"}}
    for worker_count in worker_counts:
        settings[f"CPU, {worker_count} workers"] = {"device": "cpu", "workers": worker_count}
    if has_nvidia_driver():
        settings["default settings, with the GPU"] = {}
    return settings


def measure_runs() -> _Rows:
    """Time the real runs, and compare their rows with those of the first settings."""
    directory = inputs.copy_real_runs(_RUN_COPY_COUNT)
    digests = []
    for description, settings in list_settings(8).items():
        rate = rates.measure_particle_rate(directory, inputs.train_real_run_model(), **settings)
        run = meltline.open_run(inputs.OUTPUT_PATH)
        particles = run.particles
        order = np.argsort(particles["particle_id"].to_numpy())
        arrays = (particles["novelty"], run.probabilities, run.embeddings)
        digests.append([xxhash.xxh64(np.asarray(values)[order].tobytes()).hexdigest() for values in arrays])
        agreement = "identical" if digests[-1] == digests[0] else "DIFFERENT"
        yield (
            f"Real runs, {description}",
            f"{format_number(rate)} particles/s on {run.summary()['execution_provider']}; {agreement} predictions",
        )


def measure_slides() -> _Rows:
    """Time a simulated slide, and compare its finds with those of the first settings."""
    directory = slide_inputs.create_tile_directory(_SLIDE_COLUMN_COUNT, _SLIDE_ROW_COUNT)
    centres = []
    for description, settings in list_settings().items():
        rate = rates.measure_stack_rate(directory, _SLIDE_COLUMN_COUNT * _SLIDE_ROW_COUNT, **settings)
        centres.append(_compute_centres(meltline.open_run(inputs.OUTPUT_PATH).particles))
        distances_px, _ = KDTree(centres[0]).query(centres[-1])
        same_count = np.count_nonzero(distances_px <= _SAME_FIND_DISTANCE_PX)
        yield (
            f"Simulated slide, {description}",
            f"{format_number(rate)} stacks/s; {len(centres[-1]):,} finds, of which {same_count:,} as in the first row",
        )


def _compute_centres(particles: pd.DataFrame) -> np.ndarray:
    corners = particles[["crop_left_px", "crop_top_px"]].to_numpy(float)
    return np.asarray(corners + particles[["crop_width_px", "crop_height_px"]].to_numpy(float) / 2)


def measure_crops() -> _Rows:
    """Time `Classifier` on real crops in memory, beside ResNet-18 on the GPU."""
    model = ClassifierModel.open("flowcam-general")
    batches = rates.load_crop_batches(200)
    thread_count = os.process_cpu_count() or 1
    cpu_classifier = Classifier(model, "cpu")
    yield "`Classifier`, one core", f"{format_number(rates.measure_crop_rate(cpu_classifier, batches[:5], 1))} crops/s"
    rate = rates.measure_crop_rate(cpu_classifier, batches[:100], thread_count)
    yield f"`Classifier`, {thread_count} threads", f"{format_number(rate)} crops/s"
    if not has_nvidia_driver():
        return
    cuda_classifier = Classifier(model, "cuda")
    is_identical = np.array_equal(cuda_classifier(batches[0]).probabilities, cpu_classifier(batches[0]).probabilities)
    for cuda_thread_count in (1, thread_count):
        rate = rates.measure_crop_rate(cuda_classifier, batches[: 40 * cuda_thread_count], cuda_thread_count)
        yield (
            f"`Classifier` on CUDA, called by {cuda_thread_count} threads",
            f"{format_number(rate)} crops/s; {'identical' if is_identical else 'DIFFERENT'} probabilities",
        )
    yield (
        "ResNet-18, float16, input on the GPU",
        f"{format_number(baseline_runner.measure_resnet18_cuda_rate())} crops/s",
    )


GROUPS: dict[str, Callable[[], _Rows]] = {"runs": measure_runs, "slides": measure_slides, "crops": measure_crops}

if __name__ == "__main__":
    print("| Work | Result |\n|---|---|")
    for group_name in sys.argv[1:] or GROUPS:
        for title, result in GROUPS[group_name]():
            print(f"| {title} | {result} |", flush=True)
