"""Finds the particle tables that may repeat a given one, without comparing it with each of thousands in turn."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from meltline_drivers.flowcam.list_fingerprint import ListFingerprint


class OverlapIndex:
    """A snapshot of the fingerprints of all tables, by path. Results are in the order of `fingerprints`."""

    def __init__(self, fingerprints: Mapping[Path, ListFingerprint]) -> None:
        self._paths = list(fingerprints)
        self._clock_fields = np.array([fingerprint.clock_field for fingerprint in fingerprints.values()], str)
        spans_s = np.array([fingerprint.span_s for fingerprint in fingerprints.values()], float).reshape(-1, 2)
        self._starts_s, self._ends_s = spans_s.T
        self._paths_by_hash: defaultdict[int, list[Path]] = defaultdict(list)
        for path, fingerprint in fingerprints.items():
            self._paths_by_hash[fingerprint.first_row_hash].append(path)

    def find_by_first_row(self, fingerprint: ListFingerprint) -> list[Path]:
        """Return the tables whose first row is that of `fingerprint`."""
        return self._paths_by_hash.get(fingerprint.first_row_hash, [])

    def find_candidates(self, fingerprint: ListFingerprint) -> list[Path]:
        """Return all tables but those whose times, on the same clock, lie apart from the span of `fingerprint`."""
        if not fingerprint.clock_field:
            return self._paths
        start_s, end_s = fingerprint.span_s
        is_apart = (self._clock_fields == fingerprint.clock_field) & (
            (self._ends_s < start_s) | (self._starts_s > end_s)
        )
        return [self._paths[index] for index in np.flatnonzero(~is_apart).tolist()]
