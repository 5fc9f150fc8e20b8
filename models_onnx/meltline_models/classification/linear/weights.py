"""The parameters of a linear head, and its logits.

Measurements are the z-scores of the manifest's `features`, with NaN where a value is missing.
"""

from dataclasses import dataclass

import numpy as np

from meltline_core.types import Array
from meltline_models.array_archive import ArrayArchive
from meltline_models.classification.linear.exact_products import multiply_exactly

MEASUREMENT_STEP = 1 / 256
"""Measurements are rounded to multiples of this, so that their products are exact too."""


@dataclass(frozen=True)
class LinearWeights(ArrayArchive):
    """The contents of `head.npz`. The three matrices are from `round_for_exact_products`."""

    embedding_weights: Array
    """Shape (dimensions, classes)."""
    measurement_weights: Array
    """Shape (measurements, classes)."""
    bias: Array
    imputation_weights: Array
    """Shape (dimensions, measurements): the regression that estimates a missing measurement from the embedding."""
    imputation_bias: Array

    def compute_logits(self, embeddings: Array, measurements: Array | None = None) -> Array:
        """Return the logits of int8 `embeddings`. No row depends on the others. None means no `measurements`."""
        logits = multiply_exactly(embeddings, self.embedding_weights) + self.bias
        if not len(self.measurement_weights):
            return logits
        if measurements is None:
            measurements = np.full((len(embeddings), len(self.measurement_weights)), np.nan)
        measurements = impute_measurements(embeddings, measurements, self.imputation_weights, self.imputation_bias)
        steps = np.rint(measurements / MEASUREMENT_STEP)
        return np.asarray(logits + multiply_exactly(steps, self.measurement_weights) * MEASUREMENT_STEP)

    def compute_image_only_weights(self) -> tuple[Array, Array]:
        """Return the embedding weights and the bias that apply when every measurement is missing."""
        return (
            self.embedding_weights + self.imputation_weights @ self.measurement_weights,
            self.bias + self.imputation_bias @ self.measurement_weights,
        )


def impute_measurements(embeddings: Array, measurements: Array, weights: Array, bias: Array) -> Array:
    """Return `measurements` with each NaN replaced by its estimate from the embedding."""
    is_missing = np.isnan(measurements)
    rows = np.flatnonzero(is_missing.any(axis=1))
    if not len(rows):
        return measurements
    estimates = multiply_exactly(embeddings[rows], weights) + bias
    completed = measurements.copy()
    completed[rows] = np.where(is_missing[rows], estimates, measurements[rows])
    return completed
