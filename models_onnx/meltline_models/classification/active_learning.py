"""Select the particles to label next, with a linear model that is refitted as labels arrive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from meltline_core.types import Array
from meltline_models.classification.predictions import compute_softmax

_L2_PENALTY = 3.0
_BIAS_INPUT = 5.0
"""The constant input of the bias term. A value above 1 weakens the L2 penalty on the bias."""
_MAX_ITERATIONS = 60
_UNCERTAIN_CANDIDATE_FACTOR = 4
"""The number of uncertain candidates per requested row, from which mutually dissimilar rows are drawn."""
_RANDOM_CANDIDATE_FACTOR = 20
_EXPLORATION_FRACTION = 0.2
"""The fraction of the selected rows that are random instead of uncertain."""
_MAX_Z_SCORE = 4


def build_feature_vectors(embeddings: Array, features: Array) -> Array:
    """Return `embeddings` and `features` side by side as clipped z-scores. A missing measurement becomes 0."""
    measured_features = features[:, np.isfinite(features).mean(axis=0) > 0.5]
    asinh_scales = np.maximum(np.nanmedian(np.abs(measured_features), axis=0), 1e-6) / 4
    compressed_features = np.arcsinh(measured_features / asinh_scales)
    vectors: Array = np.hstack([embeddings.astype(np.float32), compressed_features], dtype=np.float32)
    z_scores = (vectors - np.nanmean(vectors, axis=0)) / np.maximum(np.nanstd(vectors, axis=0), 1e-6)
    return np.asarray(np.nan_to_num(z_scores).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))


@dataclass(frozen=True)
class LinearProbe:
    """A multinomial logistic regression on feature vectors."""

    classes: list[str]
    weights: Array
    """Shape (features + 1, classes). The last row is the bias."""

    @classmethod
    def from_examples(cls, feature_vectors: Array, class_names: Sequence[str]) -> Self | None:
        """Fit the probe with equal total weight for each class. Return None for fewer than two classes."""
        classes, labels, counts = np.unique(np.array(class_names, str), return_inverse=True, return_counts=True)
        if len(classes) < 2:
            return None
        inputs = np.column_stack([feature_vectors, np.full(len(feature_vectors), _BIAS_INPUT)])
        targets = np.eye(len(classes))[labels]
        row_weights = (len(labels) / len(classes) / counts)[labels, None]

        def compute_loss_and_gradient(flat_weights: Array) -> tuple[float, Array]:
            probabilities = compute_softmax(inputs @ flat_weights.reshape(-1, len(classes)))
            cross_entropy = -(row_weights * targets * np.log(probabilities + 1e-30)).sum()
            gradient = (inputs.T @ (row_weights * (probabilities - targets))).ravel()
            loss = float(cross_entropy + _L2_PENALTY * flat_weights @ flat_weights)
            return loss, gradient + 2 * _L2_PENALTY * flat_weights

        initial_weights = np.zeros(inputs.shape[1] * len(classes))
        solution = minimize(
            compute_loss_and_gradient,
            initial_weights,
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _MAX_ITERATIONS},
        )
        return cls(classes.tolist(), solution.x.reshape(-1, len(classes)).astype(np.float32))

    def __call__(self, feature_vectors: Array) -> Array:
        """Return class probabilities of shape (rows, classes)."""
        return compute_softmax(feature_vectors @ self.weights[:-1] + _BIAS_INPUT * self.weights[-1])


def select_informative_rows(
    feature_vectors: Array, probabilities: Array | None, count: int, rng: np.random.Generator
) -> Array:
    """Return the indices of at most `count` mutually dissimilar rows.

    Most have a small margin between their top two `probabilities`. The others are random, to discover new classes.
    """
    random_candidates = rng.permutation(len(feature_vectors))[: _RANDOM_CANDIDATE_FACTOR * count]
    uncertain_rows = np.empty(0, int)
    if probabilities is not None and len(feature_vectors):
        sorted_probabilities = np.sort(probabilities, axis=1)
        margins = sorted_probabilities[:, -1] - sorted_probabilities[:, -2]
        candidates = np.argsort(margins, kind="stable")[: _UNCERTAIN_CANDIDATE_FACTOR * count]
        uncertain_count = round(count * (1 - _EXPLORATION_FRACTION))
        uncertain_rows = candidates[_select_diverse_rows(feature_vectors[candidates], uncertain_count, rng)]
        random_candidates = random_candidates[~np.isin(random_candidates, uncertain_rows)]
    random_count = count - len(uncertain_rows)
    random_rows = random_candidates[_select_diverse_rows(feature_vectors[random_candidates], random_count, rng)]
    return np.concatenate([uncertain_rows, random_rows])


def _select_diverse_rows(points: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw rows as k-means++ does: in proportion to the squared distance from the nearest row already drawn."""
    selected_rows = []
    squared_distances = np.full(len(points), 1e9)
    for _ in range(min(count, len(points))):
        row = int(rng.choice(len(points), p=squared_distances / squared_distances.sum()))
        selected_rows.append(row)
        squared_distances = np.minimum(squared_distances, ((points - points[row]) ** 2).sum(axis=1) + 1e-9)
        squared_distances[selected_rows] = 0
    return np.array(selected_rows, int)
