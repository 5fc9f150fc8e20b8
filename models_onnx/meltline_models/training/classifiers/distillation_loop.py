"""The training loop of the two student networks of the architecture "fast", by knowledge distillation.

Both get the same batches. Their targets combine the labels with the outputs of the teacher, a pretrained DINOv2. The
small student's targets also include the large student's predictions.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from meltline_models.training.classifiers.augment import apply_mixup, augment_views
from meltline_models.training.classifiers.student_networks import (
    LARGE_STUDENT_LAYERS,
    SMALL_STUDENT_LAYERS,
    StudentNetwork,
)
from meltline_models.training.classifiers.teacher import TeacherOutputs
from meltline_models.training.device import DEVICE
from meltline_models.training.muon import create_optimisers, step_optimisers

_BATCH_SIZE = 128
_FINE_TUNING_BATCH_SIZE = 32
_MUON_LEARNING_RATE = 0.02
_MUON_WEIGHT_DECAY = 0.05
_ADAMW_LEARNING_RATE = 3e-3
_FINE_TUNING_RATE_FACTOR = 0.3
_LABEL_SMOOTHING = 0.02
_TEACHER_TARGET_WEIGHT = 0.3
"""The weight of the teacher's probabilities in the targets. The one-hot label has the remainder."""
_LARGE_STUDENT_TARGET_WEIGHT = 0.6
"""The final weight of the large student's probabilities in the small student's targets."""
_FEATURE_LOSS_WEIGHT = 1.5
_FEATURE_NOISE_STD = 0.1
_PROJECTION_WIDTH = 384
_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class DistillationTrainer:
    """A `Trainer` that creates both students, and fits them to the labels and to the teacher's outputs if any."""

    def __init__(
        self,
        inputs: dict[str, Tensor],
        labels: Tensor,
        class_count: int,
        teacher_outputs: TeacherOutputs | None,
        is_fine_tuning: bool,
    ) -> None:
        batch_size = _FINE_TUNING_BATCH_SIZE if is_fine_tuning else _BATCH_SIZE
        self.batch_count = math.ceil(len(labels) / batch_size)
        self._views = inputs["view"]
        self._log_span_px = inputs["log_span_px"]
        self._features = inputs.get("features", torch.zeros(len(labels), 0))
        self._targets = functional.one_hot(labels, class_count).float()
        self._teacher_features = torch.zeros(len(labels), 1)
        self._feature_loss_weight = 0.0
        if teacher_outputs:
            self._targets = self._targets.lerp(teacher_outputs.probabilities, _TEACHER_TARGET_WEIGHT)
            self._teacher_features = teacher_outputs.features
            self._feature_loss_weight = _FEATURE_LOSS_WEIGHT

        self.small_student = StudentNetwork(SMALL_STUDENT_LAYERS, class_count, self._features.shape[1])
        self.large_student = StudentNetwork(LARGE_STUDENT_LAYERS, class_count, self._features.shape[1])
        self._projection_heads = nn.ModuleList(
            self._build_projection_head(student) for student in (self.small_student, self.large_student)
        )
        self.networks: nn.Module = nn.ModuleList([self.small_student, self.large_student, self._projection_heads])
        self.networks.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        muon_learning_rate = _MUON_LEARNING_RATE * (_FINE_TUNING_RATE_FACTOR if is_fine_tuning else 1)
        self.optimisers = create_optimisers(self.networks, muon_learning_rate, _MUON_WEIGHT_DECAY, _ADAMW_LEARNING_RATE)

    def train_epoch(self, epoch: int, epoch_count: int) -> None:
        """Train on each image once, in random order."""
        batches = torch.randperm(len(self._views)).tensor_split(self.batch_count)
        for batch_number, batch_indices in enumerate(batches):
            self._train_step(batch_indices, progress=(epoch + (batch_number + 0.5) / len(batches)) / epoch_count)

    def _build_projection_head(self, student: StudentNetwork) -> nn.Module:
        """Return a head that predicts the teacher's features from the student's image features."""
        return nn.Sequential(
            nn.Linear(student.image_feature_count, _PROJECTION_WIDTH),
            nn.GELU(),
            nn.Linear(_PROJECTION_WIDTH, self._teacher_features.shape[1]),
        )

    def _train_step(self, batch_indices: Tensor, progress: float) -> None:
        loss = self._compute_loss(batch_indices, progress)
        self.networks.zero_grad()
        loss.backward()
        step_optimisers(self.optimisers, progress)

    def _compute_loss(self, batch_indices: Tensor, progress: float) -> Tensor:
        """Return both students' loss on one augmented batch. `progress` is the completed fraction of the training."""
        views, log_span_px = augment_views(self._views[batch_indices], self._log_span_px[batch_indices])
        features = self._features[batch_indices]
        features = features + _FEATURE_NOISE_STD * torch.randn_like(features)
        mixed_tensors = apply_mixup(
            views, log_span_px, features, self._targets[batch_indices], self._teacher_features[batch_indices]
        )
        views, log_span_px, features, targets, teacher_features = (tensor.to(DEVICE) for tensor in mixed_tensors)
        views = views.contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, enabled=_HAS_BFLOAT16):
            small_features = self.small_student.extract_image_features(views)
            large_features = self.large_student.extract_image_features(views)
        small_logits, _ = self.small_student.classify_features(small_features.float(), log_span_px, features)
        large_logits, _ = self.large_student.classify_features(large_features.float(), log_span_px, features)
        small_targets = targets.lerp(large_logits.detach().softmax(1), _LARGE_STUDENT_TARGET_WEIGHT * progress)
        loss = functional.cross_entropy(large_logits, targets, label_smoothing=_LABEL_SMOOTHING)
        loss = loss + functional.cross_entropy(small_logits, small_targets, label_smoothing=_LABEL_SMOOTHING)
        for head, image_features in zip(self._projection_heads, (small_features, large_features), strict=True):
            feature_loss = functional.mse_loss(head(image_features.float()), teacher_features)
            loss = loss + self._feature_loss_weight * feature_loss
        return loss
