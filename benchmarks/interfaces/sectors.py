"""Time the commands on simulated phytolith sectors."""

import meltline
from benchmarks import slide_inputs
from benchmarks.interfaces.timing import WORKSPACE, Group, Timings, create_workspace, time_call, time_commands


def measure_timings(sector_count: int) -> Timings:
    """Yield the timings for `sector_count` sectors."""
    arguments = ("simulate", "phytoliths", "--sectors", sector_count)
    create_workspace({"sectors": slide_inputs.run_cached_command(f"sectors-{sector_count}", *arguments)})
    yield from time_commands(
        "focus sectors -o out", "process sectors -o run.h5 --3d", "export run.h5 -o out --format ply"
    )
    run = meltline.open_run(WORKSPACE / "run.h5")
    yield time_call("`cloud()` of one object", run.cloud, run.particles["particle_id"][0])


GROUP = Group(measure_timings, "simulated sectors", (1, 3, 20))
