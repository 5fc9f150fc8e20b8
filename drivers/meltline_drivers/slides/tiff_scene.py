"""Decode regions of a TIFF's planes, reading only the segments (tiles or strips) that a region needs.

A plane is the slide's image at one focal depth. A chunk is the rectangle that `Scene` requests and caches at a time,
and consists of whole segments. As in TIFF, a sample is one colour component of a pixel.
"""

import math
import os
import re
import struct
from collections.abc import Iterator
from itertools import cycle
from typing import Any, override

import imagecodecs
import numpy as np
import tifffile

from meltline_core.errors import InputError
from meltline_core.geometry import Rect
from meltline_core.pixel_values import has_unwritten_tail
from meltline_core.schema.slides import Slide
from meltline_core.types import Array
from meltline_drivers.slides.scene import Scene, select_channel

_MIN_CHUNK_PX = (256, 128)
_UNCOMPRESSED_CHUNK_PX = (1024, 256)
_TAIL_ROW_COUNT = 256
_JPEG_RESTART_MARKERS = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FRAME_HEADER_PATTERN = re.compile(rb"(\xff\xc0\x00[\x0b\x11]\x08)....", re.DOTALL)
"""The start of a baseline frame with one or three components, followed by its height and width."""
_UNSUPPORTED_PHOTOMETRICS = (tifffile.PHOTOMETRIC.PALETTE, tifffile.PHOTOMETRIC.MINISWHITE)

type TiffPage = Any
"""A tifffile page or frame, or a substitute that has `dataoffsets`, `keyframe` and `parent`."""


class TiffScene(Scene):
    """A scene whose planes are TIFF pages. `pages` has, for each plane, one page or one page per channel."""

    def __init__(
        self, tiff: tifffile.TiffFile, pages: list[list[TiffPage]], channel: int | None, **slide_fields: Any
    ) -> None:
        keyframe = pages[0][0].keyframe
        if keyframe.photometric in _UNSUPPORTED_PHOTOMETRICS or keyframe.imagedepth > 1:
            raise InputError("it is a palette, inverted or volume TIFF; save it as grey or RGB pages")
        self._tiff = tiff
        self._pages = pages
        self._keyframe = keyframe
        """The page whose tags describe the layout and compression of all pages."""
        self.channel_count = 3 if keyframe.samplesperpixel in (3, 4) else len(pages[0])
        if keyframe.is_tiled:
            self._segment_px = (keyframe.tilewidth, keyframe.tilelength)
        else:
            self._segment_px = (keyframe.imagewidth, keyframe.rowsperstrip)
        self._is_uncompressed = (
            keyframe.is_contiguous
            and keyframe.is_final
            and all(len(page.dataoffsets) for plane_pages in pages for page in plane_pages)
        )
        slide = Slide(
            planes=len(pages),
            width_px=keyframe.imagewidth,
            height_px=keyframe.imagelength,
            chunk_px=self._compute_chunk_size(),
            channel=select_channel(self.channel_count, channel),
            **slide_fields,
        )
        self._fill_level = 0
        """The value of tiles that the file omits: 0 while the white level is estimated, and then white."""
        super().__init__(slide, keyframe.dtype)
        self._fill_level = self.slide.white
        if self._is_uncompressed and self._has_unwritten_tail():
            raise InputError("it is truncated: it ends in black, and was not written to its end")

    def _compute_chunk_size(self) -> tuple[int, int]:
        """Return the smallest multiple of the segment size that reaches `_MIN_CHUNK_PX`, clipped to the image."""
        step_x, step_y = _UNCOMPRESSED_CHUNK_PX if self._is_uncompressed else self._segment_px
        min_width, min_height = _MIN_CHUNK_PX
        width = math.ceil(min_width / step_x) * step_x
        height = math.ceil(min_height / step_y) * step_y
        return min(width, self._keyframe.imagewidth), min(height, self._keyframe.imagelength)

    def _has_unwritten_tail(self) -> bool:
        """Return whether the last plane ends in zeros that a file copy has preallocated but not yet written."""
        plane = self.plane_count - 1
        _, _, width, height = self.extent
        if self._decode_chunk(plane, (0, height - 1, width, height)).any():
            return False
        for bottom in range(height, 0, -_TAIL_ROW_COUNT):
            # Read two extra rows, so that the row above the last non-zero row is included.
            top = max(bottom - _TAIL_ROW_COUNT - 2, 0)
            rows = self._decode_chunk(plane, (0, top, width, min(bottom + 1, height)))
            if rows[2:].any():
                return has_unwritten_tail(rows)
        return True

    @override
    def _is_stored(self, plane: int, rect: Rect) -> bool:
        if self._is_uncompressed:
            return True
        byte_counts = self._pages[plane][0].databytecounts
        return any(byte_counts[segment_index] for segment_index, *_ in self._iterate_segments(rect))

    def _iterate_segments(self, rect: Rect) -> Iterator[tuple[int, int, int, int]]:
        """Yield the index of each segment in the chunk `rect`, with its sample, row and column within the chunk."""
        left, top, right, bottom = rect
        segment_width, segment_height = self._segment_px
        planar_sample_count, _, height, width, _ = self._keyframe.shaped
        page_column_count = math.ceil(width / segment_width)
        page_row_count = math.ceil(height / segment_height)
        first_column = left // segment_width
        first_row = top // segment_height
        column_count = math.ceil((right - left) / segment_width)
        row_count = math.ceil((bottom - top) / segment_height)
        for sample, row, column in np.ndindex(planar_sample_count, row_count, column_count):
            segment_index = (sample * page_row_count + first_row + row) * page_column_count + first_column + column
            yield segment_index, sample, row, column

    @override
    def _decode_chunk(self, plane: int, rect: Rect) -> Array:
        pages = self._pages[plane]
        channel = self.slide.channel
        has_page_per_channel = len(pages) > 1 and self._keyframe.samplesperpixel == 1
        if not has_page_per_channel:
            pixels = self._read_page_region(pages[0], rect)
            return np.ascontiguousarray(pixels[..., :3] if channel is None else pixels[..., channel])
        if channel is None:
            return np.stack([self._read_page_region(page, rect)[..., 0] for page in pages], axis=2)
        return self._read_page_region(pages[channel], rect)[..., 0]

    def _read_page_region(self, page: TiffPage, rect: Rect) -> Array:
        """Return the chunk `rect` of `page`, with shape (height, width, samples)."""
        if self._is_uncompressed:
            return self._read_uncompressed_region(page, rect)
        return self._decode_segments(page, rect)

    def _read_uncompressed_region(self, page: TiffPage, rect: Rect) -> Array:
        left, top, right, bottom = rect
        planar_sample_count, _, height, width, interleaved_sample_count = self._keyframe.shaped
        dtype = self._keyframe.dtype
        page_pixels = np.memmap(
            self._tiff.filehandle.path,
            dtype.newbyteorder(self._tiff.byteorder),
            mode="r",
            offset=page.dataoffsets[0],
            shape=(planar_sample_count, height, width, interleaved_sample_count),
        )
        return np.concatenate(page_pixels[:, top:bottom, left:right], axis=2, dtype=dtype)

    def _decode_segments(self, page: TiffPage, rect: Rect) -> Array:
        left, top, right, bottom = rect
        keyframe = self._keyframe
        planar_sample_count, _, _, _, interleaved_sample_count = keyframe.shaped
        segment_width, segment_height = self._segment_px
        file_descriptor = self._tiff.filehandle.fileno()
        pixels = np.empty((bottom - top, right - left, planar_sample_count * interleaved_sample_count), keyframe.dtype)
        for segment_index, sample, row, column in self._iterate_segments(rect):
            target = pixels[
                row * segment_height : (row + 1) * segment_height,
                column * segment_width : (column + 1) * segment_width,
                sample * interleaved_sample_count : (sample + 1) * interleaved_sample_count,
            ]
            byte_count = page.databytecounts[segment_index]
            if not byte_count:  # Scanners omit blank tiles.
                target[...] = self._fill_level
                continue
            encoded = os.pread(file_descriptor, byte_count, page.dataoffsets[segment_index])
            segment, _, _ = keyframe.decode(
                encoded, segment_index, jpegtables=page.jpegtables, jpegheader=keyframe.jpegheader
            )
            target[...] = segment[0, : target.shape[0], : target.shape[1]]
        return pixels


class NdpiScene(TiffScene):
    """The scene of a Hamamatsu NDPI file, in which each plane has separate JPEG tables."""

    @override
    def _read_page_region(self, page: TiffPage, rect: Rect) -> Array:
        self._keyframe = page
        return super()._read_page_region(page, rect)

    @override
    def _decode_segments(self, page: TiffPage, rect: Rect) -> Array:
        """Decode the chunk `rect` as one JPEG image, if its segments are the restart intervals of the plane's JPEG."""
        is_rgb_encoded = page.photometric == tifffile.PHOTOMETRIC.RGB  # Only tifffile can tell libjpeg so.
        if page.jpegheader is None or is_rgb_encoded:
            return super()._decode_segments(page, rect)
        left, top, right, bottom = rect
        segment_width, _ = self._segment_px
        size_field = struct.pack(">HH", bottom - top, math.ceil((right - left) / segment_width) * segment_width)
        parts = [_JPEG_FRAME_HEADER_PATTERN.sub(lambda match: match[1] + size_field, page.jpegheader, count=1)]
        file_descriptor = self._tiff.filehandle.fileno()
        for (index, *_), marker in zip(self._iterate_segments(rect), cycle(_JPEG_RESTART_MARKERS)):
            # Each segment ends in a marker that is numbered for its position in the plane.
            byte_count = page.databytecounts[index] - len(marker)
            parts += [os.pread(file_descriptor, byte_count, page.dataoffsets[index]), marker]
        parts[-1] = _JPEG_END_MARKER
        pixels: Array = np.atleast_3d(imagecodecs.jpeg8_decode(b"".join(parts)))
        return pixels[:, : right - left]
