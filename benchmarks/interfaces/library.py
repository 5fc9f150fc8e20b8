"""Time `merge`, and the requests of a library, on run files that each hold one real FlowCam run."""

import httpx

from benchmarks.interfaces.run_inputs import copy_protist_runs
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
from tests.helpers.in_process_pipeline import record_in_process
from tests.helpers.polling import wait_until

_RUNS_PER_COPY = 3


def measure_timings(file_count: int) -> Timings:
    """Yield the timings for `file_count` run files."""
    create_workspace()
    directory = WORKSPACE / "runs"
    directory.mkdir()
    run_directories = sorted(copy_protist_runs(-(-file_count // _RUNS_PER_COPY)).glob("*/*"))
    for index, run_directory in enumerate(run_directories[:file_count]):
        record_in_process(run_directory.rename(run_directory.with_name(f"sample{index}")), directory / f"{index}.h5")
    yield from time_commands("merge runs -o out.h5")
    with start_dashboard(directory) as client:
        yield from time_get_requests(client, "/api/library")
        yield time_call("Until every file is read", wait_until, lambda: _has_read_files(client))
        keys = [entry["key"] for entry in client.get("/api/library").json()["runs"]]
        yield time_call("`/runs/KEY/api/selection`", send_request, client, f"/runs/{keys[0]}/api/selection")
        yield time_call("`/api/library/merge`, until it is finished", _merge_runs, client, keys)


def _has_read_files(client: httpx.Client) -> bool:
    return all(entry["state"] != "reading" for entry in client.get("/api/library").json()["runs"])


def _merge_runs(client: httpx.Client, keys: list[str]) -> None:
    send_request(client, "/api/library/merge", {"inputs": keys, "name": "record"})
    wait_until(lambda: client.get("/api/library").json()["merge"]["state"] not in ("queued", "running"))
    status = client.get("/api/library").json()["merge"]
    assert status["state"] == "finished", status


GROUP = Group(measure_timings, "run files of 1,000 real particles", (3, 15, 150))
