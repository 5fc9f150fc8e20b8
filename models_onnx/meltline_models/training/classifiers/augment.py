"""Random data augmentation for aligned views, which preserves a particle's class.

An aligned view is a particle's greyscale image after `align_crops` has rotated and stretched it. `views` have shape (n,
1, height, width) and levels from 0 to 255. `log_span_px` is each view's log length and log breadth in pixels.
"""

import torch
from torch import Tensor
from torch.nn import functional

from meltline_imaging.preprocessing.aligned import BACKGROUND_LEVEL

_MAX_LOG_GAMMA = 0.25
_MAX_LOG_ZOOM = 0.10
_MAX_SHEAR = 0.10
_MAX_SHIFT = 0.07
_MEAN_SHARPENING = 0.3
_SHARPENING_HALF_WIDTH = 0.6
_MAX_NOISE_STD = 0.012
_MAX_LOG_SIZE_JITTER = 0.06
_MIXUP_CONCENTRATION = 0.3
_CUTMIX_PROBABILITY = 0.3


def augment_views(views: Tensor, log_span_px: Tensor) -> tuple[Tensor, Tensor]:
    """Return `views` with random mirroring, shear, zoom, shift, contrast, focus and noise, and their new log sizes."""

    def sample_uniform(half_width: float, *shape: int) -> Tensor:
        return (2 * torch.rand(len(views), *shape) - 1) * half_width

    gamma = sample_uniform(_MAX_LOG_GAMMA, 1, 1, 1).exp()
    # The background is 0 here, so that the zero padding of the resampling is background too.
    contrast = (views.float() / BACKGROUND_LEVEL).pow(gamma) - 1

    zoom = sample_uniform(_MAX_LOG_ZOOM, 2).exp()
    mirror_signs = sample_uniform(1, 2).sign()
    shear = sample_uniform(_MAX_SHEAR, 2, 2) * (1 - torch.eye(2))
    shift = sample_uniform(_MAX_SHIFT, 2, 1)
    transforms = torch.cat([torch.diag_embed(zoom * mirror_signs) + shear, shift], dim=2)
    sampling_grid = functional.affine_grid(transforms, list(views.shape), align_corners=False)
    warped = functional.grid_sample(contrast, sampling_grid, align_corners=False)

    # Resampling blurs, so a bias towards sharpening keeps the average view as sharp as a real one.
    high_frequencies = warped - functional.avg_pool2d(warped, 3, 1, 1)
    sharpening = _MEAN_SHARPENING + sample_uniform(_SHARPENING_HALF_WIDTH, 1, 1, 1)
    noise = torch.randn_like(warped) * sample_uniform(_MAX_NOISE_STD, 1, 1, 1)
    warped = warped + high_frequencies * sharpening + noise

    augmented_views = ((warped + 1) * BACKGROUND_LEVEL).clamp(0, 255)
    return augmented_views, log_span_px + zoom.log() + sample_uniform(_MAX_LOG_SIZE_JITTER, 1)


def apply_mixup(views: Tensor, *paired_tensors: Tensor) -> tuple[Tensor, ...]:
    """Mix each view with the previous one, by blending or by replacing a strip of columns.

    Return the mixed `views`, followed by `paired_tensors` blended in the same proportions.
    """
    view_count = len(views)
    width = views.shape[-1]
    fractions = torch.distributions.Beta(_MIXUP_CONCENTRATION, _MIXUP_CONCENTRATION).sample((view_count,))
    fractions = torch.minimum(fractions, 1 - fractions)[:, None]
    is_in_strip = (torch.arange(width) / width - torch.rand(view_count, 1)) % 1 < fractions
    uses_strip = torch.rand(view_count, 1) < _CUTMIX_PROBABILITY
    column_weights = torch.where(uses_strip, is_in_strip.float(), fractions)
    mixed_views = views.lerp(views.roll(1, 0), column_weights[:, None, None, :])
    return mixed_views, *(values.lerp(values.roll(1, 0), fractions) for values in paired_tensors)
