"""Measure meltline's rates, for the benchmarks that compare them with a baseline or between devices."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomli_w

import meltline
from benchmarks import inputs
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.crop_buffer import CropBuffer
from meltline_models.classification.classifier import Classifier

_CROPS_PER_CALL = 1000


def process_input(
    input_directory: Path, model: str | None, **pipeline_settings: object
) -> tuple[meltline.Progress, float]:
    """Record a new run. Return its final progress, and the seconds from the first report to the last commit."""
    reports: list[tuple[float, meltline.Progress]] = []

    def record_progress(progress: meltline.Progress) -> None:
        reports.append((time.perf_counter(), progress))

    output_path = inputs.prepare_output_path()
    settings_path = output_path.with_name("settings.toml")
    settings_path.write_text(tomli_w.dumps({"pipeline": pipeline_settings}))
    os.sync()
    meltline.process(input_directory, output_path, model=model, settings=settings_path, on_progress=record_progress)
    final = reports[-1][1]
    assert final.committed and not final.rejected and not final.pending
    end_s = next(time_s for time_s, progress in reports if progress.done == final.done)
    return final, end_s - reports[0][0]


def measure_particle_rate(input_directory: Path, model: str | None, **pipeline_settings: object) -> float:
    """Return the particles per second. With a `model`, check that it has labelled every one."""
    progress, duration_s = process_input(input_directory, model, **pipeline_settings)
    assert not (model and progress.counts.get("unclassified"))
    return progress.particles / duration_s


def measure_item_rate(input_directory: Path, model: str) -> float:
    """Return the committed work items, such as frames, per second."""
    progress, duration_s = process_input(input_directory, model)
    return progress.committed / duration_s


def measure_stack_rate(slide_directory: Path, stack_count: int, **pipeline_settings: object) -> float:
    """Return the stacks per second for a slide of `stack_count` tiles."""
    _, duration_s = process_input(slide_directory, "pollen-detector", **pipeline_settings)
    return stack_count / duration_s


def load_crop_batches(repeat_count: int) -> list[CropBuffer]:
    """Return the held-out real crops, `repeat_count` times, in batches for one call each."""
    test_crops = read_labelled_dataset(inputs.LABELLED_DATA_DIRECTORY).select_split("test").crops
    images = list(test_crops) * repeat_count
    starts = range(0, len(images), _CROPS_PER_CALL)
    return [CropBuffer.from_images(images[start : start + _CROPS_PER_CALL]) for start in starts]


def measure_crop_rate(classifier: Classifier, batches: list[CropBuffer], thread_count: int) -> float:
    """Return the crops per second that `thread_count` threads classify, with their preprocessing."""
    start_s = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(classifier, batches))
    return sum(map(len, batches)) / (time.perf_counter() - start_s)
