"""Time each export of a simulated melt."""

from benchmarks.interfaces.run_inputs import AGE_OPTIONS, create_melt_workspace
from benchmarks.interfaces.timing import PARTICLE_COUNTS, Group, Timings, time_commands

_OUTPUTS = (
    "out.parquet",
    "out.csv",
    "out.html",
    "out.h5",
    "out.zip",
    "out.csv --table bins",
    f"out.csv --table bins --bin-yr 1 {AGE_OPTIONS}",
    "out.csv --table sizes",
    "out.csv --table dust",
    "out.csv --table readings",
    "out.nc --metadata metadata.toml --allow-provisional",
    "out.tab --format pangaea --metadata metadata.toml --allow-provisional",
    "out.txt --format noaa --metadata metadata.toml --allow-provisional",
    "out.tlx --metadata metadata.toml --allow-provisional",
)


def measure_timings(particle_count: int) -> Timings:
    """Yield the timings for a melt of `particle_count` particles."""
    create_melt_workspace(particle_count)
    yield from time_commands(*(f"export run.h5 -o {output}" for output in _OUTPUTS))


GROUP = Group(measure_timings, "particles of a simulated melt", PARTICLE_COUNTS)
