"""Time `process`, the exports and the requests on a simulated NDPI slide."""

from urllib.parse import urlencode

import httpx

import meltline
from benchmarks import slide_inputs
from benchmarks.interfaces.timing import (
    WORKSPACE,
    Group,
    Timings,
    create_workspace,
    send_request,
    time_call,
    time_commands,
    time_get_requests,
)
from tests.helpers.dashboard import start_dashboard


def measure_timings(stack_count: int) -> Timings:
    """Yield the timings for a slide of about `stack_count` stacks."""
    row_count = round((0.75 * stack_count) ** 0.5)
    create_workspace({"slide": slide_inputs.create_ndpi_slide(stack_count // row_count, row_count)})
    yield from time_commands(
        "process slide -o run.h5 --model pollen-detector",
        "summary run.h5",
        "export run.h5 -o out.html",
        *(f"export run.h5 -o out --format {name}" for name in ("ndpa", "labelme", "paleopollen")),
    )
    run = meltline.open_run(WORKSPACE / "run.h5")
    yield time_call("`stack()` of one grain", run.stack, run.particles["particle_id"][0])
    with start_dashboard(run.path) as client:
        yield from time_get_requests(client, "/api/slide", "/api/review/drawn-grains")
        yield from _time_viewer_requests(client, run.particles["sample"][0])


def _time_viewer_requests(client: httpx.Client, sample_name: str) -> Timings:
    prefix = f"/api/review/{client.get('/api/review').json()['run_id']}"
    yield time_call("A review's `slide`", send_request, client, f"{prefix}/slide")
    slide = client.get(f"{prefix}/slide").json()
    extent = dict(zip(("left", "top", "right", "bottom"), slide["extent"], strict=True))
    query_by_route = {
        "field": {"reviewer": "AB", "sample": sample_name},
        "grains": {"sample": sample_name, **extent},
        "scan": {"sample_key": slide["sample_key"]},
        "tile": {"sample_key": slide["sample_key"], "downsample": 1, "column": 0, "row": 0},
    }
    for route, query in query_by_route.items():
        yield time_call(f"Its `{route}`", send_request, client, f"{prefix}/{route}?{urlencode(query)}")


GROUP = Group(measure_timings, "simulated stacks", (2, 20, 192))
