"""The rendered focal planes of a simulated slide, with the ground-truth box of each object."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from meltline_core.types import Array, Image
from meltline_simulators.slides.cutouts import CutoutLibrary
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.specimen import DEBRIS_CLASS, SlidePreparation, generate_slide_objects

_JPEG_TIFF_OPTIONS: dict[str, Any] = {"compression": "jpeg", "compressionargs": {"level": 92}, "subsampling": (1, 1)}


@dataclass(frozen=True)
class SimulatedScan:
    """One RGB image per focal plane, and the objects that they show."""

    scanner: SimulatedScanner
    planes: list[Image]
    class_names: list[str]
    boxes_px: Array
    """(left, top, right, bottom) of every object, including debris, in the order of `class_names`."""

    @classmethod
    def generate_random(
        cls,
        seed: Iterable[int],
        size_px: tuple[int, int],
        scanner: SimulatedScanner,
        preparation: SlidePreparation,
        cutouts: CutoutLibrary | None = None,
    ) -> SimulatedScan:
        """Generate objects and render them at `size_px` (width, height)."""
        rng = np.random.default_rng(list(seed))
        size_um = (size_px[0] * scanner.um_per_px, size_px[1] * scanner.um_per_px)
        slide_objects = generate_slide_objects(rng, size_um, preparation, cutouts)
        boxes_px = np.array([slide_object.box_um for slide_object in slide_objects]).reshape(-1, 4) / scanner.um_per_px
        planes = list(scanner.render_planes(rng, slide_objects, size_px, preparation.specks_per_mm2))
        return cls(scanner, planes, [slide_object.class_name for slide_object in slide_objects], boxes_px)

    @property
    def grains(self) -> list[tuple[str, Array]]:
        """The class name and box of each grain whose centre is inside the image."""
        height, width = self.planes[0].shape[:2]
        centres = (self.boxes_px[:, :2] + self.boxes_px[:, 2:]) / 2
        is_inside = ((centres >= 0) & (centres < (width, height))).all(axis=1)
        return [
            (self.class_names[index], self.boxes_px[index])
            for index in np.flatnonzero(is_inside)
            if self.class_names[index] != DEBRIS_CLASS
        ]

    def write_tiff(self, path: Path, tile_px: int | None = None) -> None:
        """Write the planes as a JPEG-compressed OME-TIFF, tiled if `tile_px` is given."""
        um_per_px = self.scanner.um_per_px
        metadata = {
            "axes": "ZYXS",
            "PhysicalSizeX": um_per_px,
            "PhysicalSizeY": um_per_px,
            "PhysicalSizeZ": self.scanner.z_step_um,
        }
        tile_shape = (tile_px, tile_px) if tile_px else None
        tifffile.imwrite(
            path,
            np.stack(self.planes),
            photometric="rgb",
            ome=True,
            metadata=metadata,
            tile=tile_shape,
            **_JPEG_TIFF_OPTIONS,
        )

    def write_labelme(self, path: Path, image_name: str) -> None:
        """Write the boxes of `grains` as a Labelme file that refers to `image_name`."""
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": box.round(1).reshape(2, 2).tolist()}
            for name, box in self.grains
        ]
        path.write_text(json.dumps({"shapes": shapes, "imagePath": image_name, "imageData": None, "flags": {}}))
