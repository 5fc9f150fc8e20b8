"""Pearson's χ² test of whether all rows of a contingency table have the same composition."""

from typing import NamedTuple

import numpy as np
import scipy

from meltline_core.types import Array

MAX_RANDOM_TABLE_COUNT = 9999
_RANDOM_TABLE_BATCH_SIZE = 101
_EARLY_STOP_EXCEEDANCE_COUNT = 500
"""After this many exceedances p is above 0.05 with a relative error of about 5 %, so sampling can stop."""


class ChiSquareResult(NamedTuple):
    """The result of one test. The arrays have the shape of the contingency table."""

    statistic: float
    degrees_of_freedom: int
    p_value: float
    is_monte_carlo: bool
    """Whether `p_value` is from random tables, because the expected counts are too small for the χ² distribution."""
    cramers_v: float
    expected: Array
    residuals: Array
    """Adjusted residuals, which are approximately standard normal."""
    contributions_percent: Array
    """Each cell's percentage of `statistic`; negative where the observed count is below the expected count."""


def run_chi_square_test(counts: Array) -> ChiSquareResult:
    """Test the contingency table `counts`, in which every row and column must have a positive sum."""
    row_totals = counts.sum(axis=1)
    column_totals = counts.sum(axis=0)
    total = counts.sum()
    expected = np.outer(row_totals, column_totals) / total
    pearson_residuals = (counts - expected) / np.sqrt(expected)
    statistic = float((pearson_residuals**2).sum())
    degrees_of_freedom = (len(row_totals) - 1) * (len(column_totals) - 1)
    is_sparse = bool(expected.min() < 1 or (expected < 5).mean() > 0.2)  # Cochran's rule
    if is_sparse:
        p_value = _estimate_monte_carlo_p_value(counts, statistic)
    else:
        p_value = float(scipy.special.chdtrc(degrees_of_freedom, statistic))
    return ChiSquareResult(
        statistic=statistic,
        degrees_of_freedom=degrees_of_freedom,
        p_value=p_value,
        is_monte_carlo=is_sparse,
        cramers_v=float(np.sqrt(statistic / total / (min(counts.shape) - 1))),
        expected=expected,
        residuals=pearson_residuals / np.sqrt(np.outer(1 - row_totals / total, 1 - column_totals / total)),
        contributions_percent=100 * pearson_residuals * abs(pearson_residuals) / max(statistic, 1e-12),
    )


def apply_holm_correction(p_values: Array) -> Array:
    """Return `p_values` adjusted for multiple testing by Holm's step-down method."""
    sort_order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[sort_order] = np.maximum.accumulate(p_values[sort_order] * np.arange(len(sort_order), 0, -1))
    return np.asarray(adjusted.clip(max=1))


def _estimate_monte_carlo_p_value(counts: Array, statistic: float) -> float:
    # Imported late, because only sparse tables need Numba.
    from meltline_results.assemblage.statistics.random_tables import iter_random_table_batches

    # Random tables need integer margins. Half grains are rounded up, which changes the expected counts.
    integer_counts = np.ceil(counts).astype(np.int64)
    row_totals = integer_counts.sum(axis=1)
    column_totals = integer_counts.sum(axis=0)
    expected = np.outer(row_totals / row_totals.sum(), column_totals).ravel()
    batches = iter_random_table_batches(row_totals, column_totals, _RANDOM_TABLE_BATCH_SIZE)
    exceedance_count = 0
    table_count = 0
    while table_count < MAX_RANDOM_TABLE_COUNT and exceedance_count < _EARLY_STOP_EXCEEDANCE_COUNT:
        deviations = next(batches).reshape(_RANDOM_TABLE_BATCH_SIZE, -1) - expected
        statistics = np.einsum("tc,tc,c->t", deviations, deviations, 1 / expected)
        exceedance_count += int((statistics >= statistic - 1e-9).sum())
        table_count += _RANDOM_TABLE_BATCH_SIZE
    return (exceedance_count + 1) / (table_count + 1)
