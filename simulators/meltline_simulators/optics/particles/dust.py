"""Mineral dust: weathered grains, clay flakes, aggregates and opaque particles."""

import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.outlines import generate_blob, generate_fractured_outline, scale_outline
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.particles.solids import compute_reflection_loss, generate_faceted_thickness
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import compute_chord, compute_smooth_step, sample_log_uniform

STYLES = ("grain", "flake", "aggregate", "opaque")
STYLE_WEIGHTS = (4, 2, 3, 1)


def create_dust(request: ParticleRequest) -> PhaseObject:
    """Return a mineral particle, which is rounder, rougher and more turbid than glass."""
    rng = request.rng
    silhouette = request.rasterise_outline(_generate_polygons(rng, request.style))
    radius_um = silhouette.radius_um
    if request.style == "flake":
        sheets = compute_smooth_step(silhouette.generate_noise(rng, 0.3 * radius_um), 0, 0.5)
        thickness_um = np.minimum(silhouette.depth_um * 2, rng.uniform(0.4, 1.3)) * (1 + sheets)
        turbidity = rng.uniform(0.4, 1.2) * (0.6 + sheets)
    else:
        rounded_um = compute_chord(silhouette.depth_um, float(silhouette.depth_um.max())) * rng.uniform(0.5, 1)
        faceted_um = generate_faceted_thickness(rng, silhouette, radius_um, int(rng.integers(1, 4)))
        angularity = rng.uniform(0, 0.6)
        thickness_um = angularity * faceted_um + (1 - angularity) * rounded_um
        peak_turbidity = {"grain": (0.4, 1.8), "aggregate": (0.6, 2.5), "opaque": (4, 9)}[request.style]
        turbidity = sample_log_uniform(rng, *peak_turbidity) * np.sqrt(thickness_um / thickness_um.max())
    scale_um = min(rng.uniform(0.4, 1.0), 0.4 * radius_um)
    texture = request.generate_texture(silhouette, scale_um)
    roughness = rng.uniform(0.6, 1.4) if request.style == "aggregate" else rng.uniform(0.15, 0.7)
    thickness_um = np.maximum(thickness_um + texture * roughness * np.minimum(thickness_um / 2, scale_um), 0)
    mottling = np.exp(0.3 * silhouette.generate_noise(rng, 0.25 * radius_um))
    optical_depth = turbidity * mottling + compute_reflection_loss(rng, silhouette, thickness_um)
    return silhouette.build_object(rng, thickness_um * rng.uniform(0.2, 0.27), optical_depth, max_tilt=0.6)


def _generate_polygons(rng: Generator, style: str) -> list[Array]:
    if style == "aggregate":
        centres = [0j]
        for _ in range(rng.integers(2, 10)):
            centres.append(centres[rng.integers(len(centres))] + np.exp(7j * rng.random()) * rng.uniform(0.6, 1))
        return [centre + generate_blob(rng, 0.15, 1.6) * rng.uniform(0.55, 1) for centre in centres]
    if rng.random() < 0.35:
        outline = generate_fractured_outline(rng, int(rng.integers(5, 10)), 0.05, rng.uniform(0.02, 0.06))
    else:
        outline = generate_blob(rng, rng.uniform(0.06, 0.2), rng.uniform(1.3, 2.2))
    return [scale_outline(outline, sample_log_uniform(rng, 1, 1.9))]
