"""Calibrate a trained detector's scores as probabilities, and choose its threshold, on the validation fields.

A field is an annotated microscope field of view, and a member is one network of the detector's ensemble. Platt scaling
maps a score s to sigmoid(slope * logit(s) + offset).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from meltline_core.types import Array
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.detector import apply_platt_scaling, compute_logits
from meltline_models.detection.evaluation import MATCH_IOU, DetectionRun
from meltline_models.detection.manifest import DetectorModel, EnsembleMember
from meltline_models.training.checkpoints import CheckpointManager
from meltline_models.training.detectors.detection_cache import detect_with_checkpoints
from meltline_models.training.detectors.training_config import DEFAULT_THRESHOLD, DetectorTrainingConfig

_F_BETA = 2
"""Recall has more weight than precision: a classifier or a reviewer can reject a false positive, but a miss is lost."""
_MIN_THRESHOLD = 0.001
_MAX_THRESHOLD = 0.999
_SLOPE_BOUNDS = (0.05, 20)
_OFFSET_BOUNDS = (-40, 40)


def calibrate_detector(
    model: DetectorModel,
    members: list[EnsembleMember],
    validation_fields: Sequence[AnnotatedField],
    config: DetectorTrainingConfig,
    checkpoints: CheckpointManager,
) -> DetectorModel:
    """Return `model` with `members`, each Platt-scaled so that their scores are comparable, and with a threshold."""

    def run_members(*selected_members: EnsembleMember) -> DetectionRun:
        phase_name = f"validation fields, by {' and '.join(member.file for member in selected_members)}"
        selected_model = model.with_manifest_fields(members=selected_members)
        return detect_with_checkpoints(selected_model, validation_fields, checkpoints, phase_name)

    member_runs = [run_members(member) for member in members]
    calibrated_members = [_calibrate_member(member, run) for member, run in zip(members, member_runs, strict=True)]
    if len(members) == 1:
        calibrated_run = _rescale_scores(member_runs[0], calibrated_members[0])
    else:
        calibrated_run = run_members(*calibrated_members)
    threshold = config.threshold or _choose_threshold(calibrated_run, config.target_precision)
    rounded_threshold = float(f"{threshold:.3g}")
    return model.with_manifest_fields(
        members=tuple(calibrated_members), threshold=float(np.clip(rounded_threshold, _MIN_THRESHOLD, _MAX_THRESHOLD))
    )


def _calibrate_member(member: EnsembleMember, detection_run: DetectionRun) -> EnsembleMember:
    scored = detection_run.collect_scored_detections(MATCH_IOU)
    slope, offset = _fit_platt_scaling(scored.scores, scored.grain_indices >= 0)
    return member.model_copy(update={"slope": slope, "offset": offset})


def _rescale_scores(detection_run: DetectionRun, member: EnsembleMember) -> DetectionRun:
    rescaled_detections = [
        replace(detections, scores=apply_platt_scaling(detections.scores, member.slope, member.offset))
        for detections in detection_run.detections
    ]
    return replace(detection_run, detections=rescaled_detections)


def _choose_threshold(detection_run: DetectionRun, target_precision: float | None) -> float:
    """Return the threshold that reaches `target_precision` if there is one, or else that with the best F2 score."""
    operating_point = detection_run.find_operating_point(target_precision) if target_precision else None
    if operating_point:
        return operating_point.threshold
    thresholds, precision, recall = detection_run.compute_precision_recall_curve()
    unnormalised_f_scores = precision * recall / np.maximum(_F_BETA**2 * precision + recall, 1e-12)
    if not unnormalised_f_scores.any():
        return DEFAULT_THRESHOLD
    # With few fields there is a wide gap below the lowest accepted score, so use the middle of that gap.
    best_index = int(unnormalised_f_scores.argmax())
    return float(np.r_[thresholds, 0][best_index : best_index + 2].mean())


def _fit_platt_scaling(scores: Array, is_true_positive: Array) -> tuple[float, float]:
    """Return the slope and offset, which are the identity unless there are both true and false positives."""
    positive_count = is_true_positive.sum()
    negative_count = (~is_true_positive).sum()
    if not (positive_count and negative_count):
        return 1.0, 0.0
    # Platt's smoothed targets keep the slope finite where the scores separate perfectly.
    targets = np.where(is_true_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    raw_logits = compute_logits(scores)

    def compute_cross_entropy(parameters: Array) -> float:
        logits = parameters[0] * raw_logits + parameters[1]
        return float(np.mean(np.logaddexp(0, logits) - targets * logits))

    slope, offset = minimize(compute_cross_entropy, [1.0, 0.0], bounds=[_SLOPE_BOUNDS, _OFFSET_BOUNDS]).x
    return round(float(slope), 4), round(float(offset), 4)
