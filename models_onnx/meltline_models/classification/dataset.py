"""Labelled images, and their deterministic split into training, validation and test sets.

A digest is a hash of an image's pixels. A run is the recording or sample that an image is from, and an annotated field
is a microscope field of view whose grains are marked for training a detector.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import InputError
from meltline_core.schema.class_names import RESERVED_CLASSES
from meltline_core.types import Array, Image
from meltline_core.user_message import Setting
from meltline_models.splits import SplitName

_UNASSIGNED = -1
_TRAIN, _VALIDATION, _TEST = range(3)
_SPLIT_CODES = {"train": _TRAIN, "validation": _VALIDATION, "test": _TEST}
_TEST_FRACTION = 0.10
_HELD_OUT_FRACTION = 0.17
"""The fraction of the images that are in the test and validation sets together."""
_MIN_TRAIN_FRACTION = 0.5


def compute_digests(images: Sequence[Image]) -> Array:
    """Return a 64-bit hash of each image's pixels."""
    digests = (int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8]) for image in images)
    return np.fromiter(digests, np.uint64, len(images))


def validate_class_names(classes: Sequence[str]) -> None:
    """Raise `InputError` unless there are at least two `classes`, and none has a reserved name."""
    if len(classes) < 2:
        raise InputError(
            f"a classifier needs at least two classes, and there is only {', '.join(classes) or 'none'}",
            code="too_few_classes",
        )
    for name in classes:
        if name in RESERVED_CLASSES:
            raise InputError(f"the class name '{name}' is reserved for particles without a class; rename that class")


def count_distinct_by_class(labels: Array, digests: Array, class_count: int) -> Array:
    """Return the number of distinct `digests` in each class."""
    return np.array([len(np.unique(digests[labels == label])) for label in range(class_count)])


def describe_small_classes(classes: Sequence[str], class_sizes: Array, min_size: int) -> str:
    """Return a message that names the classes with fewer than `min_size` images; empty if there are none."""
    small_classes = [f"{name} has {size}" for name, size in zip(classes, class_sizes, strict=True) if size < min_size]
    if not small_classes:
        return ""
    return (
        f"a class needs {min_size} distinct images to be split for training and testing, but {', '.join(small_classes)}"
    )


def assign_folds(labels: Array, digests: Array, run_names: Array, fold_count: int) -> Array:
    """Return each image's cross-validation fold: by run for a class with several runs, and otherwise by image."""
    ranks, _ = _rank_within_class(labels, digests, np.ones(len(labels), bool))
    folds = ranks % fold_count
    fold_by_run: dict[str, int] = {}
    for label in np.unique(labels):
        is_in_class = labels == label
        class_runs = np.unique(run_names[is_in_class]).tolist()
        if len(class_runs) < 2 or "" in class_runs:
            continue
        run_counts = np.bincount(
            [fold_by_run[name] for name in class_runs if name in fold_by_run], minlength=fold_count
        )
        for run_name in class_runs:
            if run_name not in fold_by_run:
                fold_by_run[run_name] = int(run_counts.argmin())
                run_counts[fold_by_run[run_name]] += 1
        if np.count_nonzero(run_counts) > 1:
            folds[is_in_class] = [fold_by_run[name] for name in run_names[is_in_class].tolist()]
    return folds


def describe_split(
    labels: Array, classes: Sequence[str], run_names: Array, row_mask: Array, is_by_run: Array, unit: str
) -> str:
    """Describe how the rows in `row_mask` were held out. `is_by_run` marks those held out with their entire `unit`."""
    run_count = len(np.unique(run_names[row_mask & is_by_run]))
    if not run_count:
        return "by image"
    total_run_count = len(set(run_names.tolist()) - {""})
    description = f"by {unit}, {run_count} of {total_run_count}"
    classes_split_by_image = [classes[label] for label in np.unique(labels[row_mask & ~is_by_run])]
    if classes_split_by_image:
        description += f", but {', '.join(classes_split_by_image)} by image"
    return description


def _rank_within_class(labels: Array, digests: Array, row_mask: Array) -> tuple[Array, Array]:
    """Return each image's rank by digest among the distinct images of its class, and the number of those."""
    ranks = np.zeros(len(row_mask), int)
    distinct_counts = np.ones(len(row_mask), int)
    for label in np.unique(labels[row_mask]):
        is_in_class = row_mask & (labels == label)
        distinct_digests, class_ranks = np.unique(digests[is_in_class], return_inverse=True)
        ranks[is_in_class] = class_ranks
        distinct_counts[is_in_class] = len(distinct_digests)
    return ranks, distinct_counts


@dataclass(frozen=True)
class LabelledDataset:
    """Particle images with their classes. Each array has one row for each image."""

    images: list[Image]
    labels: Array
    """Each image's index in `classes`."""
    classes: tuple[str, ...]
    features: Array
    """The columns of `FEATURE_COLUMNS`; NaN where a measurement is missing."""
    run_names: Array
    """The run or sample that each image is from; empty if that is unknown."""
    um_per_px: Array
    is_simulated: bool
    has_selection_bias: bool = False
    """Whether the images are from a partly reviewed run. Reviewers are mostly shown uncertain particles."""
    inherited_split_digests: Mapping[str, Array] = field(default_factory=dict)
    """The digests in each split of the parent model's training. These images keep their split."""
    has_external_test_set: bool = False
    clouds_um: Sequence[Array] = ()
    """The point cloud of each image; an empty sequence if no image has one."""
    split_by_field: Mapping[str, SplitName] = field(default_factory=dict)
    """For runs that are annotated fields, the split that a detector's training assigns to each."""
    is_from_slide_runs: bool = False
    """Whether any image is from a reviewed run of slides. Such images have measurements, as flow images do."""

    @cached_property
    def crops(self) -> CropBuffer:
        """The images and point clouds, packed for a classifier."""
        return CropBuffer.from_images(self.images, self.clouds_um)

    @cached_property
    def digests(self) -> Array:
        """The hash of each image's pixels. Splits use it so that they depend on no seed or file name."""
        return compute_digests(self.images)

    @property
    def is_in_test_field(self) -> Array:
        """The mask of the images that are from an annotated field in the test set."""
        test_fields = [name for name, split_name in self.split_by_field.items() if split_name == "test"]
        return np.asarray((self._split_codes == _TEST) & np.isin(self.run_names, test_fields))

    @property
    def test_set_description(self) -> str:
        """A description of how the test set was held out, for the manifest."""
        return "held out " + self.describe_split(self._split_codes == _TEST, self._is_from_held_out_run)

    def select_rows(self, row_mask: Array) -> Self:
        """Return the images where `row_mask` is true."""
        rows = np.flatnonzero(row_mask)
        return replace(
            self,
            images=[self.images[row] for row in rows],
            labels=self.labels[rows],
            features=self.features[rows],
            run_names=self.run_names[rows],
            um_per_px=self.um_per_px[rows],
            clouds_um=[self.clouds_um[row] for row in rows.tolist()] if self.clouds_um else [],
        )

    def select_split(self, split_name: SplitName) -> Self:
        """Return the images of one split."""
        if split_name == "all":
            return self
        return self.select_rows(self._split_codes == _SPLIT_CODES[split_name])

    def limit_per_class(self, max_per_class: int) -> Self:
        """Return the first `max_per_class` distinct images of each class in digest order, with their duplicates."""
        ranks, _ = _rank_within_class(self.labels, self.digests, np.ones(len(self.labels), bool))
        return self.select_rows(ranks < max_per_class)

    def count_distinct_by_class(self) -> Array:
        """Return the number of distinct images in each class."""
        return count_distinct_by_class(self.labels, self.digests, len(self.classes))

    def validate_class_sizes(self, min_size: int) -> None:
        """Raise `InputError` if a class has fewer than `min_size` distinct images."""
        if description := describe_small_classes(self.classes, self.count_distinct_by_class(), min_size):
            raise InputError(t"{description}; add images, or exclude it with {Setting('skip')}", code="too_few_labels")

    def assign_folds(self, fold_count: int) -> Array:
        """Return each image's cross-validation fold: by run for a class with several runs, and otherwise by image."""
        return assign_folds(self.labels, self.digests, self.run_names, fold_count)

    def select_calibration_set(self) -> tuple[Self, str]:
        """Return the images to calibrate on, and a description of their split.

        They are the validation set, except that a class whose held-out runs are all test runs uses those.
        """
        is_validation = self._split_codes == _VALIDATION
        is_from_held_out_run = self._is_from_held_out_run
        has_validation_run = self._count_by_class(is_from_held_out_run & is_validation) > 0
        has_held_out_run = self._count_by_class(is_from_held_out_run) > 0
        uses_test_runs = has_held_out_run & ~has_validation_run
        is_selected = np.where(uses_test_runs[self.labels], is_from_held_out_run, is_validation)
        return self.select_rows(is_selected), self.describe_split(is_selected, is_from_held_out_run)

    def describe_split(self, row_mask: Array, is_by_run: Array) -> str:
        """Describe how the rows in `row_mask` were held out. `is_by_run` marks those held out with their entire run."""
        unit = "field" if self.split_by_field else "run"
        return describe_split(self.labels, self.classes, self.run_names, row_mask, is_by_run, unit)

    @property
    def _is_from_held_out_run(self) -> Array:
        """The mask of the images that are from a named run that has no image in the training set."""
        is_held_out = self._split_codes != _TRAIN
        training_runs = np.unique(self.run_names[~is_held_out])
        return np.asarray(is_held_out & ~np.isin(self.run_names, [*training_runs, ""]))

    @cached_property
    def _split_codes(self) -> Array:
        split_codes = np.full(len(self.labels), _UNASSIGNED)
        for split_name, digests in self.inherited_split_digests.items():
            split_codes[np.isin(self.digests, digests)] = _SPLIT_CODES[split_name]
        is_new = split_codes == _UNASSIGNED
        if is_new.any():
            new_images = self if is_new.all() else self.select_rows(is_new)
            split_codes[is_new] = new_images._assign_splits()
        if self.has_external_test_set:
            split_codes[(split_codes == _TEST) & is_new] = _TRAIN
        return split_codes

    def _assign_splits(self) -> Array:
        """Return each image's split code. Entire runs are held out where possible, as their images are correlated."""
        split_codes = np.full(len(self.labels), _TRAIN)
        if not self.has_external_test_set:
            self._hold_out_runs(split_codes, _TEST, _TEST_FRACTION)
            self._hold_out_runs(split_codes, _VALIDATION, _HELD_OUT_FRACTION - _TEST_FRACTION)
        if (split_codes != _TRAIN).any():
            # A held-out duplicate of a training image would inflate the scores.
            split_codes[np.isin(self.digests, self.digests[split_codes == _TRAIN])] = _TRAIN

        is_train = split_codes == _TRAIN
        class_lacks_test = (self._count_by_class(split_codes == _TEST) == 0)[self.labels]
        class_lacks_validation = (self._count_by_class(split_codes == _VALIDATION) == 0)[self.labels]
        ranks, distinct_counts = _rank_within_class(self.labels, self.digests, is_train)
        is_test_rank = ranks / distinct_counts < _TEST_FRACTION
        # The first image after the test ranks is always for validation, so that a small class has one.
        follows_test_rank = (ranks - 1) / distinct_counts < _TEST_FRACTION
        is_validation_rank = ~is_test_rank & ((ranks / distinct_counts < _HELD_OUT_FRACTION) | follows_test_rank)
        split_codes[is_train & class_lacks_test & is_test_rank] = _TEST
        split_codes[is_train & class_lacks_validation & is_validation_rank] = _VALIDATION
        return split_codes

    def _hold_out_runs(self, split_codes: Array, split_code: int, fraction: float) -> None:
        """Set `split_codes` to `split_code` for entire training runs, up to about `fraction` of each class."""
        class_totals = np.bincount(self.labels, minlength=len(self.classes))
        run_names, run_indices = np.unique(self.run_names, return_inverse=True)
        counts_by_run = np.zeros((len(run_names), len(class_totals)), int)
        is_train = split_codes == _TRAIN
        np.add.at(counts_by_run, (run_indices[is_train], self.labels[is_train]), 1)
        train_counts = counts_by_run.sum(axis=0)
        held_out_counts = np.zeros_like(class_totals)

        def hash_run_name(run_index: int) -> bytes:
            return hashlib.sha256(run_names[run_index].encode()).digest()

        for run_index in sorted(np.flatnonzero(run_names != "").tolist(), key=hash_run_name):
            run_name = run_names[run_index]
            run_counts = counts_by_run[run_index]
            if run_name in self.split_by_field:
                should_hold_out = _SPLIT_CODES[self.split_by_field[run_name]] == split_code
            else:
                is_class_below_target = held_out_counts < fraction * class_totals
                should_hold_out = run_counts[is_class_below_target].sum() > run_counts.sum() / 2
            keeps_min_train_count = train_counts - run_counts >= _MIN_TRAIN_FRACTION * class_totals
            if should_hold_out and keeps_min_train_count[run_counts > 0].all():
                split_codes[(run_indices == run_index) & (split_codes == _TRAIN)] = split_code
                train_counts = train_counts - run_counts
                held_out_counts = held_out_counts + run_counts

    def _count_by_class(self, row_mask: Array) -> Array:
        return np.bincount(self.labels[row_mask], minlength=len(self.classes))
