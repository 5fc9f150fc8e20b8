"""Turn labelled images into a model directory with PyTorch: split, train, calibrate, evaluate and save a network.

The parent is the existing model that a fine-tuning starts from. A digest is a hash of an image's pixels, by which each
image keeps the split that it had in the parent's training.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError, ModelError, SettingsError
from meltline_core.io.atomic_output import check_output_available
from meltline_core.types import ProgressCallback
from meltline_core.user_message import Setting
from meltline_models.architecture_names import ClassifierArchitecture
from meltline_models.classification.calibration import calibrate_on_dataset, remove_count_correction
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.evaluation import (
    ClassifierEvaluation,
    compute_macro_f1_by_name,
    evaluate_classifier,
    save_split_digests,
)
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.model_card import write_manifest_and_card
from meltline_models.classification.preprocessing import has_clouds
from meltline_models.classification.training_config import ClassifierTrainingConfig
from meltline_models.lineage import extend_lineage
from meltline_models.splits import EXTERNAL_SET_DESCRIPTION
from meltline_models.training.checkpoints import remove_checkpoint_directories
from meltline_models.training.classifiers.context import INT8_DIRECTORY_NAME, TrainingContext, TrainingResult
from meltline_models.training.classifiers.quantisation import select_numeric_precision
from meltline_models.training.classifiers.registry import CLASSIFIER_SPECS, choose_architecture, identify_architecture

_MIN_FINE_TUNING_IMAGES_PER_CLASS = 5
_REFERENCE_IMAGES_PER_CLASS = 400
"""The maximum number of distinct training images per class from which the novelty reference is fitted."""


@dataclass(frozen=True)
class _EvaluatedModel:
    """A calibrated model, its scores, and the images of each split."""

    model: ClassifierModel
    evaluation: ClassifierEvaluation
    test_set_description: str
    train_set: LabelledDataset
    validation_set: LabelledDataset
    test_set: LabelledDataset


def train_network_classifier(
    dataset: LabelledDataset,
    output_directory: Path,
    config: ClassifierTrainingConfig,
    report_progress: ProgressCallback,
    external_test_set: LabelledDataset | None,
) -> ClassifierModel:
    """Do what `train_classifier` does for an architecture in the registry, or for "auto"."""
    config = _resolve_config(dataset, config)
    context = TrainingContext.from_output_directory(output_directory, dataset, config, report_progress)

    if CLASSIFIER_SPECS[config.architecture].is_cross_validated and not (config.parent or external_test_set):
        result = _train_with_cross_validation(dataset, context)
    else:
        result = _train_with_held_out_sets(dataset, external_test_set, context)
    model = result.model
    if (external_test_set or dataset).has_selection_bias:
        model = remove_count_correction(model)
    if config.parent:
        lineage = extend_lineage(
            config.parent,
            config.dataset_names,
            metric_name="macro F1",
            test_set_description=f"{result.evaluation.images:,} images {result.test_set_description}",
            parent_score=compute_macro_f1_by_name(config.parent, result.test_set),
            score=result.evaluation.macro_f1,
        )
        model = model.with_manifest_fields(lineage=lineage)

    write_manifest_and_card(model, result.evaluation, result.test_set_description)
    split_by_name = {"train": result.train_set, "validation": result.validation_set, "test": result.test_set}
    save_split_digests(model.directory, {name: split.digests for name, split in split_by_name.items()}, config.parent)
    check_output_available(output_directory)
    model.directory.replace(output_directory.resolve())
    remove_checkpoint_directories(output_directory)
    return ClassifierModel.open(output_directory.resolve())


def _resolve_config(dataset: LabelledDataset, config: ClassifierTrainingConfig) -> ClassifierTrainingConfig:
    """Validate `dataset` and `config`, and return `config` with an architecture from the registry."""
    if config.parent:
        config = replace(config, architecture=_resolve_parent_architecture(config.parent, config.architecture))
    elif config.architecture == "auto":
        config = replace(config, architecture=choose_architecture(dataset, dataset.count_distinct_by_class(), config))
    _validate_options(config)
    min_class_size = CLASSIFIER_SPECS[config.architecture].min_images_per_class
    dataset.validate_class_sizes(_MIN_FINE_TUNING_IMAGES_PER_CLASS if config.parent else min_class_size)
    return config


def _resolve_parent_architecture(
    parent: ClassifierModel, requested_architecture: ClassifierArchitecture
) -> ClassifierArchitecture:
    architecture = identify_architecture(parent.manifest)
    if architecture is None:
        raise ModelError(f"{parent.manifest.name} is a third-party network, and cannot be fine-tuned")
    if requested_architecture not in ("auto", architecture):
        raise ModelError(
            f"{parent.manifest.name} is a {architecture} network, and cannot become a {requested_architecture} one"
        )
    return architecture


def _validate_options(config: ClassifierTrainingConfig) -> None:
    spec = CLASSIFIER_SPECS[config.architecture]
    if config.is_full_size and not spec.accepts_full_size:
        names = [name for name, candidate in CLASSIFIER_SPECS.items() if candidate.accepts_full_size]
        raise SettingsError(t"{Setting('full_size')} is for the networks {', '.join(names)}")
    if config.epoch_count and not spec.accepts_epoch_count:
        raise SettingsError(t"the network '{config.architecture}' is not trained in epochs; omit {Setting('epochs')}")
    if spec.needs_pretrained and not config.use_pretrained:
        raise SettingsError(
            t"the network '{config.architecture}' needs pretrained weights; omit {Setting('teacher', False)}"
        )


def _train_network(train_set: LabelledDataset, context: TrainingContext) -> TrainingResult:
    architecture = context.config.architecture
    spec = CLASSIFIER_SPECS[architecture]
    missing_cloud_count = int((~has_clouds(train_set.crops)).sum())
    if spec.needs_clouds and missing_cloud_count:
        raise InputError(
            t"the {architecture} network needs a cloud for each image, and {missing_cloud_count:,} lack one; "
            t"give reviewed runs that were processed with {Setting('in_3d')}, or a PLY file beside each image"
        )
    return spec.train(train_set, context)


def _train_with_cross_validation(dataset: LabelledDataset, context: TrainingContext) -> _EvaluatedModel:
    """Train an architecture that calibrates and scores itself by cross-validation, without a validation set."""
    # The test fields stay held out, so that the classifier can be evaluated together with a detector.
    train_set = dataset.select_rows(~dataset.is_in_test_field).limit_per_class(context.config.max_per_class)
    result = _train_network(train_set, context)
    assert result.cross_validation
    return _EvaluatedModel(
        model=result.model,
        evaluation=result.cross_validation.evaluation,
        test_set_description=result.cross_validation.description,
        train_set=train_set,
        validation_set=dataset.select_rows(np.zeros(len(dataset.labels), bool)),
        test_set=dataset.select_rows(dataset.is_in_test_field),
    )


def _train_with_held_out_sets(
    dataset: LabelledDataset, external_test_set: LabelledDataset | None, context: TrainingContext
) -> _EvaluatedModel:
    """Train on the training split, quantise if the architecture allows it, calibrate, and score on the test set."""
    config = context.config
    train_set = dataset.select_split("train").limit_per_class(config.max_per_class)
    validation_set = dataset.select_split("validation")
    test_set = external_test_set or dataset.select_split("test")
    test_set_description = EXTERNAL_SET_DESCRIPTION if external_test_set else dataset.test_set_description
    if not (test_set.images and validation_set.images):
        raise InputError("the parent model was trained on nearly all of these images, so none is left for testing")

    result = _train_network(train_set, context)
    model = result.model
    if result.quantisation_inputs is not None:
        int8_directory = context.create_subdirectory(INT8_DIRECTORY_NAME)
        model = select_numeric_precision(
            model, result.quantisation_inputs, result.stage_deferral_fractions, validation_set, int8_directory
        )
    needs_calibration = not CLASSIFIER_SPECS[config.architecture].is_cross_validated
    if needs_calibration:
        reference_set = train_set.limit_per_class(_REFERENCE_IMAGES_PER_CLASS)
        model = calibrate_on_dataset(model, validation_set, "", reference_set, config.keep_fraction)
    evaluation = evaluate_classifier(model, test_set)
    if needs_calibration:
        # The final calibration may use test images, which represent new runs best. So it must follow the evaluation.
        if external_test_set:
            calibration_set = external_test_set
            description = test_set_description
        else:
            calibration_set, description = dataset.select_calibration_set()
        model = _recalibrate_model(model, calibration_set, description, validation_set, config.keep_fraction)
    return _EvaluatedModel(model, evaluation, test_set_description, train_set, validation_set, test_set)


def _recalibrate_model(
    model: ClassifierModel,
    calibration_set: LabelledDataset,
    description: str,
    validation_set: LabelledDataset,
    keep_fraction: float,
) -> ClassifierModel:
    """Calibrate `model` on `calibration_set`, reusing its calibration on `validation_set` if the sets are equal."""
    calibration = model.manifest.trust
    if calibration and np.array_equal(calibration_set.digests, validation_set.digests):
        return model.with_manifest_fields(trust=calibration.model_copy(update={"measured_on": description}))
    return calibrate_on_dataset(model, calibration_set, description, None, keep_fraction)
