"""Soft matter: organic flakes, skin cells, flocs, living cells, flagellates and colonies."""

import math

import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.outlines import (
    UNIT_CIRCLE,
    build_ribbon,
    generate_adhering_grains,
    generate_blob,
    generate_curve,
    generate_fractured_outline,
    scale_outline,
    smooth_outline,
)
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import (
    compute_bump,
    compute_chord,
    compute_smooth_step,
    sample_log_uniform,
)

STYLES = ("flake", "skin", "floc", "cell", "flagellate", "colony")
STYLE_WEIGHTS = (2, 1, 3, 2, 2, 1)


def create_organic_particle(request: ParticleRequest) -> PhaseObject:
    """Return a particle whose refractive index is close to that of water."""
    if request.style in ("flake", "skin"):
        return _create_sheet(request)
    if request.style == "floc":
        return _create_floc(request)
    return _create_cell(request)


def _create_sheet(request: ParticleRequest) -> PhaseObject:
    """Return a thin, wrinkled sheet with soft edges."""
    rng = request.rng
    if request.style == "skin":
        outline = generate_fractured_outline(rng, int(rng.integers(6, 10)), 0, 0.02)
        outline = smooth_outline(outline, 12)
    else:
        outline = smooth_outline(generate_blob(rng, rng.uniform(0.12, 0.3), rng.uniform(1.2, 1.8)), 4)
    silhouette = request.rasterise_outline([scale_outline(outline, sample_log_uniform(rng, 1, 2.5))])
    radius_um = silhouette.radius_um
    creases = silhouette.generate_streaks(rng, radius_um * rng.uniform(0.2, 0.8), radius_um * rng.uniform(0.12, 0.3))
    folds = compute_bump(creases, 0.3) * compute_smooth_step(silhouette.generate_noise(rng, 0.3 * radius_um), -0.7, 1)
    grain = request.generate_texture(silhouette, rng.uniform(0.4, 1.2))
    density = np.exp(rng.uniform(0.2, 0.6) * silhouette.generate_noise(rng, 0.25 * radius_um)) + folds + 0.2 * grain
    density *= compute_smooth_step(silhouette.depth_um, -0.5, radius_um * rng.uniform(0.03, 0.25))
    pigment = sample_log_uniform(rng, 0.18, 0.5 if request.style == "skin" else 2.2)
    return silhouette.build_object(rng, density * rng.uniform(0.04, 0.16), density * pigment, max_tilt=0.7)


def _create_floc(request: ParticleRequest) -> PhaseObject:
    """Return a porous aggregate of detritus, with embedded mineral specks and trailing strands."""
    rng = request.rng
    spread = rng.uniform(0.5, 1.2)
    centres = [0j]
    for _ in range(rng.integers(1, 12)):
        parent = centres[-1] if rng.random() < 0.5 else centres[rng.integers(len(centres))]
        centres.append(parent + spread * complex(np.exp(7j * rng.random())))
    polygons = [centre + generate_blob(rng, 0.2, 1.6) * rng.uniform(0.45, 1) for centre in centres]
    polygons += generate_adhering_grains(
        rng, np.concatenate(polygons), int(rng.integers(5, 30)), rng.uniform(0.1, 0.25)
    )
    if rng.random() < 0.3:
        strand = generate_curve(rng, rng.uniform(2, 5), 0.5, 24) * np.exp(7j * rng.random())
        polygons.append(build_ribbon(centres[-1] + strand, rng.uniform(0.05, 0.2)))
    silhouette = request.rasterise_outline(polygons)
    radius_um = silhouette.radius_um
    clumps = silhouette.generate_noise(rng, radius_um * rng.uniform(0.06, 0.2))
    grain = request.generate_texture(silhouette, rng.uniform(0.4, 1.0))
    density = (silhouette.depth_um / silhouette.depth_um.max()) ** rng.uniform(0.3, 0.8)
    density *= np.exp(rng.uniform(0.2, 0.6) * clumps + 0.25 * grain)
    specks = silhouette.generate_specks(rng, sample_log_uniform(rng, 0.01, 0.2), rng.uniform(0.5, 1.3))
    optical_path_um = density * rng.uniform(0.05, 0.25) + 0.12 * specks
    optical_depth = density * sample_log_uniform(rng, 0.5, 5) + 0.6 * specks
    return silhouette.build_object(rng, optical_path_um, optical_depth, max_tilt=0.7)


def _create_cell(request: ParticleRequest) -> PhaseObject:
    """Return one cell or a colony, with granules, vacuoles and sometimes a wall."""
    rng = request.rng
    silhouette = request.rasterise_outline(_generate_cell_polygons(rng, request.style))
    radius_um = float(silhouette.depth_um.max())
    body = compute_chord(silhouette.depth_um, radius_um) / (2 * radius_um)
    granules = request.generate_texture(silhouette, max(radius_um * sample_log_uniform(rng, 0.04, 0.2), 0.35))
    contents = np.exp(rng.uniform(0.1, 0.5) * granules + 0.3 * silhouette.generate_noise(rng, 0.4 * radius_um))
    for _ in range(rng.integers(0, 4)):
        distance_um = silhouette.compute_distance_um(silhouette.sample_point(rng))
        organelle_um = radius_um * rng.uniform(0.15, 0.5)
        contents *= 1 + rng.uniform(-0.85, 1.2) * compute_smooth_step(distance_um, organelle_um, 0.7 * organelle_um)
    if request.style == "flagellate" and rng.random() < 0.4:
        contents *= 1 - 0.7 * compute_bump(silhouette.x - rng.normal(0, 0.15), 0.1)
    wall = compute_bump(silhouette.depth_um, max(0.7, silhouette.um_per_px)) * rng.uniform(0, 0.7)
    optical_path_um = body * (2 * radius_um * rng.uniform(0.015, 0.05) + contents * rng.uniform(0.05, 0.25))
    optical_depth = body * contents * sample_log_uniform(rng, 0.15, 2.5) + wall
    return silhouette.build_object(rng, optical_path_um, optical_depth, max_tilt=0.3)


def _generate_cell_polygons(rng: Generator, style: str) -> list[Array]:
    if style == "colony":
        turn_radians = sample_log_uniform(rng, 0.1, 2.5)
        step_angles = np.cumsum(rng.normal(0, turn_radians, rng.integers(2, 14)))
        centres = np.cumsum(np.exp(1j * step_angles)) * rng.uniform(1.3, 1.85)
        return [centre + UNIT_CIRCLE[::4] * rng.uniform(0.93, 1.1) for centre in centres]
    body = generate_blob(rng, rng.uniform(0.02, 0.12), 2.5)
    body = body.real + 1j * body.imag * np.exp(rng.uniform(0, 0.5) * body.real)
    body = scale_outline(body, sample_log_uniform(rng, 1.1, 3.5))
    polygons = [body]
    if style == "flagellate":
        is_horned = rng.random() < 0.4
        for _ in range(rng.integers(1, 4)):
            direction = np.exp(1j * (math.pi * rng.integers(2) + rng.normal(0, 0.4)))
            base = 0.7 * body[np.argmax((body / direction).real)]
            curve = base + direction * generate_curve(rng, rng.uniform(1, 3), 0.1 if is_horned else 0.6, 24)
            polygons.append(build_ribbon(curve, np.linspace(0.3 if is_horned else 0.05, 0.03, len(curve))))
    return polygons
