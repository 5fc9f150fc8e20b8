"""Compare a segmenter's outlines with the annotated ones, pixel by pixel.

A segmenter is a detector that predicts outlines. A field is an annotated microscope field of view.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meltline_core.geometry import Rect, to_image_coordinates
from meltline_core.schema.annotations import Annotations
from meltline_core.types import Array
from meltline_imaging.polygons import rasterise_outlines
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.detections import Detections

ANY_CLASS = "(any)"
_BACKGROUND_KEY = ""


@dataclass(frozen=True)
class MaskMetrics:
    """The pixel scores of one class. The field names are public JSON keys."""

    pixels: int
    """The number of annotated pixels."""
    precision: float
    recall: float
    dice: float
    jaccard: float


def compute_mask_metrics(
    fields: Sequence[AnnotatedField], detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, MaskMetrics]:
    """Return the scores of each annotated class over all fields, and under `ANY_CLASS` those of the foreground."""
    annotated_name_by_key = {name.casefold(): name for field in fields for name in field.annotations.class_names}
    class_keys = [_BACKGROUND_KEY, *dict.fromkeys([*map(str.casefold, classes), *annotated_name_by_key])]
    confusion = np.zeros((len(class_keys), len(class_keys)), np.int64)
    for field, field_detections in zip(fields, detections, strict=True):
        confusion += _compute_pixel_confusion(field, field_detections, class_keys)
    metrics = {}
    for key, name in sorted(annotated_name_by_key.items()):
        label = class_keys.index(key)
        metrics[name] = _compute_label_metrics(confusion, slice(label, label + 1))
    metrics[ANY_CLASS] = _compute_label_metrics(confusion, slice(1, None))
    return metrics


def _compute_pixel_confusion(field: AnnotatedField, detections: Detections, class_keys: list[str]) -> Array:
    """Return pixel counts by true and predicted label. Background pixels in ignored regions are excluded."""
    annotation_labels = [class_keys.index(name.casefold()) for name in field.annotations.class_names]
    true_labels = _rasterise_labels(field.annotations, np.array(annotation_labels), field.rect)
    predicted_labels = _rasterise_labels(detections, detections.class_probabilities.argmax(axis=1) + 1, field.rect)
    is_scored = np.ones(true_labels.shape, bool)
    origin = field.rect[:2]
    for left, top, right, bottom in (field.ignore_regions - (*origin, *origin)).round().astype(int).clip(0):
        is_scored[top:bottom, left:right] = true_labels[top:bottom, left:right] > 0
    class_count = len(class_keys)
    cell_indices = true_labels.astype(np.int32) * class_count + predicted_labels
    return np.bincount(cell_indices[is_scored], minlength=class_count**2).reshape(class_count, class_count)


def _rasterise_labels(objects: Annotations | Detections, labels: Array, rect: Rect) -> Array:
    """Return the label image of `rect`, with small objects drawn over large ones."""
    left, top, right, bottom = rect
    draw_order = np.argsort(-(objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1))
    outlines = [
        to_image_coordinates(objects.outlines[index], objects.boxes[index]) - (left, top) for index in draw_order
    ]
    return rasterise_outlines((bottom - top, right - left), outlines, labels[draw_order])


def _compute_label_metrics(confusion: Array, labels: slice) -> MaskMetrics:
    """Return the scores of the union of `labels`."""
    intersection_count = int(confusion[labels, labels].sum())
    true_count = int(confusion[labels].sum())
    predicted_count = int(confusion[:, labels].sum())
    return MaskMetrics(
        pixels=true_count,
        precision=intersection_count / max(predicted_count, 1),
        recall=intersection_count / max(true_count, 1),
        dice=intersection_count / max((true_count + predicted_count) / 2, 1),
        jaccard=intersection_count / max(true_count + predicted_count - intersection_count, 1),
    )
