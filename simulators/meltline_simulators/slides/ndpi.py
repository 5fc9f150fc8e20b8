"""Write Hamamatsu NDPI files: TIFF with 64-bit offsets, in which each page is one JPEG with restart markers."""

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import rescale_image

CENTRE_NM = (12_500_000, -96_000)
"""The scan's centre, relative to the slide's centre."""
_MAGNIFICATION = 40.0
_MACRO_MAGNIFICATION = -1.0
"""The value that identifies the overview image of the slide."""
_MAX_RESTART_INTERVAL_PX = 4096
_JPEG_BLOCK_PX = 8
_JPEG_START_OF_SCAN = b"\xff\xda"
_JPEG_SCAN_HEADER_BYTES = 14
_JPEG_FIRST_RESTART_MARKER = 0xD0


class _TiffType(NamedTuple):
    code: int
    struct_format: str
    numbers_per_value: int = 1


_ASCII = _TiffType(2, "B")
_SHORT = _TiffType(3, "H")
_LONG = _TiffType(4, "I")
_RATIONAL = _TiffType(5, "I", numbers_per_value=2)
_SIGNED_LONG = _TiffType(9, "i")
_FLOAT = _TiffType(11, "f")


def write_ndpi(path: Path, planes: Sequence[Image], depths_um: Sequence[float], um_per_px: float) -> None:
    """Write RGB `planes`, whose sides are multiples of 8 px, at two resolutions each.

    The plane nearest depth 0 is written first, so readers cannot rely on pages being in order of depth.
    """
    with path.open("wb") as file:
        file.write(b"II*\0" + bytes(8))
        pointer_offset = 4
        for plane_index in sorted(range(len(planes)), key=lambda index: abs(depths_um[index])):
            for scale in (1, 1 / 4):
                image = rescale_image(planes[plane_index], scale)
                pointer_offset = _append_page(
                    file, pointer_offset, image, _MAGNIFICATION * scale, depths_um[plane_index], um_per_px / scale
                )
        _append_page(file, pointer_offset, planes[0][:64, :64], _MACRO_MAGNIFICATION, depth_um=0, um_per_px=60)


def _append_page(
    file: BinaryIO, pointer_offset: int, image: Image, magnification: float, depth_um: float, um_per_px: float
) -> int:
    """Append a page, link it from `pointer_offset`, and return the offset of its pointer to the next page."""
    height, width = image.shape[:2]
    jpeg = _encode_jpeg(image)
    jpeg_offset = file.seek(0, os.SEEK_END)
    file.write(jpeg.tobytes())
    px_per_cm = [round(1e4 / um_per_px), 1]
    tags: list[tuple[int, _TiffType, Sequence[float]]] = [
        (256, _LONG, [width]),  # ImageWidth
        (257, _LONG, [height]),  # ImageLength
        (258, _SHORT, [8, 8, 8]),  # BitsPerSample
        (259, _SHORT, [7]),  # Compression: JPEG
        (262, _SHORT, [6]),  # PhotometricInterpretation: YCbCr
        (271, _ASCII, b"Hamamatsu\0"),  # Make
        (273, _LONG, [jpeg_offset]),  # StripOffsets
        (277, _SHORT, [3]),  # SamplesPerPixel
        (278, _LONG, [height]),  # RowsPerStrip
        (279, _LONG, [len(jpeg)]),  # StripByteCounts
        (282, _RATIONAL, px_per_cm),  # XResolution
        (283, _RATIONAL, px_per_cm),  # YResolution
        (296, _SHORT, [3]),  # ResolutionUnit: cm
        (530, _SHORT, [1, 1]),  # YCbCrSubSampling
        (65420, _LONG, [1]),  # NDPI format flag
        (65421, _FLOAT, [magnification]),
        (65422, _SIGNED_LONG, [CENTRE_NM[0]]),
        (65423, _SIGNED_LONG, [CENTRE_NM[1]]),
        (65424, _SIGNED_LONG, [round(1000 * depth_um)]),  # focal depth in nm
        (65426, _LONG, _find_restart_offsets(jpeg)),
        (65441, _LONG, [1]),  # capture mode
    ]
    entries = [_write_tag_values(file, *tag) for tag in tags]
    directory_offset = file.tell()
    file.write(struct.pack("<H", len(entries)) + b"".join(entries))
    next_pointer_offset = file.tell()
    # A null pointer to the next page, then the high 32 bits of each entry's value.
    file.write(bytes(8 + 4 * len(entries)))
    file.seek(pointer_offset)
    file.write(struct.pack("<Q", directory_offset))
    return next_pointer_offset


def _encode_jpeg(image: Image) -> Array:
    """Encode without chroma subsampling, using the longest restart interval that divides a row of blocks."""
    blocks_per_row = math.ceil(image.shape[1] / _JPEG_BLOCK_PX)
    max_interval = min(blocks_per_row, _MAX_RESTART_INTERVAL_PX // _JPEG_BLOCK_PX)
    restart_interval = max(interval for interval in range(1, max_interval + 1) if blocks_per_row % interval == 0)
    options = [
        *(cv2.IMWRITE_JPEG_QUALITY, 90),
        *(cv2.IMWRITE_JPEG_RST_INTERVAL, restart_interval),
        *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
    ]
    return cv2.imencode(".jpg", image[..., ::-1], options)[1].ravel()


def _find_restart_offsets(jpeg: Array) -> list[int]:
    """Return the byte offset at which each restart interval's data begin."""
    scan_offset = jpeg.tobytes().index(_JPEG_START_OF_SCAN)
    is_marker = jpeg[scan_offset:-1] == 0xFF
    is_restart_code = jpeg[scan_offset + 1 :] >> 3 == _JPEG_FIRST_RESTART_MARKER >> 3
    restart_offsets = scan_offset + np.flatnonzero(is_marker & is_restart_code) + 2
    return [scan_offset + _JPEG_SCAN_HEADER_BYTES, *restart_offsets.tolist()]


def _write_tag_values(file: BinaryIO, tag_code: int, tiff_type: _TiffType, numbers: Sequence[float]) -> bytes:
    """Return the tag's directory entry. Append `numbers` to `file` if they exceed the entry's 4 bytes."""
    data = struct.pack(f"<{len(numbers)}{tiff_type.struct_format}", *numbers)
    if len(data) > 4:
        value_field = struct.pack("<I", file.tell())
        file.write(data)
    else:
        value_field = data
    return struct.pack("<HHI4s", tag_code, tiff_type.code, len(numbers) // tiff_type.numbers_per_value, value_field)
