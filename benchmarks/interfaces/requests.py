"""Time the HTTP requests of the dashboard, the review page and the Download view on a simulated melt."""

import time
import uuid

import httpx

from benchmarks.interfaces.run_inputs import create_melt_workspace
from benchmarks.interfaces.timing import (
    PARTICLE_COUNTS,
    Group,
    Timing,
    Timings,
    format_elapsed_time,
    send_request,
    time_call,
    time_get_requests,
)
from tests.helpers.dashboard import start_dashboard
from tests.helpers.downloads import download_product, upload_file

_DASHBOARD_ROUTES = (
    "/api/profile",
    "/api/profile?axis=time",
    "/api/profile?start=1200&end=1200.1",
    "/api/selection",
    "/api/selection?start=1200&end=1230",
    "/api/summary",
    "/api/status",
    "/api/gallery",
    "/api/frame",
    "/api/history",
    "/api/log",
    "/api/vials",
    "/metrics",
    "/dashboard",
)


def measure_timings(particle_count: int) -> Timings:
    """Yield the timing of each request's first call, so that no response comes from a cache."""
    path = create_melt_workspace(particle_count)
    start_s = time.perf_counter()
    with start_dashboard(path) as client:
        yield Timing("`dashboard`, until it is healthy", format_elapsed_time(start_s))
        yield from time_get_requests(client, *_DASHBOARD_ROUTES)
        yield time_call("`/api/events`, until its first event", _read_first_event, client)
        yield from _time_review_requests(client)
        yield from time_get_requests(client, "/api/downloads/catalogue")
        yield time_call("An upload of 1 MB", upload_file, client, "ages.csv", bytes(1_000_000))
        yield time_call("A download of the bins", download_product, client, "table-bins")


def _read_first_event(client: httpx.Client) -> str:
    with client.stream("GET", "/api/events") as response:
        return next(line for line in response.iter_lines() if line.startswith("data:"))


def _time_review_requests(client: httpx.Client) -> Timings:
    yield from time_get_requests(client, "/api/review")
    prefix = f"/api/review/{client.get('/api/review').json()['run_id']}"
    for order in ("informative", "uncertainty", "likeness", "random"):
        body = {"queue": order, "reviewer": "AB", "choice": {"order": order, "like": 7}}
        yield time_call(f"A review's first `page`, by {order}", send_request, client, f"{prefix}/page", body)
    yield time_call("Its next `page`", send_request, client, f"{prefix}/page", body)
    for name in ("count", "release"):
        yield time_call(f"Its `{name}`", send_request, client, f"{prefix}/{name}", {"reviewer": "AB"})
    yield time_call("One `particle`", send_request, client, f"{prefix}/particle?particle_id=7")
    for kind, fields in (
        ("decide", {"labels": [{"particle_id": 7, "class_name": "dust"}]}),
        ("audit", {"choice": {"class_name": "dust"}}),
        ("count_audit", {}),
        ("undo", {}),
    ):
        body = {"kind": kind, "key": uuid.uuid4().hex, "reviewer": "AB"} | fields
        yield time_call(f"The action `{kind}`", send_request, client, f"{prefix}/action", body)


GROUP = Group(measure_timings, "particles of a simulated melt", PARTICLE_COUNTS)
