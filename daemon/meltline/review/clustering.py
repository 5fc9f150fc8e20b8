"""Pure functions that sample particles evenly across sizes, and cluster them by their embeddings."""

import warnings

import numpy as np

from meltline_core.types import Array

_SIZE_BINS_PER_DOUBLING = 2
_COMPONENT_COUNT = 32
_SIZE_VARIANCE_FRACTION = 0.25
"""The variance of the size coordinate, relative to that of the embeddings."""
_SUBSPACE_ITERATION_COUNT = 4
_RESTART_COUNT = 5
_ITERATION_COUNT = 20


def assign_size_bins(sizes_px: Array) -> Array:
    """Return the index of each size's logarithmic bin."""
    return np.asarray(np.log2(np.maximum(sizes_px, 1)) * _SIZE_BINS_PER_DOUBLING, np.int16)


def sample_evenly(bin_indices: Array, sample_size: int, rng: np.random.Generator) -> Array:
    """Return the ascending indices of a sample that takes equally many from each bin, or all of a smaller bin."""
    bin_sizes = np.bincount(bin_indices)
    occupied_bins = [index for index in np.argsort(bin_sizes, kind="stable") if bin_sizes[index]]
    samples = [np.empty(0, int)]
    for rank, bin_index in enumerate(occupied_bins):
        count = min(int(bin_sizes[bin_index]), sample_size // (len(occupied_bins) - rank))
        samples.append(rng.choice(np.flatnonzero(bin_indices == bin_index), count, replace=False))
        sample_size -= count
    return np.sort(np.concatenate(samples))


def cluster_particles(embeddings: Array, sizes_px: Array, cluster_count: int, rng: np.random.Generator) -> list[Array]:
    """Return the indices of the members of each k-means cluster, for at most `cluster_count` clusters."""
    from scipy.cluster.vq import kmeans2  # imported late: only the groups need it

    points = _project_particles(embeddings, sizes_px, rng)
    cluster_count = min(cluster_count, len(np.unique(points.round(3), axis=0)))
    if cluster_count < 2:
        return [np.arange(len(points))]
    best_labels = np.zeros(len(points), int)
    best_inertia = np.inf
    for _ in range(_RESTART_COUNT):
        with warnings.catch_warnings(action="ignore"):  # An empty cluster is omitted below.
            centres, labels = kmeans2(points, cluster_count, _ITERATION_COUNT, minit="++", rng=rng)
        inertia = np.square(points - centres[labels]).sum()
        if inertia < best_inertia:
            best_labels = labels
            best_inertia = inertia
    return [np.flatnonzero(best_labels == label) for label in np.unique(best_labels)]


def compute_unlabelled_fraction(clusters: list[Array], is_labelled: Array) -> float:
    """Return the fraction of the unlabelled particles that are in clusters without any labelled one."""
    uncovered_count = sum(len(members) for members in clusters if not is_labelled[members].any())
    return uncovered_count / max(int(np.count_nonzero(~is_labelled)), 1)


def _project_particles(embeddings: Array, sizes_px: Array, rng: np.random.Generator) -> Array:
    """Return `embeddings` in the span of their leading principal components, followed by their scaled log size."""
    centred = embeddings.astype(np.float32) - embeddings.mean(axis=0, dtype=np.float32)
    # Subspace iteration takes milliseconds where a full decomposition of 1,500 dimensions takes seconds.
    basis = rng.standard_normal((centred.shape[1], _COMPONENT_COUNT), np.float32)
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        basis = np.linalg.qr(centred.T @ (centred @ basis)).Q
    components = centred @ basis
    log_sizes = np.log(np.maximum(sizes_px, 1))
    size_scale = np.sqrt(_SIZE_VARIANCE_FRACTION * components.var(axis=0).sum() / max(log_sizes.var(), 0.01))
    return np.column_stack([components, log_sizes * size_scale])
