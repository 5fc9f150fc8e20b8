"""Render particles with wave optics, and reuse each rendering at many orientations and sizes.

A sprite is one rendering. Its transmission map holds the intensity at each pixel, relative to the background. The map
is adjusted so that the FlowCam's threshold finds exactly one particle of a known area, which is the ground truth.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator

from meltline_calibration.particle_features import add_fringe_px
from meltline_core.types import Array, Image
from meltline_simulators.optics import Microscope, create_particle, render_particle


@dataclass(frozen=True)
class Appearance:
    """The particles of the optics model that stand for one class."""

    kind: str
    styles: tuple[str, ...]
    extra_optical_depth: float = 0.0
    """The absorption that is added throughout the particle."""
    sprites_per_size_bin: int = 3
    """A common class needs more, because two particles of one sprite can be taken for repeats of each other."""


APPEARANCE_BY_CLASS = {
    "dust": Appearance("dust", ("grain", "aggregate", "opaque", "flake"), sprites_per_size_bin=12),
    "camp": Appearance("tephra", ("platy", "cuspate", "fluted")),
    "grim": Appearance("tephra", ("basaltic",), extra_optical_depth=0.9),
    "corylus": Appearance("pollen", ("corylus",)),
    "qrob": Appearance("pollen", ("quercus_robur",)),
    "qsub": Appearance("pollen", ("quercus_suber",)),
    "cont": Appearance("other", ("floc",)),
    "bead": Appearance("bead", ("dyed",)),
    "bubble": Appearance("bubble", ("air",)),
    "fibre": Appearance("fibre", ("synthetic", "cotton", "cellulose")),
}

_SIZE_BIN_RATIO = 1.5
"""The ratio of the diameters of consecutive size bins, so a sprite is scaled by up to 22 % for its particle's size."""
_MAX_CACHED_SPRITES = 1024
_MAX_DEFOCUS_UM = 3.0
_MAX_DEFOCUS_DIAMETERS = 0.5
# Contrast is the absolute difference of a transmission from 1. The two limits keep camera noise from crossing the
# FlowCam's threshold at any background level that the simulators use.
_THRESHOLD_CONTRAST = 0.13
_MIN_FOREGROUND_CONTRAST = 0.18
_MAX_BACKGROUND_CONTRAST = 0.075
_DARK_INTERIOR_PERCENTILE = 70
"""At least this percentage of a clear particle is made dark enough for the threshold."""
_MAX_AREA_RATIO = 1.008
_MARGIN_PX = 4
_SQUARE_3X3 = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Sprite:
    """One rendered particle, and the pixels of it that exceed the FlowCam's threshold."""

    transmission: Array
    foreground: Image
    """255 on the foreground, which is connected, and 0 elsewhere."""
    centre_px: tuple[float, float]
    """The x and y of the centroid of the foreground."""
    hull_px: Array
    """The vertices of the foreground's convex hull, as x and y from `centre_px`."""
    diameter_px: float
    """The diameter of the circle that has the foreground's area."""

    def render_transmission(self, rng: Generator, diameter_px: float) -> Array:
        """Return a square map with the sprite at its centre, randomly oriented and scaled to `diameter_px`."""
        angle = rng.uniform(0, 2 * math.pi)
        mirror_sign = 1 if rng.random() < 0.5 else -1
        orientation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear_map = diameter_px / self.diameter_px * orientation * (1, mirror_sign)
        subpixel_shift_px = rng.uniform(-0.5, 0.5, 2)
        is_foreground, matrix = self._transform_foreground(linear_map, subpixel_shift_px)
        # Segmentation closes the holes that scaling has made small, which adds area.
        area_ratio = np.count_nonzero(is_foreground) / (math.pi / 4 * diameter_px**2)
        if area_ratio > _MAX_AREA_RATIO:
            is_foreground, matrix = self._transform_foreground(linear_map / math.sqrt(area_ratio), subpixel_shift_px)
        deviation = cv2.warpAffine(self.transmission, matrix, is_foreground.shape, borderValue=(1,)) - 1
        foreground_deviation = np.copysign(np.maximum(np.abs(deviation), _MIN_FOREGROUND_CONTRAST), deviation)
        background_deviation = deviation.clip(-_MAX_BACKGROUND_CONTRAST, _MAX_BACKGROUND_CONTRAST)
        return np.asarray(1 + np.where(is_foreground, foreground_deviation, background_deviation))

    def _transform_foreground(self, linear_map: Array, shift_px: Array) -> tuple[Array, Array]:
        """Return the foreground at the centre of a square mask, and the affine matrix that puts it there."""
        half_side_px = math.ceil(np.abs(self.hull_px @ linear_map.T).max()) + _MARGIN_PX
        matrix = np.column_stack([linear_map, half_side_px + shift_px - linear_map @ self.centre_px])
        coverage = cv2.warpAffine(self.foreground, matrix, (2 * half_side_px + 1, 2 * half_side_px + 1))
        return cv2.morphologyEx(coverage, cv2.MORPH_CLOSE, _SQUARE_3X3) > 127, matrix


@dataclass(frozen=True)
class SpriteBank:
    """A few sprites for each class and size bin, each rendered on first use. They depend only on the fields."""

    seed: int
    um_per_px: float
    fringe_px: float
    """The pixels by which a particle's apparent diameter exceeds its true one."""
    sprites_per_size_bin: int | None = None
    """None selects the number of each class's `Appearance`."""

    def render_transmission(self, rng: Generator, class_name: str, diameter_um: float) -> Array:
        """Return the square transmission map of a particle whose foreground measures `diameter_um`."""
        size_bin = round(math.log(diameter_um, _SIZE_BIN_RATIO))
        sprite_count = self.sprites_per_size_bin or APPEARANCE_BY_CLASS[class_name].sprites_per_size_bin
        sprite_index = int(rng.integers(sprite_count))
        sprite = _get_sprite(self.seed, self.um_per_px, class_name, size_bin, sprite_index)
        return sprite.render_transmission(rng, add_fringe_px(diameter_um / self.um_per_px, self.fringe_px))


@lru_cache(_MAX_CACHED_SPRITES)
def _get_sprite(seed: int, um_per_px: float, class_name: str, size_bin: int, sprite_index: int) -> Sprite:
    # A seed sequence takes no negative numbers, and `size_bin` is negative below 1 µm.
    rng = np.random.default_rng([seed, size_bin % 2**16, sprite_index, *class_name.encode()])
    return render_sprite(rng, class_name, _SIZE_BIN_RATIO**size_bin, um_per_px)


def render_sprite(rng: Generator, class_name: str, diameter_um: float, um_per_px: float) -> Sprite:
    """Return a new random particle of `class_name`, imaged near the focal plane."""
    appearance = APPEARANCE_BY_CLASS[class_name]
    particle = create_particle(appearance.kind, diameter_um, rng, style=str(rng.choice(appearance.styles)))
    optical_depth = particle.optical_depth + appearance.extra_optical_depth * particle.coverage
    max_defocus_um = min(_MAX_DEFOCUS_UM, _MAX_DEFOCUS_DIAMETERS * diameter_um)
    microscope = Microscope(um_per_px=um_per_px, defocus_um=rng.uniform(-max_defocus_um, max_defocus_um))
    rendered = render_particle(replace(particle, optical_depth=optical_depth), microscope)
    is_dark = rendered.intensity < 1 - _THRESHOLD_CONTRAST
    contour = _find_largest_contour(rendered.mask | is_dark)
    silhouette = np.zeros(is_dark.shape, np.uint8)
    cv2.drawContours(silhouette, [contour], 0, (1,), cv2.FILLED)
    transmission = _adjust_interior(rendered.intensity, silhouette)
    foreground = _find_foreground(transmission, silhouette)
    moments = cv2.moments(foreground, binaryImage=True)
    centre_px = moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]
    return Sprite(
        transmission=transmission,
        foreground=255 * foreground,
        centre_px=centre_px,
        hull_px=cv2.convexHull(contour)[:, 0] - np.array(centre_px),
        diameter_px=2 * math.sqrt(moments["m00"] / math.pi),
    )


def _find_largest_contour(mask: Array) -> Array:
    """Return the outer contour of the largest region of `mask`, without strands that resampling would break."""
    opened_mask = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, _SQUARE_3X3)
    regions = opened_mask if opened_mask.any() else mask.astype(np.uint8)
    contours, _ = cv2.findContours(regions, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return max(contours, key=cv2.contourArea)


def _adjust_interior(intensity: Array, silhouette: Image) -> Array:
    """Return `intensity`, dimmed inside `silhouette` if the threshold would find little more than the outline."""
    interior_level = float(np.percentile(intensity[silhouette > 0], _DARK_INTERIOR_PERCENTILE))
    factor = min((1 - _MIN_FOREGROUND_CONTRAST) / interior_level, 1)
    return np.asarray(np.where(silhouette, factor * intensity, intensity), np.float32)


def _find_foreground(transmission: Array, silhouette: Image) -> Image:
    """Return 1 on the rim of `silhouette`, and on the pixels inside it that exceed the threshold and join the rim."""
    rim: Array = silhouette - cv2.erode(silhouette, _SQUARE_3X3, iterations=2, borderValue=(0,))
    exceeds_threshold = (np.abs(transmission - 1) > _THRESHOLD_CONTRAST).astype(np.uint8)
    closed_mask: Array = cv2.morphologyEx(rim | exceeds_threshold, cv2.MORPH_CLOSE, _SQUARE_3X3)
    _, labels = cv2.connectedComponents(closed_mask & silhouette, connectivity=4)
    return np.isin(labels, np.unique(labels[rim > 0])).astype(np.uint8)
