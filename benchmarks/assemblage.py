"""Measure how well and how fast mixtures of real leaves are recovered: `python -m benchmarks.assemblage [BLENDS]`."""

import resource
import sys
import time
from typing import NamedTuple

import numpy as np

from meltline import assemblage
from tests.helpers.commands import run_command
from tests.helpers.count_tables import sample_leaf_mixture
from tests.helpers.real_data import MILLET_LEAF_TABLE_PATH

_PHYTOLITHS_PER_SAMPLE = 300


class _Scenario(NamedTuple):
    title: str
    blend_count: int
    references_per_species: int | None = None
    pool_references: bool = False
    missing_species: str = ""
    """Makes up half of each blend, and is absent from the references."""
    plant_count: int = 1


class _BlendScore(NamedTuple):
    coverage: float
    mean_error: float
    interval_width: float
    misfit: float
    converged: float
    wall_s: float
    cpu_s: float


def _score_blend(leaves: assemblage.Counts, scenario: _Scenario, rng: np.random.Generator) -> _BlendScore:
    species = list(leaves.group_rows_by_label("Species"))
    if scenario.missing_species:
        weights = rng.dirichlet(np.ones(len(species) - 1))
        weights = np.insert(weights / 2, species.index(scenario.missing_species), 0.5)
    else:
        weights = rng.dirichlet(np.ones(len(species)))
    sample, references = sample_leaf_mixture(leaves, weights, _PHYTOLITHS_PER_SAMPLE, rng, scenario.plant_count)
    selected_rows = [
        rng.permutation(rows)[: scenario.references_per_species]
        for name, rows in references.group_rows_by_label("Species").items()
        if name != scenario.missing_species
    ]
    references = references.select_samples(np.concatenate(selected_rows))
    if scenario.pool_references:
        references = references.pool_samples("Species")

    wall_start_s = time.perf_counter()
    cpu_start_s = time.process_time()
    (fit,) = assemblage.mixture(sample, references, plants=scenario.plant_count).summary["mixtures"]
    wall_s = time.perf_counter() - wall_start_s
    cpu_s = time.process_time() - cpu_start_s

    true_weights = weights[[species.index(name) for name in fit["weights"]]]
    means, lows, highs = np.array([(weight["mean"], *weight["interval"]) for weight in fit["weights"].values()]).T
    return _BlendScore(
        coverage=np.mean((lows <= true_weights) & (true_weights <= highs)),
        mean_error=np.mean(abs(means - true_weights)),
        interval_width=np.mean(highs - lows),
        misfit=not fit["fits"],
        converged=fit["converged"],
        wall_s=wall_s,
        cpu_s=cpu_s,
    )


def _benchmark_scenario(leaves: assemblage.Counts, scenario: _Scenario) -> None:
    rng = np.random.default_rng(0)
    scores = [_score_blend(leaves, scenario, rng) for _ in range(scenario.blend_count)]
    mean = _BlendScore(*np.mean(scores, axis=0))
    median = _BlendScore(*np.median(scores, axis=0))
    print(
        f"{scenario.title}: {mean.coverage:.0%} covered, mean error {mean.mean_error:.3f}, "
        f"width {mean.interval_width:.2f}, {mean.misfit:.0%} do not fit, {mean.converged:.0%} converged, "
        f"{median.wall_s:.2f} s a sample ({median.cpu_s:.2f} s of CPU)"
    )


def main(blend_count: int = 100) -> None:
    """Time the command once, and then score `blend_count` blends, or a fraction of that, in each scenario."""
    start_s = time.perf_counter()
    run_command(
        "assemblage", "mixture", MILLET_LEAF_TABLE_PATH, "--where", "Sample=1", "--references", MILLET_LEAF_TABLE_PATH
    ).check_returncode()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"The whole command for one sample: {time.perf_counter() - start_s:.1f} s ({cpu_s:.1f} s of CPU)")

    leaves = assemblage.read_counts(MILLET_LEAF_TABLE_PATH)
    species = list(leaves.group_rows_by_label("Species"))
    scenarios = [
        _Scenario("All other leaves", blend_count),
        _Scenario("Three leaves of each", blend_count // 2, references_per_species=3),
        _Scenario("One summed reference of each", blend_count // 4, pool_references=True),
    ]
    for name in species:
        scenarios.append(_Scenario(f"Half is {name}, which is missing", blend_count // 4, missing_species=name))
    scenarios.append(_Scenario("Blends of five leaves of each", blend_count // 2, plant_count=5))
    for name in species:
        title = f"Of five leaves, and half is {name}, which is missing"
        scenarios.append(_Scenario(title, blend_count // 4, missing_species=name, plant_count=5))
    for scenario in scenarios:
        _benchmark_scenario(leaves, scenario)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
