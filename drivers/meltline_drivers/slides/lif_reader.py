"""Read the scenes of a Leica LIF file through the optional liffile library.

A scene is one scanned area with its focal planes. `scene.Scene` requests its pixels in rectangles called chunks.
"""

from functools import cached_property
from pathlib import Path
from typing import Any, override

import numpy as np

from meltline_core.errors import InputError
from meltline_core.geometry import Rect
from meltline_core.optional_dependencies import LIF_READER, require_feature
from meltline_core.schema.slides import Slide
from meltline_core.types import Array
from meltline_drivers.slides.scene import DEFAULT_CHUNK_PX, UM_PER_M, Scene, get_square_pixel_size, select_channel

_AXES_BY_DIMENSION_ID = {1: "X", 2: "Y"}
_BLUE_CHANNEL_TAG = "3"


def open_lif_scenes(path: Path, channel: int | None) -> list[Scene | InputError]:
    """Return a scene for each 2D or 3D image of the file, or the error that makes that image unreadable."""
    require_feature(LIF_READER, InputError)
    import liffile

    lif_file = liffile.LifFile(path)
    images = [image for image in lif_file.images if {"X", "Y"} <= image.sizes.keys()]
    for image in images:
        block = image.memory_block
        if block.size < image.nbytes or block.offset + block.size > path.stat().st_size:
            raise InputError(f"it is truncated: the pixels of '{image.name}' are not all there")
    scenes: list[Scene | InputError] = []
    for image in images:
        try:
            scenes.append(_LifScene(lif_file, image, channel))
        except InputError as error:  # A project file holds unrelated images, so the others are still read.
            scenes.append(error)
    return scenes


class _LifScene(Scene):
    """One image of a LIF file. In liffile's axis names, C is the channel, S the RGB sample and M the mosaic tile."""

    def __init__(self, lif_file: Any, image: Any, channel: int | None) -> None:
        self._lif_file = lif_file
        self._image = image
        self._plane_axis = _find_plane_axis(image)
        sizes = image.sizes
        self.name = image.name
        self.channel_count = sizes.get("S") or sizes.get("C", 1)
        self.um_per_px = get_square_pixel_size(_compute_step_um(image, "X"), _compute_step_um(image, "Y"))
        depths_um = image.coords.get("Z", np.empty(0)) * UM_PER_M
        self._plane_order = np.argsort(depths_um) if len(depths_um) else np.arange(sizes.get(self._plane_axis, 1))
        slide = Slide(
            planes=len(self._plane_order),
            depths_um=tuple(np.sort(depths_um).tolist()),
            width_px=sizes["X"],
            height_px=sizes["Y"],
            chunk_px=DEFAULT_CHUNK_PX,
            channel=select_channel(self.channel_count, channel),
        )
        super().__init__(slide, image.dtype)

    @cached_property
    def _pixels(self) -> Array:
        """The pixels, memory-mapped with the file's strides. liffile would copy a blue-first image entirely."""
        image = self._image
        description = image.xml_element.find("Data/Image/ImageDescription")
        channels = sorted(description.iter("ChannelDescription"), key=lambda channel: int(channel.get("BytesInc")))
        strides = {}
        for dimension in description.iter("DimensionDescription"):
            if int(dimension.get("NumberOfElements")) > 1:
                axis = _AXES_BY_DIMENSION_ID.get(int(dimension.get("DimID")), self._plane_axis)
                strides[axis] = int(dimension.get("BytesInc"))
        # Each sample has a description, so the second channel's comes after the samples of the first.
        second_channel = channels[image.sizes.get("S", 1) % len(channels)]
        strides["S"] = image.itemsize
        strides["C"] = int(second_channel.get("BytesInc"))
        block = np.memmap(self._lif_file.filepath, np.uint8, "r", image.memory_block.offset, image.memory_block.size)
        pixels: Array = np.ndarray(image.shape, image.dtype, block, strides=[strides[axis] for axis in image.sizes])
        is_blue_first = "S" in image.sizes and channels[0].get("ChannelTag") == _BLUE_CHANNEL_TAG
        return pixels[..., ::-1] if is_blue_first else pixels

    @override
    def _decode_chunk(self, plane: int, rect: Rect) -> Array:
        left, top, right, bottom = rect
        sizes = self._image.sizes
        channel_index = slice(0, 3) if self.slide.channel is None else self.slide.channel
        indices_by_axis = {
            self._plane_axis: self._plane_order[plane],
            "Y": slice(top, bottom),
            "X": slice(left, right),
            "C": channel_index,
        }
        if "S" in sizes:
            indices_by_axis["C"] = 0
            indices_by_axis["S"] = channel_index
        pixels = self._pixels[tuple(indices_by_axis[axis] for axis in sizes)]
        remaining_axes = [axis for axis in sizes if isinstance(indices_by_axis[axis], slice)]
        axis_order = [remaining_axes.index(axis) for axis in "YXCS" if axis in remaining_axes]
        return np.array(pixels.transpose(axis_order), order="C")


def _find_plane_axis(image: Any) -> str | None:
    """Return the axis whose steps are read as planes. An axis other than Z is accepted, but has no depths."""
    if "M" in image.sizes:
        raise InputError(f"'{image.name}' is a tile scan whose tiles overlap; merge it, and save that alone")
    axes = [axis for axis in image.sizes if axis not in "CSYX"]
    if len(axes) > 1 or "T" in axes:
        raise InputError(f"'{image.name}' has the axes {''.join(image.sizes)}; only focal planes and channels are read")
    return axes[0] if axes else None


def _compute_step_um(image: Any, axis: str) -> float | None:
    """Return the pixel size along `axis`, or None for an uncalibrated axis, which has no coordinates in liffile."""
    if axis not in image.coords:
        return None
    return abs(float(np.diff(image.coords[axis][:2])[0])) * UM_PER_M
