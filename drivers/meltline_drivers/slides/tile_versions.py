"""Detect tile images that a new scan has overwritten, and tile images that are a copy of a recorded slide.

A tile image is one focal plane at one position on a slide. A signature is a hash of a file's name, size and times.
"""

from itertools import pairwise
from pathlib import Path

from meltline_core.errors import InputError
from meltline_core.hashing import compute_stable_hash
from meltline_core.schema.samples import Sample
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.skip_notes import format_names
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.slides.mosaic import TileStore

_COMPARED_FILE_COUNT = 16
_MAX_LISTED_NAME_COUNT = 3
_MISSING_FILE_SIGNATURE = 0
_NS_PER_S = 1e9


class OverwriteDetector:
    """Tracks changes to the images of one directory.

    An image is stale if it belongs to an overwritten slide, and the new scan has not replaced it.
    """

    def __init__(self, source_state: SourceState, directory: Path) -> None:
        self._source_state = source_state
        self._directory = directory
        self._versions: dict[str, tuple[int, float]] = {}
        """Each image's signature, and the time at which that signature was first observed."""
        self._last_change_s = 0.0
        self._overwrite_started_s = 0.0
        self._stale_names: set[str] = set()
        self._resumed_stale_signatures: dict[str, int] | None = None
        """The signatures of the images that were already stale when this recording began."""
        self.overwritten_names: list[str] = []
        """The images that changed after they had been stable, since the last call of `accept_changes`."""

    def filter_stale_names(self, names: list[str], now_s: float) -> list[str]:
        """Record which of the images `names` have changed, and return those that are not stale."""
        if self._resumed_stale_signatures is None and names:
            self._resumed_stale_signatures = self._find_resumed_stale_files(names)
        if stale_signatures := self._resumed_stale_signatures:
            names = [
                name
                for name in names
                if name not in stale_signatures or stale_signatures[name] != self._read_signature(name)
            ]
        if self._source_state.mode == "finished":
            return names
        for name in names:
            signature = self._read_signature(name)
            previous_signature, unchanged_since_s = self._versions.get(name, (_MISSING_FILE_SIGNATURE, now_s))
            if signature in (_MISSING_FILE_SIGNATURE, previous_signature):
                continue
            self._versions[name] = (signature, now_s)
            self._last_change_s = now_s
            self._stale_names.discard(name)
            if self._source_state.has_timed_out(unchanged_since_s, now_s):
                if not self.overwritten_names:
                    self._overwrite_started_s = now_s
                self.overwritten_names.append(name)
        return [name for name in names if name not in self._stale_names]

    def is_stable(self, now_s: float) -> bool:
        """Return whether no image has changed for `scan_pause_s`."""
        return now_s - self._last_change_s >= self._source_state.settings.pipeline.scan_pause_s

    def is_slide_replaced(self, sample: Sample) -> bool:
        """Return whether the file that identifies a recorded slide was overwritten with different content."""
        return sample.first_file in self.overwritten_names and self._has_first_file_changed(sample)

    def accept_changes(self, *, is_new_slide: bool) -> None:
        """Clear `overwritten_names`. If `is_new_slide`, mark the images that predate the overwrite as stale."""
        if is_new_slide:
            self._stale_names = {
                name for name, (_, observed_s) in self._versions.items() if observed_s < self._overwrite_started_s
            }
        self.overwritten_names = []

    def _read_signature(self, name: str) -> int:
        return stat_file(self._directory, name).signature

    def _has_first_file_changed(self, sample: Sample) -> bool:
        try:
            return _hash_file(TileStore(self._directory), sample.first_file) != sample.fingerprint
        except InputError:
            return False

    def _find_resumed_stale_files(self, names: list[str]) -> dict[str, int]:
        """If a recorded slide was overwritten, return the signatures of the images that predate the new scan.

        The new scan began after the last gap of at least `scan_pause_s` in the modification times.
        """
        recorded_samples = (
            sample
            for sample in self._source_state.list_samples_in(self._directory)
            if sample.slide and sample.first_file in names
        )
        replaced_sample = next(filter(self._has_first_file_changed, recorded_samples), None)
        if not (replaced_sample and replaced_sample.slide):
            return {}
        if replaced_sample.slide.part:  # The directory holds several slides, so older images may belong to another.
            return {}

        versions = {name: stat_file(self._directory, name) for name in names}
        new_scan_ns = versions[replaced_sample.first_file].modified_ns
        times_ns = sorted(version.modified_ns for version in versions.values() if version.modified_ns <= new_scan_ns)
        pause_ns = self._source_state.settings.pipeline.scan_pause_s * _NS_PER_S
        start_ns = max((later for earlier, later in pairwise(times_ns) if later - earlier >= pause_ns), default=0)
        signatures = {name: version.signature for name, version in versions.items() if version.modified_ns < start_ns}
        if signatures:
            listed_names = format_names(sorted(signatures), _MAX_LISTED_NAME_COUNT)
            note = f"{listed_names} left out: older than the scan that overwrote this slide"
            self._source_state.set_directory_notes(self._directory, replaced_sample.name, (note,), topic="leftovers")
        return signatures


def is_copy_of_slide(store: TileStore, names: set[str], original: Sample) -> bool:
    """Return whether an evenly spaced subset of the images `names` equals the files of the recorded slide `original`.

    Blank tiles of different slides can be identical, so the compared images must not all be equal.
    """
    stride = max(len(names) // _COMPARED_FILE_COUNT, 1)
    compared_names = sorted(names)[::stride]
    try:
        if _hash_file(store, original.first_file) != original.fingerprint:
            return False
        original_store = TileStore(Path(original.folder))
        digests = [_hash_file(store, name) for name in compared_names]
        original_digests = [_hash_file(original_store, name) for name in compared_names]
    except InputError, FileNotFoundError:
        return False
    return digests == original_digests and len(set(digests)) > 1


def _hash_file(store: TileStore, name: str) -> int:
    return compute_stable_hash(store.read_bytes(name))
