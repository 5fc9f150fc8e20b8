"""Overlap and matching of bounding boxes, given as (n, 4) arrays of left, top, right and bottom."""

import numpy as np

from meltline_core.types import Array


def compute_box_areas(boxes: Array) -> Array:
    """Return the area of each box."""
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def intersect_boxes(first_boxes: Array, second_boxes: Array) -> tuple[Array, Array]:
    """Return the top left corners and the sizes of the intersections of two broadcastable arrays of boxes.

    An empty intersection has a width or height of 0.
    """
    top_lefts = np.maximum(first_boxes[..., :2], second_boxes[..., :2])
    bottom_rights = np.minimum(first_boxes[..., 2:], second_boxes[..., 2:])
    return top_lefts, (bottom_rights - top_lefts).clip(0)


def compute_intersection_areas(first_boxes: Array, second_boxes: Array) -> Array:
    """Return the areas of the intersections of two broadcastable arrays of boxes."""
    _, sizes = intersect_boxes(first_boxes, second_boxes)
    return np.asarray(sizes.prod(axis=-1))


def compute_iou_matrix(first_boxes: Array, second_boxes: Array) -> Array:
    """Return the intersection over union of each of `first_boxes` (rows) with each of `second_boxes` (columns)."""
    intersections = compute_intersection_areas(first_boxes[:, None], second_boxes)
    unions = compute_box_areas(first_boxes)[:, None] + compute_box_areas(second_boxes) - intersections
    return np.asarray(intersections / np.maximum(unions, 1e-12))


def match_boxes(boxes: Array, scores: Array, true_boxes: Array, min_iou: float) -> Array:
    """Return the index of the true box that each box matches, or -1. Matching is greedy, by descending score."""
    matched_indices = np.full(len(boxes), -1)
    if not len(true_boxes):
        return matched_indices
    ious = compute_iou_matrix(boxes, true_boxes)
    for box_index in np.argsort(-scores, kind="stable"):
        true_index = ious[box_index].argmax()
        if ious[box_index, true_index] >= min_iou:
            matched_indices[box_index] = true_index
            ious[:, true_index] = -1
    return matched_indices
