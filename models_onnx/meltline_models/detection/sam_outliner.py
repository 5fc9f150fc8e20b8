"""Segment a detected grain with SAM 2 (Segment Anything Model 2), prompted with a point at the centre of its box."""

import cv2
import numpy as np

from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array, Image
from meltline_imaging.boxes import compute_iou_matrix
from meltline_imaging.focal_planes import to_rgb
from meltline_models.detection.manifest import OutlinerModel
from meltline_models.onnx_session import load_session

_DILATION_KERNEL = np.ones((5, 5), np.uint8)
_MIN_BOX_IOU = 0.4
_CANDIDATE_MASK_COUNT = 3
_MASK_STRIDE_PX = 4
"""The number of input pixels per pixel of the network's output masks, along each axis."""


class SamOutliner:
    """The loaded network of an outliner model."""

    def __init__(self, model: OutlinerModel, device: ComputeDevice = "auto", thread_count: int = 1) -> None:
        self._side_px = model.manifest.side_px
        self._session = load_session(model.directory / model.manifest.network.file, device, thread_count)

    def __call__(self, crop: Image, box: Array) -> Image | None:
        """Return the candidate mask whose bounds best match `box`, in the pixels of `crop`, or None if none does."""
        height, width = crop.shape[:2]
        side_px = self._side_px
        view = cv2.resize(to_rgb(crop), (side_px, side_px), interpolation=cv2.INTER_LINEAR).transpose(2, 0, 1)[None]
        point = (box[:2] + box[2:]) / 2 * (side_px / width, side_px / height)
        inputs = {"image": view / np.float32(255), "point": point.astype(np.float32).reshape(1, 1, 1, 2)}
        mask_side_px = side_px // _MASK_STRIDE_PX
        mask_logits = self._session.run(["masks"], inputs)[0].reshape(_CANDIDATE_MASK_COUNT, mask_side_px, mask_side_px)
        masks = [_fill_largest_contour(cv2.resize(logits, (width, height)) > 0) for logits in mask_logits]
        mask_boxes = np.array([_compute_bounding_box(mask) for mask in masks], float)
        clipped_box = box.clip(0, (width, height, width, height))
        ious = compute_iou_matrix(clipped_box[None], mask_boxes)[0]
        return masks[ious.argmax()] if ious.max() >= _MIN_BOX_IOU else None


def dilate_mask(mask: Image) -> Image:
    """Return `mask` dilated as in Feng et al., so that a masked crop includes the entire grain wall."""
    return np.asarray(cv2.dilate(mask, _DILATION_KERNEL))


def _compute_bounding_box(mask: Image) -> tuple[int, int, int, int]:
    left, top, width, height = cv2.boundingRect(mask)
    return left, top, left + width, top + height


def _fill_largest_contour(is_inside: Array) -> Image:
    contours, _ = cv2.findContours(is_inside.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest_contours = sorted(contours, key=cv2.contourArea)[-1:]
    return np.asarray(cv2.drawContours(np.zeros(is_inside.shape, np.uint8), largest_contours, -1, 1, cv2.FILLED))
