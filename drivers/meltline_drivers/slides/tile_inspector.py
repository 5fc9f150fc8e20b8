"""Read the properties that a slide's tile images share: their size, pixel size and white level.

A tile is one image position on the slide, with one file for each focal plane. The white level is the full-scale pixel
value, which the conversion to 8 bits maps to 255.
"""

import math
from collections import Counter
from contextlib import suppress
from itertools import chain, islice

from meltline_core.errors import InputError
from meltline_drivers.slides.filename_patterns import TileKey
from meltline_drivers.slides.mosaic import TileStore
from meltline_drivers.slides.window_source import SlideSourceContext

EIGHT_BIT_WHITE_LEVEL = 255
_SIZE_SAMPLE_COUNT = 3
_MAX_DECODE_ATTEMPT_COUNT = 30
_WHITE_LEVEL_TILE_COUNT = 9
_MAX_PIXEL_SIZE_RATIO = 1.01

type FileNamesByTile = dict[TileKey, list[str]]
"""The tiles that have all their planes, each with its file names in order of depth."""


class TileInspector:
    """Samples the images of one slide. Results are cached, because they are requested whenever a tile arrives."""

    def __init__(self, slide_context: SlideSourceContext, store: TileStore) -> None:
        self._slide_context = slide_context
        self._store = store
        self._tile_size_px: tuple[int, int] | None = None
        self._white_level: int | None = None
        self._um_per_px_by_name: dict[str, float | None] = {}

    def read_um_per_px(self, complete_tiles: FileNamesByTile) -> float | None:
        """Return the pixel size that the tiles record if they are TIFFs. Raise InputError if they disagree."""
        for names in complete_tiles.values():
            if names[0] not in self._um_per_px_by_name:
                self._um_per_px_by_name[names[0]] = self._store.read_um_per_px(names[0])
        sizes_um = list(filter(None, self._um_per_px_by_name.values()))
        if not sizes_um:
            return None
        if max(sizes_um) > _MAX_PIXEL_SIZE_RATIO * min(sizes_um):
            raise InputError(
                f"its images have {min(sizes_um):g} to {max(sizes_um):g} µm a pixel; put each scale in its own folder"
            )
        return sizes_um[0]

    def read_white_level(self, complete_tiles: FileNamesByTile) -> int:
        """Return one white level for all of the slide's files, so that 16-bit tiles and planes stay comparable."""
        if complete_tiles and self._white_level is None:
            middle_plane_names = [names[len(names) // 2] for names in complete_tiles.values()]
            self._white_level = self._estimate_white_level(middle_plane_names)
        return self._white_level or EIGHT_BIT_WHITE_LEVEL

    def read_tile_size(self, complete_tiles: FileNamesByTile) -> tuple[int, int]:
        """Return the most common width and height among the first decodable files."""
        if self._tile_size_px is None:
            size_counts = Counter(self._read_first_sizes(complete_tiles).values())
            self._tile_size_px, _ = size_counts.most_common(1)[0]
        return self._tile_size_px

    def find_first_decodable_file(self, complete_tiles: FileNamesByTile) -> str:
        """Return the name of the first file that can be decoded. Raise InputError if none is found."""
        return next(iter(self._read_first_sizes(complete_tiles)))

    def _estimate_white_level(self, names: list[str]) -> int:
        white_levels = []
        stride = math.ceil(len(names) / _WHITE_LEVEL_TILE_COUNT)
        for name in names[::stride]:
            with suppress(InputError):  # A corrupt file is rejected when its window is read.
                white_level = self._slide_context.read_white_level(self._store.read_bytes(name))
                if not white_level:
                    return EIGHT_BIT_WHITE_LEVEL
                white_levels.append(white_level)
        return max(white_levels, default=EIGHT_BIT_WHITE_LEVEL)

    def _read_first_sizes(self, complete_tiles: FileNamesByTile) -> dict[str, tuple[int, int]]:
        """Return the width and height of the first `_SIZE_SAMPLE_COUNT` decodable files, by name."""
        sizes_by_name = {}
        errors = []
        for name in islice(chain.from_iterable(complete_tiles.values()), _MAX_DECODE_ATTEMPT_COUNT):
            try:
                height, width = self._store.read_image(name, self._slide_context.decode_image).shape[:2]
                sizes_by_name[name] = (width, height)
            except InputError as error:
                errors.append(error)
            if len(sizes_by_name) == _SIZE_SAMPLE_COUNT:
                break
        if not sizes_by_name:
            raise errors[0]
        return sizes_by_name
