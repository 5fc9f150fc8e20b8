"""The input format for plain images of one particle each. It reads the images that no other format has taken."""

from collections.abc import Sequence
from pathlib import Path
from typing import override

from meltline_core.io.file_types import is_image_file_name
from meltline_drivers.formats.input_format import FormatScanner, InputFormat, ScannedDirectory


class ImageDirectoryFormat(InputFormat):
    """Reads each directory of images as one sample."""

    file_description = "an image"
    scan_order = 200

    @classmethod
    @override
    def is_input_name(cls, file_name: str) -> bool:
        return is_image_file_name(file_name)

    @classmethod
    @override
    def find_distinctive_name(cls, directory: Path, file_names: Sequence[str]) -> str | None:
        return None  # any image may be a tile of a slide

    @override
    def create_scanner(self, directory: ScannedDirectory) -> FormatScanner:
        from meltline_drivers.image_directory.directory_scanner import ImageDirectoryScanner

        return ImageDirectoryScanner(self._context.source_state, directory)
