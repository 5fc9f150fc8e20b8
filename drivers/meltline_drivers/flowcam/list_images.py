"""Find a list's collages, masks and particle images, excluding stale files that an overwritten run left.

A list is a FlowCam's table of particles. A collage is one image file that holds the images of many particles, and its
mask is a binary image of the same layout. An exported list may have one image per row instead.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meltline_core.schema.samples import Sample
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.file_versions import FileVersion, read_file, stat_file
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.image_lookup import RowImageIndex, build_mask_name, get_collage_name
from meltline_drivers.flowcam.rows import ListRows


class CollageRows(NamedTuple):
    """Rows with the names of their collage and its mask. The name of a missing file is None."""

    rows: ListRows
    collage_name: str | None
    mask_name: str | None


class _StalenessCheck(NamedTuple):
    signature: int
    is_stale: bool


class ListImageFinder:
    """Finds the image files of one list.

    A run that reuses a directory writes its rows before their images. Until an image is overwritten, it belongs to a
    predecessor: an earlier run in that directory.
    """

    def __init__(self, source_state: SourceState, list_path: Path) -> None:
        self._source_state = source_state
        self._list_path = list_path
        self._directory = list_path.parent
        self.image_subdirectories: list[DirectoryListing] = []
        """Subdirectories that hold an export's images."""
        self._listing = DirectoryListing(self._directory, [], [], [], [])
        self._row_image_index: RowImageIndex | None = None
        self._predecessors: list[Sample] = []
        self._sample_key = 0
        self._predecessor_end_ns = 0
        """The latest mtime of any image that a predecessor recorded."""
        self._run_started_ns = 0
        self._may_have_stale_files = False
        self._staleness_checks: dict[str, _StalenessCheck] = {}

    def update_listing(self, listing: DirectoryListing) -> None:
        """Search `listing` in later calls."""
        self._listing = listing
        self._row_image_index = None

    def start_run(self, sample: Sample) -> None:
        """Find the predecessors of `sample`, whose images must not be used for it."""
        source_state = self._source_state
        self._predecessors = self._find_predecessors(sample)
        has_rejected_files = any(
            len(source_state.dispatched_ranges[local_sample.key].to_array())
            for local_sample in source_state.list_samples_in(self._directory)
            if local_sample.is_notes_only
        )
        self._may_have_stale_files = bool(self._predecessors) or has_rejected_files
        end_times_ns = (
            source_state.item_index.get_modified_range_ns(predecessor.key)[1] for predecessor in self._predecessors
        )
        self._predecessor_end_ns = max(end_times_ns, default=0)
        self._run_started_ns = stat_file(self._directory, self._list_path.name).modified_ns
        self._sample_key = sample.key
        self._staleness_checks = {}

    @property
    def predecessor_row_counts(self) -> set[int]:
        """The number of rows that each predecessor has recorded."""
        return {self._source_state.dispatched_ranges[predecessor.key].stop for predecessor in self._predecessors}

    def find_collage(self, rows: ListRows) -> str | None:
        """Return the file name of the collage of `rows`, or None if it is missing or stale."""
        return self._exclude_stale(self._listing.find_image(get_collage_name(rows)))

    def find_mask(self, collage_name: str) -> str | None:
        """Return the file name of the mask of `collage_name`, or None if it is missing or stale.

        A mask is stale if it was written closer to the end of a predecessor than to its collage.
        """
        mask_name = self._listing.find_image(build_mask_name(collage_name))
        if mask_name and self._predecessors:
            mask_modified_ns = stat_file(self._directory, mask_name).modified_ns
            collage_modified_ns = stat_file(self._directory, collage_name).modified_ns
            if abs(mask_modified_ns - self._predecessor_end_ns) < collage_modified_ns - mask_modified_ns:
                return None
        return mask_name

    def find_row_images(self, rows: ListRows, first_id: int, is_only_table: bool) -> list[str | None]:
        """Return the result of `RowImageIndex.find_image_paths`, with None in place of stale files."""
        if self._row_image_index is None:
            self._row_image_index = RowImageIndex([self._listing, *self.image_subdirectories], self._list_path.stem)
        names = self._row_image_index.find_image_paths(rows, first_id, is_only_table)
        return [self._exclude_stale(name) for name in names]

    def _find_predecessors(self, sample: Sample) -> list[Sample]:
        """Return the other runs whose list was at this path, or was in this directory as a copy or an original."""
        source_state = self._source_state
        predecessors: list[Sample] = []
        for local_sample in source_state.list_samples_in(self._directory):
            if local_sample.is_notes_only and local_sample.fingerprint:
                predecessors += source_state.find_samples_by_fingerprint(local_sample.fingerprint, sample.kind)
            elif local_sample.kind == sample.kind and source_state.is_located_at(local_sample, self._list_path):
                predecessors.append(local_sample)
        predecessors += self._find_moved_runs()
        predecessors_by_key = {predecessor.key: predecessor for predecessor in predecessors}
        predecessors_by_key.pop(sample.key, None)
        return list(predecessors_by_key.values())

    def _find_moved_runs(self) -> Iterator[Sample]:
        """Yield the runs whose directory was renamed to this one and overwritten before the rename was detected."""
        # The last two images are overwritten last. They are a collage and its mask, or two crops.
        for name in self._listing.image_names[-2:]:
            version = self._source_state.read_file(self._directory, name).version
            for match in self._source_state.item_index.find_by_digest(version.digest):
                sample = self._source_state.samples[match.sample_key]
                is_same_file = match.signature == version.signature
                if is_same_file and stat_file(Path(sample.folder), name).signature != version.signature:
                    yield sample

    def _exclude_stale(self, name: str | None) -> str | None:
        """Return `name`, or None if the file is stale. That needs a predecessor or a rejected file in the directory."""
        if name is None or not self._may_have_stale_files:
            return name
        version = stat_file(self._directory, name)
        check = self._staleness_checks.get(name)
        if check is None or check.signature != version.signature:
            check = _StalenessCheck(version.signature, self._is_stale(name, version))
            self._staleness_checks[name] = check
        return None if check.is_stale else name

    def _is_stale(self, name: str, version: FileVersion) -> bool:
        """Return whether the file has another run's content, and was not rewritten since this run started."""
        digest = read_file(self._directory, name).version.digest
        matches = self._source_state.item_index.find_by_digest(digest)
        foreign_matches = [match for match in matches if match.sample_key != self._sample_key]
        is_rewritten = version.modified_ns >= self._run_started_ns and all(
            match.modified_ns != version.modified_ns for match in foreign_matches
        )
        return bool(foreign_matches) and not is_rewritten
