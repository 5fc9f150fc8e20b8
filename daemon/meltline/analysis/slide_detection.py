"""Finds the grains in a slide's windows with a detector, each with its sharpest plane, crops, outline and size.

A grain is a particle on a slide, such as pollen, and a window is the part of a slide that one work item searches. The
optional outliner is a second model, which computes a grain's mask from the detector's box.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import override

import imagecodecs
import numpy as np

from meltline.analysis.item_result import ItemResult
from meltline.analysis.slide_cache import SlideView
from meltline.analysis.windows import (
    WindowAnalyser,
    build_particle_rows,
    build_tile_rows,
    check_window_limits,
    find_searched_rects,
)
from meltline_core.geometry import (
    Rect,
    are_boxes_centred_in,
    compute_bounding_rect,
    expand_rect,
    intersect_rects,
    to_image_coordinates,
)
from meltline_core.schema.samples import Sample
from meltline_core.schema.slides import SlideWindow
from meltline_core.settings.pipeline import Settings
from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import compute_crop_rect, measure_sharpness, to_grey
from meltline_imaging.grain_segmentation import segment_grain
from meltline_imaging.polygons import rasterise_outlines
from meltline_imaging.segment import measure_mask
from meltline_models.detection.detector import Detector, TiledDetector
from meltline_models.detection.manifest import DetectorModel, OutlinerModel
from meltline_models.detection.sam_outliner import SamOutliner, dilate_mask

_JPEG_QUALITY = 92


@dataclass
class _GrainCrops:
    """A grain's crop in the sharpest plane, and JPEGs of its crops in all planes."""

    rect: Rect
    plane_jpegs: list[bytes] = field(default_factory=list)
    crop: Image = field(default_factory=lambda: np.empty((0, 0), np.uint8))
    plane_index: int = 0
    sharpness: float = -1.0


class DetectorAnalyser(WindowAnalyser):
    """Searches each window with a detector, and outlines the grains that it finds."""

    def __init__(
        self,
        settings: Settings,
        detector: DetectorModel,
        outliner: OutlinerModel | None,
        on_heartbeat: Callable[[], None],
    ) -> None:
        super().__init__(settings, on_heartbeat)
        device = settings.pipeline.device
        self._detector = Detector(detector, device)
        self._outliner = SamOutliner(outliner, device) if outliner else None
        self.provider = self._detector.provider
        # Compile the Numba kernels at start-up, because during an item that would count as a hang.
        segment_grain(np.zeros((16, 16), np.uint8), np.array([4.0, 4, 12, 12]))

    @override
    def _analyse_window(self, sample: Sample, window: SlideWindow) -> ItemResult:
        view = self._slide_cache.open_view(sample, window)
        slide_settings = self._settings.slides
        manifest = self._detector.manifest
        extent = compute_bounding_rect(view.image_rects)
        owned_rect = window.owned_rect or extent
        scale_factor = manifest.scale.compute_scale_factor(sample.um_per_px, slide_settings.grain_px)
        tiled_detector = TiledDetector(self._detector, view.stack, extent, scale_factor, self._on_heartbeat)
        view.stack.prune_cache(expand_rect(owned_rect, tiled_detector.context_px))
        searched_rects = [rect for _, rect in find_searched_rects(view, owned_rect, window.excluded_rects)]
        if not searched_rects:
            return ItemResult()

        threshold = slide_settings.threshold or manifest.threshold
        detections = tiled_detector.detect_in_region(compute_bounding_rect(searched_rects), threshold)
        is_owned = np.any([are_boxes_centred_in(detections.boxes, rect) for rect in searched_rects], axis=0)
        detections = detections[is_owned]
        crop_rects = [intersect_rects(compute_crop_rect(box), extent) or extent for box in detections.boxes]
        grains = self._find_sharpest_crops(view, crop_rects)
        masks = []
        measurements = []
        for box, outline, grain in zip(detections.boxes, detections.outlines, grains, strict=True):
            mask, grain_measurements = self._segment_and_measure(grain, box, outline)
            masks.append(mask)
            measurements.append(grain_measurements)

        rows = build_particle_rows(view, detections.boxes, crop_rects, measurements)
        rows["detection_score"] = detections.scores
        rows["plane"] = [grain.plane_index for grain in grains]
        if sample.slide and sample.slide.depths_um:
            rows["focus_um"] = np.array(sample.slide.depths_um)[rows["plane"]]
        return ItemResult(
            rows,
            crops=[grain.crop for grain in grains],
            masks=masks,
            tiles=build_tile_rows(view, owned_rect, window.excluded_rects),
            stack_jpegs=[b"".join(grain.plane_jpegs) for grain in grains],
            class_probabilities=detections.class_probabilities,
        )

    def _find_sharpest_crops(self, view: SlideView, crop_rects: list[Rect]) -> list[_GrainCrops]:
        """Return the crops of each of `crop_rects`, with the sharpest focal plane selected.

        Planes are read one at a time in reverse order, so that a stack too deep for the cache is decoded only once
        more.
        """
        check_window_limits(crop_rects)
        grains = [_GrainCrops(rect) for rect in crop_rects]
        keeps_stacks = self._settings.storage.keep_stacks and view.stack.plane_count > 1
        for plane_index in reversed(range(view.stack.plane_count)):
            self._on_heartbeat()
            for grain in grains:
                crop = np.array(view.stack.read_region(plane_index, grain.rect), order="C")
                sharpness = measure_sharpness(crop)
                if sharpness > grain.sharpness:
                    grain.crop = crop
                    grain.plane_index = plane_index
                    grain.sharpness = sharpness
                if keeps_stacks:
                    grain.plane_jpegs.insert(0, bytes(imagecodecs.jpeg8_encode(crop, level=_JPEG_QUALITY)))
        return grains

    def _segment_and_measure(self, grain: _GrainCrops, slide_box: Array, outline: Array | None) -> tuple[Image, Array]:
        """Return the grain's mask and measurements. An outliner's mask is dilated only after it is measured."""
        self._on_heartbeat()
        crop = grain.crop
        left, top, _, _ = grain.rect
        box = slide_box - (left, top, left, top)
        outliner_mask = self._outliner(crop, box) if self._outliner else None
        if outliner_mask is not None:
            return dilate_mask(outliner_mask), measure_mask(to_grey(crop), outliner_mask)
        if outline is None:
            mask = segment_grain(crop, box)
        else:
            mask = rasterise_outlines(crop.shape[:2], [to_image_coordinates(outline, box)], [1])
        return mask, measure_mask(to_grey(crop), mask)
