"""Ground-truth bounding boxes and outlines of the objects in a slide image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from meltline_core.geometry import to_box_coordinates
from meltline_core.types import Array


@dataclass(frozen=True)
class Annotations:
    """The annotated objects of one image. Indexing selects objects, and `+` concatenates."""

    boxes: Array
    """(n, 4) left, top, right and bottom in pixels. A circle is represented by its bounding square."""
    class_names: Array
    """(n,) strings: the class of each object."""
    outlines: Sequence[Array | None] = ()
    """Each object's polygon in fractions of its box, or None if it has only a box."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "outlines", list(self.outlines) or [None] * len(self))

    @classmethod
    def from_outlines(cls, labelled_outlines: Iterable[tuple[str, Array]]) -> Self:
        """Build annotations from (class name, points in pixels) pairs. Two points define a box without an outline."""
        shapes = list(labelled_outlines)
        annotations = cls.from_boxes((name, (*points.min(axis=0), *points.max(axis=0))) for name, points in shapes)
        outlines = [
            to_box_coordinates(points, box) if len(points) > 2 else None
            for (_, points), box in zip(shapes, annotations.boxes, strict=True)
        ]
        return replace(annotations, outlines=outlines)

    @classmethod
    def from_boxes(cls, labelled_boxes: Iterable[tuple[str, Iterable[float]]]) -> Self:
        """Build annotations without outlines from (class name, box) pairs."""
        class_names = []
        boxes = []
        for class_name, box in labelled_boxes:
            class_names.append(class_name)
            boxes.append(list(box))
        return cls(np.array(boxes, float).reshape(-1, 4), np.array(class_names, object))

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, selection: Array) -> Self:
        return type(self)(
            self.boxes[selection],
            self.class_names[selection],
            [self.outlines[index] for index in np.arange(len(self))[selection]],
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.r_[self.boxes, other.boxes],
            np.r_[self.class_names, other.class_names],
            [*self.outlines, *other.outlines],
        )
