"""Implement Sorometry's focus stacking as its paper describes it, in OpenCV on all cores, for planes in memory."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

_DIAMETER_PX = 15
_SIGMA = 35
_DEVIATIONS = 3.75
_UM_PER_PX = 0.091
_CELL_PX = 5
_MIN_POINT_COUNT = 750


def stack_planes(planes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the orthoimage, and each pixel's plane index and response. Filtering in grey is three times as fast."""
    orthoimage = planes[0].copy()
    best_response = np.zeros(planes[0].shape[:2], np.int16)
    plane_indices = np.zeros(best_response.shape, np.uint16)
    for plane_index, plane in enumerate(planes):
        smooth = cv2.bilateralFilter(cv2.cvtColor(plane, cv2.COLOR_RGB2GRAY), _DIAMETER_PX, _SIGMA, _SIGMA)
        response = np.abs(cv2.Laplacian(smooth, cv2.CV_16S, ksize=3))
        is_sharper = response > best_response
        cv2.copyTo(plane, is_sharper.view(np.uint8), orthoimage)
        plane_indices[is_sharper] = plane_index
        cv2.max(best_response, response, best_response)
    return orthoimage, plane_indices, best_response


def segment_objects(
    plane_indices: np.ndarray, response: np.ndarray, um_per_px: float, step_um: float
) -> list[np.ndarray]:
    """Return each object's pixel rows and columns. The minimum size is scaled from the paper's pixel size."""
    log_response = np.log1p(response.astype(np.float32))
    y, x = np.nonzero(log_response > log_response.mean() + _DEVIATIONS * log_response.std())
    cells = (y // _CELL_PX, x // _CELL_PX, (plane_indices[y, x] * min(step_um / (_CELL_PX * um_per_px), 1)).astype(int))
    occupied = np.zeros([axis_cells.max(initial=0) + 1 for axis_cells in cells], bool)
    occupied[cells] = True
    labels = ndimage.label(occupied, np.ones((3, 3, 3)))[0][cells]
    large_labels = np.flatnonzero(np.bincount(labels) >= _MIN_POINT_COUNT * _UM_PER_PX / um_per_px)
    return [np.stack([y, x])[:, labels == label] for label in large_labels]
