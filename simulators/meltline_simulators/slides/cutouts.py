"""Extract real grains and debris from images, for use as objects on simulated slides.

A cutout is one such object without its background. A sprite is the optical density map that the simulator renders.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import to_grey
from meltline_simulators.slides.sprite import SPRITE_UM_PER_PX, Rng, Sprite, sample_log_uniform

_MIN_INTACT_SOLIDITY = 0.93
_MAX_TORN_SOLIDITY = 0.8
_MIN_INTACT_ASPECT_RATIO = 0.55
_MIN_AREA_PX2 = 200
_MIN_CUTOUTS_PER_SOURCE = 10


@dataclass(frozen=True)
class Cutout:
    """The optical density and mask of one real object, cropped to its bounding box."""

    density: Array
    mask: Array
    solidity: float
    """The object's area divided by that of its convex hull."""

    def to_sprite(self, rng: Rng, size_um: float) -> Sprite:
        """Return a sprite about `size_um` long, with a random rotation and contrast."""
        side_px = int(1.5 * size_um / SPRITE_UM_PER_PX) + 6
        scale = size_um / SPRITE_UM_PER_PX / max(self.mask.shape)
        height, width = self.mask.shape
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), scale)
        transform[:, 2] += side_px / 2 - width / 2, side_px / 2 - height / 2
        smoothed_density = cv2.GaussianBlur(self.density, (0, 0), 0.4 / scale)
        density = cv2.warpAffine(smoothed_density, transform, (side_px, side_px))
        mask = cv2.warpAffine(self.mask, transform, (side_px, side_px))
        density_offset = np.float32(rng.uniform(0, 0.4))
        gamma = np.float32(sample_log_uniform(rng, 0.7, 1.5))
        density = (density + density_offset * mask) ** gamma
        return Sprite(density, np.zeros_like(density), mask > 0.5)


@dataclass(frozen=True)
class CutoutLibrary:
    """Cutouts in one list per source (one call of `add_images`), so that sources of any size are sampled equally."""

    grains: list[list[Cutout]] = field(default_factory=list)
    debris: list[list[Cutout]] = field(default_factory=list)

    def add_images(self, images: Iterable[Image], are_grains: bool) -> bool:
        """Add one source, and return whether it had enough usable objects of the requested kind.

        With `are_grains`, intact objects are added as grains and torn ones as debris.
        """
        cutouts = [cutout for cutout in map(_extract_cutout, images) if cutout]
        grains = [cutout for cutout in cutouts if are_grains and _is_intact(cutout)]
        max_debris_solidity = _MAX_TORN_SOLIDITY if are_grains else _MIN_INTACT_SOLIDITY
        debris = [cutout for cutout in cutouts if cutout.solidity < max_debris_solidity]
        if len(grains) >= _MIN_CUTOUTS_PER_SOURCE:
            self.grains.append(grains)
        if len(debris) >= _MIN_CUTOUTS_PER_SOURCE:
            self.debris.append(debris)
        return len(grains if are_grains else debris) >= _MIN_CUTOUTS_PER_SOURCE


def _is_intact(cutout: Cutout) -> bool:
    short_side_px, long_side_px = sorted(cutout.mask.shape)
    return bool(cutout.solidity >= _MIN_INTACT_SOLIDITY and short_side_px >= _MIN_INTACT_ASPECT_RATIO * long_side_px)


def _extract_cutout(image: Image) -> Cutout | None:
    """Return the largest object in `image`, or None if it is smaller than `_MIN_AREA_PX2`.

    The density is the absolute difference from the background, so dark-field and bright-field images both work.
    """
    grey = to_grey(image)
    background = float(np.median(np.r_[grey[0], grey[-1], grey[:, 0], grey[:, -1]]))
    density = np.abs(grey.astype(np.float32) - background)
    is_dark_field = background < 10
    threshold = 3 if is_dark_field else 14
    contours, _ = cv2.findContours((density > threshold).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    contour = max(contours, key=cv2.contourArea)
    area_px2 = cv2.contourArea(contour)
    if area_px2 < _MIN_AREA_PX2:
        return None
    mask = cv2.fillPoly(np.zeros(grey.shape, np.float32), [contour], 1)
    left, top, width, height = cv2.boundingRect(contour)
    box = np.s_[top : top + height, left : left + width]
    density *= mask / np.percentile(density[mask > 0], 95)
    return Cutout(density[box], mask[box], solidity=area_px2 / cv2.contourArea(cv2.convexHull(contour)))
