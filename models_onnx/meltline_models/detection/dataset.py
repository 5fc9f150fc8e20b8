"""Annotated fields of view, and their deterministic split into training, validation and test sets."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meltline_core.errors import InputError
from meltline_core.geometry import Rect, compute_box_diameters
from meltline_core.hashing import compute_stable_hash
from meltline_core.schema.annotations import Annotations
from meltline_core.schema.slides import FocalStack
from meltline_core.types import Array
from meltline_models.splits import SplitName

_SPLIT_HASH_RANGES = {"test": (0.0, 0.2), "validation": (0.2, 0.35)}
"""The range of a field's name hash, from 0 to 1, that selects each held-out split."""
_HASH_MODULUS = 1_000_003
_MAX_HELD_OUT_FIELDS = 150
_DIGEST_PATCH_SIDE_PX = 64
_ROBOFLOW_COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}")
"""Roboflow's augmented copies of an image differ only in this part of their names, and must be in the same split."""


@dataclass(frozen=True)
class AnnotatedField:
    """A region of a focal stack with ground-truth annotations. Coordinates are in the stack's pixels."""

    name: str
    open_stack: Callable[[], FocalStack]
    rect: Rect
    """The region that was annotated."""
    extent: Rect
    """The region of the stack that can be read."""
    um_per_px: float | None
    annotations: Annotations
    is_simulated: bool = False
    is_fully_annotated: bool = True
    """If false, only the pixels inside `annotations` and `negative_boxes` have ground truth."""
    negative_boxes: Array = dataclasses.field(default_factory=lambda: np.empty((0, 4)))
    """Boxes that contain no grain, as (n, 4) rows of left, top, right and bottom."""
    ignore_regions: Array = dataclasses.field(default_factory=lambda: np.empty((0, 4)))
    """Boxes that may contain any number of grains. They are excluded from training and evaluation."""

    def are_ignored(self, boxes: Array) -> Array:
        """Return for each box whether at least half of it is in one of `ignore_regions`, as for COCO's crowds."""
        top_left = np.maximum(boxes[:, None, :2], self.ignore_regions[:, :2])
        bottom_right = np.minimum(boxes[:, None, 2:], self.ignore_regions[:, 2:])
        overlaps_px2 = (bottom_right - top_left).clip(0).prod(axis=2)
        return np.asarray(overlaps_px2.max(axis=1, initial=0) >= compute_box_diameters(boxes) ** 2 / 2)

    @cached_property
    def digest(self) -> int:
        """A hash of the name and a patch of pixels. It excludes the annotations, which a review changes."""
        left, top, right, bottom = self.rect
        patch_rect = (left, top, min(left + _DIGEST_PATCH_SIDE_PX, right), min(top + _DIGEST_PATCH_SIDE_PX, bottom))
        patch = self.open_stack().read_region(0, patch_rect)
        return compute_stable_hash(self.name.encode() + patch.tobytes())


def require_outlines(fields: Sequence[AnnotatedField]) -> None:
    """Raise `InputError` if any annotation is a box without an outline."""
    for field in fields:
        if any(outline is None for outline in field.annotations.outlines):
            raise InputError(f"{field.name} is annotated with boxes, and a segmenter needs polygons or masks")


def select_field_split(
    fields: Sequence[AnnotatedField], split_name: SplitName, training_digests: Collection[int] = ()
) -> list[AnnotatedField]:
    """Return the fields of one split, or the fully annotated ones for "all".

    The split depends on a hash of the field's name, so that adding fields moves none out of the training set. Fields
    in `training_digests` and partly annotated fields are never held out.
    """
    if split_name == "all":
        return [field for field in fields if field.is_fully_annotated]
    assigned_splits = _assign_splits(fields, training_digests)
    return [field for field, assigned in zip(fields, assigned_splits, strict=True) if assigned == split_name]


def _assign_splits(fields: Sequence[AnnotatedField], training_digests: Collection[int]) -> Array:
    """Return the split name of each field."""
    name_hashes = np.array([_hash_to_unit_interval(field.name) for field in fields])
    hash_order = np.argsort(name_hashes)
    can_hold_out = np.array([_can_hold_out(field, training_digests) for field in fields], bool)
    splits = np.full(len(fields), "train", object)
    for split_name, (min_hash, max_hash) in _SPLIT_HASH_RANGES.items():
        is_in_split = (name_hashes >= min_hash) & (name_hashes < max_hash) & can_hold_out
        splits[hash_order[is_in_split[hash_order]][:_MAX_HELD_OUT_FIELDS]] = split_name

    # With few fields a split may have no grains. It then takes a field from a split that has several with grains.
    has_grains = np.array([len(field.annotations) > 0 and field.is_fully_annotated for field in fields], bool)
    for split_name in ("train", "validation", "test"):
        if has_grains[splits == split_name].any():
            continue
        for index in hash_order:
            if has_grains[index] and can_hold_out[index] and has_grains[splits == splits[index]].sum() > 1:
                splits[index] = split_name
                break
    return splits


def _hash_to_unit_interval(field_name: str) -> float:
    return compute_stable_hash(_ROBOFLOW_COPY_SUFFIX.sub("", field_name)) % _HASH_MODULUS / _HASH_MODULUS


def _can_hold_out(field: AnnotatedField, training_digests: Collection[int]) -> bool:
    if not field.is_fully_annotated:
        return False
    # Computing a digest reads the image, so it is skipped where there is nothing to compare with.
    return not training_digests or field.digest not in training_digests
