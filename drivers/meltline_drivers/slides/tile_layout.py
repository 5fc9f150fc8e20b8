"""Position a slide's tiles in pixels, and find the tile files that each window needs.

A tile is one image position on the slide, with one file for each focal plane. A window is the rectangle that one work
item searches. The crop (image) of a grain whose centre is in a window may extend into tiles outside it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from meltline_core.errors import InputError
from meltline_core.geometry import Rect, expand_rect, intersect_rects
from meltline_core.schema.slides import SlideWindow, TilePlaneFile, WindowGrid
from meltline_drivers.slides.filename_patterns import TileKeyKind
from meltline_drivers.slides.tile_cache import is_rect_covered
from meltline_drivers.slides.tile_inspector import FileNamesByTile

_CROP_MARGIN_FACTOR = 3
"""The maximum distance from a grain's centre to the edge of its crop, in multiples of `WindowGrid.context_px`."""


class PositionedTile(NamedTuple):
    """A tile's file names in order of depth, and its rectangle in slide pixels."""

    file_names: list[str]
    rect: Rect


def compute_tile_positions(
    complete_tiles: FileNamesByTile, key_kind: TileKeyKind, tile_size_px: tuple[int, int], overlap_px: tuple[int, int]
) -> list[PositionedTile]:
    """Convert the tile keys of a stitched slide, which are grid cells or pixel positions, to rectangles."""
    width, height = tile_size_px
    overlap_x, overlap_y = overlap_px
    if overlap_x >= width or overlap_y >= height:
        raise InputError(f"its tiles are {width} × {height}, and cannot overlap by {overlap_x}")
    step_x = width - overlap_x if key_kind == "cells" else 1
    step_y = height - overlap_y if key_kind == "cells" else 1
    tiles = []
    for tile_key, names in complete_tiles.items():
        left = int(tile_key[0]) * step_x
        top = int(tile_key[1]) * step_y
        tiles.append(PositionedTile(names, (left, top, left + width, top + height)))
    return tiles


class WindowLayout:
    """Assigns tiles to the cells of a window grid. A cell is a window's (row, column)."""

    def __init__(self, grid: WindowGrid, tiles: Sequence[PositionedTile]) -> None:
        self._grid = grid
        self._margin_px = _CROP_MARGIN_FACTOR * grid.context_px
        self.occupied_cells: set[tuple[int, int]] = set()
        """The cells that intersect a tile."""
        self.tiles_by_cell: defaultdict[tuple[int, int], list[PositionedTile]] = defaultdict(list)
        """The tiles that the crops of each cell's grains may reach."""
        for tile in tiles:
            self.occupied_cells.update(grid.iter_intersecting_cells(tile.rect))
            for cell in grid.iter_intersecting_cells(expand_rect(tile.rect, self._margin_px)):
                self.tiles_by_cell[cell].append(tile)

    def is_cell_covered(self, cell: tuple[int, int]) -> bool:
        """Return whether tiles cover the window `cell` and its margin, so that no later tile can change its result."""
        rect = expand_rect(self._grid.compute_owned_rect(*cell), self._margin_px)
        _, _, right, bottom = rect
        clipped_rect = intersect_rects(rect, (0, 0, right, bottom)) or rect
        return is_rect_covered(clipped_rect, [tile.rect for tile in self.tiles_by_cell[cell]])


def build_tile_window(owned_rect: Rect, tiles: Sequence[PositionedTile]) -> SlideWindow:
    """Return a window that lists every plane of `tiles`."""
    plane_files = tuple(
        TilePlaneFile(name, plane, left, top)
        for file_names, (left, top, _, _) in tiles
        for plane, name in enumerate(file_names)
    )
    return SlideWindow(owned_rect, plane_files)
