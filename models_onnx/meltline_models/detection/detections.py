"""The output of a detector: boxes with scores, and optionally taxa and outlines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from meltline_core.types import Array
from meltline_imaging.nms import find_suppressor_indices


@dataclass(frozen=True)
class Detections:
    """Columns with one row for each detection. Index it with a mask or an index array to select rows."""

    boxes: Array
    """Left, top, right and bottom, in pixels."""
    scores: Array
    class_probabilities: Array
    """One column for each taxon; no columns if the detector predicts none."""
    outlines: Sequence[Array | None] = ()
    """A segmenter's polygons, in fractions of each box. An empty sequence is replaced by None for each row."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "outlines", list(self.outlines) or [None] * len(self))

    @classmethod
    def from_boxes(cls, boxes: Array, scores: Array) -> Self:
        """Return detections without taxa or outlines."""
        return cls(np.asarray(boxes, float).reshape(-1, 4), np.asarray(scores, float), np.empty((len(scores), 0)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, of which there must be at least one."""
        return cls(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.class_probabilities for part in parts]),
            [outline for part in parts for outline in part.outlines],
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Array) -> Self:
        return type(self)(
            self.boxes[index],
            self.scores[index],
            self.class_probabilities[index],
            [self.outlines[row] for row in np.arange(len(self))[index]],
        )

    def suppress_overlaps(self, iou_threshold: float) -> Self:
        """Return the detections that remain after non-maximum suppression, in their original order."""
        return self[np.unique(find_suppressor_indices(self.boxes, self.scores, iou_threshold))]

    def transform_boxes(self, scale: float, left: float, top: float) -> Self:
        """Return a copy whose boxes are multiplied by `scale` and then offset by (`left`, `top`)."""
        return replace(self, boxes=self.boxes * scale + (left, top, left, top))
