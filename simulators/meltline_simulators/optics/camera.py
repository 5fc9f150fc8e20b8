"""Record a rendered particle as a FlowCam does: expose, threshold and crop."""

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.imaging import RenderedParticle


def capture_crop(
    rendered: RenderedParticle, rng: Generator, background_level: float | None = None, padding_px: int | None = None
) -> Array:
    """Return a noisy uint8 image of the thresholded particle's bounding box, with `padding_px` on each side.

    `background_level` is the grey level of the empty field. It and `padding_px` are sampled if they are None.
    The box also contains the true outline, so that a faint particle is whole.
    """
    if background_level is None:
        background_level = rng.uniform(115, 160) if rng.random() < 0.6 else rng.uniform(150, 215)
    if padding_px is None:
        padding_px = int(rng.integers(2, 9))
    is_detected = (rendered.intensity < 1 - rng.uniform(0.08, 0.2)) | rendered.mask
    left, top, width, height = cv2.boundingRect(is_detected.astype(np.uint8))
    if width == 0:
        height, width = rendered.intensity.shape
    intensity = rendered.intensity[
        max(top - padding_px, 0) : top + height + padding_px, max(left - padding_px, 0) : left + width + padding_px
    ]
    # Shot noise grows with the square root of the intensity, and read noise is constant.
    noise_level = rng.uniform(0.4, 2.0) * np.sqrt(0.2 + 0.8 * intensity)
    levels = background_level * intensity + noise_level * rng.standard_normal(intensity.shape, np.float32)
    return np.asarray(np.rint(levels).clip(0, 255).astype(np.uint8))
