"""Divide a completely written slide file, such as an NDPI or a CZI, into windows for the workers.

A scene is one scanned area of the file. A window is the rectangle of a scene that one work item searches.
"""

from functools import partial
from pathlib import Path
from typing import override

from meltline_core.errors import InputError
from meltline_core.schema.samples import Sample
from meltline_core.schema.slides import SlideWindow
from meltline_core.schema.work_items import WorkItem, WorkItemGroup
from meltline_drivers.discovery.source_state import REPROCESS_ADVICE
from meltline_drivers.slides.format_registry import compute_slide_fingerprint, open_scenes
from meltline_drivers.slides.scene import Scene
from meltline_drivers.slides.window_source import PendingWindow, SlideSourceContext, WindowSource, create_window_item


class SlideFileSource(WindowSource):
    """The work source of one slide file. It opens the file at the first poll, and makes each scene a sample."""

    def __init__(self, slide_context: SlideSourceContext, path: Path, label: str) -> None:
        super().__init__(slide_context)
        self._path = path
        self._label = label
        self._pending_file_count = 1

    @override
    def poll_work(self, now_s: float) -> WorkItemGroup | None:
        if self._pending_file_count:
            self._read_scenes()
            self._pending_file_count = 0
        return super().poll_work(now_s)

    def _read_scenes(self) -> None:
        try:
            scenes, rejection_reasons = open_scenes(self._path, self._source_state.settings.slides.channel)
            for scene in scenes:
                self._add_scene(scene, is_only_scene=len(scenes) + len(rejection_reasons) == 1)
        except InputError as error:
            rejection_reasons = [error.message]
        for index, reason in enumerate(rejection_reasons):
            self._source_state.reject_file(self._path.parent, self._label, self._path.name, reason, f"scene {index}")

    def _add_scene(self, scene: Scene, is_only_scene: bool) -> None:
        """Create or resume the sample of `scene` and queue its windows, unless the file is a duplicate."""
        path = self._path
        context = self._slide_context
        slide = scene.slide
        if scene.has_default_depths and self._source_state.settings.slides.z_step_um:
            slide = slide.model_copy(update={"depths_um": ()})
        file_label = f"{self._label}/{path.name}"
        fingerprint = compute_slide_fingerprint(path)
        candidates = [sample for sample in context.slide_samples if sample.slide and sample.slide.scene == slide.scene]
        recorded_sample = next((sample for sample in candidates if sample.fingerprint == fingerprint), None)
        if recorded_sample and self._is_duplicate(recorded_sample):
            note = f"it is left out: it is a copy of {recorded_sample.name}"
            self._source_state.set_directory_notes(path.parent, file_label, (note,))
            return

        sample_name = self._build_sample_name(scene, is_only_scene)
        sample = recorded_sample or context.create_sample(path, f"{file_label}/{slide.scene}", sample_name)
        sample = sample.model_copy(update={"fingerprint": fingerprint})
        sample = context.attach_slide(sample, path, slide, scene.um_per_px)
        if not recorded_sample:
            self._reject_replaced_samples(candidates, sample)
        self._queue_windows(sample, scene)

    def _build_sample_name(self, scene: Scene, is_only_scene: bool) -> str:
        stem_path = self._path.with_name(self._path.stem.removesuffix(".ome"))
        sample_name = self._slide_context.build_sample_name(stem_path, self._label)
        if is_only_scene:
            return sample_name
        return f"{sample_name}/{scene.name or scene.slide.scene + 1}"

    def _is_duplicate(self, recorded_sample: Sample) -> bool:
        """Return whether the file of `recorded_sample` still exists at another path. If not, it was renamed."""
        recorded_path = Path(recorded_sample.folder)
        return (
            recorded_path != self._path
            and recorded_path.is_file()
            and compute_slide_fingerprint(recorded_path) == recorded_sample.fingerprint
        )

    def _reject_replaced_samples(self, candidates: list[Sample], new_sample: Sample) -> None:
        """Add a rejection to each sample that was read from earlier content at the path of `new_sample`."""
        reason = (
            f"it has changed since it was read, and is now read as {new_sample.name}; "
            f"if that is the same slide, {REPROCESS_ADVICE}"
        )
        for sample in candidates:
            if sample.folder == new_sample.folder:
                self._source_state.reject_item(sample, WorkItem.from_file_error(self._path.name, reason, "replaced"))

    def _queue_windows(self, sample: Sample, scene: Scene) -> None:
        """Publish `sample` with its window count, and queue the windows."""
        slide = sample.slide
        assert slide
        grid = self._slide_context.build_grid(sample)
        cells = list(grid.iter_intersecting_cells(scene.extent))
        notes: tuple[str, ...] = ()
        if slide.channel is not None and scene.channel_count > 1:
            notes = (f"only channel {slide.channel} of its {scene.channel_count} is read",)
        slide = slide.model_copy(update={"windows": len(cells)})
        sample = sample.model_copy(update={"slide": slide, "notes": notes})
        self._source_state.publish_sample(sample)
        for cell in cells:
            item = create_window_item(self._path.name, *cell)
            build_window = partial(SlideWindow, grid.compute_owned_rect(*cell))
            self._pending_windows.append(PendingWindow(sample, item, build_window))
