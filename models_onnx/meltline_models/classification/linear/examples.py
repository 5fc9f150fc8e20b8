"""The labelled embeddings that a linear head is fitted on.

A digest is a hash of an image's pixels. A sample is the recording or the slide that a particle is from.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from meltline_core.errors import InputError
from meltline_core.types import Array
from meltline_models.classification.dataset import (
    compute_digests,
    count_distinct_by_class,
    describe_small_classes,
    validate_class_names,
)

MIN_LABELS_PER_CLASS = 3
"""The fewest distinct particles of a class. Cross-validation holds one out, and needs two to measure a spread."""
MAX_CLASS_COUNT = 1000


@dataclass(frozen=True)
class LabelledEmbeddings:
    """Particles with their classes. Each array has one row for each particle."""

    embeddings: Array
    """The encoder's int8 output. A row of zeros is a particle without pixels, which is ignored."""
    labels: Array
    """Each particle's index in `classes`."""
    classes: tuple[str, ...]
    features: Array | None = None
    """The columns of `FEATURE_COLUMNS`; NaN where a measurement is missing."""
    sample_names: Array | None = None
    """Strings, which are empty where the sample is unknown. Cross-validation holds out entire samples if it can."""
    digests: Array | None = None
    """The model records them, or else `embedding_digests`, so that `evaluate` recognises its training images."""
    um_per_px: Array | None = None
    weights: Array | None = None
    """Positive weights. A class's prior is its total weight. None gives every class the same prior."""
    is_simulated: bool = False
    has_selection_bias: bool = True
    """Whether the particles are no random sample, as in a review. The model then has no confusion counts."""

    @cached_property
    def embedding_digests(self) -> Array:
        """The hash of each embedding, which is the same for duplicates of an image."""
        return compute_digests(list(self.embeddings))

    @property
    def class_priors(self) -> Array:
        """The fraction of the total weight that each class has."""
        if self.weights is None:
            return np.full(len(self.classes), 1 / len(self.classes))
        return np.asarray(np.bincount(self.labels, self.weights, len(self.classes)) / self.weights.sum())

    def get_sample_names(self) -> Array:
        """Return `sample_names` as an array of strings, which are all empty if it is None."""
        if self.sample_names is None:
            return np.full(len(self.labels), "")
        return np.asarray(self.sample_names, str)

    def select_rows(self, row_mask: Array) -> Self:
        """Return the particles where `row_mask` is true."""
        if row_mask.all():
            return self
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: rows for name, rows in values.items() if isinstance(rows, np.ndarray)}
        selected_arrays: dict[str, Any] = {name: rows[row_mask] for name, rows in arrays.items()}
        return replace(self, **selected_arrays)

    def validate_for_fitting(self) -> None:
        """Raise `InputError` unless there are at least two valid classes, each with enough distinct particles."""
        validate_class_names(self.classes)
        if len(self.classes) > MAX_CLASS_COUNT:
            raise InputError(f"there are {len(self.classes):,} classes; the limit is {MAX_CLASS_COUNT:,}")
        class_sizes = count_distinct_by_class(self.labels, self.embedding_digests, len(self.classes))
        if description := describe_small_classes(self.classes, class_sizes, MIN_LABELS_PER_CLASS):
            raise InputError(t"{description}; label more particles", code="too_few_labels")
