"""Predict each labelled particle with a head and a novelty reference that were fitted without it.

A sample is the recording or the slide that a particle is from. A digest is a hash of an embedding.
"""

from dataclasses import dataclass

import numpy as np

from meltline_core.types import Array
from meltline_models.classification.dataset import assign_folds, describe_split
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.reference import LinearReference
from meltline_models.classification.linear.solver import LinearMap, fit_linear_weights
from meltline_models.classification.linear.weights import LinearWeights
from meltline_models.classification.predictions import compute_softmax

_FOLD_COUNT = 5
_NEVER_HELD_OUT = -1
_MAX_HELD_OUT_FRACTION = 0.5
"""A class is split by sample only if no fold then has more than this fraction of it."""


@dataclass(frozen=True)
class HeadTrainer:
    """The inputs from which heads are fitted."""

    examples: LabelledEmbeddings
    measurements: Array
    """The standardised, finite measurements of `examples`."""
    prior: LinearMap | None
    penalty_factor: float = 1.0

    def fit_head(self, rows: Array | slice) -> tuple[LinearWeights, LinearReference]:
        """Return the head and the novelty reference for `rows` of the examples, which include every class."""
        examples = self.examples
        embeddings = examples.embeddings[rows]
        labels = examples.labels[rows]
        class_count = len(examples.classes)
        row_weights = None if examples.weights is None else examples.weights[rows]
        weights = fit_linear_weights(
            embeddings, labels, class_count, self.measurements[rows], row_weights, self.prior, self.penalty_factor
        )
        return weights, LinearReference.from_embeddings(embeddings, labels, class_count)


@dataclass(frozen=True)
class HeldOutResults:
    """The uncalibrated output for particles that the fitted head had not seen."""

    examples: LabelledEmbeddings
    probabilities: Array
    distances: Array
    """The distance from the predicted class."""
    description: str
    """How the particles were held out."""


def predict_held_out(
    weights: LinearWeights, reference: LinearReference, embeddings: Array, measurements: Array
) -> tuple[Array, Array]:
    """Return the uncalibrated probabilities, and each distance from the predicted class."""
    probabilities = compute_softmax(weights.compute_logits(embeddings, measurements)).astype(np.float32)
    return probabilities, reference.compute_distances(embeddings, probabilities.argmax(axis=1))


def cross_validate_head(trainer: HeadTrainer, is_scored: Array, sample_noun: str) -> HeldOutResults:
    """Return out-of-fold results for the examples where `is_scored`. The others are in every training set."""
    examples = trainer.examples
    folds, is_by_sample = assign_example_folds(examples)
    folds[~is_scored] = _NEVER_HELD_OUT
    is_held_out = folds != _NEVER_HELD_OUT
    probabilities = np.empty((len(folds), len(examples.classes)), np.float32)
    distances = np.empty(len(folds))
    for fold in np.unique(folds[is_held_out]):
        is_in_fold = folds == fold
        weights, reference = trainer.fit_head(~is_in_fold)
        probabilities[is_in_fold], distances[is_in_fold] = predict_held_out(
            weights, reference, examples.embeddings[is_in_fold], trainer.measurements[is_in_fold]
        )
    split = describe_split(
        examples.labels, examples.classes, examples.get_sample_names(), is_held_out, is_by_sample, sample_noun
    )
    return HeldOutResults(
        examples.select_rows(is_held_out),
        probabilities[is_held_out],
        distances[is_held_out],
        f"cross-validated {split}",
    )


def assign_example_folds(examples: LabelledEmbeddings) -> tuple[Array, Array]:
    """Return each example's fold, and whether it is held out with its sample. Duplicates are in one fold."""
    labels = examples.labels
    digests = examples.embedding_digests
    sample_names = examples.get_sample_names()
    folds = assign_folds(labels, digests, sample_names, _FOLD_COUNT)
    image_folds = assign_folds(labels, digests, np.full(len(labels), ""), _FOLD_COUNT)
    is_by_sample = np.zeros(len(labels), bool)
    for label in range(len(examples.classes)):
        is_in_class = labels == label
        class_folds = folds[is_in_class]
        largest_fold_fraction = np.bincount(class_folds).max() / len(class_folds)
        if largest_fold_fraction > _MAX_HELD_OUT_FRACTION:
            folds[is_in_class] = image_folds[is_in_class]
        else:
            is_by_sample[is_in_class] = _has_one_fold_per_sample(sample_names[is_in_class], class_folds)

    _, first_rows, digest_indices = np.unique(digests, return_index=True, return_inverse=True)
    folds = folds[first_rows][digest_indices]
    for label in range(len(examples.classes)):
        # Duplicates with different labels can draw an entire class into one fold, which could then not be learnt.
        class_rows = np.flatnonzero(labels == label)
        if np.ptp(folds[class_rows]) == 0:
            folds[digests == digests[class_rows[0]]] = _NEVER_HELD_OUT
    return folds, is_by_sample


def _has_one_fold_per_sample(sample_names: Array, folds: Array) -> bool:
    distinct_names = set(sample_names.tolist())
    distinct_pairs = set(zip(sample_names.tolist(), folds.tolist(), strict=True))
    return "" not in distinct_names and len(distinct_pairs) == len(distinct_names)
