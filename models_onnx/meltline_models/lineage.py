"""Record the parent of a fine-tuned model, and the scores of both on the same test set."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from meltline_models.model_directory import BaseManifest, LineageEntry, ModelDirectory


def extend_lineage(
    parent: ModelDirectory[Any],
    dataset_names: Sequence[str],
    metric_name: str,
    test_set_description: str,
    parent_score: float,
    score: float,
) -> tuple[LineageEntry, ...]:
    """Return the lineage of `parent` followed by an entry for the model that was fine-tuned from it."""
    entry = LineageEntry(
        parent=parent.manifest.name,
        parent_sha256=parent.sha256,
        made_utc=datetime.now(UTC).isoformat(timespec="seconds"),
        data=tuple(dataset_names),
        measure=metric_name,
        on=test_set_description,
        parent_score=round(parent_score, 4),
        score=round(score, 4),
    )
    return (*parent.manifest.lineage, entry)


def describe_lineage(manifest: BaseManifest) -> list[str]:
    """Return one line of text for each entry of the lineage, oldest first."""
    lines = []
    for entry in manifest.lineage:
        dataset_names = ", ".join(entry.data) or "data not stated"
        line = (
            f"from {entry.parent} and {dataset_names}: "
            f"{entry.measure} went from {entry.parent_score:.3f} to {entry.score:.3f} on {entry.on}"
        )
        if entry.score < entry.parent_score:
            line += ", so it is worse"
        lines.append(line)
    return lines
