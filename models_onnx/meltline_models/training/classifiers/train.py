"""Train a classifier of any architecture. This module imports PyTorch only for an architecture that needs it.

The parent is the existing model that a fine-tuning starts from. A digest is a hash of an image's pixels, by which each
image keeps the split that it had in the parent's training.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError, ModelError, SettingsError
from meltline_core.optional_dependencies import MODEL_TRAINING, is_feature_available, require_feature
from meltline_core.types import Columns, ProgressCallback
from meltline_core.user_message import Setting
from meltline_models.classification.dataset import LabelledDataset, validate_class_names
from meltline_models.classification.evaluation import load_split_digests, validate_no_overlap
from meltline_models.classification.linear.train import train_linear_classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.training_config import ClassifierTrainingConfig


def train_classifier(
    dataset: LabelledDataset,
    output_directory: Path,
    config: ClassifierTrainingConfig,
    report_progress: ProgressCallback,
    external_test_set: LabelledDataset | None = None,
) -> ClassifierModel:
    """Train a classifier and save it in `output_directory`. An interrupted network resumes from its checkpoints.

    `external_test_set` replaces the test split of `dataset`. Its images are excluded from training.
    """
    config = resolve_training_config(config)
    inherited_digests = load_split_digests(config.parent) if config.parent else {}
    dataset = replace(
        dataset, inherited_split_digests=inherited_digests, has_external_test_set=external_test_set is not None
    )
    if external_test_set:
        _validate_external_test_set(external_test_set, dataset, inherited_digests)
        dataset = dataset.select_rows(~np.isin(dataset.digests, external_test_set.digests))
    naming = config.metadata.resolve_naming(dataset.classes, config.parent)
    config = replace(config, metadata=config.metadata.with_naming(naming))
    config.metadata.resolve_densities(dataset.classes)
    validate_class_names(dataset.classes)
    if config.architecture == "linear":
        return train_linear_classifier(dataset, output_directory, config, report_progress, external_test_set)
    from meltline_models.training.classifiers.network_training import train_network_classifier

    return train_network_classifier(dataset, output_directory, config, report_progress, external_test_set)


def resolve_training_config(config: ClassifierTrainingConfig) -> ClassifierTrainingConfig:
    """Return `config`, with the architecture "linear" where "auto" implies it. This needs no data, so it is quick.

    Raise an error for options that contradict each other, or that need the extra `train` if that is absent.
    """
    if config.architecture == "auto" and _should_fit_linear(config):
        config = replace(config, architecture="linear")
    if config.architecture == "linear":
        _validate_linear_options(config)
        return config
    parent = config.parent
    if config.encoder:
        raise SettingsError(t"{Setting('encoder')} is for the network 'linear'")
    if parent and parent.manifest.linear:
        raise ModelError(f"{parent.manifest.name} is a linear network, and cannot become a {config.architecture} one")
    if parent:
        description = f"fine-tuning {parent.manifest.name}"
        alternative = t"omit {Setting('from')} to fit a linear classifier, which needs no extra"
    elif config.architecture == "auto":
        description = "training a network in epochs or at full size"
        alternative = t"omit {Setting('epochs')} and {Setting('full_size')} to fit a linear classifier"
    else:
        description = f"the network '{config.architecture}'"
        alternative = t"give {Setting('network', 'linear')}, which needs no extra"
    require_feature(replace(MODEL_TRAINING, description=description), alternative=alternative)
    return config


def _should_fit_linear(config: ClassifierTrainingConfig) -> bool:
    if config.encoder:
        return True
    if config.parent:
        return config.parent.manifest.linear is not None
    has_network_options = config.epoch_count or config.is_full_size
    return not has_network_options and not is_feature_available(MODEL_TRAINING)


def _validate_linear_options(config: ClassifierTrainingConfig) -> None:
    if config.epoch_count:
        raise SettingsError(t"the network 'linear' is not trained in epochs; omit {Setting('epochs')}")
    if config.is_full_size:
        raise SettingsError(t"the network 'linear' has one size; omit {Setting('full_size')}")
    if not config.parent:
        return
    parent_manifest = config.parent.manifest
    if not parent_manifest.linear:
        raise ModelError(
            t"{parent_manifest.name} is not a linear classifier, so a linear one cannot start from it; "
            t"omit {Setting('from')}"
        )
    if config.encoder and config.encoder.sha256 != parent_manifest.linear.encoder.sha256:
        raise SettingsError(
            t"{parent_manifest.name} has another encoder than {config.encoder.manifest.name}; "
            t"omit {Setting('encoder')} or {Setting('from')}"
        )


def _validate_external_test_set(
    external_test_set: LabelledDataset, dataset: LabelledDataset, inherited_digests: Columns
) -> None:
    test_classes = {name.casefold() for name in external_test_set.classes}
    training_classes = {name.casefold() for name in dataset.classes}
    if unshared_classes := test_classes ^ training_classes:
        raise InputError(
            f"the validation and training images must have the same classes; only one set has {min(unshared_classes)}"
        )
    validate_no_overlap(np.isin(external_test_set.digests, inherited_digests.get("train", [])))
