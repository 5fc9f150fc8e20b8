"""A container that stores many small particle images (crops) of different sizes in one contiguous buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from meltline_core.types import Array, Columns, Image

CROP_SHAPE_COLUMNS = ("crop_height_px", "crop_width_px", "crop_channels")


def stack_crop_shapes(particles: Array | Columns) -> NDArray[np.int32]:
    """Return `CropBuffer.shapes` for the stored crops of `particles`, which have `CROP_SHAPE_COLUMNS`."""
    return np.stack([particles[name] for name in CROP_SHAPE_COLUMNS], axis=1).astype(np.int32)


@dataclass(frozen=True)
class CropBuffer:
    """A sequence of 8-bit images, concatenated in row-major order. A crop without pixels has the shape (0, 0, 0)."""

    pixels: Image
    """The bytes of all crops, as a 1-D array."""
    shapes: NDArray[np.int32]
    """(n, 3): the height, width and channel count (1, or 3 for RGB) of each crop."""
    point_clouds_um: Sequence[Array] = ()
    """The (n, 3) point cloud of each crop after focus stacking; otherwise empty."""

    @classmethod
    def from_images(cls, images: Sequence[Image], point_clouds_um: Sequence[Array] = ()) -> Self:
        """Copy greyscale or RGB `images` into a new buffer."""
        shapes = np.array([(*image.shape, 1)[:3] for image in images], np.int32).reshape(-1, 3)
        pixels = np.concatenate([np.empty(0, np.uint8), *(image.ravel() for image in images)])
        return cls(pixels, shapes, point_clouds_um)

    @classmethod
    def from_buffers(cls, buffers: Sequence[Self]) -> Self:
        """Concatenate the crops of `buffers`, without their point clouds."""
        pixels = np.concatenate([buffer.pixels for buffer in buffers])
        shapes = np.concatenate([buffer.shapes for buffer in buffers])
        return cls(pixels, shapes)

    @cached_property
    def byte_counts(self) -> NDArray[np.int64]:
        """The size of each crop in bytes."""
        return np.asarray(self.shapes.prod(axis=1, dtype=np.int64))

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """The index in `pixels` at which each crop starts."""
        return np.cumsum(self.byte_counts) - self.byte_counts

    def filter_pixels(self, keep_mask: NDArray[np.bool_]) -> Self:
        """Return a buffer of the same length in which the crops are empty where `keep_mask` is false."""
        if keep_mask.all():
            return self
        starts = self.offsets[keep_mask].tolist()
        stops = (self.offsets + self.byte_counts)[keep_mask].tolist()
        slices = (self.pixels[start:stop] for start, stop in zip(starts, stops, strict=True))
        pixels = np.concatenate([self.pixels[:0], *slices])
        return type(self)(pixels, np.where(keep_mask[:, None], self.shapes, 0), self.point_clouds_um)

    def select_rows(self, row_indices: Array) -> Self:
        """Return a copy of the crops at `row_indices`."""
        point_clouds_um = [self.point_clouds_um[index] for index in row_indices] if self.point_clouds_um else ()
        return self.from_images([self[index] for index in row_indices], point_clouds_um)

    def slice_rows(self, row_slice: slice) -> Self:
        """Return a view of the consecutive crops in `row_slice`."""
        start = int(self.byte_counts[: row_slice.start].sum())
        stop = start + int(self.byte_counts[row_slice].sum())
        return type(self)(self.pixels[start:stop], self.shapes[row_slice], self.point_clouds_um[row_slice])

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Image:
        height, width, channel_count = self.shapes[index]
        start = self.offsets[index]
        pixels = self.pixels[start : start + self.byte_counts[index]]
        return pixels.reshape((height, width, 3) if channel_count == 3 else (height, width))

    def __iter__(self) -> Iterator[Image]:
        return (self[index] for index in range(len(self)))
