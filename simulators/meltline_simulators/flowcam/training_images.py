"""Simulate labelled FlowCam crops for training a classifier, segmented as the instrument would segment them.

A crop is the image of one particle.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Image
from meltline_imaging.collage import extract_crops
from meltline_imaging.segment import segment_frame
from meltline_simulators.flowcam import file_formats
from meltline_simulators.flowcam.camera import NOISE_SIGMA_GREY_LEVELS, FlowCamOptics, apply_transmission
from meltline_simulators.flowcam.populations import ICE_CORE_POPULATIONS, ParticlePopulation
from meltline_simulators.flowcam.sprites import SpriteBank
from meltline_simulators.output_directory import create_output_directory

_TRUNCATED_FRACTION = 0.15
"""The fraction of particles that cross the edge of the frame."""
_IMAGES_PER_BIN_SPRITE = 10
"""Each size bin has one sprite for this many images of its class. A class spans two to five bins."""
_OPTICS = FlowCamOptics()


def simulate_training_images(
    output_directory: Path,
    images_per_class: int,
    seed: int,
    after_image: Callable[[], None] = lambda: None,
    populations: Sequence[ParticlePopulation] = ICE_CORE_POPULATIONS,
) -> None:
    """Write PNG crops to one subdirectory per population, and call `after_image` after each.

    Several crops show each sprite, so only the crops of another `seed` are an independent test set.
    """
    create_output_directory(output_directory)
    rng = np.random.default_rng(seed)
    sprites_per_size_bin = math.ceil(images_per_class / _IMAGES_PER_BIN_SPRITE)
    sprite_bank = SpriteBank(seed, _OPTICS.um_per_px, _OPTICS.fringe_px, sprites_per_size_bin)
    for population in populations:
        class_directory = output_directory / population.class_name
        class_directory.mkdir()
        for image_index in range(images_per_class):
            png = cv2.imencode(".png", _render_crop(rng, population, sprite_bank))[1]
            (class_directory / f"{image_index:05d}.png").write_bytes(png.tobytes())
            after_image()


def _render_crop(rng: Generator, population: ParticlePopulation, sprite_bank: SpriteBank) -> Image:
    """Render particles until segmentation detects one, and return its crop."""
    settings = file_formats.SEGMENTATION_SETTINGS
    while True:
        diameter_um = population.sample_diameter_um(rng)
        transmission = sprite_bank.render_transmission(rng, population.class_name, diameter_um)
        side_px = len(transmission) + 4 * settings.border_px
        background = np.full((side_px, side_px), rng.integers(120, 170), np.uint8)
        centre_px = np.array([side_px // 2, side_px // 2])
        if rng.random() < _TRUNCATED_FRACTION:
            axis = rng.integers(2)
            direction = rng.choice([-1, 1])
            edge_distance_px = int(rng.uniform(0, 0.4) * diameter_um / _OPTICS.um_per_px)
            centre_px[axis] += direction * (side_px // 2 - edge_distance_px)
        image = background.copy()
        apply_transmission(image, transmission, *centre_px.tolist())
        image = (image + rng.normal(0, NOISE_SIGMA_GREY_LEVELS, image.shape)).round().clip(0, 255).astype(np.uint8)
        segmentation = segment_frame(image, background, settings, _OPTICS.um_per_px)
        if crops := extract_crops(image, segmentation.crop_rectangles):
            return max(crops, key=np.size)
