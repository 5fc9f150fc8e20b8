"""Detect raw frames (whole camera images) that are already recorded under another name or from another directory.

A run is one FlowCam acquisition, and its `.ctx` file states its start time. A digest is a hash of a file's content. A
unit is the integer that identifies a frame in its run: its number, or the hash of its name.
"""

from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.schema.samples import Sample
from meltline_core.types import Image
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import FileVersion, has_sensor_noise, read_file
from meltline_drivers.discovery.item_index import IndexedItem
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.frame_run import FrameRun
from meltline_drivers.flowcam.frame_sequence import create_frame_sequence
from meltline_drivers.flowcam.sidecar_files import SidecarFiles

_MAX_COMPARED_FRAMES = 500


class FrameDuplicateDetector:
    """Decides which frames of one directory are copies.

    Equal content does not prove a copy: without sensor noise, all empty frames are equal.
    """

    def __init__(self, source_state: SourceState, directory: Path) -> None:
        self._source_state = source_state
        self._directory = directory
        self.original_keys: set[int] = set()
        """The sample keys of the runs in other directories of which this directory holds copies."""
        self._has_different_start_by_key: dict[int, bool] = {}
        self._repeated_digests: set[int] = set()
        """The digests that several frames of one run have, and that therefore prove no copy."""

    def find_original(self, name: str, version: FileVersion, run: FrameRun | None) -> IndexedItem | None:
        """Return the recorded frame that the file `name` duplicates, if any.

        `run` is the run that the file would be added to, or None if it has none yet.
        """
        if run and version.digest in self._repeated_digests:
            return None
        matches = self._source_state.item_index.find_by_digest(version.digest)
        if _is_repeated_within_run(matches):
            self._repeated_digests.add(version.digest)
            if run:
                return None
            return next((match for match in matches if match.sample_key in self.original_keys), None)
        for match in matches:
            sample = self._source_state.samples[match.sample_key]
            if run and sample.key == run.sample.key:
                is_original = self._is_renamed(match, version, run)
            else:
                is_original = (
                    sample.key in self.original_keys
                    or self._is_in_this_directory(sample)
                    or self._detect_copy(sample, name)
                )
            if is_original:
                return match
        return None

    def is_repeated(self, digest: int) -> bool:
        """Return whether one run has several frames with `digest`, which then identifies no frame."""
        return _is_repeated_within_run(self._source_state.item_index.find_by_digest(digest))

    def is_pending_in_original(self, name: str) -> bool:
        """Return whether a run that this directory copies has a frame `name` that is still to be read."""
        for sample_key in self.original_keys:
            sample = self._source_state.samples[sample_key]
            frame_unit = create_frame_sequence(sample.first_file).get_unit(name)
            is_unread = frame_unit is not None and frame_unit not in self._source_state.dispatched_ranges[sample.key]
            if is_unread and not self._is_in_this_directory(sample) and Path(sample.folder, name).exists():
                return self._source_state.mode != "finished"
        return False

    def find_copied_run(self, candidates: list[Sample], first_frame: Image, names: list[str]) -> Sample | None:
        """Return the run that the frames `names` copy, if any. All `candidates` start with `first_frame`."""
        for candidate in candidates:
            exists_elsewhere = Path(candidate.folder, candidate.first_file).exists() and not self._is_in_this_directory(
                candidate
            )
            if (
                exists_elsewhere
                and not self._has_different_start_time(candidate)
                and self._has_equal_frames(candidate, first_frame, names)
            ):
                return candidate
        return None

    def _is_in_this_directory(self, sample: Sample) -> bool:
        return self._source_state.is_located_at(sample, self._directory)

    def _has_equal_frames(self, candidate: Sample, first_frame: Image, names: list[str]) -> bool:
        """Return whether this directory and that of `candidate` have equal frames `names`.

        The comparison stops at the first frame that differs from `first_frame`. If none does, a uniform `first_frame`
        gives False.
        """
        for name in names[:_MAX_COMPARED_FRAMES]:
            try:
                local_frame = self._source_state.read_image(self._directory / name)
                candidate_frame = self._source_state.read_image(Path(candidate.folder, name))
            except InputError:
                continue
            if not np.array_equal(local_frame, candidate_frame):
                return False
            if not np.array_equal(local_frame, first_frame):
                return True
        return bool(first_frame.std())

    def _is_renamed(self, match: IndexedItem, version: FileVersion, run: FrameRun) -> bool:
        """Return whether the name under which `run` recorded `match` no longer has the content of `version`."""
        recorded_name = run.sequence.find_name(match.start)
        return recorded_name is None or read_file(self._directory, recorded_name).version.digest != version.digest

    def _detect_copy(self, sample: Sample, name: str) -> bool:
        """Return whether the frame `name`, which equals one of `sample`, is a copy. If so, update `original_keys`."""
        if sample.kind != "frames" or self._has_different_start_time(sample):
            return False
        try:
            is_copy = has_sensor_noise(self._source_state.read_image(self._directory / name))
        except InputError:
            return False
        if is_copy:
            self.original_keys.add(sample.key)
        return is_copy

    def _has_different_start_time(self, sample: Sample) -> bool:
        """Return whether the `.ctx` files of this directory and of `sample` state different start times."""
        if sample.key not in self._has_different_start_by_key:
            start_times_s: set[float | None] = set()
            if self._has_original_first_frame(sample):
                start_times_s = {_read_start_time_s(self._directory), _read_start_time_s(Path(sample.folder))}
            self._has_different_start_by_key[sample.key] = len(start_times_s - {None}) > 1
        return self._has_different_start_by_key[sample.key]

    def _has_original_first_frame(self, sample: Sample) -> bool:
        """Return whether the directory of `sample` still has its first frame, so that the `.ctx` there describes it."""
        directory = Path(sample.folder)
        if not (directory / sample.first_file).exists():
            return False
        frame_unit = create_frame_sequence(sample.first_file).get_unit(sample.first_file) or 0
        item = self._source_state.item_index.get_item(sample.key, frame_unit)
        return not item or item.digest in (0, read_file(directory, sample.first_file).version.digest)


def _is_repeated_within_run(matches: list[IndexedItem]) -> bool:
    return len({match.sample_key for match in matches}) < len(matches)


def _read_start_time_s(directory: Path) -> float | None:
    sidecar_files = SidecarFiles(directory.name)
    sidecar_files.reload_if_changed(DirectoryListing.from_directory(directory), [])
    return sidecar_files.context.start_utc_s if sidecar_files.context else None
