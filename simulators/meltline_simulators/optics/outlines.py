"""Random closed polygons, as complex vertices x + iy with a radius of about 1."""

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array

ANGLES = np.linspace(-np.pi, np.pi, 192, endpoint=False)
UNIT_CIRCLE = np.exp(1j * ANGLES)


def scale_outline(outline: Array, aspect_ratio: float) -> Array:
    """Return `outline` with its x axis `aspect_ratio` times as long relative to its y axis, and the same area."""
    factor = aspect_ratio**0.5
    return np.asarray(outline.real * factor + 1j * outline.imag / factor)


def generate_periodic_noise(rng: Generator, sample_count: int, exponent: float, lowest_order: int = 2) -> Array:
    """Return a periodic signal of unit variance whose harmonics decay as the order to the power of -`exponent`."""
    orders = np.arange(sample_count // 2 + 1)
    amplitudes = np.where(orders >= lowest_order, np.maximum(orders, 1.0) ** -exponent, 0)
    signal = np.fft.irfft(amplitudes * (rng.normal(size=len(orders)) + 1j * rng.normal(size=len(orders))), sample_count)
    return np.asarray(signal / signal.std())


def generate_blob(rng: Generator, roughness: float, exponent: float = 2.0) -> Array:
    """Return a circle whose log radius has the standard deviation `roughness`. A low `exponent` makes it ragged."""
    return np.asarray(UNIT_CIRCLE * np.exp(roughness * generate_periodic_noise(rng, len(ANGLES), exponent)))


def generate_superellipse(exponent: float) -> Array:
    """Return a rhombus for an `exponent` of 1, a circle for 2, and a rounded square for larger values."""
    return np.asarray(
        UNIT_CIRCLE / (np.abs(np.cos(ANGLES)) ** exponent + np.abs(np.sin(ANGLES)) ** exponent) ** (1 / exponent)
    )


def generate_fractured_outline(rng: Generator, corner_count: int, concavity: float, roughness: float) -> Array:
    """Return a polygon with sharp corners, chipped sides and circular arcs where it broke through bubbles.

    `concavity` is the probability that a side is such an arc, and `roughness` the chips' depth.
    """
    angles = (np.arange(corner_count) + rng.uniform(-0.4, 0.4, corner_count)) * 2 * np.pi / corner_count
    corners = np.exp(1j * angles + rng.normal(0, rng.uniform(0.08, 0.28), corner_count))[:, None]
    sides = np.roll(corners, -1) - corners
    fraction = np.linspace(0, 1, 192 // corner_count, endpoint=False)
    is_concave = rng.random((corner_count, 1)) < concavity
    sagitta = np.where(
        is_concave, rng.uniform(0.05, 0.25, is_concave.shape), rng.normal(-0.02, 0.035, is_concave.shape)
    )
    # An arc that reached the centre would make the polygon intersect itself.
    sagitta = np.minimum(sagitta, 0.55 * np.abs(corners + sides / 2) / np.abs(sides))
    outline = corners + sides * (fraction + 4j * sagitta * fraction * (1 - fraction))
    chips = generate_periodic_noise(rng, outline.size, rng.uniform(0.9, 1.6), 5).reshape(outline.shape)
    side_roughness = roughness * np.where(is_concave, 0.3, rng.uniform(0.1, 1.8, is_concave.shape))
    return np.asarray((outline + 1j * sides / np.abs(sides) * chips * side_roughness).ravel())


def smooth_outline(outline: Array, window_size: int) -> Array:
    """Return the moving average of `outline` over `window_size` vertices, which rounds its corners."""
    wrapped = np.concatenate([outline, outline[: window_size - 1]])
    return np.convolve(wrapped, np.full(window_size, 1 / window_size), mode="valid")


def generate_adhering_grains(rng: Generator, outline: Array, grain_count: int, radius: float) -> list[Array]:
    """Return `grain_count` small polygons of about `radius`, centred on `outline` and clustered along it."""
    indices = rng.normal(rng.uniform(0, len(outline)), len(outline) * rng.uniform(0.08, 0.5), grain_count).astype(int)
    corners = UNIT_CIRCLE[::24] * rng.lognormal(0, 0.2, (grain_count, 8)) * rng.lognormal(0, 0.35, (grain_count, 1))
    return list(outline[indices % len(outline), None] + radius * corners)


def generate_curve(rng: Generator, length: float, bend_radians: float, point_count: int = 48) -> Array:
    """Return an open curve that starts at 0 and runs along x. Its direction varies by about `bend_radians`."""
    tangent_angles = bend_radians * generate_periodic_noise(rng, 2 * point_count, 1.8, 1)[:point_count]
    steps = np.exp(1j * (tangent_angles - tangent_angles.mean())) * length / point_count
    return np.asarray(np.cumsum(steps) - steps[0])


def build_ribbon(curve: Array, half_width: Array | float) -> Array:
    """Return the polygon that extends `half_width` to each side of `curve`."""
    tangent = np.gradient(curve)
    offset = 1j * tangent / np.abs(tangent) * half_width
    return np.concatenate([curve + offset, (curve - offset)[::-1]])


def trace_outline(mask: Array) -> Array:
    """Return the smoothed outer contour of the largest region of the 2-D `mask`, with its long axis along x."""
    if mask.ndim != 2:
        raise ValueError(f"outline must be a 2-D mask, not an array of shape {mask.shape}")
    is_inside = (mask > float(mask.max(initial=0)) / 2).astype(np.uint8)
    contours, _ = cv2.findContours(is_inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = max(contours, key=cv2.contourArea, default=None)
    if contour is None or cv2.contourArea(contour) < 4:
        raise ValueError("outline must contain a region of at least 3 × 3 pixels")
    points = contour[:, 0, 0] + 1j * contour[:, 0, 1]
    points = smooth_outline(points, 3) - points.mean()
    points *= np.exp(-0.5j * np.angle(np.sum(points**2)))
    return np.asarray(points / np.abs(points).mean())
