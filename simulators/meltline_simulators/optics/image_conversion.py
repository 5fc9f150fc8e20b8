"""Convert a real grey image into a phase object, so that real structure passes through the simulated optics."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.phase_object import PhaseObject, check_diameter, compute_equivalent_diameter
from meltline_simulators.optics.random_fields import sample_log_uniform
from meltline_simulators.optics.silhouette import MAX_GRID_AREA_PX

_MIN_SIDE_PX = 4
# A negative optical depth keeps the bright spots where the real object focused the light.
_MIN_OPTICAL_DEPTH = -0.4


def create_particle_from_image(
    image: Array, diameter_um: float, rng: Generator, is_dark_field: bool = False, mask: Array | None = None
) -> PhaseObject:
    """Return an object whose absorption and optical path follow the contrast of the 2-D grey `image`.

    The median of the image's border is the background. Matter is darker than that, or brighter if `is_dark_field`.
    `mask` marks the object's pixels, and is found by thresholding if it is None. The object is scaled to `diameter_um`.
    One image does not determine the phase, so the optical path is a random multiple of the contrast.
    """
    check_diameter(diameter_um)
    if image.ndim != 2 or min(image.shape) < _MIN_SIDE_PX or not np.isfinite(image).all():
        raise ValueError(
            f"image must be 2-D and finite, with sides of at least {_MIN_SIDE_PX}; its shape is {image.shape}"
        )
    if mask is not None and mask.shape != image.shape:
        raise ValueError(f"mask must have the image's shape {image.shape}, not {mask.shape}")
    levels = image.astype(np.float32)
    background = float(np.median(np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])))
    optical_depth: Array
    if is_dark_field:
        contrast = (levels - background) / max(float(levels.max()) - background, 1e-6)
        optical_depth = contrast * sample_log_uniform(rng, 0.7, 2.5)
    else:
        contrast = (background - levels) / max(background, 1e-6)
        transmittance = 1 - contrast
        # The image's own stray light is removed, because the microscope adds some.
        stray_light = 0.7 * min(max(float(transmittance.min()), 0), 0.3)
        optical_depth = -np.log(np.maximum((transmittance - stray_light) / (1 - stray_light), 0.01))
    coverage: Array = (_segment_object(contrast) if mask is None else mask > 0).astype(np.float32)
    if not coverage.any():
        raise ValueError("image must contain an object that differs from its border, or mask must mark one")

    # The feathered support keeps faint appendages, and removes the background's noise and the crop's edges.
    support = cv2.GaussianBlur(cv2.dilate(coverage, np.ones((5, 5), np.uint8)), (0, 0), 1.2)
    support[[0, -1]] = 0
    support[:, [0, -1]] = 0
    left, top, width, height = cv2.boundingRect((support + coverage > 0.01).astype(np.uint8))
    maps = np.dstack([optical_depth * support, coverage])[top : top + height, left : left + width]
    scale = math.sqrt(MAX_GRID_AREA_PX / (width * height))
    if scale < 1:
        maps = cv2.resize(maps, (math.ceil(width * scale), math.ceil(height * scale)), interpolation=cv2.INTER_AREA)
    optical_depth, coverage = cv2.split(maps)
    optical_path_um = cv2.GaussianBlur(np.maximum(optical_depth, 0), (0, 0), 0.7) * rng.uniform(0.02, 0.2)
    # An unsharp mask offsets the image's own blur, to which the microscope adds.
    detail = optical_depth - cv2.GaussianBlur(optical_depth, (0, 0), 2)
    optical_depth = np.maximum(optical_depth + rng.uniform(0.3, 1.5) * detail, _MIN_OPTICAL_DEPTH)
    um_per_px = diameter_um / compute_equivalent_diameter(float(coverage.sum()))
    return PhaseObject(optical_path_um, optical_depth, np.zeros_like(coverage), coverage, um_per_px)


def _segment_object(contrast: Array) -> Array:
    """Return the filled regions of high `contrast` that have at least a tenth of the largest region's area."""
    smoothed = cv2.GaussianBlur(contrast, (0, 0), 1)
    is_matter: Array = (smoothed > max(0.15 * float(smoothed.max()), 0.02)).astype(np.uint8)
    is_matter = cv2.morphologyEx(is_matter, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    contours, _ = cv2.findContours(is_matter, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest_area = max((cv2.contourArea(contour) for contour in contours), default=0.0)
    mask = np.zeros_like(is_matter)
    cv2.drawContours(
        mask, [contour for contour in contours if cv2.contourArea(contour) >= 0.1 * largest_area], -1, 1, -1
    )
    return mask
