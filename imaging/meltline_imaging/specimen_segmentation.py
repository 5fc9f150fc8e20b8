"""Segmentation of the single grain in a microscope image for which no detector has provided a box.

The image is sampled along rays from the grain's centre. A step is one sampling position along a ray, and the outline
is the closed path with the best score that takes one step on each ray.
"""

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import rescale_image, to_rgb
from meltline_imaging.grain_segmentation import find_best_closed_path
from meltline_imaging.polygons import SUBPIXEL_BITS, SUBPIXEL_SCALE

_WORKING_SIDE_PX = 128
_RAY_COUNT = 120
_STEP_COUNT = 128
_ANGLES = np.linspace(0, 2 * np.pi, _RAY_COUNT, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_MAX_RELATIVE_RADIUS = 1.6
"""The length of each ray, in radii of the ellipse that approximates the grain."""
MAX_DARK_FIELD_LEVEL = 50
_MIN_CONTRAST = 8.0
_RELATIVE_CONTRAST = 0.3
_MIN_IMAGE_SIDE_PX = 8
_MIN_HULL_AREA_PX2 = 20

# The score of an outline: the steps averaged on each side of an edge, and the weights of the other terms
_EDGE_STEPS = 5
_BEND_COST = 0.06
_OUTSIDE_COST = 0.02
_SLOPE_GAIN = 0.5

# The thresholds of `_is_reliable`. A cut point of the outline is one on the image's border.
_MIN_EDGE_STRENGTH = 0.3
_MIN_SUPPORTED_FRACTION = 0.6
_MAX_CUT_FRACTION = 0.3
_MAX_IMAGE_FRACTION = 0.9
_MAX_REMAINDER_FRACTION = 0.2
"""The foreground that adjoins the outline and belongs to no neighbouring grain, relative to the area inside."""


def estimate_background(image: Image) -> Array:
    """Return the median colour of the image's border."""
    return np.asarray(np.median(_get_border(image), axis=0))


def find_specimen_mask(image: Image) -> Image | None:
    """Return the mask of the grain, with its pores and pale interior, or None if no closed wall is found.

    The outline is the closed path along which the grain's outermost wall turns into background. It spans the gaps
    that apertures leave in the wall, and cuts off a neighbour that touches it.
    """
    scale = min(_WORKING_SIDE_PX / max(image.shape[:2]), 1)
    contrast = _compute_contrast(to_rgb(rescale_image(image, scale)))
    foreground = np.asarray(1 - 0.5 ** (contrast**2), np.float32)
    if min(contrast.shape) < _MIN_IMAGE_SIDE_PX:
        return None
    ellipse = _locate_grain(foreground > 0.5)
    if ellipse is None:
        return None
    for _ in range(2):  # The second pass uses the ellipse of the first outline.
        outline, edges = _trace_outline(contrast, foreground, *ellipse)
        ellipse = _fit_ellipse(_fill_outline(outline, contrast.shape))
    if not _is_reliable(outline, edges, foreground > 0.5):
        return None
    return _fill_outline((outline + 0.5) / scale - 0.5, image.shape[:2])


def _get_border(image: Array) -> Array:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _compute_contrast(image: Image) -> Array:
    """Return each pixel's difference from the background, scaled so that 1 is the foreground threshold.

    In bright field only absorption counts, in the colour that absorbs most: the bright halo lies outside the wall.
    """
    pixels = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.7)
    background = estimate_background(image).astype(np.float32)
    is_dark_field = background.max() < MAX_DARK_FIELD_LEVEL
    difference = (pixels - background if is_dark_field else background - pixels).max(axis=2).clip(0)
    if is_dark_field:
        return np.asarray(difference / _MIN_CONTRAST, np.float32)
    threshold = _RELATIVE_CONTRAST * float(np.percentile(difference, 97))
    return np.asarray(difference / max(threshold, _MIN_CONTRAST), np.float32)


def _locate_grain(is_foreground: Array) -> tuple[Array, Array] | None:
    """Return an initial ellipse: that of the largest object, or a central one if that object touches the border."""
    height, width = is_foreground.shape
    closed = cv2.morphologyEx(is_foreground.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    contours, _ = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = max(map(cv2.convexHull, contours), key=cv2.contourArea, default=None)
    if hull is None or cv2.contourArea(hull) < _MIN_HULL_AREA_PX2:
        return None
    left, top, hull_width, hull_height = cv2.boundingRect(hull)
    if min(left, top) == 0 or left + hull_width == width or top + hull_height == height:
        half_size = np.array([width, height]) / 2
        return half_size - 0.5, np.diag(0.85 * half_size)
    return _fit_ellipse(_fill_outline(hull[:, 0], is_foreground.shape))


def _fit_ellipse(mask: Image) -> tuple[Array, Array]:
    """Return the centre of the ellipse with the mask's moments, and the matrix that maps the unit circle onto it."""
    moments = cv2.moments(mask)
    area = max(moments["m00"], 1)
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / area
    variances, axes = np.linalg.eigh(covariance)
    return np.array([moments["m10"], moments["m01"]]) / area, 2 * axes * np.sqrt(variances.clip(1)) @ axes.T


def _trace_outline(contrast: Array, foreground: Array, centre: Array, axes: Array) -> tuple[Array, Array]:
    """Return the outline's point on each ray from `centre`, and the strength of the edge there, up to 1."""
    radii = np.linspace(0, _MAX_RELATIVE_RADIUS, _STEP_COUNT)
    directions = _DIRECTIONS @ axes
    points = (centre + radii[None, :, None] * directions[:, None]).astype(np.float32)
    ray_foreground = cv2.remap(foreground, points, None, cv2.INTER_LINEAR)
    edges = _measure_radial_drop(ray_foreground)
    slopes = _measure_radial_drop(cv2.remap(contrast, points, None, cv2.INTER_LINEAR))
    slopes /= max(float(np.median(slopes.max(axis=1))), 1e-3)
    foreground_outside = np.cumsum(ray_foreground[:, ::-1], axis=1)[:, ::-1]
    scores = edges + _SLOPE_GAIN * np.tanh(slopes) - _OUTSIDE_COST * foreground_outside
    scores[:, : _STEP_COUNT // 8] = -10  # keeps the outline from collapsing onto the centre
    steps = find_best_closed_path(np.ascontiguousarray(scores, np.float64), _BEND_COST)
    path_radii = radii[steps]
    smoothed_radii = (np.roll(path_radii, 1) + path_radii + np.roll(path_radii, -1)) / 3
    return centre + smoothed_radii[:, None] * directions, edges[np.arange(_RAY_COUNT), steps]


def _measure_radial_drop(rays: Array) -> Array:
    """Return the mean just inside each step minus the mean just outside."""
    weights = np.r_[np.ones(_EDGE_STEPS), 0, -np.ones(_EDGE_STEPS)].astype(np.float32) / _EDGE_STEPS
    return np.asarray(cv2.filter2D(rays, -1, weights[None], borderType=cv2.BORDER_REPLICATE))


def _is_reliable(outline: Array, edges: Array, is_foreground: Array) -> bool:
    """Return whether a wall supports most of the outline, within the image, and no lobe of the grain lies outside."""
    is_cut = ((outline < 0.5) | (outline > np.array(is_foreground.shape[::-1]) - 1.5)).any(axis=1)
    mask = _fill_outline(outline, is_foreground.shape)
    _, labels = cv2.connectedComponents((is_foreground & (mask == 0)).astype(np.uint8))
    adjacent = np.unique(labels[cv2.dilate(mask, np.ones((3, 3), np.uint8)) > 0])
    lobes = np.setdiff1d(adjacent, np.append(_get_border(labels), 0))  # a neighbour reaches the image's border
    return bool(
        (edges > _MIN_EDGE_STRENGTH).mean() >= _MIN_SUPPORTED_FRACTION
        and is_cut.mean() <= _MAX_CUT_FRACTION
        and mask.mean() <= _MAX_IMAGE_FRACTION
        and np.isin(labels, lobes).sum() <= _MAX_REMAINDER_FRACTION * mask.sum()
    )


def _fill_outline(outline: Array, shape: tuple[int, ...]) -> Image:
    vertices = np.round(outline * SUBPIXEL_SCALE).astype(np.int32)
    return np.asarray(cv2.fillPoly(np.zeros(shape, np.uint8), [vertices], 1, shift=SUBPIXEL_BITS))
