"""Queue the parsed rows of one run until their images exist, and then dispatch them as work items.

The rows come from a list, the table of particles of one FlowCam run, or from its export as a CSV. A collage is one
image file that holds many particle images; a row image holds one. To dispatch rows is to send them for analysis. A
replacement is a second dispatch of rows that were recorded without pixels, once their images have arrived.
"""

from collections import deque
from collections.abc import Callable
from pathlib import Path

from meltline_core.schema.samples import Sample, SampleKind
from meltline_core.schema.work_items import WorkItemGroup
from meltline_core.types import Array
from meltline_drivers.discovery.file_versions import stat_file
from meltline_drivers.discovery.item_index import IndexedItem
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.collage_queue import CollageQueue
from meltline_drivers.flowcam.edg_file import OutlineReader
from meltline_drivers.flowcam.image_lookup import get_collage_name, is_collage_name, split_into_batches
from meltline_drivers.flowcam.list_images import CollageRows, ListImageFinder
from meltline_drivers.flowcam.list_work import create_collage_work, create_row_images_work
from meltline_drivers.flowcam.recorded_rows import MissingPixelRowCollector
from meltline_drivers.flowcam.rows import ListRows
from meltline_drivers.image_directory.reader import MAX_IMAGES_PER_WORK

_NO_ID = -1
_MAX_LATE_COLLAGE_COUNT = 100


class RowDispatcher:
    """Joins rows with their pixels, which are in collages or, for an export, may be in one image per row."""

    def __init__(
        self,
        source_state: SourceState,
        list_path: Path,
        kind: SampleKind,
        image_finder: ListImageFinder,
        *,
        has_sibling_lists: Callable[[], bool],
        find_outline_names: Callable[[], list[str]],
    ) -> None:
        """Pass callbacks that report the directory's current content, which changes during a run."""
        self._source_state = source_state
        self._list_path = list_path
        self._is_export = kind == "export"
        self._image_finder = image_finder
        self._has_sibling_lists = has_sibling_lists
        self._find_outline_names = find_outline_names
        self._collage_queue = CollageQueue(source_state)
        self._row_image_queue: deque[ListRows] = deque()
        self._replacement_queue: deque[ListRows] = deque()
        """Rows that were recorded without pixels, and whose images have since arrived."""
        self._missing_pixel_collector = MissingPixelRowCollector([])
        self._outline_reader: OutlineReader | None = None
        self._first_id = _NO_ID
        """The particle id of the list's first row, or `_NO_ID`."""
        self._has_received_row_images = False

    @property
    def can_accept_rows(self) -> bool:
        """Whether more rows should be read."""
        return not self._collage_queue.is_full and not self._row_image_queue

    @property
    def is_waiting_for_row_images(self) -> bool:
        """Whether any queued row needs an image of its own."""
        return bool(self._row_image_queue)

    @property
    def pending_count(self) -> int:
        """The number of awaited collages and row images."""
        return len(self._collage_queue) + sum(len(rows.particles) for rows in self._row_image_queue)

    @property
    def last_collage_name(self) -> str:
        """The last collage that was dispatched."""
        return self._collage_queue.last_collage_name

    @property
    def missing_collage_names(self) -> list[str]:
        """The most recent collages whose rows were dispatched without them."""
        return self._collage_queue.missing_collage_names[-_MAX_LATE_COLLAGE_COUNT:]

    def get_pending_collage_names(self) -> list[str]:
        """Return the names of the awaited collages. The name is empty for rows that name none."""
        return self._collage_queue.get_collage_names()

    def start_run(self, first_rows: ListRows | None, replaceable_items: list[IndexedItem]) -> None:
        """Prepare for a list that starts with `first_rows`. `replaceable_items` were recorded without pixels."""
        self._missing_pixel_collector = MissingPixelRowCollector(replaceable_items)
        self._first_id = int(first_rows.particles["source_id"][0]) if first_rows else _NO_ID

    def add_rows(self, rows: ListRows) -> None:
        """Queue `rows`, which have not been dispatched before."""
        if self._uses_row_images(rows):
            self._row_image_queue.extend(split_into_batches(rows))
        else:
            self._collage_queue.add_rows(rows)

    def add_replacements(self, rows: ListRows) -> None:
        """Queue those of `rows`, the list's next valid rows, that were recorded without pixels and have images now."""
        for item, item_rows in self._missing_pixel_collector.collect_complete_items(rows):
            self._queue_replacement(item, item_rows)

    def switch_to_row_images(self) -> None:
        """Stop waiting for collages if row images have arrived. A CSV may name collages that are never exported."""
        if self._is_export and self._collage_queue and any(self._find_row_images(self._collage_queue.first_rows)):
            for rows in self._collage_queue.drain_rows():
                self._row_image_queue.extend(split_into_batches(rows))

    def drain_rows(self) -> list[ListRows]:
        """Remove and return all rows that are waiting for images."""
        drained_rows = [*self._collage_queue.drain_rows(), *self._row_image_queue]
        self._row_image_queue.clear()
        return drained_rows

    def poll_work(
        self, sample: Sample, now_s: float, *, is_final: bool, has_more_rows: bool, saves_images: bool
    ) -> WorkItemGroup | None:
        """Return the next rows whose images exist or have timed out, or None if all must wait.

        `is_final` says that the run has ended, `has_more_rows` that the list has unread rows, and `saves_images` that
        the run is expected to write images.
        """
        if self._replacement_queue:
            return self._create_replacement_work(sample, self._replacement_queue.popleft())
        if self._row_image_queue:
            return self._poll_row_images(sample, is_final, saves_images)
        collage_rows = self._collage_queue.pop_ready_rows(
            self._image_finder, now_s, is_final=is_final, has_more_rows=has_more_rows, saves_images=saves_images
        )
        return self._create_collage_work(sample, collage_rows) if collage_rows else None

    def _uses_row_images(self, rows: ListRows) -> bool:
        return self._is_export and (not is_collage_name(get_collage_name(rows)) or any(self._find_row_images(rows)))

    def _find_row_images(self, rows: ListRows) -> list[str | None]:
        return self._image_finder.find_row_images(rows, self._first_id, is_only_table=not self._has_sibling_lists())

    def _queue_replacement(self, item: IndexedItem, rows: ListRows) -> None:
        uses_row_images = self._uses_row_images(rows)
        if uses_row_images:
            image_name = next(filter(None, self._find_row_images(rows)), None)
        else:
            image_name = self._image_finder.find_collage(rows)
        if image_name is None or stat_file(self._list_path.parent, image_name).signature == item.signature:
            return
        if uses_row_images and self._can_extend_last_replacement(rows):
            self._replacement_queue[-1] += rows
        else:
            self._replacement_queue.append(rows)

    def _can_extend_last_replacement(self, rows: ListRows) -> bool:
        if not self._replacement_queue:
            return False
        last_rows = self._replacement_queue[-1]
        return (
            last_rows.stop == rows.start
            and len(last_rows.particles) < MAX_IMAGES_PER_WORK
            and self._uses_row_images(last_rows)
        )

    def _create_replacement_work(self, sample: Sample, rows: ListRows) -> WorkItemGroup:
        if self._uses_row_images(rows):
            image_names = self._find_row_images(rows)
            return create_row_images_work(self._source_state, sample, self._list_path, rows, image_names)
        collage_name = self._image_finder.find_collage(rows)
        mask_name = self._image_finder.find_mask(collage_name or "")
        return self._create_collage_work(sample, CollageRows(rows, collage_name, mask_name))

    def _poll_row_images(self, sample: Sample, is_final: bool, saves_images: bool) -> WorkItemGroup | None:
        rows = self._row_image_queue[0]
        image_names = self._find_row_images(rows)
        self._has_received_row_images |= any(image_names)
        # Images are exported manually, at any time after their CSV.
        awaits_first_image = self._source_state.mode == "live" and saves_images and not self._has_received_row_images
        if not all(image_names) and (awaits_first_image or not is_final):
            return None
        work = create_row_images_work(self._source_state, sample, self._list_path, rows, image_names)
        self._row_image_queue.popleft()
        return work

    def _create_collage_work(self, sample: Sample, collage_rows: CollageRows) -> WorkItemGroup:
        needs_outlines = collage_rows.collage_name and not collage_rows.mask_name
        outlines = self._read_outlines(collage_rows.rows) if needs_outlines else None
        return create_collage_work(self._source_state, sample, self._list_path, collage_rows, outlines)

    def _read_outlines(self, rows: ListRows) -> Array | None:
        if self._outline_reader is None:
            outline_names = self._find_outline_names()
            if not outline_names:
                return None
            self._outline_reader = OutlineReader(self._list_path.parent / outline_names[0])
        try:
            return self._outline_reader.read_outlines(rows.particles["source_id"])
        except OSError:  # The rows are already dequeued, and must be dispatched even without masks.
            return None
