"""Build work items from the rows of a list and the image files that hold their pixels.

A list is a FlowCam's table of particles, and a collage is one image file that holds many particle images. Registering
work marks its rows as sent for analysis, so that they are not read again.
"""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import WorkItem, WorkItemGroup
from meltline_core.types import Array
from meltline_drivers.discovery.file_versions import FileContent, FileVersion
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.image_lookup import get_collage_name
from meltline_drivers.flowcam.list_images import CollageRows
from meltline_drivers.flowcam.recorded_rows import ROW_HASH_KEY, to_digests
from meltline_drivers.flowcam.rows import ListRows

_NO_FILE = FileContent(None, FileVersion())
_RENAME_TIMEOUT_S = 2.0


def create_collage_work(
    source_state: SourceState,
    sample: Sample,
    list_path: Path,
    collage_rows: CollageRows,
    outlines: Array | None = None,
) -> WorkItemGroup:
    """Create and register one work item for the rows of a collage. `outlines` are their lines in the `.edg` file."""
    rows, collage_name, mask_name = collage_rows
    file = _read_image_file(source_state, list_path.parent, collage_name)
    (rows_digest,) = to_digests(rows.extra_columns[ROW_HASH_KEY].sum(keepdims=True))
    item_name = collage_name or get_collage_name(rows) or list_path.name
    item = WorkItem(item_name, rows.start, rows.stop, "", *file.version, rows_digest)
    arrays = _build_arrays(rows)
    # (n, 2): the x and y of each crop's top-left corner in the collage.
    arrays["corners"] = np.stack([rows.get_integer_column("collage_x"), rows.get_integer_column("collage_y")], axis=1)
    if outlines is not None:
        arrays["outlines"] = outlines
    work = WorkItemGroup(
        sample, "collage", [item], list_path.parent, [collage_name, mask_name], arrays, file_contents=[file.data, None]
    )
    return source_state.register_work(work)


def create_row_images_work(
    source_state: SourceState, sample: Sample, list_path: Path, rows: ListRows, names: list[str | None]
) -> WorkItemGroup:
    """Create and register one work item per row. `names` holds each row's image, or None where it is missing."""
    files = [_read_image_file(source_state, list_path.parent, name) for name in names]
    digests = to_digests(rows.extra_columns[ROW_HASH_KEY])
    items = [
        WorkItem(name or list_path.name, row_index, row_index + 1, "", *file.version, digest)
        for row_index, name, file, digest in zip(range(rows.start, rows.stop), names, files, digests, strict=True)
    ]
    contents = [file.data for file in files]
    arrays = _build_arrays(rows)
    work = WorkItemGroup(sample, "row_images", items, list_path.parent, names, arrays, file_contents=contents)
    return source_state.register_work(work)


class _AbandonedRows(NamedTuple):
    sample: Sample
    rows: ListRows
    since_s: float


class AbandonedRowQueue:
    """Holds rows that were waiting for images when their list was overwritten, and records them without pixels."""

    def __init__(self, source_state: SourceState, list_path: Path) -> None:
        self._source_state = source_state
        self._list_path = list_path
        self._groups: deque[_AbandonedRows] = deque()

    def __len__(self) -> int:
        return sum(self._source_state.is_located_at(group.sample, self._list_path) for group in self._groups)

    def add_rows(self, sample: Sample, groups: list[ListRows], now_s: float) -> None:
        """Queue `groups`, whose timeout starts at `now_s`."""
        self._groups.extend(_AbandonedRows(sample, rows, now_s) for rows in groups)

    def discard_sample(self, sample_key: int) -> None:
        """Remove the rows of a list that is being read again."""
        self._groups = deque(group for group in self._groups if group.sample.key != sample_key)

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        """Return the first group whose timeout has passed. Until then, its run may be found under a new name."""
        source_state = self._source_state
        while self._groups:
            sample, rows, since_s = self._groups[0]
            has_rename_timed_out = source_state.mode != "live" and now_s - since_s > _RENAME_TIMEOUT_S
            if not (has_rename_timed_out or source_state.has_timed_out(since_s, now_s)):
                return None
            self._groups.popleft()
            row_indices = np.arange(rows.start, rows.stop)
            is_dispatched = source_state.dispatched_ranges[sample.key].contains_values(row_indices).any()
            if source_state.is_located_at(sample, self._list_path) and not is_dispatched:
                current_sample = source_state.samples[sample.key]
                return create_collage_work(source_state, current_sample, self._list_path, CollageRows(rows, None, None))
        return None


def _read_image_file(source_state: SourceState, directory: Path, name: str | None) -> FileContent:
    try:
        return source_state.read_file(directory, name) if name else _NO_FILE
    except OSError:  # The rows are already dequeued and must be dispatched. Loading the work retries the read.
        return _NO_FILE


def _build_arrays(rows: ListRows) -> dict[str, Array]:
    """Return the particle rows, and for each the number of the background calibration that applied to it."""
    return {"particles": rows.particles, "calibrations": rows.get_integer_column("calibration")}
