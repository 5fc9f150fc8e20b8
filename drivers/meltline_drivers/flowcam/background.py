"""Select the background images that are subtracted from a raw frame.

The selection depends only on frame numbers and file times, so it does not vary with the time of processing.

A raw frame is one whole camera image. Its background is a calibration image, which the FlowCam saves for that purpose,
or else a rolling background: the per-pixel median of nearby frames.
"""

from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import WorkItem
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.frame_sequence import FrameSequence

FRAMES_PER_BLOCK = 256
"""The number of consecutive frames that use the same rolling background."""
MEDIAN_FRAME_COUNT = 9
"""The number of frames whose median is a rolling background."""
_MIN_MEDIAN_FRAME_COUNT = 3
_SEARCH_FRAME_COUNT = 40
"""The number of frames before, and after, the start of a block that are searched for readable ones."""
_FIRST_FRAME_MARGIN_S = 2
_MIN_RECALIBRATION_DELAY_S = 30
_NO_BLOCK = -1


class BackgroundSelector:
    """Selects a calibration image for each frame of one run, or else nearby frames for a rolling median."""

    def __init__(
        self, source_state: SourceState, directory: Path, sequence: FrameSequence, first_frame_s: float
    ) -> None:
        self._source_state = source_state
        self._directory = directory
        self._sequence = sequence
        self._first_frame_s = first_frame_s
        self._calibration_times_s: dict[str, float] = {}
        self._unreadable_since_s: dict[str, float] = {}
        self._rolling_block_index = _NO_BLOCK
        self._rolling_frame_names: tuple[str, ...] = ()
        self.note = ""
        """A sample note that says why the calibration images are not used; otherwise empty."""

    def is_ready(self, listing: DirectoryListing, sample: Sample, now_s: float) -> bool:
        """Register new calibration images. Return False while one is being written, since later frames need it."""
        for name in listing.calibration_image_names:
            if name in self._calibration_times_s:
                continue
            try:
                self._source_state.read_image(self._directory / name)
                self._calibration_times_s[name] = (self._directory / name).stat().st_mtime
            except InputError as error:
                unreadable_since_s = self._unreadable_since_s.setdefault(name, now_s)
                if not self._source_state.has_timed_out(unreadable_since_s, now_s):
                    return False
                reason = f"{error}; it is not used as a background"
                self._source_state.reject_item(sample, WorkItem.from_file_error(name, reason))
        return True

    def invalidate_missing_frames(self) -> None:
        """Discard the cached rolling background if one of its frames was deleted."""
        if not all((self._directory / name).exists() for name in self._rolling_frame_names):
            self._rolling_block_index = _NO_BLOCK
            self._rolling_frame_names = ()

    def select_background(self, frame_number: int) -> tuple[str, ...] | None:
        """Return the names of the background files for `frame_number`.

        The result is None while too few frames have arrived, and empty if there will never be enough.
        """
        names = list(self._calibration_times_s)
        times_s = list(self._calibration_times_s.values())
        if len(names) == 1:
            return (names[0],)
        if names and self._has_original_file_times(times_s):
            frame_time_s = stat_file(self._directory, self._sequence.get_name(frame_number)).modified_ns / 1e9
            recalibration_count = sum(time_s <= frame_time_s for time_s in times_s[1:])
            return (names[recalibration_count],)
        if names:
            self.note = "file times do not place its calibration images among the frames; the background is rolling"
        block_index = frame_number // FRAMES_PER_BLOCK
        if self._rolling_block_index != block_index:
            frame_names = self._select_median_frames(block_index)
            if frame_names is None:
                return None
            self._rolling_block_index = block_index
            self._rolling_frame_names = frame_names
        return self._rolling_frame_names

    def _has_original_file_times(self, calibration_times_s: list[float]) -> bool:
        """Return whether the first calibration image predates the first frame and the second is clearly later."""
        start_s = self._first_frame_s + _FIRST_FRAME_MARGIN_S
        return calibration_times_s[0] <= start_s < calibration_times_s[1] - _MIN_RECALIBRATION_DELAY_S

    def _select_median_frames(self, block_index: int) -> tuple[str, ...] | None:
        """Return the last readable frames before the block, completed with the block's first frames."""
        frame_numbers = self._sequence.frame_numbers
        start_index = int(np.searchsorted(frame_numbers, block_index * FRAMES_PER_BLOCK))
        earlier_numbers = frame_numbers[max(start_index - _SEARCH_FRAME_COUNT, 0) : start_index]
        later_numbers = frame_numbers[start_index : start_index + _SEARCH_FRAME_COUNT]
        selected_names = []
        for frame_number in [*earlier_numbers[::-1], *later_numbers]:
            name = self._sequence.get_name(int(frame_number))
            try:
                self._source_state.read_image(self._directory / name)
            except InputError, FileNotFoundError:
                continue
            selected_names.append(name)
            if len(selected_names) == MEDIAN_FRAME_COUNT:
                return tuple(selected_names)
        if self._source_state.mode == "live" and len(later_numbers) < _SEARCH_FRAME_COUNT:
            return None
        return tuple(selected_names) if len(selected_names) >= _MIN_MEDIAN_FRAME_COUNT else ()
