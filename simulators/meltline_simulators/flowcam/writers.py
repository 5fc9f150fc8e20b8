"""Write simulated frames in the three FlowCam output formats: raw frames, a run directory, or a CSV export.

A frame is one whole camera image, a crop is the image of one particle, and a collage is one image file that holds many
crops. VisualSpreadsheet is the FlowCam's software.
"""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import override

import cv2
import numpy as np

from meltline_calibration.particle_features import fill_missing_features
from meltline_core.types import Image
from meltline_imaging.collage import extract_crops
from meltline_imaging.segment import segment_frame, to_particle_rows
from meltline_simulators.flowcam import file_formats
from meltline_simulators.flowcam.camera import FlowCamOptics
from meltline_simulators.flowcam.file_formats import ParticleCapture

_COLLAGE_GAP_PX = 2
_UNCOMPRESSED_TIFF_OPTIONS = [cv2.IMWRITE_TIFF_COMPRESSION, 1, cv2.IMWRITE_TIFF_ROWSPERSTRIP, 1 << 16]
_LZW_TIFF_OPTIONS = [cv2.IMWRITE_TIFF_COMPRESSION, 5]
_COLLAGE_DELAY_FRAMES = 10
_MAX_DELAYED_BYTES = 2000


@dataclass(frozen=True)
class OutputOptions:
    """The output directory and format options of a `FlowCamWriter`."""

    output_directory: Path
    optics: FlowCamOptics
    background: Image
    start_time_s: float
    """The time of the first frame on the FlowCam's clock, in Unix seconds."""
    is_paced: bool
    """Whether frames arrive in real time. If not, each raw frame's modification time is set to its capture time."""
    lzw: bool
    """Whether to compress raw frames. Collages are always compressed, as in VisualSpreadsheet 4."""
    delay_writes: bool
    """Whether to leave lines and images partly written until the next frame, and to write collages late."""
    particles_per_collage: int


class FlowCamWriter(ABC):
    """The base class of the output formats. The constructor writes the files that exist when a run starts."""

    def __init__(self, options: OutputOptions) -> None:
        self._options = options
        self._run_name = options.output_directory.name
        self._particle_count = 0
        self._delayed_bytes: dict[str, bytes] = {}
        self._write_initial_files()

    def write_frame(self, image: Image, frame_index: int) -> None:
        """Complete the previous frame's delayed writes, then write the output for `image`."""
        self._flush_writes()
        self._write_frame_files(image, frame_index)

    def finish_run(self, frame_count: int) -> None:
        """Complete all delayed writes, and write the files that end a run."""
        self._flush_writes()
        self._write_final_files(frame_count)
        self._flush_writes()

    def _write_initial_files(self) -> None:
        self._write_file("cal_image_000001.tif", _encode_tiff(self._options.background, _UNCOMPRESSED_TIFF_OPTIONS))
        self._write_context_file(frame_count=0)

    @abstractmethod
    def _write_frame_files(self, image: Image, frame_index: int) -> None: ...

    def _write_final_files(self, frame_count: int) -> None:
        self._write_context_file(frame_count)

    def _write_context_file(self, frame_count: int) -> None:
        text = file_formats.format_context_file(self._options.optics, self._options.start_time_s, frame_count)
        self._write_file(f"{self._run_name}.ctx", text.encode())

    def _write_file(self, file_name: str, content: bytes) -> None:
        (self._options.output_directory / file_name).write_bytes(content)

    def _append_to_file(self, file_name: str, content: bytes) -> None:
        """Append `content`. With `delay_writes`, withhold its end until the next append or flush."""
        data = self._delayed_bytes.pop(file_name, b"") + content
        delayed_count = min(len(content) // 2, _MAX_DELAYED_BYTES) if self._options.delay_writes else 0
        with (self._options.output_directory / file_name).open("ab") as file:
            file.write(data[: len(data) - delayed_count])
        if delayed_count:
            self._delayed_bytes[file_name] = data[-delayed_count:]

    def _flush_writes(self) -> None:
        for file_name in list(self._delayed_bytes):
            self._append_to_file(file_name, b"")

    def _capture_particles(self, image: Image, frame_index: int) -> Iterator[ParticleCapture]:
        optics = self._options.optics
        segmentation = segment_frame(
            image, self._options.background, file_formats.SEGMENTATION_SETTINGS, optics.um_per_px, optics.region_px
        )
        rows = to_particle_rows(segmentation.measurements)
        fill_missing_features(rows, optics.um_per_px, optics.fringe_px)
        origins_px = segmentation.crop_rectangles[:, :2].tolist()
        crops = extract_crops(image, segmentation.crop_rectangles)
        for row, (left_px, top_px), crop, mask in zip(rows, origins_px, crops, segmentation.masks, strict=True):
            self._particle_count += 1
            yield ParticleCapture(self._particle_count, frame_index, left_px, top_px, crop, mask, row)


class RawFrameWriter(FlowCamWriter):
    """Writes each frame as a TIFF file, without segmenting it."""

    @override
    def _write_frame_files(self, image: Image, frame_index: int) -> None:
        file_name = f"rawfile_{frame_index:06d}.tif"
        tiff_options = _LZW_TIFF_OPTIONS if self._options.lzw else _UNCOMPRESSED_TIFF_OPTIONS
        self._append_to_file(file_name, _encode_tiff(image, tiff_options))
        if not self._options.is_paced:
            capture_time_s = self._options.start_time_s + frame_index / self._options.optics.frames_per_s
            self._flush_writes()
            os.utime(self._options.output_directory / file_name, (capture_time_s, capture_time_s))


class _Collage:
    """An image and a binary mask, which are filled with crops row by row."""

    def __init__(self, name: str, background: Image) -> None:
        self.name = name
        self.image: Image = np.zeros_like(background)
        self.mask: Image = np.zeros_like(background)
        self.particle_count = 0
        self._cursor_x_px = 0
        self._row_top_px = 0
        self._row_bottom_px = 0

    def can_fit(self, crop: Image) -> bool:
        """Return whether `crop` fits above the collage's bottom edge."""
        _, y = self._find_position(crop)
        return y + len(crop) <= len(self.image)

    def add_particle(self, capture: ParticleCapture) -> tuple[int, int]:
        """Copy the crop and mask of `capture` into the collage, and return their top-left corner."""
        height, width = capture.crop.shape
        x, y = self._find_position(capture.crop)
        self.image[y : y + height, x : x + width] = capture.crop
        self.mask[y : y + height, x : x + width] = 255 * capture.mask
        self.particle_count += 1
        self._cursor_x_px = x + width + _COLLAGE_GAP_PX
        self._row_top_px = y
        self._row_bottom_px = max(self._row_bottom_px, y + height + _COLLAGE_GAP_PX)
        return x, y

    def _find_position(self, crop: Image) -> tuple[int, int]:
        if self._cursor_x_px + crop.shape[1] > self.image.shape[1]:
            return 0, self._row_bottom_px
        return self._cursor_x_px, self._row_top_px


class RunDirectoryWriter(FlowCamWriter):
    """Writes a VisualSpreadsheet run: a `.lst` file, collages, a `.ctx` file and a summary."""

    def __init__(self, options: OutputOptions) -> None:
        super().__init__(options)
        self._pending_collages: deque[tuple[int, _Collage]] = deque()
        """Full collages that are not yet written, each with the index of the frame at which it became full."""
        self._collage_count = 0
        self._collage = self._create_collage()

    @override
    def _write_initial_files(self) -> None:
        super()._write_initial_files()
        self._append_to_file(f"{self._run_name}.lst", file_formats.LIST_HEADER.encode())

    @override
    def _write_frame_files(self, image: Image, frame_index: int) -> None:
        options = self._options
        rows = []
        for capture in self._capture_particles(image, frame_index):
            if not self._collage.can_fit(capture.crop) or self._collage.particle_count == options.particles_per_collage:
                self._pending_collages.append((frame_index, self._collage))
                self._collage = self._create_collage()
            position_px = self._collage.add_particle(capture)
            file_name = f"{self._collage.name}.tif"
            rows.append(
                file_formats.format_list_row(capture, options.optics, options.start_time_s, file_name, position_px)
            )
        self._append_to_file(f"{self._run_name}.lst", "".join(rows).encode())
        delay_frames = _COLLAGE_DELAY_FRAMES if options.delay_writes else 0
        self._write_pending_collages(max_frame_index=frame_index - delay_frames)

    @override
    def _write_final_files(self, frame_count: int) -> None:
        if self._collage.particle_count:
            self._pending_collages.append((frame_count, self._collage))
        self._write_pending_collages(max_frame_index=frame_count)
        self._flush_writes()
        self._write_context_file(frame_count)
        summary = file_formats.format_run_summary(self._options.optics, frame_count, self._particle_count)
        self._write_file(f"{self._run_name}_run_summary.txt", summary.encode())

    def _create_collage(self) -> _Collage:
        self._collage_count += 1
        return _Collage(f"{self._run_name}_{self._collage_count:06d}", self._options.background)

    def _write_pending_collages(self, max_frame_index: int) -> None:
        while self._pending_collages and self._pending_collages[0][0] <= max_frame_index:
            _, collage = self._pending_collages.popleft()
            self._append_to_file(f"{collage.name}.tif", _encode_tiff(np.dstack([collage.image] * 3), _LZW_TIFF_OPTIONS))
            self._append_to_file(f"{collage.name}_bin.tif", _encode_tiff(collage.mask, _LZW_TIFF_OPTIONS))


class FlowCamExportWriter(FlowCamWriter):
    """Writes a VisualSpreadsheet export: a CSV file, one PNG file per particle, and a summary."""

    @override
    def _write_initial_files(self) -> None:
        self._append_to_file(f"{self._run_name}.csv", file_formats.EXPORT_HEADER.encode())

    @override
    def _write_frame_files(self, image: Image, frame_index: int) -> None:
        options = self._options
        for capture in self._capture_particles(image, frame_index):
            png = cv2.imencode(".png", capture.crop)[1].tobytes()
            self._append_to_file(f"{self._run_name}_{capture.capture_id:05d}.png", png)
            row = file_formats.format_export_row(capture, options.optics, options.start_time_s, self._run_name)
            self._append_to_file(f"{self._run_name}.csv", row.encode())

    @override
    def _write_final_files(self, frame_count: int) -> None:
        summary = file_formats.format_export_summary(self._options.optics, frame_count, self._particle_count)
        self._write_file(f"{self._run_name}_summary.csv", summary.encode())


def _encode_tiff(image: Image, options: list[int]) -> bytes:
    return cv2.imencode(".tif", image, options)[1].tobytes()
