"""Reads a plain directory of particle images, one particle each. An image is identified by its content.

A digest is a hash of a file's content, and a signature is a hash of its name, size and times. A file is examined once
it needs no further check, and deferred while it may be incomplete. Its item is withdrawn (cancelled) if the file was
corrupt and has changed since. A unit is the integer that identifies an image in its sample.
"""

from collections import deque
from contextlib import suppress
from pathlib import Path

from meltline_core.hashing import compute_stable_hash
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import FILE_CHANGED_ERROR_CODE, WorkItem, WorkItemGroup
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_tracker import FileTracker
from meltline_drivers.discovery.file_versions import (
    FileContent,
    FileVersion,
    has_sensor_noise,
    hash_image_file,
    read_file,
    stat_file,
)
from meltline_drivers.discovery.item_index import IndexedItem
from meltline_drivers.discovery.source_state import REPROCESS_ADVICE, SourceState
from meltline_drivers.image_directory.tiff_pages import count_planes, is_tiff_name, iterate_earlier_contents

MAX_IMAGES_PER_WORK = 192
_MAX_BYTES_PER_WORK = 8_000_000
_SINGLE_PAGE_TIMEOUT_S = 2.0
"""Under `watch`, how long a TIFF of one page must be unchanged before it is read."""
_MAX_COMPARED_IMAGES = 64
_SAMPLE_KIND = "images"


class ImageDirectorySource:
    """The `WorkSource` for a directory of images.

    An image's unit is the hash of its name, so new content under a recorded name starts the directory's next sample.
    """

    def __init__(self, source_state: SourceState, directory: Path, label: str, notes: tuple[str, ...]) -> None:
        self._source_state = source_state
        self._directory = directory
        self._label = label
        self._file_tracker = FileTracker(source_state, directory, label)
        self._queued_names: deque[str] = deque()
        self._samples: list[Sample] = []
        """The samples of this directory, oldest first."""
        self._image_names: list[str] = []
        self._units_by_directory: dict[str, set[int]] = {}
        """A cache of the name hashes in other directories, valid for one listing."""
        self._is_copy_by_sample: dict[int, bool] = {}
        """A cache for `_is_copy_of_sample`, valid for one listing."""
        self._deferred_stacks: set[str] = set()
        """The TIFFs with several pages, which wait for the full timeout."""
        self._sample_fields = {
            "um_per_px": source_state.settings.instrument.resolve_um_per_px(),
            "fringe_px": source_state.settings.segmentation.fringe_px,
            "segmentation": source_state.settings.segmentation,
            "no_volume_reason": "plain images record no imaged volume",
            "notes": notes,
        }
        """The `Sample` fields that are set on the directory's current sample."""

    def update_listing(self, listing: DirectoryListing, now_s: float) -> None:
        """Queue the images that are new or have changed."""
        self._queued_names = deque(self._file_tracker.select_changed(listing.image_names))
        self._image_names = listing.image_names
        self._units_by_directory = {}
        self._is_copy_by_sample = {}
        self._deferred_stacks.intersection_update(self._queued_names)

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        """Return the next queued images of one sample, or None if there are none."""
        self._queued_names.extendleft(self._file_tracker.pop_withdrawn_names())
        self._refresh_samples()
        items: list[WorkItem] = []
        contents: list[bytes | None] = []
        byte_count = 0
        while self._queued_names and len(items) < MAX_IMAGES_PER_WORK and byte_count < _MAX_BYTES_PER_WORK:
            name = self._queued_names[0]
            unit = compute_stable_hash(name)
            try:
                file = self._read_if_new(name, unit, now_s)
            except OSError:
                if items:  # they are already marked as examined, and the next poll raises the error again
                    break
                raise
            if file and self._needs_new_sample(unit):
                if items:
                    break
                if not self._start_sample(name, file.version, now_s):
                    file = None
            if file:
                item = WorkItem(name, unit, unit + 1, "", *file.version)
                items.append(item)
                contents.append(file.data)
                byte_count += len(file.data or b"")
                self._source_state.item_index.add_items(self._samples[-1].key, [item])
                self._file_tracker.mark_examined(name, file.version)
            self._queued_names.popleft()
        if not items:
            self._file_tracker.report_duplicates()
            return None
        names: list[str | None] = [item.name for item in items]
        work = WorkItemGroup(self._samples[-1], "images", items, self._directory, names, file_contents=contents)
        return self._source_state.mark_dispatched(work)

    def is_item_final(self, item: WorkItem) -> bool:
        """Return False: images have no order, so a later file says nothing about an earlier one."""
        return False

    @property
    def pending_count(self) -> int:
        """The number of queued and deferred images."""
        return len(self._queued_names) + len(self._file_tracker.deferred_names)

    def get_pending_names(self) -> list[str]:
        """Return the queued and deferred images."""
        return [*self._queued_names, *self._file_tracker.deferred_names]

    def _refresh_samples(self) -> None:
        samples = self._source_state.list_samples_in(self._directory)
        self._samples = [sample for sample in samples if sample.kind == _SAMPLE_KIND]
        if self._samples:
            self._samples[-1] = self._samples[-1].model_copy(update=self._sample_fields)
            self._source_state.publish_sample(self._samples[-1])

    def _needs_new_sample(self, unit: int) -> bool:
        return not self._samples or unit in self._source_state.dispatched_ranges[self._samples[-1].key]

    def _start_sample(self, name: str, version: FileVersion, now_s: float) -> bool:
        """Start the directory's next sample with the image `name`, and return whether it was started.

        A corrupt file returns False, because an incomplete copy of a recorded image must not start a sample.
        """
        if self._samples or self._source_state.mode != "finished":
            image = self._file_tracker.decode_or_defer(name, version, now_s, is_recorded=bool(self._samples))
            if image is None:
                return False
        sample = self._source_state.create_sample(self._directory, self._label, _SAMPLE_KIND)
        self._source_state.publish_sample(sample.model_copy(update=self._sample_fields))
        self._refresh_samples()
        return True

    def _read_if_new(self, name: str, unit: int, now_s: float) -> FileContent | None:
        """Return the file, unless its content is recorded already or cannot be identified yet."""
        source_state = self._source_state
        sample_keys = [sample.key for sample in self._samples if unit in source_state.dispatched_ranges[sample.key]]
        if any(source_state.is_in_flight(sample_key, unit) for sample_key in sample_keys):
            self._file_tracker.deferred_names.add(name)
            return None
        indexed_items = (source_state.item_index.get_item(sample_key, unit) for sample_key in sample_keys)
        recorded_items = [item for item in indexed_items if item and item.signature]
        if recorded_items:
            version = stat_file(self._directory, name)
            if any(item.signature == version.signature for item in recorded_items):
                self._file_tracker.mark_examined(name, version)
                return None
        file = self._read_if_complete(name, now_s)
        if file is None:
            self._file_tracker.deferred_names.add(name)
            return None
        if sample_keys and not recorded_items:  # it was recorded without a digest
            source_state.item_index.add_items(sample_keys[-1], [WorkItem(name, unit, unit + 1, "", *file.version)])
        elif not any(item.digest == file.version.digest for item in recorded_items):
            if not _has_appended_pages(file, recorded_items):
                return None if self._skip_duplicate(name, unit, file.version, now_s) else file
            reason = (
                f"pages were appended after its particle had been recorded from the earlier ones; {REPROCESS_ADVICE}"
            )
            source_state.reject_file(self._directory, self._label, name, reason, FILE_CHANGED_ERROR_CODE)
        self._file_tracker.mark_examined(name, file.version)
        return None

    def _read_if_complete(self, name: str, now_s: float) -> FileContent | None:
        """Return the file's content, or None for a TIFF to which pages may still be appended."""
        if self._source_state.mode != "live" or not is_tiff_name(name):
            return read_file(self._directory, name)
        version = stat_file(self._directory, name)
        since_s = self._file_tracker.track_unchanged_since(name, version, now_s)
        if self._source_state.has_timed_out(since_s, now_s):
            return read_file(self._directory, name)
        if name in self._deferred_stacks or now_s - since_s < _SINGLE_PAGE_TIMEOUT_S:
            return None
        file = read_file(self._directory, name)
        if count_planes(file.data or b"") > 1:
            self._deferred_stacks.add(name)
            return None
        return file

    def _skip_duplicate(self, name: str, unit: int, version: FileVersion, now_s: float) -> bool:
        """Return whether the file is a recorded image that was renamed, moved or copied."""
        matches = self._source_state.item_index.find_by_digest(version.digest)
        if not matches:
            return False
        same_name_matches = [
            match for match in matches if match.start == unit and self._is_copy_of_sample(match.sample_key)
        ]
        is_directory_moved = not self._samples and any(
            self._source_state.detect_directory_move(match, self._directory, name, version)
            for match in same_name_matches
        )
        if is_directory_moved:
            self._refresh_samples()
            return self._read_if_new(name, unit, now_s) is None
        originals = (match for match in matches if match in same_name_matches or self._is_renamed(match, version))
        original = next(originals, None)
        if original is None:
            image = self._file_tracker.try_decode_image(name)
            if image is None or not has_sensor_noise(image):
                return False
            original = matches[0]
        self._file_tracker.mark_duplicate(name, version, original)
        return True

    def _is_copy_of_sample(self, sample_key: int) -> bool:
        """Return whether at least half of the images that share a name with that sample's also share their content.

        One equal name and content is no evidence: every sample may have a `1.png` that is the same small mask.
        """
        if sample_key in self._is_copy_by_sample:
            return self._is_copy_by_sample[sample_key]
        comparisons: list[bool] = []
        for name in self._image_names:
            if item := self._source_state.item_index.get_item(sample_key, compute_stable_hash(name)):
                comparisons.append(read_file(self._directory, name).version.digest == item.digest)
                if len(comparisons) == _MAX_COMPARED_IMAGES:
                    break
        self._is_copy_by_sample[sample_key] = 2 * sum(comparisons) >= len(comparisons)
        return self._is_copy_by_sample[sample_key]

    def _is_renamed(self, match: IndexedItem, version: FileVersion) -> bool:
        """Return whether the file has the mtime of `match`, and the file of `match` is gone."""
        if match.modified_ns != version.modified_ns:
            return False
        directory = self._source_state.samples[match.sample_key].folder
        if directory not in self._units_by_directory:
            self._units_by_directory[directory] = set()
            with suppress(FileNotFoundError):
                image_names = DirectoryListing.from_directory(Path(directory)).image_names
                self._units_by_directory[directory].update(map(compute_stable_hash, image_names))
        return match.start not in self._units_by_directory[directory]


def _has_appended_pages(file: FileContent, recorded_items: list[IndexedItem]) -> bool:
    """Return whether `file` is the TIFF of one of `recorded_items` with more pages."""
    if not (recorded_items and file.data):
        return False
    digests = {item.digest for item in recorded_items}
    return any(hash_image_file(content) in digests for content in iterate_earlier_contents(file.data))
