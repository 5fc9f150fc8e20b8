"""Draw the debris that a pollen preparation contains: flakes, flocs, charcoal, minerals, fibres, tissue and bubbles."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from meltline_core.types import Array
from meltline_simulators.slides.sprite import (
    SPRITE_UM_PER_PX,
    Rng,
    Sprite,
    blur_image,
    draw_polyline,
    generate_arc,
    generate_rotated_grid,
    generate_smooth_noise,
    sample_log_uniform,
)

DebrisRenderer = Callable[[Rng, int], Array]
"""Takes a random generator and a side length in pixels, and returns a square map of optical density."""


class _DebrisType(NamedTuple):
    draw: DebrisRenderer
    weight: float
    """The relative frequency of the type."""
    min_size_um: float
    max_size_um: float


def draw_debris(rng: Rng, size_um: float | None = None) -> Sprite:
    """Return debris of a random type. By default its size is drawn from that type's range."""
    debris_type = _DEBRIS_TYPES[rng.choice(len(_DEBRIS_TYPES), p=_DEBRIS_PROBABILITIES)]
    size_um = size_um or sample_log_uniform(rng, debris_type.min_size_um, debris_type.max_size_um)
    side_px = int(size_um / SPRITE_UM_PER_PX) + 6
    density = debris_type.draw(rng, side_px).astype(np.float32)
    texture = generate_smooth_noise(rng, side_px, sample_log_uniform(rng, 0.8, 5))
    return Sprite(density, density * np.float32(0.2) * texture, density > 0.05)


def _generate_ragged_shape(rng: Rng, side_px: int) -> Array:
    """Return a map that is positive inside an irregular outline, and increases towards its centre."""
    u, v = generate_rotated_grid(rng, side_px)
    radius_um = side_px * SPRITE_UM_PER_PX / 2
    relative_radius = np.hypot(u, v / rng.uniform(0.35, 1)) / radius_um
    roughness = sum(
        rng.uniform(0.06, 0.2) * generate_smooth_noise(rng, side_px, radius_um / frequency) / frequency**0.3
        for frequency in (1.5, 4, 10)
    )
    return np.asarray(np.minimum(0.6 - relative_radius + roughness, 1 - relative_radius))


def _draw_ragged_shape(rng: Rng, side_px: int) -> Array:
    return np.asarray(np.clip(_generate_ragged_shape(rng, side_px) * side_px / 2, 0, 1))


def _draw_polygon(rng: Rng, side_px: int) -> Array:
    vertex_count = rng.integers(3, 8)
    angles = np.sort(rng.uniform(0, 2 * np.pi, vertex_count))
    radii = rng.uniform(0.3, 0.95, vertex_count)
    vertices = np.stack([np.cos(angles), np.sin(angles) * rng.uniform(0.3, 1)], 1) * radii[:, None]
    transform = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), side_px / 2)[:, :2]
    canvas = np.zeros((side_px, side_px), np.uint8)
    cv2.fillPoly(canvas, [(vertices @ transform + side_px / 2).astype(np.int32)], 255, cv2.LINE_AA)
    return canvas / np.float32(255)


def _draw_flake(rng: Rng, side_px: int) -> Array:
    coverage = _draw_ragged_shape(rng, side_px) if rng.random() < 0.6 else _draw_polygon(rng, side_px)
    creases = np.zeros((side_px, side_px), np.float32)
    for _ in range(rng.integers(0, 5)):
        points_px = generate_arc(rng, rng.uniform(0, side_px, (2, 2)), 0.1)
        draw_polyline(creases, points_px, density=rng.uniform(0.2, 0.8), width_um=sample_log_uniform(rng, 0.5, 3))
    edge = (coverage - blur_image(coverage, 2)).clip(0) * rng.uniform(0, 2)
    mean_density = sample_log_uniform(rng, 0.1, 1)
    texture = 1 + 0.3 * generate_smooth_noise(rng, side_px, sample_log_uniform(rng, 2, 15))
    return np.asarray(coverage * (mean_density * texture + creases) + edge)


def _draw_floc(rng: Rng, side_px: int) -> Array:
    fine_noise = generate_smooth_noise(rng, side_px, sample_log_uniform(rng, 0.8, 2.5))
    specks = np.clip(fine_noise - rng.uniform(0.3, 1.6), 0, None)
    coarse_noise = generate_smooth_noise(rng, side_px, sample_log_uniform(rng, 2, 8))
    lumps = np.clip(1 + 0.5 * coarse_noise, 0, None)
    coverage = np.clip(_generate_ragged_shape(rng, side_px) * rng.uniform(2, 8), 0, 1)
    return np.asarray(coverage * (0.5 * lumps + rng.uniform(0, 2) * specks))


def _draw_charcoal(rng: Rng, side_px: int) -> Array:
    return _draw_polygon(rng, side_px) * sample_log_uniform(rng, 2, 9)


def _draw_mineral(rng: Rng, side_px: int) -> Array:
    coverage = _draw_polygon(rng, side_px)
    edge = np.abs(coverage - blur_image(coverage, sample_log_uniform(rng, 1, 3)))
    texture = (1 + 0.5 * generate_smooth_noise(rng, side_px, 4)).clip(0)
    return np.asarray(edge * 3 * texture)


def _draw_fibre(rng: Rng, side_px: int) -> Array:
    canvas = np.zeros((side_px, side_px), np.float32)
    width_um = sample_log_uniform(rng, 0.6, 7)
    points_px = generate_arc(rng, rng.uniform(0.1 * side_px, 0.9 * side_px, (2, 2)), 0.25).clip(8, side_px - 8)
    draw_polyline(canvas, points_px, 0.8, width_um)
    draw_polyline(canvas, points_px, -rng.uniform(0, 0.7), width_um * 0.6)
    return canvas


def _draw_tissue(rng: Rng, side_px: int) -> Array:
    u, v = generate_rotated_grid(rng, side_px)
    cell_um = sample_log_uniform(rng, 5, 22)
    warp = generate_smooth_noise(rng, side_px, 15)
    row = (v + 1.5 * warp) / cell_um
    column = (u + 2 * warp.T) / (cell_um * sample_log_uniform(rng, 1, 5)) + np.floor(row) * 0.37
    walls = np.maximum(_draw_cell_walls(rng, row + 0.5), _draw_cell_walls(rng, column))
    coverage = _draw_ragged_shape(rng, side_px)
    return np.asarray(coverage * (rng.uniform(0.1, 0.5) + 0.6 * walls))


def _draw_cell_walls(rng: Rng, cell_coordinate: Array) -> Array:
    return np.asarray(np.exp(-(((cell_coordinate % 1 - 0.5) / rng.uniform(0.04, 0.12)) ** 2)))


def _draw_bubble(rng: Rng, side_px: int) -> Array:
    relative_radius = np.hypot(*generate_rotated_grid(rng, side_px)) / (side_px * SPRITE_UM_PER_PX * 0.45)
    coverage = np.clip((1 - relative_radius) * side_px / 2, 0, 1)
    rim_density = sample_log_uniform(rng, 3, 9)
    return np.asarray(coverage * rim_density * relative_radius ** sample_log_uniform(rng, 3, 14))


_DEBRIS_TYPES = (
    _DebrisType(_draw_flake, weight=30, min_size_um=6, max_size_um=90),
    _DebrisType(_draw_floc, weight=30, min_size_um=8, max_size_um=130),
    _DebrisType(_draw_charcoal, weight=12, min_size_um=3, max_size_um=45),
    _DebrisType(_draw_mineral, weight=10, min_size_um=4, max_size_um=40),
    _DebrisType(_draw_fibre, weight=10, min_size_um=20, max_size_um=140),
    _DebrisType(_draw_tissue, weight=5, min_size_um=35, max_size_um=170),
    _DebrisType(_draw_bubble, weight=1.5, min_size_um=8, max_size_um=80),
)
_DEBRIS_WEIGHTS = np.array([debris_type.weight for debris_type in _DEBRIS_TYPES])
_DEBRIS_PROBABILITIES = _DEBRIS_WEIGHTS / _DEBRIS_WEIGHTS.sum()
