"""Time each member of `Run` on a simulated melt. The functions of `meltline` do the work of the commands."""

from collections.abc import Callable

import numpy as np

import meltline
from benchmarks.interfaces.run_inputs import create_melt_workspace
from benchmarks.interfaces.timing import PARTICLE_COUNTS, WORKSPACE, Group, Timings, time_call
from meltline_results.run import Run


def measure_timings(particle_count: int) -> Timings:
    """Yield the timings, each on a newly opened run so that no call uses the cache of another."""
    path = create_melt_workspace(particle_count)
    particle_ids = np.random.default_rng(0).integers(particle_count, size=1000)
    calls: dict[str, Callable[[Run], object]] = {
        "`open_run`": lambda run: meltline.open_run(run.path),
        "`summary()`": lambda run: run.summary(),
        "`summarise_selection()`": lambda run: run.summarise_selection(classes=["dust"], top_m=1200, bottom_m=1230),
        "`convert_time_range()`": lambda run: run.convert_time_range("2027-01-15T08:01:00Z", "2027-01-15T08:03:00Z"),
        "`particles`": lambda run: run.particles,
        "`probabilities`": lambda run: run.probabilities,
        "`embeddings`": lambda run: run.embeddings,
        "`bins()`": lambda run: run.bins(),
        "`by_depth(50)`": lambda run: run.by_depth(50),
        "`by_time()`": lambda run: run.by_time(),
        "`by_age(1)`": lambda run: meltline.open_run(run.path, ages=WORKSPACE / "ages.csv").by_age(1),
        "`sizes()`": lambda run: run.sizes(),
        "`compute_dust_statistics()`": lambda run: run.compute_dust_statistics(),
        "`compute_size_distributions()`": lambda run: run.compute_size_distributions(),
        "`channel()`": lambda run: run.channel("meter.flow_ml_min"),
        "`exclusions`": lambda run: run.exclusions,
        "`rejections`": lambda run: run.rejections,
        "`reviews`": lambda run: run.reviews,
        "`models`": lambda run: run.models,
        "`similar()`": lambda run: run.similar(7),
        "`crops()` of 1,000": lambda run: run.crops(particle_ids),
        "`crop()` 100 times": lambda run: list(map(run.crop, particle_ids[:100])),
        "`mask()` 100 times": lambda run: list(map(run.mask, particle_ids[:100])),
    }
    for title, call in calls.items():
        yield time_call(title, call, meltline.open_run(path))


GROUP = Group(measure_timings, "particles of a simulated melt", PARTICLE_COUNTS)
