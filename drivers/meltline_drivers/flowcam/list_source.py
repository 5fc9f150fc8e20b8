"""Read a growing particle list or data CSV, and provide its rows with their pixels as work items.

A list (`.lst`) is the table of particles that a FlowCam writes during one run, and a data CSV is its export. The pixels
are in collages, which each hold many particle images, or in one image per row. The sidecar files are the `.ctx`
(settings), the summary (totals, written when the run ends) and the `.edg` (outlines).

Rows are dispatched when they are sent for analysis. They are abandoned if a new run overwrites the list while they wait
for their images.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline_calibration.particle_features import rescale_features
from meltline_core.errors import InputError
from meltline_core.hashing import compute_stable_hash
from meltline_core.schema.samples import ListState, Sample, SampleKind
from meltline_core.schema.work_items import WorkItem, WorkItemGroup
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.item_index import IndexedItem
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.duplicate_detection import COPY_TOPIC, SELECTION_TOPIC, DuplicateDetector
from meltline_drivers.flowcam.list_fingerprint import get_clock_field
from meltline_drivers.flowcam.list_identity import ListSampleResolver
from meltline_drivers.flowcam.list_images import ListImageFinder
from meltline_drivers.flowcam.list_work import AbandonedRowQueue
from meltline_drivers.flowcam.reader import FileRewrittenError, ListReader
from meltline_drivers.flowcam.recorded_rows import ROW_HASH_KEY, hash_rows
from meltline_drivers.flowcam.row_dispatcher import RowDispatcher
from meltline_drivers.flowcam.rows import InvalidRows, ListRows, RowGroup, select_valid_rows
from meltline_drivers.flowcam.sample_builder import SampleBuilder
from meltline_drivers.flowcam.sidecar_files import SidecarFiles, read_particle_count


class _PublishedState(NamedTuple):
    """The values whose change requires the sample to be published again."""

    row_count: int | None
    list_state: ListState | None
    notes: list[str]
    timestamp_error: str


class ListSource:
    """The `WorkSource` of one list or data CSV. If a new run overwrites the file, it continues with that run."""

    def __init__(
        self, source_state: SourceState, duplicate_detector: DuplicateDetector, path: Path, label: str, sample_name: str
    ) -> None:
        self._source_state = source_state
        self._duplicate_detector = duplicate_detector
        self._path = path
        self._label = label
        self._kind: SampleKind = "export" if path.suffix.lower() == ".csv" else "list"
        self._listing = DirectoryListing(path.parent, [], [], [], [])
        self.image_finder = ListImageFinder(source_state, path)
        self._abandoned_rows = AbandonedRowQueue(source_state, path)
        self._changed_s = 0.0
        """When the listing, a sidecar file or the list last changed. Timeouts are measured from this time."""
        self._is_listing_new = False
        self._is_idle = False
        """Whether the file needs no reading, because it is recorded in full or rejected."""
        self._sample_resolver = ListSampleResolver(source_state, path, self._kind, label, sample_name)
        self.sibling_lists: list[str] = []
        """The other lists in the directory."""
        self._reset_run_state()

    def _reset_run_state(self) -> None:
        self._reader = ListReader(self._path)
        self._sidecar_files = SidecarFiles(self._path.stem)
        self._sample_builder: SampleBuilder | None = None
        self._published_state: _PublishedState | None = None
        self._dispatcher = RowDispatcher(
            self._source_state,
            self._path,
            self._kind,
            self.image_finder,
            has_sibling_lists=lambda: bool(self.sibling_lists),
            find_outline_names=lambda: self._find_sidecars(".edg"),
        )
        self._read_to_end_s = -np.inf
        """When the previous read reached the end of the file; minus infinity if it did not."""
        self._clock_field = ""
        self._span_s = (np.inf, -np.inf)
        """The earliest and latest row time so far, which `_clock_field` supplies."""

    def update_listing(self, listing: DirectoryListing, now_s: float) -> None:
        """Use `listing` to find images and sidecar files. A changed listing restarts the timeouts."""
        if listing != self._listing:
            self._listing = listing
            self._changed_s = now_s
        self.image_finder.update_listing(listing)
        self._is_listing_new = True

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        """Read new rows. Return the next rows that are ready, or None if there are none."""
        if self._has_run_moved:
            self._reset_run_state()  # Another `ListSource` reads the run under its new name.
        if work := self._abandoned_rows.poll_work(now_s):
            return work
        # An unreachable network share can appear as an empty directory, in which all collages would time out.
        if not self._is_in_listing:
            return None
        self._is_idle = self._sample_builder is None and (
            self._is_unchanged() or self._sample_resolver.is_rejected(now_s)
        )
        if self._is_idle:
            return None
        self._apply_file_changes(now_s)
        work = None if self._reader.is_at_end else self._dispatch_ready_rows(now_s)
        while work is None and self._dispatcher.can_accept_rows:
            self._read_next_block(now_s)
            if self._reader.is_at_end:
                break
            work = self._dispatch_ready_rows(now_s)
        return work or self._dispatch_ready_rows(now_s)

    def is_item_final(self, item: WorkItem) -> bool:
        """Return whether the file of `item` is complete, because a summary or a later collage exists."""
        return self._sidecar_files.summary is not None or item.name < self._dispatcher.last_collage_name

    @property
    def pending_count(self) -> int:
        """The number of awaited images and abandoned row groups, plus 1 while the list has unread rows."""
        if self._has_run_moved:
            return 0
        unread_count = 1 if self._has_unread_rows else 0
        return self._dispatcher.pending_count + len(self._abandoned_rows) + unread_count

    def get_pending_names(self) -> list[str]:
        """Return the names of the awaited collages, or the list's name if anything else is pending."""
        collage_names = self._dispatcher.get_pending_collage_names()
        if self._dispatcher.is_waiting_for_row_images or self._has_unread_rows or not collage_names:
            return [self._path.name]
        return [name or self._path.name for name in collage_names]

    @property
    def _has_run_moved(self) -> bool:
        builder = self._sample_builder
        return builder is not None and not self._source_state.is_located_at(builder.sample, self._path)

    @property
    def _is_in_listing(self) -> bool:
        return self._path.name in self._listing.other_file_names

    @property
    def _has_unread_rows(self) -> bool:
        return not (self._reader.is_at_end or self._is_idle) and self._is_in_listing

    def _apply_file_changes(self, now_s: float) -> None:
        # The sidecar files of a finished input are checked before its first and after its last queued rows.
        is_reload_due = self._source_state.mode != "finished" or not self._dispatcher.pending_count
        if is_reload_due and self._reload_sidecars():
            self._changed_s = now_s
            self._published_state = None
        if self._is_listing_new:
            self._dispatcher.switch_to_row_images()
        self._is_listing_new = False
        # Check this before dispatching, so that no row is joined with another run's image.
        if self._sample_builder and self._reader.is_rewritten():
            self._end_overwritten_run(now_s)

    def _is_unchanged(self) -> bool:
        """Return whether all rows are already recorded, with the same sidecar files and settings."""
        sample = self._sample_resolver.find_unchanged_sample(self._compute_context_signature)
        return sample is not None and not self._find_replaceable_items(sample)

    def _compute_context_signature(self) -> int:
        """Hash everything besides the list that determines its `Sample`. The result is stored in run files."""
        names = self._find_sidecars(".ctx") + self._sidecar_files.find_summaries(self._listing, self.sibling_lists)
        signatures = [stat_file(self._listing.directory, name).signature for name in names]
        return compute_stable_hash(repr((signatures, self.sibling_lists, self._source_state.settings_digest)))

    def _find_replaceable_items(self, sample: Sample) -> list[IndexedItem]:
        """Return the items to record again with pixels.

        Only `process` replaces rows. Under `watch`, the run file would show them twice until it is finalised.
        """
        has_images = self._listing.image_names or self.image_finder.image_subdirectories
        if self._source_state.mode != "finished" or not has_images:
            return []
        return self._source_state.item_index.get_items_without_pixels(sample.key)

    def _find_sidecars(self, suffix: str) -> list[str]:
        return self._sidecar_files.find_sidecars(self._listing, self.sibling_lists, suffix)

    def _reload_sidecars(self) -> bool:
        listing = self._exclude_stale_summaries()
        return self._sidecar_files.reload_if_changed(listing, self.sibling_lists, prefer_csv=self._kind == "export")

    def _exclude_stale_summaries(self) -> DirectoryListing:
        """Return the listing without any summary that an overwritten run left, which would end this run early."""
        predecessor_row_counts = self.image_finder.predecessor_row_counts
        if not predecessor_row_counts:
            return self._listing
        directory = self._path.parent
        list_modified_ns = stat_file(directory, self._path.name).modified_ns
        stale_names = set()
        for name in self._sidecar_files.find_summaries(self._listing, self.sibling_lists):
            if stat_file(directory, name).modified_ns >= list_modified_ns:
                continue
            particle_count = read_particle_count(directory / name)
            can_be_stale = self._source_state.mode == "live" or particle_count != self._reader.row_count
            if particle_count in predecessor_row_counts and can_be_stale:
                stale_names.add(name)
        current_names = [name for name in self._listing.other_file_names if name not in stale_names]
        return replace(self._listing, other_file_names=current_names)

    def _is_final(self, now_s: float) -> bool:
        """Return whether nothing more will be written to the run."""
        final_row_count = self._get_final_row_count()
        if final_row_count is None:
            return self._source_state.mode == "finished"
        has_all_rows = self._source_state.mode == "stopping" and self._reader.row_count >= final_row_count
        return has_all_rows or self._source_state.has_timed_out(self._changed_s, now_s)

    def _get_final_row_count(self) -> int | None:
        """Return the row count of a run that has ended (0 if it is not stated), or None if it may continue.

        A `.ctx` alone does not show the end, since it may be left from the previous run.
        """
        if summary := self._sidecar_files.summary:
            return summary.particle_count
        context = self._sidecar_files.context
        layout = self._reader.layout
        if layout and layout.declared_row_count is not None and context and context.frame_count:
            return layout.declared_row_count  # The software that writes legacy lists writes no summary.
        has_invalid_summary = any(name.lower().endswith(".txt") for name in self._sidecar_files.errors_by_name)
        return 0 if self._kind == "export" or has_invalid_summary else None

    def _read_next_block(self, now_s: float) -> None:
        file_signature = self._sample_resolver.read_signature()
        try:
            row_groups = self._reader.read_block(self._is_final(now_s))
        except FileRewrittenError:
            self._end_overwritten_run(now_s)
            return
        except InputError as error:
            self._reader.is_at_end = True
            row_groups = []
            if self._source_state.has_timed_out(self._changed_s, now_s):
                self._reject_list(str(error))
        if row_groups:
            self._changed_s = now_s
        valid_groups = select_valid_rows(row_groups)
        first_rows = valid_groups[0] if valid_groups else None
        if self._sample_builder is None and self._reader.layout and not self._start_run(first_rows, now_s):
            self._reset_run_state()
            self._reader.is_at_end = True
        builder = self._sample_builder
        if builder is None:
            return

        for rows in valid_groups:
            builder.frame_counter.add_frames(rows.particles["frame"], rows.get_integer_column("calibration"))
            self._extend_span(rows)
        is_first_block = self._reader.row_count == sum(group.stop - group.start for group in row_groups)
        self._update_sample(builder, now_s, is_first_block, file_signature)
        for group in row_groups:
            if isinstance(group, InvalidRows):
                self._reject_rows(group, builder.sample)
            else:
                self._enqueue_rows(group, builder)
        self._read_to_end_s = now_s if self._reader.is_at_end else -np.inf

    def _end_overwritten_run(self, now_s: float) -> None:
        if self._sample_builder:
            self._abandoned_rows.add_rows(self._sample_builder.sample, self._dispatcher.drain_rows(), now_s)
        self._reset_run_state()

    def _extend_span(self, rows: ListRows) -> None:
        times_s = rows.particles["instrument_time_s"]
        times_s = times_s[np.isfinite(times_s)]
        if len(times_s):
            self._clock_field = get_clock_field(rows)
            start_s, end_s = self._span_s
            self._span_s = (min(start_s, float(times_s.min())), max(end_s, float(times_s.max())))

    def _reject_list(self, reason: str) -> None:
        if self._sample_builder:
            rejection = WorkItem.from_file_error(self._path.name, reason)
            self._source_state.reject_item(self._sample_builder.sample, rejection)
        else:
            self._source_state.reject_file(self._path.parent, self._label, self._path.name, reason)

    def _start_run(self, first_rows: ListRows | None, now_s: float) -> bool:
        """Resolve the list's sample. Return False if the list must not be read; a note or a rejection says why."""
        if self._is_first_row_truncated():  # The hash of a truncated row would identify a new run.
            self._reject_list("it ends within its first row")
            return False
        if not self._duplicate_detector.acquire_table(self._listing, self._path.name):
            return False
        sample = self._sample_resolver.find_sample(self._reader.first_row_hash, now_s)
        if sample is None:
            return False
        for topic in (COPY_TOPIC, SELECTION_TOPIC):
            self._source_state.set_directory_notes(self._path.parent, self._label, (), topic, sample.fingerprint)
        self._abandoned_rows.discard_sample(sample.key)
        self.image_finder.start_run(sample)
        self._reload_sidecars()
        self._dispatcher.start_run(first_rows, self._find_replaceable_items(sample))
        self._sample_builder = SampleBuilder(self._source_state, sample, self._reader, first_rows)
        return True

    def _is_first_row_truncated(self) -> bool:
        """Detect a missing newline after the only row. That is valid only in a manually written CSV."""
        if self._reader.row_count != 1 or not self._reader.ends_without_newline:
            return False
        if summary := self._sidecar_files.summary:
            return summary.particle_count > 1
        return self._kind == "list" or bool(self._sidecar_files.errors_by_name)

    def _is_complete(self, now_s: float) -> bool:
        """Return whether all rows of the run have been read."""
        reader = self._reader
        summary = self._sidecar_files.summary
        matches_summary = (
            summary is not None
            and summary.particle_count == reader.row_count
            and not self._sidecar_files.errors_by_name
            and not reader.truncated_line_number
        )
        return reader.is_at_end and (self._is_final(now_s) or matches_summary)

    def _update_sample(self, builder: SampleBuilder, now_s: float, is_first_block: bool, file_signature: int) -> None:
        """Publish the sample again if its `_PublishedState` has changed."""
        is_complete = self._is_complete(now_s)
        notes = [
            f"{name} came after its rows had been recorded; `meltline process` on this run file gives them pixels"
            for name in self._dispatcher.missing_collage_names
            if self._listing.find_image(name)
        ]
        list_state = None
        if is_complete:
            list_state = ListState(
                file_signature=file_signature,
                context_signature=self._compute_context_signature(),
                row_count=self._reader.row_count,
                clock=self._clock_field,
                span_s=self._span_s if self._clock_field else None,
            )
        row_count = self._reader.row_count if is_complete or is_first_block else None
        state = _PublishedState(row_count, list_state, notes, self._reader.timestamp_error)
        if state != self._published_state:
            builder.update_sample(self._sidecar_files, is_complete, notes, list_state)
            self._published_state = state

    def _reject_rows(self, rows: InvalidRows, sample: Sample) -> None:
        for start, stop in self._find_undispatched_ranges(rows, sample):
            rejection = WorkItem(self._path.name, rows.start + start, rows.start + stop, rows.reason)
            self._source_state.reject_item(sample, rejection)

    def _enqueue_rows(self, rows: ListRows, builder: SampleBuilder) -> None:
        rows.extra_columns[ROW_HASH_KEY] = hash_rows(rows)  # Hash the sizes before they are rescaled.
        if builder.size_factor != 1:
            rescale_features(rows.particles, builder.size_factor)
        self._dispatcher.add_replacements(rows)
        for start, stop in self._find_undispatched_ranges(rows, builder.sample):
            new_rows = rows[start:stop]
            last_frame, last_time_s = new_rows.particles[["frame", "instrument_time_s"]][-1].item()
            last_absent_s = self._read_to_end_s if self._reader.is_at_end else -np.inf
            self._source_state.publish_preview(
                builder.sample, last_frame, last_time_s, new_rows.particles, last_absent_s
            )
            self._dispatcher.add_rows(new_rows)

    def _find_undispatched_ranges(self, rows: RowGroup, sample: Sample) -> list[list[int]]:
        """Return `[start, stop]`, relative to `rows.start`, of each range of `rows` that is not yet dispatched."""
        dispatched_ranges = self._source_state.dispatched_ranges[sample.key]
        new_mask = ~dispatched_ranges.contains_values(np.arange(rows.start, rows.stop))
        boundary_indices = np.flatnonzero(np.diff(new_mask, prepend=False, append=False))
        return list(boundary_indices.reshape(-1, 2).tolist())

    def _dispatch_ready_rows(self, now_s: float) -> WorkItemGroup | None:
        if self._sample_builder is None:
            return None
        context = self._sidecar_files.context
        return self._dispatcher.poll_work(
            self._sample_builder.sample,
            now_s,
            is_final=self._is_final(now_s),
            has_more_rows=not self._reader.is_at_end,
            saves_images=context is None or context.saves_images is not False,
        )
