"""Time the requests with which the review page fits a model to labels of real particles, and applies it."""

import time
from pathlib import Path

import pandas as pd

from benchmarks import inputs
from benchmarks.interfaces.run_inputs import REAL_RUN_COPY_COUNTS, create_protist_workspace
from benchmarks.interfaces.timing import (
    Group,
    Timing,
    Timings,
    format_elapsed_time,
    send_request,
    time_call,
    time_commands,
)
from tests.helpers.dashboard import start_dashboard
from tests.helpers.reviewer import ScriptedReviewer

_LABELS_PER_CLASS = 50


def measure_timings(copy_count: int) -> Timings:
    """Yield the timings for a run of `copy_count` copies of the real runs, which at first has no embeddings."""
    path = create_protist_workspace(copy_count)
    _submit_published_labels(path)
    with start_dashboard(path) as client:
        prefix = f"/api/review/{client.get('/api/review').json()['run_id']}"
        yield time_call("`teaching`", send_request, client, f"{prefix}/teaching")
        start_s = time.perf_counter()
        group_key = send_request(client, f"{prefix}/groups", {}).json()["groups"][0]["key"]
        yield Timing("`groups`", format_elapsed_time(start_s))
        yield time_call("`group`", send_request, client, f"{prefix}/group?key={group_key}&offset=0")
        start_s = time.perf_counter()
        model_key = send_request(client, f"{prefix}/fit", {}).json()["key"]
        yield Timing("`fit`", format_elapsed_time(start_s))
        yield time_call("`apply`", send_request, client, f"{prefix}/apply", {"key": model_key})
        body = {"model_index": 0, "revision": client.get(f"{prefix}/teaching").json()["revision"]}
        yield time_call("`restore`", send_request, client, f"{prefix}/restore", body)
    yield from time_commands(
        "train classifier run.h5 --network linear -o out", "export run.h5 -o out.csv --table reviews"
    )


def _submit_published_labels(path: Path) -> None:
    true_classes = pd.Series(inputs.read_protist_classes(path))
    reviewer = ScriptedReviewer(path)
    for class_name, labels in true_classes.groupby(true_classes):
        reviewer.submit_labels(labels.sample(_LABELS_PER_CLASS, random_state=0).index, class_name)


GROUP = Group(measure_timings, "copies of 3,000 real particles", REAL_RUN_COPY_COUNTS)
