"""Network input for third-party models, which expect the entire crop resized to a fixed shape.

A crop is the image of one particle, and its view is the resized image that the network takes.
"""

import cv2
import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import Image


def resize_crops(crops: CropBuffer, channel_count: int, height: int, width: int, keep_aspect_ratio: bool) -> Image:
    """Return views of shape (n, channel_count, height, width). `keep_aspect_ratio` pads with the border's median."""
    views = np.zeros((len(crops), height, width, channel_count), np.uint8)
    for crop_index in np.flatnonzero(crops.byte_counts).tolist():
        image = crops[crop_index]
        if image.ndim == 3 and channel_count == 1:
            image = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
        if keep_aspect_ratio:
            image = _pad_to_aspect_ratio(np.atleast_3d(image), width / height)
        # The stretch of Maffezzoli et al. (2023) aliases when it shrinks, and their weights are trained on that.
        interpolation = cv2.INTER_AREA if keep_aspect_ratio and len(image) > height else cv2.INTER_LINEAR
        views[crop_index] = np.atleast_3d(cv2.resize(image, (width, height), interpolation=interpolation))
    return np.ascontiguousarray(views.transpose(0, 3, 1, 2))


def _pad_to_aspect_ratio(image: Image, aspect_ratio: float) -> Image:
    height, width, _ = image.shape
    padding_y = max(round(width / aspect_ratio) - height, 0)
    padding_x = max(round(height * aspect_ratio) - width, 0)
    colour = np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0).astype(int)
    margins = (padding_y // 2, padding_y - padding_y // 2, padding_x // 2, padding_x - padding_x // 2)
    return np.asarray(cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=colour.tolist()))
