"""Time the commands that have no input."""

from benchmarks.interfaces.timing import Group, Timings, create_workspace, time_commands


def measure_timings(_: int) -> Timings:
    """Yield the timings, which are mostly start-up."""
    create_workspace()
    yield from time_commands(
        "--help", "models", "models names icecore-sim", "init", "init --metadata out.toml", "keys out"
    )


GROUP = Group(measure_timings, "no input", (1,))
