"""The count error of each taxon, for detections that a classifier or the detector itself has labelled.

The field names of the dataclasses are public JSON keys.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from meltline_core.schema.class_names import RESERVED_CLASSES, is_debris
from meltline_core.text_normalisation import find_name_ignoring_case
from meltline_core.types import Array
from meltline_models.detection.evaluation import MATCH_IOU, DetectionRun
from meltline_models.markdown import escape_markdown, format_markdown_table


@dataclass(frozen=True)
class TaxonCount:
    """The true and the detected count of one taxon."""

    marked: int
    """The number of annotated grains."""
    counted: int
    """The number of detections."""
    correct: int
    """The number of detections that match an annotated grain of the same taxon, at IoU 0.3."""
    error: int
    """`counted` minus `marked`."""
    relative_error: float | None
    """`error` as a fraction of `marked`; None if `marked` is 0."""


@dataclass(frozen=True)
class CountEvaluation:
    """The counts of all taxa in a set of annotated fields."""

    named_by: str
    """The name of the model that labelled the detections."""
    taxa: dict[str, TaxonCount]
    total: TaxonCount
    not_counted: dict[str, int]
    """The number of detections labelled as debris, `unknown` or `unclassified`."""


def evaluate_counts(detection_run: DetectionRun, class_names: Array, named_by: str) -> CountEvaluation:
    """Compare detected with annotated counts. `class_names` has the class of each detection, in field order."""
    is_scored, grain_indices = detection_run.match_detections(MATCH_IOU)
    class_names = class_names[is_scored]
    grain_indices = grain_indices[is_scored]
    predicted_classes = sorted(set(class_names))
    true_names = [
        find_name_ignoring_case(name, predicted_classes) or name
        for annotations in detection_run.ground_truth
        for name in annotations.class_names
    ]
    true_counts = Counter(true_names)
    detected_counts = Counter(class_names.tolist())
    correct_counts = Counter(
        name for name, index in zip(class_names, grain_indices, strict=True) if index >= 0 and true_names[index] == name
    )
    taxa = sorted(
        name for name in true_counts | detected_counts if not is_debris(name) and name not in RESERVED_CLASSES
    )

    def sum_counts(summed_taxa: Sequence[str]) -> TaxonCount:
        true_count = sum(true_counts[name] for name in summed_taxa)
        detected_count = sum(detected_counts[name] for name in summed_taxa)
        error = detected_count - true_count
        return TaxonCount(
            marked=true_count,
            counted=detected_count,
            correct=sum(correct_counts[name] for name in summed_taxa),
            error=error,
            relative_error=error / true_count if true_count else None,
        )

    return CountEvaluation(
        named_by=named_by,
        taxa={name: sum_counts([name]) for name in taxa},
        total=sum_counts(taxa),
        not_counted={name: count for name, count in sorted(detected_counts.items()) if name not in taxa},
    )


def format_count_section(evaluation: CountEvaluation) -> str:
    """Return the model card's section on counts, in Markdown."""
    rows = (
        [
            name,
            f"{count.marked:,}",
            f"{count.counted:,}",
            f"{count.error:+,}",
            "" if count.relative_error is None else f"{count.relative_error:+.1%}",
            f"{count.correct:,}",
        ]
        for name, count in [*evaluation.taxa.items(), ("(all)", evaluation.total)]
    )
    summary = f"Named by {escape_markdown(evaluation.named_by)}."
    if evaluation.not_counted:
        others = ", ".join(f"{count:,} {escape_markdown(name)}" for name, count in evaluation.not_counted.items())
        summary += f" Detections that count for no taxon: {others}."
    table = format_markdown_table(("taxon", "marked", "counted", "error", "relative error", "correct"), rows)
    return f"## Counts\n\n{summary}\n\n{table}"
