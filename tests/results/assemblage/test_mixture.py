"""The `mixture` method, on simulated and real mixtures with known weights.

The method estimates the weight of each source, such as a plant species, in a sample's counts. References are counts of
known sources. The real data are phytolith counts of millet leaves.
"""

import sys
from dataclasses import replace

import numpy as np
import pytest

from meltline import MeltlineError, assemblage
from meltline_results.assemblage import sampler
from tests.helpers.count_tables import create_counts, sample_leaf_mixture
from tests.helpers.real_data import MILLET_LEAF_TABLE_PATH
from tests.helpers.skip_markers import needs_real_tables

SOURCE_PROFILES = np.array([[50, 25, 15, 5, 4, 1], [5, 20, 55, 15, 4, 1], [10, 20, 10, 10, 5, 45]]) / 100
"""The proportion of each taxon in each source. Shape (sources, taxa)."""


def create_references(source_indices, rng):
    """Return the counts of 12 simulated plants of each source in `source_indices`, labelled a, b or c by source."""
    plant_amounts = [
        rng.multinomial(400, rng.dirichlet(150 * SOURCE_PROFILES[source_index]))
        for source_index in source_indices
        for _ in range(12)
    ]
    return create_counts(
        plant_amounts, Plant=["abc"[source_index] for source_index in source_indices for _ in range(12)]
    )


def check_coverage(fit, true_weights):
    """Return, for each source, whether the interval of its weight in `fit` contains the true weight."""
    intervals = [estimate["interval"] for estimate in fit["weights"].values()]
    return [low <= weight <= high for weight, (low, high) in zip(true_weights, intervals, strict=True)]


def test_exact_references_give_multinomial_posterior():
    counts = np.array([22, 20, 31, 12, 3, 2])
    summary = assemblage.mixture(create_counts([counts]), create_counts(SOURCE_PROFILES[:2] * 1e6)).summary
    grid = np.linspace(0, 1, 2001)
    density = np.prod((np.outer(grid, SOURCE_PROFILES[0]) + np.outer(1 - grid, SOURCE_PROFILES[1])) ** counts, axis=1)
    quartiles = np.interp([0.25, 0.5, 0.75], density.cumsum() / density.sum(), grid)
    assert summary["mixtures"][0]["weights"]["s0"]["quartiles"] == pytest.approx(quartiles, abs=0.008)
    assert "allow only for counting" in summary["notes"][0]


def test_missing_source_fails_predictive_check_and_names_taxon():
    rng = np.random.default_rng(0)
    samples = create_counts(rng.multinomial(500, [[0.6, 0.4, 0], [0.4, 0.3, 0.3]] @ SOURCE_PROFILES))
    analysis = assemblage.mixture(samples, create_references([0, 1], rng))
    complete_fit, incomplete_fit = analysis.summary["mixtures"]
    assert complete_fit["fits"] and complete_fit["converged"] and all(check_coverage(complete_fit, [0.6, 0.4]))
    assert not incomplete_fit["fits"] and incomplete_fit["unexplained_taxa"][0] == "t5"
    assert "do not explain s1, which has too many t5" in analysis.summary["notes"][-1]
    assert analysis.tables["weights"].fits.tolist() == [True, True, False, False]


def test_unmixed_chains_are_reported_as_not_converged(monkeypatch):
    rng = np.random.default_rng(1)
    sample_chains = sampler._sample_chains_jit

    def sample_sorted_chains(*arguments):
        weights, *other_traces = sample_chains(*arguments)
        return np.sort(weights, axis=1), *other_traces

    monkeypatch.setattr(sampler, "_sample_chains_jit", sample_sorted_chains)
    summary = assemblage.mixture(
        create_counts([rng.multinomial(500, SOURCE_PROFILES[0])]), create_references([0, 1], rng)
    ).summary
    assert not summary["mixtures"][0]["converged"] and "did not converge" in summary["notes"][0]


def test_taxa_are_matched_by_name_and_unknown_taxa_are_rejected():
    references = create_references([0, 1], np.random.default_rng(2))
    sample = create_counts([[100, 50, 30, 10, 8, 2]])
    reversed_sample = replace(
        sample, taxa=[name.upper() for name in sample.taxa[::-1]], amounts=sample.amounts[:, ::-1]
    )
    assert assemblage.mixture(reversed_sample, references).summary["mixtures"][0]["weights"]["a"]["mean"] > 0.9
    with pytest.raises(MeltlineError, match="has 'Rondel', which made lacks"):
        assemblage.mixture(replace(sample, taxa=["Rondel", *sample.taxa[1:]]), references)
    with pytest.raises(MeltlineError, match="a mixture needs counts"):
        assemblage.mixture(replace(sample, values="percentages"), references)


def test_missing_optional_dependency_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(MeltlineError, match="a mixture needs the extra 'stats'"):
        assemblage.mixture(create_counts([[5, 5]]), create_counts([[9, 1], [1, 9]]))


@needs_real_tables
def test_intervals_cover_weights_of_held_out_real_leaves():
    rng = np.random.default_rng(3)
    leaves = assemblage.read_counts(MILLET_LEAF_TABLE_PATH)
    is_covered = []
    absolute_errors = []
    for weights in rng.dirichlet(np.ones(3), 12):
        (fit,) = assemblage.mixture(*sample_leaf_mixture(leaves, weights, 300, rng)).summary["mixtures"]
        assert fit["converged"]
        is_covered += check_coverage(fit, weights)
        absolute_errors += list(abs([estimate["mean"] for estimate in fit["weights"].values()] - weights))
    assert np.mean(is_covered) > 0.85 and np.mean(absolute_errors) < 0.15


@needs_real_tables
@pytest.mark.slow
def test_missing_finger_millet_reference_is_detected():
    rng = np.random.default_rng(4)
    leaves = assemblage.read_counts(MILLET_LEAF_TABLE_PATH)
    check_results = []
    for _ in range(8):
        sample, references = sample_leaf_mixture(leaves, [0.5, 0.2, 0.3], 300, rng, plants_per_species=5)
        incomplete_references = references.select_samples(np.array(references.get_label_values("Species")) != "FM")
        (complete_fit,) = assemblage.mixture(sample, references, plants=5).summary["mixtures"]
        (incomplete_fit,) = assemblage.mixture(sample, incomplete_references, plants=5).summary["mixtures"]
        check_results.append(
            [complete_fit["fits"], not incomplete_fit["fits"], "Saddle" in incomplete_fit["unexplained_taxa"]]
        )
    assert (np.sum(check_results, axis=0) >= 6).all()
