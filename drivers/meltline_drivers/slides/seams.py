"""Estimate the overlap of a grid's tiles from the seams between neighbouring tiles.

A tile is one image of a grid that covers a slide, and a seam is the strip that two neighbouring tiles share. A blank
seam has no objects to match, and so gives no measurement.
"""

from collections.abc import Iterator
from itertools import islice
from statistics import median_low

from meltline_core.errors import InputError
from meltline_core.schema.slides import TileSeam
from meltline_core.user_message import Setting
from meltline_drivers.slides.comparison import Axis, ImageComparer

type GridPosition = tuple[int, int]
"""A tile's column and row."""
type _NamePair = tuple[str, str]

_STEPS_BY_AXIS: dict[Axis, GridPosition] = {"x": (1, 0), "y": (0, 1)}
_SEAM_COUNT = 5
"""The number of non-blank seams to measure along each axis."""
_REVERSED_SEAM_COUNT = 3
_MAX_PAIR_COUNT = 60
_TOLERANCE_PX = 8
_TOLERANCE_FRACTION = 0.25
"""A stage repeats its step to within `_TOLERANCE_PX`, or this fraction of the overlap if that is larger."""
_CONFIRMATION_TOLERANCE_PX = 3
"""How closely two uncertain overlaps must agree. False matches between similar objects seldom agree so closely."""


class TileOverlapEstimator:
    """Estimates one slide's overlap. Seams are cached, so each is measured once while the slide is being written."""

    def __init__(self, comparer: ImageComparer) -> None:
        self._comparer = comparer
        self._seams: dict[_NamePair, TileSeam | None] = {}

    @property
    def are_all_blank(self) -> bool:
        """Whether seams were measured, and all of them were blank."""
        return bool(self._seams) and all(seam is None for seam in self._seams.values())

    def measure_overlap(self, tiles: dict[GridPosition, str], has_ended: bool) -> tuple[int, int] | None:
        """Return the overlap along x and y in pixels, or None while more tiles are needed.

        `tiles` has one file name per tile. Raise InputError if the seams are inconclusive or the grid is reversed.
        """
        pairs_by_axis = {axis: _list_neighbours(tiles, axis) for axis in _STEPS_BY_AXIS}
        seams_by_axis = {
            axis: list(islice(self._measure_seams(pairs, axis), _SEAM_COUNT)) for axis, pairs in pairs_by_axis.items()
        }
        if not has_ended and any(len(seams) < _SEAM_COUNT for seams in seams_by_axis.values()):
            return None
        all_seams = seams_by_axis["x"] + seams_by_axis["y"]
        overlaps_px = {}
        for axis, pairs in pairs_by_axis.items():
            overlaps_px[axis] = _find_consensus(seams_by_axis[axis], all_seams, len(pairs), axis)
            if overlaps_px[axis] == 0:
                self._check_direction(pairs, axis)
        return overlaps_px["x"], overlaps_px["y"]

    def _check_direction(self, pairs: list[_NamePair], axis: Axis) -> None:
        """Raise InputError if neighbours overlap when their order is reversed."""
        reversed_pairs = [(second, first) for first, second in pairs]
        seams = list(islice(self._measure_seams(reversed_pairs, axis), _REVERSED_SEAM_COUNT))
        overlaps_px = _list_confirmed_overlaps(seams, seams)
        if overlaps_px and _count_agreeing_overlaps(overlaps_px, median_low(overlaps_px)) >= 2:
            reason = f"its tiles overlap, and are numbered against the direction of {axis}"
            raise InputError(
                t"{reason}; give {Setting('pattern')} with {{field}} for their column and row", code="reversed_tiles"
            )

    def _measure_seams(self, pairs: list[_NamePair], axis: Axis) -> Iterator[TileSeam]:
        """Yield each seam that is not blank."""
        for pair in pairs:
            if pair not in self._seams:
                self._seams[pair] = self._comparer.measure_seam(*pair, axis)
            seam = self._seams[pair]
            if seam is not None:
                yield seam


def _list_neighbours(tiles: dict[GridPosition, str], axis: Axis) -> list[_NamePair]:
    """Return pairs of neighbours along `axis`, subsampled evenly to at most `_MAX_PAIR_COUNT`."""
    step_x, step_y = _STEPS_BY_AXIS[axis]
    pairs = []
    for (column, row), name in sorted(tiles.items()):
        if next_name := tiles.get((column + step_x, row + step_y)):
            pairs.append((name, next_name))
    stride = len(pairs) // _MAX_PAIR_COUNT + 1
    return pairs[::stride]


def _find_consensus(seams: list[TileSeam], all_seams: list[TileSeam], pair_count: int, axis: Axis) -> int:
    """Return the overlap along `axis` from its non-blank `seams`. `all_seams` are those of both axes."""
    has_any_overlap = bool(_list_confirmed_overlaps(all_seams, all_seams))
    if not seams:
        if pair_count and has_any_overlap:
            raise InputError(
                t"its tiles overlap, but their seams along {axis} are blank; give {Setting('overlap_px')}",
                code="unknown_overlap",
            )
        return 0

    unmatched_count = sum(not seam.overlap_px for seam in seams)
    overlaps_px = _list_confirmed_overlaps(seams, all_seams)
    has_certain_seam = any(seam.is_certain for seam in seams)
    if overlaps_px and (has_certain_seam or len(overlaps_px) > len(seams) / 2):
        median_px = median_low(overlaps_px)
        if _count_agreeing_overlaps(overlaps_px, median_px) > len(overlaps_px) / 2:
            return median_px
    elif unmatched_count >= len(seams) / 2 and (not has_any_overlap or unmatched_count > len(seams) * 3 / 4):
        return 0
    measurements = ", ".join(str(seam.overlap_px) for seam in seams)
    raise InputError(
        t"its tiles' overlap along {axis} is unclear ({measurements} px at its seams); give {Setting('overlap_px')}",
        code="unknown_overlap",
    )


def _list_confirmed_overlaps(seams: list[TileSeam], all_seams: list[TileSeam]) -> list[int]:
    """Return the overlaps among `seams` that are certain, or that a second seam of `all_seams` confirms."""
    all_overlaps_px = [seam.overlap_px for seam in all_seams if seam.overlap_px]
    confirmed_px = []
    for overlap_px, is_certain in seams:
        close_count = sum(abs(other_px - overlap_px) <= _CONFIRMATION_TOLERANCE_PX for other_px in all_overlaps_px)
        if overlap_px and (is_certain or close_count >= 2):  # The count includes the seam itself.
            confirmed_px.append(overlap_px)
    return confirmed_px


def _count_agreeing_overlaps(overlaps_px: list[int], median_px: int) -> int:
    tolerance_px = max(_TOLERANCE_PX, _TOLERANCE_FRACTION * median_px)
    return sum(abs(overlap_px - median_px) <= tolerance_px for overlap_px in overlaps_px)
