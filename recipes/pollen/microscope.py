"""Image layers of optical density with a random microscope and camera, as one plane or as a fused focal stack."""

import math

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_models.detection.centre_decoding import build_views
from meltline_simulators.slides.sprite import Rng, sample_log_uniform

LAYER_COUNT = 3
"""In a single plane, the first layer is the sharpest and the last is the most blurred."""
_STACK_PROBABILITY = 0.35
_STACK_DEPTHS = ((0, 1, 2), (-1, 0, 1, 2), (-2, 0, 1, 3), (-1, 0, 1, 2, 4))
"""The depths of the planes of each kind of stack, in units of the distance between two layers."""
_MAX_BLUR_PX = 5.0


def render_view(rng: Rng, layers: Array, static_density: Array) -> Image:
    """Return the detector's view of `layers`. `static_density` is added to every plane without blur."""
    is_stack = rng.random() < _STACK_PROBABILITY
    depths = _STACK_DEPTHS[rng.integers(len(_STACK_DEPTHS))] if is_stack else (rng.uniform(-0.3, 0.5),)
    in_focus_blur_px = sample_log_uniform(rng, 0.3, 0.9)
    blur_per_layer_px = sample_log_uniform(rng, 0.5, 2) if is_stack else sample_log_uniform(rng, 0.25, 1.2)
    fringe_gain = sample_log_uniform(rng, 0.1, 2) * rng.choice([-1, 1])
    camera = _Camera(rng, len(static_density))
    planes = []
    for depth in depths:
        density = static_density.copy()
        fringe_source = np.zeros_like(density)
        for layer_depth, layer in enumerate(layers):
            defocus = depth - layer_depth
            blurred = _blur_density(layer, min(math.hypot(in_focus_blur_px, blur_per_layer_px * defocus), _MAX_BLUR_PX))
            density += blurred
            # Refraction causes a bright fringe (the Becke line), which crosses the edge as the defocus changes sign.
            gain = max(abs(fringe_gain) * 0.5 + fringe_gain * math.tanh(defocus), -0.7)
            fringe_source = cv2.scaleAdd(blurred, gain, fringe_source)
        density += fringe_source - _blur_density(fringe_source, 1.3)
        planes.append(camera.capture_plane(rng, density))
    return build_views(planes)[0]


class _Camera:
    """A random lamp, colour cast, vignette, tone curve, sensor noise and compression."""

    def __init__(self, rng: Rng, side_px: int) -> None:
        cast = np.exp(rng.normal(0, sample_log_uniform(rng, 0.02, 0.45), 3))
        brightness = 285 - sample_log_uniform(rng, 20, 200)
        shading = rng.normal(0, sample_log_uniform(rng, 0.005, 0.12), (3, 3, 1)) + rng.normal(0, 0.01, (3, 3, 3))
        self._illumination = cv2.resize(
            (np.exp(shading) * cast / cast.max() * brightness).astype(np.float32),
            (side_px, side_px),
            interpolation=cv2.INTER_CUBIC,
        )
        if rng.random() < 0.15:
            self._illumination *= _generate_vignette(rng, side_px)[..., None]
        saturation = 0.0 if rng.random() < 0.08 else rng.uniform(0.6, 1.25)
        self._colour_matrix = saturation * np.eye(3) + (1 - saturation) / 3
        if saturation:
            self._colour_matrix += rng.normal(0, 0.05, (3, 3))
        self._stray_light = sample_log_uniform(rng, 0.005, 0.2)
        noise_sigma = sample_log_uniform(rng, 0.4, 4)
        noise = (rng.random((side_px + 16, side_px, 3), np.float32) - 0.5) * (noise_sigma * math.sqrt(12))
        self._noise = _blur_density(noise, rng.uniform(0.3, 0.9))
        self._channel_shift_px = rng.uniform(-0.7, 0.7, 2) if rng.random() < 0.25 else None
        self._jpeg_quality = int(rng.integers(45, 96)) if rng.random() < 0.35 else None

    def capture_plane(self, rng: Rng, density: Array) -> Image:
        """Return the 8-bit RGB image of `density`."""
        transmission = cv2.exp(cv2.transform(density, -self._colour_matrix))
        levels = (transmission * (1 - self._stray_light) + self._stray_light) * self._illumination
        first_row = rng.integers(16)
        plane = cv2.add(levels, self._noise[first_row : first_row + len(levels)], dtype=cv2.CV_8U)
        if self._channel_shift_px is not None:
            for channel, sign in ((0, 1), (2, -1)):
                transform = np.column_stack([np.eye(2), sign * self._channel_shift_px])
                plane[..., channel] = cv2.warpAffine(
                    plane[..., channel], transform, plane.shape[:2], borderMode=cv2.BORDER_REPLICATE
                )
        if self._jpeg_quality:
            _, content = cv2.imencode(".jpg", plane[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, self._jpeg_quality])
            return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR_RGB))
        return np.asarray(plane)


def _generate_vignette(rng: Rng, side_px: int) -> Array:
    """Return the gain across the rim of the illuminated circle, which passes through a corner of the field."""
    radius_px = side_px * rng.uniform(0.7, 2.5)
    angle = rng.uniform(0, 2 * math.pi)
    centre_distance_px = radius_px - side_px * rng.uniform(0.35, 0.6)
    offsets_px = np.arange(side_px, dtype=np.float32) - side_px / 2
    distance_px = np.hypot(
        offsets_px - centre_distance_px * math.cos(angle), offsets_px[:, None] - centre_distance_px * math.sin(angle)
    )
    outside_fraction = 0.5 + 0.5 * np.tanh((distance_px - radius_px) / sample_log_uniform(rng, 4, 80))
    return np.asarray(1 - rng.uniform(0.2, 0.8) * outside_fraction, np.float32)


def _blur_density(density: Array, sigma_px: float) -> Array:
    kernel_side_px = 2 * math.ceil(2.3 * sigma_px) + 1
    return cv2.GaussianBlur(density, (kernel_side_px, kernel_side_px), sigma_px)
