"""Quantise a trained classifier to int8, keep the int8 copy if it is as accurate, and fit the cascade thresholds.

A cascade stage defers an image to the next stage if its top probability is below the stage's threshold, `accept_at`.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meltline_core.types import Columns
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.evaluation import evaluate_classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.preprocessing import normalise_view
from meltline_models.model_directory import compute_file_sha256
from meltline_models.training.export import quantise_to_int8

_QUANTISATION_EXAMPLE_COUNT = 512
_MAX_INT8_ACCURACY_LOSS = 0.005


def select_numeric_precision(
    float_model: ClassifierModel,
    inputs: Columns,
    deferral_fractions: Sequence[float],
    validation_set: LabelledDataset,
    int8_directory: Path,
) -> ClassifierModel:
    """Return an int8 copy of `float_model` in `int8_directory`, or `float_model` if the copy is less accurate.

    `inputs` are the network inputs of the training set. The cascade thresholds are fitted to `deferral_fractions`.
    """
    int8_model = _quantise_model(float_model, inputs, int8_directory)
    float_model = _fit_stage_thresholds(float_model, deferral_fractions, validation_set)
    int8_model = _fit_stage_thresholds(int8_model, deferral_fractions, validation_set)
    float_accuracy = evaluate_classifier(float_model, validation_set).accuracy
    accuracy_loss = float_accuracy - evaluate_classifier(int8_model, validation_set).accuracy
    recipe = float_model.manifest.recipe
    if accuracy_loss < _MAX_INT8_ACCURACY_LOSS:
        return int8_model.with_manifest_fields(recipe=f"{recipe}, int8")
    return float_model.with_manifest_fields(recipe=f"{recipe}, float32, as int8 cost {100 * accuracy_loss:.1f} points")


def _quantise_model(float_model: ClassifierModel, inputs: Columns, int8_directory: Path) -> ClassifierModel:
    manifest = float_model.manifest
    rows = np.random.default_rng(0).permutation(len(inputs["view"]))[:_QUANTISATION_EXAMPLE_COUNT]
    example_inputs = {name: values[rows] for name, values in inputs.items()}
    example_inputs["view"] = normalise_view(example_inputs["view"], manifest.get_preprocessing())
    for file_name in {stage.file for stage in manifest.stages}:
        quantise_to_int8(float_model.directory / file_name, example_inputs, int8_directory / file_name)
    stages = tuple(
        stage.model_copy(update={"sha256": compute_file_sha256(int8_directory / stage.file)})
        for stage in manifest.stages
    )
    return ClassifierModel(int8_directory, manifest).with_manifest_fields(stages=stages)


def _fit_stage_thresholds(
    model: ClassifierModel, deferral_fractions: Sequence[float], validation_set: LabelledDataset
) -> ClassifierModel:
    """Set each stage's `accept_at` so that its fraction of the validation images, the least confident, is deferred."""
    stages = list(model.manifest.stages)
    for index, fraction in enumerate(deferral_fractions):
        partial_cascade = Classifier(model.with_manifest_fields(stages=tuple(stages[: index + 1])), "cpu")
        predictions = partial_cascade.predict_uncalibrated(validation_set.crops, validation_set.features)
        threshold = round(float(np.nanquantile(predictions.probabilities.max(axis=1), fraction)), 3)
        stages[index] = stages[index].model_copy(update={"accept_at": threshold})
    return model.with_manifest_fields(stages=tuple(stages))
