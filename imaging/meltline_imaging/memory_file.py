"""A read-only file over bytes in memory. `io.BytesIO` would copy all of a `memoryview` to parse only its header."""

import io
from collections.abc import Buffer
from typing import override


def open_memory_file(data: memoryview) -> io.BufferedReader:
    """Return a seekable binary file that reads `data`."""
    return io.BufferedReader(_MemoryFile(data), buffer_size=4096)


class _MemoryFile(io.RawIOBase):
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._offset = 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._offset, len(self._data))[whence]
        if origin + offset < 0:
            raise ValueError(f"negative file offset {origin + offset}")
        self._offset = origin + offset
        return self._offset

    @override
    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        chunk = self._data[self._offset : self._offset + len(target)]
        target[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)
