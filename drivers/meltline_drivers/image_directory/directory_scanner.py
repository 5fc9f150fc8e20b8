"""Creates the work source (the reader that produces work items) for a directory of single-particle images."""

from typing import override

from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.formats.input_format import FormatScanner
from meltline_drivers.image_directory.reader import ImageDirectorySource

_MAX_CSV_NOTES = 5


class ImageDirectoryScanner(FormatScanner):
    """Reads every image in the listing that it is given."""

    @override
    def scan_listing(self, listing: DirectoryListing, now_s: float) -> None:
        if not self.work_sources:
            csv_names = listing.find_by_suffix(".csv")[:_MAX_CSV_NOTES]
            notes = tuple(f"{name} has no FlowCam columns and is not used" for name in csv_names)
            directory = self._directory
            self.work_sources[""] = ImageDirectorySource(self._source_state, directory.path, directory.label, notes)

    @override
    def get_pending_names(self) -> list[str]:
        source = self.work_sources.get("")
        return source.get_pending_names() if isinstance(source, ImageDirectorySource) else []
