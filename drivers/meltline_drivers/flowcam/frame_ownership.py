"""Decide which FlowCam run (acquisition) recorded the current content of a camera frame's file.

A new run can overwrite a directory frame by frame, so a file name alone does not identify a run. The overwritten run is
then superseded. Files are compared by signature (a hash of name, size and times), and then by digest (a hash of
content).
"""

import math
from pathlib import Path
from typing import NamedTuple

from meltline_core.hashing import compute_stable_hash
from meltline_core.types import Image
from meltline_drivers.discovery.file_tracker import FileTracker
from meltline_drivers.discovery.file_versions import FileVersion, read_file, stat_file
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.frame_duplicates import FrameDuplicateDetector
from meltline_drivers.flowcam.frame_run import FrameRun


class DispatchedFrame(NamedTuple):
    """A frame that `run` has sent for analysis. `unit` is its frame number, or the hash of its name."""

    run: FrameRun
    unit: int


def compute_frame_fingerprint(image: Image) -> int:
    """Return a hash of the pixels of `image`, which is independent of the file's encoding."""
    return compute_stable_hash(image.tobytes())


class FrameOwnerResolver:
    """Compares the files of one directory with the frames that were dispatched under the same names."""

    def __init__(
        self,
        source_state: SourceState,
        directory: Path,
        file_tracker: FileTracker,
        duplicate_detector: FrameDuplicateDetector,
    ) -> None:
        self._source_state = source_state
        self._directory = directory
        self._file_tracker = file_tracker
        self._duplicate_detector = duplicate_detector
        self._first_frame_signature = 0
        self._is_first_frame_unchanged = False

    def clear_cache(self) -> None:
        """Discard the cached check of the current run's first frame. Call this when a run is added."""
        self._first_frame_signature = 0
        self._is_first_frame_unchanged = False

    def find_owner(
        self, name: str, dispatched_frames: list[DispatchedFrame], runs: list[FrameRun]
    ) -> tuple[FileVersion, FrameRun | None]:
        """Return the version of the file `name`, and the run that recorded that content, if any.

        `dispatched_frames` are the frames with that name and `runs` are all runs of the directory, both oldest first.
        """
        version = stat_file(self._directory, name)
        item_index = self._source_state.item_index
        items = [(run, item_index.get_item(run.sample.key, unit)) for run, unit in reversed(dispatched_frames)]
        for run, item in items:
            if item and item.signature == version.signature:
                return version, run
        if not items or any(item and item.digest for _, item in items):
            version = read_file(self._directory, name).version
        for run, item in items:
            if item and item.digest and item.digest == version.digest:
                # An empty, noise-free frame that was written again belongs to the run that is overwriting this one.
                if not (run.is_superseded and self._duplicate_detector.is_repeated(version.digest)):
                    return version, run
            else:
                lacks_comparable_digest = not item or not item.digest or self._is_reencoded(run)
                if lacks_comparable_digest and self._is_before_next_run(run, version, runs):
                    return version, run
        return version, None

    def _is_before_next_run(self, run: FrameRun, version: FileVersion, runs: list[FrameRun]) -> bool:
        """Return whether `version` was written before any run that follows `run` started."""
        if run.is_superseded:
            next_run = runs[runs.index(run) + 1]
            return version.modified_ns < next_run.started_ns
        first_frame_version = stat_file(self._directory, run.sample.first_file)
        next_start_ns = math.inf if self._has_unchanged_first_frame(run) else first_frame_version.modified_ns
        return version.modified_ns < next_start_ns

    def _is_reencoded(self, run: FrameRun) -> bool:
        """Return whether the first frame was saved again with the same pixels, as by in-place compression."""
        name = run.sample.first_file
        item = self._source_state.item_index.get_item(run.sample.key, run.sequence.get_unit(name) or 0)
        if run.is_superseded or not item or stat_file(self._directory, name).signature in (0, item.signature):
            return False
        image = self._file_tracker.try_decode_image(name)
        is_rewritten = read_file(self._directory, name).version.digest != item.digest
        return is_rewritten and image is not None and compute_frame_fingerprint(image) == run.sample.fingerprint

    def _has_unchanged_first_frame(self, run: FrameRun) -> bool:
        """Return whether the first frame of `run` still has its recorded pixels.

        A missing or corrupt file counts as unchanged, since an instrument may delete its oldest frames.
        """
        signature = stat_file(self._directory, run.sample.first_file).signature
        if not signature or signature != self._first_frame_signature:
            image = self._file_tracker.try_decode_image(run.sample.first_file) if signature else None
            self._is_first_frame_unchanged = image is None or compute_frame_fingerprint(image) == run.sample.fingerprint
            self._first_frame_signature = signature
        return self._is_first_frame_unchanged
