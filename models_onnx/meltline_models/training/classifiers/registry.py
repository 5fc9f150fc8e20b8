"""The registry of classifier architectures: the training function of each, and the data and options that it accepts.

To add an architecture, write a module with a `TrainingFunction`, add an entry to `CLASSIFIER_SPECS`, and add its name
to `ClassifierArchitecture`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from meltline_core.types import Array
from meltline_models.architecture_names import ClassifierArchitecture
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.manifest import ClassifierManifest
from meltline_models.classification.training_config import ClassifierTrainingConfig
from meltline_models.training.classifiers import distilled_cascade, few_shot, maffezzoli
from meltline_models.training.classifiers.context import TrainingContext, TrainingResult
from meltline_models.training.classifiers.multimodal import train as multimodal

type TrainingFunction = Callable[[LabelledDataset, TrainingContext], TrainingResult]

_FEW_SHOT_MEDIAN_CLASS_SIZE_LIMIT = 100
_FEW_SHOT_MAX_IMAGES = 3000


@dataclass(frozen=True)
class ClassifierSpec:
    """The training function and requirements of one classifier architecture."""

    train: TrainingFunction
    onnx_file_name: str
    """The file of the first cascade stage. It identifies the architecture of a model that is fine-tuned."""
    min_images_per_class: int = 10
    needs_clouds: bool = False
    needs_pretrained: bool = False
    accepts_epoch_count: bool = True
    accepts_full_size: bool = False
    is_cross_validated: bool = False
    """Whether `train` returns a calibrated model and its cross-validation, and so needs no held-out images."""


CLASSIFIER_SPECS: dict[ClassifierArchitecture, ClassifierSpec] = {
    "fast": ClassifierSpec(distilled_cascade.train_distilled_cascade, distilled_cascade.SMALL_STUDENT_FILE_NAME),
    "few": ClassifierSpec(
        few_shot.train_few_shot,
        few_shot.ONNX_FILE_NAME,
        min_images_per_class=few_shot.FOLD_COUNT,
        needs_pretrained=True,
        accepts_epoch_count=False,
        is_cross_validated=True,
    ),
    "paper": ClassifierSpec(maffezzoli.train_maffezzoli, maffezzoli.ONNX_FILE_NAME),
    "image": ClassifierSpec(multimodal.train_image_network, multimodal.IMAGE_FILE_NAME, accepts_full_size=True),
    "cloud": ClassifierSpec(
        multimodal.train_cloud_network, multimodal.CLOUD_FILE_NAME, needs_clouds=True, accepts_full_size=True
    ),
    "fusion": ClassifierSpec(
        multimodal.train_fusion_network, multimodal.FUSION_FILE_NAME, needs_clouds=True, accepts_full_size=True
    ),
}


def identify_architecture(manifest: ClassifierManifest) -> ClassifierArchitecture | None:
    """Return the architecture of an existing model, or None for a third-party ONNX file."""
    for architecture, spec in CLASSIFIER_SPECS.items():
        if manifest.stages and spec.onnx_file_name == manifest.stages[0].file:
            return architecture
    return None


def choose_architecture(
    dataset: LabelledDataset, class_sizes: Array, config: ClassifierTrainingConfig
) -> ClassifierArchitecture:
    """Return the architecture for "auto". `class_sizes` is the number of distinct images in each class."""
    if dataset.clouds_um and all(len(cloud) > 0 for cloud in dataset.clouds_um):
        return "fusion"
    is_small = np.median(class_sizes) < _FEW_SHOT_MEDIAN_CLASS_SIZE_LIMIT and class_sizes.sum() <= _FEW_SHOT_MAX_IMAGES
    if is_small and config.use_pretrained and not config.epoch_count:
        return "few"
    return "fast"
