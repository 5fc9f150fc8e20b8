"""Segmentation of a grain inside a detector's bounding box, by dynamic programming in polar coordinates.

A grain is a particle on a slide, such as pollen. The image is sampled along rays from the centre of the box, and a step
is one sampling position along a ray. The outline is a closed path with one step on each ray.
"""

import cv2
import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import rescale_image, to_rgb
from meltline_imaging.polygons import rasterise_outlines

_RAY_COUNT = 72
_STEP_COUNT = 40
_RADII = np.linspace(0.6, 1.3, _STEP_COUNT)
"""The sample positions on each ray, in radii of the ellipse that is inscribed in the box."""
_ANGLES = np.linspace(0, 2 * np.pi, _RAY_COUNT, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_WORKING_RADIUS_PX = 32
"""A grain with a larger mean radius is downscaled to this one before it is sampled."""
_BACKGROUND_STEP_COUNT = 4
"""The number of outermost steps of each ray from which the background colour is estimated."""
_BEND_COST = 0.04
_ELLIPSE_DEVIATION_COST = 1.5
_MAX_STEP_CHANGE = 3
"""The largest difference between the path's step indices on neighbouring rays."""


def segment_grain(crop: Image, box: Array) -> Image:
    """Return the mask inside the smooth closed path, near the ellipse of `box`, with the strongest radial edge.

    A threshold would include objects that touch the grain, and exclude the interior of a pale grain.
    """
    centre = (box[:2] + box[2:]) / 2
    semi_axes = (box[2:] - box[:2]) / 2
    scale = min(_WORKING_RADIUS_PX / float(semi_axes.mean()), 1)
    blurred = cv2.GaussianBlur(to_rgb(rescale_image(crop, scale)).astype(np.float32), (0, 0), 0.8)
    points = ((centre + _RADII[None, :, None] * _DIRECTIONS[:, None] * semi_axes) * scale - 0.5).astype(np.float32)
    rays = cv2.remap(blurred, points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    contrast = (np.median(rays[:, -_BACKGROUND_STEP_COUNT:], axis=(0, 1)) - rays).mean(axis=2)
    if contrast[:, _RADII < 1].mean() < 0:  # In dark field, grains are lighter than the background.
        contrast *= -1
    edges = -np.gradient(contrast, axis=1)
    typical_edge = np.percentile(edges.max(axis=1), 60) + 1e-6
    scores = np.tanh(edges / typical_edge) - _ELLIPSE_DEVIATION_COST * (_RADII - 1) ** 2
    radii = _RADII[find_best_closed_path(np.ascontiguousarray(scores, np.float64), _BEND_COST)]
    smoothed_radii = np.convolve(np.r_[radii[-1:], radii, radii[:1]], np.ones(3) / 3, "valid")
    outline = centre + smoothed_radii[:, None] * _DIRECTIONS * semi_axes
    return rasterise_outlines(crop.shape[:2], [outline], [1])


@compile_kernel
def find_best_closed_path(scores: Array, bend_cost: float) -> Array:
    """Return the step on each ray that maximises the sum of `scores` (rays, steps) minus a quadratic bend cost.

    The Viterbi search covers two revolutions and keeps the middle one, so that the ends of the path meet.
    """
    ray_count, step_count = scores.shape
    totals = np.zeros(step_count)
    predecessors = np.zeros((2 * ray_count, step_count), np.int64)
    for ray in range(2 * ray_count):
        previous_totals = totals.copy()
        for step in range(step_count):
            best_total = -np.inf
            for previous_step in range(max(step - _MAX_STEP_CHANGE, 0), min(step + _MAX_STEP_CHANGE + 1, step_count)):
                total = previous_totals[previous_step] - bend_cost * (previous_step - step) ** 2
                if total > best_total:
                    best_total = total
                    predecessors[ray, step] = previous_step
            totals[step] = best_total + scores[ray % ray_count, step]
    path = np.zeros(ray_count, np.int64)
    step = int(totals.argmax())
    for ray in range(2 * ray_count - 1, ray_count // 2 - 1, -1):
        path[ray % ray_count] = step
        step = predecessors[ray, step]
    return path
