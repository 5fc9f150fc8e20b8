"""Schematic phytolith morphotypes, as approximate signed distance functions: in µm, and negative inside.

A phytolith is a microscopic silica body from a plant, and its morphotype is its shape class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.spatial.transform import Rotation

from meltline_core.types import Array

Rng = np.random.Generator
SignedDistanceFunction = Callable[[Array, Array, Array], Array]
DEBRIS_CLASS = "debris"
CLUMP_CLASS = "clump"


@dataclass(frozen=True)
class ImplicitShape:
    """A solid that lies within about `radius_um` of the origin."""

    signed_distance: SignedDistanceFunction
    radius_um: float

    def rotate_randomly(self, rng: Rng, offset_um: Array | float = 0.0) -> ImplicitShape:
        """Return this shape at a random orientation, centred at `offset_um`."""
        rotation = Rotation.random(rng=rng).as_matrix().astype(np.float32)
        shift_um = np.broadcast_to(offset_um, 3).astype(np.float32)

        def compute_distance(x: Array, y: Array, z: Array) -> Array:
            x, y, z = x - shift_um[0], y - shift_um[1], z - shift_um[2]
            return self.signed_distance(*(row[0] * x + row[1] * y + row[2] * z for row in rotation))

        return ImplicitShape(compute_distance, self.radius_um + float(np.linalg.norm(shift_um)))


def _compute_ellipsoid_distance(x: Array, y: Array, z: Array, *radii: float) -> Array:
    return np.asarray((np.sqrt((x / radii[0]) ** 2 + (y / radii[1]) ** 2 + (z / radii[2]) ** 2) - 1) * min(radii))


def _compute_box_distance(x: Array, y: Array, z: Array, *half_sides: float) -> Array:
    outside = [
        np.maximum(np.abs(coordinate) - half_side + 1, 0)
        for coordinate, half_side in zip((x, y, z), half_sides, strict=True)
    ]
    return np.asarray(np.sqrt(outside[0] ** 2 + outside[1] ** 2 + outside[2] ** 2) - 1)


def _generate_bilobate(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    lobe_radius = radius_um * rng.uniform(0.38, 0.5)
    waist_radius = radius_um * rng.uniform(0.15, 0.26)
    half_thickness = radius_um * rng.uniform(0.25, 0.36)
    return lambda x, y, z: np.minimum(
        _compute_ellipsoid_distance(
            np.abs(x) - (radius_um - lobe_radius), y, z, lobe_radius, lobe_radius * 1.1, half_thickness
        ),
        _compute_ellipsoid_distance(x, y, z, 0.8 * radius_um, waist_radius, half_thickness * 0.8),
    )


def _generate_cross(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    lobe_radius = radius_um * rng.uniform(0.33, 0.42)
    half_thickness = radius_um * rng.uniform(0.25, 0.36)
    lobe_offset = (radius_um - lobe_radius) / 2**0.5
    return lambda x, y, z: np.minimum(
        _compute_ellipsoid_distance(
            np.abs(x) - lobe_offset, np.abs(y) - lobe_offset, z, lobe_radius, lobe_radius, half_thickness
        ),
        _compute_ellipsoid_distance(x, y, z, 0.5 * radius_um, 0.5 * radius_um, half_thickness),
    )


def _generate_rondel(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    """Return a truncated cone with concave sides."""
    half_height = radius_um * rng.uniform(0.4, 0.6)
    base_radius = radius_um * rng.uniform(0.5, 0.6)
    taper = rng.uniform(0.15, 0.35)
    return lambda x, y, z: np.maximum(
        np.hypot(x, y) - base_radius + taper * z - 0.4 * z**2 / radius_um, np.abs(z) - half_height
    )


def _generate_saddle(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    """Return a disc with two convex and two concave sides."""
    half_thickness = radius_um * rng.uniform(0.3, 0.45)
    concavity_offset = rng.uniform(1.05, 1.2)
    return lambda x, y, z: reduce(
        np.maximum,
        (
            np.hypot(x, y) - 0.85 * radius_um,
            0.7 * radius_um - np.hypot(x, np.abs(y) - concavity_offset * radius_um),
            np.abs(z) - half_thickness,
        ),
    )


def _generate_elongate(rng: Rng, radius_um: float, teeth_um: float = 0.0) -> SignedDistanceFunction:
    half_width = radius_um * rng.uniform(0.17, 0.27)
    half_thickness = radius_um * rng.uniform(0.12, 0.22)
    wavenumber = rng.uniform(1.3, 1.9)
    return lambda x, y, z: _compute_box_distance(
        x, np.abs(y) - teeth_um * np.sin(wavenumber * x), z, 0.93 * radius_um, half_width, half_thickness
    )


def _generate_spheroid(rng: Rng, radius_um: float, spines_um: float = 0.0) -> SignedDistanceFunction:
    radii = ((radius_um - spines_um) * rng.uniform(0.85, 1, 3)).tolist()
    wavenumber = rng.uniform(1.5, 2.1)
    return lambda x, y, z: (
        _compute_ellipsoid_distance(x, y, z, *radii)
        - spines_um * np.cos(wavenumber * x) * np.cos(wavenumber * y) * np.cos(wavenumber * z)
    )


def _generate_blocky(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    half_sides = (radius_um * rng.uniform(0.42, 0.6, 3)).tolist()
    return lambda x, y, z: _compute_box_distance(x, y, z, *half_sides)


def _generate_flabellate(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    """Return a fan that narrows to a stalk."""
    half_thickness = radius_um * rng.uniform(0.3, 0.42)
    opening_slope = rng.uniform(0.45, 0.7)
    return lambda x, y, z: reduce(
        np.maximum,
        (
            np.hypot(x, y) - 0.88 * radius_um,
            0.8 * (np.abs(y) - opening_slope * (x + radius_um)),
            np.abs(z) - half_thickness,
        ),
    )


def _generate_acute_bulbosus(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    base_radius = radius_um * rng.uniform(0.35, 0.48)
    return lambda x, y, z: np.minimum(
        _compute_ellipsoid_distance(x + radius_um - base_radius, y, z, base_radius, base_radius, base_radius),
        np.maximum(
            np.hypot(y, z) - base_radius * (radius_um - x) / (2 * radius_um - base_radius),
            np.abs(x - base_radius / 2) - radius_um + base_radius / 2,
        ),
    )


def _generate_shard(rng: Rng, radius_um: float) -> SignedDistanceFunction:
    normals = Rotation.random(9, rng=rng).apply((1, 0, 0)).tolist()
    face_distances = (radius_um * rng.uniform(0.2, 0.7, 9)).tolist()
    faces = list(zip(normals, face_distances, strict=True))
    half_thickness = radius_um * rng.uniform(0.15, 0.5)
    return lambda x, y, z: reduce(
        np.maximum,
        (normal[0] * x + normal[1] * y + normal[2] * z - distance for normal, distance in faces),
        _compute_ellipsoid_distance(x, y, z, radius_um, radius_um, half_thickness),
    )


MORPHOTYPES: dict[str, tuple[Callable[[Rng, float], SignedDistanceFunction], float]] = {
    "acute bulbosus": (_generate_acute_bulbosus, 11),
    "bilobate": (_generate_bilobate, 10),
    "blocky": (_generate_blocky, 10),
    "bulliform flabellate": (_generate_flabellate, 11),
    "cross": (_generate_cross, 9),
    "elongate dentate": (lambda rng, radius_um: _generate_elongate(rng, radius_um, 0.7), 13),
    "elongate entire": (_generate_elongate, 13),
    "rondel": (_generate_rondel, 9),
    "saddle": (_generate_saddle, 9),
    "spheroid echinate": (lambda rng, radius_um: _generate_spheroid(rng, radius_um, 1.0), 7.5),
    "spheroid psilate": (_generate_spheroid, 7),
}
"""Each morphotype's shape generator and typical radius (half its length) in µm."""


def generate_shape(rng: Rng, class_name: str) -> ImplicitShape:
    """Return a shape of `class_name` with random size, proportions and orientation."""
    if class_name == CLUMP_CLASS:
        return _generate_clump(rng)
    generate_surface, typical_radius_um = (
        (_generate_shard, 10) if class_name == DEBRIS_CLASS else MORPHOTYPES[class_name]
    )
    radius_um = typical_radius_um * rng.uniform(0.8, 1.2)
    return ImplicitShape(generate_surface(rng, radius_um), radius_um).rotate_randomly(rng)


def _generate_clump(rng: Rng) -> ImplicitShape:
    """Return the union of two overlapping morphotypes."""
    direction = Rotation.random(rng=rng).apply((1, 0, 0)) * (1, 1, 0.3)
    first, second = (
        generate_shape(rng, str(rng.choice(list(MORPHOTYPES)))).rotate_randomly(rng, sign * 4.5 * direction)
        for sign in (-1, 1)
    )
    radius_um = max(first.radius_um, second.radius_um)
    return ImplicitShape(lambda *xyz: np.minimum(first.signed_distance(*xyz), second.signed_distance(*xyz)), radius_um)
