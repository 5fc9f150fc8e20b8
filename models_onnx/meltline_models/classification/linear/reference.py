"""Measure how far an int8 embedding is from the labelled examples of its class."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from meltline_core.types import Array
from meltline_models.classification.linear.exact_products import iter_row_chunks, round_for_exact_products
from meltline_models.classification.novelty import EmbeddingReference, select_example_rows

_COVARIANCE_RANK = 32
_POWER_ITERATION_COUNT = 2
_OFFSET_PRIOR_COUNT = 10
"""A class's offset is shrunk towards 0 as if by this many more particles."""
_MIN_SCORE_DEVIATION = 0.1
"""The least standard deviation of the outlier scores that is believed, however alike the held-out particles are."""


@dataclass(frozen=True)
class LinearReference(EmbeddingReference):
    """One Gaussian for each class, with a shared covariance up to a factor."""

    means: Array
    """The rounded mean embedding of each class."""
    directions: Array
    """The principal directions within classes. A column's squared norm is the fraction of an offset that it cancels."""
    class_offsets: Array
    """The log of each class's factor, without which a varied class would be `unknown` more often than a uniform one."""

    @classmethod
    def from_embeddings(cls, embeddings: Array, labels: Array, class_count: int) -> Self:
        """Fit the reference to `embeddings`, with offsets of 0. Every class must occur in `labels`."""
        means = np.stack([embeddings[labels == label].mean(axis=0) for label in range(class_count)])
        rows = select_example_rows(labels)
        residuals = (embeddings[rows] - means[labels[rows]]).astype(np.float32)
        directions = _fit_directions(residuals, degrees_of_freedom=len(rows) - class_count)
        return cls(
            examples=embeddings[rows],
            labels=labels[rows],
            means=np.rint(means),
            directions=round_for_exact_products(directions),
            class_offsets=np.zeros(class_count),
        )

    def fit_class_offsets(self, distances: Array, labels: Array) -> Self:
        """Return a copy with offsets for the held-out `distances` to the classes in `labels`."""
        class_count = len(self.means)
        sums = np.bincount(labels, distances - distances.mean(), class_count)
        return replace(self, class_offsets=sums / (np.bincount(labels, minlength=class_count) + _OFFSET_PRIOR_COUNT))

    @override
    def project_embeddings(self, raw_embeddings: Array) -> Array:
        return raw_embeddings.copy()

    @override
    def compute_distances(self, raw_embeddings: Array, labels: Array) -> Array:
        """Return the log squared Mahalanobis distance to the class in `labels`, minus that class's offset."""
        return np.asarray(self._compute_log_distances(raw_embeddings, self.means, labels) - self.class_offsets[labels])

    def compute_spread(self, embeddings: Array) -> float:
        """Return the median distance of `embeddings` from their own mean, on the scale of `compute_distances`."""
        centres = np.rint(embeddings.mean(axis=0, keepdims=True))
        return float(np.median(self._compute_log_distances(embeddings, centres, np.zeros(len(embeddings), int))))

    @override
    def estimate_quantiles(self, outlier_scores: Array, levels: Array) -> Array:
        """Return the empirical quantiles, raised to those of a Student's t prediction where few scores lie above.

        The largest of ten scores is exceeded by one new particle in eleven, so it cannot serve as the 98th percentile.
        """
        from scipy.special import stdtrit  # A worker, which only predicts, does not need SciPy.

        count = len(outlier_scores)
        deviation = max(outlier_scores.std() * np.sqrt((count + 1) / max(count - 1, 1)), _MIN_SCORE_DEVIATION)
        predicted_quantiles = outlier_scores.mean() + deviation * stdtrit(max(count - 1, 1), levels.clip(1e-3, 0.999))
        quantiles = super().estimate_quantiles(outlier_scores, levels)
        is_in_tail = (1 - levels) * count < 2
        return np.maximum.accumulate(np.where(is_in_tail, np.maximum(quantiles, predicted_quantiles), quantiles))

    def _compute_log_distances(self, embeddings: Array, centres: Array, centre_indices: Array) -> Array:
        squared_distances = np.empty(len(embeddings))
        for rows in iter_row_chunks(embeddings):
            offsets = embeddings[rows].astype(np.float64)
            offsets -= centres[centre_indices[rows]]
            within_class_offsets = offsets @ self.directions
            squared_distances[rows] = np.vecdot(offsets, offsets) - (within_class_offsets**2).sum(axis=1)
        return np.asarray(np.log(np.maximum(squared_distances, 1.0)))


def _fit_directions(residuals: Array, degrees_of_freedom: int) -> Array:
    """Return `LinearReference.directions` by a randomised SVD of the offsets of embeddings from their class means."""
    rank = min(_COVARIANCE_RANK, *residuals.shape)
    basis = np.random.default_rng(0).standard_normal((residuals.shape[1], rank), np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        basis, _ = np.linalg.qr(residuals.T @ (residuals @ basis))
    projections = (residuals @ basis).astype(np.float64)
    variances, rotation = np.linalg.eigh(projections.T @ projections)
    variances = np.maximum(variances, 0)
    variance_floor = np.vecdot(residuals, residuals).sum() / max(min(degrees_of_freedom, residuals.shape[1]), 1) + 1e-6
    return np.asarray(basis @ rotation * np.sqrt(variances / (variances + variance_floor)))
