"""The interface through which the slide drivers compare images. The analysis layer implements it.

A field is one field of view, and a plane is one of its focal planes. A tile is one image of a grid that covers a slide,
and a seam is the overlap of two neighbouring tiles. A window is the part of a slide that one work item searches.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from meltline_core.geometry import Rect
from meltline_core.schema.slides import TileSeam

Axis = Literal["x", "y"]


class FieldPlan(NamedTuple):
    """The image and region to search for one separate field, so that no grain is counted twice."""

    image_name: str
    """The image to read: that of the field, or a sharper duplicate of it."""
    excluded_rects: tuple[Rect, ...] = ()
    """The regions of that image that are counted in earlier fields."""
    note: str = ""
    """A note to add to the sample, if not empty."""


class ImageComparer(Protocol):
    """Compares images by file name. A corrupt image matches nothing; it is rejected when its window is read."""

    def have_different_sizes(self, first_name: str, second_name: str) -> bool:
        """Return whether the images differ in width or height."""

    def check_resemblance(self, first_name: str, second_name: str) -> bool | None:
        """Return False only if no change of focus explains the difference, and None if either image is blank.

        Dirt on the optics makes different fields similar, so True is inconclusive.
        """

    def have_same_view(self, first_name: str, second_name: str) -> bool:
        """Return True only if both show the same objects at the same position, ignoring dirt on the optics."""

    def have_same_layout(self, first_name: str, second_name: str) -> bool:
        """Return whether both have objects at the same positions, as distant planes do, ignoring dirt on the optics."""

    def plan_field(self, name: str) -> FieldPlan:
        """Return what to search for the field `name`, given its overlap with the other fields."""

    def measure_seam(self, first_name: str, second_name: str, axis: Axis) -> TileSeam | None:
        """Return the overlap of a tile with the next tile along `axis`, or None if the seam is blank."""


ComparerFactory = Callable[[Sequence[str]], ImageComparer]
"""Takes one image name per field, in acquisition order. Content common to those images is dirt on the optics."""
