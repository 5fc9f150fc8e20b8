"""Fit a linear map that attenuates the directions in which features vary with a particle's pose.

A head that is fitted on a few images cannot estimate these directions itself, and averaging the network over several
rotations of each crop would multiply its cost.
"""

from dataclasses import dataclass

import numpy as np

from meltline_core.types import Array


@dataclass(frozen=True)
class PoseWhitening:
    """The map `z - (z @ directions * attenuations) @ directions.T`, where z = (features - mean) / deviation."""

    mean: Array
    deviation: Array
    directions: Array
    """Shape (dimensions, rank), with orthonormal columns."""
    attenuations: Array
    """The fraction of the component along each direction that is removed."""


def fit_pose_whitening(features: Array, rank: int, shrinkage: float) -> PoseWhitening:
    """Fit the map to `features` of shape (images, poses, dimensions).

    A direction whose variance between poses is `shrinkage` times the mean of all directions keeps half its variance.
    """
    dimensions = features.shape[2]
    mean = features.mean(axis=(0, 1))
    deviation = features.std(axis=(0, 1))
    residuals = ((features - features.mean(axis=1, keepdims=True)) / deviation).reshape(-1, dimensions)
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    relative_variances = variances[-rank:] / (shrinkage * variances.mean())
    return PoseWhitening(mean, deviation, directions[:, -rank:], 1 - (1 + relative_variances) ** -0.5)
