"""Groups a directory's images by field of view and focal plane, for the code that reads training annotations."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from meltline.analysis.slide_cache import create_comparer
from meltline_core.settings.pipeline import SlideSettings
from meltline_drivers.slides.filename_patterns import TILE_DIRECTORY_PATTERN
from meltline_drivers.slides.grouping import group_images
from meltline_drivers.slides.mosaic import TileStore


def group_planes(
    directory: Path, image_names: Sequence[str], settings: SlideSettings, annotated_names: Collection[str]
) -> dict[str, dict[float, str]]:
    """Return, for each of `image_names`, the file names of its field by plane depth.

    `annotated_names` are the images that have annotations.
    """
    if not image_names:
        return {}
    # A tile's directory name is part of what the grouping matches.
    is_nested = "/" in (settings.pattern or "") or TILE_DIRECTORY_PATTERN.fullmatch(directory.name)
    prefix = f"{directory.name}/" if is_nested else ""
    store = TileStore(directory.parent if is_nested else directory)
    image_paths = [prefix + name for name in image_names]
    tile_sets = group_images(
        image_paths, settings, partial(create_comparer, store), lambda: [prefix + name for name in annotated_names]
    )
    planes_by_image: dict[str, dict[float, str]] = {}
    for tile_set in tile_sets.values():
        for paths_by_depth in tile_set.tiles.values():
            names_by_depth = {depth: PurePosixPath(path).name for depth, path in paths_by_depth.items()}
            planes_by_image.update(dict.fromkeys(names_by_depth.values(), names_by_depth))
    return planes_by_image
