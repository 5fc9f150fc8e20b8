"""Create the slides, annotated fields and models of the benchmarks, and cache them in the work directory."""

import json
import shutil
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from benchmarks.inputs import LABELLED_DATA_DIRECTORY, WORK_DIRECTORY
from meltline.cli.app import app
from meltline_core.io.atomic_output import open_atomic_output
from meltline_core.simulation_marker import write_simulation_marker
from meltline_simulators.slides.ndpi import write_ndpi
from meltline_simulators.slides.scan import SimulatedScan
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.specimen import SlidePreparation

SLIDE_DATA_DIRECTORY = LABELLED_DATA_DIRECTORY.parent.parent / "slides"
TILE_PX = 1024
UM_PER_PX = 0.225
_PATCH_TILES = 3
_CUTOUT_ARGUMENTS = (
    "--grains",
    SLIDE_DATA_DIRECTORY / "durand-fossil-grains",
    "--debris",
    LABELLED_DATA_DIRECTORY / "Detritus.zip",
    "--debris",
    LABELLED_DATA_DIRECTORY / "Fibers.zip",
)


def run_cached_command(name: str, *arguments: object) -> Path:
    """Run a meltline command with an output path after `arguments`, unless that path exists, and return the path."""
    path = WORK_DIRECTORY / "slides" / name
    if not path.exists():
        app([*map(str, arguments), str(path)], standalone_mode=False)
    return path


def create_training_fields() -> Path:
    """Return a directory of 4,000 simulated, annotated fields."""
    for seed, name in enumerate("ab"):
        run_cached_command(f"train/{name}", "simulate", "fields", "--count", 2000, "--seed", seed, *_CUTOUT_ARGUMENTS)
    return WORK_DIRECTORY / "slides" / "train"


def create_test_fields() -> Path:
    """Return a directory of 200 simulated, annotated fields of another seed."""
    return run_cached_command("test", "simulate", "fields", "--count", 200, "--seed", 2, *_CUTOUT_ARGUMENTS)


def copy_real_fields() -> Path:
    """Return a directory of the three annotated real fields, with the Barro Colorado table converted to Labelme."""

    def write_contents(directory: Path) -> None:
        for name in ("paleopollen-sample/PAL1999/img_stack_w_annot", "tofsi-stack", "kong-bci-stack/planes"):
            shutil.copytree(SLIDE_DATA_DIRECTORY / name, directory / name.split("-")[0], copy_function=shutil.copyfile)
        lines = (SLIDE_DATA_DIRECTORY / "kong-bci-stack" / "ExampleMetaDataPart.txt").read_text("latin-1").splitlines()
        rows = [cells for cells in map(str.split, lines) if cells[1:4] == ["185", "5000", "15000"]]
        shapes = []
        for row in rows:
            x, y = map(float, row[5:7])
            radius_px = float(row[8])
            shapes.append({"label": row[-1], "shape_type": "circle", "points": [[x, y], [x + radius_px, y]]})
        (directory / "kong").chmod(0o755)
        min((directory / "kong").iterdir()).with_suffix(".json").write_text(json.dumps({"shapes": shapes}))

    return create_cached_directory("real", write_contents)


def create_tile_directory(column_count: int, row_count: int) -> Path:
    """Return a simulated slide that has a directory of nine PNG planes for each tile."""

    def write_contents(directory: Path) -> None:
        for column, row in product(range(column_count), range(row_count)):
            tile_directory = directory / f"{column * TILE_PX}x_{row * TILE_PX}y"
            tile_directory.mkdir()
            for plane in range(9):
                path = tile_directory / f"{plane}z.png"
                original_name = f"{column % _PATCH_TILES * TILE_PX}x_{row % _PATCH_TILES * TILE_PX}y"
                if original_name == tile_directory.name:
                    path.write_bytes(_encode_tile("png", plane, column, row))
                else:
                    path.hardlink_to(directory / original_name / path.name)
        (directory / "metadata.json").write_text(json.dumps({"ome_metadata": {"calibration": UM_PER_PX}}))

    return create_cached_directory(f"tiles-{column_count}x{row_count}", write_contents)


def create_ndpi_slide(column_count: int, row_count: int) -> Path:
    """Return a directory with a simulated slide as one NDPI file."""

    def write_contents(directory: Path) -> None:
        repeats = (-(-row_count // _PATCH_TILES), -(-column_count // _PATCH_TILES), 1)
        planes = [
            np.tile(plane, repeats)[: row_count * TILE_PX, : column_count * TILE_PX] for plane in _render_patch().planes
        ]
        write_ndpi(directory / "slide.ndpi", planes, _render_patch().scanner.depths_um, UM_PER_PX)

    return create_cached_directory(f"ndpi-{column_count}x{row_count}", write_contents)


def create_ome_tiff_slide(side_px: int) -> Path:
    """Return a directory with a square simulated slide as one tiled OME-TIFF."""

    def write_contents(directory: Path) -> None:
        cells = np.ndindex(9, *[-(-side_px // TILE_PX)] * 2)
        tiles = (_encode_tile("jpeg", plane, column % _PATCH_TILES, row % _PATCH_TILES) for plane, row, column in cells)
        options = {"tile": (TILE_PX, TILE_PX), "compression": "jpeg", "photometric": "rgb", "bigtiff": True}
        metadata = {"axes": "ZYXS", "PhysicalSizeX": UM_PER_PX}
        tifffile.imwrite(
            directory / "slide.ome.tif", tiles, shape=(9, side_px, side_px, 3), dtype="u1", metadata=metadata, **options
        )

    return create_cached_directory(f"ome-{side_px}", write_contents)


@cache
def _render_patch() -> SimulatedScan:
    """Return the area that large slides repeat. Rendering all of a slide would take hours."""
    return SimulatedScan.generate_random(
        [11], (_PATCH_TILES * TILE_PX,) * 2, SimulatedScanner(UM_PER_PX), SlidePreparation()
    )


@cache
def _encode_tile(codec: str, plane: int, column: int, row: int) -> bytes:
    tile = np.ascontiguousarray(_render_patch().planes[plane][row * TILE_PX :, column * TILE_PX :][:TILE_PX, :TILE_PX])
    return bytes(imagecodecs.png_encode(tile) if codec == "png" else imagecodecs.jpeg8_encode(tile, level=90))


def create_cached_directory(name: str, write_contents: Callable[[Path], None]) -> Path:
    """Return the directory `name`, which `write_contents` fills on first use."""
    directory = WORK_DIRECTORY / "slides" / name
    if not directory.exists():
        with open_atomic_output(directory) as temporary_directory:
            temporary_directory.mkdir()
            write_contents(temporary_directory)
            if name != "real":
                write_simulation_marker(temporary_directory)
    return directory
