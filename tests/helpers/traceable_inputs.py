"""Generates small FlowCam inputs whose particles can be identified in a run file.

Each particle has a unique number. Its random pixels identify it, and so does the diameter in its table row, if it has
one. A test can therefore detect a particle that is lost, recorded twice, or stored with another particle's pixels.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

import cv2
import numpy as np

INPUT_KINDS = ("list", "export", "frames", "images")
"""A `.lst` table with collages (images of many crops), a CSV with an image per row, raw frames, and plain images."""
TABLE_KINDS = ("list", "export")
"""The input kinds that have a table with a row for each particle."""
ROWS_PER_COLLAGE = 4
NO_PARTICLE = -1
"""The number of a recorded crop that matches no generated particle."""

_CROP_PX = 16
_BODY_PX = 8
_DARK_LEVEL = 100
"""A particle's body is darker than this grey level, and the background is lighter."""
_FRAME_SHAPE = (40, 96)
_FRAME_CROP_TOP_PX = 12
_FRAME_CROP_LEFTS_PX = (8, 64)
_COLLAGE_SHAPE = (400, 400)
_COLLAGE_GAP_PX = 2
_BASE_DIAMETER_UM = 5
_NUMBERS_PER_UM = 100
_LIST_FIELDS = (
    "id image_x image_y image_w image_h src_x src_y src_image cal_image cal_const abd_diameter timestamp collage_file"
)
_CSV_HEADER = "Particle ID,Image Width,Image Height,Capture X,Capture Y,Source Image,Diameter (ABD),Timestamp\n"


@dataclass(frozen=True)
class TraceableParticle:
    """A generated particle, and the file contents that represent it."""

    number: int
    image_bytes: bytes
    """The content of the file that has its pixels."""
    image_name: str
    row: bytes = b""
    """Its line in the table, or empty if the input kind has no table."""


class RowIdentity(NamedTuple):
    """The generated particle that a row of a run file represents, determined in two independent ways."""

    number_by_row: int | None
    """Decoded from the diameter. Equal to `number_by_pixels` if the input kind has no table."""
    number_by_pixels: int | None
    """Looked up from the crop: None if the row has no crop, and NO_PARTICLE if the crop is unknown."""


@dataclass
class InputRun:
    """The files of one instrument run, held in memory."""

    kind: str
    file_writes: list[tuple[str, bytes]] = field(default_factory=list)
    """Each file's name and full content, in the instrument's write order. A table appears again each time it grows."""
    particles: list[TraceableParticle] = field(default_factory=list)

    @property
    def particle_numbers(self):
        """The value that `InputRunFactory.count_particles` returns if exactly this run was recorded."""
        return Counter(particle.number for particle in self.particles)

    def write_files(self, directory, skipped_names=()):
        """Write the final content of each file that is not in `skipped_names` to `directory`, and return `self`."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in dict(self.file_writes).items():
            if name not in skipped_names:
                (directory / name).write_bytes(content)
        return self


def write_or_append_file(path, content):
    """Write `content` to `path`. If the file holds a prefix of `content`, append the remainder, as a FlowCam does."""
    old_content = path.read_bytes() if path.exists() else b""
    if 0 < len(old_content) < len(content) and content.startswith(old_content):
        with path.open("ab") as file:
            file.write(content[len(old_content) :])
    else:
        path.write_bytes(content)


def encode_image(image, suffix=".tif"):
    """Return the content of an image file in the format that `suffix` names."""
    return cv2.imencode(suffix, image)[1].tobytes()


class InputRunFactory:
    """Creates runs whose particle numbers are unique across all of them, and identifies the particles afterwards."""

    def __init__(self, seed=0):
        self._rng = np.random.default_rng(seed)
        self._particle_numbers = itertools.count(1)
        self._numbers_by_body = {}

    def create_run(self, kind, count, first_frame=0):
        """Return an `InputRun` of `count` particles, or for the kind "frames" of `count` frames of two particles."""
        run = InputRun(kind)
        if kind == "frames":
            self._add_frames(run, range(first_frame, first_frame + count))
        elif kind == "images":
            self._add_images(run, count)
        elif kind == "export":
            self._add_export(run, count)
        else:
            self._add_list(run, count)
        return run

    def identify_rows(self, run):
        """Return a `RowIdentity` for each particle row of the recorded `run`."""
        particles = run.particles
        table_sample_names = {sample["name"] for sample in run.summary()["samples"] if sample["kind"] in TABLE_KINDS}
        crops = run.crops(particles.particle_id)
        identities = []
        for sample_name, diameter_um, crop in zip(particles["sample"], particles.diameter_abd_um, crops, strict=True):
            number_by_pixels = self._identify_crop(crop)
            number_by_row = _decode_diameter(diameter_um) if sample_name in table_sample_names else number_by_pixels
            identities.append(RowIdentity(number_by_row, number_by_pixels))
        return identities

    def count_particles(self, run):
        """Return how many times each particle number is recorded in `run` with the correct pixels."""
        return Counter(
            identity.number_by_row
            for identity in self.identify_rows(run)
            if identity.number_by_row == identity.number_by_pixels
        )

    def _identify_crop(self, crop):
        if crop is None:
            return None
        return self._numbers_by_body.get(crop[crop < _DARK_LEVEL].tobytes(), NO_PARTICLE)

    def _draw_background(self, shape):
        return self._rng.integers(196, 205, shape, np.uint8)

    def _create_particle(self):
        """Return the next particle number and its crop."""
        number = next(self._particle_numbers)
        body = self._rng.integers(10, 60, (_BODY_PX, _BODY_PX), np.uint8)
        self._numbers_by_body[body.tobytes()] = number
        crop = self._draw_background((_CROP_PX, _CROP_PX))
        margin_px = (_CROP_PX - _BODY_PX) // 2
        crop[margin_px:-margin_px, margin_px:-margin_px] = body
        return number, crop

    def _add_images(self, run, particle_count):
        for index in range(particle_count):
            number, crop = self._create_particle()
            name = f"crop{index}.png"
            content = encode_image(crop, ".png")
            run.file_writes.append((name, content))
            run.particles.append(TraceableParticle(number, content, name))

    def _add_frames(self, run, frame_numbers):
        run.file_writes.append(("cal_image_000001.tif", encode_image(np.full(_FRAME_SHAPE, 200, np.uint8))))
        for frame_number in frame_numbers:
            frame = self._draw_background(_FRAME_SHAPE)
            numbers = []
            for left_px in _FRAME_CROP_LEFTS_PX:
                number, crop = self._create_particle()
                frame[_FRAME_CROP_TOP_PX : _FRAME_CROP_TOP_PX + _CROP_PX, left_px : left_px + _CROP_PX] = crop
                numbers.append(number)
            name = f"rawfile_{frame_number:06d}.tif"
            content = encode_image(frame)
            run.file_writes.append((name, content))
            run.particles += [TraceableParticle(number, content, name) for number in numbers]

    def _add_export(self, run, particle_count):
        table = _CSV_HEADER.encode()
        for row_id in range(1, particle_count + 1):
            number, crop = self._create_particle()
            row = _format_export_row(row_id, number)
            table += row
            name = f"ice_{row_id:05d}.png"
            content = encode_image(crop, ".png")
            run.file_writes += [("ice.csv", table), (name, content)]
            run.particles.append(TraceableParticle(number, content, name, row))
        summary = f"Count,{particle_count}\nSample Volume Imaged ml,0.0500\n"
        run.file_writes.append(("ice_summary.csv", summary.encode()))

    def _add_list(self, run, particle_count):
        table = _format_list_header()
        row_id_batches = itertools.batched(range(1, particle_count + 1), ROWS_PER_COLLAGE, strict=False)
        for collage_number, row_ids in enumerate(row_id_batches, 1):
            name = f"ice_{collage_number:06d}.tif"
            collage, rows_by_number = self._create_collage(name, row_ids)
            table += b"".join(rows_by_number.values())
            content = encode_image(collage)
            mask = np.uint8(255) * ((collage > 0) & (collage < _DARK_LEVEL))
            run.file_writes += [("ice.lst", table), (name, content), (name.replace(".", "_bin."), encode_image(mask))]
            run.particles += [TraceableParticle(number, content, name, row) for number, row in rows_by_number.items()]
        summary = f"Run:\n\tMode: AutoImage\n\tFluid Volume Imaged: 0.0500 ml\n\tParticle Count: {particle_count}\n"
        run.file_writes.append(("ice_run_summary.txt", summary.encode()))

    def _create_collage(self, name, row_ids):
        """Return a collage with a new particle for each of `row_ids`, and the list rows by particle number."""
        collage = np.zeros(_COLLAGE_SHAPE, np.uint8)
        rows_by_number = {}
        for index, row_id in enumerate(row_ids):
            left_px = index * (_CROP_PX + _COLLAGE_GAP_PX)
            number, crop = self._create_particle()
            collage[:_CROP_PX, left_px : left_px + _CROP_PX] = crop
            rows_by_number[number] = _format_list_row(row_id, number, left_px, name)
        return collage, rows_by_number


def _encode_diameter(number):
    return _BASE_DIAMETER_UM + number / _NUMBERS_PER_UM


def _decode_diameter(diameter_um):
    return round(diameter_um * _NUMBERS_PER_UM) - _BASE_DIAMETER_UM * _NUMBERS_PER_UM


def _format_export_row(row_id, number):
    diameter = f"{_encode_diameter(number):.2f}"
    cells = [row_id, _CROP_PX, _CROP_PX, number, 7, row_id, diameter, _format_timestamp(number)]
    return ",".join(map(str, cells)).encode() + b"\n"


def _format_list_header():
    field_lines = [f"{name}|double\n" for name in _LIST_FIELDS.split()]
    return "".join(["017\n", f"num-fields|{len(field_lines)}\n", *field_lines]).encode()


def _format_list_row(row_id, number, left_px, collage_name):
    diameter = f"{_encode_diameter(number):.4f}"
    timestamp = _format_timestamp(number)
    cells = [row_id, left_px, 0, _CROP_PX, _CROP_PX, number, 7, row_id, 1, 0.5, diameter, timestamp, collage_name]
    return "|".join(map(str, cells)).encode() + b"\n"


def _format_timestamp(number):
    """Return a timestamp that advances by one minute per particle number."""
    return (datetime(2024, 4, 8) + timedelta(minutes=number, seconds=1.25)).isoformat(timespec="milliseconds")
