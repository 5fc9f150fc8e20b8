"""Operations on the focal planes of one field of view: colour conversion, rescaling, fusion and sharpness."""

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from meltline_core.types import Array, Image

_CROP_BORDER_FRACTION = 0.15
"""The border on each side of a grain's box, as a fraction of the box's longer side."""
_FOCUS_SIDE_PX = 96
_FOCUS_WINDOW_PX = 9
_COMPARISON_SIDE_PX = 128
_MIN_DETAIL_DEVIATION = 0.3
"""The standard deviation of a band-passed thumbnail, in grey levels, below which the image counts as blank."""
_MIN_SAME_FIELD_CORRELATION = 0.7


def to_rgb(image: Image) -> Image:
    """Return a greyscale or RGB `image` as RGB, without a copy if it is already."""
    return image if image.ndim == 3 else np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB))


def to_grey(image: Image) -> Image:
    """Return a greyscale or RGB `image` as greyscale, without a copy if it is already."""
    return image if image.ndim == 2 else np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def rescale_image(image: Image, scale: float) -> Image:
    """Resize `image` so that a point at x, measured from the top-left corner, maps to x * `scale`.

    Large reductions first halve the image repeatedly, which is OpenCV's fast path without aliasing.
    """
    while scale <= 0.5 and min(image.shape[:2]) > 1:
        height, width = (side // 2 for side in image.shape[:2])
        image = np.asarray(cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA))
        scale *= 2
    if scale == 1:
        return image
    if min(image.shape[:2]) * scale < 1:
        return image[:1, :1]
    return np.asarray(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR))


def fuse_planes(planes: Iterable[Image]) -> Image:
    """Return four channels: the sharpness-weighted mean of red, green and blue, and the unweighted mean grey.

    Only one of `planes` is in memory at a time.
    """
    plane_count = 0
    for plane in map(to_rgb, planes):
        if plane_count == 0:
            colour_sum = np.zeros(plane.shape, np.float32)
            weight_sum = np.zeros(plane.shape[:2], np.float32)
            grey_sum = np.zeros(plane.shape[:2], np.float32)
        plane_count += 1
        grey = to_grey(plane)
        detail = cv2.convertScaleAbs(cv2.Laplacian(grey, cv2.CV_16S, ksize=3))
        weight = cv2.boxFilter(detail, cv2.CV_32F, (_FOCUS_WINDOW_PX, _FOCUS_WINDOW_PX)) + np.float32(0.1)
        # Raise to the fourth power in place.
        weight *= weight
        weight *= weight
        cv2.accumulateProduct(plane.astype(np.float32), cv2.cvtColor(weight, cv2.COLOR_GRAY2RGB), colour_sum)
        cv2.accumulate(weight, weight_sum)
        cv2.accumulate(grey, grey_sum)
    if plane_count == 0:
        raise ValueError("planes is empty")
    colour_channels = [channel / weight_sum for channel in cv2.split(colour_sum)]
    return np.asarray(cv2.convertScaleAbs(cv2.merge([*colour_channels, grey_sum / plane_count])))


def measure_sharpness(crop: Image) -> float:
    """Return the gradient energy of the centre of `crop`, downscaled so that noise does not outweigh a faint wall."""
    height, width = crop.shape[:2]
    centre = crop[height // 12 : height - height // 12, width // 12 : width - width // 12]
    grey = rescale_image(to_grey(centre), min(_FOCUS_SIDE_PX / max(height, width), 1))
    return float(sum(cv2.norm(gradient, cv2.NORM_L2SQR) for gradient in cv2.spatialGradient(grey)))


def find_sharpest_index(crops: Sequence[Image]) -> int:
    """Return the index of the crop with the highest `measure_sharpness`."""
    return int(np.argmax([measure_sharpness(crop) for crop in crops]))


def compute_crop_rect(box: Array) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of the crop of a grain: its `box` plus a border."""
    left, top, right, bottom = map(float, box)
    border = _CROP_BORDER_FRACTION * max(right - left, bottom - top) + 1
    return math.floor(left - border), math.floor(top - border), math.ceil(right + border), math.ceil(bottom + border)


def is_same_field(first: Image, second: Image) -> bool | None:
    """Return whether two images show the same objects in any focus, or None if either is almost blank."""
    if first.shape[:2] != second.shape[:2]:
        return False
    details = []
    for image in (first, second):
        thumbnail = rescale_image(to_grey(image), min(_COMPARISON_SIDE_PX / max(image.shape[:2]), 1)).astype(np.float32)
        details.append((cv2.GaussianBlur(thumbnail, (0, 0), 1) - cv2.GaussianBlur(thumbnail, (0, 0), 5)).ravel())
    if min(detail.std() for detail in details) < _MIN_DETAIL_DEVIATION:
        return None
    return bool(np.corrcoef(np.stack(details))[0, 1] > _MIN_SAME_FIELD_CORRELATION)
