"""The recorder's in-memory totals: which work items are recorded, and the counts and volume for live progress.

A work item is the smallest part of a sample that is recorded. It covers the units from `start` to `stop`, where a unit
is a frame number, a row index, a window number or the hash of a file name. An item with a negative `start` records that
a whole file was rejected.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from meltline_calibration.statistics.drift_detection import DriftDetector
from meltline_calibration.volume import ImagedFrameCounter, compute_imaged_volume_ml
from meltline_core.range_set import RangeSet
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import UNKNOWN_ERROR_CODE, ResultBatch, WorkItem, compute_file_error_unit
from meltline_core.types import Array
from meltline_results.storage.item_versions import read_version_column
from meltline_results.storage.reader import RunFileReader


@dataclass
class SampleTotals:
    """The recorded particles, items and frames of one sample, from which its imaged volume follows."""

    row_count: int = 0
    """The number of recorded particles."""
    max_item_stop: int = 0
    """The largest `stop` of any item. For a FlowCam's particle table, it is one past the last recorded row index."""
    recorded_frame_count: int = 0
    imaged_frame_counter: ImagedFrameCounter = field(default_factory=ImagedFrameCounter)
    """Infers the number of imaged frames for a format that omits frames without particles."""

    @classmethod
    def from_reader(cls, reader: RunFileReader, sample_index: int) -> Self:
        """Compute the totals of a sample's committed rows."""
        totals = cls()
        empty = np.empty(0, np.int64)
        for row_range in reader.find_row_ranges("particles", sample_index):
            particles = reader.read_sample_rows("particles", sample_index, (), [row_range])
            totals.row_count += len(particles["row"])
        for row_range in reader.find_row_ranges("items", sample_index):
            items = reader.read_sample_rows("items", sample_index, ["stop"], [row_range])
            totals.add_records(0, items["stop"], empty, empty)
        for row_range in reader.find_row_ranges("frames", sample_index):
            frames = reader.read_sample_rows("frames", sample_index, ["frame", "calibration"], [row_range])
            totals.add_records(0, empty, frames["frame"], frames["calibration"])
        return totals

    def add_records(self, row_count: int, item_stops: Array, frame_numbers: Array, calibration_numbers: Array) -> None:
        """Add `row_count` particles, the items that end at `item_stops`, and the frames `frame_numbers`."""
        self.row_count += row_count
        self.max_item_stop = max(self.max_item_stop, int(item_stops.max(initial=0)))
        self.recorded_frame_count += len(frame_numbers)
        self.imaged_frame_counter.add_frames(frame_numbers, calibration_numbers)

    def count_frames(self, sample: Sample) -> int:
        """Return the number of imaged frames, including those without particles."""
        if sample.traits.lists_empty_frames:
            return self.recorded_frame_count
        frame_count = self.imaged_frame_counter.count_frames(sample.calibration_frames, sample.earlier)
        return frame_count - sum(part.frames for part in sample.missing_rows)

    def compute_volume_ml(self, sample: Sample) -> float | None:
        """Return the imaged volume that the recorded rows represent, or None if it is unknown."""
        return compute_imaged_volume_ml(sample, self.count_frames(sample), self.row_count, self.max_item_stop)


def compute_pooled_volume_ml(volumes_ml: list[float | None], row_counts: list[int]) -> float | None:
    """Return the sum of the samples' volumes, or None if no sample has a volume.

    It is also None if a sample has particles but no volume, which would overstate the pooled concentration.
    """
    if any(volume_ml is None and row_count for volume_ml, row_count in zip(volumes_ml, row_counts, strict=True)):
        return None
    valid_volumes_ml = [volume_ml for volume_ml in volumes_ml if volume_ml is not None]
    return sum(valid_volumes_ml) if valid_volumes_ml else None


class RunTotals:
    """The totals of a whole run, initialised from the committed rows of `reader`. Dictionaries use sample keys."""

    def __init__(self, reader: RunFileReader) -> None:
        self.samples = {sample.key: sample for sample in reader.samples}
        self.sample_indices = {sample_key: index for index, sample_key in enumerate(self.samples)}
        self.recorded_ranges: defaultdict[int, RangeSet] = defaultdict(RangeSet)
        """The units that each sample's recorded items cover."""
        self.item_count = int(reader.commit["items"])
        """The number of recorded items, including rejected ones."""
        self.rejected_count = int(reader.commit["rejections"])
        self.seen_item_count = int(reader.commit["items_seen"])
        """The number of items that the source has discovered, including pending ones."""
        self.class_counts = np.zeros(len(reader.config.class_names), np.int64)
        self.drift_monitor = DriftDetector()
        self._sample_totals: defaultdict[int, SampleTotals] = defaultdict(SampleTotals)
        self._cached_volumes_ml: dict[int, float | None] = {}
        for block in reader.list_blocks("items"):
            self._load_items(reader, block)
        for block in reader.list_blocks("frames"):
            self._load_frames(reader, block)
        self._load_particles(reader)

    @property
    def volume_ml(self) -> float | None:
        """The pooled imaged volume of all samples, or None if it is unknown."""
        volumes_ml = self._cached_volumes_ml
        for sample_key in self.samples.keys() - volumes_ml.keys():
            volumes_ml[sample_key] = self._sample_totals[sample_key].compute_volume_ml(self.samples[sample_key])
        row_counts = [self._sample_totals[sample_key].row_count for sample_key in volumes_ml]
        return compute_pooled_volume_ml(list(volumes_ml.values()), row_counts)

    def has_item(self, sample_key: int, item: WorkItem) -> bool:
        """Return whether the first or the last unit of `item` is recorded."""
        recorded_ranges = self.recorded_ranges[sample_key]
        return item.start in recorded_ranges or item.stop - 1 in recorded_ranges

    def add_sample(self, sample: Sample) -> None:
        """Add a sample, or replace the metadata of the sample with the same key."""
        self.samples[sample.key] = sample
        self.sample_indices.setdefault(sample.key, len(self.sample_indices))
        self._cached_volumes_ml.pop(sample.key, None)

    def add_batch(self, batch: ResultBatch) -> None:
        """Add the items, frames and particles of `batch`."""
        for item in batch.items:
            self.recorded_ranges[batch.sample_key].add_range(item.start, item.stop)
            if item.start < 0 and not item.digest:
                self._add_legacy_file_rejection(batch.sample_key, item.name)
        self.item_count += len(batch.items)
        self.rejected_count += sum(bool(item.reason) for item in batch.items)
        item_stops = np.array([item.stop for item in batch.items])
        sample_totals = self._sample_totals[batch.sample_key]
        sample_totals.add_records(len(batch.particles), item_stops, batch.frames["frame"], batch.frames["calibration"])
        self._cached_volumes_ml.pop(batch.sample_key, None)
        self._add_class_counts(batch.particles["class_index"])
        self.drift_monitor.add_novelty_scores(batch.particles["novelty"])

    def replace_class_counts(self, class_count: int, class_index_blocks: Iterable[Array]) -> None:
        """Count all rows by the classes of another model, and forget the novelty scores of the former one."""
        self.class_counts = np.zeros(class_count, np.int64)
        self.drift_monitor = DriftDetector()
        for class_indices in class_index_blocks:
            self._add_class_counts(class_indices)

    def _load_items(self, reader: RunFileReader, block: slice) -> None:
        sample_keys = list(self.samples)
        sample_indices = reader.read_column("items", "sample", block)
        starts = reader.read_column("items", "start", block)
        stops = reader.read_column("items", "stop", block)
        for sample_index, start, stop in zip(sample_indices.tolist(), starts.tolist(), stops.tolist(), strict=True):
            self.recorded_ranges[sample_keys[sample_index]].add_range(start, stop)
            totals = self._sample_totals[sample_keys[sample_index]]
            totals.max_item_stop = max(totals.max_item_stop, stop)
        is_legacy_rejection = (starts < 0) & (read_version_column(reader, "digest", block) == 0)
        rejections = reader.read_rows("items", ("sample", "name"), block.start + np.flatnonzero(is_legacy_rejection))
        for sample_index, file_name in zip(rejections["sample"].tolist(), rejections["name"].tolist(), strict=True):
            self._add_legacy_file_rejection(sample_keys[sample_index], file_name.decode(errors="ignore"))

    def _load_frames(self, reader: RunFileReader, block: slice) -> None:
        sample_keys = list(self.samples)
        sample_indices = reader.read_column("frames", "sample", block)
        frame_numbers = reader.read_column("frames", "frame", block)
        calibration_numbers = reader.read_column("frames", "calibration", block)
        boundaries = np.flatnonzero(np.diff(sample_indices, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(boundaries):
            totals = self._sample_totals[sample_keys[sample_indices[start]]]
            totals.add_records(0, np.empty(0, np.int64), frame_numbers[start:stop], calibration_numbers[start:stop])

    def _load_particles(self, reader: RunFileReader) -> None:
        row_counts = np.zeros(len(self.samples), np.int64)
        for block in reader.list_blocks("particles"):
            row_counts += np.bincount(reader.read_column("particles", "sample", block), minlength=len(row_counts))
            self._add_class_counts(reader.read_column("particles", "class_index", block))
        for sample_key, row_count in zip(self.samples, row_counts.tolist(), strict=True):
            self._sample_totals[sample_key].row_count = row_count

    def _add_legacy_file_rejection(self, sample_key: int, file_name: str) -> None:
        """Register a rejection of an earlier release. It has no error code, so only `file_name` can be matched."""
        unit = compute_file_error_unit(file_name, UNKNOWN_ERROR_CODE)
        self.recorded_ranges[sample_key].add_range(unit, unit + 1)

    def _add_class_counts(self, class_indices: Array) -> None:
        self.class_counts += np.bincount(class_indices, minlength=len(self.class_counts))
