"""Random numbers, random float32 maps and the elementary profiles from which particles are built."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array


def sample_log_uniform(rng: Generator, minimum: float, maximum: float) -> float:
    """Return a number between `minimum` and `maximum` whose logarithm is uniform."""
    return math.exp(rng.uniform(math.log(minimum), math.log(maximum)))


def generate_noise(rng: Generator, shape: tuple[int, ...], scale_px: float) -> Array:
    """Return Gaussian noise of unit variance: white noise blurred with a standard deviation of `scale_px`."""
    scale_px = min(max(scale_px, 0.6), max(shape))
    step_px = max(scale_px, 1.0)
    sigma = scale_px / step_px
    coarse_shape = (math.ceil(shape[0] / step_px) + 5, math.ceil(shape[1] / step_px) + 5)
    noise = cv2.GaussianBlur(rng.standard_normal(coarse_shape, np.float32), (0, 0), sigma)[2:-2, 2:-2]
    noise = noise * (2 * math.sqrt(math.pi) * sigma)
    if step_px > 1:
        noise = cv2.resize(noise, None, fx=step_px, fy=step_px, interpolation=cv2.INTER_CUBIC)
    return np.asarray(noise[: shape[0], : shape[1]])


def sample_warped_noise(rng: Generator, x: Array, y: Array) -> Array:
    """Return unit-variance noise at the float32 coordinates `x` and `y`, in units of its correlation length."""
    table = generate_noise(rng, (96, 96), 2.0)
    return cv2.remap(table, 2 * x + 48, 2 * y + 48, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def generate_specks(rng: Generator, shape: tuple[int, ...], density: Array | float, radius_px: float) -> Array:
    """Return Gaussian spots with peaks of about 1. `density` is the probability of a spot's centre in each pixel."""
    draws = rng.random(shape, np.float32)
    impulses = np.where(draws < density, 0.5 + draws / (density + 1e-9), 0)
    sigma = max(0.7 * radius_px, 0.5)
    return np.asarray(cv2.GaussianBlur(impulses.astype(np.float32), (0, 0), sigma) * (2 * math.pi * sigma**2))


def compute_gradient_magnitude(values: Array) -> Array:
    """Return the change of the float32 map `values` per pixel, by central differences."""
    gradient_x = cv2.Sobel(values, cv2.CV_32F, 1, 0, ksize=1, scale=0.5)
    gradient_y = cv2.Sobel(values, cv2.CV_32F, 0, 1, ksize=1, scale=0.5)
    return np.asarray(np.sqrt(gradient_x * gradient_x + gradient_y * gradient_y))


def compute_smooth_step(values: Array, start: float, stop: float) -> Array:
    """Return 0 where `values` is at or before `start`, 1 at or beyond `stop`, and a cubic between them."""
    fraction = ((values - start) / (stop - start)).clip(0, 1)
    return np.asarray(fraction * fraction * (3 - 2 * fraction))


def compute_bump(distance: Array, width: float) -> Array:
    """Return a Gaussian of `distance` that is 1 at zero and 1/e at `width`."""
    return np.asarray(np.exp(-np.minimum(np.square(distance / width), 30)))


def compute_chord(depth: Array, radius: float) -> Array:
    """Return the thickness of a sphere or cylinder of `radius`, at the distance `depth` inside its outline."""
    depth = depth.clip(0, radius)
    return np.asarray(2 * np.sqrt(depth * (2 * radius - depth)))
