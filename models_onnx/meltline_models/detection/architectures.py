"""The registry of detector architectures for inference: how each builds its views and decodes its outputs.

A view is an image that the network takes, built from the planes of a focal stack. Training builds the same views.
The networks themselves are registered in `training.detectors.registry`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from meltline_core.types import Array, Image
from meltline_models.architecture_names import DetectorArchitecture
from meltline_models.detection import anchor_decoding, centre_decoding, circle_decoding, instance_decoding, paleopollen
from meltline_models.detection.detections import Detections
from meltline_models.detection.manifest import DetectorManifest


@dataclass(frozen=True)
class ArchitectureSpec:
    """The preprocessing, postprocessing and capabilities of one detector architecture."""

    build_views: Callable[[Iterable[Image]], list[Image]]
    """Takes the planes at the working scale. The network runs on one view at a time."""
    decode_outputs: Callable[[Sequence[Array], float], Detections]
    """Takes the network's outputs for one view, and the typical grain diameter in pixels."""
    merge_detections: Callable[[Sequence[Detections]], Detections]
    """Takes the detections of each view."""
    max_view_area_px2: int
    """The largest view whose activations fit in a worker's memory."""
    max_untiled_field_area_px2: int = 0
    """A field up to this area is never split into tiles."""
    has_classes: bool = False
    """Whether the network predicts a taxon for each detection."""
    has_outlines: bool = False
    """Whether the network predicts outlines, and so is trained and evaluated on polygons or masks."""


ARCHITECTURE_SPECS: dict[DetectorArchitecture, ArchitectureSpec] = {
    "fast": ArchitectureSpec(
        centre_decoding.build_views,
        centre_decoding.decode_centres,
        centre_decoding.merge_views,
        max_view_area_px2=1200**2,
    ),
    "feng": ArchitectureSpec(
        circle_decoding.build_views,
        circle_decoding.decode_circles,
        circle_decoding.merge_views,
        max_view_area_px2=768**2,
    ),
    "multifocal": ArchitectureSpec(
        anchor_decoding.build_views,
        anchor_decoding.decode_anchors,
        anchor_decoding.merge_views,
        max_view_area_px2=900**2,
        has_classes=True,
    ),
    "segmenter": ArchitectureSpec(
        instance_decoding.build_views,
        instance_decoding.decode_instances,
        Detections.concatenate,
        max_view_area_px2=1024**2,
        has_classes=True,
        has_outlines=True,
    ),
}

_SPEC_BY_DECODER = {
    # The authors' tool processes a tile in one pass: 1,024 px square by default, and 1,392 × 1,040 px in their sample.
    "paleopollen": replace(
        ARCHITECTURE_SPECS["feng"],
        decode_outputs=paleopollen.decode_circles,
        merge_detections=circle_decoding.merge_multiple_views,
        max_untiled_field_area_px2=1_500_000,
    ),
}


def get_architecture_spec(manifest: DetectorManifest) -> ArchitectureSpec:
    """Return the spec of a model. It depends only on manifest fields that the model's checksum covers."""
    if manifest.decoder:
        return _SPEC_BY_DECODER[manifest.decoder]
    return ARCHITECTURE_SPECS[manifest.method]
