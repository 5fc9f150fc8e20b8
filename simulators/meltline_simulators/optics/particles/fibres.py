"""Fibres: round synthetic filaments, twisted cotton ribbons and frayed cellulose."""

import math

import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.outlines import build_ribbon, generate_curve, generate_periodic_noise
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import compute_chord, sample_log_uniform

STYLES = ("synthetic", "cotton", "cellulose")


def create_fibre(request: ParticleRequest) -> PhaseObject:
    """Return a curved fibre that is 7 to 50 times as long as it is wide."""
    rng = request.rng
    length = sample_log_uniform(rng, 14, 100)
    curve = generate_curve(rng, length, sample_log_uniform(rng, 0.04, 0.9), 64)
    half_width = 1 + generate_periodic_noise(rng, len(curve), 1.0) * (0.03 if request.style == "synthetic" else 0.15)
    if request.style == "cotton":
        twist = np.linspace(0, rng.uniform(1, 5) * math.pi, len(curve)) + rng.uniform(0, math.pi)
        half_width *= np.hypot(np.cos(twist), 0.45 * np.sin(twist))
    if request.style == "cellulose":
        half_width *= np.minimum(np.linspace(rng.uniform(0.2, 1), 5, len(curve)), 1)
    polygons = [build_ribbon(curve, half_width)]
    if request.style != "synthetic":
        fibril_count = rng.integers(0, 7 if request.style == "cellulose" else 3)
        polygons += [_generate_fibril(rng, curve) for _ in range(fibril_count)]
    silhouette = request.rasterise_outline(polygons)

    radius_um = float(silhouette.depth_um.max())
    flattening = 1.0 if request.style == "synthetic" else rng.uniform(0.3, 0.8)
    thickness_um = compute_chord(silhouette.depth_um, radius_um) * flattening
    if request.style != "synthetic":
        thickness_um *= 1 + rng.uniform(0.05, 0.2) * silhouette.generate_streaks(rng, 4 * radius_um, 0.2 * radius_um)
        thickness_um *= 1 + rng.uniform(0.02, 0.12) * request.generate_texture(silhouette, 0.4 * radius_um)
    dye = sample_log_uniform(rng, 0.1, 3) * thickness_um / (2 * radius_um * flattening)
    inclusions = silhouette.generate_specks(rng, sample_log_uniform(rng, 0.005, 0.2), 0.5)
    return silhouette.build_object(rng, thickness_um * rng.uniform(0.12, 0.25), dye + 0.6 * inclusions, max_tilt=0.3)


def _generate_fibril(rng: Generator, curve: Array) -> Array:
    """Return a tapering strand that leaves `curve` at its end or along its side."""
    index = len(curve) - 1 if rng.random() < 0.5 else int(rng.integers(1, len(curve)))
    direction = np.exp(1j * (np.angle(curve[index] - curve[index - 1]) + rng.normal(0, 0.6)))
    strand = curve[index] + direction * generate_curve(rng, rng.uniform(2, 9), 0.4, 16)
    return build_ribbon(strand, np.linspace(rng.uniform(0.2, 0.5), 0.1, len(strand)))
