"""Rasterise a particle's outline, and paint on the resulting grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.phase_object import PhaseObject, compute_equivalent_diameter
from meltline_simulators.optics.random_fields import generate_noise, generate_specks, sample_warped_noise

MAX_GRID_AREA_PX = 128**2
"""The limit on the area of a particle's maps, which bounds the rendering time."""

_SUPERSAMPLING = 2
_FRACTION_BITS = 4
_BORDER_PX = 2
# The flow cell is shallow, so a large particle lies nearly flat.
_MAX_HEIGHT_UM = 18.0


@dataclass(frozen=True)
class Silhouette:
    """A particle's outline on a grid. The maps are float32."""

    coverage: Array
    """The fraction of each pixel that lies inside the outline."""
    depth_um: Array
    """The distance to the outline from the inside, and zero outside."""
    x: Array
    """Each pixel's first coordinate in the frame and the unit of the outline's polygons."""
    y: Array
    um_per_unit: float
    um_per_px: float
    radius_um: float
    """Half the area-equivalent diameter."""

    def generate_noise(self, rng: Generator, scale_um: float) -> Array:
        """Return isotropic noise of unit variance with the correlation length `scale_um`."""
        return generate_noise(rng, self.coverage.shape, scale_um / self.um_per_px)

    def generate_streaks(self, rng: Generator, length_um: float, width_um: float) -> Array:
        """Return noise of unit variance that is correlated over `length_um` along x and `width_um` along y."""
        width_um = max(width_um, 0.8 * self.um_per_px)
        return sample_warped_noise(rng, self.x * (self.um_per_unit / length_um), self.y * (self.um_per_unit / width_um))

    def generate_specks(self, rng: Generator, area_fraction: Array | float, radius_um: float) -> Array:
        """Return spots of `radius_um` with peaks of about 1, which cover about `area_fraction` of the grid."""
        radius_px = max(radius_um / self.um_per_px, 0.7)
        return generate_specks(rng, self.coverage.shape, area_fraction / (math.pi * radius_px**2), radius_px)

    def sample_point(self, rng: Generator) -> complex:
        """Return a uniformly distributed point inside the outline, as x + iy."""
        inside_indices = np.flatnonzero(self.coverage > 0)
        index = inside_indices[rng.integers(len(inside_indices))]
        return complex(self.x.flat[index], self.y.flat[index])

    def compute_distance_um(self, point: complex, aspect_ratio: float = 1.0) -> Array:
        """Return each pixel's distance from `point`, with the x component divided by `aspect_ratio`."""
        squared = np.square((self.x - point.real) / aspect_ratio) + np.square(self.y - point.imag)
        return np.asarray(np.sqrt(squared) * self.um_per_unit)

    def compute_offset_um(self, point: complex, angle: float) -> Array:
        """Return each pixel's signed distance from the line through `point` whose normal has the direction `angle`."""
        offset = (self.x - point.real) * math.cos(angle) + (self.y - point.imag) * math.sin(angle)
        return np.asarray(offset * self.um_per_unit)

    def build_object(
        self, rng: Generator, optical_path_um: Array, optical_depth: Array | float, max_tilt: float = 0.0
    ) -> PhaseObject:
        """Return the maps, cut at the outline, as an object whose plane has a random slope of up to `max_tilt`."""
        height_um = self.compute_offset_um(0j, rng.uniform(0, 2 * math.pi)) * (max_tilt * rng.random() ** 1.5)
        height_um -= np.average(height_um, weights=self.coverage)
        height_um *= _MAX_HEIGHT_UM / max(float(np.abs(height_um).max()), _MAX_HEIGHT_UM)
        return PhaseObject(
            optical_path_um=(optical_path_um * self.coverage).astype(np.float32),
            optical_depth=(np.maximum(optical_depth, 0) * self.coverage).astype(np.float32),
            height_um=height_um,
            coverage=self.coverage,
            um_per_px=self.um_per_px,
        )


def rasterise_outline(rng: Generator, polygons: Sequence[Array], diameter_um: float) -> Silhouette:
    """Return the union of `polygons`, randomly rotated and scaled to the area of a circle of `diameter_um`."""
    vertices = np.concatenate(polygons)
    angle = rng.uniform(0, 2 * math.pi)
    if np.ptp(vertices.real) > 4 * np.ptp(vertices.imag) and rng.random() < 0.7:
        # The flow's shear aligns most elongated particles with the image's columns.
        angle = rng.normal(math.pi / 2, 0.25)
    rotation = complex(math.cos(angle), math.sin(angle))
    vertices = vertices * rotation
    corner = complex(vertices.real.min(), vertices.imag.min())
    extent = complex(np.ptp(vertices.real), np.ptp(vertices.imag))
    polygons = [polygon * rotation - corner for polygon in polygons]

    max_px_per_unit = math.sqrt(MAX_GRID_AREA_PX / (extent.real * extent.imag))
    trial_area_px = cv2.countNonZero(_fill_polygons(polygons, extent, max_px_per_unit)) / _SUPERSAMPLING**2
    diameter_units = compute_equivalent_diameter(trial_area_px) / max_px_per_unit
    diameter_px = max(diameter_um / 0.33, min(diameter_um / 0.15, 24), 8)
    px_per_unit = min(diameter_px / diameter_units, max_px_per_unit)

    fine_mask = _fill_polygons(polygons, extent, px_per_unit)
    fine_depth = np.maximum(cv2.distanceTransform(fine_mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) - 0.5, 0)
    size = (fine_mask.shape[1] // _SUPERSAMPLING, fine_mask.shape[0] // _SUPERSAMPLING)
    coverage = cv2.resize(fine_mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    um_per_px = diameter_um / compute_equivalent_diameter(float(coverage.sum()))
    depth_um = cv2.resize(fine_depth, size, interpolation=cv2.INTER_AREA) * (um_per_px / _SUPERSAMPLING)

    columns, rows = ((np.arange(side, dtype=np.float32) + 0.5 - _BORDER_PX) / px_per_unit for side in size)
    columns = columns + corner.real
    rows = rows[:, None] + corner.imag
    x = columns * rotation.real + rows * rotation.imag
    y = rows * rotation.real - columns * rotation.imag
    return Silhouette(coverage, depth_um, x, y, um_per_px * px_per_unit, um_per_px, diameter_um / 2)


def _fill_polygons(polygons: Sequence[Array], extent: complex, px_per_unit: float) -> Array:
    """Return the supersampled uint8 mask of `polygons`, whose vertices lie between 0 and `extent`."""
    row_count, column_count = (math.ceil(side * px_per_unit) + 2 * _BORDER_PX for side in (extent.imag, extent.real))
    mask = np.zeros((row_count * _SUPERSAMPLING, column_count * _SUPERSAMPLING), np.uint8)
    for polygon in polygons:
        points = (np.column_stack([polygon.real, polygon.imag]) * px_per_unit + _BORDER_PX) * _SUPERSAMPLING - 0.5
        cv2.fillPoly(mask, [np.rint(points * 2**_FRACTION_BITS).astype(np.int32)], 1, shift=_FRACTION_BITS)
    return mask
