"""Rotation-normalised network input: each particle is rotated to horizontal and stretched to fill a fixed grid.

Rotation removes the orientation, which a small network would otherwise have to learn. Stretching preserves the
texture across a thin diatom or fibre. The size that the stretch removes is returned separately.

A crop is the image of one particle, and its view is the resampled greyscale image that the network takes.
"""

import math
from dataclasses import dataclass

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.jit import compile_kernel
from meltline_core.types import Array, Image

BACKGROUND_LEVEL = 170
"""Every view is normalised to this background level, so that a model cannot depend on lamp brightness."""
CONTRAST_FLOOR = 0.09
"""A pixel is foreground if it differs from the background level by more than this fraction of it."""

_MIN_BACKGROUND_LEVEL = 64
"""A darker border is a particle that fills the crop, and normalising by it would saturate the view."""
_MARGIN_PX = 3.0
_MAX_STRETCH = 3.0
"""The largest factor by which a view magnifies a particle's breadth more than its length."""
_FIXED_POINT_ONE = 1 << 16


@dataclass(frozen=True)
class OrientedCrops:
    """Crops with the oriented box of each one's particle, from which views of any size can be resampled."""

    crops: CropBuffer
    grey_crops: CropBuffer
    backgrounds: Array
    """The grey level of each crop's background."""
    boxes: Array
    """(n, 5): the centre x and y, angle, length and breadth, with margins; zeros for a crop without pixels."""

    @property
    def lengths_px(self) -> Array:
        """The length of each box."""
        return self.boxes[:, 3]

    def resample_views(self, rows: Array, height: int, width: int) -> tuple[Image, Array]:
        """Return views of shape (rows, 1, height, width), and the log length and breadth in pixels that they span."""
        views = np.full((len(rows), 1, height, width), BACKGROUND_LEVEL, np.uint8)
        log_span_px = np.zeros((len(rows), 2), np.float32)
        grey = self.grey_crops
        _write_views(grey.pixels, grey.offsets, grey.shapes, self.backgrounds, self.boxes, rows, views, log_span_px)
        return views, log_span_px


def orient_crops(crops: CropBuffer) -> OrientedCrops:
    """Convert `crops` to grey, and find the background level and the oriented box of each."""
    grey_shapes = crops.shapes.copy()
    grey_shapes[:, 2] = 1
    pixel_count = int(np.dot(grey_shapes[:, 0].astype(np.int64), grey_shapes[:, 1]))
    grey_crops = CropBuffer(np.empty(pixel_count, np.uint8), grey_shapes)
    backgrounds = np.zeros(len(crops), np.int64)
    boxes = np.zeros((len(crops), 5))
    _write_boxes(crops.pixels, crops.offsets, crops.shapes, grey_crops.pixels, grey_crops.offsets, backgrounds, boxes)
    return OrientedCrops(crops, grey_crops, backgrounds, boxes)


def align_crops(crops: CropBuffer, height: int, width: int) -> tuple[Image, Array]:
    """Return views of shape (n, 1, height, width), and the (n, 2) log length and breadth in pixels that they span."""
    return orient_crops(crops).resample_views(np.arange(len(crops)), height, width)


@compile_kernel
def _write_boxes(
    pixels: Array,
    offsets: Array,
    shapes: Array,
    grey_pixels: Array,
    grey_offsets: Array,
    backgrounds: Array,
    boxes: Array,
) -> None:
    for index in range(len(shapes)):
        height, width, channel_count = shapes[index]
        if height * width == 0:
            continue
        flat_grey = grey_pixels[grey_offsets[index] : grey_offsets[index] + height * width]
        _write_luma(pixels[offsets[index] : offsets[index] + height * width * channel_count], flat_grey)
        grey = flat_grey.reshape(height, width)
        backgrounds[index] = compute_border_median(grey)
        box = _find_oriented_box(grey, backgrounds[index])
        for column in range(len(box)):
            boxes[index, column] = box[column]


@compile_kernel
def _write_views(
    grey_pixels: Array,
    offsets: Array,
    shapes: Array,
    backgrounds: Array,
    boxes: Array,
    rows: Array,
    views: Array,
    log_span_px: Array,
) -> None:
    for view_index, row in enumerate(rows):
        height, width, _ = shapes[row]
        if height * width == 0:
            continue
        grey = grey_pixels[offsets[row] : offsets[row] + height * width].reshape(height, width)
        x, y, angle, length, breadth = boxes[row]
        breadth = max(breadth, length * views.shape[2] / views.shape[3] / _MAX_STRETCH)
        _resample_box(grey, backgrounds[row], x, y, angle, length, breadth, views[view_index, 0])
        log_span_px[view_index, 0] = math.log(length)
        log_span_px[view_index, 1] = math.log(breadth)


@compile_kernel
def _write_luma(pixels: Array, grey: Array) -> None:
    """Fill the 1-D array `grey` from `pixels`, which has one channel or three."""
    if len(pixels) == len(grey):
        for index in range(len(grey)):
            grey[index] = pixels[index]
        return
    for index in range(len(grey)):
        red, green, blue = np.int32(pixels[3 * index]), np.int32(pixels[3 * index + 1]), np.int32(pixels[3 * index + 2])
        grey[index] = (77 * red + 150 * green + 29 * blue) >> 8


@compile_kernel
def compute_border_median(grey: Array) -> int:
    """Return the median level of the border of `grey` as its background, but at least `_MIN_BACKGROUND_LEVEL`."""
    height, width = grey.shape
    histogram = np.zeros(256, np.int32)
    for x in range(width):
        histogram[grey[0, x]] += 1
        histogram[grey[height - 1, x]] += 1
    for y in range(height):
        histogram[grey[y, 0]] += 1
        histogram[grey[y, width - 1]] += 1
    level = 0
    pixel_count = histogram[0]
    while pixel_count < width + height:
        level += 1
        pixel_count += histogram[level]
    return max(level, _MIN_BACKGROUND_LEVEL)


@compile_kernel
def _find_oriented_box(grey: Array, background: int) -> tuple[float, float, float, float, float]:
    """Return the centre x and y, angle, length and breadth of the foreground's box along its principal axis.

    The coordinate u runs along that axis, and v across it.
    """
    height, width = grey.shape
    contrast_floor = int(background * CONTRAST_FLOOR)
    total_weight = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
    has_foreground = np.zeros(height, np.bool_)
    for y in range(height):
        row = grey[y]
        row_weight = row_sum_x = row_sum_xx = 0
        for x in range(width):
            contrast = max(abs(int(np.int64(row[x])) - background) - contrast_floor, 0)
            row_weight += contrast
            row_sum_x += contrast * x
            row_sum_xx += contrast * x * x
        has_foreground[y] = row_weight > 0
        total_weight += row_weight
        sum_x += row_sum_x
        sum_y += row_weight * y
        sum_xx += row_sum_xx
        sum_xy += row_sum_x * y
        sum_yy += row_weight * y * y
    if total_weight == 0:
        return (width - 1) / 2, (height - 1) / 2, 0.0, float(width), float(height)
    variance_difference = (sum_xx - sum_x * sum_x / total_weight) - (sum_yy - sum_y * sum_y / total_weight)
    angle = 0.5 * math.atan2(2 * (sum_xy - sum_x * sum_y / total_weight), variance_difference)
    cos, sin = math.cos(angle), math.sin(angle)
    min_u = min_v = math.inf
    max_u = max_v = -math.inf
    for y in range(height):
        if not has_foreground[y]:
            continue
        first_x = 0
        last_x = width - 1
        while abs(np.int64(grey[y, first_x]) - background) <= contrast_floor:
            first_x += 1
        while abs(np.int64(grey[y, last_x]) - background) <= contrast_floor:
            last_x -= 1
        for x in (first_x, last_x):
            u, v = x * cos + y * sin, y * cos - x * sin
            min_u = min(min_u, u)
            max_u = max(max_u, u)
            min_v = min(min_v, v)
            max_v = max(max_v, v)
    u, v = (min_u + max_u) / 2, (min_v + max_v) / 2
    margin = 1 + 2 * _MARGIN_PX
    return u * cos - v * sin, u * sin + v * cos, angle, max_u - min_u + margin, max_v - min_v + margin


@compile_kernel
def _resample_box(
    grey: Array, background: int, x: float, y: float, angle: float, length: float, breadth: float, view: Array
) -> None:
    """Fill `view` with the oriented box centred at (x, y), by bilinear interpolation in 16.16 fixed point."""
    row_count, column_count = view.shape
    # Bilinear sampling skips pixels at steps above 2, so large particles are first downsampled by averaging.
    factor = max(int(min(length / column_count, breadth / row_count)), 1)
    padded = _downsample_and_pad(grey, factor, background)
    stride = padded.shape[1]
    source_blocks = _pack_blocks(padded.ravel(), stride)
    centre_x = (x + 0.5) / factor + 0.5
    centre_y = (y + 0.5) / factor + 0.5
    step_u = length / column_count / factor
    step_v = breadth / row_count / factor
    cos, sin = math.cos(angle), math.sin(angle)
    max_x = (stride - 1) * _FIXED_POINT_ONE - 1
    max_y = (padded.shape[0] - 1) * _FIXED_POINT_ONE - 1
    step_x = int(step_u * cos * _FIXED_POINT_ONE)
    step_y = int(step_u * sin * _FIXED_POINT_ONE)
    blocks = np.empty(row_count * column_count, np.uint32)
    weights_x = np.empty(len(blocks), np.uint8)
    weights_y = np.empty(len(blocks), np.uint8)
    for row in range(row_count):
        u = -(column_count - 1) / 2 * step_u
        v = (row - (row_count - 1) / 2) * step_v
        start_x = int((centre_x + u * cos - v * sin) * _FIXED_POINT_ONE)
        start_y = int((centre_y + u * sin + v * cos) * _FIXED_POINT_ONE)
        for column in range(column_count):
            source_x = min(max(start_x + column * step_x, 0), max_x)
            source_y = min(max(start_y + column * step_y, 0), max_y)
            # Unsigned indices avoid Numba's check for negative ones.
            index = np.uint64(row * column_count + column)
            blocks[index] = source_blocks[np.uint64((source_y >> 16) * stride + (source_x >> 16))]
            weights_x[index] = source_x >> 8
            weights_y[index] = source_y >> 8
    _interpolate_blocks(blocks, weights_x, weights_y, BACKGROUND_LEVEL * _FIXED_POINT_ONE // background, view.ravel())


@compile_kernel
def _pack_blocks(pixels: Array, stride: int) -> Array:
    """Return the 2 × 2 block at each index of the flat image `pixels` as one integer, so that one load reads it."""
    top_pixels, bottom_pixels = pixels, pixels[stride:]
    blocks = np.empty(len(bottom_pixels) - 1, np.uint32)
    for index in range(len(blocks)):
        top = top_pixels[index] | top_pixels[index + 1] << 8
        bottom = bottom_pixels[index] | bottom_pixels[index + 1] << 8
        blocks[index] = top | bottom << 16
    return blocks


@compile_kernel
def _interpolate_blocks(blocks: Array, weights_x: Array, weights_y: Array, gain: int, levels: Array) -> None:
    """Fill `levels` with the weighted mean of each 2 × 2 block, times `gain` in 16.16 fixed point.

    The casts to 32 bits let the compiler process eight pixels at once.
    """
    for index in range(len(blocks)):
        block = np.int64(blocks[index])
        weight_x, weight_y = np.int64(weights_x[index]), np.int64(weights_y[index])
        top = (block & 255) * (256 - weight_x) + (block >> 8 & 255) * weight_x
        bottom = (block >> 16 & 255) * (256 - weight_x) + (block >> 24) * weight_x
        mean = np.uint32(top * (256 - weight_y) + bottom * weight_y)
        levels[index] = min(
            np.uint32((np.uint64(mean) * np.uint32(gain) + np.uint64(1 << 31)) >> np.uint64(32)), np.uint32(255)
        )


@compile_kernel
def _downsample_and_pad(grey: Array, factor: int, background: int) -> Array:
    """Return the means of blocks of `factor` × `factor` pixels, with a border of one `background` pixel."""
    height, width = grey.shape[0] // factor, grey.shape[1] // factor
    padded = np.full((height + 2, width + 2), background, np.uint8)
    for y in range(height):
        output_row = padded[y + 1, 1:]
        if factor == 1:
            for x in range(width):
                output_row[x] = grey[y, x]
            continue
        for x in range(width):
            block_sum = 0
            for dy in range(factor):
                for dx in range(factor):
                    block_sum += grey[y * factor + dy, x * factor + dx]
            output_row[x] = block_sum // (factor * factor)
    return padded
