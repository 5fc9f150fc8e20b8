"""Turns the files of a `RowFileFormat` into work items: each row once, also across restarts, copies and renames.

A work item is a range of rows with their pixels, so workers need neither the files nor the plug-in.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from meltline_core.errors import InputError
from meltline_core.hashing import compute_stable_hash
from meltline_core.io.file_types import is_image_file_name
from meltline_core.schema.samples import ListState, Sample
from meltline_core.schema.work_items import EMBEDDED_IMAGE_DTYPE, FILE_CHANGED_ERROR_CODE, WorkItem, WorkItemGroup
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.types import Array
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.source_state import REPROCESS_ADVICE, SourceState
from meltline_drivers.formats.input_format import FormatScanner, ScannedDirectory
from meltline_drivers.formats.row_file_copies import CopyDetector, has_main_file
from meltline_drivers.formats.row_file_reader import ParsedSample, parse_files
from meltline_drivers.formats.row_files import ImageRow, RowFileFormat, SampleContent

MAX_ROWS_PER_ITEM = 192
_MAX_BYTES_PER_ITEM = 8_000_000
_SETTLE_TIME_S = 2.0
"""Under `watch`, how long a sample's files must be unchanged before they are parsed."""


@dataclass
class _FileSet:
    """One version of the files that share a stem."""

    names_by_suffix: dict[str, str]
    signature: int
    unchanged_since_s: float
    is_examined: bool = False
    error: InputError | None = None
    """Why this version could not be read. It is kept so that the files are not parsed again until they change."""

    @property
    def main_name(self) -> str:
        return next(iter(self.names_by_suffix.values()))


class RowFileScanner(FormatScanner):
    """Takes the files of one `RowFileFormat` out of a directory's listing, and reads them."""

    def __init__(self, source_state: SourceState, directory: ScannedDirectory, input_format: RowFileFormat) -> None:
        super().__init__(source_state, directory)
        self._format = input_format

    @override
    def scan_listing(self, listing: DirectoryListing, now_s: float) -> DirectoryListing:
        claimed_names = set(self._format.select_file_names(listing))
        if claimed_names and not self.work_sources:
            self.work_sources[""] = _RowFileSource(self._source_state, self._directory, self._format)
        selected_names = self._directory.selected_names
        if not selected_names:
            claimed_names |= self._skip_unsupported_files(listing)
        if not claimed_names:
            return listing
        other_names = [name for name in listing.other_file_names if name not in claimed_names]
        image_names = [name for name in listing.image_names if name not in claimed_names]
        if selected_names and selected_names.isdisjoint(other_names):
            image_names = [name for name in image_names if name in selected_names]
        return replace(
            listing,
            other_file_names=other_names,
            image_names=image_names,
            calibration_image_names=[name for name in listing.calibration_image_names if name not in claimed_names],
        )

    @override
    def get_pending_names(self) -> list[str]:
        source = self.work_sources.get("")
        return source.get_pending_names() if isinstance(source, _RowFileSource) else []

    def _skip_unsupported_files(self, listing: DirectoryListing) -> set[str]:
        skip_reasons = {}
        for name in listing.other_file_names:
            if description := self._format.describe_unsupported_file(name):
                skip_reasons[name] = f"not read: such a file {description}"
        self._directory.skip_reasons |= skip_reasons
        return set(skip_reasons)


class _RowFileSource:
    """The `WorkSource` for all samples of one format in one directory. It holds one sample in memory at a time."""

    def __init__(self, source_state: SourceState, directory: ScannedDirectory, input_format: RowFileFormat) -> None:
        self._source_state = source_state
        self._directory = directory
        self._format = input_format
        self._copy_detector = CopyDetector(source_state, input_format)
        self._file_sets: dict[str, _FileSet] = {}
        self._queue: deque[_FileSet] = deque()
        self._open_file_name: str | None = None
        self._open_work: Iterator[WorkItemGroup] = iter(())

    def update_listing(self, listing: DirectoryListing, now_s: float) -> None:
        file_sets = {}
        for stem, names_by_suffix in self._group_file_names(listing).items():
            signature = self._read_signature(names_by_suffix)
            file_set = self._file_sets.get(stem)
            if file_set is None or file_set.signature != signature:
                file_set = _FileSet(names_by_suffix, signature, now_s)
            file_sets[stem] = file_set
        self._file_sets = file_sets
        self._queue = deque(file_set for file_set in file_sets.values() if not file_set.is_examined)

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        while (work := next(self._open_work, None)) is None:
            self._open_file_name = None
            if not self._queue:
                return None
            self._examine_files(self._queue[0], now_s)
            self._queue.popleft()
        return work

    def is_item_final(self, item: WorkItem) -> bool:
        return any(file_set.main_name == item.name for file_set in self._file_sets.values())

    @property
    def pending_count(self) -> int:
        return len(self.get_pending_names())

    def get_pending_names(self) -> list[str]:
        names = [file_set.main_name for file_set in self._file_sets.values() if not file_set.is_examined]
        if self._open_file_name:
            names.append(self._open_file_name)
        return names

    def _group_file_names(self, listing: DirectoryListing) -> dict[str, dict[str, str]]:
        """Return the selected samples' file names by stem and suffix, in the order of the format's suffixes."""
        names = self._format.select_file_names(listing)
        if selected_names := self._directory.selected_names:
            selected_stems = {self._format.split_file_name(name)[0] for name in names if name in selected_names}
            names = [name for name in names if self._format.split_file_name(name)[0] in selected_stems]
        names_by_stem = self._format.group_file_names(names)
        grouped_names = {name for names_by_suffix in names_by_stem.values() for name in names_by_suffix.values()}
        reason = "not read: another file has the same name, apart from the case of its suffix"
        self._directory.skip_reasons |= dict.fromkeys(set(names) - grouped_names, reason)
        return names_by_stem

    def _read_signature(self, names_by_suffix: dict[str, str]) -> int:
        signatures = [stat_file(self._directory.path, name).signature for name in names_by_suffix.values()]
        return compute_stable_hash(str(signatures))

    def _examine_files(self, file_set: _FileSet, now_s: float) -> None:
        """Open `file_set` for dispatch, or reject it, or leave it unexamined until the next listing."""
        if self._is_fully_recorded(file_set):
            file_set.is_examined = True
            return
        if self._source_state.mode == "live" and now_s - file_set.unchanged_since_s < _SETTLE_TIME_S:
            return
        if file_set.error is None:
            try:
                self._open_sample(file_set)
            except InputError as error:
                file_set.error = InputError(error.message, code=error.code)  # its traceback would hold the pixels
        if file_set.error and self._source_state.has_timed_out(file_set.unchanged_since_s, now_s):
            self._source_state.reject_file(
                self._directory.path,
                self._directory.label,
                file_set.main_name,
                file_set.error.message,
                file_set.error.code,
            )
            file_set.is_examined = True

    def _is_fully_recorded(self, file_set: _FileSet) -> bool:
        sample = self._find_sample_at(file_set)
        if sample is None or sample.list_state is None:
            return False
        row_count = sample.list_state.row_count
        if sample.list_state != self._build_list_state(file_set, row_count):
            return False
        return bool(self._source_state.dispatched_ranges[sample.key].contains_values(np.arange(row_count)).all())

    def _open_sample(self, file_set: _FileSet) -> None:
        self._check_images_are_unrecorded(file_set)
        parsed = parse_files(self._format, self._directory.path, file_set.names_by_suffix)
        has_changed = self._read_signature(file_set.names_by_suffix) != file_set.signature
        if has_changed and self._source_state.mode != "finished":
            return
        sample = self._resolve_sample(file_set, parsed)
        file_set.is_examined = True
        if sample:
            self._source_state.publish_sample(self._describe_sample(sample, file_set, parsed))
            self._open_file_name = file_set.main_name
            self._open_work = self._iter_new_work(sample.key, file_set, parsed)

    def _check_images_are_unrecorded(self, file_set: _FileSet) -> None:
        """Raise InputError if an image of `file_set` arrived so early that it was recorded as a plain image."""
        for name in filter(is_image_file_name, file_set.names_by_suffix.values()):
            unit = compute_stable_hash(name)
            for sample in self._source_state.list_samples_in(self._directory.path):
                if unit in self._source_state.dispatched_ranges.get(sample.key, ()):
                    reason = f"it came after {name} had been recorded as a plain image; {REPROCESS_ADVICE}"
                    raise InputError(reason, code="late_file")

    def _find_sample_at(self, file_set: _FileSet) -> Sample | None:
        first_file = replace_surrogates(file_set.main_name)
        return self._source_state.find_sample_at(self._directory.path, first_file, self._format.kind)

    def _resolve_sample(self, file_set: _FileSet, parsed: ParsedSample) -> Sample | None:
        """Return the sample that the files continue or begin; None if they only repeat another file set."""
        sample = self._find_sample_at(file_set)
        row_count = len(parsed.content.rows)
        if sample and sample.vendor_rows:
            if row_count < sample.vendor_rows or not self._copy_detector.matches_dispatched_items(sample, parsed):
                reason = f"its rows changed after they had been recorded; {REPROCESS_ADVICE}"
                raise InputError(reason, code=FILE_CHANGED_ERROR_CODE)
            return sample
        original = self._copy_detector.find_original(parsed, sample)
        if original is None:
            stem, _ = self._format.split_file_name(file_set.main_name)
            label = f"{self._directory.label}/{stem}"
            return sample or self._source_state.create_sample(self._directory.path, label, self._format.kind)
        if sample:  # it was an incomplete copy, whose volume the original counts
            changes = {"vendor_volume_ml": None, "first_file": "", "list_state": None, "fingerprint": 0}
            self._source_state.publish_sample(sample.model_copy(update=changes))
        if _should_replace_files(original, parsed.content):
            return original
        self._report_duplicate(file_set.main_name, original, parsed.content)
        return None

    def _report_duplicate(self, file_name: str, original: Sample, content: SampleContent) -> None:
        note = f"{replace_surrogates(file_name)} is left out: the same content is recorded as {original.name}"
        if content.volume_ml not in (None, original.vendor_volume_ml):
            note += f", but with volume_ml {original.vendor_volume_ml} in place of {content.volume_ml}"
        um_per_px = self._source_state.settings.instrument.resolve_um_per_px(content.um_per_px)
        if um_per_px not in (None, original.um_per_px):
            note += f", but with um_per_px {original.um_per_px} in place of {um_per_px}"
        self._source_state.set_directory_notes(self._directory.path, self._directory.label, (note,), topic=file_name)

    def _describe_sample(self, sample: Sample, file_set: _FileSet, parsed: ParsedSample) -> Sample:
        content = parsed.content
        settings = self._source_state.settings
        return sample.model_copy(
            update={
                "folder": replace_surrogates(str(self._directory.path)),
                "first_file": replace_surrogates(file_set.main_name),
                "fingerprint": parsed.fingerprint,
                "rows_digest": parsed.hash_rows(0, len(content.rows)),
                "plugin_traits": self._format.traits,
                "um_per_px": settings.instrument.resolve_um_per_px(content.um_per_px),
                "fringe_px": settings.segmentation.fringe_px,
                "segmentation": settings.segmentation,
                "utc_offset_s": content.utc_offset_s,
                "vendor_volume_ml": content.volume_ml,
                "vendor_rows": len(content.rows),
                "no_volume_reason": content.no_volume_reason if content.volume_ml is None else "",
                "list_state": self._build_list_state(file_set, len(content.rows)),
                "notes": content.notes,
            }
        )

    def _build_list_state(self, file_set: _FileSet, row_count: int) -> ListState:
        return ListState(
            file_signature=file_set.signature,
            context_signature=self._source_state.settings_digest,
            row_count=row_count,
            clock="",
            span_s=None,
        )

    def _iter_new_work(self, sample_key: int, file_set: _FileSet, parsed: ParsedSample) -> Iterator[WorkItemGroup]:
        """Yield the rows that are not dispatched. After a crash, those need not be the last ones."""
        rows = parsed.content.rows
        dispatched_rows = self._source_state.dispatched_ranges[sample_key]
        start = 0
        while start < len(rows):
            stop = start
            byte_count = 0
            max_stop = min(start + MAX_ROWS_PER_ITEM, len(rows))
            while stop < max_stop and byte_count < _MAX_BYTES_PER_ITEM and stop not in dispatched_rows:
                byte_count += rows[stop].image.size
                stop += 1
            if stop == start:
                start += 1
                continue
            item = WorkItem(file_set.main_name, start, stop, rows_digest=parsed.hash_rows(start, stop))
            sample = self._source_state.samples[sample_key]
            arrays = _pack_rows(list(rows[start:stop]))
            yield self._source_state.register_work(
                WorkItemGroup(sample, "embedded_images", [item], self._directory.path, [None], arrays)
            )
            start = stop


def _should_replace_files(original: Sample, content: SampleContent) -> bool:
    """Return whether the copy with `content` has more rows or metadata than `original`, or is `original` moved."""
    original_row_count = original.vendor_rows or 0
    if len(content.rows) != original_row_count:
        return len(content.rows) > original_row_count
    value_pairs = ((original.vendor_volume_ml, content.volume_ml), (original.utc_offset_s, content.utc_offset_s))
    if any(recorded is not None and stated is None for recorded, stated in value_pairs):
        return False
    adds_metadata = any(recorded is None and stated is not None for recorded, stated in value_pairs)
    return adds_metadata or not has_main_file(original)


def _pack_rows(rows: list[ImageRow]) -> dict[str, Array]:
    descriptions = [
        (row.source_id, row.instrument_time_s, row.frame, row.left_px, row.top_px, *np.atleast_3d(row.image).shape)
        for row in rows
    ]
    return {
        "rows": np.array(descriptions, EMBEDDED_IMAGE_DTYPE),
        "pixels": np.concatenate([row.image.ravel() for row in rows]),
    }
