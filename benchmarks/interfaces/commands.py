"""Time the commands that read or modify the run file of a simulated melt."""

import meltline
from benchmarks.interfaces.run_inputs import AGE_OPTIONS, copy_run_file, create_melt_workspace
from benchmarks.interfaces.timing import PARTICLE_COUNTS, Group, Timings, time_commands


def measure_timings(particle_count: int) -> Timings:
    """Yield the timings for a melt of `particle_count` particles."""
    path = create_melt_workspace(particle_count)
    yield from time_commands(
        "summary run.h5",
        "summary run.h5 --by-time 60",
        f"summary run.h5 --by-age 1 {AGE_OPTIONS}",
        "similar run.h5 7",
        "map run.h5 -o out.html",
        "compare run.h5 abakus --quantity number",
        "assemblage composition run.h5 --bin-mm 50 -o out",
        "recompute run.h5 -o out.h5 --top-m 1300",
        "recompute run.h5 -o out.h5 --model icecore-sim",
    )
    copy_path = copy_run_file(path, "copy.h5")
    yield from time_commands(
        "exclusions add copy.h5 --top-m 1200.02 --bottom-m 1200.04 --reason test --author AB", "exclusions list copy.h5"
    )
    exclusion_id = meltline.open_run(copy_path).list_exclusions()[0].id
    yield from time_commands("exclusions withdraw copy.h5 {id} --reason test --author AB", id=exclusion_id)


GROUP = Group(measure_timings, "particles of a simulated melt", PARTICLE_COUNTS)
