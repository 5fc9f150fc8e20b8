"""Reading of zip archives with limits on their member count and unpacked size."""

import struct
import zipfile
import zlib
from pathlib import Path

from meltline_core.errors import InputError
from meltline_core.limits import MAX_ARCHIVE_INDEX_BYTES, MAX_ARCHIVE_MEMBERS, MAX_ARCHIVE_UNPACKED_BYTES

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError, EOFError)
"""The exceptions that `zipfile` raises for a corrupt or encrypted member."""

_ENTRY_SIGNATURE = b"PK\x01\x02"
_END_RECORD_SIGNATURE = b"PK\x05\x06"
_END_RECORD_BYTES = 22
_DIRECTORY_SIZE_OFFSET = 12
_ZIP64_END_RECORD_SIGNATURE = b"PK\x06\x06"
_ZIP64_END_RECORD_BYTES = 76
"""Includes the locator that follows the record."""
_ZIP64_DIRECTORY_SIZE_OFFSET = 40
_MAX_COMMENT_BYTES = 65_535
_BLOCK_BYTES = 1 << 20


def open_zip(
    path: Path, max_member_count: int = MAX_ARCHIVE_MEMBERS, max_unpacked_bytes: int = MAX_ARCHIVE_UNPACKED_BYTES
) -> zipfile.ZipFile:
    """Open a zip archive. Raise `InputError` if it is corrupt or exceeds a limit, `OSError` if it is unreadable."""
    _check_central_directory(path, max_member_count)
    try:
        archive = zipfile.ZipFile(path)
    except (*ZIP_ERRORS, ValueError) as error:
        raise InputError("the zip is truncated or corrupt") from error
    if sum(member.file_size for member in archive.infolist()) > max_unpacked_bytes:
        archive.close()
        raise InputError(f"the zip unpacks to more than the limit of {max_unpacked_bytes:,} bytes")
    return archive


def read_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Read at most `member.file_size` bytes. `ZipFile.read` checks the size only after decompressing everything."""
    with archive.open(member) as file:
        return file.read(member.file_size)


def _check_central_directory(path: Path, max_member_count: int) -> None:
    """Check the directory's size and entry count, because `ZipFile` creates an object for every entry when it opens.

    A corrupt archive passes, and `ZipFile` reports it.
    """
    with path.open("rb") as file:
        max_tail_bytes = _END_RECORD_BYTES + _ZIP64_END_RECORD_BYTES + _MAX_COMMENT_BYTES
        tail_offset = file.seek(max(path.stat().st_size - max_tail_bytes, 0))
        tail = file.read()
        search_stop = len(tail) - _END_RECORD_BYTES + len(_END_RECORD_SIGNATURE)
        end_record_index = tail.rfind(_END_RECORD_SIGNATURE, 0, search_stop)
        if end_record_index < 0:
            return
        directory_bytes = _parse_directory_size(tail, end_record_index)
        directory_offset = tail_offset + end_record_index - directory_bytes
        if directory_offset < 0:
            return
        if directory_bytes > MAX_ARCHIVE_INDEX_BYTES:
            raise InputError(f"the zip's file index is larger than the limit of {MAX_ARCHIVE_INDEX_BYTES:,} bytes")
        file.seek(max(directory_offset - _ZIP64_END_RECORD_BYTES, 0))
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        if sum(block.count(_ENTRY_SIGNATURE) for block in blocks) > max_member_count:
            raise InputError(f"the zip contains more than the limit of {max_member_count:,} files")


def _parse_directory_size(tail: bytes, end_record_index: int) -> int:
    """Return the central directory's size in bytes, from the ZIP64 end record if there is one."""
    zip64_index = end_record_index - _ZIP64_END_RECORD_BYTES
    if zip64_index >= 0 and tail.startswith(_ZIP64_END_RECORD_SIGNATURE, zip64_index):
        return int(struct.unpack_from("<Q", tail, zip64_index + _ZIP64_DIRECTORY_SIZE_OFFSET)[0])
    return int(struct.unpack_from("<I", tail, end_record_index + _DIRECTORY_SIZE_OFFSET)[0])
