"""Non-maximum suppression: of several overlapping boxes, keep the one with the highest score."""

import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array


def find_suppressor_indices(boxes: Array, scores: Array, min_iou: float) -> Array:
    """Return the index of the box that suppresses each box, or its own. Kept boxes overlap by less than `min_iou`."""
    return _suppress_boxes(np.ascontiguousarray(boxes, float), np.argsort(-scores, kind="stable"), min_iou)


@compile_kernel
def _suppress_boxes(boxes: Array, score_order: Array, min_iou: float) -> Array:
    """Compare each box only with those whose left edge is near, because a network may propose tens of thousands."""
    suppressor_indices = np.full(len(boxes), -1)
    left_order = np.argsort(boxes[:, 0])
    sorted_lefts = boxes[left_order, 0]
    widths = boxes[:, 2] - boxes[:, 0]
    heights = boxes[:, 3] - boxes[:, 1]
    for index in score_order:
        if suppressor_indices[index] >= 0:
            continue
        suppressor_indices[index] = index
        left, top, right, bottom = boxes[index]
        start = np.searchsorted(sorted_lefts, right - widths[index] / min_iou - 1)
        stop = np.searchsorted(sorted_lefts, right)
        for candidate in left_order[start:stop]:
            if suppressor_indices[candidate] < 0:
                overlap_width = max(min(right, boxes[candidate, 2]) - max(left, boxes[candidate, 0]), 0)
                overlap_height = max(min(bottom, boxes[candidate, 3]) - max(top, boxes[candidate, 1]), 0)
                intersection = overlap_width * overlap_height
                union = widths[index] * heights[index] + widths[candidate] * heights[candidate] - intersection
                if intersection / max(union, 1e-12) >= min_iou:
                    suppressor_indices[candidate] = index
    return suppressor_indices
