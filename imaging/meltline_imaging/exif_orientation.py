"""The EXIF and TIFF orientation tag, which viewers and annotation tools apply before they show an image."""

import struct

import numpy as np

from meltline_core.types import Array

UPRIGHT_ORIENTATION = 1
ORIENTATION_TAG = 274
_IFD_ENTRY_BYTES = 12


def parse_orientation(exif: bytes | memoryview) -> int:
    """Return the orientation, 1 to 8, in an EXIF block. A corrupt block counts as upright, as it does in viewers."""
    byte_order = "<" if bytes(exif[:2]) == b"II" else ">"
    try:
        (ifd_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
        (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, ifd_offset)
        for index in range(entry_count):
            tag, _, _, value = struct.unpack_from(f"{byte_order}HHIH", exif, ifd_offset + 2 + index * _IFD_ENTRY_BYTES)
            if tag == ORIENTATION_TAG and 1 <= value <= 8:
                return int(value)
    except struct.error:
        return UPRIGHT_ORIENTATION
    return UPRIGHT_ORIENTATION


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return the stored `pixels` as they are displayed."""
    if orientation == UPRIGHT_ORIENTATION:
        return pixels
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
