"""Polls one input directory: lists it when it may have changed, and offers the listing to each input format.

An input format, such as FlowCam or slide, creates work sources: objects that turn one sample's files into work items.
Each format passes the entries that it does not read on to the next format.
"""

import math
import time
from collections.abc import Iterator, Sequence

from meltline_core.heartbeat import send_heartbeat
from meltline_core.schema.work_items import WorkItem, WorkItemGroup
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.source_state import SourceState, WorkSource
from meltline_drivers.formats.input_format import InputFormat, ScannedDirectory

ACTIVE_PERIOD_S = 60.0
"""A directory is active for this long after a change."""
_RELIST_INTERVAL_S = 1.0
"""A network share may not update a directory's mtime, so the directory is listed this often regardless."""
_MAX_LISTING_TIME_FRACTION = 0.03
"""Limits how often a large directory is listed: listing may take this fraction of the elapsed time."""
_MAX_IDLE_LISTING_TIME_FRACTION = 0.003
"""The same limit for a directory that is not active, and whose mtime is unchanged."""
_HIDDEN_DIRECTORY_REASON = "not read: hidden and system directories are skipped, unless they are given as an input"


class DirectoryScanner:
    """Collects the work of one directory from the scanners of all input formats."""

    def __init__(
        self, source_state: SourceState, directory: ScannedDirectory, input_formats: Sequence[InputFormat]
    ) -> None:
        self.directory = directory
        self.subdirectory_names: list[str] = []
        """The subdirectories that no format reads itself."""
        self._source_state = source_state
        self._format_scanners = [input_format.create_scanner(directory) for input_format in input_formats]
        self._entry_count: int | None = None
        self._modified_ns = 0
        self._listed_s = -math.inf
        self._listing_cost_s = 0.0
        self._last_listing_cost_s = 0.0

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        """Return the next work, if there is any. Raise OSError if the directory is unreachable."""
        if self._is_listing_stale(now_s):
            self._refresh_listing(now_s)
        for source in self._iter_work_sources():
            if work := source.poll_work(now_s):
                return work
        return None

    def is_active(self, now_s: float) -> bool:
        """Return whether the directory has changed within `ACTIVE_PERIOD_S`."""
        return bool(self.directory.changed_s) and now_s - self.directory.changed_s < ACTIVE_PERIOD_S

    def has_new_mtime(self) -> bool:
        """Return whether the mtime is not that of a valid listing, or cannot be read."""
        send_heartbeat()
        try:
            return self._listed_s == -math.inf or self.directory.path.stat().st_mtime_ns != self._modified_ns
        except OSError:
            return True

    def invalidate_listing(self) -> None:
        """Make the next poll list the directory again."""
        self._listed_s = -math.inf

    def mark_missing(self, now_s: float) -> None:
        """Tell the formats that the directory, with all its files, is gone."""
        self.directory.skip_reasons = {}
        for scanner in self._format_scanners:
            scanner.mark_missing(now_s)

    @property
    def pending_count(self) -> int:
        """The number of items that were seen and not yet dispatched."""
        return sum(scanner.pending_count for scanner in self._format_scanners)

    def get_pending_names(self) -> list[str]:
        """Return the files that `pending_count` counts, as far as their names are known."""
        return [name for scanner in self._format_scanners for name in scanner.get_pending_names()]

    def is_item_final(self, item: WorkItem) -> bool:
        """Return whether the files of `item` will not change again."""
        return any(source.is_item_final(item) for source in self._iter_work_sources())

    def release_memory(self) -> None:
        """Free the memory of a directory that will not be polled again."""
        self._entry_count = None
        self.invalidate_listing()
        for scanner in self._format_scanners:
            scanner.discard_work_sources()

    def _iter_work_sources(self) -> Iterator[WorkSource]:
        for scanner in self._format_scanners:
            yield from scanner.work_sources.values()

    def _is_listing_stale(self, now_s: float) -> bool:
        """Return whether to list the directory again. Outside the `live` mode, only an invalidated listing is stale."""
        age_s = now_s - self._listed_s
        if age_s == math.inf:
            return True
        if self._source_state.mode != "live" or age_s * _MAX_LISTING_TIME_FRACTION < self._listing_cost_s:
            return False
        is_affordable = self.is_active(now_s) or age_s * _MAX_IDLE_LISTING_TIME_FRACTION >= self._listing_cost_s
        return (age_s > _RELIST_INTERVAL_S and is_affordable) or self.has_new_mtime()

    def _refresh_listing(self, now_s: float) -> None:
        started_s = time.process_time()
        self._modified_ns = self.directory.path.stat().st_mtime_ns
        listing = DirectoryListing.from_directory(self.directory.path)
        for scanner in self._format_scanners:
            listing = scanner.filter_listing(listing)
        self._update_directory_state(listing, now_s)
        claimed_names = {name for scanner in self._format_scanners for name in scanner.claim_subdirectories(listing)}
        self.subdirectory_names = [name for name in listing.subdirectory_names if name not in claimed_names]
        self._scan_formats(listing, now_s)
        # The lower of the last two costs is used, so that one slow listing, such as the first, does not delay the next.
        cost_s = time.process_time() - started_s
        self._listing_cost_s = min(cost_s, self._last_listing_cost_s)
        self._last_listing_cost_s = cost_s

    def _update_directory_state(self, listing: DirectoryListing, now_s: float) -> None:
        directory = self.directory
        if self._entry_count not in (None, listing.entry_count):
            directory.changed_s = now_s
        if not directory.first_file_seen_s and (listing.image_names or listing.other_file_names):
            directory.first_file_seen_s = now_s
        self._entry_count = listing.entry_count
        self._listed_s = now_s
        hidden_names = [] if directory.selected_names else listing.hidden_directory_names
        directory.skip_reasons = dict.fromkeys(hidden_names, _HIDDEN_DIRECTORY_REASON)

    def _scan_formats(self, listing: DirectoryListing | None, now_s: float) -> None:
        for scanner in self._format_scanners:
            if listing is None:
                scanner.discard_work_sources()
                continue
            remaining_listing = scanner.scan_listing(listing, now_s)
            for source in scanner.work_sources.values():
                source.update_listing(listing, now_s)
            listing = remaining_listing
