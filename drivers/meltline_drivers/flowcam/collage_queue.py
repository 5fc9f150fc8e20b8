"""Queue particle rows until the collage that holds their images exists.

The rows come from a list, the FlowCam's table of particles. A collage is one image file with the crops of many
particles, and its mask is a binary image of the same layout. A collage is written only when full, which can take
minutes. Rows are released when they leave the queue, with their collage or after a timeout without it.
"""

from dataclasses import dataclass

from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.image_lookup import get_collage_name, split_by_collage
from meltline_drivers.flowcam.list_images import CollageRows, ListImageFinder
from meltline_drivers.flowcam.rows import ListRows

_MAX_PENDING_ROWS = 50_000
_MAX_ROWS_PER_ITEM = 4_000
_MAX_INITIAL_MISSING_COLLAGES = 3
_MASK_TIMEOUTS_S = {None: 2.0, True: 10.0, False: 0.0}
"""The time to wait for a mask, by whether the previous collage had one. None applies to the first collage."""


@dataclass
class _PendingRowGroup:
    rows: ListRows
    overdue_since_s: float | None = None
    """When the missing collage's timeout started, for example because a later collage exists; otherwise None."""
    collage_arrived_s: float | None = None
    """When the collage was first found, which starts the timeout of its mask."""


class CollageQueue:
    """Holds rows in groups of one collage, until that collage and its mask exist or have timed out."""

    def __init__(self, source_state: SourceState) -> None:
        self._source_state = source_state
        self._groups: list[_PendingRowGroup] = []
        self._had_mask: bool | None = None
        self.last_collage_name = ""
        """The last collage that was released with its rows."""
        self.missing_collage_names: list[str] = []
        """The collages whose rows were released without them."""

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def is_full(self) -> bool:
        """Whether reading must pause until rows are released."""
        return sum(len(group.rows.particles) for group in self._groups) >= _MAX_PENDING_ROWS

    @property
    def first_rows(self) -> ListRows:
        """The oldest group of rows. The queue must not be empty."""
        return self._groups[0].rows

    def add_rows(self, rows: ListRows) -> None:
        """Append `rows`, merging them with the last group if they continue its collage."""
        for collage_rows in split_by_collage(rows):
            if self._groups and _can_merge_rows(self._groups[-1].rows, collage_rows):
                self._groups[-1].rows += collage_rows
            else:
                self._groups.append(_PendingRowGroup(collage_rows))

    def get_collage_names(self) -> list[str]:
        """Return the name of the collage that each group waits for."""
        return [get_collage_name(group.rows) for group in self._groups]

    def drain_rows(self) -> list[ListRows]:
        """Remove and return all groups."""
        drained_rows = [group.rows for group in self._groups]
        self._groups = []
        return drained_rows

    def pop_ready_rows(
        self, image_finder: ListImageFinder, now_s: float, *, is_final: bool, has_more_rows: bool, saves_images: bool
    ) -> CollageRows | None:
        """Remove and return the first group that is ready, or return None if all must wait.

        `is_final` says that the run has ended, `has_more_rows` that the list has unread rows, which may extend the last
        group, and `saves_images` that the run is expected to write collages.
        """
        candidates = self._groups[:-1] if has_more_rows else self._groups
        collage_names = [image_finder.find_collage(group.rows) for group in candidates]
        last_present_index = max((index for index, name in enumerate(collage_names) if name), default=-1)
        # If the rows name several collages and none has arrived, the run probably saves no images.
        named_collage_count = len(self._groups) + len(self.missing_collage_names)
        is_imageless = not self.last_collage_name and named_collage_count > _MAX_INITIAL_MISSING_COLLAGES
        is_full = self.is_full
        is_live = self._source_state.mode == "live"
        # Collages may be copied long after their list, and `watch` cannot add pixels to recorded rows.
        awaits_first_collage = is_live and not (self.last_collage_name or any(collage_names) or is_full)

        for index, (group, collage_name) in enumerate(zip(candidates, collage_names, strict=True)):
            if collage_name:
                mask_name = image_finder.find_mask(collage_name)
                group.collage_arrived_s = group.collage_arrived_s or now_s
                has_mask_timed_out = now_s - group.collage_arrived_s >= _MASK_TIMEOUTS_S[self._had_mask]
                if mask_name or has_mask_timed_out or not is_live or is_final:
                    del self._groups[index]
                    self.last_collage_name = collage_name
                    self._had_mask = bool(mask_name)
                    return CollageRows(group.rows, collage_name, mask_name)
                continue
            if index < last_present_index or is_full or (is_imageless and group is not self._groups[-1]):
                group.overdue_since_s = group.overdue_since_s or now_s
            expects_collage = saves_images and get_collage_name(group.rows)
            has_timed_out = self._source_state.has_timed_out(group.overdue_since_s or now_s, now_s)
            if not expects_collage or ((has_timed_out or is_final) and not awaits_first_collage):
                del self._groups[index]
                self.missing_collage_names.append(get_collage_name(group.rows))
                return CollageRows(group.rows, None, None)
        return None


def _can_merge_rows(rows: ListRows, next_rows: ListRows) -> bool:
    return (
        rows.stop == next_rows.start
        and get_collage_name(rows) == get_collage_name(next_rows)
        and len(rows.particles) < _MAX_ROWS_PER_ITEM
    )
