"""A compact set of integers, which tracks processed rows and frames in memory that does not grow with a run.

Images without a number are tracked by the hash of their file name. A value is such a hash if its magnitude is at least
`MIN_HASH_VALUE`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

import numpy as np

from meltline_core.hashing import MIN_HASH_VALUE
from meltline_core.types import Array


class RangeSet:
    """A set of row or frame numbers, stored as half-open ranges, and of hashes, stored individually."""

    def __init__(self, ranges: Iterable[Iterable[int]] = ()) -> None:
        # Sorted; starts are at even indices and stops at odd indices.
        self._boundaries: list[int] = []
        # Hashes never form ranges, and inserting millions of them into a sorted list takes quadratic time.
        self._hashes: set[int] = set()
        for start, stop in ranges:
            self.add_range(start, stop)

    def add_range(self, start: int, stop: int) -> None:
        """Add the integers from `start` up to but excluding `stop`, or only `start` if it is a hash."""
        if abs(start) >= MIN_HASH_VALUE:
            self._hashes.add(start)
            return
        start_index = bisect_left(self._boundaries, start)
        stop_index = bisect_right(self._boundaries, stop)
        # At an odd index, the new boundary touches an existing range and merges with it.
        new_boundaries = []
        if start_index % 2 == 0:
            new_boundaries.append(start)
        if stop_index % 2 == 0:
            new_boundaries.append(stop)
        self._boundaries[start_index:stop_index] = new_boundaries

    def remove_value(self, value: int) -> None:
        """Remove `value` if it is present."""
        if value in self._hashes:
            self._hashes.remove(value)
        elif value in self:
            stop_index = bisect_right(self._boundaries, value)
            start, stop = self._boundaries[stop_index - 1 : stop_index + 1]
            new_boundaries = []
            if start < value:
                new_boundaries += [start, value]
            if value + 1 < stop:
                new_boundaries += [value + 1, stop]
            self._boundaries[stop_index - 1 : stop_index + 1] = new_boundaries

    @property
    def stop(self) -> int:
        """The highest row or frame number plus one, or 0 if there is none."""
        return self._boundaries[-1] if self._boundaries else 0

    def __contains__(self, value: int) -> bool:
        return value in self._hashes or bisect_right(self._boundaries, value) % 2 == 1

    def contains_values(self, values: Array) -> Array:
        """Return a mask of the `values` that are in the set. Either all of them or none must be hashes."""
        if len(values) and values[0] >= MIN_HASH_VALUE:
            return np.array([value in self._hashes for value in values.tolist()])
        return np.asarray(np.searchsorted(np.array(self._boundaries, np.int64), values, "right") % 2 == 1)

    def to_array(self) -> Array:
        """Return the (n, 2) starts and stops, with each hash as a range of length 1."""
        hashes = np.fromiter(self._hashes, np.int64, len(self._hashes))
        return np.concatenate([np.array(self._boundaries, np.int64).reshape(-1, 2), hashes[:, None] + [0, 1]])
