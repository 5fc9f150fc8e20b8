"""Define `Scene`, the base class of the slide file readers, and the metadata checks that they share.

A scene is one scanned area with its focal planes. A reader decodes one chunk, a rectangle of one plane, at a time.
`Scene` converts chunks to 8 bits, caches them and assembles regions from them. The white level is the pixel value that
this conversion maps to 255.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np

from meltline_core.errors import InputError
from meltline_core.geometry import Rect, intersect_rects
from meltline_core.limits import MAX_IMAGE_PIXELS, MAX_PLANES, MAX_SLIDE_SIDE_PX
from meltline_core.pixel_values import estimate_white_level, to_eight_bit
from meltline_core.schema.slides import Slide
from meltline_core.types import Array, Image
from meltline_drivers.slides.tile_cache import TileCache, assemble_region

_UNIT_NAMES_BY_LENGTH_UM = {
    1e-6: ("pm",),
    1e-4: ("Å", "å", "\\u00c5", "angstrom"),
    1e-3: ("nm", "nanometer", "nanometre"),
    1.0: ("µm", "μm", "\\u00b5m", "um", "micron", "microns", "micrometer", "micrometre"),
    1e3: ("mm", "millimeter", "millimetre"),
    1e4: ("cm", "centimeter", "centimetre"),
    25_400.0: ("in", "inch", "inches"),
    1e5: ("dm",),
    1e6: ("m", "meter", "metre"),
}
UM_PER_UNIT = {name: length_um for length_um, names in _UNIT_NAMES_BY_LENGTH_UM.items() for name in names}
UM_PER_M = 1e6
DEFAULT_CHUNK_PX = (1024, 512)
"""The chunk width and height for readers that can decode any rectangle."""

_MAX_PIXEL_ASPECT = 1.01
_WHITE_LEVEL_CHUNK_COUNT = 9
_PLANE_STEP_TOLERANCE = 0.05
"""As a fraction of the smallest step between planes."""
_MIN_REGULAR_STEP_FRACTION = 0.65
"""Planes count as evenly spaced if at least this fraction of their steps equal the smallest step."""


class NonSquarePixelsError(InputError):
    """The file states different pixel sizes along x and y."""


class Scene(ABC):
    """One scanned area of a slide file. It implements the `FocalStack` protocol."""

    name: str = ""
    um_per_px: float | None = None
    channel_count: int = 1
    has_default_depths: bool = False
    """Whether `slide.depths_um` is only the format's default, which the `z_step_um` setting overrides."""

    def __init__(self, slide: Slide, dtype: np.dtype[np.generic]) -> None:
        """Validate the size and `dtype`. For 16-bit pixels this calls `_decode_chunk`, so initialise that first."""
        if max(slide.width_px, slide.height_px) > MAX_SLIDE_SIDE_PX or not 0 < slide.planes <= MAX_PLANES:
            limits = f"{MAX_SLIDE_SIDE_PX:,} pixels a side and {MAX_PLANES:,} planes"
            raise InputError(f"it is {slide.width_px} × {slide.height_px} × {slide.planes}; the limits are {limits}")
        if math.prod(slide.chunk_px) > MAX_IMAGE_PIXELS:
            raise InputError(
                f"its planes are compressed in pieces of over {MAX_IMAGE_PIXELS:,} pixels; save it in tiles"
            )
        if dtype not in (np.uint8, np.uint16):
            raise InputError(f"its pixels are {dtype}; only 8 and 16 bits a channel are read")
        self.slide = slide
        self.cache = TileCache()
        if dtype == np.uint16:
            self.slide = slide.model_copy(update={"white": self._estimate_white_level()})

    @property
    def plane_count(self) -> int:
        """The number of focal planes."""
        return self.slide.planes

    @property
    def extent(self) -> Rect:
        """The rectangle of the entire scene, in pixels."""
        return 0, 0, self.slide.width_px, self.slide.height_px

    def read_region(self, plane: int, rect: Rect) -> Image:
        """Return the 8-bit pixels of `rect` in `plane`. `rect` may extend beyond the scene."""
        left, top, right, bottom = intersect_rects(rect, self.extent) or (0, 0, 0, 0)
        chunk_width, chunk_height = self.slide.chunk_px
        chunk_rects = [
            self._compute_chunk_rect(column, row)
            for row in range(top // chunk_height, math.ceil(bottom / chunk_height))
            for column in range(left // chunk_width, math.ceil(right / chunk_width))
        ]
        chunks = ((chunk_rect[0], chunk_rect[1], self._read_chunk(plane, chunk_rect)) for chunk_rect in chunk_rects)
        return assemble_region(rect, chunks)

    def prune_cache(self, rect: Rect) -> None:
        """Evict the cached chunks that do not intersect `rect`."""
        self.cache.prune_entries(lambda key: isinstance(key, tuple) and intersect_rects(key[1], rect) is not None)

    @abstractmethod
    def _decode_chunk(self, plane: int, rect: Rect) -> Array:
        """Return the chunk `rect` in the file's bit depth, with shape (height, width) or (height, width, 3)."""

    def _is_stored(self, plane: int, rect: Rect) -> bool:
        """Return whether the file holds any pixels of the chunk `rect`."""
        return True

    def _estimate_white_level(self) -> int:
        """Return the white level of a sample of chunks: the centre of the middle plane, and others across it."""
        plane = self.plane_count // 2
        _, _, width, height = self.extent
        chunk_width, chunk_height = self.slide.chunk_px
        cells = np.ndindex(math.ceil(width / chunk_width), math.ceil(height / chunk_height))
        chunk_rects = (self._compute_chunk_rect(column, row) for column, row in cells)
        stored_rects = [rect for rect in chunk_rects if self._is_stored(plane, rect)]
        centre_rect = self._compute_chunk_rect(width // 2 // chunk_width, height // 2 // chunk_height)
        stride = max(len(stored_rects) // _WHITE_LEVEL_CHUNK_COUNT, 1)
        sampled_rects = {centre_rect, *stored_rects[::stride]}
        values = np.concatenate([self._read_raw_chunk(plane, rect).ravel() for rect in sampled_rects])
        return estimate_white_level(values)

    def _compute_chunk_rect(self, column: int, row: int) -> Rect:
        chunk_width, chunk_height = self.slide.chunk_px
        left = column * chunk_width
        top = row * chunk_height
        return left, top, min(left + chunk_width, self.slide.width_px), min(top + chunk_height, self.slide.height_px)

    def _read_chunk(self, plane: int, rect: Rect) -> Image:
        return self.cache.get_or_decode((plane, rect), partial(self._read_8bit_chunk, plane, rect))

    def _read_8bit_chunk(self, plane: int, rect: Rect) -> Image:
        return to_eight_bit(self._read_raw_chunk(plane, rect), self.slide.white)

    def _read_raw_chunk(self, plane: int, rect: Rect) -> Array:
        try:
            return self._decode_chunk(plane, rect)
        except InputError, OSError:
            raise
        except Exception as error:  # Each codec has different exception types.
            raise InputError(f"plane {plane} is corrupt near x = {rect[0]}, y = {rect[1]} ({error})") from error


def select_channel(channel_count: int, requested_channel: int | None) -> int | None:
    """Return the index of the channel to read as grey, or None to read three channels as RGB."""
    if requested_channel is None:
        return None if channel_count == 3 else 0
    if requested_channel >= channel_count:
        raise InputError(f"it has no channel {requested_channel}; its {channel_count} are counted from 0")
    return requested_channel


def get_square_pixel_size(x_um: float | None, y_um: float | None) -> float | None:
    """Return the pixel size, or None if the file states none. Raise NonSquarePixelsError if the two sizes differ."""
    if x_um and y_um and max(x_um, y_um) > _MAX_PIXEL_ASPECT * min(x_um, y_um):
        raise NonSquarePixelsError(f"its pixels are {x_um:g} × {y_um:g} µm; resample it to square pixels")
    return x_um or y_um or None


def check_no_missing_planes(plane_positions: Sequence[float]) -> None:
    """Raise InputError if ascending plane numbers or depths are evenly spaced but for a gap. Uneven steps are valid."""
    steps = np.diff(plane_positions)
    if not (len(steps) and steps.min() > 0):
        return
    min_step = steps.min()
    is_regular_step = np.isclose(steps, min_step, rtol=_PLANE_STEP_TOLERANCE)
    is_multiple = np.isclose(steps / min_step, np.round(steps / min_step), atol=_PLANE_STEP_TOLERANCE)
    is_numbering = plane_positions[0] in (0, 1) and min_step == 1
    is_evenly_spaced = is_multiple.all() and (is_numbering or is_regular_step.mean() >= _MIN_REGULAR_STEP_FRACTION)
    if is_evenly_spaced and not is_regular_step.all():
        gap_index = int(is_regular_step.argmin())
        raise InputError(
            f"a plane is missing between {plane_positions[gap_index]:g} and {plane_positions[gap_index + 1]:g}"
        )
