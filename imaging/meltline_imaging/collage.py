"""Extraction of particle crops from a FlowCam collage, and of masks from the vendor's outline (`.edg`) files.

A collage is one image file that holds many crops, and a crop is the image of one particle. Each crop's rectangle comes
from the list, which is the FlowCam's table of particles.
"""

import cv2
import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import InputError
from meltline_core.jit import compile_kernel
from meltline_core.limits import MAX_CROP_BYTES_PER_ITEM
from meltline_core.types import Array, Image
from meltline_imaging.contours import CHAIN_CODE_DX, CHAIN_CODE_DY
from meltline_imaging.kernel_views import UINT64_BYTES, create_uint64_view, to_read_only

EMPTY_IMAGE: Image = np.empty((0, 0), np.uint8)
_MAX_PARTICLE_ID_DIGITS = 19
_CHAIN_CODE_DIGITS = b"12345678"
_STEP_BY_CHAIN_CODE = np.zeros((256, 2), np.int32)
"""The (x, y) step for each byte value of a chain code; (0, 0) for any byte but the digits 1 to 8."""
_STEP_BY_CHAIN_CODE[ord("1") : ord("9")] = np.stack([CHAIN_CODE_DX, CHAIN_CODE_DY], axis=1)


def extract_crops(image: Image, rectangles: Array) -> CropBuffer:
    """Return a copy of the part of `image` at each row of left, top, width and height in `rectangles`."""
    corners = rectangles[:, :2].astype(np.int64)
    sizes = np.maximum(rectangles[:, 2:], 0, dtype=np.int64)
    image_height, image_width, channel_count = (*image.shape, 1)[:3]
    if (corners < 0).any() or (sizes > (image_width, image_height) - corners).any():
        raise InputError(f"the list places particles outside this image of {image_width} × {image_height}")
    sizes[~sizes.all(axis=1)] = 0
    widths, heights = sizes.T.copy()
    if np.dot(widths, heights) > MAX_CROP_BYTES_PER_ITEM:
        raise InputError(f"the image's crops exceed the limit of {MAX_CROP_BYTES_PER_ITEM:,} pixels")
    offsets = (corners[:, 1] * image_width + corners[:, 0]) * channel_count
    pixels = _concatenate_blocks(
        image, offsets, widths * channel_count, heights, image_width * channel_count, alignment=1
    )
    shapes = np.empty((len(sizes), 3), np.int32)
    shapes[:, :2] = sizes[:, ::-1]
    shapes[:, 2] = channel_count
    return CropBuffer(pixels, shapes)


def rasterise_edg_outlines(edg_lines: bytes, particle_ids: Array, rectangles: Array) -> CropBuffer:
    """Return a filled mask for each particle, which is empty if one of its `.edg` lines is missing or corrupt."""
    contours_by_id: dict[int, list[Array | None]] = {}
    for line in edg_lines.splitlines():
        id_text, _, chain_code = line.partition(b",")
        if id_text.strip().isdigit() and len(id_text) <= _MAX_PARTICLE_ID_DIGITS:
            contours_by_id.setdefault(int(id_text), []).append(_parse_chain_code(chain_code))
    masks = []
    for particle_id, (left, top, width, height) in zip(particle_ids.tolist(), rectangles.tolist(), strict=True):
        contours = [contour for contour in contours_by_id.get(particle_id, ()) if contour is not None]
        mask = EMPTY_IMAGE
        if contours and len(contours) == len(contours_by_id[particle_id]) and width and height:
            mask = np.zeros((height, width), np.uint8)
            for contour in contours:
                cv2.fillPoly(mask, [contour], 1, offset=(-left, -top))
        masks.append(mask if np.count_nonzero(mask) else EMPTY_IMAGE)
    return CropBuffer.from_images(masks)


def pack_masks(masks: CropBuffer) -> Array:
    """Concatenate `masks` at one bit per pixel, each starting on a byte boundary."""
    row_counts = np.ones(len(masks), np.int64)
    is_set = (masks.pixels != 0).view(np.uint8)
    return np.packbits(_concatenate_blocks(is_set, masks.offsets, masks.byte_counts, row_counts, 0, alignment=8))


def _concatenate_blocks(
    source: Image, offsets: Array, row_bytes: Array, row_counts: Array, stride: int, alignment: int
) -> Image:
    """Concatenate blocks of the bytes of `source`, padding each with zeros to a multiple of `alignment`.

    A block starts at one of `offsets`, and has `row_counts` rows of `row_bytes` that are `stride` bytes apart.
    """
    source = to_read_only(source).reshape(-1)
    block_bytes = (row_bytes * row_counts + alignment - 1) // alignment * alignment
    target = np.empty(block_bytes.sum(), np.uint8)
    source_views = source, create_uint64_view(source)
    target_views = target, create_uint64_view(target)
    _copy_blocks(source_views, offsets, row_bytes, row_counts, stride, target_views, block_bytes)
    return target


@compile_kernel
def _copy_blocks(
    source_views: tuple[Array, Array],
    offsets: Array,
    row_bytes: Array,
    row_counts: Array,
    stride: int,
    target_views: tuple[Array, Array],
    block_bytes: Array,
) -> None:
    """Fill the target of `_concatenate_blocks`. Each pair of views is a byte array and its `create_uint64_view`."""
    source, source_uint64 = source_views
    target, target_uint64 = target_views
    target_offset = 0
    for index in range(len(offsets)):
        block_stop = target_offset + block_bytes[index]
        length = row_bytes[index]
        for y in range(row_counts[index]):
            offset = offsets[index] + y * stride
            if length < UINT64_BYTES:
                for x in range(length):
                    target[target_offset + x] = source[offset + x]
            else:
                last_x = length - UINT64_BYTES  # The last copy may overlap the one before it.
                for x in range(0, last_x, UINT64_BYTES):
                    target_uint64[np.uint64(target_offset + x)] = source_uint64[np.uint64(offset + x)]
                target_uint64[target_offset + last_x] = source_uint64[offset + last_x]
            target_offset += length
        while target_offset < block_stop:
            target[target_offset] = 0
            target_offset += 1


def _parse_chain_code(text: bytes) -> Array | None:
    """Return the (x, y) vertices of 'step count,x,y,directions', or None if `text` is corrupt."""
    try:
        step_count, x, y, directions = text.split(b",")
        directions = directions.strip()
        if len(directions) != int(step_count) or directions.translate(None, _CHAIN_CODE_DIGITS):
            return None
        steps = _STEP_BY_CHAIN_CODE.take(np.frombuffer(b"0" + directions, np.uint8), axis=0)
        steps[0] = np.int16(int(x)), np.int16(int(y))
    except ValueError, OverflowError:
        return None
    return np.add.accumulate(steps, dtype=np.int32)
