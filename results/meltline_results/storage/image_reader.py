"""Read particles' crops, masks, focal stacks and point clouds from a run file.

Each kind of image is stored in one flat dataset. A particle's part of it, a segment, starts at the offset in the
particle's row. The parameter `rows` must hold `IMAGE_COLUMNS` in every function of this module.

A crop is the image of one particle, and a focal stack is its crop in every focal plane.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np

from meltline_core.crop_buffer import CropBuffer, stack_crop_shapes
from meltline_core.geometry import convert_points_to_um
from meltline_core.types import Array, Columns, Image
from meltline_results.storage.reader import RunFileReader


class ImageDataset(NamedTuple):
    """The location of one kind of image in a run file."""

    table: str
    dataset_name: str
    offset_column: str
    """The particle column that holds the start of each segment."""


class StoredLengths(NamedTuple):
    """The length of each particle's segments, in the order of `IMAGE_DATASETS`."""

    crop: Array
    mask: Array
    stack: Array
    cloud: Array


_CROPS = ImageDataset("crops", "pixels", "crop_offset")
_MASKS = ImageDataset("masks", "bits", "mask_offset")
_STACKS = ImageDataset("stacks", "jpegs", "stack_offset")
_CLOUDS = ImageDataset("clouds", "points", "cloud_offset")
IMAGE_DATASETS = (_CROPS, _MASKS, _STACKS, _CLOUDS)
IMAGE_COLUMNS = (
    "crop_height_px",
    "crop_width_px",
    "crop_channels",
    "has_mask",
    "crop_offset",
    "mask_offset",
    "stack_offset",
    "stack_bytes",
    "cloud_offset",
    "points",
)
"""The particle columns that give the position and shape of every segment."""
CLOUD_COLUMNS = ("sample", "crop_left_px", "crop_top_px")
"""The additional columns that `iter_clouds` needs."""

_RGB_CHANNEL_COUNT = 3
_VALUES_PER_POINT = 3
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_READ_BLOCK_BYTES = 1 << 23
_MAX_GAP_BYTES = 1 << 16
"""Segments that are further apart than this are read separately."""


def encode_png(image: Image) -> bytes:
    """Return `image` as a PNG file. Camera noise has no repeats, so Huffman coding alone is faster and smaller."""
    pixels = np.ascontiguousarray(image)
    png = imagecodecs.PNG
    return bytes(imagecodecs.png_encode(pixels, level=1, filter=png.FILTER.SUB, strategy=png.STRATEGY.HUFFMAN_ONLY))


def compute_stored_lengths(rows: Array | Columns) -> StoredLengths:
    """Return the number of values that each particle has in each of `IMAGE_DATASETS`."""
    pixel_counts = rows["crop_height_px"].astype(np.int64) * rows["crop_width_px"]
    packed_mask_bytes = (pixel_counts + 7) // 8
    cloud_lengths = _VALUES_PER_POINT * rows["points"].astype(np.int64)
    return StoredLengths(
        crop=pixel_counts * rows["crop_channels"],
        mask=np.where(rows["has_mask"], packed_mask_bytes, 0),
        stack=rows["stack_bytes"].astype(np.int64),
        cloud=np.where(pixel_counts > 0, cloud_lengths, 0),
    )


def iter_crops(reader: RunFileReader, rows: Columns) -> Iterator[Image | None]:
    """Yield each particle's crop, as grey (height, width) or RGB (height, width, 3), or None if it is not stored."""
    segments = _iter_segments(reader, _CROPS, rows, compute_stored_lengths(rows).crop)
    for pixels, height, width, channel_count in zip(
        segments,
        rows["crop_height_px"].tolist(),
        rows["crop_width_px"].tolist(),
        rows["crop_channels"].tolist(),
        strict=True,
    ):
        if not len(pixels):
            yield None
        elif channel_count == _RGB_CHANNEL_COUNT:
            yield pixels.reshape(height, width, channel_count)
        else:
            yield pixels.reshape(height, width)


def read_crop_buffer(reader: RunFileReader, rows: Columns) -> CropBuffer:
    """Return the crops of `rows` in one buffer, in which a crop that is not stored has no pixels."""
    lengths = compute_stored_lengths(rows).crop
    pixel_blocks = [np.empty(0, np.uint8)]
    blocks = iter_segment_blocks(reader, _CROPS.table, _CROPS.dataset_name, rows[_CROPS.offset_column], lengths)
    for pixels, block_offsets, block_lengths in blocks:
        if len(pixels) == block_lengths.sum():
            pixel_blocks.append(pixels)
        else:
            segments = zip(block_offsets.tolist(), block_lengths.tolist(), strict=True)
            pixel_blocks += [pixels[offset : offset + length] for offset, length in segments]
    shapes = stack_crop_shapes(rows)
    shapes[lengths == 0] = 0
    return CropBuffer(np.concatenate(pixel_blocks), shapes)


def iter_masks(reader: RunFileReader, rows: Columns) -> Iterator[Array | None]:
    """Yield each particle's boolean mask, of shape (height, width), or None if it is not stored."""
    segments = _iter_segments(reader, _MASKS, rows, compute_stored_lengths(rows).mask)
    shapes = zip(rows["crop_height_px"].tolist(), rows["crop_width_px"].tolist(), strict=True)
    for packed_bits, shape in zip(segments, shapes, strict=True):
        if len(packed_bits):
            yield np.unpackbits(packed_bits, count=math.prod(shape)).reshape(shape).astype(bool)
        else:
            yield None


def iter_stacks(reader: RunFileReader, rows: Columns) -> Iterator[list[Image]]:
    """Yield each particle's crops in all focal planes, in order of depth. `rows` also needs the column `plane`.

    Without a stored stack, the list holds only the sharpest crop, or is empty if that is not stored either.
    """
    segments = _iter_segments(reader, _STACKS, rows, rows["stack_bytes"])
    sharpest_planes = rows["plane"].clip(0).tolist()
    for jpegs, crop, plane in zip(segments, iter_crops(reader, rows), sharpest_planes, strict=True):
        jpeg_bodies = jpegs.tobytes().split(_JPEG_SIGNATURE)[1:]
        stack = [np.asarray(imagecodecs.jpeg8_decode(_JPEG_SIGNATURE + body)) for body in jpeg_bodies]
        # The crop is the lossless copy of the sharpest plane.
        stack[plane : plane + 1] = [] if crop is None else [crop]
        yield stack


def iter_clouds(reader: RunFileReader, rows: Columns) -> Iterator[tuple[Array, Array]]:
    """Yield each particle's points twice: as stored (column, row, plane), and in µm on the slide.

    Both arrays have the shape (point count, 3). `rows` also needs `CLOUD_COLUMNS`.
    """
    segments = _iter_segments(reader, _CLOUDS, rows, compute_stored_lengths(rows).cloud)
    origins_px = zip(rows["crop_left_px"].tolist(), rows["crop_top_px"].tolist(), strict=True)
    for values, sample_index, origin_px in zip(segments, rows["sample"].tolist(), origins_px, strict=True):
        sample = reader.samples[sample_index]
        plane_depths_um = sample.slide.depths_um if sample.slide else ()
        points = values.reshape(-1, _VALUES_PER_POINT)
        yield points, convert_points_to_um(points, origin_px, sample.um_per_px, plane_depths_um)


def iter_segment_blocks(
    reader: RunFileReader, table: str, dataset_name: str, offsets: Array, lengths: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Read nearby segments together. Yield each block's values, and its segments' offsets in them and lengths."""
    if not len(offsets):
        return
    gaps = offsets[1:] - (offsets + lengths)[:-1]
    crosses_block_boundary = np.diff(offsets // _READ_BLOCK_BYTES) != 0
    split_indices = np.flatnonzero((gaps < 0) | (gaps > _MAX_GAP_BYTES) | crosses_block_boundary) + 1
    for block_offsets, block_lengths in zip(
        np.split(offsets, split_indices), np.split(lengths, split_indices), strict=True
    ):
        block = slice(int(block_offsets[0]), int(block_offsets[-1] + block_lengths[-1]))
        yield reader.read_column(table, dataset_name, block), block_offsets - block.start, block_lengths


def _iter_segments(reader: RunFileReader, dataset: ImageDataset, rows: Columns, lengths: Array) -> Iterator[Array]:
    blocks = iter_segment_blocks(reader, dataset.table, dataset.dataset_name, rows[dataset.offset_column], lengths)
    for values, block_offsets, block_lengths in blocks:
        for offset, length in zip(block_offsets.tolist(), block_lengths.tolist(), strict=True):
            yield values[offset : offset + length]
