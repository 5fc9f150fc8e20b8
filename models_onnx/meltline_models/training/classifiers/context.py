"""The argument and the result of every classifier architecture's training function.

The parent is the existing model that a fine-tuning starts from. Features are the particles' measurements.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from meltline_core.errors import InputError
from meltline_core.text_normalisation import find_name_ignoring_case
from meltline_core.types import Columns, ProgressCallback
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.evaluation import ClassifierEvaluation
from meltline_models.classification.manifest import ClassifierManifest, ClassifierModel, FeatureScaling
from meltline_models.classification.preprocessing import (
    describe_missing_features,
    fit_feature_scaling,
    list_measured_features,
)
from meltline_models.classification.training_config import ClassifierTrainingConfig
from meltline_models.training.checkpoints import CheckpointManager, create_checkpoint_directory

FLOAT32_DIRECTORY_NAME = "float32"
INT8_DIRECTORY_NAME = "int8"
"""The subdirectories of the checkpoint directory, one of which is renamed to become the model directory."""


class CrossValidation(NamedTuple):
    """Out-of-fold scores, and a description of the folds."""

    evaluation: ClassifierEvaluation
    description: str


@dataclass(frozen=True)
class TrainingResult:
    """A trained float32 model in a subdirectory of the checkpoint directory. Its manifest is not saved yet."""

    model: ClassifierModel
    quantisation_inputs: Columns | None = None
    """The network inputs of the training set. If set, an int8 copy replaces the model where it is as accurate."""
    stage_deferral_fractions: tuple[float, ...] = ()
    """For each cascade stage but the last, the fraction of images that go to the next. Needs `quantisation_inputs`."""
    cross_validation: CrossValidation | None = None


@dataclass(frozen=True)
class TrainingContext(CheckpointManager):
    """The configuration and checkpoints of one classifier training."""

    model_name: str
    config: ClassifierTrainingConfig

    @classmethod
    def from_output_directory(
        cls,
        output_directory: Path,
        dataset: LabelledDataset,
        config: ClassifierTrainingConfig,
        report_progress: ProgressCallback,
    ) -> Self:
        """Create the checkpoint directory for `dataset` and `config`, or reuse that of an interrupted training."""
        directory = create_checkpoint_directory(output_directory, _compute_training_digest(dataset, config))
        return cls(directory, config.seed, report_progress, output_directory.resolve().name, config)

    def list_measured_features(self, train_set: LabelledDataset) -> list[str]:
        """Return the features that every class has; none if the configuration excludes them."""
        if not self.config.use_features:
            return []
        return list_measured_features(train_set.features, train_set.labels)

    def resolve_feature_scaling(
        self, train_set: LabelledDataset, feature_names: list[str], use_asinh: bool
    ) -> dict[str, FeatureScaling]:
        """Return the parent's feature scaling, which its weights require, or else fit one for `feature_names`."""
        parent_scaling = self.config.parent.manifest.features if self.config.parent else {}
        if missing_features := describe_missing_features(train_set.features, len(train_set.labels), parent_scaling):
            raise InputError(f"the parent model requires measurements that these images lack: {missing_features}")
        return parent_scaling or fit_feature_scaling(train_set.features, feature_names, use_asinh)

    def map_classes_to_parent(self, train_set: LabelledDataset) -> list[int | None]:
        """Return each class's index in the parent's classes, or None for a new class."""
        parent_classes = self.config.parent.manifest.classes if self.config.parent else ()
        indices = []
        for name in train_set.classes:
            parent_name = find_name_ignoring_case(name, parent_classes)
            indices.append(parent_classes.index(parent_name) if parent_name else None)
        return indices

    def build_manifest(self, train_set: LabelledDataset, recipe: str, **manifest_fields: Any) -> ClassifierManifest:
        """Return the manifest of a model trained on `train_set`. `recipe` describes its architecture and training."""
        return self.config.metadata.build_manifest(
            train_set.classes,
            um_per_px=train_set.um_per_px,
            is_simulated=train_set.is_simulated,
            image_count=len(train_set.labels),
            parent=self.config.parent,
            name=self.model_name,
            recipe=recipe,
            **manifest_fields,
        )


def _compute_training_digest(dataset: LabelledDataset, config: ClassifierTrainingConfig) -> str:
    parameters = (config.architecture, config.use_pretrained, config.use_features, config.max_per_class, config.seed)
    parent_sha256 = config.parent.sha256 if config.parent else None
    digest = hashlib.sha256(repr(parameters).encode())
    digest.update(f"{parent_sha256} {dataset.has_external_test_set} {config.is_full_size}".encode())
    for values in (dataset.digests, dataset.labels, dataset.features, dataset.run_names):
        digest.update(values.tobytes())
    return digest.hexdigest()
