"""The thickness profiles and optical losses that glass and minerals share."""

import math

import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.random_fields import (
    compute_gradient_magnitude,
    compute_smooth_step,
    sample_log_uniform,
)
from meltline_simulators.optics.silhouette import Silhouette


def generate_faceted_thickness(rng: Generator, silhouette: Silhouette, thickness_um: float, facet_count: int) -> Array:
    """Return the thickness in µm of a slab with bevelled edges, whose faces are cut by `facet_count` fractures."""
    radius_um = silhouette.radius_um
    wedge = silhouette.compute_offset_um(0j, rng.uniform(0, 2 * math.pi)) * (rng.uniform(0, 0.5) / radius_um)
    slab_um = thickness_um * np.maximum(1 + wedge, 0.15)
    cuts_um = [np.zeros_like(slab_um), np.zeros_like(slab_um)]
    warp_um = silhouette.generate_noise(rng, 0.35 * radius_um) * (radius_um * rng.uniform(0, 0.07))
    for facet_index in range(facet_count):
        point = silhouette.sample_point(rng)
        outward_angle = math.atan2(point.imag, point.real) + rng.normal(0, 0.6)
        offset_um = silhouette.compute_offset_um(point, outward_angle) + warp_um
        cut_um = np.minimum(offset_um * sample_log_uniform(rng, 0.25, 2.5), slab_um * rng.uniform(0.25, 0.7))
        cuts_um[facet_index % 2] = np.maximum(cuts_um[facet_index % 2], cut_um)
    slab_um = np.maximum(slab_um - cuts_um[0] - cuts_um[1], 0.12 * slab_um)
    slope_variation = silhouette.generate_noise(rng, 0.4 * radius_um) * rng.uniform(0.4, 1.0)
    chipping = silhouette.generate_noise(rng, max(0.07 * radius_um, 0.6)) * rng.uniform(0.03, 0.3)
    edge_slope = sample_log_uniform(rng, 2, 10) * np.exp(slope_variation + chipping)
    return np.asarray(np.minimum(slab_um, silhouette.depth_um * edge_slope))


def compute_reflection_loss(rng: Generator, silhouette: Silhouette, thickness_um: Array) -> Array:
    """Return the optical depth of steep faces, which reflect the light totally or refract it past the objective."""
    slope = compute_gradient_magnitude(thickness_um) / silhouette.um_per_px
    critical_slope = rng.uniform(1.3, 2.4)
    leakage = np.exp(0.5 * silhouette.generate_noise(rng, max(0.08 * silhouette.radius_um, 0.6)))
    steepness = compute_smooth_step(slope, 0.6 * critical_slope, 1.5 * critical_slope)
    return np.asarray(steepness * leakage * rng.uniform(0.3, 2))
