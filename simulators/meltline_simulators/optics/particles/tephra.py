"""Shards of volcanic glass: clear felsic glass in five habits, and brown basaltic glass."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.outlines import (
    generate_adhering_grains,
    generate_fractured_outline,
    scale_outline,
    smooth_outline,
)
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.particles.solids import compute_reflection_loss, generate_faceted_thickness
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import (
    compute_bump,
    compute_chord,
    compute_smooth_step,
    sample_log_uniform,
)
from meltline_simulators.optics.silhouette import Silhouette


@dataclass(frozen=True)
class _Habit:
    """The shape statistics of one habit. Each pair is a range."""

    corner_counts: tuple[int, int]
    concavity: float
    aspect_ratios: tuple[float, float]
    relative_thicknesses: tuple[float, float]
    """The thickness divided by the diameter."""
    facet_counts: tuple[int, int]
    vesicle_counts: tuple[int, int]
    rough_probability: float


_HABITS = {
    "platy": _Habit((3, 9), 0.22, (1, 2.4), (0.03, 0.16), (0, 2), (0, 0), 0.35),
    "cuspate": _Habit((3, 7), 0.5, (1, 3), (0.06, 0.25), (0, 3), (0, 2), 0.4),
    "fluted": _Habit((4, 7), 0.15, (1.5, 5), (0.12, 0.35), (0, 2), (0, 3), 0.75),
    "pumiceous": _Habit((4, 11), 0.3, (1, 2.2), (0.18, 0.45), (1, 4), (2, 12), 0.9),
    "blocky": _Habit((4, 9), 0.2, (1, 2.4), (0.2, 0.55), (2, 7), (0, 1), 0.65),
    "basaltic": _Habit((3, 9), 0.3, (1, 2.2), (0.15, 0.5), (0, 7), (0, 3), 0.55),
}
_FELSIC_HABITS = ("platy", "platy", "cuspate", "fluted", "pumiceous", "blocky")
STYLES = ("felsic", *_HABITS)
STYLE_WEIGHTS = (4, 0, 0, 0, 0, 0, 1)


def create_tephra(request: ParticleRequest) -> PhaseObject:
    """Return a glass shard. The style "felsic" samples one of the clear habits."""
    rng = request.rng
    style = str(rng.choice(_FELSIC_HABITS)) if request.style == "felsic" else request.style
    habit = _HABITS[style]
    is_rough = rng.random() < habit.rough_probability
    silhouette = request.rasterise_outline(_generate_polygons(rng, habit, is_rough))

    slab_um = 0.6 + request.diameter_um * sample_log_uniform(rng, *habit.relative_thicknesses)
    facet_count = int(rng.integers(*habit.facet_counts, endpoint=True))
    thickness_um = generate_faceted_thickness(rng, silhouette, slab_um, facet_count)
    if style == "cuspate":
        thickness_um *= 1 + _generate_wall_junctions(rng, silhouette)
    if style == "fluted":
        thickness_um *= 1 + _generate_flutes(rng, silhouette, slab_um)
    if rng.random() < 0.45:
        thickness_um *= 1 - _generate_flake_scars(rng, silhouette)
    for _ in range(rng.integers(*habit.vesicle_counts, endpoint=True)):
        aspect_ratio = rng.uniform(3, 8) if style == "fluted" else sample_log_uniform(rng, 1, 2.2)
        thickness_um = _subtract_vesicle(rng, silhouette, thickness_um, aspect_ratio)

    edge_taper = np.minimum(silhouette.depth_um / 0.6, 1)
    thickness_um += (
        request.generate_texture(silhouette, rng.uniform(0.5, 1.5)) * edge_taper * sample_log_uniform(rng, 0.03, 0.28)
    )
    scattering = np.zeros_like(thickness_um)
    if is_rough:
        onset = rng.uniform(-1.5, 0.8)
        patches = compute_smooth_step(silhouette.generate_noise(rng, 0.45 * silhouette.radius_um), onset, onset + 1.3)
        scale_um = max(sample_log_uniform(rng, 0.4, 1.2), silhouette.um_per_px)
        texture = request.generate_texture(silhouette, scale_um)
        if rng.random() < 0.5:
            # Creases at the zero crossings resemble the walls between microscopic vesicles.
            texture = 1.2 - 1.5 * np.abs(request.generate_texture(silhouette, 1.6 * scale_um))
        roughness_um = texture * scale_um * rng.uniform(0.35, 1.2)
        thickness_um += roughness_um * patches * edge_taper
        clumps = np.exp(rng.uniform(0.3, 0.9) * silhouette.generate_noise(rng, 1.3 * scale_um))
        scattering = patches * clumps * sample_log_uniform(rng, 0.06, 1.8)
    thickness_um = np.maximum(thickness_um, 0)
    fines = _generate_adhering_fines(rng, silhouette)

    if style == "basaltic":
        index_contrast = rng.uniform(0.24, 0.29)
        absorption_per_um = sample_log_uniform(rng, 0.2, 1.6) / slab_um
    else:
        index_contrast = rng.uniform(0.155, 0.2)
        absorption_per_um = rng.uniform(0, 0.008)
    optical_depth = (
        compute_reflection_loss(rng, silhouette, thickness_um)
        + thickness_um * absorption_per_um
        + scattering
        + fines * sample_log_uniform(rng, 0.04, 0.6)
    )
    optical_path_um = thickness_um * index_contrast + fines * rng.uniform(0.07, 0.22)
    return silhouette.build_object(rng, optical_path_um, optical_depth, max_tilt=1.2)


def _generate_polygons(rng: Generator, habit: _Habit, is_rough: bool) -> list[Array]:
    """Return the shard's outline, with the lobes and the fine ash that protrude from it."""
    corner_count = int(rng.integers(*habit.corner_counts, endpoint=True))
    outline = generate_fractured_outline(rng, corner_count, habit.concavity, sample_log_uniform(rng, 0.006, 0.05))
    outline = smooth_outline(outline, int(rng.integers(1, 8)))
    outline = scale_outline(outline, sample_log_uniform(rng, *habit.aspect_ratios))
    polygons = [outline]
    if rng.random() < 0.25:
        lobe = scale_outline(generate_fractured_outline(rng, int(rng.integers(4, 7)), 0.15, 0.03), rng.uniform(1, 2.5))
        polygons.append(0.75 * rng.choice(outline) + lobe * np.exp(7j * rng.random()) * rng.uniform(0.3, 0.6))
    if is_rough and rng.random() < 0.6:
        polygons += generate_adhering_grains(rng, outline, int(rng.integers(2, 20)), rng.uniform(0.025, 0.07))
    return polygons


def _generate_flake_scars(rng: Generator, silhouette: Silhouette) -> Array:
    """Return the relative depth of the shallow, stepped scars that conchoidal fracture leaves."""
    noise = silhouette.generate_noise(rng, silhouette.radius_um * rng.uniform(0.15, 0.45))
    noise += 0.15 * silhouette.generate_noise(rng, 0.06 * silhouette.radius_um)
    levels = rng.uniform(-0.5, 1.3, 2).tolist()
    scars = sum(compute_smooth_step(noise, level, level + rng.uniform(0.15, 0.8)) for level in levels)
    return np.asarray(scars * rng.uniform(0.08, 0.3))


def _generate_wall_junctions(rng: Generator, silhouette: Silhouette) -> Array:
    """Return the relative height of the curved ribs where the walls of adjacent bubbles met."""
    junction = silhouette.sample_point(rng)
    first_angle = rng.uniform(0, 2 * math.pi)
    bubble_count = int(rng.integers(2, 4))
    distances_um = []
    for index in range(bubble_count):
        angle = first_angle + 2 * math.pi * index / bubble_count + rng.normal(0, 0.35)
        radius = rng.uniform(0.6, 2.5)
        centre = junction + radius * complex(math.cos(angle), math.sin(angle))
        distances_um.append(silhouette.compute_distance_um(centre) - radius * silhouette.um_per_unit)
    nearest_um, second_um = np.sort(distances_um, axis=0)[:2]
    width_um = silhouette.radius_um * rng.uniform(0.1, 0.5)
    return np.asarray(np.exp((nearest_um - second_um) / width_um) * rng.uniform(0.4, 1.6))


def _generate_flutes(rng: Generator, silhouette: Silhouette, slab_um: float) -> Array:
    """Return the relative height of the parallel ridges between stretched vesicles."""
    width_um = silhouette.radius_um * sample_log_uniform(rng, 0.04, 0.2)
    streaks = silhouette.generate_streaks(rng, silhouette.radius_um * rng.uniform(0.8, 4), width_um)
    streaks += rng.uniform(0, 0.4) * silhouette.generate_streaks(rng, 3 * width_um, width_um)
    return np.asarray((0.8 - np.abs(streaks)) * min(rng.uniform(0.8, 2.5) * width_um / slab_um, 0.5))


def _subtract_vesicle(rng: Generator, silhouette: Silhouette, thickness_um: Array, aspect_ratio: float) -> Array:
    radius_um = silhouette.radius_um * sample_log_uniform(rng, 0.07, 0.4) / aspect_ratio**0.5
    distance_um = silhouette.compute_distance_um(silhouette.sample_point(rng), aspect_ratio)
    cavity_um = compute_chord(radius_um - distance_um, radius_um) * rng.uniform(0.4, 1.1)
    return np.asarray(np.maximum(thickness_um - cavity_um, 0.25 * thickness_um))


def _generate_adhering_fines(rng: Generator, silhouette: Silhouette) -> Array:
    """Return clustered specks of micrometre-sized ash on the shard's faces."""
    clustering = np.exp(silhouette.generate_noise(rng, 0.3 * silhouette.radius_um) * rng.uniform(0.3, 1.2))
    area_fraction = clustering * sample_log_uniform(rng, 0.01, 0.25)
    fines = 0.7 * silhouette.generate_specks(rng, area_fraction, rng.uniform(0.3, 0.55))
    fines += 1.5 * silhouette.generate_specks(rng, 0.4 * area_fraction, rng.uniform(0.6, 1.1))
    fines *= np.exp(rng.uniform(0.1, 0.4) * silhouette.generate_noise(rng, 0.5))
    if rng.random() < 0.3:
        crack_radius_um = silhouette.radius_um * rng.uniform(0.5, 3)
        point = silhouette.sample_point(rng)
        distance_um = silhouette.compute_distance_um(point + crack_radius_um / silhouette.um_per_unit)
        extent = compute_bump(silhouette.compute_distance_um(point), silhouette.radius_um * rng.uniform(0.3, 1))
        fines += compute_bump(distance_um - crack_radius_um, max(0.4, silhouette.um_per_px)) * extent
    return np.asarray(fines)
