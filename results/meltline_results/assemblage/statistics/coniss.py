"""CONISS: clustering by incremental sums of squares, in which only clusters that are adjacent in depth can merge.

A zone is one such cluster: a sequence of consecutive samples with a similar composition.
"""

import numpy as np

from meltline_core.types import Array


def compute_coniss_linkage(values: Array) -> Array:
    """Return SciPy's linkage matrix for `values`, whose rows are samples in order of depth.

    The height of a merge is the total within-cluster sum of squares after it.
    """
    row_count = len(values)
    # The clusters form a doubly linked list. Each is stored at the index of its first row.
    means = values.astype(float)
    sizes = np.ones(row_count)
    node_ids = np.arange(row_count)
    previous_indices = np.arange(row_count) - 1
    next_indices = np.arange(row_count) + 1
    # The increase in the sum of squares if a cluster merges with the next one.
    merge_costs = np.r_[(np.diff(means, axis=0) ** 2).sum(axis=1) / 2, np.inf]
    linkage = np.empty((row_count - 1, 4))
    sum_of_squares = 0.0
    for step in range(row_count - 1):
        upper = int(merge_costs.argmin())
        lower = next_indices[upper]
        sum_of_squares += merge_costs[upper]
        merged_size = sizes[upper] + sizes[lower]
        linkage[step] = node_ids[upper], node_ids[lower], sum_of_squares, merged_size
        means[upper] += (means[lower] - means[upper]) * sizes[lower] / merged_size
        sizes[upper] = merged_size
        node_ids[upper] = row_count + step
        next_indices[upper] = next_indices[lower]
        merge_costs[[upper, lower]] = np.inf
        for first, second in ((previous_indices[upper], upper), (upper, next_indices[upper])):
            if first >= 0 and second < row_count:
                previous_indices[second] = first
                squared_distance = ((means[first] - means[second]) ** 2).sum()
                merge_costs[first] = squared_distance / (1 / sizes[first] + 1 / sizes[second])
    return linkage


def compute_broken_stick(linkage: Array) -> tuple[Array, Array]:
    """Return the sum of squares that each additional zone explains, and its expectation in a broken-stick model."""
    merge_count = len(linkage)
    explained = np.diff(linkage[:, 2], prepend=0)[::-1]
    expected = linkage[-1, 2] / merge_count * np.cumsum(1 / np.arange(merge_count, 0, -1))[::-1]
    return explained, expected


def count_significant_zones(linkage: Array) -> int:
    """Return the number of zones up to the first split that explains no more than the broken-stick model."""
    explained, expected = compute_broken_stick(linkage)
    return 1 + int(np.cumprod(explained > expected * (1 + 1e-9)).sum())


def is_dominated_by_counting_noise(counts: Array) -> bool:
    """Return whether multinomial noise accounts for over half of the variance between the rows of `counts`.

    The broken-stick test also finds zones in such noise.
    """
    totals = counts.sum(axis=1, keepdims=True)
    pooled_proportions = counts.sum(axis=0) / totals.sum()
    counting_variance = (pooled_proportions * (1 - pooled_proportions)).sum() * (1 / totals).mean()
    observed_variance = (counts / totals).var(axis=0, ddof=1).sum()
    return bool(2 * counting_variance > observed_variance)


def assign_clusters(linkage: Array, cluster_count: int) -> Array:
    """Return each row's cluster, numbered from 1 in row order. There are `cluster_count` even if heights are tied."""
    row_count = len(linkage) + 1
    root_ids = np.arange(2 * row_count - 1)
    for step in reversed(range(row_count - cluster_count)):
        root_ids[linkage[step, :2].astype(int)] = root_ids[row_count + step]
    _, first_rows, cluster_indices = np.unique(root_ids[:row_count], return_index=True, return_inverse=True)
    return np.asarray(first_rows.argsort().argsort()[cluster_indices] + 1)
