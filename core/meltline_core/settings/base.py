"""The base model, field types and validation helpers that all settings share."""

import re
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def resolve_relative_path(settings_file: Path, path: str) -> Path:
    """Return `path` with '~' expanded, resolved against the directory of `settings_file`."""
    return settings_file.resolve().parent / Path(path).expanduser()


_TOML_HINTS_BY_PATTERN = {
    r"[\xa0\u202f\u200b]": "the line has a no-break or invisible space; type a plain space",
    r"[\u2018\u2019\u201c-\u201e]": "the line has curly quotation marks; type straight ones",
    r"=\s*[-+]?\d+,\d": "write numbers with a decimal point, and with no thousands comma",
    r'=\s*"[^"]*\\': "put a path that has backslashes between single quotes",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"=\s*[-+]?[\d.]+ ?[^\W\d_eE]": "write the number alone; its unit is in the key",
    r"=\s*(?!true|false)[^\W\d]": "put text between quotation marks",
}


def format_toml_hint(line: str) -> str:
    """Return '; ' and advice for a common mistake in an invalid TOML `line`, or '' if none is recognised.

    `tomllib` reports the position of an error but seldom its cause.
    """
    statement = line.partition("#")[0]
    for pattern, hint in _TOML_HINTS_BY_PATTERN.items():
        if re.search(pattern, statement):
            return f"; {hint}"
    return ""


def check_diameter_range(min_diameter_um: float | None, max_diameter_um: float | None) -> None:
    """Raise `ValueError` if both limits are set and the range between them is empty."""
    if min_diameter_um and max_diameter_um and max_diameter_um <= min_diameter_um:
        raise ValueError(
            f"max_diameter_um ({max_diameter_um:g}) must be greater than min_diameter_um ({min_diameter_um:g})"
        )


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, OSError, ValueError:
        raise ValueError(f"'{name}' is not a time zone such as Europe/Oslo or UTC") from None
    return name


TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]
ComputeDevice = Literal["auto", "cpu", "cuda"]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
