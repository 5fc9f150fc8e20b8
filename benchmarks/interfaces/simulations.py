"""Time the simulators of slides. Those of a FlowCam are in the groups `frames` and `labelled`."""

from benchmarks.interfaces.timing import Group, Timings, create_workspace, time_commands


def measure_timings(count: int) -> Timings:
    """Yield the timings for `count` columns, fields, sectors or objects of each class."""
    create_workspace()
    yield from time_commands(
        "simulate slide out --columns {n} --rows 1",
        "simulate fields out --count {n}",
        "simulate grains out --per-class {n}",
        "simulate phytoliths out --sectors {n} --side-px 512",
        "simulate morphotypes out --per-class {n}",
        n=count,
    )


GROUP = Group(measure_timings, "N", (1, 3, 30))
