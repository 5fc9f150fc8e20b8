"""Pool particle histograms with the volumes of water that they cover. `class_statistics` computes their statistics.

Volumes refer to original water: the sample before any dilution.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from meltline_core.types import Array
from meltline_results.aggregation.corrected_counts import count_by_confidence
from meltline_results.aggregation.counting import compute_class_factors
from meltline_results.aggregation.excluded_volume import ExcludedVolume
from meltline_results.aggregation.histogram import UNSIZED_BIN, ParticleHistogram
from meltline_results.run_config import RunConfig


@dataclass(frozen=True)
class CountsWithVolume:
    """A particle histogram and the volume of original water that it covers. Addition pools two instances."""

    histogram: ParticleHistogram
    class_histogram: ParticleHistogram
    """`histogram`, with the weights of the labelled particles scaled to include those that had no image."""
    volume_ml: float | None
    class_volumes_ml: Array
    """The volume in which each class could have been observed."""
    imaged_ml: float
    """The imaged volume that corresponds to `volume_ml`. A system blank is subtracted in this volume."""
    class_imaged_ml: Array
    """The imaged volumes that correspond to `class_volumes_ml`."""
    is_prepared: bool = False
    """Whether the sample was prepared in a vial, so that the blank of that procedure applies."""
    is_correctable: bool = True
    """Whether the model's confusion counts apply to all of these particles."""
    has_unsized_sample: bool = False
    """Whether some sample has counted particles but no sizes, so that its volume would dilute a pooled mass."""
    excluded: ExcludedVolume = field(default_factory=ExcludedVolume)
    """What exclusions removed. The histograms and the volumes are those that remain."""

    @classmethod
    def from_histogram(
        cls,
        histogram: ParticleHistogram,
        volume_ml: float | None,
        class_count: int,
        is_labelled: bool,
        dilution: float = 1.0,
    ) -> Self:
        """Combine `histogram` with `volume_ml` of original water. `dilution` is imaged mL per original mL."""
        class_factors = compute_class_factors(histogram.sum_by_class("number", class_count), is_labelled)
        class_volumes_ml = np.where(class_factors > 0, volume_ml or 0.0, 0.0)
        counted_bins = histogram.size_bins[histogram.sums["number"] > 0]
        return cls(
            histogram=histogram,
            class_histogram=histogram.scale_weights(class_factors),
            volume_ml=volume_ml,
            class_volumes_ml=class_volumes_ml,
            imaged_ml=(volume_ml or 0.0) * dilution,
            class_imaged_ml=class_volumes_ml * dilution,
            has_unsized_sample=bool(len(counted_bins) and (counted_bins == UNSIZED_BIN).all()),
        )

    @classmethod
    def create_empty(cls, config: RunConfig) -> Self:
        """Return counts with no particles and no volume: the identity of addition."""
        counts = cls.from_histogram(ParticleHistogram(), None, len(config.class_names), is_labelled=False)
        return replace(counts, excluded=ExcludedVolume(missing_classes=None))

    @classmethod
    def pool_all(cls, parts: Sequence[Self]) -> Self:
        """Return the sum of one or more `parts`, added in the order given."""
        volumes_ml = [part.volume_ml for part in parts if part.volume_ml is not None]
        is_volume_missing = any(part._has_particles_without_volume for part in parts)
        histogram = ParticleHistogram.merge_all(part.histogram for part in parts)
        class_histogram = histogram
        if any(part.class_histogram is not part.histogram for part in parts):
            class_histogram = ParticleHistogram.merge_all(part.class_histogram for part in parts)
        # Unlike `sum`, `reduce` does not compensate for rounding, so pooling in steps gives the same result.
        return cls(
            histogram=histogram,
            class_histogram=class_histogram,
            volume_ml=reduce(add, volumes_ml) if volumes_ml and not is_volume_missing else None,
            class_volumes_ml=reduce(add, (part.class_volumes_ml for part in parts)),
            imaged_ml=reduce(add, (part.imaged_ml for part in parts)),
            class_imaged_ml=reduce(add, (part.class_imaged_ml for part in parts)),
            is_prepared=any(part.is_prepared for part in parts),
            is_correctable=all(part.is_correctable for part in parts),
            has_unsized_sample=any(part.has_unsized_sample for part in parts),
            excluded=reduce(add, (part.excluded for part in parts)),
        )

    def __add__(self, other: Self) -> Self:
        return self.pool_all([self, other])

    def scale_weights(self, factor: float) -> Self:
        """Return counts with the same concentrations and relative errors, and `factor` times the weight in a sum."""
        class_factors = np.full(len(self.class_volumes_ml), factor)
        return replace(
            self,
            histogram=self.histogram.scale_weights(class_factors),
            class_histogram=self.class_histogram.scale_weights(class_factors),
            volume_ml=self.volume_ml and self.volume_ml * factor,
            class_volumes_ml=self.class_volumes_ml * factor,
            imaged_ml=self.imaged_ml * factor,
            class_imaged_ml=self.class_imaged_ml * factor,
            excluded=self.excluded.scale_volumes(factor),
        )

    def exclude_classes(self, class_names: frozenset[str], config: RunConfig) -> Self:
        """Return these counts, which are not yet pooled, without the particles and the volume of `class_names`."""
        if not class_names:
            return self
        class_indices = [index for index, name in enumerate(config.class_names) if name in class_names]
        volume_ml = self.volume_ml or 0.0
        if len(class_indices) == len(config.class_names):
            counts = self.from_histogram(self.histogram.exclude_all(), 0.0, len(class_indices), is_labelled=False)
            return replace(counts, excluded=ExcludedVolume(volume_ml, {}, class_names, has_exclusions=True))
        class_volumes_ml = dict(zip(config.class_names, self.class_volumes_ml.tolist(), strict=True))
        excluded_volumes_ml = {name: class_volumes_ml.get(name, volume_ml) for name in class_names}
        confidence_counts = {}
        if config.model and config.model.outcomes:
            confidence_counts = dict.fromkeys(class_names, count_by_confidence(self.histogram, config.model))
        is_retained = ~np.isin(np.arange(len(config.class_names)), class_indices)
        return replace(
            self,
            histogram=self.histogram.exclude_classes(class_indices),
            class_histogram=self.class_histogram.exclude_classes(class_indices),
            class_volumes_ml=np.where(is_retained, self.class_volumes_ml, 0.0),
            class_imaged_ml=np.where(is_retained, self.class_imaged_ml, 0.0),
            excluded=ExcludedVolume(
                0.0, excluded_volumes_ml, class_names, has_exclusions=True, confidence_counts=confidence_counts
            ),
        )

    def compute_retained_fractions(self, config: RunConfig) -> dict[str, float]:
        """Return the fraction of `volume_ml` in which a class is counted, for each that has an exclusion of its own."""
        retained_volumes_ml = dict(zip(config.class_names, self.class_volumes_ml.tolist(), strict=True))
        fractions = {}
        for name, excluded_ml in self.excluded.class_volumes_ml.items():
            retained_ml = retained_volumes_ml.get(name, (self.volume_ml or 0.0) - excluded_ml)
            if self.excluded.is_any_missing([name]):
                fractions[name] = 0.0
            elif excluded_ml:
                fractions[name] = retained_ml / (retained_ml + excluded_ml)
        return fractions

    def compute_excluded_fraction(self, class_names: Collection[str], config: RunConfig) -> float:
        """Return the largest fraction of the imaged water that exclusions remove for one of `class_names`."""
        if not self.excluded.has_exclusions:
            return 0.0
        if self.excluded.is_any_missing(class_names):
            return 1.0
        fractions = self.compute_retained_fractions(config)
        retained_ml = (self.volume_ml or 0.0) * min(fractions.get(name, 1.0) for name in class_names)
        total_ml = (self.volume_ml or 0.0) + self.excluded.volume_ml
        return 1 - retained_ml / total_ml if total_ml else math.nan

    def select_classes(
        self, class_indices: Sequence[int] | None, config: RunConfig
    ) -> tuple[ParticleHistogram, float | None]:
        """Return the histogram of a class, a group or (for None) all particles, and the volume that it is divided by.

        If exclusions leave the members different volumes, each is weighted to the smallest, so that the concentration
        is the sum of theirs. If one has no volume left, the sum is unknown, and no particle is counted.
        """
        if class_indices is None and not self.excluded.class_volumes_ml:
            return self.histogram, self.volume_ml
        indices = list(range(len(config.class_names)) if class_indices is None else class_indices)
        histogram = self.class_histogram.select_classes(indices)
        volume_ml = self.volume_ml if class_indices is None else self._get_class_volume_ml(indices)
        if not self.excluded.class_volumes_ml:
            return histogram, volume_ml
        fraction_by_name = self.compute_retained_fractions(config)
        fractions = np.array([fraction_by_name.get(name, 1.0) for name in config.class_names])
        min_fraction = float(fractions[indices].min())
        if not min_fraction:
            return histogram.exclude_all(), None
        if volume_ml and class_indices is None:
            volume_ml *= min_fraction
        return histogram.scale_weights(min_fraction / np.where(fractions > 0, fractions, 1)), volume_ml

    @property
    def _has_particles_without_volume(self) -> bool:
        return self.volume_ml is None and len(self.histogram.cell_indices) > 0

    @property
    def has_labelled_volume(self) -> bool:
        """Whether a class other than that of unlabelled particles could have been observed."""
        return bool(np.count_nonzero(self.class_volumes_ml[1:]))

    def _get_class_volume_ml(self, class_indices: list[int]) -> float | None:
        if not self.volume_ml:
            return None
        if class_indices[0] == 0 and self.has_labelled_volume:
            return None  # An unlabelled sample that is pooled with labelled ones gives no class a concentration.
        return float(min(map(self.class_volumes_ml.item, class_indices)))
