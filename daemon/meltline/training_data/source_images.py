"""Open an annotated image or slide file as a focal stack, together with the other planes of its field of view.

A focal stack is the set of images of one field of view at different focal depths. The white level is the pixel value
that stands for full brightness in a 16-bit image.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from meltline.analysis.plane_grouping import group_planes
from meltline.analysis.tile_decoding import decode_tile, read_white_level
from meltline.training_data.files import add_error_location
from meltline_core.errors import InputError
from meltline_core.schema.slides import FocalStack, Slide, TilePlaneFile
from meltline_core.settings.pipeline import Settings
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.slides.format_registry import is_slide_file, open_scenes
from meltline_drivers.slides.mosaic import Mosaic, TileStore
from meltline_drivers.slides.paleopollen import METADATA_FILE_NAME, PaleopollenMetadata
from meltline_drivers.slides.scene import check_no_missing_planes
from meltline_drivers.slides.tile_cache import TileCache

_WHITE_LEVEL_FIELD_COUNT = 9
"""The maximum number of fields that are sampled to estimate a directory's white level."""

type _PlaneGroup = dict[float, str]
"""The file names of one field's planes, by z position."""


@dataclass(frozen=True)
class SourceImage:
    """All focal planes of an annotated image or slide."""

    path: Path
    """The slide file, or the file of the first plane. It identifies the stack."""
    open_stack: Callable[[], FocalStack]
    slide: Slide
    um_per_px: float | None


class SourceImageLoader:
    """Loads source images, and caches the plane groups and the white level of each directory."""

    def __init__(self, settings: Settings, standalone_images: set[Path], annotated_images: set[Path]) -> None:
        """Never group `standalone_images` into a stack. Pass `annotated_images` to `group_planes` as a hint."""
        self._settings = settings
        self._standalone_images = standalone_images
        self._annotated_images = annotated_images
        self._plane_groups_by_directory: dict[Path, dict[str, _PlaneGroup]] = {}
        self._white_levels_by_directory: dict[Path, int | None] = {}

    def load_image(self, path: Path) -> SourceImage:
        """Return the stack that the file `path` belongs to, with the pixel size resolved against the settings."""
        with add_error_location(path):
            source_image = self._load_slide_file(path) if is_slide_file(path) else self._load_image_stack(path)
        return replace(source_image, um_per_px=self._settings.instrument.resolve_um_per_px(source_image.um_per_px))

    def _load_slide_file(self, path: Path) -> SourceImage:
        channel = self._settings.slides.channel

        def open_stack() -> FocalStack:
            reopened_scenes, _ = open_scenes(path, channel)
            return reopened_scenes[0]

        scenes, error_messages = open_scenes(path, channel)
        if error_messages:
            raise InputError(error_messages[0])
        if len(scenes) > 1:
            raise InputError(f"the file has {len(scenes)} scenes, and annotations cannot specify one")
        return SourceImage(path, open_stack, scenes[0].slide, scenes[0].um_per_px)

    def _load_image_stack(self, path: Path) -> SourceImage:
        store = TileStore(path.parent)
        plane_group = self._get_plane_groups(path.parent).get(path.name, {0.0: path.name})
        check_no_missing_planes(sorted(plane_group))
        file_names = _sort_file_names(plane_group)
        plane_files = [TilePlaneFile(file_name, plane_index, 0, 0) for plane_index, file_name in enumerate(file_names)]
        white_level = self._get_white_level(store, file_names[len(file_names) // 2])

        def open_stack() -> Mosaic:
            return Mosaic(store, partial(decode_tile, white_level=white_level), plane_files, None, TileCache())

        _, _, width_px, height_px = open_stack().tile_rects[0]
        um_per_px = _read_um_per_px(store, path)
        slide = Slide(planes=len(plane_files), width_px=width_px, height_px=height_px)
        return SourceImage(path.parent / file_names[0], open_stack, slide, um_per_px)

    def _get_white_level(self, store: TileStore, file_name: str) -> int | None:
        """Return the one full-scale value that all 16-bit images of a directory share, as they do in a run."""
        if store.path not in self._white_levels_by_directory:
            self._white_levels_by_directory[store.path] = self._estimate_white_level(store, file_name)
        return self._white_levels_by_directory[store.path]

    def _estimate_white_level(self, store: TileStore, file_name: str) -> int | None:
        """Return the highest white level of `file_name` and some other fields, or None if `file_name` has 8 bits."""
        white_level = read_white_level(store.read_bytes(file_name))
        if not white_level:
            return None
        stacks = sorted({_sort_file_names(group) for group in self._get_plane_groups(store.path).values()})
        stride = max(math.ceil(len(stacks) / _WHITE_LEVEL_FIELD_COUNT), 1)
        for file_names in stacks[::stride]:
            with suppress(InputError):  # A corrupt image is an error only if it is annotated.
                middle_plane_bytes = store.read_bytes(file_names[len(file_names) // 2])
                white_level = max(white_level, read_white_level(middle_plane_bytes) or 0)
        return white_level

    def _get_plane_groups(self, directory: Path) -> dict[str, _PlaneGroup]:
        """Return for each image name in `directory` all planes of its field."""
        if directory not in self._plane_groups_by_directory:
            self._plane_groups_by_directory[directory] = self._group_planes(directory)
        return self._plane_groups_by_directory[directory]

    def _group_planes(self, directory: Path) -> dict[str, _PlaneGroup]:
        image_names = [
            name
            for name in DirectoryListing.from_directory(directory).image_names
            if directory / name not in self._standalone_images and not is_slide_file(directory / name)
        ]
        if not image_names:
            return {}
        annotated_names = {name for name in image_names if directory / name in self._annotated_images}
        return group_planes(directory, image_names, self._settings.slides, annotated_names)


def _sort_file_names(plane_group: _PlaneGroup) -> tuple[str, ...]:
    return tuple(plane_group[z] for z in sorted(plane_group))


def _read_um_per_px(store: TileStore, image_path: Path) -> float | None:
    """Return the pixel size in a PaleoPollen metadata file if there is one, and otherwise in the image's tags."""
    metadata_path = image_path.parent.parent / METADATA_FILE_NAME
    if metadata_path.is_file():
        return PaleopollenMetadata.from_json(metadata_path.read_bytes()).um_per_px
    return store.read_um_per_px(image_path.name)
