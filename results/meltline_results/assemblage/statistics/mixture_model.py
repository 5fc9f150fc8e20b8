"""Model a sample as a mixture of multinomials, one for each source plant, whose proportions are uncertain.

Each plant produces each taxon in a gamma-distributed amount. The sum over plants is approximated by the gamma
distribution with the same mean and variance. This integrates out the proportions of individual plants, and makes the
counts negative binomial with a free total. As the variances go to zero, the model becomes exactly the multinomial with
proportions Σ weight × profile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from meltline_core.types import Array
from meltline_results.assemblage.statistics.log_ratios import compute_proportions

_JEFFREYS_PSEUDOCOUNT = 0.5
_POOLED_DEGREES_OF_FREEDOM = 0.5
"""The weight, in references, with which the variance pooled over all sources and taxa enters each variance."""
_INTERVAL_PROBABILITY = 0.95


class SourceProfiles(NamedTuple):
    """The distribution of each source's taxon proportions."""

    means: Array
    """Shape (sources, taxa)."""
    variances: Array
    """Shape (sources, taxa): the predictive variance for plants that are not among the references."""
    correlations: Array
    """Shape (sources, taxa, taxa): the correlation of taxa across the plants of one source."""


class PredictiveCheck(NamedTuple):
    """The result of a posterior predictive check of one sample."""

    p_value: float
    """The probability that counts drawn from the fit have a likelihood no higher than the observed counts."""
    expected: Array
    intervals: Array
    """Shape (taxa, 2): the central 95 % of the replicated counts."""


def estimate_source_profiles(reference_counts: Sequence[Array], plant_count: int = 1) -> SourceProfiles:
    """Estimate the profiles from one count matrix of shape (references, taxa) for each source.

    `plant_count` is the number of plants of each source that a sample contains.
    """
    taxon_count = reference_counts[0].shape[1]
    plants_per_source = np.array([[len(counts)] for counts in reference_counts])
    mean_inverse_totals = np.array([[(1 / counts.sum(axis=1)).mean()] for counts in reference_counts])
    effective_totals = plants_per_source / mean_inverse_totals
    source_proportions = [compute_proportions(counts) for counts in reference_counts]
    observed_means = np.array([proportions.mean(axis=0) for proportions in source_proportions])
    means = (observed_means * effective_totals + _JEFFREYS_PSEUDOCOUNT) / (
        effective_totals + _JEFFREYS_PSEUDOCOUNT * taxon_count
    )

    source_deviations = [proportions - proportions.mean(axis=0) for proportions in source_proportions]
    scatter_matrices = np.array([deviations.T @ deviations for deviations in source_deviations])
    sums_of_squares = np.diagonal(scatter_matrices, axis1=1, axis2=2)
    degrees_of_freedom = plants_per_source - 1
    # The part of the sums of squares that counting noise does not explain.
    excess_squares = (sums_of_squares / (1 - means) - degrees_of_freedom * means * mean_inverse_totals).clip(0)
    pooled_variances = excess_squares.sum() / max(degrees_of_freedom.sum(), 1) * means
    plant_variances = (excess_squares + _POOLED_DEGREES_OF_FREEDOM * pooled_variances) / (
        degrees_of_freedom + _POOLED_DEGREES_OF_FREEDOM
    )
    variances = plant_variances * (1 / plant_count + 1 / plants_per_source) + means / effective_totals

    norms = np.sqrt(sums_of_squares).clip(1e-12)
    correlations = np.where(np.eye(taxon_count), 1, scatter_matrices / norms[:, :, None] / norms[:, None, :])
    return SourceProfiles(means, variances, correlations)


def compute_design_effect(profiles: SourceProfiles, total_count: float) -> float:
    """Return the factor, at least 1, by which assuming independent taxa overstates the information in a sample.

    The log-likelihood is divided by it. This is Godambe's adjustment, evaluated at equal weights.
    """
    source_count = len(profiles.means)
    standard_deviations = np.sqrt(profiles.variances) / source_count
    covariance = np.einsum("ki,kij,kj->ij", standard_deviations, profiles.correlations, standard_deviations)
    covariance += np.diag(profiles.means.mean(axis=0) / total_count)
    contrasts = profiles.means[1:] - profiles.means[0]
    weighted_contrasts = contrasts / np.diag(covariance)
    inverse_information = np.linalg.pinv(weighted_contrasts @ contrasts.T)
    variance_ratios = inverse_information @ weighted_contrasts @ covariance @ weighted_contrasts.T
    return max(float(np.linalg.eigvals(variance_ratios).real.max()), 1.0)


def mix_profiles(weights: Array, profiles: SourceProfiles) -> tuple[Array, Array]:
    """Return each taxon's mean proportion and gamma shape parameter. The arguments may be NumPy or JAX arrays."""
    means = weights @ profiles.means
    return means, means**2 / (weights**2 @ profiles.variances)


def compute_weight_interval(draws: Array) -> tuple[float, float]:
    """Return the shortest of three 95 % intervals: central, starting at 0 (as for an absent source), or ending at 1."""
    tail = 1 - _INTERVAL_PROBABILITY
    quantiles = np.quantile(draws, [tail / 2, tail, 1 - tail, 1 - tail / 2]).tolist()
    central_low, one_sided_low, one_sided_high, central_high = quantiles
    intervals = ((central_low, central_high), (0.0, one_sided_high), (one_sided_low, 1.0))
    return min(intervals, key=lambda interval: interval[1] - interval[0])


def run_predictive_check(
    counts: Array, weights: Array, totals: Array, profiles: SourceProfiles, seed: int
) -> PredictiveCheck:
    """Compare `counts` with counts that are replicated from the posterior draws `weights` and `totals`."""
    means, shapes = mix_profiles(weights, profiles)
    distribution = scipy.stats.nbinom(shapes, shapes / (shapes + totals[:, None] * means))
    replicates = distribution.rvs(random_state=seed)
    is_as_extreme = distribution.logpmf(replicates).sum(axis=1) <= distribution.logpmf(np.round(counts)).sum(axis=1)
    scaled_replicates = replicates * counts.sum() / replicates.sum(axis=1, keepdims=True).clip(1)
    probabilities = [(1 - _INTERVAL_PROBABILITY) / 2, (1 + _INTERVAL_PROBABILITY) / 2]
    return PredictiveCheck(
        p_value=float((is_as_extreme.sum() + 1) / (len(replicates) + 1)),
        expected=scaled_replicates.mean(axis=0),
        intervals=np.quantile(scaled_replicates, probabilities, axis=0).T,
    )
