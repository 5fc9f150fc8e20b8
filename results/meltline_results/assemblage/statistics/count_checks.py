"""Numerical tests on a count table: whether values are counts, and whether a column is the sum of other columns."""

import numpy as np
import scipy  # SciPy imports a submodule on first use.

from meltline_core.types import Array

_MIN_COUNT_VALUE_FRACTION = 0.75
_MIN_MATCHING_FRACTION = 0.75
_MAX_PROBED_ROWS = 60
_FOLD_COUNT = 3
_MAX_COLUMNS_PER_ROW = 4
"""With more candidate columns for each row, a subset can match by coincidence."""
_MAX_SEARCH_COLUMNS = 24
_MAX_SEARCH_NODES = 200


def is_multiple_of_half(amounts: Array) -> Array:
    """Return whether each amount is a multiple of 0.5. Analysts count broken grains as halves."""
    return np.asarray(abs(amounts * 2 - np.round(amounts * 2)) < 1e-6)


def are_mostly_counts(amounts: Array) -> bool:
    """Return whether most nonzero `amounts` are multiples of 0.5.

    Exceptions are allowed, because analysts also count thirds of a pine grain and quarters of a head capsule.
    """
    count_value_count = is_multiple_of_half(amounts[amounts != 0]).sum()
    return bool(count_value_count >= _MIN_COUNT_VALUE_FRACTION * np.count_nonzero(amounts))


def find_summed_columns(target: Array, matrix: Array, column_indices: list[int], tolerance: float) -> list[int]:
    """Return the subset of `column_indices` whose columns of `matrix` sum to `target`, or an empty list.

    If no subset matches in every row, a consecutive range that matches in most rows is returned.
    """
    row_indices = np.argsort(-abs(target), stable=True)[:_MAX_PROBED_ROWS]
    target = target[row_indices]
    values = matrix[np.ix_(row_indices, column_indices)]
    best_range = _find_matching_range(target, values, tolerance)
    if not _has_row_sums(values[:, best_range], target, tolerance):
        exact_subset = _find_exact_subset(target, values, tolerance)
        if exact_subset:
            return [column_indices[index] for index in exact_subset]
    return column_indices[best_range]


def _has_row_sums(values: Array, target: Array, tolerance: float) -> bool:
    return np.allclose(values.sum(axis=1), target, rtol=0, atol=tolerance)


def _find_exact_subset(target: Array, values: Array, tolerance: float) -> list[int]:
    """Return any columns that sum to `target` in every row, if there are enough rows to determine them."""
    indices = np.flatnonzero((values <= target[:, None] + tolerance).all(axis=0) & values.any(axis=0))
    is_reachable = (values[:, indices].sum(axis=1) >= target - tolerance).all()
    if not (is_reachable and 0 < len(indices) <= _MAX_COLUMNS_PER_ROW * len(target)):
        return []
    if len(indices) > _MAX_SEARCH_COLUMNS:
        # The integer search would be too slow, so round a non-negative least-squares solution.
        coefficients, _ = scipy.optimize.nnls(values[:, indices], target, maxiter=100 * len(indices))
        indices = indices[coefficients > 0.5]
        return list(indices) if _has_row_sums(values[:, indices], target, tolerance) else []
    solution = scipy.optimize.milp(
        np.zeros(len(indices)),
        integrality=1,
        bounds=scipy.optimize.Bounds(0, 1),
        constraints=scipy.optimize.LinearConstraint(values[:, indices], target - tolerance, target + tolerance),
        options={"node_limit": _MAX_SEARCH_NODES},
    )
    return [] if solution.x is None else list(indices[solution.x > 0.5])


def _find_matching_range(target: Array, values: Array, tolerance: float) -> slice:
    """Return the consecutive columns that sum to `target` in most rows, or an empty slice."""
    prefix_sums = np.c_[np.zeros(len(target)), values.cumsum(axis=1)]
    best_range = slice(0)
    best_score = _MIN_MATCHING_FRACTION - 1e-9
    # Subsets of the rows propose ranges too, so that one mistyped cell does not hide the correct range.
    folds = [slice(first_row, None, _FOLD_COUNT) for first_row in range(min(_FOLD_COUNT, len(target)))]
    for rows in (slice(None), *folds):
        starts, stops = _propose_ranges(target[rows], prefix_sums[rows], tolerance)
        range_sums = prefix_sums[:, stops] - prefix_sums[:, starts]
        is_informative = (range_sums != 0) | (target[:, None] != 0)
        is_match = (abs(range_sums - target[:, None]) <= tolerance) & is_informative & (stops > starts)
        # The second term breaks ties in favour of the longest range.
        scores = is_match.sum(axis=0) / is_informative.sum(axis=0).clip(1) + 1e-9 * (stops - starts)
        if scores.max(initial=0) > best_score:
            best_index = scores.argmax()
            best_range = slice(starts[best_index], stops[best_index])
            best_score = scores[best_index]
    return best_range


def _propose_ranges(target: Array, prefix_sums: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the start and stop indices of the column ranges whose sum over all rows equals that of `target`."""
    prefix_totals = prefix_sums.sum(axis=0)
    sort_order = np.argsort(prefix_totals, stable=True)
    stop_totals = prefix_totals + target.sum()
    margin = tolerance * np.sqrt(len(target))
    first_matches = np.searchsorted(prefix_totals[sort_order], stop_totals - margin)
    last_matches = np.searchsorted(prefix_totals[sort_order], stop_totals + margin) - 1
    starts = np.flatnonzero(first_matches <= last_matches)
    return np.r_[starts, starts], sort_order[np.r_[last_matches[starts], first_matches[starts]]]
