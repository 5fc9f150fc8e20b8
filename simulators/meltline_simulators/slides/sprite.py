"""The optical density map of one object on a slide, and the drawing primitives that generate such maps."""

from dataclasses import dataclass

import cv2
import numpy as np

from meltline_core.types import Array

Rng = np.random.Generator
SPRITE_UM_PER_PX = 0.4


@dataclass(frozen=True)
class Sprite:
    """One object as square maps at `SPRITE_UM_PER_PX`."""

    equator_density: Array
    """The optical density that is in focus at the object's centre depth."""
    surface_density: Array
    """The optical density that is in focus at the surface facing the lens."""
    mask: Array
    """True inside the object's ground-truth outline."""


def sample_log_uniform(rng: Rng, low: float, high: float) -> float:
    """Return a random value between `low` and `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blur_image(image: Array, sigma_px: float) -> Array:
    """Return `image` after a Gaussian blur, taking pixels outside it as zero."""
    return cv2.GaussianBlur(image, (0, 0), max(sigma_px, 0.3), borderType=cv2.BORDER_CONSTANT)


def generate_smooth_noise(rng: Rng, side_px: int, scale_um: float) -> Array:
    """Return a square noise map with features of about `scale_um` and a standard deviation near 1."""
    node_count = max(round(side_px * SPRITE_UM_PER_PX / scale_um), 2) + 1
    return cv2.resize(
        rng.standard_normal((node_count, node_count), np.float32), (side_px, side_px), interpolation=cv2.INTER_CUBIC
    )


def generate_rotated_grid(rng: Rng, side_px: int) -> tuple[Array, Array]:
    """Return each pixel's (u, v) coordinates in µm from the centre, along randomly rotated axes."""
    offsets_um = (np.arange(side_px, dtype=np.float32) - (side_px - 1) / 2) * SPRITE_UM_PER_PX
    angle = rng.uniform(0, 2 * np.pi)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    return cos * offsets_um + sin * offsets_um[:, None], cos * offsets_um[:, None] - sin * offsets_um


def draw_polyline(canvas: Array, points_px: Array, density: float, width_um: float) -> None:
    """Add an anti-aliased line of optical `density` to `canvas`, in place."""
    line = np.zeros(canvas.shape, np.uint8)
    width_px = max(round(width_um / SPRITE_UM_PER_PX), 1)
    cv2.polylines(line, [points_px.round().astype(np.int32)], False, 255, width_px, cv2.LINE_AA)
    canvas += line * np.float32(density / 255)


def generate_arc(rng: Rng, end_points: Array, curvature_sigma: float) -> Array:
    """Return 12 points, shape (12, 2), on a randomly curved arc between the two `end_points`."""
    start, end = end_points
    progress = np.linspace(0, 1, 12)[:, None]
    normal_offset = (end - start)[::-1] * (1, -1) * rng.normal(0, curvature_sigma)
    return np.asarray(start + (end - start) * progress + normal_offset * np.sin(np.pi * progress))
