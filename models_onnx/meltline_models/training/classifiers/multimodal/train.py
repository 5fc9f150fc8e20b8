"""The architectures "image", "cloud" and "fusion", at the size of the Sorometry paper or at one that suits a CPU.

They classify focus-stacked objects, such as phytoliths, by their image (crop), their 3D point cloud or both. The parent
is the existing model that a fine-tuning starts from.
"""

import math
from dataclasses import dataclass

import torch

from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.manifest import ClassifierModel, CloudSampling, Preprocessing
from meltline_models.classification.preprocessing import build_network_inputs, normalise_view
from meltline_models.classification.training_config import ClassifierTrainingConfig, build_stage
from meltline_models.training.classifiers.context import FLOAT32_DIRECTORY_NAME, TrainingContext, TrainingResult
from meltline_models.training.classifiers.multimodal.networks import (
    FusionNetwork,
    ImageNetwork,
    MultimodalNetwork,
    PointCloudNetwork,
)
from meltline_models.training.classifiers.multimodal.trainer import MultimodalTrainer
from meltline_models.training.export import export_classifier
from meltline_models.training.weights import load_weights, save_weights

IMAGE_FILE_NAME = "image.onnx"
CLOUD_FILE_NAME = "cloud.onnx"
FUSION_FILE_NAME = "fusion.onnx"
_IMAGE_INPUT_NAMES = ("view",)
_CLOUD_INPUT_NAMES = ("points", "near", "far", "log_points")
_UNUSED_VIEW_SIDE_PX = 16
"""A manifest must have a view size, even if its network takes no image."""
_FINE_TUNING_RATE_FACTOR = 0.3
_EXPORT_EXAMPLE_COUNT = 8
_PIXEL_STATISTICS_SAMPLE_SIZE = 1_000_000


@dataclass(frozen=True)
class _SizePreset:
    """The input sizes, network width and default epoch counts of one model size."""

    name: str
    side_px: int
    sampling: CloudSampling
    width_divisor: int
    """The number by which PointNet++'s published layer widths are divided."""
    image_epoch_count: int
    cloud_epoch_count: int
    fusion_epoch_count: int


_COMPACT_PRESET = _SizePreset(
    name="compact",
    side_px=64,
    sampling=CloudSampling(points=512, centres=(96, 24), radii=(0.25, 0.55), neighbours=(16, 16)),
    width_divisor=2,
    image_epoch_count=12,
    cloud_epoch_count=40,
    fusion_epoch_count=12,
)
_FULL_SIZE_PRESET = _SizePreset(
    name="full size",
    side_px=384,
    sampling=CloudSampling(points=4096, centres=(512, 128), radii=(0.2, 0.4), neighbours=(32, 64)),
    width_divisor=1,
    image_epoch_count=100,
    cloud_epoch_count=200,
    fusion_epoch_count=100,
)


def train_image_network(train_set: LabelledDataset, context: TrainingContext) -> TrainingResult:
    """Train ConvNeXt on the crops."""
    preset = _select_preset(context.config)
    training = _MultimodalTraining(train_set, context, preset, preset.side_px, sampling=None)
    context.set_seed()
    network = training.create_image_network()
    epoch_count = context.config.epoch_count or preset.image_epoch_count
    return training.train_and_export(network, _IMAGE_INPUT_NAMES, epoch_count, IMAGE_FILE_NAME)


def train_cloud_network(train_set: LabelledDataset, context: TrainingContext) -> TrainingResult:
    """Train PointNet++ on the point clouds."""
    preset = _select_preset(context.config)
    training = _MultimodalTraining(train_set, context, preset, _UNUSED_VIEW_SIDE_PX, preset.sampling)
    context.set_seed()
    network = training.create_cloud_network()
    epoch_count = context.config.epoch_count or preset.cloud_epoch_count
    return training.train_and_export(network, _CLOUD_INPUT_NAMES, epoch_count, CLOUD_FILE_NAME)


def train_fusion_network(train_set: LabelledDataset, context: TrainingContext) -> TrainingResult:
    """Train the gated fusion of ConvNeXt and PointNet++."""
    preset = _select_preset(context.config)
    training = _MultimodalTraining(train_set, context, preset, preset.side_px, preset.sampling)
    context.set_seed()
    network = FusionNetwork(training.create_image_network(), training.create_cloud_network())
    epoch_count = context.config.epoch_count or preset.fusion_epoch_count
    if not context.config.parent:
        # The cloud branch has no pretrained weights, so it is trained alone first to keep up with the image branch.
        cloud_epoch_count = math.ceil(epoch_count * preset.cloud_epoch_count / preset.fusion_epoch_count)
        training.fit_network(network.cloud, _CLOUD_INPUT_NAMES, cloud_epoch_count, checkpoint_name="cloud")
    return training.train_and_export(network, _IMAGE_INPUT_NAMES + _CLOUD_INPUT_NAMES, epoch_count, FUSION_FILE_NAME)


class _MultimodalTraining:
    """The preprocessed training set, and the steps that the three architectures share."""

    def __init__(
        self,
        train_set: LabelledDataset,
        context: TrainingContext,
        preset: _SizePreset,
        side_px: int,
        sampling: CloudSampling | None,
    ) -> None:
        self._train_set = train_set
        self._context = context
        self._preset = preset
        self._sampling = sampling
        self._parent = context.config.parent
        self._preprocessing = _resolve_preprocessing(train_set, side_px, self._parent)
        self._inputs = build_network_inputs(train_set.crops, None, self._preprocessing, {}, sampling)

    def create_image_network(self) -> ImageNetwork:
        return ImageNetwork(len(self._train_set.classes), self._context.config.use_pretrained and not self._parent)

    def create_cloud_network(self) -> PointCloudNetwork:
        return PointCloudNetwork(len(self._train_set.classes), self._preset.sampling, self._preset.width_divisor)

    def fit_network(
        self, network: MultimodalNetwork, input_names: tuple[str, ...], epoch_count: int, checkpoint_name: str
    ) -> None:
        """Train `network` on the inputs in `input_names`, resuming from `checkpoint_name` if it exists."""
        trainer = MultimodalTrainer(
            network,
            {name: self._inputs[name] for name in input_names},
            torch.from_numpy(self._train_set.labels),
            self._preprocessing,
            rate_factor=_FINE_TUNING_RATE_FACTOR if self._parent else 1,
            is_full_size=self._preset is _FULL_SIZE_PRESET,
        )
        self._context.run_training(trainer, epoch_count, checkpoint_name)

    def train_and_export(
        self, network: MultimodalNetwork, input_names: tuple[str, ...], epoch_count: int, onnx_file_name: str
    ) -> TrainingResult:
        """Load the parent's weights if there is a parent, train `network`, and export it as a float32 model."""
        if self._parent:
            reinitialised_layers = [] if self._parent.manifest.classes == self._train_set.classes else ["logits"]
            load_weights(network, self._parent.directory, reinitialised_layers)
        self.fit_network(network, input_names, epoch_count, checkpoint_name="epochs")

        directory = self._context.create_subdirectory(FLOAT32_DIRECTORY_NAME)
        save_weights(network, directory)
        examples = {name: values[:_EXPORT_EXAMPLE_COUNT] for name, values in self._inputs.items()}
        examples["view"] = normalise_view(examples["view"], self._preprocessing)
        export_classifier(network, {name: examples[name] for name in input_names}, directory / onnx_file_name)
        architecture = self._context.config.architecture
        manifest = self._context.build_manifest(
            self._train_set,
            recipe=f"the {architecture} network of Sorometry, {self._preset.name}, {epoch_count} epochs",
            preprocessing=self._preprocessing,
            cloud=self._sampling,
            stages=[build_stage(directory / onnx_file_name)],
        )
        return TrainingResult(ClassifierModel(directory, manifest))


def _select_preset(config: ClassifierTrainingConfig) -> _SizePreset:
    """Return the parent's preset if there is a parent, or else the one that `config` requests."""
    is_full_size = config.is_full_size
    if config.parent:
        manifest = config.parent.manifest
        is_full_size = (
            manifest.cloud == _FULL_SIZE_PRESET.sampling
            or manifest.get_preprocessing().width_px == _FULL_SIZE_PRESET.side_px
        )
    return _FULL_SIZE_PRESET if is_full_size else _COMPACT_PRESET


def _resolve_preprocessing(train_set: LabelledDataset, side_px: int, parent: ClassifierModel | None) -> Preprocessing:
    if parent:
        return parent.manifest.get_preprocessing()
    pixels = train_set.crops.pixels
    levels = pixels[:: max(pixels.size // _PIXEL_STATISTICS_SAMPLE_SIZE, 1)]
    return Preprocessing(
        method="padded",
        height_px=side_px,
        width_px=side_px,
        channels=3,
        is_grey=False,
        mean=(round(float(levels.mean()), 1),),
        deviation=(max(round(float(levels.std()), 1), 1),),
    )
