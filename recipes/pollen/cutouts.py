"""Represent one grain or piece of debris as optical density maps, which can be stained, scaled and pasted.

Optical density is the negative logarithm of the transmitted fraction of the light. It is negative in a bright halo.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_simulators.slides.sprite import blur_image

DENSITY_UNIT = 2048
"""The stored level of a density of 1. Integers halve the memory of the library, and OpenCV can warp them."""
MARGIN_FRACTION = 0.18
"""The margin for an object's halo around its mask, as a fraction of its length."""
_MAX_LENGTH_PX = 72
_MIN_LEVEL_LENGTH_PX = 12
_LEVEL_RATIO = 0.6
_MIN_AREA_PX2 = 30
_MIN_NORMALISED_DENSITY = 0.08
"""A fainter map is not amplified to a density of 1, since it would show only noise."""


@dataclass(frozen=True)
class Cutout:
    """An object without its background."""

    levels: list[Array]
    """An image pyramid, largest first. The channels are the stained density, the unstained density and the mask."""
    hull: Array
    """The convex hull of the mask, in pixels of the first level from its centre."""
    length_px: float
    """The longer side of the mask's bounding box in the first level."""

    @classmethod
    def from_maps(cls, stained_density: Array, unstained_density: Array, mask: Array) -> Self:
        """Return a cutout whose densities are scaled to a 95th percentile of 1 inside the boolean `mask`."""
        maps = [
            density / max(np.percentile(np.abs(density[mask]), 95), _MIN_NORMALISED_DENSITY)
            for density in (stained_density, unstained_density)
        ]
        image = np.dstack([*maps, blur_image(mask.astype(np.float32), 0.7)]).astype(np.float32)
        hull = cv2.convexHull(cv2.findNonZero(mask.astype(np.uint8))).reshape(-1, 2)
        left, top, width, height = cv2.boundingRect(hull)
        hull = hull + 0.5 - (left + width / 2, top + height / 2)
        length_px = max(width, height)
        margin_px = round(MARGIN_FRACTION * length_px)
        image = np.pad(image, ((margin_px, margin_px), (margin_px, margin_px), (0, 0)))
        image = image[top : top + height + 2 * margin_px, left : left + width + 2 * margin_px]
        image = (image.clip(-8, 8) * DENSITY_UNIT).astype(np.int16)
        first_scale = min(_MAX_LENGTH_PX / length_px, 1)
        levels = [_resize_image(image, first_scale)]
        while length_px * first_scale * _LEVEL_RATIO ** len(levels) > _MIN_LEVEL_LENGTH_PX:
            levels.append(_resize_image(image, first_scale * _LEVEL_RATIO ** len(levels)))
        return cls(levels, hull * first_scale, length_px * first_scale)

    @classmethod
    def from_density(cls, density: Array, mask: Array) -> Self:
        """Return a cutout from one density map. Without a stain, an object shows mainly its edges."""
        length_px = max(cv2.boundingRect(mask.astype(np.uint8))[2:])
        return cls.from_maps(density, density - 0.6 * blur_image(density, length_px / 16), mask)

    @property
    def solidity(self) -> float:
        """The area of the mask divided by that of its convex hull."""
        return float(self.levels[0][..., 2].sum() / DENSITY_UNIT / cv2.contourArea(self.hull.astype(np.float32)))

    def select_level(self, scale: float) -> Array:
        """Return the smallest level that needs no enlargement at `scale` times the size of the first level."""
        for level in reversed(self.levels):
            if len(level) >= scale * len(self.levels[0]):
                return level
        return self.levels[0]


def compute_density(image: Image, background_level: Array | float) -> Array:
    """Return the optical density of a bright-field `image` relative to `background_level`."""
    return np.asarray(np.log((background_level + 8.0) / (image + np.float32(8))), np.float32)


def find_largest_region(is_foreground: Array, is_convex: bool = False) -> Array | None:
    """Return the filled mask of the largest connected region, or None if it is below `_MIN_AREA_PX2`."""
    contours, _ = cv2.findContours(is_foreground.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    contour = max(contours, key=cv2.contourArea)
    if is_convex:
        contour = cv2.convexHull(contour)
    if cv2.contourArea(contour) < _MIN_AREA_PX2:
        return None
    return np.asarray(cv2.fillPoly(np.zeros(is_foreground.shape, np.uint8), [contour], 1) > 0)


def compute_support(mask: Array, margin_px: float) -> Array:
    """Return weights that are 1 inside `mask`, and fall to 0 at `margin_px` outside it."""
    distance_px = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 3)
    return np.asarray(np.clip(1.5 - 1.5 * distance_px / margin_px, 0, 1))


def _resize_image(image: Array, scale: float) -> Array:
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
