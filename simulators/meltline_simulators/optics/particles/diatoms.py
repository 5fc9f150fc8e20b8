"""Diatoms: striated silica frustules, whole or broken, empty or with chloroplasts."""

import math

import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.outlines import (
    ANGLES,
    UNIT_CIRCLE,
    generate_periodic_noise,
    generate_superellipse,
    scale_outline,
)
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import compute_bump, compute_smooth_step, sample_log_uniform
from meltline_simulators.optics.silhouette import Silhouette

STYLES = ("pennate", "centric", "girdle", "chain", "fragment")
STYLE_WEIGHTS = (4, 3, 1.5, 1, 1.5)


def create_diatom(request: ParticleRequest) -> PhaseObject:
    """Return a frustule in valve view or girdle view, a chain of cells, or a broken valve."""
    rng = request.rng
    style = request.style
    is_fragment = style == "fragment"
    if is_fragment:
        style = str(rng.choice(["pennate", "centric"]))
    polygons = _generate_polygons(rng, style)
    if is_fragment:
        polygons = [_truncate_outline(rng, polygons[0])]
    silhouette = request.rasterise_outline(polygons)

    period_um = max(sample_log_uniform(rng, 0.9, 3), silhouette.um_per_px * rng.uniform(3.5, 5))
    if style == "pennate":
        ornament = _map_pennate_valve(rng, silhouette, period_um)
    elif style == "centric":
        ornament = _map_centric_valve(rng, silhouette, period_um)
    else:
        ornament = _map_girdle(rng, silhouette, period_um)
    mantle_um = max(rng.uniform(0.5, 1.5), silhouette.um_per_px)
    mantle = compute_bump(silhouette.depth_um - 0.6 * mantle_um, mantle_um) * (0.3 if is_fragment else 1)
    optical_path_um = 0.08 + ornament * rng.uniform(0.04, 0.13) + mantle * rng.uniform(0.08, 0.35)
    optical_depth = rng.uniform(0.02, 0.25) + ornament * rng.uniform(0.1, 0.5) + mantle * rng.uniform(0.1, 0.9)
    if not is_fragment and rng.random() < 0.55:
        half_width_um = float(silhouette.depth_um.max())
        onset = rng.uniform(-1.8, 0.5)
        noise = request.generate_texture(silhouette, half_width_um * sample_log_uniform(rng, 0.08, 0.5))
        chloroplasts = compute_smooth_step(noise, onset, onset + 1.2)
        chloroplasts *= compute_smooth_step(silhouette.depth_um, 0, half_width_um * rng.uniform(0.15, 0.7))
        optical_depth += chloroplasts * sample_log_uniform(rng, 0.5, 2.8)
        optical_path_um += chloroplasts * 0.12
    return silhouette.build_object(rng, optical_path_um, optical_depth, max_tilt=0.4)


def _generate_polygons(rng: Generator, style: str) -> list[Array]:
    if style == "centric":
        if rng.random() < 0.1:
            return [UNIT_CIRCLE * (1 + rng.uniform(0.1, 0.2) * np.cos(3 * ANGLES))]
        return [scale_outline(UNIT_CIRCLE, 1 + min(rng.exponential(0.1), 0.8))]
    if style == "girdle":
        return [scale_outline(generate_superellipse(rng.uniform(4, 14)), sample_log_uniform(rng, 1.05, 6))]
    if style == "chain":
        cell = generate_superellipse(rng.uniform(3, 10))
        half_length = sample_log_uniform(rng, 0.4, 2)
        cell_count = int(rng.integers(2, 8))
        centres = (np.arange(cell_count) - (cell_count - 1) / 2) * 1.94 * half_length
        return [centre + cell.real * half_length + 1j * cell.imag for centre in centres]
    x = np.cos(ANGLES)
    y = np.sign(ANGLES) * np.abs(np.sin(ANGLES)) ** rng.uniform(0.5, 2.4)
    # The valve may be constricted or swollen at its centre, club-shaped, crescent-shaped or sigmoid.
    undulation, taper, crescent, sigmoid = np.where(rng.random(4) < 0.25, rng.normal(0, [0.15, 0.25, 0.8, 0.7]), 0)
    y = y * np.exp(undulation * np.cos(2 * math.pi * x) + taper * x) + crescent * x**2 + sigmoid * x**3
    return [x * sample_log_uniform(rng, 2.2, 14) + 1j * y]


def _truncate_outline(rng: Generator, outline: Array) -> Array:
    """Return the part of `outline` on one side of a jagged crack."""
    vertex_count = int(len(outline) * rng.uniform(0.35, 0.7))
    remainder = np.roll(outline, vertex_count // 2 + int(rng.integers(-20, 20)))[:vertex_count]
    crack = np.linspace(remainder[-1], remainder[0], 24)
    jaggedness = 0.07 * generate_periodic_noise(rng, len(crack), 1.2, 1) * np.sin(np.linspace(0, math.pi, len(crack)))
    return np.concatenate([remainder, crack + 1j * (remainder[0] - remainder[-1]) * jaggedness])


def _map_pennate_valve(rng: Generator, silhouette: Silhouette, period_um: float) -> Array:
    """Return transverse striae, interrupted by the raphe and the central nodule."""
    half_width_um = float(silhouette.depth_um.max())
    x_um = silhouette.x * silhouette.um_per_unit
    fan = 1 + rng.uniform(0, 0.06) * silhouette.depth_um / half_width_um
    striae = 0.5 + 0.5 * np.cos(x_um * fan * (2 * math.pi / period_um))
    raphe = compute_bump(silhouette.y, rng.uniform(0.08, 0.25))
    nodule = compute_bump(silhouette.compute_distance_um(0j), half_width_um * rng.uniform(0.2, 0.6))
    return np.asarray(striae * (1 - raphe) * (1 - nodule) + raphe * rng.uniform(0, 1.5))


def _map_centric_valve(rng: Generator, silhouette: Silhouette, period_um: float) -> Array:
    """Return a hexagonal array of areolae, marginal ribs around a plain centre, or alternating sectors."""
    wavenumber = 2 * math.pi / period_um
    pattern = rng.random()
    areolae = np.zeros_like(silhouette.coverage)
    for index in range(3):
        areolae += np.cos(silhouette.compute_offset_um(0j, index * math.pi / 3) * wavenumber)
    areolae = 0.6 - areolae / 4.5
    if pattern < 0.45:
        return areolae
    angle = np.arctan2(silhouette.y, silhouette.x)
    if pattern < 0.6:
        return np.asarray(0.5 * areolae + 1.5 * compute_smooth_step(np.cos(3 * angle), -0.3, 0.3))
    relative_radius = silhouette.compute_distance_um(0j) / silhouette.um_per_unit
    inner_radius = rng.uniform(0.25, 0.7)
    ribs = 0.6 + 0.6 * np.cos(angle * round(0.7 * silhouette.um_per_unit * wavenumber))
    return np.asarray(ribs * compute_smooth_step(relative_radius, inner_radius, inner_radius + 0.1))


def _map_girdle(rng: Generator, silhouette: Silhouette, period_um: float) -> Array:
    """Return fine striae and the bands where the valves overlap."""
    x_um = silhouette.x * silhouette.um_per_unit
    striae = 0.3 + 0.3 * np.cos(silhouette.y * (silhouette.um_per_unit * 2 * math.pi / period_um))
    band_spacing_um = float(silhouette.depth_um.max()) * rng.uniform(0.8, 3)
    bands = compute_bump(np.sin(x_um * (math.pi / band_spacing_um)), rng.uniform(0.12, 0.3))
    return np.asarray(striae + bands * rng.uniform(0.5, 2))
