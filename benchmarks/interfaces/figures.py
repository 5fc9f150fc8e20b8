"""Time the figures of a simulated melt. Those of count tables are in the group `tables`."""

from benchmarks.interfaces.run_inputs import create_melt_workspace
from benchmarks.interfaces.timing import PARTICLE_COUNTS, Group, Timings, time_commands


def measure_timings(particle_count: int) -> Timings:
    """Yield the timings for a melt of `particle_count` particles."""
    create_melt_workspace(particle_count)
    yield from time_commands(
        "plot profile run.h5 -o out.pdf",
        "plot sizes run.h5 -o out.pdf",
        "plot plate run.h5 -o out.pdf",
        "plot comparison run.h5 abakus --quantity number -o out.pdf",
    )


GROUP = Group(measure_timings, "particles of a simulated melt", PARTICLE_COUNTS)
