"""A classifier's output, and the application of its calibration. Importing this module does not load ONNX Runtime.

Novelty measures how unlike the training images a particle is. The manifest's key for the calibration is `trust`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from meltline_core.types import Array
from meltline_models.classification.manifest import ClassifierCalibration, NoveltyCalibration
from meltline_models.classification.novelty import EmbeddingReference, compute_novelty, compute_outlier_scores


@dataclass(frozen=True)
class Predictions:
    """A classifier's output, with one row for each crop. No row depends on the other crops in its batch."""

    probabilities: Array
    """Shape (crops, classes). NaN for a crop without pixels, or without the features or point cloud required."""
    embeddings: Array
    """Shape (crops, dimensions): raw values from `predict_uncalibrated`, or the int8 projection that a run stores."""
    novelty: Array
    """From 0 to 1; NaN if the model has no novelty calibration."""

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Return the rows of all `chunks`, in order."""
        return cls(
            np.concatenate([chunk.probabilities for chunk in chunks]),
            np.concatenate([chunk.embeddings for chunk in chunks]),
            np.concatenate([chunk.novelty for chunk in chunks]),
        )

    @property
    def is_labelled(self) -> Array:
        """The mask of the rows that have probabilities."""
        return np.asarray(np.isfinite(self.probabilities[:, 0]))

    def select_rows(self, row_mask: Array) -> Self:
        """Return the rows where `row_mask` is true."""
        return type(self)(self.probabilities[row_mask], self.embeddings[row_mask], self.novelty[row_mask])


def apply_calibration(
    raw_predictions: Predictions, calibration: ClassifierCalibration | None, reference: EmbeddingReference | None
) -> Predictions:
    """Return `raw_predictions` with temperature scaling, novelty, and the int8 embeddings that a run stores."""
    probabilities = raw_predictions.probabilities
    if calibration:
        probabilities = apply_temperature(probabilities, calibration.temperature)
    if reference is None or calibration is None or calibration.novelty is None:
        return Predictions(probabilities, np.empty((len(probabilities), 0), np.int8), raw_predictions.novelty * np.nan)
    embeddings = reference.project_embeddings(raw_predictions.embeddings)
    embeddings[~raw_predictions.is_labelled] = 0
    distances = reference.compute_distances(raw_predictions.embeddings, probabilities.argmax(axis=1))
    novelty = compute_calibrated_novelty(distances, probabilities, calibration.novelty)
    return Predictions(probabilities, embeddings, np.maximum(novelty, raw_predictions.novelty).astype(np.float32))


def compute_calibrated_novelty(distances: Array, probabilities: Array, calibration: NoveltyCalibration) -> Array:
    """Return the novelty, from 0 to 1, for `distances` from the reference and calibrated `probabilities`."""
    outlier_scores = compute_outlier_scores(distances, probabilities, calibration.doubt_weight)
    return compute_novelty(outlier_scores, calibration.quantiles)


def compute_softmax(logits: Array) -> Array:
    """Return the softmax of each row. Importing SciPy's would cost each worker 0.3 s and 30 MB."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


def apply_temperature(probabilities: Array, temperature: float) -> Array:
    """Return `probabilities` with their logits divided by `temperature`."""
    return compute_softmax(np.log(np.maximum(probabilities, np.float32(1e-30))) / np.float32(temperature))
