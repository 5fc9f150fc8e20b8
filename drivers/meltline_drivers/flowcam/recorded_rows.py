"""Compare a list with the rows that were recorded from it, and collect the recorded rows that lack pixels.

A list is a FlowCam's table of particles. Each recorded work item stores a digest of its range of rows, which shows
whether the list was edited since. Rows lack pixels if their image file was missing when they were recorded.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.types import Array
from meltline_drivers.discovery.file_versions import hash_bytes
from meltline_drivers.discovery.item_index import IndexedItem
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.reader import FileRewrittenError, ListReader
from meltline_drivers.flowcam.rows import ListRows

ROW_HASH_KEY = "row_hash"
"""The key of the row hashes in `ListRows.extra_columns`."""
_HASHED_COLUMNS = (
    "source_id",
    "frame",
    "diameter_abd_um",
    "box_left_px",
    "box_top_px",
    "box_width_px",
    "box_height_px",
)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(29)


class RowComparison(Enum):
    """The result of comparing the rows of a list with the recorded rows of a sample."""

    SAME = auto()
    """The list has all recorded rows, and possibly more."""
    SHORTER = auto()
    """Its rows match, but it ends before the last recorded row."""
    EDITED = auto()
    """Some recorded rows match and some do not."""
    UNRELATED = auto()
    """No recorded row matches."""


def hash_rows(rows: ListRows) -> Array:
    """Return a uint64 hash of each row's index, id, position, size and time, independent of the file's delimiter.

    Digests of these hashes are stored in run files, so the computation must not change.
    """
    hashes = np.arange(rows.start, rows.stop, dtype=np.uint64)
    numbers = np.array([rows.particles[name] for name in _HASHED_COLUMNS], np.float64)
    columns = list(np.nan_to_num(numbers).view(np.uint64))
    time_texts = rows.extra_columns.get("time_low", rows.extra_columns.get("timestamp"))
    if time_texts is not None:
        columns.append(np.fromiter(map(hash_bytes, map(str.encode, time_texts.tolist())), np.uint64))
    for values in columns:
        hashes = (hashes ^ values) * _HASH_MULTIPLIER
        hashes ^= hashes >> _HASH_SHIFT
    return hashes


def to_digests(hash_sums: Array) -> list[int]:
    """Convert sums of row hashes to the positive 63-bit integers that `WorkItem.rows_digest` holds."""
    return list(((hash_sums >> np.uint64(1)) | np.uint64(1)).tolist())


def compare_with_recorded(path: Path, source_state: SourceState, sample_key: int, *, is_final: bool) -> RowComparison:
    """Compare the list at `path` with the rows of `sample_key`. Rows recorded without a digest are only counted."""
    recorded_row_count = source_state.dispatched_ranges[sample_key].stop
    hashes = np.zeros(recorded_row_count, np.uint64)
    reader = ListReader(path)
    if recorded_row_count:
        with contextlib.suppress(InputError, FileRewrittenError):  # Compare the rows that could be read.
            for rows in reader.iterate_rows(is_final):
                hashes[rows.start : rows.stop] = hash_rows(rows)[: max(recorded_row_count - rows.start, 0)]
    recorded_items = source_state.item_index.get_items(sample_key)
    items = [item for item in recorded_items if item.rows_digest and item.stop <= reader.row_count]
    prefix_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
    starts = np.array([item.start for item in items], np.int64)
    stops = np.array([item.stop for item in items], np.int64)
    match_mask = np.equal(to_digests(prefix_sums[stops] - prefix_sums[starts]), [item.rows_digest for item in items])
    if not match_mask.all():
        return RowComparison.EDITED if match_mask.any() else RowComparison.UNRELATED
    return RowComparison.SHORTER if reader.row_count < recorded_row_count else RowComparison.SAME


class MissingPixelRowCollector:
    """Collects the rows of each recorded item that lacks pixels while its list is read, even across blocks."""

    def __init__(self, items: list[IndexedItem]) -> None:
        self._items = deque(items)
        self._partial_rows: ListRows | None = None

    def collect_complete_items(self, rows: ListRows) -> Iterator[tuple[IndexedItem, ListRows]]:
        """Yield each item that `rows`, the list's next valid rows, complete, together with all of its rows."""
        while self._items and self._items[0].start < rows.stop:
            item = self._items[0]
            item_rows = rows[max(item.start - rows.start, 0) : max(item.stop - rows.start, 0)]
            self._partial_rows = self._partial_rows + item_rows if self._partial_rows else item_rows
            if item.stop > rows.stop:
                return
            if len(self._partial_rows.particles) == item.stop - item.start:
                yield item, self._partial_rows
            self._items.popleft()
            self._partial_rows = None
