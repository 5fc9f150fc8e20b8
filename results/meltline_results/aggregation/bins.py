"""A run's main result table: the statistics of each class in each bin. A bin is a depth range or a sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any, Self

import numpy as np

from meltline_calibration.sizes.distribution import convert_to_ppb
from meltline_core.schema.ages import AgeScale
from meltline_core.schema.class_names import ALL_CLASSES
from meltline_core.types import Array, Columns
from meltline_results import Json
from meltline_results.ages.columns import build_scale_columns
from meltline_results.aggregation.class_statistics import StatisticsCalculator
from meltline_results.aggregation.statistics import CountsWithVolume
from meltline_results.aggregation.statistics_records import ParticleStatistics, flatten_statistics
from meltline_results.run_config import RunConfig
from meltline_results.storage.reader import RunFileReader
from meltline_results.storage.schema import BIN_STATISTIC_COLUMNS, BINNED_TABLES, SIZE_EDGES_UM

_SIZE_BIN_COUNT = len(SIZE_EDGES_UM) - 1
_MASS_COLUMNS = (
    "mass_concentration_ng_ml",
    "mass_concentration_low_ng_ml",
    "mass_concentration_high_ng_ml",
    "net_mass_concentration_ng_ml",
)
"""The statistics that tables repeat in ppb."""
_EDGE_ROUNDING_FACTOR = 1.01
"""Moves a size edge just inside its bin, so that rounding cannot assign it to the bin below."""


@dataclass(frozen=True)
class Bins:
    """Statistics by bin and class."""

    class_names: tuple[str, ...]
    """The keys of `RunConfig.partition`, followed by `ALL_CLASSES`."""
    coordinates: Columns
    """Columns of shape (bins,) that describe each bin, such as its depth range, imaged volume and flags."""
    statistics: Columns
    """Columns of shape (bins, classes); NaN where nothing was imaged."""
    sizes_per_ml: Array
    """Concentrations of shape (bins, classes, size bins). `SIZE_EDGES_UM` delimits the size bins."""
    channel_means: Columns
    """The mean of each sensor channel, of shape (bins,)."""
    retained_fractions: Columns = field(default_factory=dict, kw_only=True)
    """The fraction of each bin's volume in which a class is counted, for the classes with exclusions of their own.

    Only reviewed counts need it, so it is neither stored nor kept by `select_subset`.
    """
    has_only_channels: bool = field(default=False, kw_only=True)
    """Whether the run has no camera, so that its tables omit the statistics of particles."""
    age_scale: AgeScale | None = field(default=None, kw_only=True)

    @classmethod
    def from_counts(
        cls,
        config: RunConfig,
        counts_by_bin: Sequence[CountsWithVolume | None],
        coordinates: Columns,
        channel_means: Columns,
    ) -> Self:
        """Compute the statistics of each bin. A bin whose counts are None gets NaN."""
        class_names = (*config.partition, ALL_CLASSES)
        shape = (len(counts_by_bin), len(class_names))
        column_names = [column.name for column in BIN_STATISTIC_COLUMNS]
        get_row_values = itemgetter(*column_names)
        values = np.full((len(column_names), *shape), np.nan, np.float32)
        sizes_per_ml = np.full((*shape, _SIZE_BIN_COUNT), np.nan, np.float32)
        is_excluded = np.array(coordinates.get("excluded", np.zeros(len(counts_by_bin), bool)))
        retained_fractions: Columns = {}
        counts_by_index = {index: counts for index, counts in enumerate(counts_by_bin) if counts is not None}
        all_statistics = StatisticsCalculator(config, config.partition).iter_statistics(counts_by_index.values())
        for (bin_index, counts), statistics_by_name in zip(counts_by_index.items(), all_statistics, strict=True):
            is_excluded[bin_index] |= counts.excluded.has_exclusions
            for name, fraction in counts.compute_retained_fractions(config).items():
                retained_fractions.setdefault(name, np.ones(len(counts_by_bin)))[bin_index] = fraction
            for class_index, (name, statistics) in enumerate(statistics_by_name.items()):
                row = add_exclusion_statistics(flatten_statistics(statistics), counts, name, config)
                values[:, bin_index, class_index] = get_row_values(row)  # NumPy converts None to NaN.
                sizes_per_ml[bin_index, class_index] = _compute_sizes_per_ml(statistics)
        columns = dict(zip(column_names, values, strict=True))
        coordinates = coordinates | {"excluded": is_excluded}
        return cls(
            class_names, coordinates, columns, sizes_per_ml, channel_means, retained_fractions=retained_fractions
        )

    @classmethod
    def from_reader(cls, reader: RunFileReader) -> Self:
        """Read the bins that a sealed (finished) run file of a melt line stores."""
        file = reader.file
        coordinates = {column.name: file["bins"][column.name][...] for column in BINNED_TABLES["bins"]}
        statistics = {column.name: file["bin_classes"][column.name][...] for column in BINNED_TABLES["bin_classes"]}
        channel_names = [name.decode(errors="ignore") for name in file["bin_channels/name"]]
        channel_means = dict(zip(channel_names, file["bin_channels/mean"][...].T, strict=True))
        class_names = (*reader.config.class_names, ALL_CLASSES)
        return cls(class_names, coordinates, statistics, file["bin_sizes/sizes_per_ml"][...], channel_means)

    @property
    def has_volumes(self) -> bool:
        """Whether the bins have imaged volumes, and therefore concentrations per mL. Those of slides do not."""
        return "imaged_volume_ml" in self.coordinates

    @property
    def ranges_m(self) -> Array:
        """The top and the bottom of each bin, with the shape (bins, 2); NaN for a sample without a depth."""
        return np.column_stack([self.coordinates["depth_top_m"], self.coordinates["depth_bottom_m"]])

    @property
    def masses_ppb(self) -> Columns:
        """The mass concentrations of `statistics`, in ng per g of water."""
        mass_names = [name for name in _MASS_COLUMNS if name in self.statistics]
        return {name.replace("_ng_ml", "_ppb"): convert_to_ppb(self.statistics[name]) for name in mass_names}

    def select_subset(self, bin_mask: Array, class_mask: Array) -> Self:
        """Return the bins and classes that the two masks select."""
        return type(self)(
            tuple(name for name, is_selected in zip(self.class_names, class_mask, strict=True) if is_selected),
            {name: values[bin_mask] for name, values in self.coordinates.items()},
            {name: values[bin_mask][:, class_mask] for name, values in self.statistics.items()},
            self.sizes_per_ml[bin_mask][:, class_mask],
            {name: values[bin_mask] for name, values in self.channel_means.items()},
            has_only_channels=self.has_only_channels,
            age_scale=self.age_scale,
        )

    def to_columns(self) -> Columns:
        """Return a table with a row for each bin and class, the total before the classes."""
        coordinates = self.coordinates | build_scale_columns(self.age_scale, len(self.sizes_per_ml))
        if self.has_only_channels:
            coordinates.pop("imaged_volume_ml", None)
            class_names = np.full(len(self.sizes_per_ml), ALL_CLASSES, object)
            return coordinates | self.channel_means | {"class_name": class_names}
        class_order = np.argsort([name != ALL_CLASSES for name in self.class_names], kind="stable")
        bin_columns = coordinates | self.channel_means
        columns = {name: values.repeat(len(class_order)) for name, values in bin_columns.items()}
        columns["class_name"] = np.tile(np.array(self.class_names, object)[class_order], len(self.sizes_per_ml))
        statistics = self.statistics | self.masses_ppb
        return columns | {name: values[:, class_order].ravel() for name, values in statistics.items()}

    def to_rows(self) -> list[Json]:
        """Return the rows of `to_columns` as dictionaries, with None for NaN."""
        return convert_to_rows(self.to_columns())

    def to_size_columns(self) -> Columns:
        """Return a table with a row for each bin, class and size bin that has particles."""
        bin_indices, class_indices, size_indices = np.nonzero(self.sizes_per_ml > 0)
        coordinate_names = [name for name in ("sample", "depth_top_m", "depth_bottom_m") if name in self.coordinates]
        return {
            **{name: self.coordinates[name][bin_indices] for name in coordinate_names},
            "class_name": np.array(self.class_names, object)[class_indices],
            "diameter_from_um": SIZE_EDGES_UM[size_indices],
            "diameter_to_um": SIZE_EDGES_UM[size_indices + 1],
            "concentration_per_ml": self.sizes_per_ml[bin_indices, class_indices, size_indices],
        }


def convert_to_rows(columns: Columns) -> list[Json]:
    """Return the rows of `columns` as dictionaries, with None for NaN."""
    lists = {name: _to_json_list(values) for name, values in columns.items()}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def add_exclusion_statistics(
    row: dict[str, float | None], counts: CountsWithVolume, name: str, config: RunConfig
) -> dict[str, float | None]:
    """Return the statistics `row` of the class, group or total `name`, with its `excluded_fraction`.

    If nothing remains, only the number of rows is known.
    """
    if not counts.excluded.has_exclusions:
        return row | {"excluded_fraction": 0.0}
    class_names = config.class_names
    if name != ALL_CLASSES:
        class_names = tuple(class_names[index] for index in config.partition[name])
    fraction = counts.compute_excluded_fraction(class_names, config)
    if fraction == 1:
        row = dict.fromkeys(row) | {"count": row["count"]}
    return row | {"excluded_fraction": None if np.isnan(fraction) else fraction}


def _compute_sizes_per_ml(statistics: ParticleStatistics) -> Array | float:
    """Return the concentration in each size bin or, without a size distribution, one value (0 or NaN) for all."""
    distribution = statistics.size_by_number
    if not distribution:
        return 0.0 if statistics.concentration_per_ml == 0 else np.nan
    fractions = np.bincount(_find_size_indices(*distribution.edges_um), distribution.shares, _SIZE_BIN_COUNT)
    return fractions * (statistics.concentration_per_ml or np.nan)


@lru_cache(maxsize=1024)
def _find_size_indices(*edges_um: float) -> Array:
    """Return the bin of `SIZE_EDGES_UM` that holds each bin of a distribution. Few distinct `edges_um` occur."""
    return np.asarray(SIZE_EDGES_UM[1:-1].searchsorted(np.array(edges_um[:-1]) * _EDGE_ROUNDING_FACTOR))


def _to_json_list(values: Array) -> Any:
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), np.array(None), values).tolist()
    return values.tolist()
