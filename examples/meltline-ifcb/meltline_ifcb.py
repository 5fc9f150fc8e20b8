"""Reads Imaging FlowCytobot (IFCB) data as an input format of meltline.

A bin is one syringe of water, saved as three files: settings and totals (`.hdr`), a CSV line for each region of
interest (`.adc`), and those regions' 8-bit pixels, one image after another (`.roi`).
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from meltline_core.errors import InputError
from meltline_drivers.formats.row_files import ImageRow, RowFileFormat, SampleContent


class _Schema(NamedTuple):
    """One generation of the format, which a bin's name identifies. Columns count from 0."""

    name_pattern: re.Pattern[str]
    """Its group is the time at which the bin began, in UTC."""
    time_format: str
    time_column: int
    """The seconds from the start of the bin to the image."""
    left_column: int
    """The image's left edge in the frame. It is followed by its top edge, width, height and offset in the `.roi`."""


_SCHEMAS = (
    _Schema(re.compile(r"D(\d{8}T\d{6})_IFCB\d+"), "%Y%m%dT%H%M%S", time_column=1, left_column=13),
    _Schema(re.compile(r"IFCB\d+_(\d{4}_\d{3}_\d{6})"), "%Y_%j_%H%M%S", time_column=8, left_column=9),
)
_VOLUME_KEYS = ("runtime", "inhibittime", "syringesize", "syringesamplingspeed")
_SECONDS_PER_DAY = 86_400
_TRIGGER_COLUMN = 0
_IMAGE_COLUMN_COUNT = 5


class IfcbFormat(RowFileFormat):
    """Reads each bin as one sample."""

    kind = "ifcb"
    file_description = "an Imaging FlowCytobot's file"
    suffixes = (".adc", ".hdr", ".roi")

    @classmethod
    @override
    def is_input_name(cls, file_name: str) -> bool:
        # Other programs use these suffixes too.
        stem = Path(file_name).stem
        return super().is_input_name(file_name) and any(schema.name_pattern.fullmatch(stem) for schema in _SCHEMAS)

    @classmethod
    @override
    def describe_unsupported_file(cls, file_name: str) -> str | None:
        has_bin_name = any(schema.name_pattern.search(file_name) for schema in _SCHEMAS)
        if has_bin_name and file_name.lower().endswith(cls.suffixes) and not cls.is_input_name(file_name):
            return "has other text beside the name of an IFCB bin; remove that text, unless the file is a copy"
        return None

    @override
    def read_sample(self, paths: Mapping[str, Path]) -> SampleContent:
        header = _read_header(paths[".hdr"])
        rows = _read_rows(paths[".adc"], paths[".roi"])
        if len(rows) < float(header.get("roicount", 0)):
            raise InputError(f"it lists {len(rows)} images, but its .hdr has roiCount {header['roicount']}")
        return SampleContent(
            rows,
            volume_ml=_compute_volume_ml(header),
            no_volume_reason="its .hdr does not state the run time and the syringe speed of a normal run",
            utc_offset_s=0,
            unique_id=paths[".adc"].stem,
        )


def _read_header(path: Path) -> dict[str, str]:
    """Return the `key: value` lines, with keys in lower case. The oldest headers have none."""
    header = {}
    # Text after the last line break may be a truncated number.
    for line in path.read_text("latin-1").split("\n")[:-1]:
        key, _, value = line.partition(":")
        header[key.strip().lower()] = value.strip()
    return header


def _compute_volume_ml(header: dict[str, str]) -> float | None:
    """Return the flow rate times the time for which the instrument could trigger, or None if either is not stated."""
    if not all(header.get(key) for key in _VOLUME_KEYS) or header.get("runsamplefast", "").lower() != "false":
        return None
    run_time_s, inhibit_time_s, syringe_ml, minutes_per_syringe = (float(header[key]) for key in _VOLUME_KEYS)
    if run_time_s <= inhibit_time_s or syringe_ml <= 0 or minutes_per_syringe <= 0:
        return None
    return syringe_ml / minutes_per_syringe * (run_time_s - inhibit_time_s) / 60


def _read_rows(adc_path: Path, roi_path: Path) -> list[ImageRow]:
    schema, start_time_s = _parse_bin_name(adc_path.stem)
    lines = adc_path.read_text("latin-1").splitlines()
    pixels = np.fromfile(roi_path, np.uint8)
    rows = []
    end_offset = 0
    for roi_number, line in enumerate(lines, start=1):
        fields = line.split(",")
        column_count = schema.left_column + _IMAGE_COLUMN_COUNT
        if len(fields) < column_count:
            raise InputError(f"line {roi_number} is truncated: it has {len(fields)} of at least {column_count} fields")
        try:
            trigger_number = int(fields[_TRIGGER_COLUMN])
            left, top, width, height, offset = map(int, fields[schema.left_column : column_count])
            # In the oldest bins, the times after midnight are a day too low.
            time_s = start_time_s + float(fields[schema.time_column]) % _SECONDS_PER_DAY
        except ValueError as error:
            raise InputError(f"line {roi_number} is truncated or corrupt ({error})") from error
        if width == 0 or height == 0:  # a trigger in whose frame nothing was found
            continue
        end_offset = offset + width * height
        if min(width, height, offset) < 0 or end_offset > len(pixels):
            raise InputError(f"line {roi_number} needs bytes {offset} to {end_offset} of a .roi with {len(pixels)}")
        image = pixels[offset:end_offset].reshape(height, width)
        rows.append(ImageRow(image, roi_number, time_s, frame=trigger_number, left_px=left, top_px=top))
    if len(pixels) > end_offset + 1:  # the oldest bins end in one unused byte
        raise InputError(f"it is truncated: it describes {end_offset} of the {len(pixels)} bytes of its .roi")
    return rows


def _parse_bin_name(name: str) -> tuple[_Schema, float]:
    """Return the bin's schema, and its start time in seconds since 1970."""
    for schema in _SCHEMAS:
        if match := schema.name_pattern.fullmatch(name):
            return schema, datetime.strptime(match[1], schema.time_format).replace(tzinfo=UTC).timestamp()
    raise InputError(f"{name} is not the name of a bin")
