"""Read the scenes of Olympus VSI and Zeiss CZI files through the optional slideio library.

A scene is one scanned area with its focal planes. `scene.Scene` requests its pixels in rectangles called chunks.
"""

from pathlib import Path
from typing import Any, override

import numpy as np

from meltline_core.errors import InputError
from meltline_core.geometry import Rect
from meltline_core.optional_dependencies import SLIDEIO_READER, require_feature
from meltline_core.schema.slides import Slide
from meltline_core.types import Array
from meltline_drivers.slides.scene import DEFAULT_CHUNK_PX, UM_PER_M, Scene, get_square_pixel_size, select_channel

_ETS_HEADER_DTYPE = np.dtype(
    {"names": ["magic", "table_offset", "tile_count"], "formats": ["S4", "<u8", "<u4"], "offsets": [0, 32, 40]}
)
_MIN_ETS_TABLE_ROW_BYTES = 32
_CZI_HEADER_DTYPE = np.dtype(
    {"names": ["directory_offset", "is_update_pending"], "formats": ["<i8", "<i4"], "offsets": [84, 100]}
)
_AUXILIARY_SCENE_NAMES = ("overview", "label")


def open_slideio_scenes(path: Path, channel: int | None) -> list[Scene]:
    """Return the scenes of a VSI or CZI file, without its overview and label images."""
    require_feature(SLIDEIO_READER, InputError)
    import slideio

    driver_name = path.suffix[1:].upper()
    if driver_name == "VSI":
        _check_vsi_complete(path)
    else:
        _check_czi_complete(path)
    slide = slideio.open_slide(str(path), driver_name)
    scenes = [slide.get_scene(index) for index in range(slide.num_scenes)]
    is_blue_first = driver_name == "CZI" and "PixelType>Bgr" in slide.raw_metadata
    return [
        _SlideioScene(scene, channel, is_blue_first)
        for scene in scenes
        if scene.name.lower() not in _AUXILIARY_SCENE_NAMES
    ]


def list_vsi_pixel_files(vsi_path: Path) -> list[Path]:
    """Return the ETS files that hold the pixels of a VSI slide. The .vsi file holds only a preview."""
    return sorted(vsi_path.with_name(f"_{vsi_path.stem}_").glob("*/*.ets"))


class _SlideioScene(Scene):
    def __init__(self, scene: Any, channel: int | None, is_blue_first: bool) -> None:
        if scene.num_t_frames > 1:
            raise InputError("it is a time series; only focal planes and channels are read")
        self._scene = scene
        self._rgb_channels = [2, 1, 0] if is_blue_first else [0, 1, 2]
        self.name = scene.name
        self.channel_count = scene.num_channels
        self.um_per_px = get_square_pixel_size(*(size_m * UM_PER_M for size_m in scene.resolution))
        plane_count = scene.num_z_slices
        step_um = scene.z_resolution * UM_PER_M
        slide = Slide(
            planes=plane_count,
            depths_um=tuple(plane * step_um for plane in range(plane_count)) if step_um else (),
            width_px=scene.size[0],
            height_px=scene.size[1],
            chunk_px=DEFAULT_CHUNK_PX,
            channel=select_channel(self.channel_count, channel),
        )
        super().__init__(slide, np.dtype(scene.get_channel_data_type(slide.channel or 0)))

    @override
    def _decode_chunk(self, plane: int, rect: Rect) -> Array:
        left, top, right, bottom = rect
        channels = self._rgb_channels if self.slide.channel is None else [self.slide.channel]
        block_rect = (left, top, right - left, bottom - top)
        unscaled_size = (0, 0)
        return np.asarray(self._scene.read_block(block_rect, unscaled_size, channels, (plane, plane + 1)))


def _check_vsi_complete(path: Path) -> None:
    ets_paths = list_vsi_pixel_files(path)
    if not ets_paths:
        raise InputError(
            f"it holds only a preview; its pixels are in a folder _{path.stem}_, which is missing or empty"
        )
    for ets_path in ets_paths:
        if not _is_ets_complete(ets_path):
            raise InputError(f"{ets_path.relative_to(path.parent)} is truncated")


def _is_ets_complete(path: Path) -> bool:
    """Return whether the file is long enough for its tile table, which is written last."""
    headers = np.fromfile(path, _ETS_HEADER_DTYPE, 1)
    if not len(headers):
        return False
    min_table_bytes = _MIN_ETS_TABLE_ROW_BYTES * int(headers[0]["tile_count"])
    return 0 < int(headers[0]["table_offset"]) <= path.stat().st_size - min_table_bytes


def _check_czi_complete(path: Path) -> None:
    headers = np.fromfile(path, _CZI_HEADER_DTYPE, 1)
    if (
        not len(headers)
        or headers[0]["is_update_pending"]
        or not 0 < headers[0]["directory_offset"] < path.stat().st_size
    ):
        raise InputError("it is truncated: its directory of tiles is not there")
