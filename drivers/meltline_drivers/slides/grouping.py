"""Decide whether a directory's images are separate fields of view, or the focal planes (a stack) of one field.

Settings take precedence, then file names, label files and image sizes. Pixel content never selects a grouping; it can
only contradict one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from meltline_core.errors import InputError
from meltline_core.settings.pipeline import SlideSettings
from meltline_core.user_message import Setting, UserMessage
from meltline_drivers.slides.comparison import ComparerFactory, ImageComparer
from meltline_drivers.slides.filename_patterns import FileNamesByPlane, TileKey, TileSet, match_patterns

_NUMBER_PATTERN = re.compile(r"((?<![^\W_])-\d+(?:\.\d+)?|(?<=[zZ])-\d+(?:\.\d+)?|\d+(?:\.\d+)?)")
"""A decimal number. A hyphen is a minus sign unless it follows a digit, or a letter other than z."""
_PLANE_NUMBER_PATTERN = re.compile(
    r"(?:(?<![a-z])z[ _=]?|(?:plane|focus|(?<![a-z])z[ _-]?(?:pos|slice|stack))[ _=-]?)(?P<after>[-+]?\d+(?:\.\d+)?)"
    r"|(?P<before>(?:(?<![^\W_])-)?\d+)z(?![a-z\d])"
)
"""A plane number after its keyword (`a_z3`, `plane 3`) or before it (`3z`)."""
_FIELD_COUNTER_PATTERN = re.compile(r"(?:field|(?<![a-z])(?:fov|pos(?:ition)?))[ _#(-]*$")
_CAMERA_COUNTER_PATTERN = re.compile(
    r"(?:snap(?:shot)?|photo|picture|capture|(?<![a-z])(?:img|pic|dsc[a-z]?))[ _#(-]*$"
)
"""A camera's counter usually numbers fields, but it numbers manually focused planes identically."""
_CHECKED_PAIR_COUNT = 12
"""The number of consecutive image pairs, from the middle of the sequence, whose pixels are compared."""
_MAX_SAME_VIEW_FRACTION = 1 / 3
"""If a larger fraction of consecutive images match, they are a stack and not occasional duplicates."""
_BOUNDARY_CHECK_FIELD_COUNT = 7
_MIXING_CHECK_FIELD_COUNT = 3
_GROUPING_ADVICE = UserMessage(
    t"give {Setting('images_are', 'fields')} or {Setting('images_are', 'planes')}, "
    t"or {Setting('pattern')} for the planes of several fields"
)


class AmbiguousGroupingError(InputError):
    """The images may be fields or planes, and only the `images_are` or `pattern` setting can decide."""

    def __init__(self, reason: str) -> None:
        super().__init__(t"{reason}; {_GROUPING_ADVICE}", code="ambiguous_grouping")


def group_images(
    names: Sequence[str],
    settings: SlideSettings,
    create_comparer: ComparerFactory | None,
    find_labelled: Callable[[], Collection[str]],
) -> dict[str, TileSet]:
    """Group the images `names` into slides, keyed by the slide name in the file names, or by "" if there is none.

    Without `create_comparer`, only file name patterns are tried. `find_labelled` returns the names of the images that
    have annotations.
    """
    tile_sets = match_patterns(names, settings)
    if not tile_sets and create_comparer:
        if settings.pattern:
            raise InputError(f"no image is named like '{settings.pattern}'; one is {names[0]}")
        tile_sets = {"": _group_unmatched_images(sort_naturally(names), settings, create_comparer, find_labelled)}
    return _split_into_sectors(tile_sets) if settings.in_3d else tile_sets


def sort_naturally(names: Collection[str]) -> list[str]:
    """Sort case-insensitively and with numbers by value, so that 9 precedes 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.lower()), name))


def check_counted_planes(tiles: Sequence[Sequence[str]], create_comparer: ComparerFactory) -> None:
    """Raise InputError if the `planes` setting mixes or splits the fields of images that one counter numbers.

    `tiles` has each field's file names under that setting. Only the first fields are checked.
    """
    tiles = tiles[:_BOUNDARY_CHECK_FIELD_COUNT]
    comparer = create_comparer([names[len(names) // 2] for names in tiles])
    plane_pairs = [pair for names in tiles[:_MIXING_CHECK_FIELD_COUNT] for pair in pairwise(names)]
    are_fields_mixed = any(comparer.check_resemblance(*pair) is False for pair in plane_pairs)
    boundary_matches = [comparer.have_same_view(first[-1], second[0]) for first, second in pairwise(tiles)]
    are_fields_split = sum(boundary_matches) >= max(len(boundary_matches) / 2, 1)
    if are_fields_mixed or are_fields_split:
        raise InputError(
            t"its images do not show a new field after every {len(tiles[0])}; give {Setting('planes')} as scanned",
            code="wrong_plane_count",
        )


def _group_unmatched_images(
    names: list[str],
    settings: SlideSettings,
    create_comparer: ComparerFactory,
    find_labelled: Callable[[], Collection[str]],
) -> TileSet:
    """Group images whose names match no pattern."""
    if settings.images_are == "fields" or settings.planes == 1:
        return _create_fields(names)
    stacks = _group_by_plane_number(names)
    if settings.images_are == "planes" or settings.planes == len(names) or len(names) == 1:
        if not stacks:
            stacks = {"": _index_by_number(names) or dict(enumerate(names))}
        return _create_stacks(stacks)
    if not stacks and settings.in_3d:
        names_by_plane = _index_by_number(names)
        if not names_by_plane:
            raise InputError(
                t"its images are not one field's planes, numbered in order; give {Setting('pattern')}",
                code="ambiguous_grouping",
            )
        stacks = {"": names_by_plane}

    comparer = create_comparer(names)
    if stacks:
        _check_planes(next(iter(stacks.values())), comparer, is_deep_stack=settings.in_3d)
        return _create_stacks(stacks)
    labelled_names = set(find_labelled()).intersection(names)
    if len(labelled_names) < len(names):
        _check_fields(names, comparer, has_labels=bool(labelled_names))
    return _create_fields(names)


def _check_planes(names_by_plane: FileNamesByPlane, comparer: ImageComparer, is_deep_stack: bool) -> None:
    """Raise AmbiguousGroupingError if consecutive planes show different fields."""
    names = [name for _, name in sorted(names_by_plane.items())]
    if is_deep_stack:  # Its outer planes are almost blank, so compare only the middle pair.
        names = names[len(names) // 2 - 1 :][:2]
    for first, second in pairwise(names):
        if comparer.check_resemblance(first, second) is False:
            raise AmbiguousGroupingError(f"{first} and {second} are named like planes, but show different fields")


def _check_fields(names: list[str], comparer: ImageComparer, has_labels: bool) -> None:
    """Raise AmbiguousGroupingError unless labels, names or sizes indicate fields, and the pixels are consistent."""
    all_pairs = list(pairwise(names))
    start_index = max(len(all_pairs) - _CHECKED_PAIR_COUNT, 0) // 2
    pairs = all_pairs[start_index : start_index + _CHECKED_PAIR_COUNT]
    if has_labels or _have_counter(names, _FIELD_COUNTER_PATTERN):
        match_count = sum(comparer.have_same_view(*pair) for pair in pairs)
    elif _have_counter(names, _CAMERA_COUNTER_PATTERN):
        match_count = sum(comparer.have_same_view(*pair) or comparer.have_same_layout(*pair) for pair in pairs)
    elif not _index_by_number(names) or any(comparer.have_different_sizes(*pair) for pair in pairs):
        # The images are not one stack but may be several, so any resemblance counts as a match.
        match_count = sum(bool(comparer.check_resemblance(*pair)) for pair in pairs)
    else:
        raise AmbiguousGroupingError(f"names such as {names[0]} do not say whether its images are fields or planes")
    if match_count > _MAX_SAME_VIEW_FRACTION * len(pairs):
        raise AmbiguousGroupingError(
            f"{match_count} of {len(pairs)} images after {pairs[0][0]} resemble the one before"
        )


def _create_fields(names: Sequence[str]) -> TileSet:
    tile_set = TileSet("fields", has_planes=False)
    tile_set.tiles.update({name: {0.0: name} for name in names})
    return tile_set


def _create_stacks(stacks: dict[TileKey, FileNamesByPlane]) -> TileSet:
    """Return `stacks` as a set of separate fields, in which a single image is keyed by its file name.

    A single stack has the key "". The keys are hashed into particle ids.
    """
    tile_set = TileSet("fields")
    first_stack_names = list(next(iter(stacks.values())).values())
    if len(stacks) == 1 and len(first_stack_names) == 1:
        (name,) = first_stack_names
        tile_set.tiles[name] = {0.0: name}
    else:
        tile_set.tiles.update(stacks)
    return tile_set


def _group_by_plane_number(names: Sequence[str]) -> dict[TileKey, FileNamesByPlane]:
    """Return each field's planes if every name has a distinct plane number in its field, or else an empty dict."""
    stacks: defaultdict[TileKey, FileNamesByPlane] = defaultdict(dict)
    for name in names:
        stem = _normalise_stem(name)
        matches = list(_PLANE_NUMBER_PATTERN.finditer(stem))
        if not matches:
            return {}
        match = matches[-1]
        field_name = (stem[: match.start()] + stem[match.end() :]).strip(" _-.")
        plane_number = float(match["after"] or match["before"])
        if stacks[field_name].setdefault(plane_number, name) != name:
            return {}
    if len(stacks) == len(names):
        return {}
    if len(stacks) == 1:
        return {"": next(iter(stacks.values()))}
    return dict(stacks)


def _have_counter(names: Sequence[str], prefix_pattern: re.Pattern[str]) -> bool:
    """Return whether the names differ only in a number that follows a match of `prefix_pattern`."""
    if not _index_by_number(names):
        return False
    token_lists = _split_names(names)
    counter_index = _find_varying_indices(token_lists)[0]
    return bool(prefix_pattern.search("".join(token_lists[0][:counter_index])))


def _index_by_number(names: Sequence[str]) -> FileNamesByPlane:
    """Return the names by the one number in which they differ, or an empty dict if they differ in anything else."""
    token_lists = _split_names(names)
    if len({len(tokens) for tokens in token_lists}) != 1:
        return {}
    varying_indices = _find_varying_indices(token_lists)
    if len(varying_indices) != 1 or varying_indices[0] % 2 == 0:
        return {}
    numbers = [float(tokens[varying_indices[0]]) for tokens in token_lists]
    names_by_number = dict(sorted(zip(numbers, names, strict=True)))
    return names_by_number if len(names_by_number) == len(names) else {}


def _normalise_stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _split_names(names: Sequence[str]) -> list[list[str]]:
    """Split each stem into tokens, with text at even indices and numbers at odd indices."""
    return [_NUMBER_PATTERN.split(_normalise_stem(name)) for name in names]


def _find_varying_indices(token_lists: list[list[str]]) -> list[int]:
    return [index for index, tokens in enumerate(zip(*token_lists, strict=True)) if len(set(tokens)) > 1]


def _split_into_sectors(tile_sets: dict[str, TileSet]) -> dict[str, TileSet]:
    """Convert each separate field into a sector: a slide of one tile, which is focus-stacked as a whole."""
    sectors = {name: tile_set for name, tile_set in tile_sets.items() if tile_set.key_kind != "fields"}
    for slide_name, tile_set in tile_sets.items():
        if tile_set.key_kind != "fields":
            continue
        for field_name, names_by_plane in tile_set.tiles.items():
            sector_name = " ".join(filter(None, (slide_name, str(field_name))))
            sector = sectors.setdefault(sector_name, TileSet("pixels"))
            sector.tiles[0, 0] = names_by_plane
    return sectors
