"""Turn annotated fields into a model directory: train a detector and optionally an expert for small grains.

A field is a microscope field of view whose grains are annotated. The expert is a second network: a copy of the general
one that is fine-tuned on small grains only.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from meltline_core.errors import InputError
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.types import ProgressCallback
from meltline_models.detection.architectures import get_architecture_spec
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.manifest import DetectorManifest, DetectorModel
from meltline_models.detection.model_card import format_detector_card
from meltline_models.lineage import extend_lineage
from meltline_models.model_directory import CARD_FILE_NAME, TRAINING_DIGESTS_FILE_NAME
from meltline_models.splits import EXTERNAL_SET_DESCRIPTION
from meltline_models.training.checkpoints import (
    CheckpointManager,
    create_checkpoint_directory,
    remove_checkpoint_directories,
)
from meltline_models.training.detectors.detection_cache import detect_with_checkpoints
from meltline_models.training.detectors.export import GENERAL_MEMBER_FILE_NAME, export_member
from meltline_models.training.detectors.network import DetectorNetwork
from meltline_models.training.detectors.registry import build_detector_network
from meltline_models.training.detectors.sampler import BatchSampler
from meltline_models.training.detectors.score_calibration import calibrate_detector
from meltline_models.training.detectors.training_config import (
    DetectorTrainingConfig,
    build_initial_manifest,
    compute_training_digest,
    split_fields,
)
from meltline_models.training.device import DEVICE
from meltline_models.training.weights import load_weights, save_weights

SAVE_INTERVAL_S = 15
"""With steps of up to 15 s, an interruption loses at most 30 s of training."""
_WARM_UP_FRACTION = 0.03
_DECAY_SLOPE = 1.5
"""The learning rate decays linearly to 0 over the last two thirds of the steps."""
_FINE_TUNING_RATE_FACTOR = 0.4
_FINE_TUNING_STEP_DIVISOR = 3
_EXPERT_FILE_NAME = "expert.onnx"
_EXPERT_STEP_FRACTION = 0.25
_EXPERT_DIAMETER_FACTOR = 1.25
"""The expert's detections are kept up to this multiple of the largest diameter that it was trained on."""
_MIN_SMALL_GRAIN_COUNT = 10


class _DetectorTrainer:
    """A `Trainer` whose epoch is one optimiser step on a random batch, so that it can be saved after any step."""

    def __init__(
        self,
        network: DetectorNetwork,
        sampler: BatchSampler,
        rate_factor: float,
        max_diameter_px: float | None,
    ) -> None:
        self.networks: DetectorNetwork = network
        network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimisers = network.create_optimisers()
        self._sampler = sampler
        self._rate_factor = rate_factor
        self._max_diameter_px = max_diameter_px

    def train_epoch(self, step: int, step_count: int) -> None:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        batch = self._sampler.sample_batch(rng, self.networks.batch_size, self._max_diameter_px)
        self.networks.zero_grad()
        self.networks.compute_loss(batch).backward()
        rate_factor = compute_rate_factor((step + 0.5) / step_count) * self._rate_factor
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate_factor
            optimiser.step()


def compute_rate_factor(progress: float) -> float:
    """Return the learning rate relative to its peak, after the fraction `progress` of a training."""
    return min(progress / _WARM_UP_FRACTION, 1, _DECAY_SLOPE * (1 - progress))


def train_detector(
    fields: Sequence[AnnotatedField],
    output_directory: Path,
    config: DetectorTrainingConfig,
    parent: DetectorModel | None,
    report_progress: ProgressCallback,
    external_test_fields: Sequence[AnnotatedField] = (),
) -> DetectorModel:
    """Train a detector and save it in `output_directory`. An interrupted training resumes from its checkpoints.

    `parent` is the model to fine-tune. `external_test_fields` replace the test split of `fields`.
    """
    inherited_digests = parent.training_digests if parent else set()
    with _report_phase("splitting the fields", report_progress):
        splits = split_fields(fields, external_test_fields, inherited_digests)
        training_digests = inherited_digests | {field.digest for field in splits.train}
    manifest = build_initial_manifest(output_directory.resolve().name, splits.train, config, parent)
    scale_factors = [manifest.scale.compute_scale_factor(field.um_per_px, None) for field in splits.train]
    sampler = BatchSampler(splits.train, scale_factors, get_architecture_spec(manifest), manifest.classes)
    expert_diameter_px = None
    if config.expert_max_diameter:
        expert_diameter_px = config.expert_max_diameter * scale_factors[0] / (splits.train[0].um_per_px or 1)
        _validate_small_grain_count(sampler, expert_diameter_px)

    digest = compute_training_digest(splits.train, config, parent)
    checkpoints = CheckpointManager(create_checkpoint_directory(output_directory, digest), config.seed, report_progress)
    checkpoints.set_seed()
    with _report_phase("loading the initial weights", report_progress):
        network = _initialise_network(manifest, config, parent)
    step_count = _resolve_step_count(network, config, parent)
    trainer = _DetectorTrainer(network, sampler, _FINE_TUNING_RATE_FACTOR if parent else 1, None)
    checkpoints.run_training(trainer, step_count, "general-steps", "steps", SAVE_INTERVAL_S)

    with open_atomic_output(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        save_weights(network, temporary_directory)
        np.save(temporary_directory / TRAINING_DIGESTS_FILE_NAME, np.array(sorted(training_digests), np.int64))
        with _report_phase("export", report_progress):
            members = [export_member(network, manifest, temporary_directory / GENERAL_MEMBER_FILE_NAME)]
        if expert_diameter_px:
            expert = _train_expert(network, sampler, step_count, expert_diameter_px, checkpoints)
            with _report_phase("export of the expert", report_progress):
                member = export_member(expert, manifest, temporary_directory / _EXPERT_FILE_NAME)
            members.append(member.model_copy(update={"below_px": expert_diameter_px * _EXPERT_DIAMETER_FACTOR}))
        recipe = _describe_training(manifest, step_count, parent, has_expert=len(members) > 1)
        model = DetectorModel(temporary_directory, manifest).with_manifest_fields(recipe=recipe)
        model = calibrate_detector(model, members, splits.validation, config, checkpoints)
        description = _describe_test_set(splits.test, is_external=bool(external_test_fields))
        _evaluate_and_save(model, splits.test, description, config, parent, checkpoints)
    remove_checkpoint_directories(output_directory)
    return DetectorModel.open(output_directory.resolve())


@contextlib.contextmanager
def _report_phase(phase_name: str, report_progress: ProgressCallback) -> Iterator[None]:
    """Report the start and the end of a phase that has no countable parts."""
    report_progress(phase_name, 0, 1)
    yield
    report_progress(phase_name, 1, 1)


def _validate_small_grain_count(sampler: BatchSampler, max_diameter_px: float) -> None:
    grain_count = sampler.count_grains_per_field(max_diameter_px).sum()
    if grain_count < _MIN_SMALL_GRAIN_COUNT:
        raise InputError(
            f"an expert needs {_MIN_SMALL_GRAIN_COUNT} small grains in the training set, and there are {grain_count}"
        )


def _initialise_network(
    manifest: DetectorManifest, config: DetectorTrainingConfig, parent: DetectorModel | None
) -> DetectorNetwork:
    network = build_detector_network(manifest, config.use_pretrained and not parent)
    if parent:
        reinitialised_layers = [] if parent.manifest.classes == manifest.classes else ["cls_logits"]
        load_weights(network, parent.directory, reinitialised_layers)
    return network


def _resolve_step_count(network: DetectorNetwork, config: DetectorTrainingConfig, parent: DetectorModel | None) -> int:
    if config.step_count is not None:
        return config.step_count
    if parent:
        return network.default_step_count // _FINE_TUNING_STEP_DIVISOR
    return network.default_step_count


def _train_expert(
    general_network: DetectorNetwork,
    sampler: BatchSampler,
    general_step_count: int,
    max_diameter_px: float,
    checkpoints: CheckpointManager,
) -> DetectorNetwork:
    """Return a copy of `general_network` that is fine-tuned on the grains below `max_diameter_px`."""
    expert = copy.deepcopy(general_network)
    step_count = round((general_step_count or expert.default_step_count) * _EXPERT_STEP_FRACTION)
    trainer = _DetectorTrainer(expert, sampler, _FINE_TUNING_RATE_FACTOR, max_diameter_px)
    checkpoints.run_training(trainer, step_count, "expert-steps", "steps of the expert", SAVE_INTERVAL_S)
    return expert


def _describe_training(
    manifest: DetectorManifest, step_count: int, parent: DetectorModel | None, has_expert: bool
) -> str:
    description = f"the {manifest.method} network, {step_count:,} steps"
    if parent:
        description += f", from {parent.manifest.name}"
    if has_expert:
        description += ", with an expert"
    return description


def _describe_test_set(test_fields: Sequence[AnnotatedField], is_external: bool) -> str:
    description = f"fields {EXTERNAL_SET_DESCRIPTION}" if is_external else "fields that were held out"
    if all(field.is_simulated for field in test_fields):
        description += ", all simulated"
    return description


def _evaluate_and_save(
    model: DetectorModel,
    test_fields: Sequence[AnnotatedField],
    test_set_description: str,
    config: DetectorTrainingConfig,
    parent: DetectorModel | None,
    checkpoints: CheckpointManager,
) -> None:
    detection_run = detect_with_checkpoints(model, test_fields, checkpoints, "test fields")
    evaluation = detection_run.compute_evaluation(model.manifest.threshold)
    if parent:
        lineage = extend_lineage(
            parent,
            config.dataset_names,
            metric_name="AP",
            test_set_description=f"{evaluation.fields:,} {test_set_description}",
            parent_score=_evaluate_parent(parent, model.manifest, test_fields, checkpoints),
            score=evaluation.map,
        )
        model = model.with_manifest_fields(lineage=lineage)
    scores = evaluation.summarise_scores(test_set_description)
    manifest = model.with_manifest_fields(scores=scores).manifest
    manifest.save(model.directory)
    card = format_detector_card(manifest, evaluation, test_set_description)
    (model.directory / CARD_FILE_NAME).write_text(card, encoding="utf-8")


def _evaluate_parent(
    parent: DetectorModel,
    child_manifest: DetectorManifest,
    test_fields: Sequence[AnnotatedField],
    checkpoints: CheckpointManager,
) -> float:
    """Return the parent's average precision. On fields without a pixel size, it is given their median grain size."""
    child_scale = child_manifest.scale
    grain_px = None
    if parent.manifest.scale.um_per_px and not child_scale.um_per_px:
        grain_px = child_scale.grain_px / child_scale.unscaled
    detection_run = detect_with_checkpoints(parent, test_fields, checkpoints, "test fields, by the parent", grain_px)
    return detection_run.compute_average_precision()
