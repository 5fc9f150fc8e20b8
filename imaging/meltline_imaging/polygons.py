"""Conversion between masks and polygon outlines.

As for boxes, (0, 0) is the top-left corner of the image, so pixel centres are at half-integers.
"""

from collections.abc import Iterable

import cv2
import numpy as np

from meltline_core.types import Array, Image

SUBPIXEL_BITS = 4
"""The number of fractional bits of the vertices that `cv2.fillPoly` receives."""
SUBPIXEL_SCALE = 1 << SUBPIXEL_BITS


def find_outlines(mask: Array, min_area_px2: int = 1) -> list[Array]:
    """Return the outer contour of each object in `mask`, through its pixel centres. Holes are ignored."""
    contours = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return [contour[:, 0] + 0.5 for contour in contours if cv2.contourArea(contour) >= min_area_px2]


def rasterise_outlines(shape: tuple[int, ...], outlines: Iterable[Array], fill_values: Iterable[int]) -> Image:
    """Return an image of `shape` with each outline filled with its value. Later outlines overwrite earlier ones."""
    image = np.zeros(shape, np.uint8)
    for outline, value in zip(outlines, fill_values, strict=True):
        vertices = ((outline - 0.5) * SUBPIXEL_SCALE).round().astype(np.int32)
        cv2.fillPoly(image, [vertices], int(value), shift=SUBPIXEL_BITS)
    return image
