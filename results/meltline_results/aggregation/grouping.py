"""Sum particles and imaged volume by group: the common step of sample, depth, time and dashboard bins.

A key function assigns rows to groups. Within one sample, each group's histogram and volume give its counts. The
counts of several samples are then pooled by addition, because each sample has its own dilution.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import batched, groupby
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np

from meltline_core.settings.pipeline import ResultSettings
from meltline_core.types import Array, Columns
from meltline_results.aggregation.histogram import ParticleHistogram
from meltline_results.aggregation.sample_volume import SampleVolume
from meltline_results.aggregation.statistics import CountsWithVolume
from meltline_results.exclusions.index import SampleStrata
from meltline_results.run_config import RunConfig

type GroupKeyFunction = Callable[[Columns], Array]
"""Maps rows to integer-valued group keys. A row whose key is NaN is in no group."""

_POOLING_BATCH_SIZE = 64
"""The number of counts that are in memory while they are pooled."""


class GroupCounts(NamedTuple):
    """The part of one sample that is in one group."""

    sample_volume: SampleVolume
    key: int
    imaged_ml: float | None
    counts: CountsWithVolume


class BinCounts(NamedTuple):
    """The counts of each bin, before any statistics. A bin is a sample or a depth range."""

    coordinates: Columns
    counts: Sequence[CountsWithVolume | None]
    """None for a bin in which nothing was imaged."""
    sample_keys: Sequence[Sequence[int]]
    """The keys of the samples that contribute to each bin."""


class StratumVolume(NamedTuple):
    """The part of one sample that is in one group, and in which `sample_volume.excluded_classes` are excluded."""

    sample_volume: SampleVolume
    key: int
    stratum_key: int
    imaged_ml: float | None


def split_by_group(rows: Columns, group_keys: Array) -> Iterator[tuple[int, Columns]]:
    """Yield each key, in ascending order, with its rows. Rows whose key is NaN are omitted."""
    order = np.argsort(group_keys, kind="stable")[: np.isfinite(group_keys).sum()]
    distinct_keys, starts = np.unique(group_keys[order], return_index=True)
    for key, row_indices in zip(distinct_keys.tolist(), np.split(order, starts[1:]), strict=False):
        yield int(key), {name: values[row_indices] for name, values in rows.items()}


def sum_volumes_by_group(frame_blocks: Iterable[Columns], key_function: GroupKeyFunction) -> dict[int, float]:
    """Return the sum of the frames' `imaged_volume_ml` in each group."""
    volumes_ml: defaultdict[int, float] = defaultdict(float)
    for frames in frame_blocks:
        for key, rows in split_by_group({"volume_ml": frames["imaged_volume_ml"]}, key_function(frames)):
            volumes_ml[key] += float(rows["volume_ml"].sum())
    return dict(volumes_ml)


def sum_histograms_by_group(
    particle_blocks: Iterable[Columns], key_function: GroupKeyFunction, settings: ResultSettings, merge_factor: int = 1
) -> dict[int, ParticleHistogram]:
    """Return the histogram of each group, with every `merge_factor` adjacent size bins merged."""
    histograms: defaultdict[int, ParticleHistogram] = defaultdict(ParticleHistogram)
    for block in particle_blocks:
        group_keys = key_function(block)
        has_key = np.isfinite(group_keys)
        keys, group_indices = np.unique(group_keys[has_key], return_inverse=True)
        rows = {name: values[has_key] for name, values in block.items()}
        block_histograms = ParticleHistogram.from_particle_groups(rows, group_indices, settings, merge_factor)
        for key, histogram in zip(keys.tolist(), block_histograms, strict=True):
            histograms[int(key)] += histogram
    return dict(histograms)


def complete_group_volumes(volumes_ml: Mapping[int, float], particle_keys: Iterable[int]) -> dict[int, float | None]:
    """Return, in key order, a volume for every group that has frames or particles; None unless it is positive."""
    keys = sorted({*volumes_ml, *particle_keys})
    return {key: volumes_ml[key] if volumes_ml.get(key, 0) > 0 else None for key in keys}


def iter_group_counts(
    sample_volume: SampleVolume,
    volumes_ml: Mapping[int, float | None],
    histograms: dict[int, ParticleHistogram],
    config: RunConfig,
) -> Iterator[GroupCounts]:
    """Yield one sample's counts for each key of `volumes_ml`. Used `histograms` are removed, to release memory."""
    for key, imaged_ml in volumes_ml.items():
        histogram = histograms.pop(key, ParticleHistogram())
        counts = sample_volume.build_counts(histogram, config, imaged_ml)
        yield GroupCounts(sample_volume, key, sample_volume.get_retained_ml(imaged_ml, config), counts)


def add_strata_to_keys(key_function: GroupKeyFunction, strata: SampleStrata) -> GroupKeyFunction:
    """Return a key function that separates the strata of each group: its parts with different excluded classes."""
    if len(strata.excluded_classes) == 1:
        return key_function
    return lambda rows: np.asarray(key_function(rows), float) * len(strata.excluded_classes) + strata.find_strata(rows)


def iter_stratum_volumes(
    sample_volume: SampleVolume, volumes_ml: Mapping[int, float | None], strata: SampleStrata
) -> Iterator[StratumVolume]:
    """Yield the parts of a sample's groups. `volumes_ml` has the ascending keys of `add_strata_to_keys`."""
    stratum_volumes = [replace(sample_volume, excluded_classes=classes) for classes in strata.excluded_classes]
    imaged_keys = {stratum_key // len(stratum_volumes) for stratum_key, volume_ml in volumes_ml.items() if volume_ml}
    for stratum_key, volume_ml in volumes_ml.items():
        key, stratum = divmod(stratum_key, len(stratum_volumes))
        imaged_ml = (volume_ml or 0.0) if key in imaged_keys else None
        yield StratumVolume(stratum_volumes[stratum], key, stratum_key, imaged_ml)


def iter_stratified_counts(
    sample_volume: SampleVolume,
    stratum_volumes: Iterable[StratumVolume],
    histograms: dict[int, ParticleHistogram],
    config: RunConfig,
) -> Iterator[GroupCounts]:
    """Yield one sample's counts for each group, pooled over its strata. Used `histograms` are removed."""
    for key, parts in groupby(stratum_volumes, attrgetter("key")):
        part_counts = []
        volumes_ml = []
        for part_volume, _, stratum_key, imaged_ml in parts:
            histogram = histograms.pop(stratum_key, ParticleHistogram())
            part_counts.append(part_volume.build_counts(histogram, config, imaged_ml))
            volumes_ml.append(part_volume.get_retained_ml(imaged_ml, config))
        retained_ml = None if None in volumes_ml else sum(filter(None, volumes_ml), 0.0)
        yield GroupCounts(sample_volume, key, retained_ml, reduce(add, part_counts))


def pool_counts(counts: Iterable[CountsWithVolume], config: RunConfig) -> CountsWithVolume:
    """Return the sum of `counts`, added in the order given."""
    pooled = CountsWithVolume.create_empty(config)
    for batch in batched(counts, _POOLING_BATCH_SIZE, strict=False):
        pooled = CountsWithVolume.pool_all([pooled, *batch])
    return pooled


def pool_bin_counts(groups: Iterable[GroupCounts], bin_count: int) -> BinCounts:
    """Return the counts of the bins whose indices are the keys of `groups`, without coordinates."""
    bin_counts: list[CountsWithVolume | None] = [None] * bin_count
    sample_keys: list[list[int]] = [[] for _ in range(bin_count)]
    for group in groups:
        previous_counts = bin_counts[group.key]
        bin_counts[group.key] = previous_counts + group.counts if previous_counts else group.counts
        sample_keys[group.key].append(group.sample_volume.sample.key)
    return BinCounts({}, bin_counts, sample_keys)


def pool_counts_by_key(groups: Iterable[GroupCounts]) -> dict[int, CountsWithVolume]:
    """Return the counts of each group, pooled over the samples."""
    pooled: dict[int, CountsWithVolume] = {}
    for group in groups:
        pooled[group.key] = pooled[group.key] + group.counts if group.key in pooled else group.counts
    return pooled
