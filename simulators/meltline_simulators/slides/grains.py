"""Draw pollen grains and spores. The named taxa are schematic, and suitable only for testing counts.

Each grain is drawn as a `Sprite`, a set of optical density maps. `u` and `v` are each pixel's coordinates in µm along
the grain's own axes, and `inside_um` is its distance from the outline, positive inside.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from meltline_core.types import Array
from meltline_simulators.slides.sprite import (
    SPRITE_UM_PER_PX,
    Rng,
    Sprite,
    draw_polyline,
    generate_arc,
    generate_rotated_grid,
    generate_smooth_noise,
    sample_log_uniform,
)

Ornament = Literal["smooth", "grainy", "net", "spines"]
_ORNAMENTS: tuple[Ornament, ...] = ("smooth", "smooth", "smooth", "grainy", "grainy", "grainy", "net", "net", "spines")


@dataclass(frozen=True)
class GrainMorphology:
    """The size, outline, wall and surface features of one grain."""

    diameter_um: float
    aspect_ratio: float = 1.0
    corner_count: int = 3
    angularity: float = 0.0
    """The amplitude of the outline's `corner_count` lobes, as a fraction of the radius."""
    wall_um: float = 1.2
    interior_density: float = 0.3
    """The optical density of the interior, relative to that of the wall."""
    ornament: Ornament = "smooth"
    mesh_um: float = 2.0
    """The feature size of the surface pattern, `ornament`."""
    pore_count: int = 0
    furrow_count: int = 0
    has_scar: bool = False
    """Whether it has the three-rayed (trilete) scar of a spore."""
    has_sacs: bool = False
    """Whether it is saccate: it has two air sacs, as pine pollen does."""
    crumpling: float = 0.02
    """The amplitude of the outline's random deformation, as a fraction of the radius."""
    fold_count: int = 0


class _Ellipse(NamedTuple):
    """One part of a saccate grain, in units of the grain's radius."""

    x: float
    y: float
    x_radius: float
    y_radius: float
    ornament: Ornament


MORPHOLOGY_BY_TAXON = {
    "Alnus": GrainMorphology(26, corner_count=5, angularity=0.07, wall_um=1.8, pore_count=5),
    "Asteraceae": GrainMorphology(28, wall_um=2.5, interior_density=0.5, ornament="spines"),
    "Betula": GrainMorphology(23, angularity=0.09, wall_um=1.5, pore_count=3),
    "Lycopodium": GrainMorphology(
        34, angularity=0.06, interior_density=0.45, ornament="net", mesh_um=3.5, has_scar=True
    ),
    "Pinus": GrainMorphology(62, interior_density=0.4, has_sacs=True),
    "Poaceae": GrainMorphology(36, aspect_ratio=0.9, wall_um=0.9, interior_density=0.2, fold_count=1),
    "Quercus": GrainMorphology(30, aspect_ratio=0.7, ornament="grainy", interior_density=0.4, furrow_count=2),
    "Urtica": GrainMorphology(13, wall_um=0.7, interior_density=0.25, pore_count=3),
}
MARKER_TAXON = "Lycopodium"
"""The spores that a lab adds to a sample in a known number, to derive the pollen concentration."""


def generate_taxon_morphology(rng: Rng, taxon: str) -> GrainMorphology:
    """Return the morphology of `taxon`, with its diameter varied by up to 10 %."""
    morphology = MORPHOLOGY_BY_TAXON[taxon]
    return replace(morphology, diameter_um=morphology.diameter_um * sample_log_uniform(rng, 0.9, 1.1))


def generate_random_morphology(rng: Rng) -> GrainMorphology:
    """Return a random morphology that belongs to no named taxon."""
    diameter_um = float(np.clip(rng.lognormal(np.log(25), 0.5), 9, 95))
    corner_count = int(rng.choice([3, 3, 3, 4, 5, 6]))
    aspect_ratio = 1.0 if rng.random() < 0.35 else rng.uniform(0.55, 1)
    angularity = rng.uniform(0, 1.3 / corner_count**2)
    is_angular = rng.random() < 0.45
    return GrainMorphology(
        diameter_um,
        aspect_ratio=aspect_ratio,
        corner_count=corner_count,
        angularity=angularity if is_angular else 0.0,
        wall_um=sample_log_uniform(rng, 0.5, 1 + diameter_um / 14),
        interior_density=sample_log_uniform(rng, 0.1, 1.3),
        ornament=_ORNAMENTS[rng.integers(len(_ORNAMENTS))],
        mesh_um=sample_log_uniform(rng, 1, 1.5 + diameter_um / 12),
        pore_count=corner_count if rng.random() < 0.4 else 0,
        furrow_count=int(rng.choice([0, 0, 0, 1, 2, 3])),
        has_scar=rng.random() < 0.1,
        has_sacs=diameter_um > 35 and rng.random() < 0.3,
        crumpling=sample_log_uniform(rng, 0.005, 0.06),
        fold_count=int(rng.choice([0, 0, 0, 1, 1, 2, 4])),
    )


def draw_grain(rng: Rng, morphology: GrainMorphology) -> Sprite:
    """Return a sprite of one grain at a random orientation."""
    radius_um = morphology.diameter_um / 2
    side_px = int(2.8 * radius_um / SPRITE_UM_PER_PX) + 8
    u, v = generate_rotated_grid(rng, side_px)
    if morphology.has_sacs:
        return _draw_saccate_grain(rng, morphology, u, v)
    angle = np.arctan2(v / morphology.aspect_ratio, u)
    crumpling = morphology.crumpling * generate_smooth_noise(rng, side_px, radius_um * 0.8)
    outline_radius = 1 + morphology.angularity * np.cos(morphology.corner_count * angle) + crumpling
    relative_radius = np.hypot(u, v / morphology.aspect_ratio) / radius_um
    # The distance from the outline, positive inside it.
    inside_um = (outline_radius - relative_radius) * radius_um * morphology.aspect_ratio**0.5
    mask = inside_um > 0
    if morphology.ornament == "spines":
        triangle_wave = np.abs((angle * round(rng.uniform(12, 26)) / (2 * np.pi)) % 1 - 0.5) * 2
        spines_um = np.maximum(triangle_wave - 0.3, 0) * radius_um * rng.uniform(0.12, 0.3)
        inside_um = np.where(inside_um < 0.5, inside_um + spines_um, inside_um)
    elif morphology.ornament == "net":
        inside_um = inside_um + 0.15 * morphology.mesh_um * generate_smooth_noise(rng, side_px, morphology.mesh_um)
    coverage = np.clip(inside_um / SPRITE_UM_PER_PX + 0.5, 0, 1)
    wall = _draw_wall(rng, morphology, inside_um, angle)
    surface = _draw_ornament(rng, morphology, side_px) + _draw_surface_lines(rng, morphology, u, v)
    texture = rng.uniform(0, 0.25) * generate_smooth_noise(rng, side_px, sample_log_uniform(rng, 1.5, radius_um))
    interior = morphology.interior_density * (1 + texture)
    return Sprite(((wall + interior) * coverage).astype(np.float32), (surface * coverage).astype(np.float32), mask)


def _draw_wall(rng: Rng, morphology: GrainMorphology, inside_um: Array, angle: Array) -> Array:
    radius_um = morphology.diameter_um / 2
    texture = rng.uniform(0, 0.3) * generate_smooth_noise(rng, len(inside_um), radius_um * 0.6)
    wall = _compute_wall_density(inside_um, morphology.wall_um) * (1 + texture)
    has_pale_middle_layer = rng.random() < 0.4
    if has_pale_middle_layer:
        wall *= 1 - 0.7 * np.exp(-(((inside_um - morphology.wall_um * 0.6) / (morphology.wall_um * 0.3)) ** 2))
    if morphology.pore_count:
        pore_phase = np.abs((angle * morphology.pore_count / (2 * np.pi) + 0.5) % 1 - 0.5)
        pore_distance_um = pore_phase * 2 * np.pi / morphology.pore_count * radius_um
        pore_width_um = radius_um * rng.uniform(0.08, 0.14)
        annulus = np.exp(-(pore_distance_um**2 + (inside_um - pore_width_um) ** 2) / (2.2 * pore_width_um) ** 2)
        wall = (wall + rng.uniform(0.3, 1) * annulus) * (1 - 0.9 * np.exp(-((pore_distance_um / pore_width_um) ** 2)))
    return np.asarray(wall)


def _compute_wall_density(inside_um: Array, wall_um: float) -> Array:
    """Return the wall's optical density, which peaks at the outline, where light crosses the wall tangentially."""
    return np.asarray(np.minimum(1, wall_um / np.maximum(inside_um, 1e-3)) ** 2.5)


def _draw_ornament(rng: Rng, morphology: GrainMorphology, side_px: int) -> Array:
    texture = generate_smooth_noise(rng, side_px, morphology.mesh_um)
    strength = rng.uniform(0.3, 0.8)
    if morphology.ornament == "net":
        return np.asarray(strength * np.exp(-((texture / 0.35) ** 2)))
    if morphology.ornament == "spines":
        return np.asarray(strength * np.clip(texture - 0.7, 0, 1))
    return np.asarray(strength * texture * (0.3 if morphology.ornament == "grainy" else 0.04))


def _draw_surface_lines(rng: Rng, morphology: GrainMorphology, u: Array, v: Array) -> Array:
    """Draw furrows, the trilete scar of a spore, and the folds of a collapsed wall."""
    radius_um = morphology.diameter_um / 2
    lines = np.zeros(u.shape, np.float32)
    taper = np.clip(1 - (u / (0.9 * radius_um)) ** 2, 0, 1)
    for offset_um in np.linspace(-1, 1, morphology.furrow_count + 2)[1:-1] * radius_um * morphology.aspect_ratio:
        furrow_v = (offset_um + rng.normal(0, 0.05 * radius_um)) * taper**0.5
        distance = (v - furrow_v) / (radius_um * rng.uniform(0.04, 0.09))
        lines += rng.uniform(0.3, 0.8) * taper * (distance**2 - 0.4) * np.exp(-(distance**2) / 2)
    centre_px = np.full(2, len(u) / 2)
    radius_px = radius_um / SPRITE_UM_PER_PX

    def compute_point(angle: float, relative_radius: float) -> Array:
        return np.asarray(centre_px + relative_radius * radius_px * np.array([np.cos(angle), np.sin(angle)]))

    scar_angle = rng.uniform(0, 7)
    if morphology.has_scar:
        for ray_index in range(3):
            draw_polyline(lines, np.stack([centre_px, compute_point(scar_angle + ray_index * 2.1, 0.75)]), 0.5, 0.9)
    for start_angle in rng.uniform(0, 7, morphology.fold_count):
        end_angle = start_angle + rng.uniform(1.3, 3.1)
        fold = generate_arc(rng, np.stack([compute_point(start_angle, 0.95), compute_point(end_angle, 0.95)]), 0.12)
        draw_polyline(lines, fold, rng.uniform(0.2, 0.7), sample_log_uniform(rng, 0.5, 0.6 + radius_um / 6))
    return lines


def _draw_saccate_grain(rng: Rng, morphology: GrainMorphology, u: Array, v: Array) -> Sprite:
    """Draw three ellipses: the corpus and two air sacs."""
    radius_um = morphology.diameter_um / 2
    equator = np.zeros(u.shape, np.float32)
    surface = np.zeros(u.shape, np.float32)
    mask = np.zeros(u.shape, bool)
    sac_x = rng.uniform(0.35, 0.58)
    sac_y = rng.uniform(0, 0.4) / 2
    ellipses = [_Ellipse(0, -sac_y, 0.72, 0.55, "grainy")]
    for sign in (-1, 1):
        ellipses.append(_Ellipse(sign * sac_x, sac_y, rng.uniform(0.38, 0.48), rng.uniform(0.45, 0.6), "net"))
    for x, y, x_radius, y_radius, ornament in ellipses:
        inside_um = (1 - np.hypot((u / radius_um - x) / x_radius, (v / radius_um - y) / y_radius)) * radius_um * 0.5
        coverage = np.clip(inside_um / SPRITE_UM_PER_PX + 0.5, 0, 1)
        equator += coverage * (
            0.7 * _compute_wall_density(inside_um, morphology.wall_um) + 0.6 * morphology.interior_density
        )
        surface += coverage * _draw_ornament(rng, replace(morphology, ornament=ornament), len(u)) * 0.6
        mask |= inside_um > 0
    return Sprite(equator, surface, mask)
