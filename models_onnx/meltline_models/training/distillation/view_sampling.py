"""Draw large numbers of augmented, aligned views from a limited set of source images.

A view is a particle's image after `align_crops`, and its span is the length and breadth in pixels that it covers.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import Array, Image, ProgressCallback
from meltline_imaging.preprocessing.aligned import align_crops, orient_crops
from meltline_models.classification.manifest import Preprocessing
from meltline_models.training.distillation.parallel_map import generate_chunks

type CropSampler = Callable[[np.random.Generator, int], tuple[list[Image], Array]]
"""Takes a generator and a count, and returns that many crops and the index of each one's source image."""

_VIEWS_PER_CHUNK = 1000


class ViewSet(NamedTuple):
    """Network inputs, with one row for each view."""

    views: Tensor
    """uint8, of shape (n, 1, height, width)."""
    log_span_px: Tensor
    source_indices: Tensor

    def move_to(self, device: torch.device) -> ViewSet:
        """Return a copy on `device`."""
        return ViewSet(*(tensor.to(device) for tensor in self))


def sample_views(
    sample_crops: CropSampler,
    preprocessing: Preprocessing,
    view_count: int,
    seed: int,
    report_progress: ProgressCallback,
) -> ViewSet:
    """Return at least `view_count` views of the crops that `sample_crops` draws, made on all cores."""
    chunk_size = min(view_count, _VIEWS_PER_CHUNK)

    def create_chunk(rng: np.random.Generator) -> tuple[Array, Array, Array]:
        crops, source_indices = sample_crops(rng, chunk_size)
        views, log_span_px = align_crops(CropBuffer.from_images(crops), preprocessing.height_px, preprocessing.width_px)
        return views, log_span_px, source_indices

    chunks = generate_chunks(create_chunk, math.ceil(view_count / chunk_size), seed, "augmenting", report_progress)
    return ViewSet(*(torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*chunks, strict=True)))


def measure_lengths_px(images: Sequence[Image]) -> Array:
    """Return the length that the aligned view of each image spans."""
    return orient_crops(CropBuffer.from_images(images)).lengths_px


def mirror_randomly(views: Tensor) -> Tensor:
    """Mirror each view along neither, either or both axes. The alignment leaves these four open."""
    for axis in (2, 3):
        is_mirrored = torch.rand(len(views), 1, 1, 1, device=views.device) < 0.5
        views = torch.where(is_mirrored, views.flip(axis), views)
    return views
