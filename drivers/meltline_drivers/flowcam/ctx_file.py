"""Parse a run's `.ctx` file, which holds its settings and, once it has ended, its statistics.

VisualSpreadsheet, the FlowCam's software, writes this "context" file in INI format for each acquisition (run).
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from meltline_core.errors import InputError
from meltline_core.geometry import InclusiveRect
from meltline_core.io.text_files import read_instrument_text
from meltline_core.settings.pipeline import SegmentationSettings
from meltline_core.tabular.number_parsing import detect_decimal_separator, parse_number
from meltline_core.tabular.timestamp_parsing import parse_timestamp_s
from meltline_core.validation_errors import format_validation_error

UNSET_UM_PER_PX = 1.0
"""The placeholder pixel size that VisualSpreadsheet records until it is calibrated."""
_IDENTIFYING_KEYS = {"calibrationconstant", "acceptableleft", "thresholddark", "flowcelldepth"}
_FRACTIONAL_KEYS = ("calibrationconstant", "fringesize", "volumecf")
"""The keys from whose values the decimal separator is detected."""
_PIXEL_MODE_BY_CODE = {0.0: "dark", 1.0: "light", 2.0: "both", None: None}
_INVALID_PIXEL_MODE = "?"


@dataclass(frozen=True)
class FlowCamContext:
    """The values of a `.ctx` file. Those that it lacks have their defaults."""

    um_per_px: float | None = None
    depth_um: float | None = None
    """The depth of the flow cell."""
    region_px: InclusiveRect | None = None
    """The acceptable region: the part of a frame in which particles are counted."""
    volume_cf: float | None = None
    """The vendor's correction factor for the imaged volume."""
    frame_count: int = 0
    """The number of frames that the run imaged; 0 until it has ended."""
    frames_per_s: float | None = None
    software_version: str = ""
    start_utc_s: float | None = None
    start_local_s: float | None = None
    """The start in seconds since 1970, in local time. The software version decides if this or `start_utc_s` is set."""
    start_time_error: str = ""
    """Why `RunStartTime` could not be parsed; otherwise empty."""
    is_triggered: bool = False
    """Whether particles triggered the camera, in place of a fixed frame rate."""
    saves_images: bool | None = None
    saves_masks: bool | None = None
    dilution: float | None = None
    """The `SampleDilution`, if the run has `UseDilutionCalculation` set."""
    segmentation: dict[str, Any] = field(default_factory=dict)
    """Validated keyword arguments for `SegmentationSettings`."""


def read_ctx_file(path: Path) -> FlowCamContext:
    """Parse the file at `path`. Raise `InputError` if it is truncated or has an invalid value."""
    *lines, unterminated_line = (line.strip() for line in read_instrument_text(path).split("\n"))
    try:
        texts = _parse_key_values(lines)
        if not texts.keys() & _IDENTIFYING_KEYS:
            raise ValueError("it holds no FlowCam settings; it may be truncated")
        # The statistics follow all settings, and VolumeCF is the last of them that is used.
        expects_volume_cf = "rawimagetotal" in texts and texts.get("softwareversion", "").startswith(("3.", "4."))
        if "volumecf" not in texts and (unterminated_line or expects_volume_cf):
            raise ValueError(f"it is cut short after line {len(lines)}")
        return _parse_context(_ContextValues(texts))
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from error
    except ValueError as error:
        raise InputError(str(error).splitlines()[0]) from error


def _parse_key_values(lines: list[str]) -> dict[str, str]:
    """Return the values that are not empty, by key in lower case. `configparser` takes ten times as long."""
    # Sections are ignored, because none of the keys that are used occurs in two of them.
    texts = {}
    for line_number, line in enumerate(lines, 1):
        key, separator, text = line.partition("=")
        if separator and not key:
            raise ValueError(f"line {line_number} has a value without a key")
        if text:
            texts[key.rstrip().lower()] = text.lstrip().strip('"')
    return texts


class _ContextValues:
    """Case-insensitive access to the values of a `.ctx` file. A missing number or flag is None."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts
        self._decimal_separator = detect_decimal_separator(map(self.get_text, _FRACTIONAL_KEYS), ";")

    def get_text(self, key: str) -> str:
        return self._texts.get(key.lower(), "")

    def get_number(self, key: str) -> float | None:
        try:
            number = parse_number(self.get_text(key), self._decimal_separator)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        if number < 0:
            raise ValueError(f"{key} is negative")
        return None if math.isnan(number) else number

    def get_flag(self, key: str) -> bool | None:
        number = self.get_number(key)
        return None if number is None else bool(number)

    def get_first_number(self, *keys: str) -> float | None:
        return next((number for number in map(self.get_number, keys) if number is not None), None)


def _parse_context(values: _ContextValues) -> FlowCamContext:
    region_px = _parse_region(values)
    segmentation = _parse_segmentation(values)
    version = values.get_text("SoftwareVersion")
    start_s, start_time_error = _parse_start_time(values.get_text("RunStartTime"))
    return FlowCamContext(
        um_per_px=values.get_number("CalibrationConstant") or None,
        depth_um=values.get_number("FlowCellDepth") or None,
        region_px=region_px,
        volume_cf=values.get_number("VolumeCF") or None,
        frame_count=int(values.get_number("RawImageTotal") or 0),
        frames_per_s=values.get_number("AutoImageRate") or None,
        software_version=version,
        # Version 1 writes local time and version 4 writes UTC. The zone of versions 2 and 3 is unknown.
        start_utc_s=None if version.startswith(("1.", "2.", "3.")) else start_s,
        start_local_s=start_s if version.startswith("1.") else None,
        start_time_error=start_time_error,
        is_triggered=values.get_flag("AutoTriggerFlag") is False,
        saves_images=values.get_flag("SaveImageFiles"),
        saves_masks=values.get_flag("SaveBinaryImageFiles"),
        dilution=values.get_number("SampleDilution") if values.get_flag("UseDilutionCalculation") else None,
        segmentation=SegmentationSettings.model_validate(segmentation).model_dump(exclude_unset=True),
    )


def _parse_region(values: _ContextValues) -> InclusiveRect | None:
    edges = (values.get_number(f"Acceptable{side}") for side in ("Left", "Top", "Right", "Bottom"))
    edges_px = [int(edge) for edge in edges if edge is not None]
    if len(edges_px) != 4:
        return None
    left, top, right, bottom = edges_px
    if not (left < right and top < bottom):
        raise ValueError("the acceptable region is empty")
    return left, top, right, bottom


def _parse_segmentation(values: _ContextValues) -> dict[str, object]:
    settings = {
        "pixels": _PIXEL_MODE_BY_CODE.get(values.get_number("CaptureDarkOrLightPixels"), _INVALID_PIXEL_MODE),
        "threshold_dark": values.get_first_number("ThresholdDark", "Threshold") or None,
        "threshold_light": values.get_first_number("ThresholdLight", "Threshold") or None,
        "close_holes": values.get_number("CloseHoles"),
        "neighbour_distance_um": values.get_number("DistanceToNeighbor"),
        "min_esd_um": values.get_number("MinESD"),
        "max_esd_um": values.get_number("MaxESD") or None,
        "size_filter": (
            "abd" if values.get_first_number("SimpleCaptureFilterDiameter", "UseESDForCapture") == 0 else None
        ),
        "border_px": values.get_number("ImagePixelBorder") or None,
        "fringe_px": values.get_number("FringeSize"),
    }
    return {key: value for key, value in settings.items() if value is not None}


def _parse_start_time(text: str) -> tuple[float | None, str]:
    """Return the time in seconds since the epoch, and an error message if `text` is invalid."""
    if not text:
        return None, ""
    try:
        return parse_timestamp_s(text), ""
    except ValueError as error:
        return None, str(error)
