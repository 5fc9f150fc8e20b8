"""Derive the slide, tile and focal plane of each image file from its name, by a built-in or custom pattern.

A tile is one image position on a slide, with one file for each focal plane. A pattern is a file name with placeholders,
such as `{x}x_{y}y/{z}z.*`. `{number}` is one counter over all planes of all fields of view, and `{part}` distinguishes
the two scans of a focal stack that was scanned in two parts.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from meltline_core.errors import InputError
from meltline_core.settings.pipeline import SlideSettings
from meltline_core.user_message import Setting

TILE_DIRECTORY_PATTERN = re.compile(r"\d+x_\d+y", re.IGNORECASE)
PART_PLANE_OFFSET = 1e9
"""Multiplied by the index of a stack's `{part}` and added to its plane numbers, so that the parts sort in order."""

_PALEOPOLLEN_PATTERN = "{x}x_{y}y/{z}z.*"
_BARRO_COLORADO_PATTERN = r"{slide}.{}.{z}.{x}.{y}.png"
_POWERMOSAIC_PATTERN = "Tile{number}.bmp"
_REGEXES_BY_PLACEHOLDER = {
    "z": r"[-+]?\d+(?:\.\d+)??",
    **dict.fromkeys(("x", "y", "column", "row", "number"), r"\d+"),
    **dict.fromkeys(("field", "slide", "part"), r"[^/]+?"),
}

type TileKey = tuple[int, int] | str
type TileKeyKind = Literal["pixels", "cells", "fields"]
type FileNamesByPlane = dict[float, str]
"""The files of one tile, by plane number or depth."""
type _Placeholders = dict[str, str]
"""The text that each placeholder of a pattern matched in one file name."""


@dataclass(frozen=True)
class TileSet:
    """The image files of one slide, by tile and plane."""

    key_kind: TileKeyKind
    """Whether a key of `tiles` is a top-left corner in pixels, a (column, row) cell, or a separate field's name."""
    tiles: defaultdict[TileKey, FileNamesByPlane] = field(default_factory=lambda: defaultdict(dict))
    has_planes: bool = True
    """False if the file names have no plane number, so that every tile has exactly one plane."""
    field_numbers: set[int] = field(default_factory=set)
    """The zero-based field numbers, if one counter numbers all planes of all fields."""
    is_tile_by_tile: bool = False
    """Whether the scanner is known to write all planes of a tile before the next tile."""


def is_tile_directory(directory_name: str, settings: SlideSettings) -> bool:
    """Return whether a subdirectory with this name holds tiles of its parent's slide."""
    if not settings.pattern:
        return bool(TILE_DIRECTORY_PATTERN.fullmatch(directory_name))
    directory_pattern, separator, _ = settings.pattern.partition("/")
    return bool(separator and _compile_pattern(directory_pattern).fullmatch(directory_name))


def matches_custom_pattern(name: str, settings: SlideSettings) -> bool:
    """Return whether `settings.pattern` is set and matches the file `name`."""
    return bool(settings.pattern and _compile_pattern(settings.pattern).fullmatch(name))


def match_patterns(names: Sequence[str], settings: SlideSettings) -> dict[str, TileSet]:
    """Group `names` by the first pattern that matches any of them.

    The keys are the values of `{slide}`, or "" for a pattern without it. The result is empty if no pattern matches.
    """
    for pattern in _select_patterns(settings):
        if tile_sets := _match_pattern(pattern, names, settings):
            return tile_sets
    return {}


def _select_patterns(settings: SlideSettings) -> list[str]:
    """Return the custom pattern, or the built-in patterns that `settings.images_are` does not contradict."""
    if settings.pattern:
        return [settings.pattern]
    patterns = [_PALEOPOLLEN_PATTERN]
    if settings.images_are != "fields":
        patterns.append(_BARRO_COLORADO_PATTERN)
    if settings.planes or not settings.images_are:
        patterns.append(_POWERMOSAIC_PATTERN)
    return patterns


def _match_pattern(pattern: str, names: Sequence[str], settings: SlideSettings) -> dict[str, TileSet]:
    regex = _compile_pattern(pattern)
    matches = []
    for name in names:
        if match := regex.fullmatch(name):
            matches.append((name, match.groupdict()))
    part_indices = _compute_part_indices([placeholders for _, placeholders in matches])

    tile_sets: dict[str, TileSet] = {}
    for (name, placeholders), part_index in zip(matches, part_indices, strict=True):
        key_kind, tile_key, z = _parse_tile_position(placeholders, name, settings)
        slide_name = placeholders.get("slide", "")
        if slide_name not in tile_sets:
            tile_sets[slide_name] = TileSet(
                key_kind,
                has_planes="z" in placeholders or "number" in placeholders,
                is_tile_by_tile=pattern == _PALEOPOLLEN_PATTERN,
            )
        tile_set = tile_sets[slide_name]
        if "number" in placeholders:
            tile_set.field_numbers.add((int(placeholders["number"]) - 1) // (settings.planes or 1))
        existing_name = tile_set.tiles[tile_key].setdefault(z + part_index * PART_PLANE_OFFSET, name)
        if existing_name != name:
            raise InputError(f"{existing_name} and {name} are the same plane of the same tile")
    return tile_sets


def _compute_part_indices(matches: Sequence[_Placeholders]) -> list[int]:
    """Return, for each file, the index of its `{part}` among the sorted parts of its stack."""
    stack_keys = [(placeholders.get("slide"), placeholders.get("field")) for placeholders in matches]
    stack_parts = list(zip(stack_keys, (placeholders.get("part", "") for placeholders in matches), strict=True))
    parts_by_stack = defaultdict(set)
    for stack_key, part in stack_parts:
        parts_by_stack[stack_key].add(part)
    return [sorted(parts_by_stack[stack_key]).index(part) for stack_key, part in stack_parts]


def _parse_tile_position(
    placeholders: _Placeholders, name: str, settings: SlideSettings
) -> tuple[TileKeyKind, TileKey, float]:
    """Return the kind of tile key, the key, and the plane number or depth."""
    z = float(placeholders.get("z", 0))
    if "x" in placeholders:
        return "pixels", (int(placeholders["x"]), int(placeholders["y"])), z
    if "column" in placeholders:
        return "cells", (int(placeholders["column"]), int(placeholders["row"])), z
    if "number" not in placeholders:
        return "fields", placeholders.get("field", ""), z

    if not settings.planes:
        raise InputError(
            t"names such as {name} do not say how many planes a field has; give {Setting('planes')}",
            code="missing_plane_count",
        )
    field_index, plane = divmod(max(int(placeholders["number"]) - 1, 0), settings.planes)
    if not settings.columns:
        return "fields", f"field {field_index + 1}", plane
    row, column = divmod(field_index, settings.columns)
    if settings.serpentine and row % 2:
        column = settings.columns - 1 - column
    return "cells", (column, row), plane


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    tokens = re.split(r"(\{\w*\}|\*)", pattern)
    return re.compile("".join(map(_convert_token_to_regex, tokens)), re.IGNORECASE)


def _convert_token_to_regex(token: str) -> str:
    if token == "*":
        return "[^/]*"
    if token == "{}":
        return r"\d+"
    if token.startswith("{"):
        placeholder = token[1:-1]
        return f"(?P<{placeholder}>{_REGEXES_BY_PLACEHOLDER[placeholder]})"
    return re.escape(token)
