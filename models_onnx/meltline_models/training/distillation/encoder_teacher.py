"""The particle encoder's teacher: DINOv2-small, unchanged, which sees each source image once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import Image, ProgressCallback
from meltline_imaging.preprocessing.aligned import BACKGROUND_LEVEL, align_crops
from meltline_models.training.classifiers.teacher import DinoEncoder
from meltline_models.training.distillation.feature_projection import FeatureProjection

_VIEW_SIZE_PX = (70, 84)
_MIN_FILLED_HEIGHT = 0.45
"""The least fraction of the teacher's view that a particle's breadth fills, so that a thin one keeps its texture."""


def compute_teacher_components(
    images: Sequence[Image], component_count: int, report_progress: ProgressCallback
) -> Tensor:
    """Return the principal components of the teacher's features of `images`."""
    views, log_span_px = map(torch.from_numpy, align_crops(CropBuffer.from_images(images), *_VIEW_SIZE_PX))
    teacher = DinoEncoder(_VIEW_SIZE_PX)
    features = teacher.encode_in_batches(_restore_aspect(views, log_span_px), "teacher", report_progress)
    return FeatureProjection.fit(features, component_count)(features)


def _restore_aspect(views: Tensor, log_span_px: Tensor) -> Tensor:
    """Resample `views` to the teacher's size and undo most of their stretch, so that its features reflect shape."""
    height, width = _VIEW_SIZE_PX
    filled_height = ((log_span_px[:, 1] - log_span_px[:, 0]).exp() * width / height).clamp(_MIN_FILLED_HEIGHT, 1)
    transforms = torch.zeros(len(views), 2, 3, device=views.device)
    transforms[:, 0, 0] = 1
    transforms[:, 1, 1] = 1 / filled_height
    grid = functional.affine_grid(transforms, [len(views), 1, height, width], align_corners=False)
    contrast = functional.grid_sample(views.float() - BACKGROUND_LEVEL, grid, mode="bicubic", align_corners=False)
    return contrast + BACKGROUND_LEVEL
