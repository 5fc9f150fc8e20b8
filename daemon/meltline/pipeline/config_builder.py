"""Builds the checked configuration of a run from the user's inputs, models and settings."""

import logging
from collections.abc import Sequence
from pathlib import Path

from meltline.pipeline.modalities import MODALITIES
from meltline.pipeline.preflight import (
    check_first_work,
    check_model_applicable,
    check_output_path,
    check_slide_settings,
)
from meltline.pipeline.version_check import list_model_locations
from meltline.processes.process_config import ProcessConfig
from meltline_core.errors import InputError
from meltline_core.schema.calibrations import read_calibrations
from meltline_core.settings.pipeline import ResultSettings, Settings
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.detection.manifest import LEGACY_IMPORT_WARNING, DetectorModel
from meltline_models.model_set import ModelSet
from meltline_results.model_cards import DetectorCard, ModelCard
from meltline_results.run_config import RunConfig, select_modality_name
from meltline_results.sample_sheet import read_sample_sheet
from meltline_results.storage.run_paths import RunPaths

_logger = logging.getLogger(__name__)


def build_process_config(
    inputs: Sequence[Path],
    output_path: Path,
    model_set: ModelSet,
    settings: Settings,
    sample_sheet_path: Path | None,
    is_live: bool,
    calibration_paths: Sequence[Path] = (),
) -> ProcessConfig:
    """Run all preflight checks, and return the configuration that the pipeline's processes start with."""
    if not inputs:
        raise InputError("no input was given")
    classifier = model_set.combined_classifier
    if classifier and classifier.manifest.cloud:
        settings = settings.with_overrides(slides={"in_3d": True})
    modality = MODALITIES[
        select_modality_name(has_detector=model_set.detector is not None, in_3d=settings.slides.in_3d)
    ]
    for path in inputs:
        modality.check_input_path(path, is_live)
        check_model_applicable(classifier, path)
    check_output_path(output_path)
    resolved_inputs = tuple(dict.fromkeys(map(_resolve_input_path, inputs)))
    run_config = build_run_config(resolved_inputs, model_set, settings, sample_sheet_path)
    run_config = run_config.with_calibrations(read_calibrations(calibration_paths))
    is_resumed = output_path.exists() or RunPaths(output_path).journal_path.exists()
    check_first_work(run_config, model_set, is_new_batch_run=not (is_live or is_resumed))
    return ProcessConfig(
        job=run_config, output=str(output_path.resolve()), model_folders=list_model_locations(model_set), live=is_live
    )


def build_run_config(
    inputs: tuple[str, ...], model_set: ModelSet, settings: Settings, sample_sheet_path: Path | None = None
) -> RunConfig:
    """Return the configuration that a run file stores. The `inputs` are not checked."""
    check_slide_settings(settings.slides, model_set)
    detector = model_set.detector
    if detector and detector.manifest.is_legacy_import:
        _logger.warning("%s %s", detector.manifest.name, LEGACY_IMPORT_WARNING)
    model_card = None
    if model_set.classifier:
        model_card = build_classifier_card(model_set)
    elif detector and detector.manifest.classes:
        model_card = _build_model_card(detector, detector.sha256, classes=detector.manifest.classes)
    # The result settings are added by `apply_result_settings`, which checks their class names against the model.
    run_config = RunConfig(
        inputs=inputs,
        model=model_card,
        detector=_build_detector_card(model_set),
        settings=settings.model_copy(update={"results": ResultSettings()}),
    )
    sample_sheet = read_sample_sheet(sample_sheet_path) if sample_sheet_path else ()
    return run_config.apply_result_settings(settings.results, sample_sheet)


def build_classifier_card(model_set: ModelSet) -> ModelCard:
    """Return what a run file stores about the classifier of `model_set`, and about its quality model if it has one."""
    classifier = model_set.combined_classifier
    assert classifier
    manifest = classifier.manifest
    combined_sha256 = "+".join(model.sha256 for model in (model_set.quality, model_set.classifier) if model)
    encoder_fields = {"encoder_sha256": manifest.linear.encoder.sha256} if manifest.linear else {}
    return _build_model_card(
        classifier,
        combined_sha256,
        outcomes=manifest.trust.outcomes if manifest.trust else None,
        has_unknown=manifest.novelty is not None,
        embedding_size=manifest.novelty.dimensions if manifest.novelty else 0,
        **encoder_fields,
        **manifest.model_dump(include={"classes", "um_per_px_range", "density_g_cm3", "validated"}),
    )


def _resolve_input_path(path: Path) -> str:
    """Return `path` as an absolute path. A link to a file is kept, because its sidecar files are next to the link."""
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def _build_model_card(model: ClassifierModel | DetectorModel, sha256: str, **card_fields: object) -> ModelCard:
    """Return the description of `model` that a run file stores, extended by `card_fields`."""
    identity_fields = {
        "name": model.manifest.name,
        "sha256": sha256,
        "folder": "" if model.is_shipped else str(model.directory),
    }
    training_fields = model.manifest.training_data.model_dump(include={"credit", "licence", "simulated"})
    naming_fields = model.manifest.model_dump(include={"display_names", "groups"}, exclude_defaults=True)
    return ModelCard.model_validate(identity_fields | training_fields | naming_fields | card_fields)


def _build_detector_card(model_set: ModelSet) -> DetectorCard | None:
    detector = model_set.detector
    if detector is None:
        return None
    outliner = model_set.outliner
    return DetectorCard(
        sha256=detector.sha256,
        outliner=outliner.manifest.name if outliner else "",
        outliner_sha256=outliner.sha256 if outliner else "",
        **detector.manifest.model_dump(include={"name", "scale", "threshold"}),
        **detector.manifest.training_data.model_dump(include={"credit", "licence"}),
    )
