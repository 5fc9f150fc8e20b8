"""Sample training batches from annotated fields: random crops with geometric and photometric augmentation.

A field is a microscope field of view whose grains are annotated, and a view is an image that the network takes. The
working scale is the magnification at which the network runs. Negative boxes contain no grain, and ignore regions have
no ground truth. The focus box is the annotation near which a training view may be centred.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch

from meltline_core.geometry import (
    are_boxes_centred_in,
    compute_box_centres,
    compute_box_diameters,
    compute_total_area_px2,
    to_image_coordinates,
)
from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import compute_crop_rect, find_sharpest_index, rescale_image
from meltline_models.detection.architectures import ArchitectureSpec
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.training.detectors.network import LabelledOutline, TrainingBatch
from meltline_models.training.device import DEVICE

TRAINING_VIEW_SIDE_PX = 192
_VIEW_SHAPE = (TRAINING_VIEW_SIDE_PX, TRAINING_VIEW_SIDE_PX)
_MAX_CACHE_BYTES = 3_000_000_000
_GRAIN_CENTRED_PROBABILITY = 0.6
_MAX_CENTRE_OFFSET_FRACTION = 0.45
_MIN_EDGE_DISTANCE_PX = 0.42 * TRAINING_VIEW_SIDE_PX
"""Less than half a view, so that some views cross the field's edge, as they do on a slide."""
_MAX_LOG_ZOOM = 0.22
_LOG_STRETCH_STD = 0.06
_LOG_GAMMA_RANGE = (-0.5, 0.35)
_GAIN_RANGE = (0.8, 1.1)
_FOCUS_JITTER_PROBABILITY = 0.4
_BLUR_SIGMA_RANGE_PX = (0.6, 1.3)
_MAX_WARP_CHANNELS = 4
"""The limit of OpenCV's `warpAffine`."""


@dataclass(frozen=True)
class _ScaledField:
    """A field's views and ground truth at the working scale, with the origin at its top-left corner."""

    views: list[Image]
    boxes: Array
    negative_boxes: Array
    ignore_regions: Array
    class_indices: Array
    outlines: list[LabelledOutline]
    is_fully_annotated: bool

    @property
    def size_px(self) -> Array:
        """The width and the height."""
        height, width = self.views[0].shape[:2]
        return np.array([width, height])

    def limit_diameter(self, max_diameter_px: float | None) -> Self:
        """Return a copy in which the grains of at least `max_diameter_px` are negative examples."""
        is_positive = compute_box_diameters(self.boxes) < (max_diameter_px or np.inf)
        return replace(
            self,
            boxes=self.boxes[is_positive],
            class_indices=self.class_indices[is_positive],
            negative_boxes=np.concatenate([self.negative_boxes, self.boxes[~is_positive]]),
        )


class _TrainingExample(NamedTuple):
    view: Array
    boxes: Array
    class_indices: Array
    valid_mask: Array
    outlines: list[LabelledOutline]


class BatchSampler:
    """A source of random training batches. It caches the fields at the working scale, up to a memory limit."""

    def __init__(
        self,
        fields: Sequence[AnnotatedField],
        scale_factors: Sequence[float],
        architecture: ArchitectureSpec,
        classes: Sequence[str],
    ) -> None:
        self._fields = fields
        self._scale_factors = scale_factors
        self._architecture = architecture
        self._classes = list(classes)
        self._field_cache: dict[int, _ScaledField] = {}
        self._free_cache_bytes = _MAX_CACHE_BYTES
        self._probabilities_by_max_diameter: dict[float | None, Array] = {}

    def sample_batch(self, rng: np.random.Generator, batch_size: int, max_diameter_px: float | None) -> TrainingBatch:
        """Return a batch on `DEVICE`. With `max_diameter_px`, only smaller grains count, and each view is near one."""
        if max_diameter_px not in self._probabilities_by_max_diameter:
            self._probabilities_by_max_diameter[max_diameter_px] = self._compute_field_probabilities(max_diameter_px)
        probabilities = self._probabilities_by_max_diameter[max_diameter_px]
        field_indices = rng.choice(len(self._fields), batch_size, p=probabilities).tolist()
        examples = [_sample_example(rng, self._load_scaled_field(index), max_diameter_px) for index in field_indices]
        return TrainingBatch(
            views=torch.from_numpy(np.stack([example.view for example in examples])).permute(0, 3, 1, 2).to(DEVICE),
            boxes=[torch.from_numpy(example.boxes).float().to(DEVICE) for example in examples],
            class_indices=[torch.from_numpy(example.class_indices).to(DEVICE) for example in examples],
            valid_mask=torch.from_numpy(np.stack([example.valid_mask for example in examples])).to(DEVICE),
            outlines=[example.outlines for example in examples],
        )

    def count_grains_per_field(self, max_diameter_px: float | None) -> Array:
        """Return each field's number of grains below `max_diameter_px` at the working scale, or of all for None."""
        counts = []
        for field, scale_factor in zip(self._fields, self._scale_factors, strict=True):
            diameters_px = compute_box_diameters(field.annotations.boxes) * scale_factor
            counts.append((diameters_px < (max_diameter_px or np.inf)).sum())
        return np.array(counts)

    def _compute_field_probabilities(self, max_diameter_px: float | None) -> Array:
        """Weight fields equally by grain count and by area, or by small-grain count alone with `max_diameter_px`."""
        grain_counts = self.count_grains_per_field(max_diameter_px)
        weights = grain_counts / grain_counts.sum()
        if not max_diameter_px:
            areas_px2 = np.array(
                [
                    compute_total_area_px2([field.rect]) * scale_factor**2
                    for field, scale_factor in zip(self._fields, self._scale_factors, strict=True)
                ]
            )
            weights = weights + areas_px2 / areas_px2.sum()
        return np.asarray(weights / weights.sum())

    def _load_scaled_field(self, field_index: int) -> _ScaledField:
        if field_index in self._field_cache:
            return self._field_cache[field_index]
        scaled_field = self._scale_field(self._fields[field_index], self._scale_factors[field_index])
        byte_count = sum(view.nbytes for view in scaled_field.views)
        if byte_count < self._free_cache_bytes:
            self._field_cache[field_index] = scaled_field
            self._free_cache_bytes -= byte_count
        return scaled_field

    def _scale_field(self, field: AnnotatedField, scale_factor: float) -> _ScaledField:
        stack = field.open_stack()
        planes = (
            rescale_image(stack.read_region(index, field.rect), scale_factor) for index in range(stack.plane_count)
        )
        left, top, _, _ = field.rect
        origin = np.array([left, top, left, top])
        boxes = (field.annotations.boxes - origin) * scale_factor
        class_indices = [self._classes.index(name) if self._classes else 0 for name in field.annotations.class_names]
        outlines = [
            LabelledOutline(to_image_coordinates(outline, box), class_index)
            for outline, box, class_index in zip(field.annotations.outlines, boxes, class_indices, strict=True)
            if outline is not None
        ]
        return _ScaledField(
            views=self._architecture.build_views(planes),
            boxes=boxes,
            negative_boxes=(field.negative_boxes - origin) * scale_factor,
            ignore_regions=(field.ignore_regions - origin) * scale_factor,
            class_indices=np.array(class_indices, np.int64),
            outlines=outlines,
            is_fully_annotated=field.is_fully_annotated,
        )


def _sample_example(rng: np.random.Generator, field: _ScaledField, max_diameter_px: float | None) -> _TrainingExample:
    field = field.limit_diameter(max_diameter_px)
    focus_box = _choose_focus_box(rng, field)
    must_include_box = bool(max_diameter_px) or not field.is_fully_annotated
    transform = _sample_affine_transform(rng, _sample_view_centre(rng, field.size_px, focus_box, must_include_box))
    view = _warp_view(_choose_view(rng, field.views, focus_box), transform)
    boxes = _warp_boxes(field.boxes, transform)
    is_in_view = are_boxes_centred_in(boxes, (0, 0, *_VIEW_SHAPE))
    is_in_field = are_boxes_centred_in(field.boxes, (0, 0, *field.size_px))
    valid_mask = np.full(_VIEW_SHAPE, field.is_fully_annotated, np.float32)
    _fill_boxes(valid_mask, _warp_boxes(field.negative_boxes, transform), 1)
    _fill_boxes(valid_mask, _warp_boxes(field.ignore_regions, transform), 0)
    _fill_boxes(valid_mask, boxes, 1)
    return _TrainingExample(
        view=_apply_photometric_jitter(rng, view),
        boxes=boxes[is_in_view & is_in_field],
        class_indices=field.class_indices[is_in_view & is_in_field],
        valid_mask=valid_mask,
        outlines=[LabelledOutline(_warp_points(points, transform), index) for points, index in field.outlines],
    )


def _choose_focus_box(rng: np.random.Generator, field: _ScaledField) -> Array | None:
    """Return a random grain's box, or None. In a partly annotated field it may also be a negative box."""
    boxes = field.boxes if field.is_fully_annotated else np.concatenate([field.boxes, field.negative_boxes])
    if not len(boxes):
        return None
    return np.asarray(boxes[rng.integers(len(boxes))])


def _sample_view_centre(
    rng: np.random.Generator, field_size_px: Array, focus_box: Array | None, must_include_box: bool
) -> Array:
    centre = rng.uniform(0, field_size_px)
    if focus_box is not None and (must_include_box or rng.random() < _GRAIN_CENTRED_PROBABILITY):
        offset_px = rng.uniform(-_MAX_CENTRE_OFFSET_FRACTION, _MAX_CENTRE_OFFSET_FRACTION, 2) * TRAINING_VIEW_SIDE_PX
        centre = compute_box_centres(focus_box[None])[0] + offset_px
    margin_px = np.minimum(_MIN_EDGE_DISTANCE_PX, field_size_px / 2)
    return np.asarray(centre.clip(margin_px, field_size_px - margin_px))


def _choose_view(rng: np.random.Generator, views: list[Image], focus_box: Array | None) -> Image:
    """Return a random view. For single planes, it is at or next to the one in which `focus_box` is sharpest."""
    are_single_planes = len(views) > 1 and views[0].shape[2] == 3
    if are_single_planes and focus_box is not None:
        left, top, right, bottom = np.clip(compute_crop_rect(focus_box), 0, None)
        crops = [view[top:bottom, left:right] for view in views]
        if min(crops[0].shape[:2]) > 3:
            plane_index = find_sharpest_index(crops) + rng.integers(-1, 2)
            return views[int(np.clip(plane_index, 0, len(views) - 1))]
    return views[rng.integers(len(views))]


def _sample_affine_transform(rng: np.random.Generator, centre: Array) -> Array:
    """Return a 2 × 3 transform that maps `centre` to the view's centre. It preserves the axes, so boxes stay tight."""
    log_zoom = rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)
    log_stretches = rng.normal(0, _LOG_STRETCH_STD, 2)
    mirror_signs = rng.choice([-1, 1], 2)
    row_step = rng.choice([-1, 1])  # -1 swaps x and y.
    linear = np.diag(np.exp(log_zoom + log_stretches) * mirror_signs)[::row_step]
    return np.column_stack([linear, TRAINING_VIEW_SIDE_PX / 2 - linear @ centre])


def _warp_points(points: Array, transform: Array) -> Array:
    return np.asarray(points @ transform[:, :2].T + transform[:, 2])


def _warp_boxes(boxes: Array, transform: Array) -> Array:
    corners = _warp_points(boxes.reshape(-1, 2, 2), transform)
    return np.asarray(np.sort(corners, axis=1).reshape(-1, 4))


def _warp_view(view: Image, transform: Array) -> Array:
    # OpenCV's coordinates refer to pixel centres, and those of `transform` to pixel corners.
    linear = transform[:, :2]
    opencv_transform = np.column_stack([linear, transform[:, 2] + linear.sum(axis=1) / 2 - 0.5])
    channel_count = view.shape[2]
    channel_groups = [view] if channel_count <= _MAX_WARP_CHANNELS else np.split(view, channel_count // 3, axis=2)
    warped_groups = []
    for group in channel_groups:
        median_colour = np.median(group[::16, ::16], axis=(0, 1)).tolist()
        warped_groups.append(cv2.warpAffine(group, opencv_transform, _VIEW_SHAPE, borderValue=median_colour))
    return np.dstack(warped_groups)


def _fill_boxes(mask: Array, boxes: Array, value: int) -> None:
    for left, top, right, bottom in boxes.round().astype(int).clip(0):
        mask[top:bottom, left:right] = value


def _apply_photometric_jitter(rng: np.random.Generator, view: Array) -> Array:
    """Return `view` as float32 from 0 to 1, with random gamma (stain), gain (lamp) and blur or sharpening (optics)."""
    gamma = np.exp(rng.uniform(*_LOG_GAMMA_RANGE))
    gain = rng.uniform(*_GAIN_RANGE)
    lookup_table = (np.arange(256, dtype=np.float32) / 255) ** gamma * gain
    jittered = cv2.LUT(view, lookup_table.clip(0, 1).astype(np.float32))
    if rng.random() < _FOCUS_JITTER_PROBABILITY:
        blurred = cv2.GaussianBlur(jittered, (5, 5), rng.uniform(*_BLUR_SIGMA_RANGE_PX))
        blur_weight = rng.uniform(-1, 1)  # A negative weight sharpens.
        jittered = cv2.addWeighted(jittered, 1 - blur_weight, blurred, blur_weight, 0).clip(0, 1)
    return np.asarray(jittered)
