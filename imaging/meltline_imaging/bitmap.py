"""Thresholding and morphological closing on a bitmap, which holds 64 pixels of a binary image in each `uint64`.

Pixel (x, y) is bit x % 64 of `bitmap[MARGIN_ROWS + y, x // 64]`. The margin rows above and below the image are zero,
and so are the padding bits at the end of each row, of which there is at least one.
"""

import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array

MARGIN_ROWS = 2
_BYTES_TO_BITS_MULTIPLIER = np.uint64(0x0102040810204080)
"""Moves the lowest bit of each byte of a little-endian `uint64` into its highest byte."""
_ONE = np.uint64(1)
_LAST_BIT = np.uint64(63)


@compile_kernel
def threshold_image(
    grey: Array, background: Array, dark_threshold: int, light_threshold: int, padding_px: int
) -> Array:
    """Return the bitmap of where `grey` is darker or lighter than `background` by more than the respective threshold.

    Each row has more than `padding_px` padding bits.
    """
    height, width = grey.shape
    bitmap = np.zeros((height + 2 * MARGIN_ROWS, (width + padding_px) // 64 + 1), np.uint64)
    bitmap_bytes = bitmap.view(np.uint8)
    row_octets = np.zeros((width + 7) // 8, np.uint64)
    row = row_octets.view(np.uint8)
    for y in range(height):
        has_foreground = False
        for x in range(width):
            min_level = min(grey[y, x], background[y, x])
            is_dark = np.uint8(background[y, x] - min_level) > np.uint8(dark_threshold)
            is_light = np.uint8(grey[y, x] - min_level) > np.uint8(light_threshold)
            row[x] = is_dark | is_light
            has_foreground |= bool(is_dark | is_light)
        if has_foreground:
            for index in range(len(row_octets)):
                bitmap_bytes[MARGIN_ROWS + y, index] = (row_octets[index] * _BYTES_TO_BITS_MULTIPLIER) >> np.uint64(56)
    return bitmap


@compile_kernel
def close_bitmap(bitmap: Array, width: int, radius_px: int) -> None:
    """Close `bitmap` in place with a square of side 2 × `radius_px` + 1, and clear its border, as the vendor does.

    Each row must have at least `radius_px` padding bits. Erosion is the complement of the dilated complement.
    """
    source = bitmap
    target = np.zeros(bitmap.shape, np.uint64)
    for border_px in range(2):
        for _ in range(radius_px):
            _dilate_bitmap(source, target)
            source, target = target, source
        _invert_bitmap(source, width, border_px)


@compile_kernel
def _dilate_bitmap(source: Array, target: Array) -> None:
    """Dilate by a 3 × 3 square. Rows are processed as one sequence, so that the compiler vectorises the loop."""
    row_count, row_length = source.shape
    start = MARGIN_ROWS * row_length
    elements = source.ravel()
    above = elements[start - row_length - 1 :]
    middle = elements[start - 1 :]
    below = elements[start + row_length - 1 :]
    output = target.ravel()[start:]
    for index in range((row_count - 2 * MARGIN_ROWS) * row_length):
        left = above[index] | middle[index] | below[index]
        centre = above[index + 1] | middle[index + 1] | below[index + 1]
        right = above[index + 2] | middle[index + 2] | below[index + 2]
        output[index] = centre | centre << _ONE | centre >> _ONE | left >> _LAST_BIT | right << _LAST_BIT


@compile_kernel
def _invert_bitmap(bitmap: Array, width: int, border_px: int) -> None:
    """Invert each pixel in place, and clear the padding bits and the pixels within `border_px` of the image's edge."""
    row_count, row_length = bitmap.shape
    column_mask = np.zeros(row_length, np.uint64)
    for x in range(border_px, width - border_px):
        column_mask[x >> 6] |= _ONE << np.uint64(x & 63)
    for y in range(row_count):
        is_interior = MARGIN_ROWS + border_px <= y < row_count - MARGIN_ROWS - border_px
        for index in range(row_length):
            bitmap[y, index] = ~bitmap[y, index] & column_mask[index] if is_interior else np.uint64(0)
