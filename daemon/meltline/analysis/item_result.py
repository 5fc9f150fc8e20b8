"""The result of analysing one work item, and the helpers that read an item's files.

A work item is the smallest part of a sample that is committed: a frame, an image, a range of rows or a slide's window.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import InputError
from meltline_core.schema.particle_columns import FRAME_DTYPE, TILE_DTYPE, create_particle_rows
from meltline_core.schema.work_items import LoadedWork
from meltline_core.types import Array, Buffer, Image
from meltline_imaging.decode import decode_image

_NO_PARTICLES = create_particle_rows(0)

type Images = CropBuffer | list[Image]
"""One image for each particle: in one buffer if they were extracted together, or else in a list."""


@dataclass
class ItemResult:
    """The particles of one work item.

    An item with an error may still have particles: the rows of a FlowCam's table are kept if their images are
    unreadable.
    """

    particles: Array = field(default_factory=_NO_PARTICLES.view)
    crops: Images = field(default_factory=list)
    """The image of each particle, which is empty if it has no pixels."""
    masks: Images = field(default_factory=list)
    """For each particle, which pixels of its crop belong to it. Empty if it has no mask."""
    frames: Array = field(default_factory=lambda: np.empty(0, FRAME_DTYPE))
    tiles: Array = field(default_factory=lambda: np.empty(0, TILE_DTYPE))
    """On a slide, the rectangles that were searched."""
    stack_jpegs: list[bytes] = field(default_factory=list)
    """On a slide, for each particle, the concatenated JPEGs of its crop in all planes."""
    clouds: list[Array] = field(default_factory=list)
    """After focus stacking, one array of shape (points, 3) for each particle: column, row and focal plane."""
    class_probabilities: Array | None = None
    """Shape (particles, classes), from a detector that also classifies."""
    error_message: str = ""
    is_unreachable: bool = False
    """Whether the only error is that the item's directory is unreachable."""


type ItemAnalyser = Callable[[LoadedWork], list[ItemResult]]
"""Finds and measures the particles of one kind of work, and returns one result for each item."""


def concatenate_images(image_groups: list[Images]) -> CropBuffer:
    """Return the images of all `image_groups` in one buffer."""
    buffers: list[CropBuffer] = []
    for is_buffer, groups in groupby(image_groups, lambda group: isinstance(group, CropBuffer)):
        if is_buffer:
            buffers += cast(Iterable[CropBuffer], groups)
        else:
            buffers.append(CropBuffer.from_images([image for group in groups for image in group]))
    return buffers[0] if len(buffers) == 1 else CropBuffer.from_buffers(buffers)


def get_file_content(loaded_work: LoadedWork, file_index: int) -> Buffer:
    """Return the bytes of a file of `loaded_work`. Raise InputError if it could not be read."""
    if loaded_work.read_errors[file_index]:
        raise InputError(loaded_work.read_errors[file_index])
    return loaded_work.file_contents[file_index]


def decode_item_image(loaded_work: LoadedWork, file_index: int, may_end_black: bool) -> Image:
    """Decode a file of `loaded_work`. Raise InputError if it is unreadable or corrupt."""
    return decode_image(get_file_content(loaded_work, file_index), may_end_black)
