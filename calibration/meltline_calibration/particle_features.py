"""Conversion of pixel measurements to the FlowCam's particle features in µm, with the vendor's formulas.

ABD is the area-based diameter, and ESD the equivalent spherical diameter (the mean Feret diameter).

The fringe is the width in pixels that diffraction adds to a particle's apparent size.
"""

import numpy as np

from meltline_core.schema.particle_columns import FEATURE_COLUMNS
from meltline_core.types import Array, Columns

_LENGTH_EXPONENT_BY_UNIT = {"um": 1, "um2": 2, "um3": 3}


def subtract_fringe_px(length_px: Array, fringe_px: float | Array) -> Array:
    """Return `length_px` minus the diffraction fringe, but at least half of it and at least one pixel."""
    return np.asarray(np.maximum(np.maximum(length_px - fringe_px, length_px / 2), 1.0))


def add_fringe_px(length_px: float, fringe_px: float) -> float:
    """Return the apparent length of an object of true `length_px`: the inverse of `subtract_fringe_px`."""
    return min(length_px + fringe_px, 2 * length_px)


def compute_sphere_volume(diameter: Array) -> Array:
    """Return the volume of a sphere, in the cube of the unit of `diameter`."""
    return np.asarray(np.pi / 6 * diameter**3)


def fill_missing_features(particles: Array, um_per_px: float | None, fringe_px: float) -> None:
    """Compute, in place, each NaN feature that follows from other columns. The vendor's values are kept."""
    with np.errstate(all="ignore"):
        for name, values in _derive_features(particles, um_per_px or np.nan, fringe_px).items():
            np.copyto(particles[name], values, where=np.isnan(particles[name]) & np.isfinite(values))


def rescale_features(particles: Array, scale_factor: float) -> None:
    """Correct, in place, the lengths, areas and volumes for a pixel size `scale_factor` times as large.

    A `scale_factor` of NaN marks them as missing.
    """
    for column in FEATURE_COLUMNS:
        if exponent := _LENGTH_EXPONENT_BY_UNIT.get(column.units):
            particles[column.name] *= scale_factor**exponent


def _derive_features(particles: Array, um_per_px: float, fringe_px: float) -> Columns:
    """Return the features that the vendor's formulas give, by column name; NaN where an input is missing."""

    def get_column(name: str) -> Array:
        return np.asarray(particles[name], np.float64)

    def convert_to_um(length_px: Array) -> Array:
        return um_per_px * subtract_fringe_px(length_px, fringe_px)

    def fill_missing(values: Array, fallback: Array) -> Array:
        return np.where(np.isfinite(values), values, fallback)

    filled_area_px2 = get_column("filled_area_px2")
    perimeter_px = get_column("perimeter_px")
    major_axis_px = get_column("legendre_major_px")
    minor_axis_px = get_column("legendre_minor_px")
    abd_px = 2 * np.sqrt(get_column("area_px2") / np.pi)
    esd_px = get_column("feret_mean_px")
    abd_um = fill_missing(get_column("diameter_abd_um"), convert_to_um(abd_px))
    esd_um = fill_missing(get_column("diameter_esd_um"), convert_to_um(esd_px))
    diameter_ratio = fill_missing(
        abd_um / esd_um, subtract_fringe_px(abd_px, fringe_px) / subtract_fringe_px(esd_px, fringe_px)
    )
    length_px = subtract_fringe_px(get_column("feret_max_px"), fringe_px)
    # The geodesic length and thickness are the sides of the rectangle with the same area and perimeter.
    discriminant_root_px = np.sqrt(np.maximum(perimeter_px**2 - 16 * filled_area_px2, 0))
    geodesic_px = (perimeter_px + discriminant_root_px) / 4
    thickness_px = (perimeter_px - discriminant_root_px) / 4
    geodesic_um = fill_missing(get_column("geodesic_length_um"), um_per_px * geodesic_px)
    thickness_um = fill_missing(get_column("geodesic_thickness_um"), um_per_px * thickness_px)
    compactness = fill_missing(
        get_column("compactness"), np.maximum(perimeter_px**2 / (4 * np.pi * filled_area_px2), 1)
    )
    hull_perimeter_px = get_column("convex_perimeter_px") - fringe_px
    return {
        "area_abd_um2": np.pi / 4 * abd_um**2,
        "area_filled_um2": np.pi / 4 * convert_to_um(2 * np.sqrt(filled_area_px2 / np.pi)) ** 2,
        "aspect_ratio": fill_missing(minor_axis_px / major_axis_px, get_column("width_um") / get_column("length_um")),
        "biovolume_cylinder_um3": np.pi / 4 * thickness_um**2 * geodesic_um,
        "biovolume_spheroid_um3": np.pi / 6 * convert_to_um(major_axis_px) * convert_to_um(minor_axis_px) ** 2,
        "circularity": 1 / compactness,
        "circularity_hu": np.minimum(8 * filled_area_px2 / (np.pi * (major_axis_px**2 + minor_axis_px**2)), 1),
        "compactness": compactness,
        "convex_perimeter_um": um_per_px * hull_perimeter_px,
        "convexity": np.minimum(filled_area_px2 / get_column("convex_area_px2"), 1),
        "diameter_abd_um": abd_um,
        "diameter_esd_um": esd_um,
        "elongation": geodesic_px / thickness_px,
        "fiber_curl": np.maximum(geodesic_px / length_px - 1, 0),
        "fiber_straightness": length_px / geodesic_px,
        "geodesic_aspect_ratio": thickness_px / geodesic_px,
        "geodesic_length_um": geodesic_um,
        "geodesic_thickness_um": thickness_um,
        "length_um": um_per_px * length_px,
        "perimeter_um": um_per_px * perimeter_px,
        "roughness": perimeter_px / hull_perimeter_px,
        "transparency": np.maximum(1 - diameter_ratio, 0),
        "volume_abd_um3": compute_sphere_volume(abd_um),
        "volume_esd_um3": compute_sphere_volume(esd_um),
        "width_um": convert_to_um(get_column("feret_min_px")),
    }
