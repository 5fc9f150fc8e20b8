"""Build `slide-encoder` from DINOv2-small. Unlabelled images serve only to standardise and whiten its output."""

from pathlib import Path

import numpy as np

from meltline_core.types import Image
from meltline_imaging.decode import decode_specimen
from meltline_models.encoding.selection import SLIDE_ENCODER
from meltline_models.model_directory import SHIPPED_MODELS_DIRECTORY, TrainingDataInfo, copy_licence_files
from meltline_models.training.slide_encoder.build import build_slide_encoder, load_dinov2_weights
from recipes import open_images

_CREDIT = (
    "DINOv2-small by Oquab et al. 2023 (Meta AI), as timm's vit_small_patch14_dinov2.lvd142m; whitening fitted on "
    "images of Decrop et al., LifeWatch (doi:10.5281/zenodo.10554845), Durand et al. 2024 "
    "(doi:10.1371/journal.pone.0302424), and Ola Olsson and Northern European Palynology"
)
_LICENCE = "Apache 2.0 for DINOv2; CC BY 4.0, MIT and Apache 2.0 for the images"
_LIFEWATCH_IMAGES_PER_CLASS = 32
_BRIGHT_FIELD_IMAGE_COUNT = 300
_PROGRESS_INTERVAL = 100


def read_whitening_images(data_directory: Path) -> list[Image]:
    """Return plankton and debris, stained bright-field pollen, and dark-field fossils."""
    lifewatch = open_images.read_lifewatch(data_directory).select_split("train")
    bright_field = open_images.read_bright_field_pollen(data_directory)
    bright_field_indices = np.random.default_rng(0).permutation(len(bright_field))[:_BRIGHT_FIELD_IMAGE_COUNT]
    fossil_paths = sorted((data_directory / "slides" / "durand-fossil-grains").glob("*.png"))
    return [
        *lifewatch.limit_per_class(_LIFEWATCH_IMAGES_PER_CLASS).images,
        *(bright_field[index] for index in bright_field_indices),
        *(decode_specimen(path.read_bytes()) for path in fossil_paths),
    ]


def build_model(data_directory: Path, output_directory: Path) -> None:
    """Write the model directory, with DINOv2's licence. This takes about three minutes on one core."""
    images = read_whitening_images(data_directory)

    def print_progress(image_count: int) -> None:
        if image_count % _PROGRESS_INTERVAL == 0:
            print(f"embedded {image_count:,} of {len(images):,} images", flush=True)

    training_data = TrainingDataInfo(credit=_CREDIT, licence=_LICENCE, simulated=False, images=len(images))
    build_slide_encoder(load_dinov2_weights(), images, training_data, output_directory, print_progress)
    copy_licence_files(SHIPPED_MODELS_DIRECTORY / SLIDE_ENCODER, output_directory)
