"""Inference for the architecture "multifocal", which predicts a box and a taxon for each anchor in each plane.

An anchor is a predefined box that the network scores and adjusts. A view is an image that the network takes: here, one
focal plane.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import to_rgb
from meltline_imaging.nms import find_suppressor_indices
from meltline_models.detection.detections import Detections
from meltline_models.detection.proposals import MAX_PROPOSALS, MIN_PROPOSAL_SCORE

_MIN_ANCHOR_SCORE = 2.5 * MIN_PROPOSAL_SCORE
_WITHIN_PLANE_IOU = 0.5
_ACROSS_PLANES_IOU = 0.7


def build_views(planes: Iterable[Image]) -> list[Image]:
    """Return each plane as an RGB view."""
    return [to_rgb(plane) for plane in planes]


def decode_anchors(outputs: Sequence[Array], _grain_px: float) -> Detections:
    """Return the boxes of the top-scoring anchors after non-maximum suppression, each with a one-hot taxon.

    `outputs` holds the class scores, of shape (1, anchors, classes), and the boxes, of shape (1, anchors, 4).
    """
    class_scores = outputs[0][0]
    boxes = outputs[1][0]
    scores = class_scores.max(axis=1)
    anchors = np.flatnonzero(scores > _MIN_ANCHOR_SCORE)
    anchors = anchors[np.argsort(-scores[anchors], kind="stable")[:MAX_PROPOSALS]]
    one_hot_classes = np.eye(class_scores.shape[1])[class_scores[anchors].argmax(axis=1)]
    detections = Detections(boxes[anchors].astype(float), scores[anchors].astype(float), one_hot_classes)
    return detections.suppress_overlaps(_WITHIN_PLANE_IOU)


def merge_views(view_detections: Sequence[Detections]) -> Detections:
    """Merge each grain's detections across planes. Each plane votes for a taxon, weighted by its score.

    Gallardo et al. do not vote: they keep the box with the highest score.
    """
    detections = Detections.concatenate(view_detections)
    suppressor_indices = find_suppressor_indices(detections.boxes, detections.scores, _ACROSS_PLANES_IOU)
    class_weights = np.zeros_like(detections.class_probabilities)
    np.add.at(class_weights, suppressor_indices, detections.class_probabilities * detections.scores[:, None])
    kept_indices = np.unique(suppressor_indices)
    class_weights = class_weights[kept_indices]
    class_probabilities = class_weights / class_weights.sum(axis=1, keepdims=True)
    return replace(detections[kept_indices], class_probabilities=class_probabilities)
