"""Select candidate detections from a network's scores, for the decoders of several architectures."""

import cv2
import numpy as np

from meltline_core.types import Array

MIN_PROPOSAL_SCORE = 0.02
MAX_PROPOSALS = 3000
"""The maximum number of candidates from one input image of the network."""


def find_peaks(values: Array, min_distance_px: int, min_value: float) -> tuple[Array, Array]:
    """Return the rows and columns of the local maxima above `min_value`, highest first, up to `MAX_PROPOSALS`."""
    window_side_px = 2 * min_distance_px + 1
    local_maxima = cv2.dilate(values, np.ones((window_side_px, window_side_px), np.uint8))
    rows, columns = np.nonzero((values >= local_maxima) & (values > min_value))
    top_indices = np.argsort(-values[rows, columns], kind="stable")[:MAX_PROPOSALS]
    return rows[top_indices], columns[top_indices]
