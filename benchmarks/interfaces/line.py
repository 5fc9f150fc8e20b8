"""Time the commands and requests that operate a simulated melt line."""

import contextlib
import time

from benchmarks.interfaces.timing import (
    WORKSPACE,
    Group,
    Timing,
    Timings,
    create_workspace,
    format_elapsed_time,
    send_request,
    time_call,
    time_commands,
    time_get_requests,
)
from meltline_simulators.melt_line.simulator import LineSimulator
from tests.helpers.commands import start_command
from tests.helpers.dashboard import create_http_client
from tests.helpers.polling import wait_until

_CONTROL_COMMANDS = ("status", "ice --top-m 1200", "state sample", "mark note test", "reload", "roll")


def measure_timings(_: int) -> Timings:
    """Yield the timings. The other `control` commands send one message, as `mark` does."""
    create_workspace()
    with LineSimulator(WORKSPACE / "line"):
        yield from time_commands(
            "check line/line.toml", "calibrate pump line/line.toml main --ml-min 2 --minutes 1 --grams 1.9"
        )
        start_s = time.perf_counter()
        with (
            start_command("run", "line/line.toml", "--dashboard", "--port", 0, cwd=WORKSPACE) as process,
            contextlib.closing(create_http_client(process)) as client,
        ):
            wait_until(lambda: client.get("/healthz").is_success)
            yield Timing("`run line/line.toml`, until it is healthy", format_elapsed_time(start_s))
            yield from time_commands(*(f"control line/line.toml {command}" for command in _CONTROL_COMMANDS))
            yield time_call("`/api/command`", send_request, client, "/api/command", {"command": "acknowledge"})
            yield time_call("`/api/reload`", send_request, client, "/api/reload", {})
            yield from time_get_requests(client, "/api/status", "/api/vials", "/api/end")
            yield time_call("POST `/api/end`", send_request, client, "/api/end", {"action": "end_now"})


GROUP = Group(measure_timings, "simulated line", (1,))
