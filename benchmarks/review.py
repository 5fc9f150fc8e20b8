"""Measure the speed of the review page, and what training on reviews gains: `python -m benchmarks.review ROW...`.

The data sets' published labels take the place of a reviewer.
"""

import contextlib
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.express as px

import meltline
from benchmarks import inputs, slide_inputs
from benchmarks.long_run import create_long_run
from meltline.training_data.annotations import read_annotated_fields
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.geometry import compute_box_diameters
from meltline_core.hashing import compute_stable_hash
from meltline_core.settings.pipeline import Settings
from meltline_core.types import ignore_progress
from meltline_imaging.boxes import match_boxes
from meltline_models.classification.evaluation import compute_macro_f1_by_name, evaluate_predictions
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.training_config import ClassifierTrainingConfig
from meltline_models.detection.dataset import select_field_split
from meltline_models.detection.detector import Detector
from meltline_models.detection.evaluation import DetectionRun
from meltline_models.detection.manifest import DetectorModel
from meltline_results.run import Run
from tests.helpers.browser import open_browser_page
from tests.helpers.commands import start_command
from tests.helpers.dashboard import create_http_client
from tests.helpers.reviewer import ScriptedReviewer, get_field_location, get_particle_ids

_PAGE_SIZE = 48
_SCORED_PAGE_COUNTS = (2, 4, 8, 16)
_STEPS_PER_ROUND = 150
_MIN_LABELS = 5
_LABEL_PAGE_SCRIPT = """async () => {
  const { submitAction } = await import("/static/review/api.js");
  const { getVisibleParticles } = await import("/static/review/state.js");
  const createLabel = ({ particle_id, width_px }) => ({ particle_id, class_name: "abc"[width_px % 3] });
  await submitAction({ kind: "decide", labels: getVisibleParticles().map(createLabel) });
}"""
_START_QUEUE_SCRIPT = """async (order) => {
  const { startQueue } = await import("/static/review/paging.js");
  await startQueue({ order, like: 5 });
}"""
_SET_PREFETCH_SCRIPT = """async (isPrefetched) => {
  const { fetchNextPage } = await import("/static/review/api.js");
  const { queue } = await import("/static/review/state.js");
  if (isPrefetched) await (queue.prefetchedPage ??= fetchNextPage());
  else queue.prefetchedPage = null;
}"""
_TIME_PAGE_TURN_SCRIPT = """async () => {
  const { changePage } = await import("/static/review/paging.js");
  const startMs = performance.now();
  await changePage(1);
  await Promise.all([...document.querySelectorAll("#cards img")].map((image) => image.decode()));
  await new Promise(requestAnimationFrame);
  return performance.now() - startMs;
}"""


def time_page_turns() -> None:
    """Print the time from a key press to the drawn page in Chromium, with and without prefetching."""
    with (
        start_command("review", create_long_run(), "--port", 0) as process,
        open_browser_page() as page,
        create_http_client(process) as client,
    ):
        page.add_init_script("localStorage.reviewer = 'Benchmark'")
        start_s = time.monotonic()
        page.goto(str(client.base_url))
        page.wait_for_selector("#cards figure")
        print(f"The first page after the start: {time.monotonic() - start_s:.1f} s")
        for order in ("informative", "uncertainty", "novelty", "random", "likeness"):
            start_s = time.monotonic()
            page.evaluate(_START_QUEUE_SCRIPT, order)
            first_page_s = time.monotonic() - start_s
            durations_ms = {False: [], True: []}
            for number in range(16):
                page.evaluate(_LABEL_PAGE_SCRIPT)
                is_prefetched = number % 2 == 1
                page.evaluate(_SET_PREFETCH_SCRIPT, is_prefetched)
                durations_ms[is_prefetched].append(page.evaluate(_TIME_PAGE_TURN_SCRIPT))
                page.wait_for_timeout(300)
            description = "; ".join(
                f"{'prefetched' if was_prefetched else 'on demand'} {np.median(ms):.0f} ms, at most {max(ms):.0f}"
                for was_prefetched, ms in durations_ms.items()
            )
            print(f"{order}: first page {first_page_s:.2f} s; {description}", flush=True)
    Path(f"{create_long_run()}.reviews").unlink()


def _submit_true_labels(reviewer: ScriptedReviewer, particle_ids: list[int], true_classes: dict[int, str]) -> None:
    labels = [{"particle_id": particle_id, "class_name": true_classes[particle_id]} for particle_id in particle_ids]
    reviewer.submit_request("decide", labels=labels)


def _train_and_score(reviewed_path: Path, test_path: Path, model_directory: Path) -> float:
    """Return the macro F1 after training on the reviews. A class with too few labels is not learnt, and scores 0."""
    from meltline_models.training.classifiers.train import train_classifier

    reviewed_set = read_labelled_dataset(reviewed_path)
    test_set = read_labelled_dataset(test_path)
    learnable_classes = [
        name for index, name in enumerate(reviewed_set.classes) if (reviewed_set.labels == index).sum() >= _MIN_LABELS
    ]
    if len(learnable_classes) < 2:
        probabilities = np.zeros((len(test_set.labels), len(test_set.classes)))
        probabilities[:, test_set.classes.index(learnable_classes[0])] = 1
        return evaluate_predictions(probabilities, test_set.labels, test_set.classes).macro_f1
    train_set = read_labelled_dataset(
        reviewed_path, excluded_classes=set(reviewed_set.classes) - set(learnable_classes)
    )
    learnable_test_set = read_labelled_dataset(
        test_path, excluded_classes=set(test_set.classes) - set(learnable_classes)
    )
    config = ClassifierTrainingConfig(parent=ClassifierModel.open("flowcam-general"))
    model = train_classifier(train_set, model_directory, config, ignore_progress, learnable_test_set)
    return compute_macro_f1_by_name(model, test_set)


def score_label_efficiency() -> None:
    """Plot macro F1 against the number of labels. Each of three real runs in turn is the test set."""
    runs = [run for run in inputs.list_real_runs() if "vickot" in str(run)]
    directory = inputs.create_empty_directory("labels")
    scores = []
    for fold, test_run in enumerate(runs):
        pool_runs = [run for run in runs if run != test_run]
        pool_path = meltline.process(pool_runs, directory / f"pool-{fold}.h5", model="flowcam-general").path
        test_path = meltline.process([test_run], directory / f"test-{fold}.h5", model="flowcam-general").path
        test_classes = inputs.read_protist_classes(test_path)
        _submit_true_labels(ScriptedReviewer(test_path), list(test_classes), test_classes)
        pool_classes = inputs.read_protist_classes(pool_path)
        for order in ("informative", "random"):
            reviewed_path = pool_path.copy(directory / f"{order}-{fold}.h5")
            reviewer = ScriptedReviewer(reviewed_path)
            for page_count in range(1, max(_SCORED_PAGE_COUNTS) + 1):
                particle_ids = get_particle_ids(reviewer.fetch_page(_PAGE_SIZE, "one", order=order))
                _submit_true_labels(reviewer, particle_ids, pool_classes)
                if page_count in _SCORED_PAGE_COUNTS:
                    score = _train_and_score(reviewed_path, test_path, directory / f"{order}-{fold}-{page_count}")
                    scores.append({"order": order, "fold": fold, "labels": page_count * _PAGE_SIZE, "macro F1": score})
                    print(scores[-1], flush=True)
    table = pd.DataFrame(scores).groupby(["order", "labels"])["macro F1"].agg(["mean", "min", "max"]).reset_index()
    print(table.to_string())
    bars = {"error_y": table["max"] - table["mean"], "error_y_minus": table["mean"] - table["min"]}
    figure = px.line(table, "labels", "mean", color="order", markers=True, log_x=True, template="simple_white", **bars)
    figure.update_xaxes(tickvals=table.labels.unique()).update_yaxes(title="macro F1 on the third run")
    figure.update_layout(width=640, height=380, margin={"t": 10}).write_html(directory / "labels.html")


def score_detector_rounds() -> None:
    """Repeat Feng et al.'s comparison of training rounds, with all scores on the same held-out real maize images."""
    from meltline_models.training.detectors.train import train_detector
    from meltline_models.training.detectors.training_config import DetectorTrainingConfig

    source_directory = slide_inputs.SLIDE_DATA_DIRECTORY / "maize-germination-yolo"
    directory = inputs.create_empty_directory("rounds")
    fields = read_annotated_fields(source_directory, Settings())
    test_fields = select_field_split(fields, "test")
    test_names = {field.name for field in test_fields}
    pool_fields = [field for field in fields if field.name not in test_names]
    diameters_px = np.concatenate([compute_box_diameters(field.annotations.boxes) for field in pool_fields])
    grain_px = float(np.median(diameters_px))
    config = DetectorTrainingConfig(step_count=_STEPS_PER_ROUND)

    def print_score(title: str, model: DetectorModel) -> None:
        scale_grain_px = grain_px if model.manifest.scale.um_per_px else None
        detection_run = DetectionRun.from_fields(Detector(model, thread_count=0), test_fields, scale_grain_px)
        result = detection_run.compute_evaluation(model.manifest.threshold)
        counts = f"{result.found} of {result.grains} among {result.detections}"
        print(f"{title}: AP {result.map:.3f}, {result.map_50:.3f} at IoU 0.5; {counts}", flush=True)

    model = DetectorModel.open("pollen-detector")
    print_score("Unchanged", model)
    for title, parent in (("From scratch", None), ("Fine-tuned", model)):
        print_score(title, train_detector(fields, directory / title, config, parent, ignore_progress))
    reviewed_fields = []
    for round_index in range(3):
        image_directory = directory / f"images-{round_index}"
        image_directory.mkdir()
        true_boxes_by_name = {}
        for field in pool_fields[round_index::3]:
            image_path = (source_directory / field.name).copy_into(image_directory)
            true_boxes_by_name[image_path.name] = field.annotations.boxes
        settings = Settings().with_overrides(slides={"grain_px": grain_px})
        run = meltline.process(
            image_directory, directory / f"{round_index}.h5", model=model.directory, settings=settings
        )
        _submit_field_reviews(run, true_boxes_by_name, draw_missed_grains=round_index == 0)
        for field in read_annotated_fields(run.path, Settings()):
            reviewed_fields.append(replace(field, name=f"{round_index} {field.name}"))
        model_directory = directory / f"round-{round_index}"
        model = train_detector(reviewed_fields, model_directory, config, model, ignore_progress, test_fields)
        print_score(f"Round {round_index + 1}", model)


def _submit_field_reviews(run: Run, true_boxes_by_name: dict[str, np.ndarray], draw_missed_grains: bool) -> None:
    """Confirm or reject each detection. As in the paper, only the first round also draws the missed grains."""
    reviewer = ScriptedReviewer(run.path)
    sample_name = run.summary()["samples"][0]["name"]
    true_boxes_by_field = {str(compute_stable_hash(name)): boxes for name, boxes in true_boxes_by_name.items()}
    for field_index in range(len(true_boxes_by_name)):
        field = reviewer.fetch_field(sample_name, field_index)
        detected_boxes = np.array([particle["box"] for particle in field["particles"]]).reshape(-1, 4)
        true_boxes = true_boxes_by_field[field["field"]]
        matches = match_boxes(detected_boxes, np.zeros(len(detected_boxes)), true_boxes, 0.3)
        for particle_id, match in zip(get_particle_ids(field["particles"]), matches, strict=True):
            reviewer.submit_labels([particle_id], "pollen", "yes" if match >= 0 else "no")
        if not draw_missed_grains:
            continue
        location = get_field_location(field)
        for index in set(range(len(true_boxes))) - set(matches):
            with contextlib.suppress(meltline.MeltlineError):  # The box overlaps a neighbour's detection.
                reviewer.submit_request("draw", **location, box=true_boxes[index].tolist(), class_name="pollen")
        reviewer.submit_request("check", **location)


ROWS = {"pages": time_page_turns, "labels": score_label_efficiency, "detectors": score_detector_rounds}

if __name__ == "__main__":
    for row_name in sys.argv[1:]:
        ROWS[row_name]()
