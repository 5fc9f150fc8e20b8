"""Run a detector on held-out fields, and save each field's detections, so that an interrupted training skips them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.detections import Detections
from meltline_models.detection.detector import Detector
from meltline_models.detection.evaluation import DetectionRun
from meltline_models.detection.manifest import DetectorModel
from meltline_models.training.checkpoints import CheckpointManager

_COLUMN_NAMES = ("boxes", "scores", "class_probabilities")


def detect_with_checkpoints(
    model: DetectorModel,
    fields: Sequence[AnnotatedField],
    checkpoints: CheckpointManager,
    phase_name: str,
    grain_px: float | None = None,
) -> DetectionRun:
    """Return what `DetectionRun.from_fields` does, and report the progress as `phase_name`."""
    checkpoints.report_progress(phase_name, 0, len(fields))
    detector = Detector(model, thread_count=0)
    cache = replace(checkpoints, directory=checkpoints.create_subdirectory("detections"))
    field_detections = []
    for field in fields:
        identity = (model.sha256, field.digest, field.rect, field.extent, field.um_per_px, grain_px)
        checkpoint_name = hashlib.sha256(repr(identity).encode()).hexdigest()
        tensors = cache.load_or_compute(checkpoint_name, partial(_detect_as_tensors, detector, field, grain_px))
        field_detections.append(_restore_detections(tensors))
        checkpoints.report_progress(phase_name, len(field_detections), len(fields))
    return DetectionRun(fields, field_detections, model.manifest.classes, detector.architecture.has_outlines)


def _detect_as_tensors(detector: Detector, field: AnnotatedField, grain_px: float | None) -> dict[str, Tensor]:
    (detections,) = DetectionRun.from_fields(detector, [field], grain_px).detections
    arrays = {name: getattr(detections, name) for name in _COLUMN_NAMES}
    arrays |= {f"outline {row}": outline for row, outline in enumerate(detections.outlines) if outline is not None}
    return {name: torch.from_numpy(np.array(values)) for name, values in arrays.items()}


def _restore_detections(tensors: dict[str, Tensor]) -> Detections:
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    boxes, scores, class_probabilities = (arrays[name] for name in _COLUMN_NAMES)
    return Detections(boxes, scores, class_probabilities, [arrays.get(f"outline {row}") for row in range(len(scores))])
