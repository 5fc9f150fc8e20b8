"""The kinds of analysis that meltline offers: particles in flow, slides searched by a detector, and 3D slides.

Everything in the pipeline that differs between them is a member of `Modality`. How their results are summarised and
exported is defined in `meltline_results`. The supervisor imports this module, so heavy modules are imported late.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, override

if TYPE_CHECKING:
    from meltline.analysis.analyser import Analyser
    from meltline_drivers.discovery.input_scanner import InputScanner
    from meltline_drivers.discovery.source_state import SourceState
    from meltline_drivers.formats.input_format import InputContent, ScanContext
    from meltline_models.model_set import ModelSet
    from meltline_results.modalities import base as results_base
    from meltline_results.run_config import ModalityName, RunConfig


class Modality(ABC):
    """One kind of analysis: how it checks its input, scans it, analyses it and uses workers."""

    name: ClassVar[ModalityName]
    """The value of `RunConfig.modality` that selects it."""
    input_content: ClassVar[InputContent]
    """Selects the input formats that the modality reads."""
    input_may_lack_features: ClassVar[bool] = False
    """Whether preflight must analyse the first items, to check that they have the measurements that a model takes."""
    input_may_need_settings: ClassVar[bool] = False
    """Whether preflight must scan the first items, to check that they are not all rejected for lack of a setting."""
    detects_candidates: ClassVar[bool] = False
    """Whether a found object is only a candidate, which a reviewer may reject as no particle at all."""
    measures_point_clouds: ClassVar[bool] = False
    """Whether each particle has a point cloud, which depends on the pixel size that it was recorded with."""
    worker_memory_bytes: ClassVar[int] = 400_000_000
    """The memory that one worker needs, which limits their default number."""
    uses_one_worker_per_machine: ClassVar[bool] = False
    """Whether one worker uses all the cores and much of the memory, and so is given one task at a time."""
    keeps_sample_on_one_worker: ClassVar[bool] = False
    """Whether the worker that began a sample gets all its items, because it caches an expensive result."""

    @property
    def results_class(self) -> type[results_base.Modality]:
        """The other half of the modality, which summarises a sample and lists its columns and exports."""
        from meltline_results.modalities.registry import MODALITY_CLASSES

        return MODALITY_CLASSES[self.name]

    @abstractmethod
    def check_input_path(self, path: Path, is_live: bool) -> None:
        """Raise InputError if the file names in the input `path` show that it cannot be read."""

    def create_scanner(self, run_config: RunConfig, source_state: SourceState) -> InputScanner:
        """Create the scanner that turns the inputs of `run_config` into work."""
        from meltline_drivers.discovery.input_scanner import InputScanner, remove_nested_paths
        from meltline_drivers.formats.registry import list_input_formats

        input_paths = remove_nested_paths(list(map(Path, run_config.inputs)))
        context = self._create_scan_context(run_config, source_state, input_paths)
        input_formats = [format_class(context) for format_class in list_input_formats(self.input_content)]
        return InputScanner(source_state, input_paths, input_formats)

    @abstractmethod
    def create_analyser(
        self,
        run_config: RunConfig,
        model_set: ModelSet | None,
        on_heartbeat: Callable[[], None],
        scratch_directory: Path | None,
    ) -> Analyser:
        """Create what a worker calls for each group of work items. The function `create_analyser` has the details."""

    def _create_scan_context(
        self, run_config: RunConfig, source_state: SourceState, input_paths: list[Path]
    ) -> ScanContext:
        from meltline_drivers.formats.input_format import ScanContext

        return ScanContext(source_state, input_paths)


class FlowModality(Modality):
    """Particles that were imaged in a flow cell, or saved as one image each."""

    name = "flow"
    input_content = "particles"
    input_may_lack_features = True

    @override
    def check_input_path(self, path: Path, is_live: bool) -> None:
        from meltline.pipeline.modality_input_checks import check_contains_particles

        check_contains_particles(path, is_live)

    @override
    def create_analyser(
        self,
        run_config: RunConfig,
        model_set: ModelSet | None,
        on_heartbeat: Callable[[], None],
        scratch_directory: Path | None,
    ) -> Analyser:
        from meltline.analysis.analyser import Analyser
        from meltline.analysis.frame_segmentation import FrameAnalyser
        from meltline.analysis.item_result import ItemAnalyser
        from meltline.analysis.particle_images import analyse_embedded_images, analyse_particle_images
        from meltline.analysis.particle_list import analyse_collage, analyse_row_images

        item_analysers: dict[str, ItemAnalyser] = {
            "collage": analyse_collage,
            "row_images": analyse_row_images,
            "frames": FrameAnalyser(),
            "images": analyse_particle_images,
            "embedded_images": analyse_embedded_images,
        }
        return Analyser(run_config, model_set, item_analysers)


class _SlideReadingModality(Modality):
    """The input handling that both analyses of slides share."""

    input_content = "slides"
    input_may_need_settings = True
    detects_candidates = True

    @override
    def check_input_path(self, path: Path, is_live: bool) -> None:
        from meltline.pipeline.modality_input_checks import check_contains_slides

        check_contains_slides(path, is_live)

    @override
    def _create_scan_context(
        self, run_config: RunConfig, source_state: SourceState, input_paths: list[Path]
    ) -> ScanContext:
        from meltline.analysis.slide_cache import create_slide_context
        from meltline_drivers.formats.input_format import ScanContext

        working_scale = run_config.detector.scale if run_config.detector else None
        return ScanContext(source_state, input_paths, create_slide_context(source_state, input_paths, working_scale))


class SlideModality(_SlideReadingModality):
    """Grains, such as pollen, that a detector finds in a scanned slide, one rectangular window at a time."""

    name = "slide"
    worker_memory_bytes = 1_300_000_000

    @override
    def create_analyser(
        self,
        run_config: RunConfig,
        model_set: ModelSet | None,
        on_heartbeat: Callable[[], None],
        scratch_directory: Path | None,
    ) -> Analyser:
        from meltline.analysis.analyser import Analyser
        from meltline.analysis.slide_detection import DetectorAnalyser

        assert model_set and model_set.detector
        window_analyser = DetectorAnalyser(run_config.settings, model_set.detector, model_set.outliner, on_heartbeat)
        return Analyser(run_config, model_set, {"windows": window_analyser}, window_analyser.provider)


class Slide3dModality(_SlideReadingModality):
    """Objects that focus stacking finds in a sector (one scanned area) of a slide, each with a point cloud."""

    name = "slide_3d"
    measures_point_clouds = True
    uses_one_worker_per_machine = True
    keeps_sample_on_one_worker = True

    @override
    def create_analyser(
        self,
        run_config: RunConfig,
        model_set: ModelSet | None,
        on_heartbeat: Callable[[], None],
        scratch_directory: Path | None,
    ) -> Analyser:
        from meltline.analysis.analyser import Analyser
        from meltline.analysis.slide_3d import FocusStackAnalyser

        window_analyser = FocusStackAnalyser(run_config.settings, scratch_directory, on_heartbeat)
        return Analyser(run_config, model_set, {"windows": window_analyser})


MODALITIES: dict[ModalityName, Modality] = {
    modality.name: modality for modality in (FlowModality(), SlideModality(), Slide3dModality())
}


def get_modality(run_config: RunConfig) -> Modality:
    """Return the modality that `run_config` selects."""
    return MODALITIES[run_config.modality]


def create_input_scanner(run_config: RunConfig, source_state: SourceState) -> InputScanner:
    """Create the scanner of the modality that `run_config` selects."""
    return get_modality(run_config).create_scanner(run_config, source_state)


def create_analyser(
    run_config: RunConfig,
    model_set: ModelSet | None = None,
    on_heartbeat: Callable[[], None] = lambda: None,
    scratch_directory: Path | None = None,
) -> Analyser:
    """Create the analyser of the modality that `run_config` selects.

    Without `model_set`, particles are measured and not classified. `on_heartbeat` is called regularly during a slow
    item. `scratch_directory` takes intermediate results that do not fit in memory.
    """
    return get_modality(run_config).create_analyser(run_config, model_set, on_heartbeat, scratch_directory)
