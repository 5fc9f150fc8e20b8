"""Write a zip archive from members that were encoded beforehand, in any thread.

`zipfile` cannot take compressed data, and spends longer on a small member than the encoding of an image takes.
The records are those of PKWARE's APPNOTE.TXT, sections 4.3 and 4.5.3.
"""

import struct
import time
import zlib
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple, Self
from zipfile import ZIP_DEFLATED, ZIP_STORED

import imagecodecs

_LOCAL_SIGNATURE = b"PK\x03\x04"
_MEMBER_FIELDS = struct.Struct("<HHHIIIIH")
"""Version needed, flags, method, time and date, CRC, stored size, size, and name length. Both headers have them."""
_NO_EXTRA_FIELD = bytes(2)
_CENTRAL_PREFIX = b"PK\x01\x02\x2d\x03"
"""The signature, and that the archive was made on Unix by version 4.5."""
_CENTRAL_FIELDS = struct.Struct("<H6xII")
"""Extra field length, external attributes, and the offset of the local header."""
_ZIP64_OFFSET_FIELD = struct.Struct("<HHQ")
_ZIP64_END_RECORD = struct.Struct("<4sQHH8xQQQQ")
_ZIP64_LOCATOR = struct.Struct("<4s4xQI")
_END_RECORD = struct.Struct("<4s4xHHII2x")
_DEFLATE_VERSION = 20
_ZIP64_VERSION = 45
_FILE_ATTRIBUTES = 0o100644 << 16
_ZIP64_COUNT = 0xFFFF
_ZIP64_OFFSET = 0xFFFFFFFF
"""In place of a count or an offset, these two say that the value is in a ZIP64 field."""
_MAX_PLAIN_OFFSET = 0x7FFFFFFF
"""Some readers take a 32-bit offset as signed."""
_DOS_EPOCH_YEAR = 1980


class ZipMember(NamedTuple):
    """A file of less than 4 GiB, with an ASCII name, as an archive stores it."""

    name: str
    stored_data: bytes
    method: int
    size_bytes: int
    crc32: int

    @classmethod
    def from_data(cls, name: str, data: bytes | bytearray, is_deflated: bool = False) -> Self:
        """Encode `data`, which is compressed if `is_deflated`."""
        if is_deflated:
            stored_data = bytes(imagecodecs.isal_encode(data, level=2, raw=True))
            return cls(name, stored_data, ZIP_DEFLATED, len(data), zlib.crc32(data))
        return cls(name, bytes(data), ZIP_STORED, len(data), zlib.crc32(data))


class ZipWriter:
    """Writes an archive to the empty `file`. It is complete after `write_directory`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self._member_count = 0
        self._directory = bytearray()
        self._timestamp = _encode_dos_time(time.localtime())

    def write_members(self, members: Iterable[ZipMember]) -> None:
        """Append `members` with one write."""
        parts: list[bytes | memoryview] = []
        for name, stored_data, method, size_bytes, crc32 in members:
            name_bytes = name.encode("ascii")
            version = _DEFLATE_VERSION
            offset = self._offset
            extra_field = b""
            if offset > _MAX_PLAIN_OFFSET:
                extra_field = _ZIP64_OFFSET_FIELD.pack(1, 8, offset)  # The field's id, and the size of its data.
                version = _ZIP64_VERSION
                offset = _ZIP64_OFFSET
            fields = _MEMBER_FIELDS.pack(
                version, 0, method, self._timestamp, crc32, len(stored_data), size_bytes, len(name_bytes)
            )
            central_fields = _CENTRAL_FIELDS.pack(len(extra_field), _FILE_ATTRIBUTES, offset)
            self._directory += b"".join((_CENTRAL_PREFIX, fields, central_fields, name_bytes, extra_field))
            header = b"".join((_LOCAL_SIGNATURE, fields, _NO_EXTRA_FIELD, name_bytes))
            parts += (header, stored_data)
            self._offset += len(header) + len(stored_data)
            self._member_count += 1
        self._file.write(b"".join(parts))

    def write_directory(self) -> None:
        """Append the central directory, which lists the members, and the end records."""
        self._file.write(self._directory)
        count = self._member_count
        size_bytes = len(self._directory)
        offset = self._offset
        if count >= _ZIP64_COUNT or offset > _MAX_PLAIN_OFFSET:
            remaining_bytes = _ZIP64_END_RECORD.size - struct.calcsize("<4sQ")
            values = (remaining_bytes, _ZIP64_VERSION, _ZIP64_VERSION, count, count, size_bytes, offset)
            self._file.write(_ZIP64_END_RECORD.pack(b"PK\x06\x06", *values))
            self._file.write(_ZIP64_LOCATOR.pack(b"PK\x06\x07", offset + size_bytes, 1))
            count = min(count, _ZIP64_COUNT)
            offset = min(offset, _ZIP64_OFFSET)
        self._file.write(_END_RECORD.pack(b"PK\x05\x06", count, count, size_bytes, offset))


def _encode_dos_time(local_time: time.struct_time) -> int:
    year, month, day, hour, minute, second = local_time[:6]
    date = max(year - _DOS_EPOCH_YEAR, 0) << 9 | month << 5 | day
    return date << 16 | hour << 11 | minute << 5 | second // 2
