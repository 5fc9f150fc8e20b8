"""The pretrained DINOv2 encoder, and the distillation targets that it provides for the training images.

DINOv2 is the teacher of the architecture "fast", whose small student networks learn from these targets. A probe is a
small perceptron that predicts the class from the teacher's features.
"""

from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import ProgressCallback
from meltline_imaging.preprocessing.aligned import align_crops
from meltline_models.training.backbones import IMAGENET_LEVEL_STD, IMAGENET_MEAN_LEVEL, create_backbone
from meltline_models.training.device import DEVICE

_BACKBONE_NAME = "vit_small_patch14_dinov2.lvd142m"
_VIEW_SIZE_PX = (98, 126)
"""The height and width of the teacher's input images."""
_FEATURE_BLOCK_INDICES = [5, 8, 11]
_BATCH_SIZE = 16
_PRINCIPAL_COMPONENT_COUNT = 128
_FOLD_COUNT = 5
_SIZE_WEIGHT = 3
_PROBE_WIDTH = 512
_PROBE_STEP_COUNT = 1500
_PROBE_BATCH_SIZE = 128


@dataclass(frozen=True)
class TeacherOutputs:
    """The distillation targets, with one row for each training image."""

    features: Tensor
    """The principal components of the teacher's features, for the students to predict."""
    probabilities: Tensor
    """Out-of-fold class probabilities, which are uncertain where a label is ambiguous."""


class DinoEncoder(nn.Module):
    """An encoder from uint8 views to the mean patch token and the class token of three of DINOv2's blocks."""

    def __init__(self, view_size_px: tuple[int, int]) -> None:
        super().__init__()
        self.network = create_backbone(_BACKBONE_NAME, img_size=view_size_px).eval()

    @override
    def forward(self, view: Tensor) -> Tensor:
        images = ((view / 255 - IMAGENET_MEAN_LEVEL) / IMAGENET_LEVEL_STD).expand(-1, 3, -1, -1)
        block_outputs = self.network.get_intermediate_layers(  # type: ignore[operator]
            images, _FEATURE_BLOCK_INDICES, return_prefix_tokens=True, norm=True
        )
        block_features = [
            torch.cat([patch_tokens.mean(1), prefix_tokens[:, 0]], 1) for patch_tokens, prefix_tokens in block_outputs
        ]
        return torch.cat(block_features, 1)

    @torch.no_grad()
    def encode_in_batches(self, views: Tensor, progress_label: str, report_progress: ProgressCallback) -> Tensor:
        """Return the features of all `views` on the CPU, computed on `DEVICE`."""
        batches = views.split(_BATCH_SIZE)
        self.to(DEVICE)
        batch_features = []
        for batch in batches:
            batch_features.append(self(batch.to(DEVICE)).cpu())
            report_progress(progress_label, len(batch_features), len(batches))
        return torch.cat(batch_features)


def compute_teacher_features(crops: CropBuffer, report_progress: ProgressCallback) -> Tensor:
    """Return DINOv2's features of the aligned `crops`."""
    encoder = DinoEncoder(_VIEW_SIZE_PX)
    views, _ = align_crops(crops, *_VIEW_SIZE_PX)
    return encoder.encode_in_batches(torch.from_numpy(views), "teacher", report_progress)


def compute_teacher_outputs(features: Tensor, log_span_px: Tensor, labels: Tensor, class_count: int) -> TeacherOutputs:
    """Reduce the teacher's `features` by PCA, and cross-validate a probe on them."""
    features = _standardise_columns(features)
    _, _, principal_axes = torch.pca_lowrank(features, q=min(4 * _PRINCIPAL_COMPONENT_COUNT, len(features)))
    components = features @ principal_axes
    probe_inputs = torch.cat([components / components.std(), _SIZE_WEIGHT * _standardise_columns(log_span_px)], dim=1)
    probabilities = torch.zeros(len(labels), class_count)
    folds = torch.randperm(len(labels)) % _FOLD_COUNT
    for fold in range(_FOLD_COUNT):
        is_in_fold = folds == fold
        probe = _train_probe(probe_inputs[~is_in_fold], labels[~is_in_fold], class_count)
        probabilities[is_in_fold] = probe(probe_inputs[is_in_fold]).softmax(1).detach()
    # Without half whitening, the first few components would dominate the students' loss.
    leading_components = components[:, :_PRINCIPAL_COMPONENT_COUNT]
    half_whitened = leading_components / leading_components.std(0).clamp(min=1e-6).sqrt()
    return TeacherOutputs(half_whitened / half_whitened.std(), probabilities)


def _standardise_columns(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / values.std(0).clamp(min=1e-6)


def _train_probe(inputs: Tensor, labels: Tensor, class_count: int) -> nn.Module:
    probe = nn.Sequential(
        nn.Dropout(0.2),
        nn.Linear(inputs.shape[1], _PROBE_WIDTH),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(_PROBE_WIDTH, class_count),
    )
    optimiser = torch.optim.AdamW(probe.parameters(), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=2e-3, total_steps=_PROBE_STEP_COUNT)
    for batch_indices in torch.randint(len(labels), (_PROBE_STEP_COUNT, _PROBE_BATCH_SIZE)):
        optimiser.zero_grad()
        functional.cross_entropy(probe(inputs[batch_indices]), labels[batch_indices], label_smoothing=0.03).backward()
        optimiser.step()
        scheduler.step()
    return probe.eval()
