"""Train the particle encoder's tiers to predict the teacher's features and, where they exist, the images' labels.

The teacher's features make the embedding general. The labels add what separates the kinds of particle in a flow cell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from meltline_core.types import Array, Image, ProgressCallback
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.training.classifiers.student_networks import StudentNetwork
from meltline_models.training.classifiers.warm_start import load_student_from_onnx
from meltline_models.training.device import DEVICE
from meltline_models.training.distillation.crop_augmentation import CLUTTER_PROBABILITY, CropAugmenter
from meltline_models.training.distillation.encoder_network import TIER_DESIGNS, TierDesign, TierNetwork
from meltline_models.training.distillation.encoder_teacher import compute_teacher_components
from meltline_models.training.distillation.optimisation import optimise_network
from meltline_models.training.distillation.view_sampling import (
    ViewSet,
    measure_lengths_px,
    mirror_randomly,
    sample_views,
)

NO_LABEL = -1
TEACHER_COMPONENT_COUNT = 128

_BATCH_SIZE = 128
_BATCH_NORM_SAMPLE_SIZE = 256
_LABEL_LOSS_WEIGHT = 0.15
_LABEL_SMOOTHING = 0.1
_ALIGNMENT_MARGIN_PX = 7
"""What the alignment adds to a particle's length."""
_MAX_MAGNIFICATION = 1.5
_NATIVE_SIZE_WEIGHT = 4
"""How much likelier a tier is to draw an image that is about its size already. A reduced image is too sharp."""
_LOG_SIZE_OFFSET_RANGE = (-0.2, 1.0)
"""Added to the largest tier's spans. It stands for the higher magnifications, which give that tier the same view."""


@dataclass(frozen=True)
class EncoderTrainingSet:
    """Source images, with one row for each in every array."""

    images: list[Image]
    weights: Array
    """The relative frequency with which each image is drawn."""
    labels: Array
    """One column of class indices for each labelling task; `NO_LABEL` where an image has none."""

    @cached_property
    def lengths_px(self) -> Array:
        """The aligned length of each image."""
        return measure_lengths_px(self.images)

    @property
    def class_counts(self) -> list[int]:
        """The number of classes of each task."""
        return [int(count) for count in self.labels.max(axis=0) + 1]


def sample_tier_views(
    training_set: EncoderTrainingSet, report_progress: ProgressCallback, budget_fraction: float = 1.0
) -> list[ViewSet]:
    """Return the training views of each tier. `budget_fraction` scales their number."""
    view_sets = []
    for seed, design in enumerate(TIER_DESIGNS):
        sample_crops = partial(_sample_crops, training_set, design, _compute_draw_probabilities(training_set, design))
        view_count = math.ceil(design.view_count * budget_fraction)
        view_sets.append(sample_views(sample_crops, design.preprocessing, view_count, seed, report_progress))
    return view_sets


def train_tiers(
    training_set: EncoderTrainingSet,
    view_sets: Sequence[ViewSet],
    report_progress: ProgressCallback,
    budget_fraction: float = 1.0,
) -> list[TierNetwork]:
    """Return one network for each tier. Its outputs are the teacher's components and then each task's logits.

    `budget_fraction` scales the number of steps.
    """
    torch.manual_seed(0)
    view_sets = [view_set.move_to(DEVICE) for view_set in view_sets]
    components = compute_teacher_components(training_set.images, TEACHER_COMPONENT_COUNT, report_progress).to(DEVICE)
    labels = torch.from_numpy(training_set.labels).to(DEVICE)
    output_counts = [TEACHER_COMPONENT_COUNT, *training_set.class_counts]

    networks = []
    for design, view_set in zip(TIER_DESIGNS, view_sets, strict=True):
        network = TierNetwork(design, sum(output_counts))
        if design.initial_file_name:
            network.convolutions = _load_convolutions(design, design.initial_file_name, view_set.views)
        has_size_offset = design is TIER_DESIGNS[-1]
        compute_loss = partial(_compute_loss, network, view_set, components, labels, output_counts, has_size_offset)
        step_count = math.ceil(design.step_count * budget_fraction)
        optimise_network(network, compute_loss, step_count, f"{design.name} tier", report_progress)
        networks.append(network.cpu())
    return networks


def _load_convolutions(design: TierDesign, file_name: str, views: Tensor) -> nn.Sequential:
    """Return the convolutions of one of `flowcam-general`'s networks, with batch statistics from `views`."""
    parent = ClassifierModel.open("flowcam-general")
    student = StudentNetwork(design.layers, class_count=1, feature_count=0).to(DEVICE)
    load_student_from_onnx(student, parent.directory / file_name, [None], views[:_BATCH_NORM_SAMPLE_SIZE])
    return student.picture


def _compute_draw_probabilities(training_set: EncoderTrainingSet, design: TierDesign) -> Array:
    min_length_px, max_length_px = design.length_range_px
    weights = np.where(training_set.lengths_px * _MAX_MAGNIFICATION > min_length_px, training_set.weights, 0)
    if design is not TIER_DESIGNS[-1]:
        weights[training_set.lengths_px < max_length_px * _MAX_MAGNIFICATION] *= _NATIVE_SIZE_WEIGHT
    return np.asarray(weights / weights.sum())


def _sample_crops(
    training_set: EncoderTrainingSet, design: TierDesign, probabilities: Array, rng: np.random.Generator, count: int
) -> tuple[list[Image], Array]:
    """Draw source images, and rescale each to a random length in the tier's range."""
    source_indices = rng.choice(len(probabilities), count, p=probabilities)
    source_lengths_px = training_set.lengths_px[source_indices]
    min_length_px, max_length_px = design.length_range_px
    max_lengths_px = np.clip(source_lengths_px * _MAX_MAGNIFICATION, min_length_px + 1, max_length_px)
    lengths_px = np.exp(rng.uniform(np.log(min_length_px), np.log(max_lengths_px)))
    scales = (lengths_px - _ALIGNMENT_MARGIN_PX) / np.maximum(source_lengths_px - _ALIGNMENT_MARGIN_PX, 1)
    augment = CropAugmenter(rng)
    crops = []
    for index, scale, clutter_index in zip(source_indices, scales, np.roll(source_indices, 1), strict=True):
        clutter = training_set.images[clutter_index] if rng.random() < CLUTTER_PROBABILITY else None
        crops.append(augment(training_set.images[index], min(float(scale), _MAX_MAGNIFICATION), clutter))
    return crops, source_indices


def _compute_loss(
    network: TierNetwork,
    view_set: ViewSet,
    teacher_components: Tensor,
    labels: Tensor,
    output_counts: list[int],
    has_size_offset: bool,
) -> Tensor:
    batch_size = min(_BATCH_SIZE, len(view_set.views))
    rows = torch.randint(len(view_set.views), (batch_size,), device=DEVICE)
    log_span_px = view_set.log_span_px[rows]
    if has_size_offset:
        log_span_px = log_span_px + torch.empty(batch_size, 1, device=DEVICE).uniform_(*_LOG_SIZE_OFFSET_RANGE)
    (outputs,) = network(mirror_randomly(view_set.views[rows]), log_span_px)
    components, *logits_by_task = outputs.split(output_counts, dim=1)

    loss = functional.mse_loss(components, teacher_components[view_set.source_indices[rows]])
    batch_labels = labels[view_set.source_indices[rows]]
    for task_index, logits in enumerate(logits_by_task):
        losses = functional.cross_entropy(
            logits,
            batch_labels[:, task_index],
            ignore_index=NO_LABEL,
            label_smoothing=_LABEL_SMOOTHING,
            reduction="none",
        )
        loss = loss + _LABEL_LOSS_WEIGHT * losses.mean()
    return loss
