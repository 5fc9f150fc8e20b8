"""The records that pass between the source, the workers and the recorder.

The source is the process that reads the input, workers analyse it, and the recorder writes the run file. A collage is
one image file that holds many crops, and a crop is the image of one particle.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from meltline_core.crop_buffer import CropBuffer, stack_crop_shapes
from meltline_core.hashing import compute_stable_hash
from meltline_core.schema.particle_columns import FRAME_DTYPE, TILE_DTYPE, create_particle_rows
from meltline_core.schema.samples import Sample
from meltline_core.schema.slides import SlideWindow
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.types import Array, Buffer

UNKNOWN_ERROR_CODE = ""
"""The code of a file rejection in a run file that stores no codes."""
FILE_CHANGED_ERROR_CODE = "changed"
"""The file no longer has the content that was recorded from it."""

WorkKind = Literal["collage", "row_images", "frames", "images", "embedded_images", "windows", "rejected"]
"""Selects the analysis for a group of work items."""

EMBEDDED_IMAGE_DTYPE = np.dtype(
    [
        ("source_id", "i8"),
        ("instrument_time_s", "f8"),
        ("frame", "i8"),
        ("left_px", "f4"),
        ("top_px", "f4"),
        ("height_px", "i4"),
        ("width_px", "i4"),
        ("channels", "i4"),
    ]
)
"""Describes one image of an `embedded_images` group, whose `arrays` are these `rows` and the concatenated `pixels`."""


class WorkItem(NamedTuple):
    """The smallest part of a sample that is committed: a frame, an image, a range of rows or a window of a slide.

    It covers the units `start` to `stop` of its sample. A unit is a frame number, a row index, a window number or the
    hash of a file name. Negative units identify rejections of whole files.
    """

    name: str
    start: int
    stop: int
    reason: str = ""
    """Why the item was rejected; empty if it was not."""
    digest: int = 0
    """A hash of the bytes of its image file, or of a file rejection's code; 0 if unknown."""
    signature: int = 0
    """A hash of that file's name, size and times. While it is unchanged, the file need not be read again."""
    modified_ns: int = 0
    rows_digest: int = 0
    """A hash of its particle rows; 0 if it has none."""

    @classmethod
    def from_file_error(cls, file_name: str, reason: str, error_code: str = "unreadable") -> WorkItem:
        """Create the rejection of a whole file. It is recorded once per `error_code`, however `reason` is worded."""
        unit = compute_file_error_unit(file_name, error_code)
        return cls(file_name, unit, unit + 1, reason, digest=compute_stable_hash(error_code))


def compute_file_error_unit(file_name: str, error_code: str) -> int:
    """Return the negative unit that identifies the rejection of `file_name` with `error_code`."""
    return -2 - compute_stable_hash(f"{replace_surrogates(file_name)}\0{error_code}")


@dataclass(frozen=True)
class WorkItemGroup:
    """Work items of one sample that are sent to a worker together."""

    sample: Sample
    kind: WorkKind
    items: list[WorkItem]
    directory: Path = Path()
    file_names: list[str | None] = field(default_factory=list)
    """A collage and its mask, or one image for each item. None where a file is absent."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """The particle rows, and any other input that is not in `file_names`."""
    background_file_names: tuple[str, ...] = ()
    """A calibration image, or the frames whose median replaces it."""
    windows: list[SlideWindow] = field(default_factory=list)
    """For a slide, one window for each item. Workers read the pixels themselves."""
    file_contents: Sequence[bytes | None] = ()
    """For each of `file_names`, the bytes that the source identified it by. Empty or None if not read yet."""

    def split_by_item(self) -> list[WorkItemGroup]:
        """Return one group for each item."""
        if len(self.items) == 1:
            return [self]
        return [self._select_item(index) for index in range(len(self.items))]

    def _select_item(self, index: int) -> WorkItemGroup:
        item_slice = slice(index, index + 1)
        return replace(
            self,
            items=self.items[item_slice],
            file_names=self.file_names[item_slice],
            windows=self.windows[item_slice],
            file_contents=self.file_contents[item_slice],
            arrays={name: values[item_slice] for name, values in self.arrays.items()},
        )


@dataclass(frozen=True)
class LoadedWork:
    """A group of work items with the contents of its files."""

    work: WorkItemGroup
    file_contents: Sequence[Buffer]
    read_errors: Sequence[str]
    """For each file, why it could not be read; empty if it could."""
    is_final: bool
    """Whether the files will not change again. If they may, a corrupt one is retried later."""
    background_contents: Sequence[Buffer] = ()
    """Empty if this worker already has the background."""


def _create_empty_byte_array() -> Array:
    return np.empty(0, np.uint8)


@dataclass(frozen=True)
class ResultBatch:
    """The results for some items of one sample, which the recorder commits atomically."""

    sample_key: int
    items: list[WorkItem]
    particles: Array = field(default_factory=lambda: create_particle_rows(0))
    """`PARTICLE_DTYPE` rows, whose `item` column indexes `items`."""
    probabilities: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """(particle count, class count): the classifier's output. Empty without a classifier."""
    embeddings: Array = field(default_factory=lambda: np.empty((0, 0), np.int8))
    """(particle count, embedding size): the model's feature vectors. Empty if it provides none."""
    crop_pixels: Array = field(default_factory=_create_empty_byte_array)
    """The bytes of the stored crops, concatenated in the order of `particles`."""
    mask_bits: Array = field(default_factory=_create_empty_byte_array)
    """The masks of those crops, with eight pixels in each byte."""
    frames: Array = field(default_factory=lambda: np.empty(0, FRAME_DTYPE))
    """`FRAME_DTYPE` rows: the camera frames that `items` cover."""
    stack_jpegs: Array = field(default_factory=_create_empty_byte_array)
    """For slides: the concatenated JPEGs of each particle's focal planes. `stack_bytes` has each particle's size."""
    cloud_points: Array = field(default_factory=lambda: np.empty(0, np.uint16))
    """After focus stacking: the concatenated (column, row, plane) points of each particle's point cloud."""
    tiles: Array = field(default_factory=lambda: np.empty(0, TILE_DTYPE))
    """For slides: `TILE_DTYPE` rows, the rectangles that were searched."""
    history_columns: dict[str, Array] = field(default_factory=dict)
    """The earlier labels and the index of each row's model, once the recorder has applied another model."""

    @property
    def crops(self) -> CropBuffer:
        """The crop of each of `particles`, without point clouds. One that is not stored has no pixels."""
        return CropBuffer(self.crop_pixels, stack_crop_shapes(self.particles))

    def build_output_columns(self, column_widths: Mapping[str, int]) -> dict[str, Array]:
        """Return the columns `probabilities` and `embedding`, which are NaN and 0 if no model has classified them."""
        if self.probabilities.size:
            return {"probabilities": self.probabilities, "embedding": self.embeddings}
        particle_count = len(self.particles)
        return {
            "probabilities": np.full((particle_count, column_widths["probabilities"]), np.nan, np.float32),
            "embedding": np.zeros((particle_count, column_widths["embedding"]), np.int8),
        }
