"""Decide which sample the list at one path belongs to, and whether it needs to be read.

A list is a FlowCam's table of particles. It may be new, or a recorded list that has grown, moved or been edited. Its
fingerprint is a hash of its first row, and its signature is a hash of the file's name, size and times. The context
signature covers its settings and summary files, and meltline's settings.
"""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from meltline_core.hashing import compute_stable_hash
from meltline_core.schema.samples import ListState, Sample, SampleKind
from meltline_core.schema.work_items import FILE_CHANGED_ERROR_CODE
from meltline_core.text_normalisation import replace_surrogates
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.duplicate_detection import EDITED_LIST_REASON
from meltline_drivers.flowcam.list_fingerprint import read_first_row_hash
from meltline_drivers.flowcam.recorded_rows import RowComparison, compare_with_recorded


class ListSampleResolver:
    """Matches a list to a recorded sample or a new one, and rejects a list that contradicts its recorded rows."""

    def __init__(self, source_state: SourceState, path: Path, kind: SampleKind, label: str, sample_name: str) -> None:
        self._source_state = source_state
        self._path = path
        self._kind = kind
        self._label = label
        self._sample_name = sample_name
        self._verified_state: ListState | None = None
        self._mismatched_signature = 0
        """The signature of the version of the file that differs from its recorded rows."""
        self._mismatched_since_s = 0.0
        """When that difference was detected. Infinite once the rejection is recorded."""
        self._last_sample_key: int | None = None

    def read_signature(self) -> int:
        """Return the current signature of the list's file."""
        return stat_file(self._path.parent, self._path.name).signature

    def find_unchanged_sample(self, compute_context_signature: Callable[[], int]) -> Sample | None:
        """Return the sample that has all rows of this version of the file and the same context signature, if any."""
        for sample in self._find_recorded_samples():
            state = sample.list_state
            if state is None or state.file_signature != self.read_signature():
                continue
            if state.context_signature != compute_context_signature():
                return None
            if state == self._verified_state or self._has_all_rows(sample, state.row_count):
                self._verified_state = state
                return sample
        return None

    def is_rejected(self, now_s: float) -> bool:
        """Return whether to skip the file. It is compared again when it changes, and once more when it is stable."""
        if self.read_signature() != self._mismatched_signature:
            return False
        return self._mismatched_since_s == math.inf or not self._has_stopped_changing(now_s)

    def find_sample(self, fingerprint: int, now_s: float) -> Sample | None:
        """Return the sample that has this list's rows under any name, or else a new one; None if it is rejected."""
        sample = self._match_sample(fingerprint or compute_stable_hash(str(self._path)), now_s)
        if sample:
            if self._last_sample_key is not None:
                self._source_state.replaced_keys.add(self._last_sample_key)
            self._source_state.replaced_keys.discard(sample.key)
            self._last_sample_key = sample.key
        return sample

    def _has_all_rows(self, sample: Sample, row_count: int) -> bool:
        return bool(self._source_state.dispatched_ranges[sample.key].contains_values(np.arange(row_count)).all())

    def _match_sample(self, fingerprint: int, now_s: float) -> Sample | None:
        """Compare the file with the rows of the sample that it may continue, and return the result of `find_sample`."""
        source_state = self._source_state
        directory = self._path.parent
        name = self._path.name
        sample = source_state.resolve_sample(directory, self._label, self._kind, name, fingerprint, self._sample_name)
        fingerprint_match = source_state.samples.get(sample.key) or self._find_moved_sample(fingerprint)
        # Saving a list again can change the text of its first row, and with it the fingerprint.
        recorded_sample = fingerprint_match or self._find_latest_sample_with_digests()
        if recorded_sample is None:
            return sample

        file_signature = self.read_signature()
        was_mismatched = file_signature == self._mismatched_signature
        is_final = source_state.mode == "finished" or (was_mismatched and self._has_stopped_changing(now_s))
        comparison = compare_with_recorded(self._path, source_state, recorded_sample.key, is_final=is_final)
        if comparison is RowComparison.SAME:
            if not source_state.is_located_at(recorded_sample, self._path):
                source_state.mark_former_directory(recorded_sample)
            return recorded_sample.model_copy(update={"folder": sample.folder, "first_file": replace_surrogates(name)})
        if fingerprint_match is None and comparison is not RowComparison.EDITED:
            return sample

        self._mismatched_signature = file_signature
        self._mismatched_since_s = now_s
        if is_final or comparison is not RowComparison.SHORTER:  # A shorter file may be a copy in progress.
            self._mismatched_since_s = math.inf
            source_state.reject_file(directory, self._label, name, EDITED_LIST_REASON, FILE_CHANGED_ERROR_CODE)
        return None

    def _find_moved_sample(self, fingerprint: int) -> Sample | None:
        """Return a sample with the same first row, unless its list still exists at another path."""
        for sample in self._source_state.find_samples_by_fingerprint(fingerprint, self._kind):
            if (
                self._source_state.is_located_at(sample, self._path)
                or read_first_row_hash(Path(sample.folder, sample.first_file)) != fingerprint
            ):
                return sample
        return None

    def _find_latest_sample_with_digests(self) -> Sample | None:
        for sample in reversed(self._find_recorded_samples()):
            if self._source_state.item_index.has_digests(sample.key):
                return sample
        return None

    def _find_recorded_samples(self) -> list[Sample]:
        samples = self._source_state.list_samples_in(self._path.parent)
        return [sample for sample in samples if self._source_state.is_located_at(sample, self._path)]

    def _has_stopped_changing(self, now_s: float) -> bool:
        return self._source_state.mode != "live" or self._source_state.has_timed_out(self._mismatched_since_s, now_s)
