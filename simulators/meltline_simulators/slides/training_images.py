"""Simulate training data: annotated fields for a detector, and crops of single grains for a classifier.

A field is one field of view with all its focal planes, and a crop is the image of one object.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.simulation_marker import write_simulation_marker
from meltline_core.types import ProgressCallback, ignore_progress
from meltline_imaging.focal_planes import compute_crop_rect, find_sharpest_index
from meltline_simulators.slides.cutouts import CutoutLibrary
from meltline_simulators.slides.grains import MORPHOLOGY_BY_TAXON
from meltline_simulators.slides.scan import SimulatedScan
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.specimen import DEBRIS_CLASS, SlidePreparation

_GRAIN_FIELD_UM = 300
_MIN_CROP_SIDE_UM = 8


def simulate_fields(
    output_directory: Path,
    field_count: int,
    side_px: int = 384,
    um_per_px: float = 0.75,
    is_varied: bool = True,
    cutouts: CutoutLibrary | None = None,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
) -> None:
    """Write `field_count` focal stacks, each with a Labelme file.

    With `is_varied`, each field has random staining, abundances and optics. Otherwise all fields show the named taxa
    on the default scanner.
    """
    with open_atomic_output(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        write_simulation_marker(temporary_directory)
        for field_index in range(field_count):
            if is_varied:
                rng = np.random.default_rng([seed, field_index])
                scanner = SimulatedScanner.generate_random(rng, um_per_px)
                preparation = SlidePreparation.generate_random(rng)
            else:
                scanner = SimulatedScanner(um_per_px)
                preparation = SlidePreparation(grains_per_mm2=150)
            # A real scan spans the mounting medium, so keep the grains near the focal planes.
            max_thickness_um = scanner.plane_count * scanner.z_step_um + 4
            preparation = replace(preparation, thickness_um=min(preparation.thickness_um, max_thickness_um))
            scan = SimulatedScan.generate_random(
                [seed, field_index, 1], (side_px, side_px), scanner, preparation, cutouts
            )
            image_path = temporary_directory / f"field_{field_index:05}.tif"
            scan.write_tiff(image_path)
            scan.write_labelme(image_path.with_suffix(".json"), image_path.name)
            on_progress("fields", field_index + 1, field_count)


def simulate_grains(
    output_directory: Path,
    images_per_class: int,
    um_per_px: float = 0.225,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
) -> None:
    """Write PNG crops to one subdirectory per taxon, and one for debris.

    Each crop is from the object's sharpest plane. Its box is jittered to resemble a detector's.
    """
    side_px = round(_GRAIN_FIELD_UM / um_per_px)
    image_counts = dict.fromkeys([*MORPHOLOGY_BY_TAXON, DEBRIS_CLASS], 0)
    preparation = SlidePreparation(grains_per_mm2=200, taxon_fractions=dict.fromkeys(MORPHOLOGY_BY_TAXON, 1.0))
    scanner = SimulatedScanner(um_per_px)
    rng = np.random.default_rng(seed)
    with open_atomic_output(output_directory) as temporary_directory:
        for class_name in image_counts:
            (temporary_directory / class_name).mkdir(parents=True)
            write_simulation_marker(temporary_directory / class_name)
        write_simulation_marker(temporary_directory)
        while min(image_counts.values()) < images_per_class:
            scan_seed = [seed, int(rng.integers(2**62)), 2]
            scan = SimulatedScan.generate_random(scan_seed, (side_px, side_px), scanner, preparation)
            for class_name, box in zip(scan.class_names, scan.boxes_px, strict=True):
                left, top, right, bottom = compute_crop_rect(box + rng.normal(0, 0.03 * (box[2] - box[0]), 4))
                crops = [plane[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)] for plane in scan.planes]
                short_side_um = min(crops[0].shape[:2]) * um_per_px
                if image_counts[class_name] < images_per_class and short_side_um > _MIN_CROP_SIDE_UM:
                    image_counts[class_name] += 1
                    image_path = temporary_directory / class_name / f"{image_counts[class_name]:05}.png"
                    cv2.imwrite(str(image_path), crops[find_sharpest_index(crops)][..., ::-1])
            on_progress("grains", sum(image_counts.values()), images_per_class * len(image_counts))
