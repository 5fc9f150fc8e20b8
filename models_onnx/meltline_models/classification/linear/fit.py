"""Turn labelled embeddings into a model directory: fit, cross-validate, calibrate and save a linear classifier.

The parent is the existing linear classifier that a fit starts from. A digest is a hash of an image's pixels.
"""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.io.atomic_output import check_output_available, open_atomic_output
from meltline_core.types import Array
from meltline_core.user_message import Setting
from meltline_models import DEFAULT_KEEP_FRACTION
from meltline_models.classification.calibration import HeldOutPredictions, fit_calibration
from meltline_models.classification.evaluation import (
    ClassifierEvaluation,
    evaluate_predictions,
    save_split_digests,
    validate_no_overlap,
)
from meltline_models.classification.linear.cross_validation import (
    HeadTrainer,
    HeldOutResults,
    cross_validate_head,
    predict_held_out,
)
from meltline_models.classification.linear.examples import MIN_LABELS_PER_CLASS, LabelledEmbeddings
from meltline_models.classification.linear.head import LinearHead
from meltline_models.classification.linear.measurements import MeasurementModel
from meltline_models.classification.linear.notes import describe_label_limits, describe_run_limits
from meltline_models.classification.linear.parent import (
    build_parent_prior,
    compute_parent_macro_f1,
    is_in_parent_training_set,
)
from meltline_models.classification.linear.reference import LinearReference
from meltline_models.classification.manifest import HEAD_FILE_NAME, ClassifierCalibration, ClassifierModel, LinearSpec
from meltline_models.classification.model_card import write_manifest_and_card
from meltline_models.classification.predictions import Predictions, apply_temperature, compute_calibrated_novelty
from meltline_models.classification.training_config import ModelMetadata
from meltline_models.encoding.manifest import EncoderSpec
from meltline_models.lineage import extend_lineage
from meltline_models.model_directory import compute_file_sha256, copy_licence_files
from meltline_models.splits import EXTERNAL_SET_DESCRIPTION

_MIN_SCORED_COUNT = 2 * MIN_LABELS_PER_CLASS
_MAX_UNLABELLED_COUNT = 10_000
_MIN_UNLABELLED_COUNT = 30


@dataclass(frozen=True)
class LinearFitConfig:
    """The parameters of `fit_linear_classifier`."""

    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    keep_fraction: float = DEFAULT_KEEP_FRACTION
    """The fraction of held-out particles that the model does not label `unknown`."""
    parent: ClassifierModel | None = None
    """A linear classifier on the same encoder, whose head is the prior for the classes that both have."""
    dataset_names: tuple[str, ...] = ()
    """The names that the lineage records for the training data."""
    sample_noun: str = "sample"
    """What the description of the cross-validation calls a sample."""
    reserved_test_digests: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    """The digests of images that the caller withheld, which the model records as test images."""
    penalty_factor: float = 1.0
    """The factor on the regularisation. A large one helps a head that is fitted on rendered images with real ones."""
    held_out_description: str = EXTERNAL_SET_DESCRIPTION
    notes: tuple[str, ...] = ()
    """Sentences on the model's limits, for its manifest."""
    card_appendix: str = ""
    """Markdown for the end of the model card."""


@dataclass(frozen=True)
class LinearFit:
    """A saved linear classifier, and its scores on particles that were held out."""

    model: ClassifierModel
    evaluation: ClassifierEvaluation


def fit_linear_classifier(
    examples: LabelledEmbeddings,
    encoder: EncoderSpec,
    encoder_directory: Path,
    output_directory: Path,
    config: LinearFitConfig | None = None,
    held_out: LabelledEmbeddings | None = None,
    unlabelled: Array | None = None,
) -> LinearFit:
    """Fit a head on all `examples`, and save it in `output_directory` with a copy of the encoder's files.

    The head is scored and calibrated on `held_out`, whose labels index the same classes, or else by cross-validation.
    `unlabelled` has the embeddings of random particles that it will label. They keep `unknown` from taking most of them
    when the labelled ones are very alike, and the manifest's notes then name the classes that seem overcounted.
    """
    config = config or LinearFitConfig()
    check_output_available(output_directory)
    examples = examples.select_rows(examples.embeddings.any(axis=1))
    examples.validate_for_fitting()
    unlabelled = _sample_unlabelled(unlabelled)
    parent = config.parent
    metadata = config.metadata
    if parent:
        metadata = metadata.with_naming(metadata.resolve_naming(examples.classes, parent))
    prior = build_parent_prior(parent, encoder, examples.classes) if parent else None
    measurement_model = MeasurementModel.from_examples(examples)
    trainer = HeadTrainer(examples, measurement_model.compute_measurements(examples), prior, config.penalty_factor)
    weights, reference = trainer.fit_head(slice(None))
    if held_out:
        held_out = held_out.select_rows(held_out.embeddings.any(axis=1))
        if parent:
            validate_no_overlap(is_in_parent_training_set(parent, held_out))
        measurements = measurement_model.compute_measurements(held_out)
        probabilities, distances = predict_held_out(weights, reference, held_out.embeddings, measurements)
        results = HeldOutResults(held_out, probabilities, distances, config.held_out_description)
    else:
        results = cross_validate_head(trainer, _select_scored_examples(examples, parent), config.sample_noun)

    with open_atomic_output(output_directory) as directory:
        directory.mkdir()
        for file_name in encoder.checksums:
            shutil.copyfile(encoder_directory / file_name, directory / file_name)
        copy_licence_files(encoder_directory, directory)
        measurement_model.add_imputation(weights).save(directory / HEAD_FILE_NAME)
        calibration, evaluation = _calibrate_head(results, reference, directory, config.keep_fraction, unlabelled)
        manifest = metadata.build_manifest(
            examples.classes,
            um_per_px=examples.um_per_px,
            is_simulated=examples.is_simulated,
            image_count=len(examples.labels),
            parent=parent,
            name=directory.name,
            recipe=f"a linear head on {encoder.name}",
            features=measurement_model.scaling,
            linear=LinearSpec(encoder=encoder, head_sha256=compute_file_sha256(directory / HEAD_FILE_NAME)),
            trust=calibration,
        )
        model = ClassifierModel(directory, manifest)
        model = model.with_manifest_fields(notes=(*config.notes, *_list_notes(model, examples, unlabelled)))
        model = _add_lineage(model, config, results, evaluation)
        write_manifest_and_card(model, evaluation, results.description, config.card_appendix)
        _save_digests(directory, examples, held_out, config)
    return LinearFit(ClassifierModel.open(output_directory.resolve()), evaluation)


def _sample_unlabelled(embeddings: Array | None) -> Array | None:
    """Return evenly spaced rows that have pixels; None if they are too few to describe a run."""
    if embeddings is None:
        return None
    embeddings = embeddings[:: len(embeddings) // _MAX_UNLABELLED_COUNT + 1]
    embeddings = embeddings[embeddings.any(axis=1)]
    return embeddings if len(embeddings) >= _MIN_UNLABELLED_COUNT else None


def _select_scored_examples(examples: LabelledEmbeddings, parent: ClassifierModel | None) -> Array:
    """Return the mask of the examples that can be held out. The prior would leak the labels that `parent` knows."""
    if parent is None:
        return np.ones(len(examples.labels), bool)
    is_scored = ~is_in_parent_training_set(parent, examples)
    if is_scored.sum() < _MIN_SCORED_COUNT:
        raise InputError(
            t"the parent model was trained on nearly all of these images, so only {is_scored.sum()} are left for "
            t"testing; give at least {_MIN_SCORED_COUNT} new ones, or omit {Setting('from')}",
            code="no_new_images",
        )
    return is_scored


def _calibrate_head(
    results: HeldOutResults, reference: LinearReference, directory: Path, keep_fraction: float, unlabelled: Array | None
) -> tuple[ClassifierCalibration, ClassifierEvaluation]:
    """Save the novelty reference, and return the calibration and the scores on `results`."""
    labels = results.examples.labels
    classes = results.examples.classes
    predicted_labels = results.probabilities.argmax(axis=1)
    reference = reference.fit_class_offsets(results.distances, predicted_labels)
    distances = results.distances - reference.class_offsets[predicted_labels]
    min_unknown_distance = -np.inf if unlabelled is None else reference.compute_spread(unlabelled)
    raw_predictions = Predictions(results.probabilities, results.examples.embeddings, np.zeros(len(labels)))
    held_out = HeldOutPredictions(raw_predictions, labels, np.zeros(len(labels), int), results.description)
    calibration = fit_calibration(held_out, distances, reference, directory, keep_fraction, min_unknown_distance)
    lacks_class = len(np.unique(labels)) < len(classes)
    if results.examples.has_selection_bias or lacks_class:
        calibration = calibration.without_outcomes()

    assert calibration.novelty
    probabilities = apply_temperature(results.probabilities, calibration.temperature)
    is_unknown = compute_calibrated_novelty(distances, probabilities, calibration.novelty) > keep_fraction
    evaluation = evaluate_predictions(probabilities, labels, classes)
    return calibration, replace(evaluation, unknown_share=float(is_unknown.mean()))


def _list_notes(model: ClassifierModel, examples: LabelledEmbeddings, unlabelled: Array | None) -> list[str]:
    manifest = model.manifest
    notes = describe_label_limits(examples, uses_measurements=bool(manifest.features))
    if unlabelled is not None:
        assert manifest.novelty
        class_names = [manifest.naming.get_display_name(name) for name in manifest.classes]
        predictions = LinearHead(model)(unlabelled)
        notes += describe_run_limits(class_names, predictions, examples.class_priors, manifest.novelty.unknown_above)
    return notes


def _add_lineage(
    model: ClassifierModel, config: LinearFitConfig, results: HeldOutResults, evaluation: ClassifierEvaluation
) -> ClassifierModel:
    if config.parent is None:
        return model
    lineage = extend_lineage(
        config.parent,
        config.dataset_names,
        metric_name="macro F1",
        test_set_description=f"{evaluation.images:,} images {results.description}",
        parent_score=compute_parent_macro_f1(config.parent, results.examples),
        score=evaluation.macro_f1,
    )
    return model.with_manifest_fields(lineage=lineage)


def _save_digests(
    directory: Path, examples: LabelledEmbeddings, held_out: LabelledEmbeddings | None, config: LinearFitConfig
) -> None:
    training_digests = examples.embedding_digests if examples.digests is None else examples.digests
    digests_by_split = {"train": training_digests, "test": config.reserved_test_digests}
    if held_out and held_out.digests is not None:
        digests_by_split["test"] = np.concatenate([config.reserved_test_digests, held_out.digests])
    save_split_digests(directory, digests_by_split, config.parent)
