"""Run a grain detector on one window of a focal stack, or on a region of any size.

A large region is split into tiles. Each is read as a window, which is the tile plus a margin. A seam is the edge
between two tiles, and a grain on it is detected exactly once. The working scale is the magnification at which the
networks run. A member is one network of the detector's ensemble.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from meltline_core.errors import ModelError
from meltline_core.geometry import (
    Rect,
    are_boxes_centred_in,
    compute_box_centres,
    compute_box_diameters,
    compute_total_area_px2,
    expand_rect,
    intersect_rects,
)
from meltline_core.schema.slides import FocalStack
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array, Image
from meltline_imaging.boxes import compute_iou_matrix
from meltline_imaging.focal_planes import rescale_image
from meltline_models.detection.architectures import get_architecture_spec
from meltline_models.detection.detections import Detections
from meltline_models.detection.manifest import DetectorModel, EnsembleMember
from meltline_models.onnx_session import load_session

_INPUT_SIDE_MULTIPLE_PX = 32
"""The largest stride of any network."""
_MIN_INPUT_SIDE_PX = 2 * _INPUT_SIDE_MULTIPLE_PX
_CENTRE_TOLERANCE_DIAMETERS = 0.15
"""The maximum distance between two windows' estimates of one centre, in diameters of the grain."""
_SAME_GRAIN_IOU = 0.5
_MEMBER_MERGE_IOU = 0.3
_DUPLICATE_IOU = 0.99


class Detector:
    """The loaded networks of a detector model. Call it to detect grains in one window."""

    def __init__(self, model: DetectorModel, device: ComputeDevice = "auto", thread_count: int = 1) -> None:
        self.manifest = model.manifest
        self.architecture = get_architecture_spec(model.manifest)
        self._sessions = [
            load_session(model.directory / member.file, device, thread_count) for member in self.manifest.members
        ]
        self.provider: str = self._sessions[0].provider
        try:
            blank_detections = self([np.zeros((8, 8), np.uint8)])
            if blank_detections.class_probabilities.shape[1] != len(self.manifest.classes):
                raise ValueError(f"they do not return {len(self.manifest.classes)} taxa")
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise ModelError(t"{model.directory}: the networks do not match the manifest ({error})") from error

    def __call__(self, planes: Iterable[Image], on_progress: Callable[[], None] = lambda: None) -> Detections:
        """Return the detections in `planes`, which are at the working scale, without applying the threshold.

        `on_progress` is called after each inference.
        """
        view_detections_by_member: list[list[Detections]] = [[] for _ in self._sessions]
        for view in self.architecture.build_views(planes):
            batch = build_input_batch(view)
            for session, view_detections in zip(self._sessions, view_detections_by_member, strict=True):
                outputs = session.run(None, {"stack": batch})
                view_detections.append(self.architecture.decode_outputs(outputs, self.manifest.scale.grain_px))
                on_progress()
        member_detections = [
            self._calibrate_detections(member, self.architecture.merge_detections(view_detections))
            for member, view_detections in zip(self.manifest.members, view_detections_by_member, strict=True)
        ]
        if len(member_detections) == 1:
            return member_detections[0]
        return Detections.concatenate(member_detections).suppress_overlaps(_MEMBER_MERGE_IOU)

    def _calibrate_detections(self, member: EnsembleMember, detections: Detections) -> Detections:
        """Return the detections below the member's size limit, if it has one, with Platt-scaled scores."""
        detections = detections[compute_box_diameters(detections.boxes) < (member.below_px or np.inf)]
        if not self.manifest.classes:
            detections = Detections.from_boxes(detections.boxes, detections.scores)
        return replace(detections, scores=apply_platt_scaling(detections.scores, member.slope, member.offset))


@dataclass(frozen=True)
class TiledDetector:
    """A detector bound to one focal stack. Rectangles and boxes are in the stack's pixels."""

    detector: Detector
    stack: FocalStack
    extent: Rect
    """The region of the stack that can be read."""
    scale_factor: float
    """Pixels at the detector's working scale per pixel of the stack."""
    on_progress: Callable[[], None] = lambda: None

    @property
    def context_px(self) -> int:
        """The margin that is read around each tile."""
        return self.detector.manifest.scale.compute_context_px(self.scale_factor)

    def detect_in_region(self, region: Rect, threshold: float) -> Detections:
        """Return the grains centred in `region` that score at least `threshold`, sorted by y and then x."""
        readable_region = intersect_rects(region, self.extent) or region
        tiles = self._split_into_tiles(readable_region)
        detections = Detections.concatenate([self._detect_in_tile(tile, threshold) for tile in tiles])
        return detections[np.lexsort(compute_box_centres(detections.boxes).T)]

    def _split_into_tiles(self, region: Rect) -> list[Rect]:
        """Return tiles that, with their margins, do not exceed the architecture's maximum view area."""
        architecture = self.detector.architecture
        if compute_total_area_px2([self.extent]) * self.scale_factor**2 <= architecture.max_untiled_field_area_px2:
            return [region]
        left, top, right, bottom = region
        max_area_px2 = architecture.max_view_area_px2 / self.scale_factor**2
        margins_px = 2 * self.context_px
        if (right - left + margins_px) * (bottom - top + margins_px) <= max_area_px2:
            return [region]
        max_side_px = max(math.sqrt(max_area_px2) - margins_px, margins_px)
        return [
            (tile_left, tile_top, tile_right, tile_bottom)
            for tile_top, tile_bottom in _split_interval(top, bottom, max_side_px)
            for tile_left, tile_right in _split_interval(left, right, max_side_px)
        ]

    def _detect_in_tile(self, tile: Rect, threshold: float) -> Detections:
        candidates = self._detect_in_window(expand_rect(tile, self.context_px))
        # A candidate below the threshold may exceed it in a seam window.
        candidates = candidates[candidates.scores >= threshold / 2]
        detections = self._resolve_seam_detections(candidates, tile).suppress_overlaps(_DUPLICATE_IOU)
        return detections[are_boxes_centred_in(detections.boxes, tile) & (detections.scores >= threshold)]

    def _resolve_seam_detections(self, candidates: Detections, tile: Rect) -> Detections:
        """Replace each candidate near a seam by its detection in a small window that both adjacent tiles use.

        Two tiles estimate slightly different centres for one grain, so both or neither could otherwise claim it.
        """
        window_centres = [self._find_seam_window_centre(box, tile) for box in candidates.boxes]
        detections_by_centre = {
            centre: self._detect_in_window(expand_rect((*centre, *centre), self.context_px))
            for centre in set(window_centres)
            if centre is not None
        }
        resolved = [candidates[np.array([centre is None for centre in window_centres], bool)]]
        for index, centre in enumerate(window_centres):
            if centre is None:
                continue
            candidate = candidates[np.array([index])]
            seam_detections = detections_by_centre[centre]
            ious = compute_iou_matrix(candidate.boxes, seam_detections.boxes)[0]
            if (ious > _SAME_GRAIN_IOU).any():
                resolved.append(seam_detections[ious.argmax(keepdims=True)])
            else:
                resolved.append(candidate)
        return Detections.concatenate(resolved)

    def _find_seam_window_centre(self, box: Array, tile: Rect) -> tuple[int, int] | None:
        """Return the centre of the seam window for `box`, or None if its centre is not near a seam of `tile`.

        The window is centred on the seam. Its position along the seam is rounded, so both tiles compute the same one.
        """
        grid_step_px = max(self.context_px // 2, 1)
        diameter_px = float(compute_box_diameters(box[None])[0])
        tolerance_px = min(_CENTRE_TOLERANCE_DIAMETERS * diameter_px, grid_step_px / 2)
        window_centre = []
        is_near_seam = False
        for axis, coordinate in enumerate(compute_box_centres(box[None])[0]):
            seams = [edge for edge in tile[axis::2] if self.extent[axis] < edge < self.extent[axis + 2]]
            seam = min(seams, key=lambda edge: abs(edge - coordinate), default=None)
            seam_distance_px = math.inf if seam is None else abs(seam - coordinate)
            is_near_seam |= seam_distance_px < tolerance_px
            if seam is not None and seam_distance_px < grid_step_px:
                window_centre.append(seam)
            else:
                window_centre.append(round(coordinate / grid_step_px) * grid_step_px)
        if is_near_seam and are_boxes_centred_in(box[None], expand_rect(tile, grid_step_px))[0]:
            return window_centre[0], window_centre[1]
        return None

    def _detect_in_window(self, window: Rect) -> Detections:
        corner_pixel = (window[0], window[1], window[0] + 1, window[1] + 1)
        rect = intersect_rects(window, self.extent) or corner_pixel
        planes = (self._read_scaled_plane(plane_index, rect) for plane_index in range(self.stack.plane_count))
        return self.detector(planes, self.on_progress).transform_boxes(1 / self.scale_factor, rect[0], rect[1])

    def _read_scaled_plane(self, plane_index: int, rect: Rect) -> Image:
        self.on_progress()
        return rescale_image(self.stack.read_region(plane_index, rect), self.scale_factor)


def compute_logits(scores: Array) -> Array:
    """Return the logit of each score, clipped to stay finite."""
    clipped_scores = scores.clip(1e-6, 1 - 1e-6)
    return np.asarray(np.log(clipped_scores / (1 - clipped_scores)))


def apply_platt_scaling(scores: Array, slope: float, offset: float) -> Array:
    """Return sigmoid(`slope` * logit(`scores`) + `offset`)."""
    return np.asarray(1 / (1 + np.exp(-slope * compute_logits(scores) - offset)))


def build_input_batch(view: Image) -> Array:
    """Return `view` as a float32 batch of shape (1, channels, height, width), from 0 to 1, padded with its median."""
    height, width, channel_count = view.shape
    batch = np.empty((1, channel_count, _compute_padded_side_px(height), _compute_padded_side_px(width)), np.float32)
    median_colour = np.median(view[::8, ::8], axis=(0, 1))[:, None, None] / 255
    batch[0, :, height:] = median_colour
    batch[0, :, :, width:] = median_colour
    np.multiply(view.transpose(2, 0, 1), np.float32(1 / 255), out=batch[0, :, :height, :width])
    return batch


def _compute_padded_side_px(side_px: int) -> int:
    return max(math.ceil(side_px / _INPUT_SIDE_MULTIPLE_PX) * _INPUT_SIDE_MULTIPLE_PX, _MIN_INPUT_SIDE_PX)


def _split_interval(start: int, stop: int, max_length: float) -> list[tuple[int, int]]:
    interval_count = math.ceil((stop - start) / max_length)
    return list(pairwise(np.linspace(start, stop, interval_count + 1).round().astype(int).tolist()))
