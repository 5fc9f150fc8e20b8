"""Geometry of rectangles, bounding boxes, outlines and point clouds in image coordinates.

A `Rect` is one tuple of integers. `boxes` is an (n, 4) array of left, top, right and bottom. The y axis points down.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from meltline_core.types import Array, Image

Rect = tuple[int, int, int, int]
"""Left, top, right and bottom in pixels; right and bottom are exclusive."""

InclusiveRect = tuple[int, int, int, int]
"""Left, top, right and bottom in pixels, all inclusive."""

_MIN_BOX_SIDE_PX = 1e-9


def convert_points_to_um(
    points: Array, origin_px: Sequence[int], um_per_px: float | None, depths_um: Sequence[float]
) -> Array:
    """Convert (column, row, plane) `points` of a crop at `origin_px` to (x, y, z) slide coordinates in µm.

    x and y are NaN if `um_per_px` is None.
    """
    xy_um = (points[:, :2] + 0.5 + np.asarray(origin_px)) * (um_per_px or np.nan)
    return np.column_stack([xy_um, np.asarray(depths_um)[points[:, 2]]]).astype(np.float32)


def get_point_colours(points: Array, crop: Image) -> Image:
    """Return the (n, 3) RGB values of a greyscale or RGB `crop` at (column, row, plane) `points`."""
    return np.broadcast_to(np.atleast_3d(crop)[points[:, 1], points[:, 0]], (len(points), 3))


def to_box_coordinates(outline: Array, box: Array) -> Array:
    """Convert `outline` from pixels to fractions of the width and height of `box`."""
    return np.asarray((outline - box[:2]) / np.maximum(box[2:] - box[:2], _MIN_BOX_SIDE_PX))


def to_image_coordinates(relative_outline: Array | None, box: Array) -> Array:
    """Convert `relative_outline`, which must not be None, from fractions of `box` to pixels."""
    assert relative_outline is not None
    return np.asarray(box[:2] + relative_outline * (box[2:] - box[:2]))


def compute_box_centres(boxes: Array) -> Array:
    """Return the (x, y) centre of each box."""
    return np.asarray((boxes[:, :2] + boxes[:, 2:]) / 2)


def compute_box_diameters(boxes: Array) -> Array:
    """Return the geometric mean of the width and height of each box."""
    return np.asarray(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)))


def are_boxes_centred_in(boxes: Array, rect: Iterable[float]) -> Array:
    """Return a mask of the boxes whose centre lies in `rect`, excluding its right and bottom edges."""
    bounds = np.array(list(rect))
    centres = compute_box_centres(boxes)
    return np.asarray(((centres >= bounds[:2]) & (centres < bounds[2:])).all(axis=1))


def expand_rect(rect: Rect, margin_px: int) -> Rect:
    """Return `rect` enlarged by `margin_px` on every side."""
    return rect[0] - margin_px, rect[1] - margin_px, rect[2] + margin_px, rect[3] + margin_px


def translate_rect(rect: Rect, offset_x_px: int, offset_y_px: int) -> Rect:
    """Return `rect` moved right by `offset_x_px` and down by `offset_y_px`."""
    return rect[0] + offset_x_px, rect[1] + offset_y_px, rect[2] + offset_x_px, rect[3] + offset_y_px


def intersect_rects(first: Rect, second: Rect) -> Rect | None:
    """Return the intersection of two rectangles, or None if it is empty."""
    left, top = max(first[0], second[0]), max(first[1], second[1])
    right, bottom = min(first[2], second[2]), min(first[3], second[3])
    return (left, top, right, bottom) if left < right and top < bottom else None


def compute_bounding_rect(rects: Iterable[Rect]) -> Rect:
    """Return the smallest rectangle that contains all `rects`."""
    lefts, tops, rights, bottoms = zip(*rects, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def compute_total_area_px2(rects: Iterable[Rect]) -> int:
    """Return the sum of the areas of `rects`. Overlaps are counted repeatedly."""
    return sum((right - left) * (bottom - top) for left, top, right, bottom in rects)


def partition_covered_area(rects: Sequence[Rect], clip_rect: Rect) -> list[tuple[int, Rect]]:
    """Split the part of `clip_rect` that `rects` cover into disjoint rectangles.

    Each is returned with the index of the first of `rects` that covers it.
    """
    partition: list[tuple[int, Rect]] = []
    for rect_index, cells in _assign_grid_cells(rects, clip_rect).items():
        bounding_rect = compute_bounding_rect(cells)
        if compute_total_area_px2(cells) == compute_total_area_px2([bounding_rect]):
            partition.append((rect_index, bounding_rect))
        else:
            partition.extend((rect_index, cell) for cell in cells)
    return partition


def _assign_grid_cells(rects: Sequence[Rect], clip_rect: Rect) -> dict[int, list[Rect]]:
    """Cut `clip_rect` along every edge of `rects`, and group the cells by the first rectangle that covers them."""
    intersections = (intersect_rects(rect, clip_rect) for rect in rects)
    clipped_rects = {index: rect for index, rect in enumerate(intersections) if rect}
    x_edges = sorted({x for rect in clipped_rects.values() for x in rect[::2]})
    y_edges = sorted({y for rect in clipped_rects.values() for y in rect[1::2]})
    cells_by_index = defaultdict(list)
    for top, bottom in pairwise(y_edges):
        row_rects = [(index, rect) for index, rect in clipped_rects.items() if rect[1] <= top < rect[3]]
        for left, right in pairwise(x_edges):
            for index, rect in row_rects:
                if rect[0] <= left < rect[2]:
                    cells_by_index[index].append((left, top, right, bottom))
                    break
    return cells_by_index
