"""Turn the raw frames (whole camera images) of one FlowCam run into work items, with backgrounds and capture times.

A frame is dispatched when it is sent for analysis. Its unit is the integer that identifies it in the run file: its
number, or the hash of its name. The run's `.ctx` file holds the instrument's settings, and is parsed as `context`.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.schema.particle_columns import create_particle_rows
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import WorkItem, WorkItemGroup
from meltline_core.settings.pipeline import SegmentationSettings
from meltline_core.types import Array
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import FileContent, stat_file
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.background import BackgroundSelector
from meltline_drivers.flowcam.ctx_file import FlowCamContext
from meltline_drivers.flowcam.frame_sequence import create_frame_sequence
from meltline_drivers.flowcam.previous_run import find_previous_run
from meltline_drivers.flowcam.sample_metadata import SampleMetadata, resolve_frame_volume, resolve_pixel_size
from meltline_drivers.flowcam.sidecar_files import SidecarFiles

_MAX_PIXELS_PER_WORK = 16_000_000
_MAX_FRAMES_PER_WORK = 32
_CLOCK_TOLERANCE_S = 600
"""File times within this of the times that the `.ctx` implies are capture times, and not those of a later copy."""

NewFrameReader = Callable[[str], FileContent | None]
"""Reads a frame by name, and returns None if its content is already recorded."""


class FrameRun:
    """Queues the frames of one run, dispatches them in groups, and keeps the run's `Sample` up to date."""

    def __init__(self, source_state: SourceState, directory: Path, sample: Sample, started_ns: int) -> None:
        """Pass the modification time of the first frame as `started_ns`, or 0 if it is unknown."""
        self._source_state = source_state
        self._directory = directory
        self._sample = sample
        self.started_ns = started_ns
        self.sequence = create_frame_sequence(sample.first_file)
        self.is_superseded = False
        """Whether a later run has started in the directory. The `.ctx` there then describes that run."""
        self.last_dispatched_name = ""
        self._background_note = ""
        self._listing = DirectoryListing(directory, [], [], [], [])
        self._sidecar_files = SidecarFiles(directory.name)
        self._background_selector: BackgroundSelector | None = None
        self._frame_shape: tuple[int, ...] = ()
        self._first_frame_s = 0.0
        self._context_start_s: float | None = None
        self._pending_frame_numbers: Array = np.empty(0, np.int64)
        self._queue_empty_s = -np.inf
        """The last poll at which no frame was queued."""
        self._last_previewed_frame = -1

    @property
    def sample(self) -> Sample:
        """The run's sample, as last published."""
        return self._sample

    @property
    def pending_count(self) -> int:
        """The number of queued frames."""
        return len(self._pending_frame_numbers)

    @property
    def last_frame_name(self) -> str:
        """The name of the frame with the greatest number, or "" if there is none."""
        frame_numbers = self.sequence.frame_numbers
        return self.sequence.get_name(int(frame_numbers[-1])) if len(frame_numbers) else ""

    def get_pending_names(self) -> list[str]:
        """Return the file names of the queued frames."""
        return [self.sequence.get_name(number) for number in self._pending_frame_numbers.tolist()]

    def get_dispatched_unit(self, name: str) -> int | None:
        """Return the unit of `name` if this run has dispatched a frame with that name, and otherwise None."""
        unit = self.sequence.get_unit(name)
        return unit if unit is not None and unit in self._source_state.dispatched_ranges[self._sample.key] else None

    def update_listing(self, listing: DirectoryListing) -> None:
        """Use `listing` to find calibration images and sidecar files."""
        self._listing = listing
        if self._background_selector:
            self._background_selector.invalidate_missing_frames()

    def add_frames(self, names: list[str]) -> None:
        """Add the frames `names` to this run, and queue those that are not yet dispatched."""
        frame_numbers = self.sequence.add_names(names)
        dispatched_units = self._source_state.dispatched_ranges[self._sample.key]
        dispatched_mask = dispatched_units.contains_values(self.sequence.to_units(frame_numbers))
        self._pending_frame_numbers = np.union1d(self._pending_frame_numbers, frame_numbers[~dispatched_mask])

    def clear_queue(self) -> None:
        """Remove all frames from the queue."""
        self._pending_frame_numbers = self._pending_frame_numbers[:0]

    def find_next_frames(self) -> list[str]:
        """Return the existing frames that follow the last one, without a listing, which can take seconds."""
        names: list[str] = []
        while name := self.sequence.get_next_name(len(names)):
            if not (self._directory / name).exists():
                break
            names.append(name)
        next_calibration_name = f"cal_image_{len(self._listing.calibration_image_names) + 1:06d}.tif"
        if names and (self._directory / next_calibration_name).exists():
            self._listing.calibration_image_names.append(next_calibration_name)
        return names

    def poll_work(self, now_s: float, read_new_frame: NewFrameReader) -> WorkItemGroup | None:
        """Return the next group of frames with a common background, or None if none is ready."""
        if self.is_superseded and not self.pending_count:
            return None
        selector = self._background_selector or self._initialise_from_first_frame()
        if selector is None:
            return None
        if not self.is_superseded:
            if self._sidecar_files.reload_if_changed(self._listing, []) or selector.note != self._background_note:
                self._update_sample(selector.note)
            self._publish_preview(now_s)
        while self.pending_count and selector.is_ready(self._listing, self._sample, now_s):
            background = selector.select_background(int(self._pending_frame_numbers[0]))
            if background is None:
                return None
            frame_count = self._compute_group_size(selector, background)
            if work := self._dispatch_frames(frame_count, background, read_new_frame):
                return work
        return None

    def _compute_group_size(self, selector: BackgroundSelector, background: tuple[str, ...]) -> int:
        """Return how many queued frames use `background` and fit in one group. The result is at least 1."""
        frame_pixel_count = int(np.prod(self._frame_shape))
        max_size = min(_MAX_PIXELS_PER_WORK // frame_pixel_count, _MAX_FRAMES_PER_WORK, self.pending_count)
        for index in range(1, max_size):
            if selector.select_background(int(self._pending_frame_numbers[index])) != background:
                return index
        return max(max_size, 1)

    def _dispatch_frames(
        self, frame_count: int, background: tuple[str, ...], read_new_frame: NewFrameReader
    ) -> WorkItemGroup | None:
        """Dequeue `frame_count` frames and return them as work, or None if all are duplicates."""
        dequeued_numbers = self._pending_frame_numbers[:frame_count]
        names = [self.sequence.get_name(number) for number in dequeued_numbers.tolist()]
        files = list(map(read_new_frame, names))
        frame_numbers = dequeued_numbers[[file is not None for file in files]]
        self._pending_frame_numbers = self._pending_frame_numbers[frame_count:]
        if not len(frame_numbers):
            return None
        new_files = {name: file for name, file in zip(names, files, strict=True) if file}
        units = self.sequence.to_units(frame_numbers).tolist()
        items = [
            WorkItem(name, unit, unit + 1, "", *file.version)
            for (name, file), unit in zip(new_files.items(), units, strict=True)
        ]
        self.last_dispatched_name = items[-1].name
        arrays = {"frames": frame_numbers}
        times_s = self._compute_frame_times_s(frame_numbers)
        if times_s is not None:
            arrays["times_s"] = times_s
        contents = [file.data for file in new_files.values()]
        work = WorkItemGroup(
            self._sample, "frames", items, self._directory, [*new_files], arrays, background, file_contents=contents
        )
        return self._source_state.register_work(work)

    def _initialise_from_first_frame(self) -> BackgroundSelector | None:
        """Read the frame shape and start time from the first readable frame. Return None while there is none."""
        for frame_number in self.sequence.frame_numbers:
            name = self.sequence.get_name(int(frame_number))
            try:
                self._frame_shape = self._source_state.read_image(self._directory / name).shape
            except InputError:
                continue
            self._first_frame_s = stat_file(self._directory, name).modified_ns / 1e9
            self._background_selector = BackgroundSelector(
                self._source_state, self._directory, self.sequence, self._first_frame_s
            )
            if not self.is_superseded:
                self._sidecar_files.reload_if_changed(self._listing, [])
                self._update_sample(background_note="")
            return self._background_selector
        return None

    def _publish_preview(self, now_s: float) -> None:
        """Report the newest queued frame to the recorder before it is analysed, in the `live` mode only."""
        if not self.pending_count:
            self._queue_empty_s = now_s
            return
        newest_frame = int(self._pending_frame_numbers[-1])
        if self._source_state.mode != "live" or newest_frame <= self._last_previewed_frame:
            return
        self._last_previewed_frame = newest_frame
        times_s = self._compute_frame_times_s(self._pending_frame_numbers[-1:])
        if times_s is None:
            frame_time_s = stat_file(self._directory, self.sequence.get_name(newest_frame)).modified_ns / 1e9
        else:
            frame_time_s = float(times_s[0])
        self._source_state.publish_preview(
            self._sample, newest_frame, frame_time_s, create_particle_rows(0), self._queue_empty_s
        )

    def _compute_frame_times_s(self, frame_numbers: Array) -> Array | None:
        """Return Unix times from the `.ctx` if the file times contradict it, or None if the file times apply."""
        context = self._sidecar_files.context
        if context is None or context.start_utc_s is None:
            return None
        period_s = 1 / context.frames_per_s if context.frames_per_s else np.nan
        first_elapsed_s = np.nan_to_num(self.sequence.frame_numbers[0] * period_s)
        file_time_offset_s = self._first_frame_s - context.start_utc_s - first_elapsed_s
        if abs(file_time_offset_s) < _CLOCK_TOLERANCE_S:
            return None
        return context.start_utc_s + frame_numbers * period_s

    def _update_sample(self, background_note: str) -> None:
        context = self._sidecar_files.context
        self._background_note = background_note
        start_s = context.start_utc_s if context else None
        self._context_start_s = self._context_start_s or start_s
        if start_s not in (None, self._context_start_s) and self._source_state.dispatched_ranges[self._sample.key].stop:
            return  # This `.ctx` belongs to the next run, which writes it before its first frame.

        metadata = SampleMetadata()
        instrument = self._source_state.settings.instrument
        recorded_um_per_px = resolve_pixel_size(context.um_per_px if context else None, instrument, metadata)
        um_per_px = instrument.calibrated_um_per_px or recorded_um_per_px
        self._resolve_segmentation(context, um_per_px, metadata)
        self._resolve_volume(context, um_per_px, metadata)
        metadata.sample_fields["utc_offset_s"] = 0.0
        metadata.sample_fields["notes"] = tuple(filter(None, [*metadata.notes, background_note]))
        self._sample = self._sample.model_copy(update=metadata.sample_fields)
        self._source_state.publish_sample(self._sample)
        if self._source_state.mode == "finished":
            for name, reason in self._sidecar_files.errors_by_name.items():
                self._source_state.reject_item(self._sample, WorkItem.from_file_error(name, reason))

    def _resolve_segmentation(
        self, context: FlowCamContext | None, um_per_px: float | None, metadata: SampleMetadata
    ) -> None:
        """Set the segmentation settings and the pixel size. Values that the sample already has do not change."""
        explicit_settings = self._source_state.settings.segmentation.model_dump(exclude_unset=True)
        context_settings = context.segmentation if context else {}
        segmentation = SegmentationSettings(**context_settings | explicit_settings)
        published_segmentation = self._sample.segmentation
        if published_segmentation and (
            published_segmentation.model_dump() != segmentation.model_dump() or self._sample.um_per_px != um_per_px
        ):
            metadata.notes.append("its .ctx came after frames had been measured without it; process the folder again")
            segmentation = published_segmentation
            um_per_px = self._sample.um_per_px
        metadata.sample_fields["um_per_px"] = um_per_px
        metadata.sample_fields["segmentation"] = segmentation
        metadata.sample_fields["fringe_px"] = segmentation.fringe_px

    def _resolve_volume(
        self, context: FlowCamContext | None, um_per_px: float | None, metadata: SampleMetadata
    ) -> None:
        """Set the volume that one frame images. An unfinished run may take missing values from the previous run."""
        has_ended = bool(context and context.frame_count)
        previous_run = None
        if self._source_state.mode != "finished" and um_per_px and not has_ended:
            previous_run = find_previous_run(self._directory, [], um_per_px)
        height_px, width_px = self._frame_shape[:2]
        full_frame_region = (0, 0, width_px - 1, height_px - 1)
        resolve_frame_volume(context, self._source_state.settings.instrument, previous_run, metadata, full_frame_region)
        fields = metadata.sample_fields
        _, _, right, bottom = fields["region_px"] or full_frame_region
        if right >= width_px or bottom >= height_px:
            fields["region_px"] = None
            metadata.clear_frame_volume(f"the acceptable region, up to ({right}, {bottom}), is larger than the frames")
        fields["provisional"] = bool(fields["frame_volume_ml"]) and not has_ended and bool(previous_run)
