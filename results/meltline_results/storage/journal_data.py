"""The journal's data file, which holds the arrays of large messages outside SQLite.

SQLite would copy them into pages, and write each page twice. This file is only ever appended to, and an extent of it
counts only once a row of the journal refers to it. Whatever a crash leaves at its end is therefore never read.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from meltline_core.errors import OutputError
from meltline_core.heartbeat import send_heartbeat
from meltline_core.io.atomic_output import sync_directory
from meltline_core.types import Buffer

_COPY_BLOCK_BYTES = 1 << 24
_WRITE_BACK_BYTES = 1 << 21


class Extent(NamedTuple):
    """A range of bytes in the data file. Journals store the fields in this order."""

    offset: int
    size: int
    checksum: int


class JournalDataFile:
    """The data file at `path`, opened for appending. It is created if it does not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("a+b")
        self._cached_bytes = 0
        """The number of bytes that were appended since the last `_start_write_back`."""
        sync_directory(path.parent)

    def append_buffers(self, buffers: Sequence[Buffer]) -> Extent:
        """Append `buffers` as one extent, which is durable after the next `sync_file`."""
        offset = self._file.tell()
        checksum = xxhash.xxh3_64()
        for buffer in buffers:
            checksum.update(buffer)
        self._file.writelines(buffers)
        size = sum(map(len, buffers))
        self._cached_bytes += size
        if self._cached_bytes >= _WRITE_BACK_BYTES:
            self._start_write_back()
        return Extent(offset, size, checksum.intdigest())

    def sync_file(self) -> None:
        """Wait until every extent is on disk."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def restore_file(self) -> None:
        """Write the contents of the open file to `path` again, and continue in that copy."""
        copy_path = self.path.with_name(f"{self.path.name}-copy")
        self._file.seek(0)
        with copy_path.open("wb") as copy:
            while block := self._file.read(_COPY_BLOCK_BYTES):
                send_heartbeat()
                copy.write(block)
            copy.flush()
            os.fsync(copy.fileno())
        copy_path.replace(self.path)
        sync_directory(self.path.parent)
        self._file.close()
        self._file = self.path.open("a+b")

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _start_write_back(self) -> None:
        """Let the disk work before the sync, and free the cached pages of synced extents, which only recovery reads."""
        self._cached_bytes = 0
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_extent(path: Path, extent: Extent) -> bytes:
    """Return `extent` of the data file at `path`. Raise `OutputError` unless it has the bytes that were appended."""
    contents = b""
    if path.exists():
        with path.open("rb") as file:
            file.seek(extent.offset)
            contents = file.read(extent.size)
    if len(contents) != extent.size or xxhash.xxh3_64_intdigest(contents) != extent.checksum:
        raise OutputError(
            f"{path} is missing, is damaged or belongs to another run; the journal cannot be replayed without it",
            code="damaged_journal_data",
        )
    return contents
