"""Conventions for pixel values that the image decoder and the slide readers share.

The white level is the full-scale pixel value of an image, such as 4095 for a 12-bit camera.
"""

import numpy as np

from meltline_core.types import Array, Image

_MIN_ZERO_TAIL_PX = 16
_MAX_CLIPPED_FRACTION = 0.001


def estimate_white_level(pixels: Array) -> int:
    """Return the full-scale value of 16-bit `pixels`. Cameras fill 10, 12, 14 or 16 bits, and few files say which."""
    maximum = int(pixels.max())
    if maximum > 255 and not (pixels % 257).any():  # 8-bit values that were widened to 16 bits
        return 65_535
    even_bit_depth = (maximum.bit_length() + 1) // 2 * 2
    return (1 << max(even_bit_depth, 8)) - 1


def to_eight_bit(pixels: Array, white_level: int | None = None) -> Image:
    """Scale `pixels` so that `white_level`, one less than a power of two, becomes 255. By default it is estimated."""
    if pixels.dtype == np.uint8:
        return pixels
    white_level = white_level or estimate_white_level(pixels)
    excess_bit_count = white_level.bit_length() - 8
    return np.asarray((np.minimum(pixels, white_level) >> excess_bit_count).astype(np.uint8))


def convert_tile_to_eight_bit(pixels: Array, white_level: int | None) -> Image:
    """Scale a tile by its slide's `white_level`, unless that would clip more than highlights.

    The level comes from a sample of tiles, and in a dark field all of those may be blank.
    """
    if pixels.dtype == np.uint8:
        return pixels
    is_clipped = white_level and np.count_nonzero(pixels > white_level) > _MAX_CLIPPED_FRACTION * pixels.size
    return to_eight_bit(pixels, None if is_clipped else white_level)


def has_unwritten_tail(rows: Array) -> bool:
    """Return whether `rows`, in file order, end in the zeros of space that a copy has reserved and not yet filled.

    Such zeros start abruptly below non-zero pixels. A black corner or a round field stop continues in the row above.
    """
    if rows[-1, -_MIN_ZERO_TAIL_PX:].any():
        return False
    width = rows.shape[1]
    is_nonzero = (rows.any(axis=2) if rows.ndim == 3 else rows != 0).ravel()
    tail_start = len(is_nonzero) - int(is_nonzero[::-1].argmax())
    if tail_start < width or not is_nonzero.any():
        return True
    return bool(is_nonzero[tail_start - width : min(tail_start, len(is_nonzero) - width)].mean() >= 0.5)
