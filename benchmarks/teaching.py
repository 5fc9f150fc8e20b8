"""Measure the time from pressing the teach button to new counts on the review page: `python -m benchmarks.teaching`.

The run has 100,000 real particles: VickoT's three runs, repeated. The data set's labels take the place of a reviewer.
"""

import shutil
import time
from pathlib import Path

import pandas as pd
import psutil
from playwright.sync_api import Page

import meltline
from benchmarks import inputs
from meltline.embeddings.run_embeddings import RunEmbeddings
from tests.helpers.browser import open_browser_page
from tests.helpers.commands import start_command
from tests.helpers.dashboard import create_http_client
from tests.helpers.reviewer import ScriptedReviewer

_COPY_COUNT = 34
_LABELS_PER_CLASS = 50


def _record_labelled_run(input_directory: Path, run_path: Path, model: Path | None, seed: int) -> None:
    meltline.process(input_directory, run_path, model=model)
    true_classes = pd.Series(inputs.read_protist_classes(run_path))
    reviewer = ScriptedReviewer(run_path)
    for class_name, labels in true_classes.groupby(true_classes):
        reviewer.submit_labels(labels.sample(_LABELS_PER_CLASS, random_state=seed).index, class_name)


def _read_cpu_time_s(process: psutil.Process) -> float:
    """Return the CPU time of all descendants of `process`, including those that have ended."""
    return sum(sum(child.cpu_times()[:4]) for child in process.children(recursive=True))


def _press_teach_button(page: Page, server: psutil.Process) -> str:
    old_name = page.locator("#model-name").text_content()
    start_cpu_s = _read_cpu_time_s(server)
    start_s = time.monotonic()
    page.locator("#teach").click()
    page.locator("#apply-model").wait_for()
    preview_s = time.monotonic() - start_s
    page.locator("#apply-model").click()
    page.wait_for_function("name => document.querySelector('#model-name').textContent !== name", arg=old_name)
    total_s = time.monotonic() - start_s
    cpu_s = _read_cpu_time_s(server) - start_cpu_s
    return f"preview after {preview_s:.1f} s, new counts after {total_s:.1f} s; the server used {cpu_s:.1f} s of CPU"


def _time_teaching(title: str, source_path: Path, *, is_cached: bool) -> Path:
    """Teach a copy of the run at `source_path`, print the times, and return the directory of the taught model."""
    directory = inputs.create_empty_directory("taught")
    run_path = Path(shutil.copy(source_path, directory / "run.h5"))
    shutil.copy(f"{source_path}.reviews", f"{run_path}.reviews")
    if is_cached:
        particle_count = meltline.open_run(run_path).summary()["particles"]
        start_cpu_s = time.process_time()
        RunEmbeddings.from_run_path(run_path).fill_cache(slice(0, particle_count))
        title += f" (filled with {time.process_time() - start_cpu_s:.1f} s of CPU)"
    with (
        start_command("review", run_path, "--port", 0) as process,
        open_browser_page() as page,
        create_http_client(process) as client,
    ):
        page.add_init_script("localStorage.reviewer = 'Benchmark'")
        page.set_default_timeout(600_000)
        page.goto(str(client.base_url))
        page.locator("#cards figure").first.wait_for()
        page.locator("#counts").wait_for()
        print(f"{title}: {_press_teach_button(page, psutil.Process(process.pid))}", flush=True)
    return next((directory / "run.h5.models").iterdir())


def main() -> None:
    """Print the times for a run without embeddings, with its cache empty and filled, and for one that stores them."""
    run_directories = sorted(path for path in inputs.PROTIST_DIRECTORY.iterdir() if path.is_dir())
    input_directory = inputs.copy_real_runs(_COPY_COUNT, run_directories)
    directory = inputs.create_empty_directory("teaching")
    _record_labelled_run(input_directory, directory / "unclassified.h5", None, seed=0)
    print(f"{meltline.open_run(directory / 'unclassified.h5').summary()['particles']:,} particles")
    _time_teaching("No embeddings, page just opened", directory / "unclassified.h5", is_cached=False)
    model_directory = _time_teaching("Cached embeddings", directory / "unclassified.h5", is_cached=True)
    _record_labelled_run(input_directory, directory / "stored.h5", model_directory, seed=1)
    _time_teaching("Stored embeddings", directory / "stored.h5", is_cached=False)


if __name__ == "__main__":
    main()
