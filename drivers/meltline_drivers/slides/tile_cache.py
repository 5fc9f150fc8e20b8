"""Cache the decoded chunks or tiles of a slide, and assemble rectangular regions from them.

A chunk is a rectangle of one focal plane of a slide file. A tile is one image file of a slide that is stored as a grid
of images. This module treats both alike.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from meltline_core.geometry import Rect, compute_total_area_px2, intersect_rects, partition_covered_area
from meltline_core.schema.slides import TILE_CACHE_BYTES
from meltline_core.types import Image

_FILL_SAMPLE_STRIDE_PX = 8
_WHITE = 255


class TileCache:
    """A least-recently-used cache of up to `TILE_CACHE_BYTES`. It keeps the newest chunk even if that is larger."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[Hashable, Image] = OrderedDict()
        self._size_bytes = 0

    def get_or_decode(self, key: Hashable, decode: Callable[[], Image]) -> Image:
        """Return the chunk `key`, calling `decode` if it is not cached."""
        if key not in self._chunks:
            if self._size_bytes > TILE_CACHE_BYTES:
                # Evict the one oversized chunk first, so that two are never in memory together.
                self.prune_entries(lambda _: False)
            self._chunks[key] = decode()
            self._size_bytes += self._chunks[key].nbytes
        self._chunks.move_to_end(key)
        while self._size_bytes > TILE_CACHE_BYTES and len(self._chunks) > 1:
            self._size_bytes -= self._chunks.popitem(last=False)[1].nbytes
        return self._chunks[key]

    def prune_entries(self, should_keep: Callable[[Hashable], bool]) -> None:
        """Evict every chunk for whose key `should_keep` returns False."""
        evicted_keys = [key for key in self._chunks if not should_keep(key)]
        for key in evicted_keys:
            self._size_bytes -= self._chunks.pop(key).nbytes


def assemble_region(rect: Rect, chunks: Iterable[tuple[int, int, Image]]) -> Image:
    """Return the pixels of `rect` from (left, top, pixels) chunks. The result may be a view of a chunk.

    Where chunks overlap, the earliest is used. Uncovered pixels get the first chunk's median colour, or white.
    """
    part_rects = []
    part_images = []
    for chunk_left, chunk_top, pixels in chunks:
        chunk_rect = (chunk_left, chunk_top, chunk_left + pixels.shape[1], chunk_top + pixels.shape[0])
        if part_rect := intersect_rects(rect, chunk_rect):
            left, top, right, bottom = part_rect
            part_rects.append(part_rect)
            part_images.append(pixels[top - chunk_top : bottom - chunk_top, left - chunk_left : right - chunk_left])
    if part_rects == [rect]:
        return part_images[0]

    region_left, region_top, region_right, region_bottom = rect
    shape = (region_bottom - region_top, region_right - region_left)
    is_colour = any(pixels.ndim == 3 for pixels in part_images)
    image = np.empty((*shape, 3) if is_colour else shape, np.uint8)
    if not is_rect_covered(rect, part_rects):
        if part_images:
            image[0] = np.median(part_images[0][::_FILL_SAMPLE_STRIDE_PX, ::_FILL_SAMPLE_STRIDE_PX], axis=(0, 1))
        else:
            image[0] = _WHITE
        image[1:] = image[0]
    for (left, top, right, bottom), pixels in zip(reversed(part_rects), reversed(part_images), strict=True):
        target = image[top - region_top : bottom - region_top, left - region_left : right - region_left]
        target[...] = np.atleast_3d(pixels) if is_colour else pixels
    return image


def is_rect_covered(rect: Rect, covering_rects: list[Rect]) -> bool:
    """Return whether every pixel of `rect` lies in one of `covering_rects`."""
    covered_area_px2 = compute_total_area_px2(part for _, part in partition_covered_area(covering_rects, rect))
    return covered_area_px2 >= compute_total_area_px2([rect])
