"""Compose the fields that calibrate the detector and set its threshold, from real grains that it never learns from.

Pollen13K has crops of grains, and of the droplets and debris that resemble them. Its crops alone are too easy for the
choice of a threshold, since each grain is sharp, whole and centred. So they are pasted into crowded fields.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from meltline_core.schema.annotations import Annotations
from meltline_core.schema.slides import InMemoryStack
from meltline_models.detection.dataset import AnnotatedField
from recipes.pollen.composition import FIELD_SIDE_PX, WORKING_UM_PER_PX, compose_field
from recipes.pollen.cutouts import Cutout, compute_density, compute_support, find_largest_region
from recipes.pollen.library import CutoutSource, ObjectLibrary
from recipes.pollen.real_objects import list_files

_FIELD_COUNT = 400
_GRAIN_CLASSES = "123"
_DEBRIS_CLASS = "4"
_DEBRIS_WEIGHT = 3
"""The weight of Pollen13K's debris among the library's other debris, whose weights add up to about 100."""


def _build_development_library(library: ObjectLibrary, data_directory: Path) -> ObjectLibrary:
    """Return `library` with the grains of Pollen13K in place of its own, and with Pollen13K's debris added."""
    directory = data_directory / "slides" / "pollen13k"
    grains = _read_cutouts(directory, _GRAIN_CLASSES)
    sources = [source for source in library.sources if source.role not in ("grain", "saccate")]
    sources += [
        CutoutSource("grain", 1, grains, []),
        CutoutSource("saccate", 1, grains, []),
        CutoutSource("debris", _DEBRIS_WEIGHT, _read_cutouts(directory, _DEBRIS_CLASS), []),
    ]
    return replace(library, sources=sources)


def compose_development_fields(library: ObjectLibrary, data_directory: Path) -> list[AnnotatedField]:
    """Return seeded single-plane fields. A grain of which less than half is visible is an ignored region."""
    library = _build_development_library(library, data_directory)
    rect = (0, 0, FIELD_SIDE_PX, FIELD_SIDE_PX)
    fields = []
    for index in range(_FIELD_COUNT):
        view, boxes, target_scores = compose_field(np.random.default_rng([3, index]), library)
        fields.append(
            AnnotatedField(
                name=f"composed field {index}",
                open_stack=partial(InMemoryStack, [view[..., :3].copy()]),
                rect=rect,
                extent=rect,
                um_per_px=WORKING_UM_PER_PX,
                annotations=Annotations.from_boxes(("pollen", box) for box in boxes[target_scores == 1]),
                is_simulated=True,
                ignore_regions=boxes[(target_scores > 0) & (target_scores < 1)],
            )
        )
    return fields


def _read_cutouts(directory: Path, class_names: str) -> list[Cutout]:
    cutouts = []
    for path in list_files(directory, f"[{class_names}]/train_OBJ/*.png"):
        mask_path = path.parent.with_name("train_MASK") / path.name.replace("OBJ", "MASK")
        mask = find_largest_region(cv2.imread(str(mask_path), cv2.IMREAD_GRAYSCALE) > 127)
        if mask is not None:
            grey = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
            density = compute_density(grey, float(np.percentile(grey[~mask], 65))) * compute_support(mask, 3)
            cutouts.append(Cutout.from_maps(density + 0.3 * mask, density, mask))
    return cutouts
