"""Isometric log-ratios (ILR) of compositions, and their principal components. Arrays are (samples, parts)."""

from typing import NamedTuple

import numpy as np
import scipy  # SciPy imports a submodule on first use.

from meltline_core.types import Array


class PrincipalComponents(NamedTuple):
    """The result of a principal component analysis, in order of decreasing variance."""

    standard_deviations: Array
    scores: Array
    """Shape (samples, components)."""
    loadings: Array
    """Shape (parts, components), as centred log-ratios, which unlike the ILR do not depend on the order of parts."""


def compute_proportions(amounts: Array) -> Array:
    """Return `amounts` scaled so that the last axis sums to 1."""
    return np.asarray(amounts / amounts.sum(axis=-1, keepdims=True))


def replace_zeros(amounts: Array, fraction: float, are_counts: bool) -> Array:
    """Replace each zero with `fraction` of the detection limit, which preserves the ratios between nonzero parts.

    The detection limit is one object if `are_counts`. Otherwise it is the smallest nonzero proportion in the table,
    and the result is in proportions.
    """
    if are_counts:
        return np.where(amounts > 0, amounts, fraction)
    proportions = compute_proportions(amounts)
    return np.where(proportions > 0, proportions, fraction * proportions[proportions > 0].min())


def build_ilr_basis(part_count: int) -> Array:
    """Return the ILR basis, in which row i contrasts part i + 1 with the geometric mean of the preceding parts."""
    return np.asarray(-scipy.linalg.helmert(part_count))


def compute_ilr(amounts: Array) -> Array:
    """Return the ILR coordinates of positive `amounts`. The last axis becomes shorter by one."""
    return np.asarray(np.log(amounts) @ build_ilr_basis(amounts.shape[-1]).T)


def compute_principal_components(coordinates: Array) -> PrincipalComponents:
    """Return the principal components of ILR `coordinates`, signed so that each one's largest loading is positive."""
    sample_count, dimension_count = coordinates.shape
    centred = coordinates - coordinates.mean(axis=0)
    _, singular_values, axes = np.linalg.svd(centred, full_matrices=False)
    singular_values = singular_values[: sample_count - 1]
    axes = axes[: sample_count - 1]
    loadings = axes @ build_ilr_basis(dimension_count + 1)
    signs = np.sign(np.take_along_axis(loadings, abs(loadings).argmax(axis=1)[:, None], axis=1))
    return PrincipalComponents(
        standard_deviations=singular_values / np.sqrt(sample_count - 1),
        scores=centred @ (axes * signs).T,
        loadings=(loadings * signs).T,
    )
