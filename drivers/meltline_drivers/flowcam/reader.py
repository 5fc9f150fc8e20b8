"""Read a particle list or a data CSV incrementally while it grows, in blocks of complete lines.

Both are a FlowCam's table of particles: the instrument writes the list (`.lst`), and its software exports the CSV.
"""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from meltline_core.errors import InputError
from meltline_core.hashing import compute_stable_hash
from meltline_core.heartbeat import send_heartbeat
from meltline_core.limits import MAX_LINE_BYTES
from meltline_core.tabular.reader import split_line
from meltline_drivers.flowcam.cell_table import CellTable
from meltline_drivers.flowcam.list_header import ListLayout, parse_csv_header, parse_list_header
from meltline_drivers.flowcam.row_validation import RowValidator
from meltline_drivers.flowcam.rows import ListRows, RowGroup, parse_rows, select_valid_rows

_BLOCK_BYTES = 1 << 19
_TAIL_BYTES = 200
_HOUR_S = 3600
_CLOCK_JUMP_TOLERANCE_S = 60


class FileRewrittenError(Exception):
    """The file no longer has the bytes that were read from it."""


class ListReader:
    """Parses each row of a file once, and continues where the previous call stopped."""

    def __init__(self, path: Path, block_bytes: int = _BLOCK_BYTES) -> None:
        self.path = path
        self._block_bytes = block_bytes
        self.layout: ListLayout | None = None
        self._row_validator: RowValidator | None = None
        self.row_count = 0
        """The number of particle rows that were read, including invalid ones."""
        self.first_row_hash = 0
        """The hash of the first particle row, which identifies the run; 0 until that row is read."""
        self.is_at_end = False
        """Whether the last block reached the end of the file."""
        self.ends_without_newline = False
        self.truncated_line_number = 0
        """The number of the last line if that is incomplete, and otherwise 0."""
        self.timestamp_error = ""
        """The first error that left a row without a time."""
        self._offset = 0
        self._line_count = 0
        self._tail = b""
        """The last bytes before `_offset`, which are compared to detect a rewritten file."""
        self._last_clock_offset_s = np.nan
        """The last row's timestamp minus its elapsed time. A change of one hour is a daylight-saving jump."""
        self._total_clock_jump_s = 0.0
        """The sum of the daylight-saving jumps so far, which is subtracted from later times."""

    @property
    def missing_row_count(self) -> int:
        """The number of rows that the range of particle ids shows to be missing."""
        if self._row_validator is None:
            return 0
        id_span = self._row_validator.compute_id_span(counts_from_one=self.path.suffix.lower() == ".lst")
        return max(id_span - self.row_count, 0)

    @property
    def error_messages(self) -> list[str]:
        """Descriptions of the lines that are not counted as rows."""
        messages = self._row_validator.error_messages if self._row_validator else []
        if self.truncated_line_number:
            return [*messages, f"line {self.truncated_line_number} is cut short"]
        return messages

    def read_block(self, is_final: bool) -> list[RowGroup]:
        """Return the rows of the next block. If `is_final`, the file will not grow, and may end without a newline.

        Raise `FileRewrittenError` if earlier bytes have changed, and `InputError` if the file cannot be parsed.
        """
        block = self._read_bytes(is_final)
        lines = block.splitlines(keepends=True)
        self._validate_line_lengths(lines)
        unterminated_line = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        if not (lines or self.is_at_end):
            # A power cut leaves any number of zero bytes. Skip all but the last, which invalidates its line.
            self._advance_offset(block, max(block.rfind(b"\0"), 0))
            return []
        texts = _decode_lines([*lines, unterminated_line])
        is_last_block = is_final and self.is_at_end
        layout = self.layout or self._find_layout(texts if is_last_block else texts[:-1], is_last_block)
        if layout is None:
            return []
        header_line_count = 0 if self.layout else layout.header_line_count
        self.layout = layout

        self.truncated_line_number = 0
        if unterminated_line.strip() and self.is_at_end:
            if is_last_block and (len(lines) < header_line_count or _has_all_cells(texts[-1], layout)):
                lines.append(unterminated_line)
                self.ends_without_newline = True
            else:
                self.truncated_line_number = self._line_count + len(lines) + 1
        if self._tail.endswith(b"\r") and block.startswith(b"\n"):  # A CRLF was split between two blocks.
            self._line_count -= 1
        first_line_number = self._line_count + header_line_count + 1
        row_groups = self._parse_lines(texts[header_line_count : len(lines)], first_line_number, layout)
        self._advance_offset(block, sum(map(len, lines)))
        self._line_count += len(lines)
        return row_groups

    def iterate_rows(self, is_final: bool) -> Iterator[ListRows]:
        """Yield the valid rows up to the current end of the file."""
        while not self.is_at_end:
            send_heartbeat()
            yield from select_valid_rows(self.read_block(is_final))

    def read_last_rows(self) -> list[RowGroup]:
        """Return the rows of the file's last block, numbered from 0, without advancing. Call `read_block` first."""
        with self.path.open("rb") as file:
            start_offset = file.seek(max(self.path.stat().st_size - self._block_bytes, 0))
            texts = _decode_lines(file.read(self._block_bytes).splitlines())
        if self.layout is None:
            return []
        skipped_line_count = 1 if start_offset else self.layout.header_line_count
        table = CellTable.from_lines(texts[skipped_line_count:], 0, self.layout)
        if table:
            table = RowValidator(read_earlier_lines=list).select_particle_lines(table)
        if not table:
            return []
        row_groups, _ = parse_rows(table, 0)
        return row_groups

    def is_rewritten(self) -> bool:
        """Return whether the last bytes that were read have changed."""
        with self.path.open("rb") as file:
            return not self._seek_past_tail(file)

    def _seek_past_tail(self, file: BinaryIO) -> bool:
        """Seek to the first unread byte. Return whether the bytes before it are unchanged."""
        file.seek(self._offset - len(self._tail))
        return file.read(len(self._tail)) == self._tail

    def _read_bytes(self, is_final: bool) -> bytes:
        """Return the next block without consuming it, and update `is_at_end`."""
        with self.path.open("rb") as file:
            if not self._seek_past_tail(file):
                raise FileRewrittenError
            block = file.read(self._block_bytes)
        self.is_at_end = len(block) < self._block_bytes
        if self._offset == 0 and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError("it is UTF-16 text; save it as CSV UTF-8 or export it again")
        if b"\0" in block and not is_final:  # A copy in progress has allocated this space and not yet filled it.
            self.is_at_end = True
            return block[: block.index(b"\0")]
        return block

    def _validate_line_lengths(self, lines: list[bytes]) -> None:
        if any(len(line.replace(b"\0", b"")) > MAX_LINE_BYTES for line in lines if len(line) > MAX_LINE_BYTES):
            raise InputError(
                f"a line after line {self._line_count} is longer than the limit of {MAX_LINE_BYTES:,} bytes"
            )

    def _advance_offset(self, block: bytes, byte_count: int) -> None:
        self._tail = (self._tail + block[max(byte_count - _TAIL_BYTES, 0) : byte_count])[-_TAIL_BYTES:]
        self._offset += byte_count

    def _read_consumed_lines(self, layout: ListLayout) -> Iterator[list[str]]:
        with self.path.open("rb") as file:
            lines = file.read(self._offset).splitlines()
        return (split_line(text, layout.separator) for text in _decode_lines(lines))

    def _find_layout(self, lines: list[str], is_final: bool) -> ListLayout | None:
        """Parse the header in `lines`. Return None while the header or the first row is still to be written."""
        layout = parse_csv_header(lines) if self.path.suffix.lower() == ".csv" else parse_list_header(lines)
        if layout is None:
            if is_final:
                raise InputError("it ends within its header" if any(lines) else "the file is empty")
            return None
        # Wait for the first row, which determines the decimal separator and the fields of a legacy list.
        has_first_row = any(map(str.strip, lines[layout.header_line_count :]))
        return layout if is_final or has_first_row else None

    def _parse_lines(self, texts: list[str], first_line_number: int, layout: ListLayout) -> list[RowGroup]:
        if self._row_validator is None:
            self._row_validator = RowValidator(lambda: self._read_consumed_lines(layout))
        table = CellTable.from_lines(texts, first_line_number, layout)
        if table:
            table = self._row_validator.select_particle_lines(table)
        if not table:
            return []
        self.first_row_hash = self.first_row_hash or compute_stable_hash("|".join(table.split_cells(0)))
        row_groups, timestamp_error = parse_rows(table, self.row_count)
        self.timestamp_error = self.timestamp_error or timestamp_error
        self.row_count += len(table)
        for rows in select_valid_rows(row_groups):
            if "elapsed_s" in rows.extra_columns:
                self._remove_clock_jumps(rows)
        return row_groups

    def _remove_clock_jumps(self, rows: ListRows) -> None:
        """Remove daylight-saving jumps from the times of `rows` in place, by comparing them with the elapsed time."""
        times_s = rows.particles["instrument_time_s"]
        clock_offsets_s = times_s - rows.extra_columns["elapsed_s"]
        steps_s = np.diff(clock_offsets_s, prepend=self._last_clock_offset_s)
        jump_mask = np.abs(np.abs(steps_s) - _HOUR_S) < _CLOCK_JUMP_TOLERANCE_S
        jumps_s = np.where(jump_mask, np.sign(steps_s) * _HOUR_S, 0)
        total_jumps_s = self._total_clock_jump_s + np.cumsum(jumps_s)
        times_s -= total_jumps_s
        self._last_clock_offset_s = clock_offsets_s[-1]
        self._total_clock_jump_s = total_jumps_s[-1]


def _decode_lines(lines: list[bytes]) -> list[str]:
    """Decode as UTF-8 without line endings and byte order marks, replacing invalid bytes.

    Only spreadsheets write non-ASCII characters in numbers. Headers and file names are matched without them.
    """
    return [line.decode("utf-8", "replace").rstrip("\r\n").removeprefix("\ufeff") for line in lines]


def _has_all_cells(text: str, layout: ListLayout) -> bool:
    return len(split_line(text, layout.separator)) >= len(layout.column_names)
