"""Inspects the pages of a TIFF that may still grow. A stack that is written plane by plane is valid after each one.

An IFD (image file directory) holds one page's tags, and ends with the file offset of the next page's IFD.
"""

import contextlib
import io
import struct
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import tifffile

from meltline_core.limits import MAX_PLANES

_BYTE_ORDER_MARKS = (b"II", b"MM")


class _PageLayout(NamedTuple):
    start_offset: int
    """The lowest file offset of the page's IFD and its pixels."""
    next_ifd_pointer: slice
    """The bytes of the file that hold the offset of the next page's IFD."""
    is_thumbnail: bool


def is_tiff_name(name: str) -> bool:
    """Return whether `name` has a TIFF suffix."""
    return name.lower().endswith((".tif", ".tiff"))


def count_planes(data: bytes) -> int:
    """Return the number of pages that are not thumbnails; 0 if `data` is not a readable TIFF."""
    return sum(not page.is_thumbnail for page in _read_page_layouts(data))


def iterate_earlier_contents(data: bytes) -> Iterator[bytes]:
    """Yield what the file held before each of its later pages was appended."""
    for last_page, appended_page in pairwise(_read_page_layouts(data)):
        pointer = last_page.next_ifd_pointer
        null_pointer = bytes(pointer.stop - pointer.start)
        yield data[: pointer.start] + null_pointer + data[pointer.stop : appended_page.start_offset]


def _read_page_layouts(data: bytes) -> list[_PageLayout]:
    """Return the pages up to the first corrupt one."""
    if not data.startswith(_BYTE_ORDER_MARKS):
        return []
    layouts = []
    # tifffile raises many types of exception for a corrupt file, which the decoder then rejects.
    with contextlib.suppress(Exception), tifffile.TiffFile(io.BytesIO(data)) as tiff:
        tiff_format = tiff.tiff
        for page in islice(tiff.pages, MAX_PLANES):
            (tag_count,) = struct.unpack_from(tiff_format.tagnoformat, data, page.offset)
            pointer_offset = page.offset + tiff_format.tagnosize + tag_count * tiff_format.tagsize
            pointer = slice(pointer_offset, pointer_offset + tiff_format.offsetsize)
            layouts.append(_PageLayout(min([page.offset, *page.dataoffsets]), pointer, page.aspage().is_reduced))
    return layouts
