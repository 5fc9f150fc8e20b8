"""Provide what the work sources of slides share: the creation of samples, and a queue of windows to dispatch.

A work source turns one slide into work items, each of which searches one rectangle: a window. A window is dispatched
when it is sent to a worker. Its unit is the integer that identifies it in its sample.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple, override

from meltline_core.errors import InputError
from meltline_core.schema.samples import Sample
from meltline_core.schema.slides import Slide, SlideWindow, WindowGrid, WorkingScale
from meltline_core.schema.work_items import WorkItem, WorkItemGroup
from meltline_core.simulation_marker import has_simulation_marker
from meltline_core.system_resources import read_core_count
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.user_message import Setting
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.slides.comparison import ImageComparer
from meltline_drivers.slides.mosaic import ImageDecoder, TileStore

_MAX_WINDOWS_PER_GROUP = 8
"""Neighbouring windows go to one worker, which then decodes their shared chunks once."""
_UNITS_PER_ROW = 1024
"""A window's unit is its row times this, plus its column."""
_SECTOR_WINDOW_PX = 2048
"""The side of a window in a sector, which is a scanned area that is focus-stacked as a whole."""


@dataclass(frozen=True)
class SlideSourceContext:
    """The state of a run and the image functions that the work sources of slides depend on."""

    source_state: SourceState
    working_scale: WorkingScale | None
    """The scale at which the detector runs; None for focus stacking."""
    decode_image: ImageDecoder
    create_comparer: Callable[[TileStore, Sequence[str]], ImageComparer]
    read_white_level: Callable[[bytes], int | None]
    """Returns the white level of an encoded 16-bit image, or None for an 8-bit image."""
    root_label: str = ""
    """The label of the input directory if there is only one. Sample names omit it."""

    @property
    def slide_samples(self) -> list[Sample]:
        """The samples of the run that are slides."""
        return [sample for sample in self.source_state.samples.values() if sample.slide]

    def build_sample_name(self, path: Path, label: str) -> str:
        """Return the sample name for the slide `path` in the directory labelled `label`."""
        return path.name if label == self.root_label else f"{label}/{path.name}"

    def create_sample(self, path: Path, identity: str, sample_name: str) -> Sample:
        """Return a sample with an unused key, even if an earlier slide had the same `identity`."""
        candidates = (
            self.source_state.resolve_sample(path, f"{identity}/{number}", "slide", sample_name=sample_name)
            for number in count()
        )
        return next(sample for sample in candidates if sample.key not in self.source_state.samples)

    def attach_slide(self, sample: Sample, path: Path, slide: Slide, um_per_px: float | None) -> Sample:
        """Return `sample` with its slide and pixel size. Raise InputError if the analysis needs a missing scale."""
        settings = self.source_state.settings
        um_per_px = settings.instrument.resolve_um_per_px(um_per_px)
        if self.working_scale:
            # Called for its validation only.
            self.working_scale.compute_scale_factor(um_per_px, settings.slides.grain_px)
        else:
            slide = _resolve_plane_depths(slide, um_per_px, settings.slides.z_step_um)
        is_simulated = has_simulation_marker(path) or has_simulation_marker(path.parent)
        return sample.model_copy(
            update={"folder": str(path), "simulated": is_simulated, "um_per_px": um_per_px, "slide": slide}
        )

    def build_grid(self, sample: Sample) -> WindowGrid:
        """Return the grid that divides the slide of `sample` into windows."""
        assert sample.slide
        if not self.working_scale:
            return WindowGrid(_SECTOR_WINDOW_PX, _SECTOR_WINDOW_PX, 0)
        grain_px = self.source_state.settings.slides.grain_px
        scale_factor = self.working_scale.compute_scale_factor(sample.um_per_px, grain_px)
        return WindowGrid.from_slide(sample.slide, self.working_scale.compute_context_px(scale_factor))


def _resolve_plane_depths(slide: Slide, um_per_px: float | None, z_step_um: float | None) -> Slide:
    """Check that `slide` can be focus-stacked, and fill in missing depths from `z_step_um`."""
    if slide.planes < 2:
        raise InputError("it has one plane, and focus stacking needs several")
    if not um_per_px:
        raise InputError(t"it records no pixel size; give {Setting('um_per_px')}", code="missing_pixel_size")
    if slide.depths_um:
        return slide
    if not z_step_um:
        raise InputError(
            t"it does not record how far apart its planes are; give {Setting('z_step_um')}",
            code="missing_plane_spacing",
        )
    depths_um = tuple(round(plane * z_step_um, 6) for plane in range(slide.planes))
    return slide.model_copy(update={"depths_um": depths_um})


def create_window_item(name: str, row: int, column: int) -> WorkItem:
    """Return the work item of the window at `row` and `column` of a slide's grid."""
    unit = row * _UNITS_PER_ROW + column
    return WorkItem(replace_surrogates(name), unit, unit + 1)


def compute_group_size(pending_count: int, worker_count: int) -> int:
    """Return the number of windows in the next group. Groups shrink towards the end, so that workers finish together.

    A worker holds two groups, so each of the other workers needs two of this size to stay busy as long.
    """
    return min(math.ceil(pending_count / (2 * worker_count - 1)), _MAX_WINDOWS_PER_GROUP)


class PendingWindow(NamedTuple):
    """A window that is ready to be dispatched."""

    sample: Sample
    item: WorkItem
    build_window: Callable[[], SlideWindow]
    """Called at dispatch, so that the cost of building windows is spread over the run."""


class PendingFiles:
    """A work source that yields no work, and only counts files that cannot be read yet as pending."""

    def __init__(self, pending_file_count: int = 0) -> None:
        self._pending_file_count = pending_file_count

    def update_listing(self, listing: DirectoryListing, now_s: float) -> None:
        """Ignore `listing`: the directory scanner updates the work sources of slides."""

    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        """Return the next group of work items, or None if none is ready."""
        return None

    def is_item_final(self, item: WorkItem) -> bool:
        """Return False: no later file proves that the files of a slide will not change."""
        return False

    @property
    def pending_count(self) -> int:
        """The number of files and windows that have not been dispatched."""
        return self._pending_file_count


class WindowSource(PendingFiles):
    """A work source that dispatches the windows that a subclass appends to `_pending_windows`."""

    def __init__(self, slide_context: SlideSourceContext) -> None:
        super().__init__()
        self._slide_context = slide_context
        self._source_state = slide_context.source_state
        self._pending_windows: deque[PendingWindow] = deque()
        self._worker_count = self._source_state.settings.pipeline.workers or read_core_count()

    @override
    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        batch = self._pop_batch()
        if not batch:
            return None
        sample = batch[0].sample
        items = [pending_window.item for pending_window in batch]
        windows = [pending_window.build_window() for pending_window in batch]
        work_group = WorkItemGroup(sample, "windows", items, Path(sample.folder), [None] * len(items), windows=windows)
        return self._source_state.register_work(work_group)

    @property
    @override
    def pending_count(self) -> int:
        return len(self._pending_windows) + self._pending_file_count

    def _pop_batch(self) -> list[PendingWindow]:
        """Dequeue the next windows of one sample, discarding those that were already dispatched."""
        batch: list[PendingWindow] = []
        group_size = compute_group_size(len(self._pending_windows), self._worker_count)
        while self._pending_windows and len(batch) < group_size:
            if batch and self._pending_windows[0].sample is not batch[0].sample:
                break
            pending_window = self._pending_windows.popleft()
            if pending_window.item.start not in self._source_state.dispatched_ranges[pending_window.sample.key]:
                batch.append(pending_window)
        return batch
