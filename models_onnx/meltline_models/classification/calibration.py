"""Fit a classifier's temperature, novelty threshold and confusion counts on held-out images.

The temperature scales the logits so that probabilities match accuracy. Novelty, from 0 to 1, measures how unlike the
reference images a particle is; above the threshold it is labelled `unknown`. `keep_fraction` is the fraction of
held-out images that stay below the threshold. A run uses the confusion counts to correct its class counts.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from meltline_calibration.statistics.confusion_correction import compute_confusion_counts
from meltline_core.errors import InputError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.types import Array
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.evaluation import is_in_training_set, map_labels_to_model
from meltline_models.classification.manifest import (
    REFERENCE_FILE_NAME,
    ClassifierCalibration,
    ClassifierModel,
    NoveltyCalibration,
)
from meltline_models.classification.novelty import (
    SIZE_COLUMN_COUNT,
    EmbeddingReference,
    NoveltyReference,
    compute_outlier_scores,
    compute_uncertainty,
)
from meltline_models.classification.predictions import Predictions, apply_temperature, compute_calibrated_novelty
from meltline_models.model_directory import CARD_FILE_NAME, compute_file_sha256
from meltline_models.splits import EXTERNAL_SET_DESCRIPTION

_MIN_VALIDATION_RECALL = 0.8
MIN_HELD_OUT_PER_CLASS = 5
_QUANTILE_COUNT = 201
_RELATIVE_UNCERTAINTY_WEIGHT = 0.5


class HeldOutPredictions(NamedTuple):
    """Uncalibrated predictions for images that the model was not trained on, with their true labels."""

    raw_predictions: Predictions
    labels: Array
    folds: Array
    """Each image's cross-validation fold, used if the novelty reference must be fitted on these same images."""
    description: str
    """How the images were held out, for the manifest's `measured_on`."""


def calibrate_on_dataset(
    model: ClassifierModel,
    dataset: LabelledDataset,
    description: str,
    reference_dataset: LabelledDataset | None,
    keep_fraction: float,
) -> ClassifierModel:
    """Return `model` calibrated on `dataset`.

    Novelty is measured against `reference_dataset`. For None it is measured against the model's existing reference,
    or against `dataset` if the model has none.
    """
    classifier = Classifier(model, thread_count=0)
    reference = classifier.novelty_reference
    if reference_dataset:
        examples = _predict_dataset(classifier, reference_dataset, "")
        reference = NoveltyReference.from_embeddings(
            examples.raw_predictions.embeddings, examples.labels, len(model.manifest.classes)
        )
    held_out = _predict_dataset(classifier, dataset, description)
    return calibrate_on_predictions(model, held_out, reference, keep_fraction)


def calibrate_on_predictions(
    model: ClassifierModel, held_out: HeldOutPredictions, reference: EmbeddingReference | None, keep_fraction: float
) -> ClassifierModel:
    """Return `model` calibrated on `held_out`, and save the novelty reference in its directory."""
    embeddings = held_out.raw_predictions.embeddings
    if reference:
        distances = reference.compute_distances(embeddings, held_out.raw_predictions.probabilities.argmax(axis=1))
    elif embeddings.shape[1] > SIZE_COLUMN_COUNT:
        distances = _compute_out_of_fold_distances(held_out.raw_predictions, held_out.labels, held_out.folds)
        reference = NoveltyReference.from_embeddings(embeddings, held_out.labels, len(model.manifest.classes))
    else:
        distances = np.empty(0)
    calibration = fit_calibration(held_out, distances, reference, model.directory, keep_fraction)
    return model.with_manifest_fields(trust=calibration)


def fit_calibration(
    held_out: HeldOutPredictions,
    distances: Array,
    reference: EmbeddingReference | None,
    model_directory: Path,
    keep_fraction: float,
    min_unknown_distance: float = -np.inf,
) -> ClassifierCalibration:
    """Return the calibration for `held_out`, and save `reference` in `model_directory`.

    `distances` are those of the held-out images from a reference that was fitted without them. The threshold for
    `unknown` is raised if it corresponds to a distance below `min_unknown_distance`.
    """
    raw_predictions = held_out.raw_predictions
    temperature = _fit_temperature(raw_predictions.probabilities, held_out.labels)
    probabilities = apply_temperature(raw_predictions.probabilities, temperature)
    novelty = None
    is_unknown = np.zeros(len(held_out.labels), bool)
    if reference:
        threshold_distance = reference.estimate_quantiles(distances, np.array([keep_fraction]))[0]
        raised_distances = distances + max(min_unknown_distance - threshold_distance, 0)
        novelty = _calibrate_novelty(raised_distances, probabilities, reference, model_directory, keep_fraction)
        novelty_values = compute_calibrated_novelty(distances, probabilities, novelty)
        is_unknown = np.maximum(novelty_values, raw_predictions.novelty) > keep_fraction
    return ClassifierCalibration(
        measured_on=held_out.description,
        temperature=temperature,
        outcomes=compute_confusion_counts(held_out.labels, probabilities, is_unknown).tolist(),
        novelty=novelty,
    )


def remove_count_correction(model: ClassifierModel) -> ClassifierModel:
    """Return `model` without confusion counts, so that runs give no corrected counts."""
    calibration = model.manifest.trust
    if calibration is None:
        return model
    return model.with_manifest_fields(trust=calibration.without_outcomes())


def create_calibrated_copy(
    model: ClassifierModel, dataset: LabelledDataset, output_directory: Path, keep_fraction: float
) -> ClassifierModel:
    """Copy `model` to `output_directory`, calibrated on the images of `dataset` that it was not trained on."""
    held_out_set = dataset.select_rows(~is_in_training_set(model, dataset))
    classes = model.manifest.classes
    image_counts = np.bincount(map_labels_to_model(model.manifest, held_out_set), minlength=len(classes))
    small_classes = [name for name, count in zip(classes, image_counts, strict=True) if count < MIN_HELD_OUT_PER_CLASS]
    if small_classes:
        raise InputError(
            f"each class needs {MIN_HELD_OUT_PER_CLASS} images that the model was not trained on; "
            f"too few in {', '.join(small_classes)}"
        )
    with open_atomic_output(output_directory) as temporary_directory:
        shutil.copytree(model.directory, temporary_directory, ignore=shutil.ignore_patterns(CARD_FILE_NAME))
        copy = ClassifierModel(temporary_directory, model.manifest).with_manifest_fields(name=temporary_directory.name)
        copy = calibrate_on_dataset(copy, held_out_set, EXTERNAL_SET_DESCRIPTION, None, keep_fraction)
        if not (model.manifest.validated or dataset.is_simulated):
            copy = _validate_on_calibration_images(copy)
        if dataset.has_selection_bias:
            copy = remove_count_correction(copy)
        copy.manifest.save(temporary_directory)
    return ClassifierModel.open(output_directory.resolve())


def _validate_on_calibration_images(model: ClassifierModel) -> ClassifierModel:
    """Return `model` marked as validated. Raise `InputError` if it names too few of its calibration images rightly."""
    assert model.manifest.trust
    confusion_counts = np.array(model.manifest.trust.outcomes).sum(axis=2)
    mean_recall = np.mean(confusion_counts.diagonal() / confusion_counts.sum(axis=1))
    if mean_recall < _MIN_VALIDATION_RECALL:
        raise InputError(
            f"the model's mean recall on these images is {mean_recall:.0%}, and it needs {_MIN_VALIDATION_RECALL:.0%} "
            "to label real runs; train a classifier on them instead",
            code="recall_too_low",
        )
    return model.with_manifest_fields(validated=True)


def _predict_dataset(classifier: Classifier, dataset: LabelledDataset, description: str) -> HeldOutPredictions:
    labels = map_labels_to_model(classifier.manifest, dataset)
    raw_predictions = classifier.predict_uncalibrated(dataset.crops, dataset.features)
    is_labelled = raw_predictions.is_labelled
    if missing_labels := set(labels.tolist()) - set(labels[is_labelled].tolist()):
        class_name = classifier.manifest.classes[min(missing_labels)]
        raise InputError(f"the images of {class_name} lack measurements that the model requires")
    folds = dataset.assign_folds(MIN_HELD_OUT_PER_CLASS)
    return HeldOutPredictions(
        raw_predictions.select_rows(is_labelled), labels[is_labelled], folds[is_labelled], description
    )


def _calibrate_novelty(
    distances: Array, probabilities: Array, reference: EmbeddingReference, model_directory: Path, keep_fraction: float
) -> NoveltyCalibration:
    """Save `reference`, and return the mapping from the outlier scores of held-out images to novelty."""
    reference_path = model_directory / REFERENCE_FILE_NAME
    reference.save(reference_path)
    uncertainty_std = max(compute_uncertainty(probabilities).std(), 1)
    uncertainty_weight = round(float(_RELATIVE_UNCERTAINTY_WEIGHT * distances.std() / uncertainty_std), 6)
    outlier_scores = compute_outlier_scores(distances, probabilities, uncertainty_weight)
    quantiles = reference.estimate_quantiles(outlier_scores, np.linspace(0, 1, _QUANTILE_COUNT))
    return NoveltyCalibration(
        reference_sha256=compute_file_sha256(reference_path),
        dimensions=reference.examples.shape[1],
        doubt_weight=uncertainty_weight,
        quantiles=quantiles.round(4).tolist(),
        unknown_above=keep_fraction,
    )


def _compute_out_of_fold_distances(raw_predictions: Predictions, labels: Array, folds: Array) -> Array:
    """Return each image's distance from a reference that is fitted on the other folds."""
    embeddings = raw_predictions.embeddings
    probabilities = raw_predictions.probabilities
    distances = np.empty(len(labels))
    for fold in np.unique(folds):
        is_in_fold = folds == fold
        reference = NoveltyReference.from_embeddings(
            embeddings[~is_in_fold], labels[~is_in_fold], probabilities.shape[1]
        )
        predicted_labels = probabilities[is_in_fold].argmax(axis=1)
        distances[is_in_fold] = reference.compute_distances(embeddings[is_in_fold], predicted_labels)
    return distances


def _fit_temperature(probabilities: Array, labels: Array) -> float:
    """Return the temperature that minimises the cross-entropy.

    The targets are smoothed as if one more image were misclassified, so that a small set without errors does not
    drive the temperature to zero.
    """
    targets = np.eye(probabilities.shape[1])[labels]
    targets += ((1 - targets) / (targets.shape[1] - 1) - targets) / (len(labels) + 2)

    def compute_cross_entropy(log_temperature: float) -> float:
        calibrated_probabilities = apply_temperature(probabilities, np.exp(log_temperature))
        return -float((targets * np.log(calibrated_probabilities + 1e-30)).sum())

    solution = minimize_scalar(compute_cross_entropy, bounds=(-3, 3), method="bounded")
    return round(float(np.exp(solution.x)), 4)
