"""Score a detector on annotated fields: microscope fields of view in which the true grains are marked.

The field names of `DetectorEvaluation` and of the dataclasses that it holds are public JSON keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from meltline_core.errors import InputError
from meltline_core.geometry import are_boxes_centred_in, compute_box_diameters
from meltline_core.schema.annotations import Annotations
from meltline_core.types import Array, ProgressCallback, ignore_progress
from meltline_imaging.boxes import compute_iou_matrix, match_boxes
from meltline_models.detection.dataset import AnnotatedField, require_outlines
from meltline_models.detection.detections import Detections
from meltline_models.detection.detector import Detector, TiledDetector
from meltline_models.detection.manifest import DetectorScores
from meltline_models.detection.mask_metrics import MaskMetrics, compute_mask_metrics

MATCH_IOU = 0.3
STRICT_MATCH_IOU = 0.5
_SIZE_BIN_EDGES = {"µm": (0, 15, 20, 30, 50, np.inf), "px": (0, 16, 32, 64, 128, np.inf)}
_CURVE_POINT_COUNT = 101
_EDGE_TOLERANCE_DIAMETERS = 0.05
_MIN_EVALUATED_SCORE = 1e-4


@dataclass(frozen=True)
class PrecisionRecallPoint:
    """The precision and recall at one score threshold."""

    threshold: float
    precision: float
    recall: float


@dataclass(frozen=True)
class RecallMetrics:
    """The recall of one group of annotated grains."""

    grains: int
    found: int
    """The number of the grains that were detected."""
    recall: float


@dataclass(frozen=True)
class DetectionOutcomes:
    """The counts of Gallardo et al., at IoU 0.5. A grain that the field's edge truncates is counted separately."""

    true_positives: int
    wrong_class: int
    edge_true_positives: int
    """The detections that match a truncated grain, whatever their class."""
    false_positives: int
    false_negatives: int
    macro_f1: float | None
    weighted_f1: float | None
    """Both F1 scores are None unless the detector predicts taxa."""


@dataclass(frozen=True)
class DetectorEvaluation:
    """A detector's scores. All but the average precisions, curves and operating point are at `threshold`."""

    fields: int
    """The number of fields. `grains` and `detections` are counts too."""
    grains: int
    map: float
    """The average precision at IoU 0.3, with classes pooled."""
    map_50: float
    """The same at IoU 0.5."""
    threshold: float
    detections: int
    found: int
    """The number of true positives."""
    precision: float
    recall: float
    by_taxon: dict[str, RecallMetrics]
    by_size: dict[str, RecallMetrics]
    """The recall in each range of grain diameters, keyed by a label such as "15 to 20 µm"."""
    outcomes: DetectionOutcomes
    curve: list[PrecisionRecallPoint]
    """The precision-recall curve at IoU 0.3. `curve_50` is the same at IoU 0.5."""
    curve_50: list[PrecisionRecallPoint]
    wanted_precision: float | None
    """The target precision."""
    for_wanted_precision: PrecisionRecallPoint | None
    """The operating point that reaches the target precision, if any does."""
    pixels: dict[str, MaskMetrics] | None
    """The mask metrics of a segmenter, by class."""

    def summarise_scores(self, test_set_description: str) -> DetectorScores:
        """Return the scores that a manifest stores."""
        return DetectorScores(
            test_set=test_set_description,
            fields=self.fields,
            grains=self.grains,
            ap_30=round(self.map, 4),
            ap_50=round(self.map_50, 4),
        )


class ScoredDetections(NamedTuple):
    """The detections that count in an evaluation, from all fields."""

    scores: Array
    taxon_indices: Array
    grain_indices: Array
    """The index of the matched grain in the concatenated ground truth; -1 for a false positive."""


class PrecisionRecallCurve(NamedTuple):
    """The distinct scores in descending order, and the precision and recall with each as the threshold."""

    thresholds: Array
    precision: Array
    recall: Array


@dataclass(frozen=True)
class DetectionRun:
    """A detector's output on annotated fields, including the detections below its threshold."""

    fields: Sequence[AnnotatedField]
    detections: Sequence[Detections]
    """One item for each field."""
    classes: tuple[str, ...] = ()
    has_outlines: bool = False

    @classmethod
    def from_fields(
        cls,
        detector: Detector,
        fields: Sequence[AnnotatedField],
        grain_px: float | None,
        report_progress: ProgressCallback = ignore_progress,
    ) -> Self:
        """Run `detector` on `fields`. `grain_px` is the typical grain diameter in fields without a pixel size."""
        has_outlines = detector.architecture.has_outlines
        if has_outlines:
            require_outlines(fields)
        field_detections = []
        for field in fields:
            try:
                scale_factor = detector.manifest.scale.compute_scale_factor(field.um_per_px, grain_px)
                tiled_detector = TiledDetector(detector, field.open_stack(), field.extent, scale_factor)
                field_detections.append(tiled_detector.detect_in_region(field.rect, _MIN_EVALUATED_SCORE))
            except InputError as error:
                raise InputError(t"{field.name}: {error}", code=error.code) from error
            report_progress("fields", len(field_detections), len(fields))
        return cls(fields, field_detections, detector.manifest.classes, has_outlines)

    @property
    def ground_truth(self) -> list[Annotations]:
        """The annotations centred in each field. The others belong to an adjacent field."""
        return [field.annotations[are_boxes_centred_in(field.annotations.boxes, field.rect)] for field in self.fields]

    def filter_scores(self, threshold: float) -> Self:
        """Return a copy with only the detections whose score is at least `threshold`."""
        return replace(self, detections=[detections[detections.scores >= threshold] for detections in self.detections])

    def match_detections(self, iou_threshold: float) -> tuple[Array, Array]:
        """Return for each detection whether it is scored, and its index in the concatenated `ground_truth` or -1.

        A detection is not scored if it matches a grain of an adjacent field, or lies in an ignored region.
        """
        scored_masks = [np.empty(0, bool)]
        grain_indices = [np.empty(0, int)]
        grain_offset = 0
        for field, detections in zip(self.fields, self.detections, strict=True):
            matches = match_boxes(detections.boxes, detections.scores, field.annotations.boxes, iou_threshold)
            ignored_ious = compute_iou_matrix(detections.boxes, field.ignore_regions)
            is_ignored = field.are_ignored(detections.boxes) | (ignored_ious >= iou_threshold).any(axis=1)
            # The appended element makes the index -1 valid in a field without annotations.
            is_in_field = np.r_[are_boxes_centred_in(field.annotations.boxes, field.rect), False]
            scored_masks.append(np.where(matches >= 0, is_in_field[matches], ~is_ignored))
            grain_indices.append(np.where(matches >= 0, grain_offset + np.cumsum(is_in_field)[matches] - 1, -1))
            grain_offset += int(is_in_field.sum())
        return np.concatenate(scored_masks), np.concatenate(grain_indices)

    def collect_scored_detections(self, iou_threshold: float) -> ScoredDetections:
        """Return the score, taxon and matched grain of each detection that is scored."""
        is_scored, grain_indices = self.match_detections(iou_threshold)
        scores = np.concatenate([np.empty(0), *(detections.scores for detections in self.detections)])
        return ScoredDetections(scores[is_scored], self.get_taxon_indices()[is_scored], grain_indices[is_scored])

    def get_taxon_indices(self) -> Array:
        """Return each detection's index in `classes`, or -1 if the detector predicts no taxa."""
        if not self.classes:
            return np.full(sum(map(len, self.detections)), -1)
        field_indices = [detections.class_probabilities.argmax(axis=1) for detections in self.detections]
        return np.concatenate([np.empty(0, int), *field_indices])

    def compute_precision_recall_curve(self, iou_threshold: float = MATCH_IOU) -> PrecisionRecallCurve:
        """Return the curve with classes pooled."""
        scored = self.collect_scored_detections(iou_threshold)
        sort_order = np.argsort(-scored.scores, kind="stable")
        sorted_scores = scored.scores[sort_order]
        true_positive_counts = np.cumsum(scored.grain_indices[sort_order] >= 0)
        precision = true_positive_counts / np.arange(1, len(sort_order) + 1)
        recall = true_positive_counts / max(sum(map(len, self.ground_truth)), 1)
        is_last_of_score = np.diff(sorted_scores, append=-1) != 0
        return PrecisionRecallCurve(
            sorted_scores[is_last_of_score], precision[is_last_of_score], recall[is_last_of_score]
        )

    def compute_average_precision(self, iou_threshold: float = MATCH_IOU) -> float:
        """Return the area under the interpolated precision-recall curve."""
        curve = self.compute_precision_recall_curve(iou_threshold)
        interpolated_precision = np.maximum.accumulate(curve.precision[::-1])[::-1]
        return float((interpolated_precision * np.diff(curve.recall, prepend=0)).sum())

    def find_operating_point(self, target_precision: float) -> PrecisionRecallPoint | None:
        """Return the lowest threshold whose precision is at least `target_precision`, or None if there is none."""
        curve = self.compute_precision_recall_curve()
        indices = np.flatnonzero(curve.precision >= target_precision)
        if not len(indices):
            return None
        index = indices[-1]
        return PrecisionRecallPoint(
            float(curve.thresholds[index]), float(curve.precision[index]), float(curve.recall[index])
        )

    def compute_evaluation(self, threshold: float, target_precision: float | None = None) -> DetectorEvaluation:
        """Return all scores at `threshold`, and the operating point for `target_precision`."""
        true_names = np.concatenate([annotations.class_names for annotations in self.ground_truth])
        scored = self.collect_scored_detections(MATCH_IOU)
        grain_indices = scored.grain_indices[scored.scores >= threshold]
        is_detected = np.isin(np.arange(len(true_names)), grain_indices)
        mask_metrics = None
        if self.has_outlines:
            mask_metrics = compute_mask_metrics(self.fields, self.filter_scores(threshold).detections, self.classes)
        return DetectorEvaluation(
            fields=len(self.fields),
            grains=len(true_names),
            map=self.compute_average_precision(MATCH_IOU),
            map_50=self.compute_average_precision(STRICT_MATCH_IOU),
            threshold=threshold,
            detections=len(grain_indices),
            found=int(is_detected.sum()),
            precision=float(is_detected.sum() / max(len(grain_indices), 1)),
            recall=float(is_detected.sum() / max(len(true_names), 1)),
            by_taxon={name: _compute_recall(is_detected[true_names == name]) for name in sorted(set(true_names))},
            by_size=self._compute_recall_by_size(is_detected),
            outcomes=self._count_outcomes(threshold, true_names),
            curve=self._sample_curve_points(MATCH_IOU),
            curve_50=self._sample_curve_points(STRICT_MATCH_IOU),
            wanted_precision=target_precision,
            for_wanted_precision=self.find_operating_point(target_precision) if target_precision else None,
            pixels=mask_metrics,
        )

    def _compute_recall_by_size(self, is_detected: Array) -> dict[str, RecallMetrics]:
        has_pixel_sizes = all(field.um_per_px for field in self.fields)
        unit = "µm" if has_pixel_sizes else "px"
        field_diameters = []
        for field, annotations in zip(self.fields, self.ground_truth, strict=True):
            unit_per_px = field.um_per_px if has_pixel_sizes else 1
            field_diameters.append(compute_box_diameters(annotations.boxes) * unit_per_px)
        diameters = np.concatenate(field_diameters)
        recall_by_size = {}
        for lower, upper in pairwise(_SIZE_BIN_EDGES[unit]):
            is_in_bin = (diameters >= lower) & (diameters < upper)
            if is_in_bin.any():
                bin_name = f"{lower} to {upper} {unit}" if np.isfinite(upper) else f"over {lower} {unit}"
                recall_by_size[bin_name] = _compute_recall(is_detected[is_in_bin])
        return recall_by_size

    def _sample_curve_points(self, iou_threshold: float) -> list[PrecisionRecallPoint]:
        """Return points of the curve at equal steps of recall."""
        curve = self.compute_precision_recall_curve(iou_threshold)
        if not len(curve.recall):
            return []
        indices = np.searchsorted(curve.recall, np.linspace(0, 1, _CURVE_POINT_COUNT))
        rows = np.stack(curve, axis=1)[np.unique(indices.clip(0, len(curve.recall) - 1))]
        return [PrecisionRecallPoint(*row) for row in rows.tolist()]

    def _count_outcomes(self, threshold: float, true_class_names: Array) -> DetectionOutcomes:
        scored = self.collect_scored_detections(STRICT_MATCH_IOU)
        predicted_taxa = scored.taxon_indices[scored.scores >= threshold]
        grain_indices = scored.grain_indices[scored.scores >= threshold]
        true_taxa = self._map_names_to_taxa(true_class_names)
        is_truncated = np.concatenate(
            [
                _are_truncated(annotations.boxes, field)
                for annotations, field in zip(self.ground_truth, self.fields, strict=True)
            ]
        )
        # The appended elements are the values for the grain index -1.
        matches_truncated = np.r_[is_truncated, False][grain_indices]
        matches_complete = np.r_[~is_truncated, False][grain_indices]
        is_correct = matches_complete & (predicted_taxa == np.r_[true_taxa, 0][grain_indices])

        present_taxa, true_counts = np.unique(true_taxa[~is_truncated], return_counts=True)
        f1_scores = []
        for taxon, true_count in zip(present_taxa, true_counts, strict=True):
            is_taxon = predicted_taxa == taxon
            f1_scores.append(2 * (is_correct & is_taxon).sum() / (true_count + (~matches_truncated & is_taxon).sum()))
        has_f1 = bool(self.classes and f1_scores)
        return DetectionOutcomes(
            true_positives=int(is_correct.sum()),
            wrong_class=int((matches_complete & ~is_correct).sum()),
            edge_true_positives=int(matches_truncated.sum()),
            false_positives=int((grain_indices < 0).sum()),
            false_negatives=int((~is_truncated).sum() - matches_complete.sum()),
            macro_f1=float(np.mean(f1_scores)) if has_f1 else None,
            weighted_f1=float(np.average(f1_scores, weights=true_counts)) if has_f1 else None,
        )

    def _map_names_to_taxa(self, class_names: Array) -> Array:
        """Return indices as `get_taxon_indices` does. Names that the detector lacks all map to one further index."""
        if not self.classes:
            return np.full(len(class_names), -1)
        index_by_name = {name.casefold(): index for index, name in enumerate(self.classes)}
        return np.array([index_by_name.get(name.casefold(), len(index_by_name)) for name in class_names], int)


def _compute_recall(is_detected: Array) -> RecallMetrics:
    return RecallMetrics(grains=len(is_detected), found=int(is_detected.sum()), recall=float(is_detected.mean()))


def _are_truncated(boxes: Array, field: AnnotatedField) -> Array:
    """Return whether each box crosses or touches the image's edge. Some annotation tools clip boxes to the image."""
    tolerances_px = np.minimum(_EDGE_TOLERANCE_DIAMETERS * compute_box_diameters(boxes), 1)[:, None]
    crosses_start = boxes[:, :2] - tolerances_px < field.extent[:2]
    crosses_end = boxes[:, 2:] + tolerances_px > field.extent[2:]
    return np.asarray((crosses_start | crosses_end).any(axis=1))
