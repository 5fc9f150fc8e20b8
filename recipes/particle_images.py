"""Assemble the real and rendered images that `particle-encoder` and `icecore-general` learn from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline_core.types import Image, ProgressCallback
from meltline_imaging.focal_planes import to_grey
from meltline_models.splits import SplitName
from meltline_models.training.distillation.parallel_map import generate_chunks
from meltline_simulators import optics
from recipes import open_images

ICE_CORE_CLASSES = ("dust", "tephra", "pollen", "fibre", "bubble", "diatom", "other")
RENDERED_IMAGE_COUNT = 11_000

_ICE_CORE_CLASS_BY_PLANKTON_CLASS = {
    "Actinoptychus": "diatom",
    "Centric_Diatom": "diatom",
    "Paralia": "diatom",
    "Pennate_Diatom": "diatom",
    "Bubbles": "bubble",
    "Fibers": "fibre",
    "Pollen": "pollen",
    # Eggs and cysts look like pollen and spores, and are rare in ice.
    "Egg+Cyst": None,
}
"""Every other LifeWatch class is `other`."""
_FRACTION_BY_RENDERED_KIND = {
    "tephra": 0.25,
    "dust": 0.22,
    "pollen": 0.15,
    "fibre": 0.06,
    "bubble": 0.03,
    "bead": 0.02,
    "diatom": 0.06,
    "other": 0.1,
    "real plankton": 0.07,
    "real pollen": 0.04,
}
"""The last two are real images that pass through the simulated optics."""
_UM_PER_PX_RANGE_AT_20X = (0.22, 0.4)
"""Half of the microscopes are in this range, which shows most detail. The others span 4× to 20×."""
_ASH_OUTLINE_PROBABILITY = 0.25
_DEBRIS_PROBABILITY = 0.2
_IMAGES_PER_CHUNK = 200
_WINDOWS_PER_DIRECTORY = 4000
_MIN_IFCB_CONTRAST = 0.08


class ParticleImage(NamedTuple):
    """One image, with its classes where they are known."""

    image: Image
    ice_core_class: str | None = None
    plankton_class: str | None = None


@dataclass(frozen=True)
class RealImages:
    """The real images, by source."""

    plankton: list[ParticleImage]
    bright_field_pollen: list[ParticleImage]
    dark_field_pollen: list[ParticleImage]
    high_magnification_plankton: list[ParticleImage]
    ash_grains: list[tuple[Image, Image]]
    """The image and the mask of each grain."""


def read_real_images(data_directory: Path, plankton_split: SplitName = "train") -> RealImages:
    """Read the real images that have an ice-core class, and the ash grains that give rendered shards their outlines."""
    lifewatch = open_images.read_lifewatch(data_directory).select_split(plankton_split)
    plankton_classes = [lifewatch.classes[label] for label in lifewatch.labels]
    ifcb_images = open_images.read_ifcb_plankton(data_directory)
    return RealImages(
        plankton=[
            ParticleImage(to_grey(image), _ICE_CORE_CLASS_BY_PLANKTON_CLASS.get(name, "other"), name)
            for image, name in zip(lifewatch.images, plankton_classes, strict=True)
        ],
        bright_field_pollen=_label_images(open_images.read_bright_field_pollen(data_directory), "pollen"),
        dark_field_pollen=_label_images(open_images.read_dark_field_pollen(data_directory), "pollen"),
        high_magnification_plankton=_label_images(
            (image for image in ifcb_images if image.std() > _MIN_IFCB_CONTRAST * image.mean()), "other"
        ),
        ash_grains=open_images.read_ash_grains(data_directory),
    )


def read_unlabelled_images(data_directory: Path) -> list[list[ParticleImage]]:
    """Return the real images without a class, in one list for each source."""
    return [
        _label_images(open_images.read_dark_field_fossils(data_directory), None),
        _label_images(open_images.read_small_flowcam_particles(data_directory), None),
        _label_images(open_images.sample_field_windows(data_directory, _WINDOWS_PER_DIRECTORY), None),
    ]


def render_images(
    real_images: RealImages, image_count: int, seed: int, report_progress: ProgressCallback
) -> list[ParticleImage]:
    """Render about `image_count` particles of all kinds, each through its own random microscope."""
    chunk_count = max(image_count // _IMAGES_PER_CHUNK, 1)
    chunks = generate_chunks(partial(_render_chunk, real_images), chunk_count, seed, "rendering", report_progress)
    return [image for chunk in chunks for image in chunk]


def _label_images(images: Iterable[Image], ice_core_class: str | None) -> list[ParticleImage]:
    return [ParticleImage(image, ice_core_class) for image in images]


def _render_chunk(real_images: RealImages, rng: np.random.Generator) -> list[ParticleImage]:
    sources_by_kind = {
        "real plankton": real_images.plankton,
        "real pollen": real_images.bright_field_pollen + real_images.dark_field_pollen,
    }
    kinds = rng.choice(list(_FRACTION_BY_RENDERED_KIND), _IMAGES_PER_CHUNK, p=list(_FRACTION_BY_RENDERED_KIND.values()))
    images = []
    for kind in kinds.tolist():
        if kind not in sources_by_kind:
            particle = _create_particle(kind, real_images.ash_grains, rng)
            images.append(ParticleImage(_capture_particle(particle, rng), "other" if kind == "bead" else kind))
        elif image := _reimage_particle(_choose_item(sources_by_kind[kind], rng), rng):
            images.append(image)
    return images


def _choose_item[T](items: Sequence[T], rng: np.random.Generator) -> T:
    return items[rng.integers(len(items))]


def _create_particle(
    kind: str, ash_grains: Sequence[tuple[Image, Image]], rng: np.random.Generator
) -> optics.PhaseObject:
    diameter_um = optics.sample_diameter_um(kind, rng)
    if kind in ("tephra", "dust") and rng.random() < _ASH_OUTLINE_PROBABILITY:
        image, mask = _choose_item(ash_grains, rng)
        texture = image if rng.random() < 0.5 else None
        return optics.create_particle(kind, diameter_um, rng, outline=mask > 127, texture=texture)
    return optics.create_particle(kind, diameter_um, rng)


def _reimage_particle(source: ParticleImage, rng: np.random.Generator) -> ParticleImage | None:
    """Return `source` as a simulated microscope shows it, or None if it has no object that can be cut out."""
    diameter_um = optics.sample_diameter_um(source.ice_core_class or "other", rng)
    try:
        particle = optics.create_particle_from_image(to_grey(source.image), diameter_um, rng)
    except ValueError:
        return None
    return source._replace(image=_capture_particle(particle, rng))


def _capture_particle(particle: optics.PhaseObject, rng: np.random.Generator) -> Image:
    if rng.random() < _DEBRIS_PROBABILITY:
        particle = optics.attach_debris(particle, rng)
    um_per_px = rng.uniform(*_UM_PER_PX_RANGE_AT_20X) if rng.random() < 0.5 else None
    return optics.capture_crop(optics.render_particle(particle, optics.sample_microscope(rng, um_per_px)), rng)
