"""The parameters of a detector's training, and what is derived before it starts: splits, classes and working scale.

A field is an annotated microscope field of view. The working scale is the magnification at which the network runs. The
parent is the existing model that a fine-tuning starts from.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from meltline_core.errors import InputError, ModelError, SettingsError
from meltline_core.geometry import compute_box_diameters
from meltline_core.schema.class_names import RESERVED_CLASSES
from meltline_core.schema.class_naming import ClassNaming
from meltline_core.schema.slides import WorkingScale
from meltline_core.user_message import Setting
from meltline_models.architecture_names import DetectorArchitecture
from meltline_models.detection.architectures import ARCHITECTURE_SPECS
from meltline_models.detection.dataset import AnnotatedField, require_outlines, select_field_split
from meltline_models.detection.manifest import DetectorManifest, DetectorModel
from meltline_models.model_directory import TrainingDataInfo
from meltline_models.training.detectors.export import PLACEHOLDER_MEMBER
from meltline_models.training.detectors.registry import DEFAULT_ARCHITECTURE, NETWORK_CLASSES

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class DetectorTrainingConfig:
    """The parameters of `train_detector`."""

    architecture: DetectorArchitecture | None = None
    """The architecture. None selects the parent's, or the default without a parent."""
    step_count: int | None = None
    """The number of optimiser steps. None selects the architecture's default."""
    use_pretrained: bool = True
    working_um_per_px: float | None = None
    """The pixel size of the working scale. None selects the parent's, or derives one from the median grain size."""
    expert_max_diameter: float | None = None
    """If set, an expert is added for grains below this diameter: in µm, or in pixels if there is no pixel size."""
    target_precision: float | None = None
    """The target precision for the choice of the threshold."""
    seed: int = 0
    credit: str = "not stated"
    licence: str = "not stated"
    threshold: float | None = None
    """A fixed score threshold. None selects one on the validation fields."""
    dataset_names: tuple[str, ...] = ()
    """The names that the lineage records for the training data."""


class FieldSplits(NamedTuple):
    """The fields of each split."""

    train: list[AnnotatedField]
    validation: list[AnnotatedField]
    test: list[AnnotatedField]


def split_fields(
    fields: Sequence[AnnotatedField], external_test_fields: Sequence[AnnotatedField], training_digests: set[int]
) -> FieldSplits:
    """Split `fields`, holding out none of `training_digests`. Raise `InputError` if a split has no grains.

    With `external_test_fields`, the test split of `fields` is used for training too.
    """
    if overlapping_names := [field.name for field in external_test_fields if field.digest in training_digests]:
        raise InputError(
            f"the parent model was trained on {len(overlapping_names):,} validation fields, "
            f"such as {overlapping_names[0]}",
            code="test_set_overlap",
        )
    external_digests = {field.digest for field in external_test_fields}
    fields = [field for field in fields if field.digest not in external_digests]
    splits = FieldSplits(
        train=select_field_split(fields, "train", training_digests),
        validation=select_field_split(fields, "validation", training_digests),
        test=select_field_split(fields, "test", training_digests),
    )
    if external_test_fields:
        splits = splits._replace(train=splits.train + splits.test, test=select_field_split(external_test_fields, "all"))
    if not all(map(_has_grains, splits)):
        message = "at least three fully annotated or checked fields with grains are needed: to train, validate and test"
        if any(field.digest in training_digests for field in fields):
            message += ", and the parent model must not have been trained on the last two"
        raise InputError(message)
    return splits


def build_initial_manifest(
    model_name: str,
    train_fields: Sequence[AnnotatedField],
    config: DetectorTrainingConfig,
    parent: DetectorModel | None,
) -> DetectorManifest:
    """Return the manifest of the untrained model, with placeholders for its members, threshold and recipe."""
    architecture = _resolve_architecture(config, parent)
    spec = ARCHITECTURE_SPECS[architecture]
    if spec.has_outlines:
        require_outlines(train_fields)
    parent_scale = parent.manifest.scale if parent else None
    scale = _choose_working_scale(train_fields, config, parent_scale, NETWORK_CLASSES[architecture].working_grain_px)
    if spec.has_outlines:
        scale = scale.model_copy(update={"longest_px": _measure_longest_side_px(train_fields, scale)})
    is_simulated = all(field.is_simulated for field in train_fields)
    if parent:
        is_simulated = is_simulated and parent.manifest.training_data.simulated
    classes = _list_taxa(train_fields) if spec.has_classes else ()
    naming = parent.manifest.naming if parent else ClassNaming()
    return DetectorManifest(
        name=model_name,
        method=architecture,
        classes=classes,
        **naming.apply_to_classes(classes).manifest_fields,
        scale=scale,
        members=(PLACEHOLDER_MEMBER,),
        threshold=DEFAULT_THRESHOLD,
        training_data=TrainingDataInfo(
            credit=config.credit, licence=config.licence, simulated=is_simulated, images=len(train_fields)
        ),
        recipe="",
    )


def compute_training_digest(
    train_fields: Sequence[AnnotatedField], config: DetectorTrainingConfig, parent: DetectorModel | None
) -> str:
    """Return a hash of the annotations, parent and parameters that affect the weights, to identify checkpoints."""
    hashed_config = replace(config, target_precision=None, threshold=None, credit="", licence="", dataset_names=())
    parent_sha256 = parent.sha256 if parent else None
    field_summaries = [
        (
            field.name,
            field.um_per_px,
            field.is_fully_annotated,
            len(field.negative_boxes),
            field.ignore_regions.tolist(),
            field.annotations.boxes.tolist(),
            field.annotations.class_names.tolist(),
            [float(np.sum(outline)) for outline in field.annotations.outlines if outline is not None],
        )
        for field in train_fields
    ]
    return hashlib.sha256(repr((hashed_config, parent_sha256, field_summaries)).encode()).hexdigest()


def _has_grains(fields: Sequence[AnnotatedField]) -> bool:
    return any(len(field.annotations) > 0 for field in fields)


def _resolve_architecture(config: DetectorTrainingConfig, parent: DetectorModel | None) -> DetectorArchitecture:
    if not parent:
        return config.architecture or DEFAULT_ARCHITECTURE
    if config.architecture not in (None, parent.manifest.method):
        raise ModelError(
            f"{parent.manifest.name} is a {parent.manifest.method} network, "
            f"and cannot become a {config.architecture} one"
        )
    return parent.manifest.method


def _list_taxa(fields: Sequence[AnnotatedField]) -> tuple[str, ...]:
    taxa = tuple(sorted({name for field in fields for name in field.annotations.class_names}))
    for name in taxa:
        if name in RESERVED_CLASSES:
            raise InputError(f"'{name}' is a reserved class name, and is not allowed for a taxon")
    return taxa


def _choose_working_scale(
    train_fields: Sequence[AnnotatedField],
    config: DetectorTrainingConfig,
    parent_scale: WorkingScale | None,
    default_grain_px: float,
) -> WorkingScale:
    """Return the requested scale, or else the parent's, or else one at which the median grain suits the network."""
    names_without_pixel_size = [field.name for field in train_fields if field.um_per_px is None]
    if 0 < len(names_without_pixel_size) < len(train_fields):
        raise InputError(
            t"{names_without_pixel_size[0]} records no pixel size, but others do; give {Setting('um_per_px')}",
            code="missing_pixel_size",
        )
    diameters = [compute_box_diameters(field.annotations.boxes) * (field.um_per_px or 1) for field in train_fields]
    median_diameter = float(np.median(np.concatenate(diameters)))  # In µm, or in pixels without a pixel size.
    grain_px = parent_scale.grain_px if parent_scale else default_grain_px
    if names_without_pixel_size:
        if config.working_um_per_px:
            raise SettingsError(
                t"{Setting('working_um_per_px')} needs the pixel size of the images; give {Setting('um_per_px')}",
                code="missing_pixel_size",
            )
        return WorkingScale(um_per_px=None, grain_px=grain_px, unscaled=round(grain_px / median_diameter, 4))
    if parent_scale and parent_scale.um_per_px and not config.working_um_per_px:
        return parent_scale
    um_per_px = config.working_um_per_px or float(f"{median_diameter / grain_px:.2g}")
    return WorkingScale(um_per_px=um_per_px, grain_px=round(median_diameter / um_per_px, 1))


def _measure_longest_side_px(fields: Sequence[AnnotatedField], scale: WorkingScale) -> float:
    """Return the longest side of any annotated box, at the working scale."""
    sides_px = (
        np.ptp(box.reshape(2, 2), axis=0).max() * scale.compute_scale_factor(field.um_per_px, None)
        for field in fields
        for box in field.annotations.boxes
    )
    return round(float(max(sides_px)), 1)
