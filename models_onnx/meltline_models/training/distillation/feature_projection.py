"""Reduce a teacher's thousands of features to a few components that a student can be trained to predict."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class FeatureProjection:
    """An affine map to half-whitened principal components with a mean variance of 1.

    Without whitening the first few components dominate a loss or a distance, and with full whitening the noisy ones do.
    """

    mean: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, features: Tensor, component_count: int) -> Self:
        """Fit the leading `component_count` components of the standardised `features`."""
        mean = features.mean(0)
        deviation = features.std(0).clamp(min=1e-6)
        standardised = (features - mean) / deviation
        _, singular_values, axes = torch.svd_lowrank(standardised, q=2 * component_count, niter=4)
        matrix = (axes / singular_values.sqrt())[:, :component_count]
        return cls(mean, matrix / deviation[:, None] / (standardised @ matrix).std())

    def __call__(self, features: Tensor) -> Tensor:
        """Return the components of `features`."""
        return (features - self.mean) @ self.matrix
