"""Re-image a particle's crop as another instrument might: another scale, focus, lamp, camera and compression.

Rendered and real images get the same treatment, so that a network cannot tell them apart by noise or sharpness.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.preprocessing.aligned import compute_border_median

CLUTTER_PROBABILITY = 0.15
"""The fraction of training crops that should get `clutter`."""

_MIN_SIDE_PX = 6
_MAX_LOG_ASPECT_CHANGE = 0.12
_MAX_TRIMMED_FRACTION = 0.07
_FRAME_CUT_PROBABILITY = 0.08
"""How often a trimmed crop loses much of one side, as a particle at the edge of the frame does."""
_MAX_PADDING_PX = 8
_MAX_CLUTTER_MARGIN = 0.18
_MAX_LOG_GAMMA = 0.55
_MAX_BLUR_SIGMA_PX = 1.3
_MAX_RELATIVE_BLUR_SIGMA = 0.016
_MAX_SHARPENING = 1.2
_MAX_SHADING = 0.05
_MAX_NOISE_STD = 0.025
_BACKGROUND_LEVEL_RANGE = (85, 250)
_JPEG_QUALITY_RANGE = (45, 96)


@dataclass(frozen=True)
class CropAugmenter:
    """Random changes to crops that preserve the particle's class."""

    rng: np.random.Generator

    def __call__(self, image: Image, scale: float = 1.0, clutter: Image | None = None) -> Image:
        """Return a greyscale variant of `image`, magnified about `scale` times, with part of `clutter` around it."""
        transmittance = self._change_framing(self._resample_crop(self._compute_transmittance(image), scale))
        if clutter is not None:
            transmittance = self._add_clutter(transmittance, self._compute_transmittance(clutter))
        transmittance = self._change_focus(transmittance)
        gamma = float(np.exp(self._sample_symmetric(_MAX_LOG_GAMMA)))
        return self._capture_image(cv2.pow(np.maximum(transmittance, 0), gamma))

    def _sample_symmetric(self, half_width: float) -> float:
        return float(self.rng.uniform(-half_width, half_width))

    def _compute_transmittance(self, image: Image) -> Array:
        """Return the levels relative to the background. A colour image's channels get random weights."""
        if image.ndim == 3:
            image = np.asarray(cv2.transform(image, self.rng.dirichlet((2, 2, 2))[None].astype(np.float32)), np.uint8)
        return image.astype(np.float32) / compute_border_median(image)

    def _resample_crop(self, transmittance: Array, scale: float) -> Array:
        """Scale with a slight change of aspect, and rotate half of the crops by any angle."""
        aspect = np.exp(self._sample_symmetric(_MAX_LOG_ASPECT_CHANGE / 2))
        height = max(round(transmittance.shape[0] * scale * aspect), _MIN_SIDE_PX)
        width = max(round(transmittance.shape[1] * scale / aspect), _MIN_SIDE_PX)
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        scaled = cv2.resize(transmittance, (width, height), interpolation=interpolation)
        if self.rng.random() < 0.5:
            return scaled
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), self.rng.uniform(0, 360), 1)
        rotated_size = np.ceil(np.abs(transform[:, :2]) @ (width, height)).astype(int)
        transform[:, 2] += (rotated_size - (width, height)) / 2
        return cv2.warpAffine(scaled, transform, rotated_size.tolist(), flags=cv2.INTER_CUBIC, borderValue=(1,))

    def _change_framing(self, transmittance: Array) -> Array:
        """Trim or pad the edges, since instruments leave different margins around a particle."""
        if self.rng.random() < 0.5:
            top, bottom, left, right = self.rng.integers(_MAX_PADDING_PX, size=4).tolist()
            return cv2.copyMakeBorder(transmittance, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(1,))
        height, width = transmittance.shape
        fractions = self.rng.uniform(0, _MAX_TRIMMED_FRACTION, 4)
        if self.rng.random() < _FRAME_CUT_PROBABILITY:
            fractions[self.rng.integers(4)] = self.rng.uniform(0.15, 0.5)
        top, bottom, left, right = (fractions * (height, height, width, width)).astype(int)
        return transmittance[top : height - bottom, left : width - right]

    def _add_clutter(self, transmittance: Array, clutter: Array) -> Array:
        """Widen the margin, and add either a faint texture everywhere or a neighbour that the crop's edge cuts."""
        margin_px = int(max(transmittance.shape) * self.rng.uniform(0, _MAX_CLUTTER_MARGIN))
        transmittance = np.pad(transmittance, margin_px, constant_values=1)
        height, width = transmittance.shape
        clutter = cv2.resize(clutter, (width, height))
        if self.rng.random() < 0.5:
            clutter = cv2.resize(
                clutter[height // 3 : height // 3 * 2 + 1, width // 3 : width // 3 * 2 + 1], (width, height)
            )
            return np.asarray(
                transmittance * (1 + self.rng.uniform(0.05, 0.3) * (clutter - clutter.mean())), np.float32
            )
        angle = self.rng.uniform(0, 2 * np.pi)
        size = self.rng.uniform(0.2, 1)
        shift = (0.4 + 0.4 * size) * np.array([np.cos(angle), np.sin(angle)]) + (1 - size) / 2
        transform = np.column_stack([size * np.eye(2), shift * (width, height)])
        return np.asarray(transmittance * cv2.warpAffine(clutter, transform, (width, height), borderValue=(1,)))

    def _change_focus(self, transmittance: Array) -> Array:
        if self.rng.random() < 0.45:
            max_sigma_px = max(_MAX_BLUR_SIGMA_PX, _MAX_RELATIVE_BLUR_SIGMA * max(transmittance.shape))
            transmittance = cv2.GaussianBlur(transmittance, (0, 0), self.rng.uniform(0.3, max_sigma_px))
        if self.rng.random() < 0.35:
            amount = self.rng.uniform(0, _MAX_SHARPENING)
            blurred = cv2.GaussianBlur(transmittance, (0, 0), self.rng.uniform(0.7, 2))
            transmittance = cv2.addWeighted(transmittance, 1 + amount, blurred, -amount, 0)
        return transmittance

    def _capture_image(self, transmittance: Array) -> Image:
        """Apply uneven lighting, camera noise, 8-bit levels and sometimes JPEG compression."""
        height, width = transmittance.shape
        shading_grid = self.rng.uniform(-1, 1, (3, 3)) * _MAX_SHADING * self.rng.random() ** 2
        lighting = cv2.resize((1 + shading_grid).astype(np.float32), (width, height))
        noise_std = _MAX_NOISE_STD * self.rng.random() ** 2
        noise = self.rng.standard_normal((height, width), np.float32) * noise_std
        levels = (transmittance * lighting + noise) * self.rng.uniform(*_BACKGROUND_LEVEL_RANGE)
        image = np.asarray((levels + 0.5).clip(0, 255), np.uint8)
        if self.rng.random() < 0.35:
            quality = int(self.rng.integers(*_JPEG_QUALITY_RANGE))
            _, encoded = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))
            image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE), np.uint8)
        return image
