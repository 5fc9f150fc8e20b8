"""The input format for what a FlowCam writes: lists with collages, CSV exports and raw frames.

A list is the instrument's table of particles, a collage holds many particle images, and a raw frame is one whole camera
image.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import override

from meltline_drivers.discovery.directory_listing import DirectoryListing, is_list_name
from meltline_drivers.flowcam.format_detection import find_data_csvs
from meltline_drivers.flowcam.skipped_files import VBD_EXPORT_ADVICE
from meltline_drivers.formats.input_format import FormatScanner, InputFormat, ScanContext, ScannedDirectory


class FlowCamFormat(InputFormat):
    """Reads FlowCam output, and passes images that are neither collages nor frames on to the next format."""

    file_description = "a FlowCam's list"
    scan_order = 100
    sidecar_suffixes = (".ctx", ".edg")

    def __init__(self, context: ScanContext) -> None:
        from meltline_drivers.flowcam.duplicate_detection import DuplicateDetector

        super().__init__(context)
        self._duplicate_detector = DuplicateDetector(context.source_state, context.input_paths)

    @classmethod
    @override
    def is_input_name(cls, file_name: str) -> bool:
        return is_list_name(file_name) or _is_csv_name(file_name)

    @classmethod
    @override
    def can_read_directory(cls, directory: Path, file_names: Sequence[str]) -> bool:
        if any(map(is_list_name, file_names)):
            return True
        return any(map(_is_csv_name, file_names)) and bool(find_data_csvs(DirectoryListing.from_directory(directory)))

    @classmethod
    @override
    def find_distinctive_name(cls, directory: Path, file_names: Sequence[str]) -> str | None:
        return next(filter(is_list_name, file_names), None)

    @classmethod
    @override
    def describe_unsupported_file(cls, file_name: str) -> str | None:
        if file_name.lower().endswith(".vbd"):
            return f"is in VisualSpreadsheet's binary format, which is not read; {VBD_EXPORT_ADVICE}"
        return None

    @override
    def create_scanner(self, directory: ScannedDirectory) -> FormatScanner:
        from meltline_drivers.flowcam.directory_scanner import FlowCamDirectoryScanner

        return FlowCamDirectoryScanner(self._context.source_state, directory, self._duplicate_detector)


def _is_csv_name(file_name: str) -> bool:
    return file_name.lower().endswith(".csv")
