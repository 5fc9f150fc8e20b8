"""Simulate scanned phytolith sectors with known contents, and single objects for training a classifier.

A phytolith is a microscopic silica body from a plant, and its morphotype is its shape class. A sector is one scanned
area of a slide, stored as a stack of focal planes.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import imagecodecs
import numpy as np
import tifffile

from meltline_core.geometry import convert_points_to_um, get_point_colours
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.io.ply import encode_ply
from meltline_core.schema.slides import InMemoryStack
from meltline_core.settings.pipeline import SlideSettings
from meltline_core.simulation_marker import write_simulation_marker
from meltline_core.types import Array, Image, ProgressCallback, ignore_progress
from meltline_imaging.focus_stacking import FocusStackResult
from meltline_imaging.segmentation_3d import Segmentation3d
from meltline_simulators.phytoliths.optics import SimulatedMicroscope
from meltline_simulators.phytoliths.shapes import CLUMP_CLASS, DEBRIS_CLASS, MORPHOTYPES, Rng, generate_shape

CLASS_NAMES = (*MORPHOTYPES, DEBRIS_CLASS, CLUMP_CLASS)
_OBJECT_SPACING_UM = 52
_JITTER_UM = 5
_DENSITY_DECAY_PER_PLANE = 0.8


@dataclass(frozen=True)
class SectorObject:
    """One object centred at (`x_px`, `y_px`, `plane_index`), with its optical densities as (plane, y, x)."""

    class_name: str
    x_px: int
    y_px: int
    plane_index: int
    densities: Array

    def compute_plane_density(self, plane_index: int) -> Array:
        """Return the density in one plane of the sector. Beyond `densities`, the nearest plane fades out."""
        plane_count = len(self.densities)
        plane_offset = plane_index - self.plane_index
        planes_beyond = max(abs(plane_offset) - plane_count // 2, 0)
        nearest_index = np.clip(plane_offset + plane_count // 2, 0, plane_count - 1)
        return np.asarray(self.densities[nearest_index] * np.float32(_DENSITY_DECAY_PER_PLANE**planes_beyond))


@dataclass(frozen=True)
class SimulatedSector:
    """A square region of a slide, and the objects in it."""

    microscope: SimulatedMicroscope
    side_px: int
    plane_count: int
    objects: list[SectorObject]

    @classmethod
    def generate_random(
        cls,
        rng: Rng,
        microscope: SimulatedMicroscope,
        side_px: int,
        plane_count: int,
        class_names: Sequence[str] = CLASS_NAMES,
    ) -> Self:
        """Place objects at random depths on a jittered grid, so that none touches another."""
        spacing_px = round(_OBJECT_SPACING_UM / microscope.um_per_px)
        jitter_px = round(_JITTER_UM / microscope.um_per_px)
        objects = []
        for row, column in np.ndindex(side_px // spacing_px, side_px // spacing_px):
            class_name = str(rng.choice(class_names))
            cell_centre_px = np.array([column, row]) * spacing_px + spacing_px // 2
            x, y = (cell_centre_px + rng.integers(-jitter_px, jitter_px, 2)).tolist()
            densities = microscope.compute_densities(rng, generate_shape(rng, class_name)).astype(np.float16)
            max_plane_offset = max(plane_count - len(densities), 0) // 2
            plane_index = plane_count // 2 + int(rng.integers(-max_plane_offset, max_plane_offset + 1))
            objects.append(SectorObject(class_name, x, y, plane_index, densities))
        return cls(microscope, side_px, plane_count, objects)

    def render_planes(self, rng: Rng) -> Iterator[Image]:
        """Yield the RGB image of each focal plane."""
        pad_px = max((sector_object.densities.shape[1] for sector_object in self.objects), default=1)
        for plane_index in range(self.plane_count):
            density = np.zeros((self.side_px + 2 * pad_px,) * 2, np.float32)
            for sector_object in self.objects:
                object_density = sector_object.compute_plane_density(plane_index)
                object_side_px = len(object_density)
                top = pad_px + sector_object.y_px - object_side_px // 2
                left = pad_px + sector_object.x_px - object_side_px // 2
                density[top : top + object_side_px, left : left + object_side_px] += object_density
            yield self.microscope.render_image(rng, density[pad_px:-pad_px, pad_px:-pad_px])


def simulate_sectors(
    output_directory: Path,
    sector_count: int,
    side_px: int,
    plane_count: int,
    microscope: SimulatedMicroscope,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
) -> None:
    """Write one OME-TIFF per sector, and the class and position of every object to `truth.json`."""
    scale_metadata = {"PhysicalSizeX": microscope.um_per_px, "PhysicalSizeZ": microscope.z_step_um}
    with open_atomic_output(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        write_simulation_marker(temporary_directory)
        truth = {}
        for sector_number in range(1, sector_count + 1):
            rng = np.random.default_rng([seed, sector_number])
            sector = SimulatedSector.generate_random(rng, microscope, side_px, plane_count)
            truth[f"sector_{sector_number}"] = [
                {"name": sector_object.class_name, "x_px": sector_object.x_px, "y_px": sector_object.y_px}
                for sector_object in sector.objects
            ]
            tifffile.imwrite(
                temporary_directory / f"sector_{sector_number}.ome.tif",
                sector.render_planes(rng),
                shape=(plane_count, side_px, side_px, 3),
                dtype="u1",
                photometric="rgb",
                metadata={"axes": "ZYXS"} | scale_metadata,
            )
            on_progress("sectors", sector_number, sector_count)
        (temporary_directory / "truth.json").write_text(json.dumps(truth))


def simulate_morphotypes(
    output_directory: Path,
    objects_per_class: int,
    microscope: SimulatedMicroscope,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
) -> None:
    """Write a PNG crop and a PLY point cloud of each object, to one subdirectory per class.

    Both come from the same focus stacking and segmentation as a real sector's objects.
    """
    total_count = len(CLASS_NAMES) * objects_per_class
    with open_atomic_output(output_directory) as temporary_directory:
        for class_index, class_name in enumerate(CLASS_NAMES):
            class_directory = temporary_directory / class_name
            class_directory.mkdir(parents=True)
            write_simulation_marker(class_directory)
            rng = np.random.default_rng([seed, class_index])
            written_count = 0
            while written_count < objects_per_class:
                if crop_and_cloud := _render_crop_and_cloud(rng, microscope, class_name):
                    crop, ply = crop_and_cloud
                    written_count += 1
                    (class_directory / f"{written_count:05}.png").write_bytes(imagecodecs.png_encode(crop))
                    (class_directory / f"{written_count:05}.ply").write_bytes(ply)
                    on_progress("objects", class_index * objects_per_class + written_count, total_count)
        write_simulation_marker(temporary_directory)


def _render_crop_and_cloud(rng: Rng, microscope: SimulatedMicroscope, class_name: str) -> tuple[Image, bytes] | None:
    """Return one object's crop and PLY data, or None if segmentation does not detect it."""
    densities = microscope.compute_densities(rng, generate_shape(rng, class_name))
    planes = microscope.render_image(rng, np.pad(densities, ((0, 0), (16, 16), (16, 16))))
    focus_stack = FocusStackResult.from_size(*planes.shape[1:3])
    focus_stack.stack_planes(InMemoryStack(planes), 1)
    depths_um = np.arange(len(planes)) * microscope.z_step_um
    segmentation = Segmentation3d(focus_stack, microscope.um_per_px, depths_um, SlideSettings())
    if not len(segmentation.boxes):
        return None
    object_3d = segmentation.extract_object(0)
    cloud_um = convert_points_to_um(object_3d.points, object_3d.rect[:2], microscope.um_per_px, depths_um.tolist())
    return object_3d.crop, encode_ply(cloud_um, get_point_colours(object_3d.points, object_3d.crop))
