"""Select a run's modality, which is its kind of analysis (flow, slide or 3D slide), by `RunConfig.modality`."""

from meltline_results.aggregation.samples import RunSamples
from meltline_results.modalities.base import Modality
from meltline_results.modalities.flow import FlowModality
from meltline_results.modalities.slide import Slide3dModality, SlideModality
from meltline_results.run_config import ModalityName, RunConfig

MODALITY_CLASSES: dict[ModalityName, type[Modality]] = {
    "flow": FlowModality,
    "slide": SlideModality,
    "slide_3d": Slide3dModality,
}


def get_modality_class(config: RunConfig) -> type[Modality]:
    """Return the modality's class, which lists its columns and exports without an open run file."""
    return MODALITY_CLASSES[config.modality]


def create_modality(samples: RunSamples) -> Modality:
    """Return the modality of the open run that `samples` reads."""
    return get_modality_class(samples.config)(samples)
