"""Identify the particles of a list by a few of its rows, even after it was sorted, filtered or saved again.

A list is a FlowCam's table of particles: a `.lst` file or an exported data CSV. `duplicate_detection` compares these
fingerprints to find lists that hold the same particles.
"""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from meltline_core.errors import InputError
from meltline_core.types import Array, Columns
from meltline_drivers.flowcam.image_lookup import is_selection
from meltline_drivers.flowcam.reader import FileRewrittenError, ListReader
from meltline_drivers.flowcam.rows import ListRows, select_valid_rows

_POSITION_COLUMNS = ("box_left_px", "box_top_px", "box_width_px", "box_height_px", "frame")
_SIZE_COLUMN = "diameter_abd_um"
_TIME_COLUMN = "instrument_time_s"
_ID_COLUMN = "source_id"
_INTEGER_TOLERANCE = 0.5
_SIZE_TOLERANCE_UM = 0.006
_TIME_EPSILON_S = 1e-4
_MIN_MATCH_FRACTION = 0.5
_SPAN_MARGIN_S = 3660
"""Allows for a daylight-saving jump, and for the seconds that a spreadsheet drops."""
_SAMPLED_ROW_COUNT = 16
_SAMPLED_BLOCK_BYTES = 1 << 17
_SHORT_BLOCK_BYTES = 1 << 14
"""The sample size for a list in chronological order, whose first and last rows give its exact time span."""


class _RowSamples(NamedTuple):
    reader: ListReader
    head_rows: list[ListRows]
    tail_rows: list[ListRows]


@dataclass(frozen=True)
class ListFingerprint:
    """The identifying values of the first and last rows of a list or data CSV."""

    directory: Path
    key_columns: Columns
    """The times, positions, sizes and ids of the sampled rows, as far as the list has them."""
    first_row_hash: int
    """The hash of the first row's text, which becomes `Sample.fingerprint`."""
    is_selection: bool
    """Whether a user has filtered the list and saved it under another name."""
    clock_field: str
    """The field that supplies its times; empty if it has none. A legacy list and its CSV use different clocks."""
    time_resolution_s: float
    """60 if a spreadsheet has dropped the seconds, and otherwise 1."""
    span_s: tuple[float, float]
    """The range of its times. The end is infinite if the last rows are unreadable."""
    first_diameter_um: float
    """The first particle's diameter to 0.1 µm, which finds likely copies among lists without a common clock."""

    @classmethod
    def from_file(cls, path: Path, is_final: bool) -> Self | None:
        """Sample the list at `path`. Return None if it has no valid row yet."""
        samples = _read_row_samples(path, _SHORT_BLOCK_BYTES, is_final)
        if not (samples and (samples.reader.is_at_end or _is_chronological(samples))):
            samples = _read_row_samples(path, _SAMPLED_BLOCK_BYTES, is_final)
        if samples is None:
            return None
        reader, head_rows, tail_rows = samples
        head_columns = _extract_key_columns(head_rows, reader)
        tail_columns = _extract_key_columns(tail_rows or head_rows, reader)
        key_columns = {
            name: np.concatenate([head_columns[name][:_SAMPLED_ROW_COUNT], tail_columns[name][-_SAMPLED_ROW_COUNT:]])
            for name in head_columns
        }
        times_s = np.concatenate([head_columns[_TIME_COLUMN], tail_columns[_TIME_COLUMN]])
        times_s = times_s[np.isfinite(times_s)]
        time_resolution_s = 1.0 if (times_s % 60).any() else 60.0
        start_s = float(times_s.min(initial=math.inf))
        end_s = float(times_s.max(initial=0)) + time_resolution_s if tail_rows else math.inf
        return cls(
            directory=path.parent,
            key_columns=key_columns,
            first_row_hash=reader.first_row_hash,
            is_selection=is_selection(head_rows[0], path.stem),
            clock_field=get_clock_field(head_rows[0]) if len(times_s) else "",
            time_resolution_s=time_resolution_s,
            span_s=(start_s, end_s),
            first_diameter_um=round(float(head_columns[_SIZE_COLUMN][0]), 1),
        )

    @property
    def sampled_row_count(self) -> int:
        """The number of rows in `key_columns`."""
        return len(self.key_columns[_TIME_COLUMN])

    @property
    def has_positions(self) -> bool:
        """Whether the rows state their particles' positions in the frame."""
        return _POSITION_COLUMNS[0] in self.key_columns

    @property
    def first_id(self) -> float:
        """The particle id of the first row, or NaN if the list has no ids."""
        return float(self.key_columns[_ID_COLUMN][0]) if _ID_COLUMN in self.key_columns else math.nan

    def can_overlap(self, other: Self) -> bool:
        """Return whether the two lists may have common particles, without reading either in full."""
        if self._uses_clock(other.clock_field):
            return self.span_s[0] < other.span_s[1] and other.span_s[0] < self.span_s[1]
        is_adjacent = (
            self.directory in (other.directory, other.directory.parent) or other.directory == self.directory.parent
        )
        return is_adjacent or self.first_diameter_um == other.first_diameter_um

    def can_overlap_span(self, clock_field: str, span_s: tuple[float, float] | None) -> bool:
        """Return `can_overlap` for a list of which only `clock_field` and `span_s` are available."""
        if not (span_s and self._uses_clock(clock_field)):
            return True
        return self.span_s[0] < span_s[1] + _SPAN_MARGIN_S and span_s[0] - _SPAN_MARGIN_S < self.span_s[1]

    def match_rows(self, other: Self, other_key_columns: Columns) -> Array:
        """Return, for each sampled row, whether it is in `other_key_columns`, which are rows of the list `other`."""
        compares_times = self._uses_clock(other.clock_field)
        compares_positions = self.has_positions and other.has_positions
        tolerances = dict.fromkeys(_POSITION_COLUMNS, _INTEGER_TOLERANCE)
        if not compares_positions:
            tolerances[_ID_COLUMN] = _INTEGER_TOLERANCE
        if compares_times:
            tolerances[_TIME_COLUMN] = max(self.time_resolution_s, other.time_resolution_s) - _TIME_EPSILON_S
        if not (compares_times and compares_positions):
            tolerances[_SIZE_COLUMN] = _SIZE_TOLERANCE_UM

        match_matrix = np.ones((len(self.key_columns[_SIZE_COLUMN]), len(other_key_columns[_SIZE_COLUMN])), bool)
        for name in tolerances.keys() & self.key_columns.keys() & other_key_columns.keys():
            for row_matches, value in zip(match_matrix, self.key_columns[name], strict=True):
                row_matches &= np.abs(other_key_columns[name] - value) < tolerances[name]
        match_mask = np.asarray(match_matrix.any(axis=1))
        if compares_times and compares_positions:
            return match_mask
        # With fewer columns, some rows match by chance. By size alone, all do.
        has_ids = _ID_COLUMN in self.key_columns and _ID_COLUMN in other_key_columns
        if (compares_positions or compares_times or has_ids) and match_mask.mean() > _MIN_MATCH_FRACTION:
            return match_mask
        return np.zeros_like(match_mask)

    def _uses_clock(self, clock_field: str) -> bool:
        return bool(self.clock_field) and self.clock_field == clock_field


def get_clock_field(rows: ListRows) -> str:
    """Return the name of the field that supplies the times of `rows`."""
    return "time_high" if "time_high" in rows.extra_columns else "timestamp"


def read_first_row_hash(path: Path) -> int:
    """Return the `Sample.fingerprint` of the list at `path`, or 0 if it is missing or has no row."""
    reader = ListReader(path, _SAMPLED_BLOCK_BYTES)
    with contextlib.suppress(InputError, OSError):
        reader.read_block(is_final=True)
    return reader.first_row_hash


def read_all_key_columns(path: Path, list_fingerprint: ListFingerprint, is_final: bool) -> Columns:
    """Return the key columns of `list_fingerprint`, extended by all readable rows of the list at `path`."""
    reader = ListReader(path)
    blocks = [list_fingerprint.key_columns]
    with contextlib.suppress(InputError, FileRewrittenError):  # The list's `ListSource` reports the error.
        for rows in reader.iterate_rows(is_final):
            blocks.append(_extract_key_columns([rows], reader))
    return {
        name: np.concatenate([block[name] for block in blocks if name in block])
        for name in list_fingerprint.key_columns
    }


def _read_row_samples(path: Path, block_bytes: int, is_final: bool) -> _RowSamples | None:
    """Return the valid rows in the first and last `block_bytes` of `path`, or None if the first have none."""
    reader = ListReader(path, block_bytes)
    try:
        head_rows = select_valid_rows(reader.read_block(is_final))
    except InputError:
        return None
    return _RowSamples(reader, head_rows, select_valid_rows(reader.read_last_rows())) if head_rows else None


def _is_chronological(samples: _RowSamples) -> bool:
    """Return whether both samples have enough rows, whose times have seconds and never decrease."""
    if len(samples.head_rows) != 1 or len(samples.tail_rows) != 1:
        return False
    head_times_s = samples.head_rows[0].particles[_TIME_COLUMN]
    tail_times_s = samples.tail_rows[0].particles[_TIME_COLUMN]
    times_s = np.concatenate([head_times_s, tail_times_s])
    has_enough_rows = min(len(head_times_s), len(tail_times_s)) >= _SAMPLED_ROW_COUNT
    return has_enough_rows and bool((np.diff(times_s) >= 0).all() and (times_s % 60).any())


def _extract_key_columns(row_groups: list[ListRows], reader: ListReader) -> Columns:
    available_columns = reader.layout.column_indices if reader.layout else {}
    names = [name for name in (*_POSITION_COLUMNS, _SIZE_COLUMN, _ID_COLUMN) if name in available_columns]
    return {
        name: np.concatenate([rows.particles[name] for rows in row_groups]).astype(float)
        for name in (_TIME_COLUMN, *names)
    }
