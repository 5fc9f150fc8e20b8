"""Inference for the architecture "fast", which predicts a heatmap of grain centres from the focus-fused stack.

A view is an image that the network takes. `grain_px` is the typical diameter of a grain in that view.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import fuse_planes
from meltline_models.detection.detections import Detections
from meltline_models.detection.proposals import MIN_PROPOSAL_SCORE, find_peaks

HEATMAP_STRIDE_PX = 4
_MAX_LOG_SIZE_RATIO = 3
_SUPPRESSION_IOU = 0.4


def build_views(planes: Iterable[Image]) -> list[Image]:
    """Return one view, in which the planes are fused."""
    return [fuse_planes(planes)]


def decode_centres(outputs: Sequence[Array], grain_px: float) -> Detections:
    """Return a box at each heatmap peak.

    The four channels of the second output are the centre's x and y offsets as fractions of the box, and the log
    ratios of its width and height to `grain_px`.
    """
    heatmap = outputs[0][0, 0]
    box_maps = outputs[1][0]
    rows, columns = find_peaks(heatmap, min_distance_px=1, min_value=MIN_PROPOSAL_SCORE)
    box_parameters = box_maps[:, rows, columns].T.astype(float)
    sizes_px = grain_px * np.exp(box_parameters[:, 2:].clip(-_MAX_LOG_SIZE_RATIO, _MAX_LOG_SIZE_RATIO))
    centres_px = (np.stack([columns, rows], axis=1) + 0.5) * HEATMAP_STRIDE_PX + box_parameters[:, :2] * sizes_px
    boxes = np.hstack([centres_px - sizes_px / 2, centres_px + sizes_px / 2])
    return Detections.from_boxes(boxes, heatmap[rows, columns])


def merge_views(view_detections: Sequence[Detections]) -> Detections:
    """Return the detections of all views after non-maximum suppression."""
    return Detections.concatenate(view_detections).suppress_overlaps(_SUPPRESSION_IOU)
