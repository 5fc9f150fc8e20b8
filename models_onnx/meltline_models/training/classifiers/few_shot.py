"""The architecture "few", for few examples of each class: a linear discriminant on a frozen DINOv2 encoder.

In this module a point is one image's encoder features followed by its log length and log breadth. An orientation is a
rotated or mirrored copy of the images, which augments the training set.
"""

from dataclasses import replace
from functools import partial
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from meltline_core.types import Array, ProgressCallback
from meltline_models.classification.calibration import HeldOutPredictions, calibrate_on_predictions
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.evaluation import evaluate_classifier, evaluate_predictions
from meltline_models.classification.manifest import ClassifierModel, Preprocessing
from meltline_models.classification.novelty import SIZE_COLUMN_COUNT
from meltline_models.classification.predictions import Predictions, apply_temperature
from meltline_models.classification.preprocessing import build_network_inputs
from meltline_models.classification.training_config import build_stage
from meltline_models.training.classifiers.context import (
    FLOAT32_DIRECTORY_NAME,
    CrossValidation,
    TrainingContext,
    TrainingResult,
)
from meltline_models.training.classifiers.teacher import DinoEncoder
from meltline_models.training.export import export_classifier

ONNX_FILE_NAME = "encoder.onnx"
FOLD_COUNT = 5
_SIDE_PX = 168
_MAX_ORIENTATIONS = 4
_MAX_VIEWS = 2000
"""Further orientations are encoded only while the total number of encoded images stays within this limit."""
_TIMED_IMAGE_COUNT = 32
_SHRINKAGE = 0.3
_SIZE_WEIGHT = 10.0
"""Unweighted, the two size columns would be negligible beside the encoder's 2,304."""
_TARGET_LOGIT_STD = 4.0


class _LinearDiscriminant(nn.Module):
    """Gaussian classes with a shared covariance, which is shrunk because there are fewer examples than dimensions."""

    def __init__(self, points: Tensor, labels: Tensor, class_count: int) -> None:
        super().__init__()
        deviations = points.std(0).clamp(min=1e-3)
        deviations[-SIZE_COLUMN_COUNT:] = deviations[-SIZE_COLUMN_COUNT:].clamp(min=0.1) / _SIZE_WEIGHT
        self.centre = nn.Buffer(points.mean(0))
        self.spread = nn.Buffer(deviations)
        z_scores = self.standardise_features(points)
        means = torch.stack([z_scores[labels == label].mean(0) for label in range(class_count)])
        residuals = z_scores - means[labels]
        covariance = residuals.T @ residuals / len(points)
        covariance += (_SHRINKAGE * covariance.diagonal().mean() + 1e-4) * torch.eye(len(covariance))
        weights = torch.linalg.solve(covariance, means.T)
        bias = -0.5 * (means * weights.T).sum(1)
        # Unscaled logits differ by thousands, so the probabilities would underflow before temperature scaling.
        logit_scale = _TARGET_LOGIT_STD / (z_scores @ weights + bias).std(1).mean().clamp(min=1e-6)
        self.weights = nn.Buffer(weights * logit_scale)
        self.bias = nn.Buffer(bias * logit_scale)

    def standardise_features(self, points: Tensor) -> Tensor:
        return (points - self.centre) / self.spread

    @override
    def forward(self, points: Tensor) -> Tensor:
        return self.standardise_features(points) @ self.weights + self.bias


class _FewShotNetwork(nn.Module):
    def __init__(self, encoder: DinoEncoder, head: _LinearDiscriminant) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    @override
    def forward(self, view: Tensor, log_span_px: Tensor) -> tuple[Tensor, Tensor]:
        points = torch.cat([self.encoder(view), log_span_px], dim=1)
        return self.head(points), self.head.standardise_features(points)[:, :-SIZE_COLUMN_COUNT]


def train_few_shot(train_set: LabelledDataset, context: TrainingContext) -> TrainingResult:
    """Fit the discriminant to every image, and calibrate and score it by cross-validation.

    The model stays float32, because there are too few images to measure the accuracy loss of int8.
    """
    is_grey = all(image.ndim == 2 for image in train_set.images)
    preprocessing = Preprocessing(method="padded", height_px=_SIDE_PX, width_px=_SIDE_PX, channels=3, is_grey=is_grey)
    inputs = build_network_inputs(train_set.crops, None, preprocessing, {})
    views = torch.from_numpy(inputs["view"])
    log_span_px = torch.from_numpy(inputs["log_span_px"])
    encoder = DinoEncoder((_SIDE_PX, _SIDE_PX))
    points = _encode_orientations(encoder, views, log_span_px, context)

    folds = train_set.assign_folds(FOLD_COUNT)
    probabilities = torch.zeros(len(folds), len(train_set.classes))
    for fold in np.unique(folds):
        is_in_fold = torch.from_numpy(folds == fold)
        fold_head = _fit_discriminant(points, train_set, ~is_in_fold)
        probabilities[is_in_fold] = fold_head(points[0, is_in_fold]).softmax(1)
    head = _fit_discriminant(points, train_set, torch.ones(len(folds), dtype=torch.bool))

    onnx_path = context.create_subdirectory(FLOAT32_DIRECTORY_NAME) / ONNX_FILE_NAME
    example_views = views[:4].expand(-1, 3, -1, -1).contiguous().numpy()
    export_classifier(_FewShotNetwork(encoder, head), inputs | {"view": example_views}, onnx_path)
    manifest = context.build_manifest(
        train_set,
        recipe="frozen DINOv2-small with a linear discriminant, float32",
        preprocessing=preprocessing,
        stages=[build_stage(onnx_path)],
    )

    embeddings = torch.cat([head.standardise_features(points[0])[:, :-SIZE_COLUMN_COUNT], log_span_px], dim=1)
    raw_predictions = Predictions(probabilities.numpy(), embeddings.numpy(), np.zeros(len(folds)))
    held_out = HeldOutPredictions(raw_predictions, train_set.labels, folds, _describe_folds(train_set, folds))
    model = ClassifierModel(onnx_path.parent, manifest)
    model = calibrate_on_predictions(model, held_out, None, context.config.keep_fraction)
    return TrainingResult(model, cross_validation=_evaluate_out_of_fold(model, train_set, held_out))


def _encode_orientations(encoder: DinoEncoder, views: Tensor, log_span_px: Tensor, context: TrainingContext) -> Tensor:
    """Return features and log sizes, of shape (orientations, images, columns). Orientation 0 is the original."""
    orientation_count = min(max(_MAX_VIEWS // len(views), 1), _MAX_ORIENTATIONS)
    points = []
    for orientation in range(orientation_count):
        progress_label = f"view {orientation + 1} of {orientation_count}"
        encode = partial(_encode_orientation, encoder, views, orientation, progress_label, context.report_progress)
        features = context.load_or_compute(f"turn-{orientation}", encode)["points"]
        points.append(torch.cat([features, log_span_px], dim=1))
    return torch.stack(points)


def _encode_orientation(
    encoder: DinoEncoder, views: Tensor, orientation: int, progress_label: str, report_progress: ProgressCallback
) -> dict[str, Tensor]:
    if orientation >= 2:
        views = views.flip(3)
    return {"points": encoder.encode_in_batches(views.rot90(orientation, [2, 3]), progress_label, report_progress)}


def _fit_discriminant(points: Tensor, train_set: LabelledDataset, row_mask: Tensor) -> _LinearDiscriminant:
    labels = torch.from_numpy(train_set.labels)[row_mask].repeat(len(points))
    return _LinearDiscriminant(points[:, row_mask].flatten(0, 1), labels, len(train_set.classes))


def _describe_folds(train_set: LabelledDataset, folds: Array) -> str:
    run_names = train_set.run_names
    is_by_run = np.array([bool(name) and len(np.unique(folds[run_names == name])) == 1 for name in run_names])
    return f"cross-validated {train_set.describe_split(np.ones(len(folds), bool), is_by_run)}"


def _evaluate_out_of_fold(
    model: ClassifierModel, train_set: LabelledDataset, held_out: HeldOutPredictions
) -> CrossValidation:
    assert model.manifest.trust
    probabilities = apply_temperature(held_out.raw_predictions.probabilities, model.manifest.trust.temperature)
    evaluation = evaluate_predictions(probabilities, train_set.labels, train_set.classes)
    timed_set = train_set.select_rows(np.arange(len(train_set.labels)) < _TIMED_IMAGE_COUNT)
    crops_per_s = evaluate_classifier(model, timed_set).crops_per_s
    return CrossValidation(replace(evaluation, crops_per_s=crops_per_s), held_out.description)
