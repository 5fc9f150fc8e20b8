"""Turn trained weights into the model directory of `pollen-detector`, with calibrated scores and a threshold."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meltline_core.errors import ModelError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.schema.slides import WorkingScale
from meltline_core.types import ProgressCallback
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.evaluation import DetectionRun
from meltline_models.detection.manifest import DetectorManifest, DetectorModel
from meltline_models.detection.model_card import format_detector_card
from meltline_models.model_directory import CARD_FILE_NAME, TrainingDataInfo
from meltline_models.training.checkpoints import CheckpointManager
from meltline_models.training.detectors.detection_cache import detect_with_checkpoints
from meltline_models.training.detectors.export import GENERAL_MEMBER_FILE_NAME, PLACEHOLDER_MEMBER, export_member
from meltline_models.training.detectors.registry import build_detector_network
from meltline_models.training.detectors.score_calibration import calibrate_detector
from meltline_models.training.detectors.training_config import DEFAULT_THRESHOLD, DetectorTrainingConfig
from meltline_models.training.weights import load_weights, save_weights
from recipes.pollen.composition import WORKING_UM_PER_PX
from recipes.pollen.library import ObjectLibrary
from recipes.pollen.quantisation import quantise_member
from recipes.pollen.training import GRAIN_PX, TrainingPlan

_TARGET_RECALL = 0.95
_CREDIT = (
    "Fields composed of drawn objects, and of real grains, debris and backgrounds from "
    "Durand et al. 2024 (doi:10.1371/journal.pone.0302424), Bazenova 2026 (doi:10.5281/zenodo.20549576), "
    "Ola Olsson and Northern European Palynology, Decrop et al., LifeWatch (doi:10.5281/zenodo.10554845), "
    "Benet et al., VolcAshDB (doi:10.1038/s41597-025-04942-9) and ShameeraC (EEE4022S_JetsonPlanktoScope)"
)
_LICENCE = (
    "CC BY 4.0; Apache 2.0 for Olsson's stacks and timm's ImageNet weights; "
    "MIT, Copyright (c) 2024 NEPAL, for the NEPal library; CC BY-SA 4.0 for ShameeraC's backgrounds"
)
_DEVELOPMENT_SET_DESCRIPTION = "fields composed of real Pollen13K grains, which also set the threshold"


def write_detector(
    weights_directory: Path,
    step_count: int,
    plan: TrainingPlan,
    library: ObjectLibrary,
    development_fields: Sequence[AnnotatedField],
    output_directory: Path,
    report_progress: ProgressCallback,
) -> None:
    """Write the model directory. Its threshold is the highest that finds `_TARGET_RECALL` of the development grains."""
    manifest = _build_manifest(step_count, plan)
    network = build_detector_network(manifest, pretrained=False)
    load_weights(network, weights_directory)
    with open_atomic_output(output_directory) as directory, tempfile.TemporaryDirectory() as checkpoint_directory:
        directory.mkdir()
        save_weights(network, directory)
        member = export_member(network, manifest, directory / GENERAL_MEMBER_FILE_NAME)
        member = quantise_member(member, directory, library)
        checkpoints = CheckpointManager(Path(checkpoint_directory), 0, report_progress)
        config = DetectorTrainingConfig(threshold=DEFAULT_THRESHOLD)
        model = DetectorModel(directory, manifest)
        model = calibrate_detector(model, [member], development_fields, config, checkpoints)
        detection_run = detect_with_checkpoints(model, development_fields, checkpoints, "development fields")
        evaluation = detection_run.compute_evaluation(_select_threshold(detection_run))
        scores = evaluation.summarise_scores(_DEVELOPMENT_SET_DESCRIPTION)
        manifest = model.with_manifest_fields(threshold=evaluation.threshold, scores=scores).manifest
        manifest.save(directory)
        card = format_detector_card(manifest, evaluation, _DEVELOPMENT_SET_DESCRIPTION)
        (directory / CARD_FILE_NAME).write_text(card, encoding="utf-8")


def _build_manifest(step_count: int, plan: TrainingPlan) -> DetectorManifest:
    field_count = step_count * plan.new_fields_per_step
    return DetectorManifest(
        name="pollen-detector",
        method="fast",
        scale=WorkingScale(um_per_px=WORKING_UM_PER_PX, grain_px=GRAIN_PX),
        members=(PLACEHOLDER_MEMBER,),
        threshold=DEFAULT_THRESHOLD,
        training_data=TrainingDataInfo(credit=_CREDIT, licence=_LICENCE, simulated=True, images=field_count),
        recipe=(
            f"the fast network, {step_count:,} steps of {plan.batch_size} fields, "
            "from the weights of version 0.3.0, in int8"
        ),
    )


def _select_threshold(detection_run: DetectionRun) -> float:
    curve = detection_run.compute_precision_recall_curve()
    sufficient_indices = np.flatnonzero(curve.recall >= _TARGET_RECALL)
    if not len(sufficient_indices):
        raise ModelError(f"the detector finds under {_TARGET_RECALL:.0%} of the development grains at any threshold")
    return float(f"{curve.thresholds[sufficient_indices[0]]:.2g}")
