"""Select the shipped encoder that suits a set of images."""

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import Array
from meltline_models.encoding.manifest import EncoderModel

PARTICLE_ENCODER = "particle-encoder"
SLIDE_ENCODER = "slide-encoder"

_MIN_SLIDE_CROP_SIDE_PX = 64
"""The median longer side below which crops have too little detail to repay the slide encoder's cost."""


def select_encoder(
    crops: CropBuffer | None = None, features: Array | None = None, *, is_slide: bool | None = None
) -> EncoderModel:
    """Open the slide encoder for slides, and the particle encoder for flow images.

    If `is_slide` is None, large colour `crops` without measurements in `features` count as slides.
    """
    if is_slide is None:
        has_measurements = features is not None and bool(np.isfinite(features).any())
        is_slide = crops is not None and not has_measurements and _has_large_colour_crops(crops)
    return EncoderModel.open(SLIDE_ENCODER if is_slide else PARTICLE_ENCODER)


def _has_large_colour_crops(crops: CropBuffer) -> bool:
    shapes = crops.shapes[crops.byte_counts > 0]
    if not len(shapes):
        return False
    is_colour = np.mean(shapes[:, 2] == 3) > 0.5
    return bool(is_colour and np.median(shapes[:, :2].max(axis=1)) >= _MIN_SLIDE_CROP_SIDE_PX)
