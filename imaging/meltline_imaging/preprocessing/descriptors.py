"""Scalar descriptors of a crop's size, contrast and colour, which supplement a network's embedding.

Contrasts are relative to the crop's own border, so they do not depend on the lamp's brightness or colour. Linear heads
are fitted on these values, so a change to a definition invalidates every saved head.
"""

import math

import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array
from meltline_imaging.preprocessing.aligned import CONTRAST_FLOOR, OrientedCrops

DESCRIPTOR_NAMES = (
    "log_length",
    "log_breadth",
    "log_area",
    "mean_contrast",
    "min_contrast",
    "max_contrast",
    "red_contrast",
    "blue_contrast",
)
_CENTRES = np.array([4.0, 4.0, 6.0, -0.25, -0.5, 0.1, 0.0, 0.0], np.float32)
_GAINS = np.array([1.25, 1.25, 0.6, 4.0, 4.0, 4.0, 8.0, 8.0], np.float32)
_LEVEL_OFFSET = 8.0
"""Added to levels before their ratio is taken, so that noise in a dark channel has little effect."""


def compute_crop_descriptors(oriented_crops: OrientedCrops) -> Array:
    """Return one column for each of `DESCRIPTOR_NAMES`, scaled to about -4 to 4; zeros for a crop without pixels.

    The two colour contrasts are 0 for a grey crop.
    """
    crops = oriented_crops.crops
    grey_crops = oriented_crops.grey_crops
    descriptors = np.zeros((len(crops), len(DESCRIPTOR_NAMES)), np.float32)
    _write_descriptors(
        crops.pixels,
        crops.offsets,
        crops.shapes,
        grey_crops.pixels,
        grey_crops.offsets,
        oriented_crops.backgrounds,
        oriented_crops.boxes,
        descriptors,
    )
    return descriptors


@compile_kernel
def _write_descriptors(
    pixels: Array,
    offsets: Array,
    shapes: Array,
    grey_pixels: Array,
    grey_offsets: Array,
    backgrounds: Array,
    boxes: Array,
    descriptors: Array,
) -> None:
    for index in range(len(shapes)):
        height, width, channel_count = shapes[index]
        if height * width == 0:
            continue
        grey = grey_pixels[grey_offsets[index] : grey_offsets[index] + height * width]
        background = backgrounds[index]
        area, contrast_sum, min_level, max_level = _measure_foreground(grey, background)
        row = descriptors[index]
        row[0] = math.log(boxes[index, 3])
        row[1] = math.log(boxes[index, 4])
        row[2] = math.log(1 + area)
        row[3] = contrast_sum / max(area, 1) / background
        row[4] = min_level / background - 1
        row[5] = max_level / background - 1
        if channel_count == 3 and area:
            rgb = pixels[offsets[index] : offsets[index] + 3 * height * width]
            red, blue = _compute_foreground_chroma(rgb, grey, background, area)
            border_red, border_blue = _compute_border_chroma(rgb.reshape(height, width, 3))
            row[6] = red - border_red
            row[7] = blue - border_blue
        for column in range(len(row)):
            row[column] = (row[column] - _CENTRES[column]) * _GAINS[column]


@compile_kernel
def _measure_foreground(grey: Array, background: int) -> tuple[int, int, int, int]:
    """Return the foreground's pixel count and summed contrast, and the minimum and maximum level of `grey`."""
    contrast_floor = int(background * CONTRAST_FLOOR)
    area = contrast_sum = max_level = 0
    min_level = 255
    for index in range(len(grey)):
        level = int(np.int64(grey[index]))
        is_foreground = abs(level - background) > contrast_floor
        area += is_foreground
        contrast_sum += (level - background) * is_foreground
        min_level = min(min_level, level)
        max_level = max(max_level, level)
    return area, contrast_sum, min_level, max_level


@compile_kernel
def _compute_foreground_chroma(rgb: Array, grey: Array, background: int, area: int) -> tuple[float, float]:
    contrast_floor = int(background * CONTRAST_FLOOR)
    red = green = blue = 0
    for index in range(len(grey)):
        is_foreground = abs(np.int64(grey[index]) - background) > contrast_floor
        red += rgb[3 * index] * is_foreground
        green += rgb[3 * index + 1] * is_foreground
        blue += rgb[3 * index + 2] * is_foreground
    return _compute_chroma(red / area, green / area, blue / area)


@compile_kernel
def _compute_border_chroma(image: Array) -> tuple[float, float]:
    height, width, _ = image.shape
    pixel_count = 2 * (height + width)
    red = _sum_border(image, 0) / pixel_count
    green = _sum_border(image, 1) / pixel_count
    blue = _sum_border(image, 2) / pixel_count
    return _compute_chroma(red, green, blue)


@compile_kernel
def _sum_border(image: Array, channel: int) -> int:
    height, width, _ = image.shape
    level_sum = 0
    for x in range(width):
        level_sum += np.int64(image[0, x, channel]) + image[height - 1, x, channel]
    for y in range(height):
        level_sum += np.int64(image[y, 0, channel]) + image[y, width - 1, channel]
    return level_sum


@compile_kernel
def _compute_chroma(red: float, green: float, blue: float) -> tuple[float, float]:
    """Return the log ratios of red to green and of blue to green."""
    green += _LEVEL_OFFSET
    return math.log((red + _LEVEL_OFFSET) / green), math.log((blue + _LEVEL_OFFSET) / green)
