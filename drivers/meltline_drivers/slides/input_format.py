"""The input format for slides: scanner files, directories of tiles, and zip archives of tiles.

A tile is one image of a grid that covers a slide. A window is the part of a slide that one work item searches.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import override

from meltline_core.io.file_types import is_image_file_name
from meltline_drivers.formats.input_format import FormatScanner, InputFormat, ScannedDirectory
from meltline_drivers.slides.filename_patterns import TILE_DIRECTORY_PATTERN
from meltline_drivers.slides.format_registry import is_slide_name


class SlideFormat(InputFormat):
    """Reads each scanned area as one sample, whose work items are windows."""

    file_description = "a slide"
    content = "slides"
    scan_order = 100

    @classmethod
    @override
    def is_input_name(cls, file_name: str) -> bool:
        return is_image_file_name(file_name) or is_slide_name(file_name)

    @classmethod
    @override
    def can_read_directory(cls, directory: Path, file_names: Sequence[str]) -> bool:
        return any(cls.is_input_name(name) or name.lower().endswith(".zip") for name in file_names)

    @classmethod
    @override
    def find_distinctive_name(cls, directory: Path, file_names: Sequence[str]) -> str | None:
        if TILE_DIRECTORY_PATTERN.fullmatch(directory.name) and any(map(is_image_file_name, file_names)):
            return directory.name
        return next(filter(is_slide_name, file_names), None)

    @override
    def create_scanner(self, directory: ScannedDirectory) -> FormatScanner:
        from meltline_drivers.slides.directory_scanner import SlideDirectoryScanner

        assert self._context.slide_context
        return SlideDirectoryScanner(self._context.slide_context, directory)
