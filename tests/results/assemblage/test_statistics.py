"""The statistical methods of `assemblage`, compared with closed-form values, SciPy and brute force.

ILR is the isometric log-ratio transform. CONISS clusters samples that are adjacent in depth into zones, and the
broken-stick model decides how many zones are significant. A sector is a part of a slide.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

from meltline import MeltlineError, assemblage
from meltline_results.assemblage.statistics.chi_square import apply_holm_correction, run_chi_square_test
from meltline_results.assemblage.statistics.coniss import (
    assign_clusters,
    compute_coniss_linkage,
    count_significant_zones,
)
from meltline_results.assemblage.statistics.log_ratios import compute_ilr, replace_zeros
from meltline_results.assemblage.statistics.random_tables import iter_random_table_batches
from tests.helpers.count_tables import create_counts

pytestmark = pytest.mark.unit


def test_ilr_matches_closed_form_and_preserves_aitchison_distances():
    assert compute_ilr(np.array([1.0, 2, 3])) == pytest.approx(
        [np.log(2) / 2**0.5, (2 / 3) ** 0.5 * np.log(3 / 2**0.5)]
    )
    log_amounts = np.random.default_rng(0).normal(size=(6, 5))
    assert pdist(compute_ilr(np.exp(log_amounts))) == pytest.approx(
        pdist(log_amounts - log_amounts.mean(axis=1, keepdims=True))
    )


def test_zeros_become_fraction_of_detection_limit():
    amounts = np.array([[0.0, 10, 30], [5, 45, 50]])
    assert replace_zeros(amounts, 0.5, True).tolist() == [[0.5, 10, 30], [5, 45, 50]]
    assert replace_zeros(amounts, 0.5, False)[0] == pytest.approx([0.025, 0.25, 0.75])


def test_components_are_invariant_to_taxon_order_and_sample_size():
    amounts = np.random.default_rng(1).integers(1, 90, (9, 4))
    summary = assemblage.pca(create_counts(amounts)).summary
    transformed_summary = assemblage.pca(create_counts(amounts[:, ::-1] * np.arange(1, 10)[:, None])).summary
    assert np.allclose(summary["scores"], transformed_summary["scores"]) and np.allclose(
        summary["loadings"], transformed_summary["loadings"][::-1]
    )
    assert np.square(summary["standard_deviations"]) == pytest.approx(
        np.linalg.eigvalsh(np.cov(compute_ilr(amounts).T))[::-1]
    )
    with pytest.raises(MeltlineError, match="the same composition"):
        assemblage.pca(create_counts([[1, 2, 3], [2, 4, 6]]))


def test_ward_clustering_separates_two_compositions():
    amounts = np.random.default_rng(2).multinomial(300, [[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]] * 4)
    summary = assemblage.cluster(create_counts(amounts)).summary
    points = compute_ilr(amounts)
    assert summary["clusters"] == [1, 2] * 4
    assert summary["linkage"][-1][2] == pytest.approx(2 * np.linalg.norm(points[::2].mean(0) - points[1::2].mean(0)))


def test_coniss_merges_adjacent_pair_with_lowest_cost():
    values = np.random.default_rng(3).normal(size=(25, 3))
    linkage = compute_coniss_linkage(values)
    clusters = [[index] for index in range(25)]

    def compute_sum_of_squares(partition):
        return sum(((values[rows] - values[rows].mean(axis=0)) ** 2).sum() for rows in partition)

    for height in linkage[:, 2]:
        clusters = min(
            (
                [*clusters[:index], clusters[index] + clusters[index + 1], *clusters[index + 2 :]]
                for index in range(len(clusters) - 1)
            ),
            key=compute_sum_of_squares,
        )
        assert height == pytest.approx(compute_sum_of_squares(clusters))
        assert assign_clusters(linkage, len(clusters)).tolist() == [
            index + 1 for index, rows in enumerate(clusters) for _ in rows
        ]


def test_broken_stick_detects_true_zones_and_none_in_noise():
    noise = np.random.default_rng(4).normal(size=(30, 8))
    zone_means = np.eye(8)[np.repeat([0, 1, 2], 10)] * 12
    for values, expected_zone_count in ((noise, 1), (noise + zone_means, 3), (np.zeros_like(noise), 1)):
        assert count_significant_zones(compute_coniss_linkage(values)) == expected_zone_count


def test_zones_within_counting_noise_get_warning_note():
    rng = np.random.default_rng(5)
    for lower_proportions, expects_note in (([0.5, 0.3, 0.2], True), ([0.2, 0.3, 0.5], False)):
        counts = create_counts(rng.multinomial(100, [[0.5, 0.3, 0.2]] * 15 + [lower_proportions] * 15))
        notes = assemblage.composition(replace(counts, depths=np.arange(30.0)), zones=2).summary["notes"]
        assert any("may be noise" in note for note in notes) == expects_note


def test_chi_square_matches_scipy_and_contributions_are_signed():
    table = np.array([[50.0, 30, 20], [48, 33, 19], [20, 30, 50]])
    result = run_chi_square_test(table)
    expected = stats.chi2_contingency(table, correction=False)
    assert (result.statistic, result.p_value) == pytest.approx((expected.statistic, expected.pvalue), abs=0)
    assert abs(result.contributions_percent).sum() == pytest.approx(100)
    assert (np.sign(result.contributions_percent) == np.sign(table - expected.expected_freq)).all()
    assert apply_holm_correction(np.array([0.04, 0.01, 0.03])) == pytest.approx([0.06, 0.03, 0.06])


def test_sparse_table_uses_monte_carlo_p_value():
    table = np.array([[20.0, 0], [1, 1]])
    assert stats.chi2_contingency(table, correction=False).pvalue < 0.002
    assert run_chi_square_test(table).p_value == pytest.approx(2 / 22, abs=0.01)


@pytest.mark.parametrize("scale", [1, 100], ids=["shuffled", "patefield"])
def test_random_tables_are_seeded_and_have_margins_and_hypergeometric_moments(scale):
    row_totals = scale * np.array([12, 5, 3])
    column_totals = scale * np.array([1, 9, 4, 6])
    total = row_totals.sum()
    tables = next(iter_random_table_batches(row_totals, column_totals, 20_000))
    assert (tables.sum(axis=2) == row_totals).all()
    assert (tables.sum(axis=1) == column_totals).all()
    assert (next(iter_random_table_batches(row_totals, column_totals, 20_000)) == tables).all()
    cells = stats.hypergeom(total, row_totals[:, None], column_totals)
    assert (abs(tables.mean(axis=0) - cells.mean()) < 4 * cells.std() / np.sqrt(len(tables))).all()
    assert tables.var(axis=0) == pytest.approx(cells.var(), rel=0.06)
    assert abs(np.corrcoef(tables[1:, 0, 1], tables[:-1, 0, 1])[0, 1]) < 0.03


@pytest.mark.parametrize(("slide_count", "differs"), [(400, True), (600, False)])
def test_note_names_slide_whose_p_value_is_limited_by_random_table_count(slide_count, differs):
    amounts = [[30, 0, 1], [0, 30, 0]] + [[20, 20, 0]] * (2 * slide_count - 2)
    slides = [f"L{row // 2}" for row in range(len(amounts))]
    summary = assemblage.chi_square(create_counts(amounts, Slide=slides)).summary
    assert summary["tests"][0]["differs"] == differs
    assert any(note.endswith("test fewer together: L0") for note in summary["notes"]) != differs


def test_sectors_are_tested_separately_for_each_slide():
    amounts = [[50, 50, 0], [52, 48, 0], [80, 15, 5], [20, 70, 10], [9, 9, 9]]
    summary = assemblage.chi_square(create_counts(amounts, Slide=list("aabbc"))).summary
    results = [(test["name"], test["degrees_of_freedom"], test["differs"]) for test in summary["tests"]]
    assert results == [("a", 1, False), ("b", 2, True)]
    assert "not tested, with only one sector or one taxon: c" in summary["notes"]
