"""Parse the summary (`_run_summary.txt` or `_summary.csv`) that VisualSpreadsheet writes when a run ends.

VisualSpreadsheet is the FlowCam's software. The summary states the run's particle count and imaged volume.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from meltline_core.errors import InputError
from meltline_core.io.text_files import read_instrument_text
from meltline_core.tabular.number_parsing import detect_decimal_separator, parse_number
from meltline_core.tabular.reader import normalise_column_name
from meltline_core.tabular.timestamp_parsing import parse_timestamp_s

SUMMARY_SUFFIXES = ("_run_summary.txt", "_summary.csv", "_summary_export.csv")
_KEYS_BY_LABEL = {
    "particlecount": "count",
    "count": "count",
    "fluidvolumeimaged": "volume_ml",
    "fluidvolumeimagedml": "volume_ml",
    "samplevolumeimaged": "volume_ml",
    "samplevolumeimagedml": "volume_ml",
    "particlesml": "per_ml",
    "mode": "mode",
    "start": "start",
    "starttime": "start",
}
_KEY_VALUE_PATTERN = re.compile(r'[\s",;]*([^:,;\t|"]+)"?[:,;\t|][\s:,;|]*(.*)')
_NUMBER_PATTERN = re.compile(r'"(\d[\d.,\s]*)|(\d[\d.,]*(?:[eE][-+]?\d+)?)')
_TRAILING_CELLS_PATTERN = re.compile(r'(?<=[\dMm])"?([;\t|]|,(?!\s*\d)).*')
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"[.,\s](?=\d{3}(\D|$))")
_MAX_LINE_COUNT = 200
_VOLUME_RELATIVE_TOLERANCE = 0.002


@dataclass(frozen=True)
class FlowCamSummary:
    """The totals of a finished run, as the vendor's software states them."""

    particle_count: int
    volume_ml: float | None
    """The imaged volume."""
    rounding_ml: float
    """The largest error in `volume_ml` that the printed digits allow."""
    is_triggered: bool
    """Whether particles triggered the camera, so that the frames are not a fair sample of the fluid."""
    start_local_s: float | None = None
    """The start of the run in seconds since 1970, in local time."""

    def rescale_volume(self, size_factor: float | None) -> FlowCamSummary:
        """Return a copy for a pixel size that is `size_factor` times as large. If that is None, so is the volume."""
        area_factor = (size_factor or 0) ** 2
        volume_ml = self.volume_ml * area_factor if self.volume_ml and area_factor else None
        return replace(self, volume_ml=volume_ml, rounding_ml=self.rounding_ml * area_factor)

    def matches_volume(self, volume_ml: float) -> bool:
        """Return whether `volume_ml` equals this volume within rounding, or this summary has no volume."""
        if self.volume_ml is None:
            return True
        return abs(volume_ml - self.volume_ml) <= self.rounding_ml + _VOLUME_RELATIVE_TOLERANCE * volume_ml


def read_summary(path: Path) -> FlowCamSummary:
    """Parse the summary at `path`. Raise `InputError` if it has no particle count or an invalid number."""
    *lines, unterminated_line = read_instrument_text(path).split("\n")
    texts = _parse_key_values(lines)
    if "per_ml" not in texts:  # The last line may be truncated, so it is used only where it is needed.
        texts = _parse_key_values([unterminated_line]) | texts
    is_triggered = "trigger" in texts.pop("mode", "").lower()
    start_local_s = _parse_start_time(texts.pop("start", ""))
    try:
        number_texts = {key: _extract_first_number(text) for key, text in texts.items()}
        particle_count = _parse_integer(number_texts.get("count", ""))
        particles_per_ml = _parse_integer(number_texts.get("per_ml", ""))
        volume_ml, rounding_ml = _parse_volume(number_texts.get("volume_ml", ""))
    except ValueError as error:
        raise InputError(str(error)) from error
    if particle_count is None:
        raise InputError("it has no particle count; it may be truncated")
    summary = FlowCamSummary(int(particle_count), volume_ml or None, rounding_ml, is_triggered, start_local_s)
    if particle_count and particles_per_ml:
        # The concentration usually has more significant digits than the volume.
        derived_ml = particle_count / particles_per_ml
        derived_rounding_ml = 0.5 * particle_count / particles_per_ml**2
        if not volume_ml or (derived_rounding_ml < rounding_ml and summary.matches_volume(derived_ml)):
            return replace(summary, volume_ml=derived_ml, rounding_ml=derived_rounding_ml)
    return summary


def _parse_key_values(lines: list[str]) -> dict[str, str]:
    """Return the first non-empty text of each recognised key."""
    texts = {}
    for line in reversed(lines[:_MAX_LINE_COUNT]):
        if match := _KEY_VALUE_PATTERN.match(line):
            label, text = match.groups()
            key = _KEYS_BY_LABEL.get(normalise_column_name(label))
            if key and text:
                texts[key] = text
    return texts


def _parse_start_time(text: str) -> float | None:
    timestamp = _TRAILING_CELLS_PATTERN.sub("", text).strip('",;\t ')
    try:
        return parse_timestamp_s(timestamp, month_first_separators="-")
    except ValueError:
        return None


def _extract_first_number(text: str) -> str:
    """Return the leading number of a text such as '712  of  712' or '0.0290 ml'."""
    match = _NUMBER_PATTERN.match(text)
    if match is None:
        raise ValueError(f"'{text[:40]}' is not a number")
    return (match[1] or match[2]).strip(", ")


def _parse_volume(text: str) -> tuple[float | None, float]:
    """Return the volume in mL, or None for an empty `text`, and half the unit of its last digit."""
    # VisualSpreadsheet prints a volume with decimals and without a thousands separator, so 2.903 is unambiguous.
    decimal_separator = "," if text.rfind(",") > text.rfind(".") else "."
    volume_ml = parse_number(text, decimal_separator) if text else None
    fraction_digits = re.split("[eE]", text.partition(decimal_separator)[2])[0]
    return volume_ml, 0.5 * 10 ** -len(fraction_digits)


def _parse_integer(text: str) -> float | None:
    """Parse a value that the vendor prints without decimals, so that a separator before 3 digits groups thousands."""
    text = _THOUSANDS_SEPARATOR_PATTERN.sub("", text)
    return parse_number(text, detect_decimal_separator([text], ";")) if text else None
