"""The state that the readers of one recording share: its samples, what is already read, and reports for the recorder.

A work source is a reader that turns one sample's files into work items. Each item covers a range of units: frame
numbers, row indices, window numbers or file name hashes. A unit is dispatched once it is recorded or on its way to the
recorder, the process that writes the run file. A dispatched item is withdrawn (cancelled) if its file was corrupt and
has changed since.

A sample's key is a hash of its `label` (its directory's name within the input), its kind and its `fingerprint` (a hash
of its first row or frame). Notes and rejections that belong to no sample are stored in a notes-only sample. A list is a
FlowCam's table of particles.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from itertools import chain, count
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from meltline_core.hashing import compute_stable_hash
from meltline_core.range_set import RangeSet
from meltline_core.schema.samples import NOTES_ONLY_KIND, Sample, SampleKind
from meltline_core.schema.work_items import (
    FILE_CHANGED_ERROR_CODE,
    UNKNOWN_ERROR_CODE,
    WorkItem,
    WorkItemGroup,
    compute_file_error_unit,
)
from meltline_core.settings.pipeline import Settings
from meltline_core.simulation_marker import has_simulation_marker
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.types import Array, Image
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import FileContent, FileVersion, read_file, stat_file
from meltline_drivers.discovery.item_index import IndexedItem, ItemIndex

REPROCESS_ADVICE = "process the folder again, into a new file"
_MOVED_TOPIC = "moved"
_MAX_PREVIEW_COUNT = 50
_MAX_PREVIEW_DELAY_S = 2.0

ScanMode = Literal["finished", "live", "stopping"]
"""`finished`: the files are final. `live`: they may still grow. `stopping`: they may, but are not waited for."""


class FramePreview(NamedTuple):
    """The newest frame that the source has seen, reported long before it can be committed."""

    sample: Sample
    frame_number: int
    instrument_time_s: float
    observed_s: float | None
    """When the frame appeared, on `time.monotonic`; None unless it was written just before that."""
    particles: Array
    """The particle rows that arrived with the frame; empty for a raw frame, which is not analysed yet."""


class ImageReader(Protocol):
    """Reads and decodes an image file. The daemon supplies one, because drivers may not import the imaging code."""

    def __call__(self, path: Path, may_end_black: bool = False) -> Image:
        """Return the image. Raise InputError if it is truncated or corrupt."""


class WorkSource(Protocol):
    """Turns files into work, each unit once. A method raises OSError if the directory is unreachable."""

    def update_listing(self, listing: DirectoryListing, now_s: float) -> None:
        """Use `listing`, the directory's current entries, in later polls."""

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        """Return the next work, or None if there is none at present."""

    def is_item_final(self, item: WorkItem) -> bool:
        """Return whether later files show that the instrument has finished writing the files of `item`."""

    @property
    def pending_count(self) -> int:
        """The number of items that were seen and not yet dispatched."""


class SourceState:
    """The registry of samples and dispatched work, and the queues through which work sources report."""

    def __init__(
        self,
        settings: Settings,
        mode: ScanMode,
        read_image: ImageReader,
        samples: Iterable[Sample] = (),
        recorded_ranges: dict[int, RangeSet] | None = None,
        item_versions: Array | None = None,
    ) -> None:
        """Pass a run's `samples`, `recorded_ranges` and `item_versions` (ITEM_VERSION_DTYPE) to resume it."""
        self.settings = settings
        self.mode = mode
        self.read_image = read_image
        self.started_s = time.monotonic()
        self.samples: dict[int, Sample] = {}
        self._keys_by_directory: defaultdict[str, list[int]] = defaultdict(list)
        self._keys_by_fingerprint: defaultdict[int, dict[int, None]] = defaultdict(dict)
        """Each value is an ordered set of sample keys."""
        self._key_by_location: dict[_SampleLocation, int] = {}
        self._sample_names: set[str] = set()
        for sample in samples:
            self._store_sample(sample)
        self.dispatched_ranges: defaultdict[int, RangeSet] = defaultdict(RangeSet, recorded_ranges or {})
        """For each sample key, the units that are recorded or on their way to the recorder."""
        self.item_index = ItemIndex(item_versions)
        self.sample_updates: deque[Sample] = deque()
        """The new and changed samples that are still to be sent to the recorder."""
        self.previews: deque[FramePreview] = deque(maxlen=_MAX_PREVIEW_COUNT)
        self.rejections: deque[WorkItemGroup] = deque()
        self.reads_images = True
        """False if workers read frames and collages themselves. Those items then have no digest."""
        self.is_in_flight: Callable[[int, int], bool] = lambda sample_key, start: False
        """Returns whether a dispatched item may still be withdrawn."""
        self.withdrawn_names: dict[Path, list[str]] = {}
        """For each directory, the files whose items were withdrawn because they changed."""
        self.replaced_keys: set[int] = set()
        """The samples whose list another run has overwritten."""

    @cached_property
    def settings_digest(self) -> int:
        """A hash of everything, besides its files, that decides how a sample is described."""
        return compute_stable_hash(self.settings.instrument.model_dump_json() + metadata.version("meltline"))

    def resolve_sample(
        self,
        directory: Path,
        label: str,
        kind: SampleKind,
        first_file: str = "",
        fingerprint: int = 0,
        sample_name: str = "",
    ) -> Sample:
        """Return the sample with this `label`, `kind` and `fingerprint` at its present location, or a new one."""
        directory_text = replace_surrogates(str(directory))
        first_file = replace_surrogates(first_file)
        key = _compute_sample_key(label, kind, fingerprint)
        if sample := self.samples.get(key):
            return sample.model_copy(update={"folder": directory_text, "first_file": first_file})
        sample_name = replace_surrogates(sample_name or label)
        if kind != NOTES_ONLY_KIND:
            sample_name = self._find_unused_name(sample_name)
        return Sample(
            key=key,
            name=sample_name,
            folder=directory_text,
            kind=kind,
            first_file=first_file,
            fingerprint=fingerprint,
            simulated=has_simulation_marker(directory),
        )

    def create_sample(
        self, directory: Path, label: str, kind: SampleKind, first_file: str = "", fingerprint: int = 0
    ) -> Sample:
        """Return a new sample, even if one with this `label`, `kind` and `fingerprint` exists."""
        labels = chain([label], (f"{label}\0{number}" for number in count(2)))
        unused_label = next(
            candidate for candidate in labels if _compute_sample_key(candidate, kind, fingerprint) not in self.samples
        )
        return self.resolve_sample(directory, unused_label, kind, first_file, fingerprint, sample_name=label)

    def list_samples_in(self, directory: Path) -> list[Sample]:
        """Return the samples of `directory`, oldest first."""
        return [self.samples[key] for key in self._keys_by_directory.get(replace_surrogates(str(directory)), ())]

    def find_sample_at(self, directory: Path, first_file: str, kind: SampleKind) -> Sample | None:
        """Return the sample of `kind` that was last published with this `directory` and `first_file`."""
        key = self._key_by_location.get(_SampleLocation(replace_surrogates(str(directory)), first_file, kind))
        return None if key is None else self.samples[key]

    def find_samples_by_fingerprint(self, fingerprint: int, *kinds: SampleKind) -> list[Sample]:
        """Return the samples with `fingerprint` whose kind is one of `kinds`, oldest first."""
        samples = (self.samples[key] for key in self._keys_by_fingerprint.get(fingerprint, ()))
        return [sample for sample in samples if sample.kind in kinds]

    def is_located_at(self, sample: Sample, path: Path) -> bool:
        """Return whether `sample` is still at `path`: its table file if it has numbered rows, else its directory."""
        sample = self.samples.get(sample.key, sample)
        location = Path(sample.folder, sample.first_file if sample.traits.has_numbered_rows else "")
        return str(location) == replace_surrogates(str(path))

    def detect_directory_move(self, match: IndexedItem, directory: Path, name: str, version: FileVersion) -> bool:
        """Return whether the directory of the item `match` was moved to `directory`, and if so publish the move.

        The file `name` in `directory` has the content of `match`. Only samples that are a whole directory can move.
        """
        sample = self.samples[match.sample_key]
        is_whole_directory = not (sample.is_notes_only or sample.traits.has_numbered_rows or sample.slide)
        if not is_whole_directory or self.is_located_at(sample, directory):
            return False
        old_directory = Path(sample.folder)
        is_same_file = match.signature == version.signature != stat_file(old_directory, name).signature
        if old_directory.is_dir() and not is_same_file:
            return False
        for moved_sample in self.list_samples_in(old_directory):
            if moved_sample.kind == sample.kind:
                self.publish_sample(moved_sample.model_copy(update={"folder": replace_surrogates(str(directory))}))
        return True

    def mark_former_directory(self, sample: Sample) -> None:
        """Record that the list of `sample` was in its directory, where its images may stay after the list has moved."""
        label = f"{sample.folder}\0{_MOVED_TOPIC}"
        marker = self.resolve_sample(
            Path(sample.folder), label, NOTES_ONLY_KIND, _MOVED_TOPIC, sample.fingerprint, sample.name
        )
        self.publish_sample(marker)

    def publish_sample(self, sample: Sample) -> None:
        """Store `sample` and queue it for the recorder, unless it is unchanged."""
        if self.samples.get(sample.key) != sample:
            self._store_sample(sample)
            self.sample_updates.append(sample)

    def publish_preview(
        self, sample: Sample, frame_number: int, instrument_time_s: float, particles: Array, last_absent_s: float
    ) -> None:
        """Queue a preview under `watch`. `last_absent_s` is the last time at which the frame was not there yet."""
        if self.mode != "live":
            return
        now_s = time.monotonic()
        observed_s = now_s if now_s - last_absent_s < _MAX_PREVIEW_DELAY_S else None
        self.previews.append(FramePreview(sample, frame_number, instrument_time_s, observed_s, particles))

    def reject_item(self, sample: Sample, item: WorkItem) -> None:
        """Queue the rejected `item` for the recorder, unless it was dispatched before."""
        equivalent_units = [item.start]
        if item.start < 0 and item.digest != compute_stable_hash(FILE_CHANGED_ERROR_CODE):
            # Run files without error codes identify a rejection by its file name, and their roll-over files by a hash
            # of the name and the reason.
            equivalent_units.append(compute_file_error_unit(item.name, UNKNOWN_ERROR_CODE))
            equivalent_units.append(-2 - compute_stable_hash(item.name + item.reason))
        if not any(unit in self.dispatched_ranges[sample.key] for unit in equivalent_units):
            self.rejections.append(self.mark_dispatched(WorkItemGroup(sample, "rejected", [item])))

    def reject_file(self, directory: Path, label: str, name: str, reason: str, code: str = "unreadable") -> None:
        """Reject a file that belongs to no sample. It is rejected once for each `code`."""
        sample = self.resolve_sample(directory, label, NOTES_ONLY_KIND)
        self.publish_sample(sample)
        self.reject_item(sample, WorkItem.from_file_error(name, reason, code))

    def is_file_rejected(self, label: str, name: str, code: str) -> bool:
        """Return whether `reject_file` has been called with these arguments, in this run."""
        sample_key = _compute_sample_key(label, NOTES_ONLY_KIND, 0)
        return compute_file_error_unit(name, code) in self.dispatched_ranges.get(sample_key, ())

    def set_directory_notes(
        self, directory: Path, label: str, notes: tuple[str, ...], topic: str = "", fingerprint: int = 0
    ) -> None:
        """Replace the directory's notes on `topic`. `fingerprint` is that of the list that they are about, if any."""
        topic_label = f"{label}\0{topic}" if topic else label
        previous = self.samples.get(_compute_sample_key(topic_label, NOTES_ONLY_KIND, fingerprint))
        previous_notes = previous.notes if previous else ()
        if notes != previous_notes:
            sample = self.resolve_sample(directory, topic_label, NOTES_ONLY_KIND, topic, fingerprint, sample_name=label)
            self.publish_sample(sample.model_copy(update={"notes": notes}))

    def read_file(self, directory: Path, name: str) -> FileContent:
        """Read a frame or a list's image, or only its signature if workers read the file themselves."""
        if self.reads_images:
            return read_file(directory, name)
        return FileContent(None, stat_file(directory, name))

    def register_work(self, work: WorkItemGroup) -> WorkItemGroup:
        """Mark `work` as dispatched, index the content of its items, and return it."""
        if work.kind != "windows":
            self.item_index.add_items(work.sample.key, work.items)
        return self.mark_dispatched(work)

    def mark_dispatched(self, work: WorkItemGroup) -> WorkItemGroup:
        """Add the units of `work` to `dispatched_ranges`, and return it."""
        for item in work.items:
            self.dispatched_ranges[work.sample.key].add_range(item.start, item.stop)
        return work

    def reload_work(self, work: WorkItemGroup, is_final: bool) -> WorkItemGroup | None:
        """Read the file of one corrupt item again, for another attempt.

        A frame or plain image that has changed may be a copy or belong to another run. Its item is then withdrawn,
        so that its work source examines the file again, and None is returned.
        """
        (item,) = work.items
        name = work.file_names[0]
        sample_key = work.sample.key
        if name is None:
            return work
        if sample_key in self.replaced_keys:  # the file with this name holds another run's pixels
            return replace(work, file_names=[None] * len(work.file_names))
        file = read_file(work.directory, name)
        if work.kind in ("frames", "images") and file.version.signature != item.signature:
            self.dispatched_ranges[sample_key].remove_value(item.start)
            self.item_index.remove_item(sample_key, item.start)
            self.withdrawn_names.setdefault(work.directory, []).append(name)
            return None
        contents = [file.data, *[None] * (len(work.file_names) - 1)]
        work = self.register_work(replace(work, items=[file.version.apply_to_item(item)], file_contents=contents))
        if is_final:
            self.item_index.mark_rejected(sample_key, item.start)
        return work

    def has_timed_out(self, since_s: float, now_s: float) -> bool:
        """Return whether a file that is unchanged since `since_s` is no longer waited for."""
        return self.mode == "finished" or now_s - since_s >= self.settings.pipeline.patience_s

    def _find_unused_name(self, name: str) -> str:
        candidates = chain([name], (f"{name} #{number}" for number in count(2)))
        return next(candidate for candidate in candidates if candidate not in self._sample_names)

    def _store_sample(self, sample: Sample) -> None:
        previous = self.samples.get(sample.key)
        if previous:
            if previous.folder != sample.folder:
                self._keys_by_directory[previous.folder].remove(sample.key)
            if previous.fingerprint != sample.fingerprint:
                del self._keys_by_fingerprint[previous.fingerprint][sample.key]
            self._key_by_location.pop(_SampleLocation.from_sample(previous), None)
        if not previous or previous.folder != sample.folder:
            self._keys_by_directory[sample.folder].append(sample.key)
        self._keys_by_fingerprint[sample.fingerprint][sample.key] = None
        self._key_by_location[_SampleLocation.from_sample(sample)] = sample.key
        if not sample.is_notes_only:
            self._sample_names.add(sample.name)
        self.samples[sample.key] = sample


class _SampleLocation(NamedTuple):
    directory: str
    first_file: str
    kind: SampleKind

    @classmethod
    def from_sample(cls, sample: Sample) -> _SampleLocation:
        return cls(sample.folder, sample.first_file, sample.kind)


def _compute_sample_key(label: str, kind: SampleKind, fingerprint: int) -> int:
    return compute_stable_hash(f"{label}/{kind}/{fingerprint}")
