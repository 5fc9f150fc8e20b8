"""Decodes the image files of a slide's tiles, which are the images of a grid that covers the slide."""

import math

import numpy as np

from meltline_core.limits import MAX_IMAGE_PIXELS, MAX_PLANE_PIXELS
from meltline_core.pixel_values import convert_tile_to_eight_bit, estimate_white_level
from meltline_core.types import Image
from meltline_imaging.decode import ImageTooLargeError, decode_pixels


def decode_tile(encoded: bytes, max_area_px2: int = MAX_IMAGE_PIXELS, *, white_level: int | None = None) -> Image:
    """Return 8-bit pixels. `white_level` is the full scale of a 16-bit tile. Raise InputError for a corrupt file."""
    return convert_tile_to_eight_bit(decode_pixels(encoded, False, max_area_px2), white_level)


def read_white_level(encoded: bytes) -> int | None:
    """Return the estimated full scale of a 16-bit image, or None for 8 bits. Raise InputError for a corrupt file."""
    pixels = decode_pixels(encoded, allow_zero_tail=False)
    return estimate_white_level(pixels) if pixels.dtype == np.uint16 else None


def decode_tile_or_placeholder(encoded: bytes) -> Image:
    """Decode a tile, but for a very large plane return zeros of its shape: only a worker has the memory for one."""
    try:
        return decode_tile(encoded)
    except ImageTooLargeError as error:
        if not 0 < math.prod(error.shape) <= MAX_PLANE_PIXELS:
            height, width = error.shape
            raise ImageTooLargeError(width, height, MAX_PLANE_PIXELS) from None
        return np.broadcast_to(np.uint8(0), error.shape)
