"""Embed the rendered and real images that the head of `icecore-general` is fitted and calibrated on."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.types import Array, Image, ProgressCallback
from meltline_imaging.preprocessing.aligned import compute_border_median
from meltline_models.encoding.encoder import Encoder
from meltline_models.training.distillation.crop_augmentation import CLUTTER_PROBABILITY, CropAugmenter
from meltline_models.training.distillation.parallel_map import generate_chunks
from meltline_models.training.distillation.view_sampling import measure_lengths_px
from recipes.particle_images import (
    ICE_CORE_CLASSES,
    RENDERED_IMAGE_COUNT,
    ParticleImage,
    read_real_images,
    render_images,
)

_HELD_OUT_RENDERED_IMAGE_COUNT = 1600
_IMAGES_PER_CHUNK = 500
_RENDERED_SCALE_RANGE = (0.85, 1.2)
_PLANKTON_SCALE_RANGE = (0.5, 2.5)
"""Wide, because these images are all at 4×, and a size must not tell them from the rendered shards."""
_CLOSE_UP_SCALE_RANGE = (0.3, 1.3)
_COLOUR_PROBABILITY = 0.5
_MAX_LOG_CHANNEL_GAMMA = 0.6


class EmbeddedExamples(NamedTuple):
    """Augmented particles, with one row for each."""

    embeddings: Array
    labels: Array
    """Indices in `ICE_CORE_CLASSES`."""
    lengths_px: Array
    is_rendered: Array


class _Source(NamedTuple):
    """Images, and how many variants of them to embed."""

    particles: Sequence[ParticleImage]
    variant_count: int
    scale_range: tuple[float, float]
    is_rendered: bool = False


def embed_examples(
    data_directory: Path, encoder: Encoder, report_progress: ProgressCallback
) -> tuple[EmbeddedExamples, EmbeddedExamples]:
    """Return the training examples, and held-out ones from LifeWatch's validation split and from other renderings."""
    real_images = read_real_images(data_directory)
    rendered = render_images(real_images, RENDERED_IMAGE_COUNT, 0, report_progress)
    training_sources = [
        _Source(rendered, 15_000, _RENDERED_SCALE_RANGE, is_rendered=True),
        _Source(real_images.plankton, 7000, _PLANKTON_SCALE_RANGE),
        _Source(real_images.bright_field_pollen, 1000, _CLOSE_UP_SCALE_RANGE),
        _Source(real_images.dark_field_pollen, 1000, _CLOSE_UP_SCALE_RANGE),
        _Source(real_images.high_magnification_plankton, 500, _CLOSE_UP_SCALE_RANGE),
    ]
    held_out_images = read_real_images(data_directory, "validation")
    held_out_rendered = render_images(held_out_images, _HELD_OUT_RENDERED_IMAGE_COUNT, 2, report_progress)
    held_out_sources = [
        _Source(held_out_rendered, 1500, _RENDERED_SCALE_RANGE, is_rendered=True),
        _Source(held_out_images.plankton, 500, _PLANKTON_SCALE_RANGE),
    ]
    return (
        _embed_sources(training_sources, encoder, report_progress),
        _embed_sources(held_out_sources, encoder, report_progress),
    )


def _embed_sources(sources: Sequence[_Source], encoder: Encoder, report_progress: ProgressCallback) -> EmbeddedExamples:
    chunks = []
    for seed, source in enumerate(sources):
        labelled_source = source._replace(particles=[item for item in source.particles if item.ice_core_class])
        embed_chunk = partial(_embed_chunk, labelled_source, encoder)
        chunk_count = math.ceil(source.variant_count / _IMAGES_PER_CHUNK)
        chunks += generate_chunks(embed_chunk, chunk_count, seed, "embedding", report_progress)
    return EmbeddedExamples(*map(np.concatenate, zip(*chunks, strict=True)))


def _embed_chunk(source: _Source, encoder: Encoder, rng: np.random.Generator) -> EmbeddedExamples:
    particles = [source.particles[index] for index in rng.integers(len(source.particles), size=_IMAGES_PER_CHUNK)]
    augment = CropAugmenter(rng)
    crops = []
    for index, particle in enumerate(particles):
        scale = math.exp(rng.uniform(*np.log(source.scale_range)))
        clutter = particles[index - 1].image if rng.random() < CLUTTER_PROBABILITY else None
        crop = augment(particle.image, scale, clutter)
        crops.append(_add_colour(crop, rng) if rng.random() < _COLOUR_PROBABILITY else crop)
    return EmbeddedExamples(
        embeddings=encoder(CropBuffer.from_images(crops)),
        labels=np.array([ICE_CORE_CLASSES.index(str(particle.ice_core_class)) for particle in particles]),
        lengths_px=measure_lengths_px(crops),
        is_rendered=np.full(len(crops), source.is_rendered),
    )


def _add_colour(grey: Image, rng: np.random.Generator) -> Image:
    """Give the particle a random colour, so that the head ignores colour and does not find a colour camera novel."""
    background_level = compute_border_median(grey)
    gammas = np.exp(rng.uniform(-_MAX_LOG_CHANNEL_GAMMA, _MAX_LOG_CHANNEL_GAMMA, 3))
    levels_by_grey_level = background_level * (np.arange(256)[:, None] / background_level) ** gammas
    return np.asarray(levels_by_grey_level.clip(0, 255).astype(np.uint8)[grey])
