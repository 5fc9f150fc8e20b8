"""Divide an annotated image into fields: rectangles in which every grain is assumed to be annotated."""

from collections.abc import Iterator

import numpy as np

from meltline.training_data.source_images import SourceImage
from meltline_core.geometry import Rect, are_boxes_centred_in, compute_box_diameters, expand_rect, intersect_rects
from meltline_core.schema.annotations import Annotations
from meltline_core.schema.slides import WindowGrid
from meltline_core.text_normalisation import normalise_name
from meltline_core.types import Array
from meltline_models.detection.dataset import AnnotatedField

_REGION_LABELS = ("field", "region", "roi", "counted")
"""The labels of rectangles that delimit the annotated area, instead of marking a grain."""
_FIELD_SIDE_DIAMETERS = 10
"""The nominal side of a field, in median grain diameters."""
_MIN_FIELD_SIDE_PX = 2048


def split_into_fields(
    image_name: str, source_image: SourceImage, annotations: Annotations, ignore_regions: Array, is_simulated: bool
) -> Iterator[AnnotatedField]:
    """Yield the fields of one image.

    If `annotations` include region rectangles, the fields cover those. Otherwise a small image is one field, and the
    fields of a whole slide are the grid cells that contain an annotation.
    """
    extent: Rect = (0, 0, source_image.slide.width_px, source_image.slide.height_px)
    is_region = np.array([normalise_name(label) in _REGION_LABELS for label in annotations.class_names], bool)
    grains = annotations[~is_region]
    side_px = _compute_field_side_px(grains)

    if is_region.any():
        rects = list(_iter_drawn_region_rects(annotations.boxes[is_region], extent, side_px))
    elif _needs_splitting(extent, side_px):
        rects = [rect for rect in _split_region(extent, side_px) if are_boxes_centred_in(grains.boxes, rect).any()]
    else:
        rects = [extent]

    margin_px = side_px // _FIELD_SIDE_DIAMETERS
    for rect in rects:
        yield AnnotatedField(
            name=image_name if rect == extent else f"{image_name} at {rect[0]}, {rect[1]}",
            open_stack=source_image.open_stack,
            rect=rect,
            extent=extent,
            um_per_px=source_image.um_per_px,
            annotations=grains[are_boxes_centred_in(grains.boxes, expand_rect(rect, margin_px))],
            is_simulated=is_simulated,
            ignore_regions=ignore_regions,
        )


def _compute_field_side_px(grains: Annotations) -> int:
    if not len(grains):
        return _MIN_FIELD_SIDE_PX
    median_diameter_px = np.median(compute_box_diameters(grains.boxes))
    return max(round(_FIELD_SIDE_DIAMETERS * median_diameter_px), _MIN_FIELD_SIDE_PX)


def _iter_drawn_region_rects(region_boxes: Array, extent: Rect, side_px: int) -> Iterator[Rect]:
    for box in region_boxes:
        region = intersect_rects(tuple(box.round().astype(int).tolist()), extent)
        if region is None:
            continue
        if _needs_splitting(region, side_px):
            yield from _split_region(region, side_px)
        else:
            yield region


def _needs_splitting(region: Rect, side_px: int) -> bool:
    left, top, right, bottom = region
    return max(right - left, bottom - top) > 2 * side_px


def _split_region(region: Rect, side_px: int) -> Iterator[Rect]:
    """Yield the intersections of `region` with a grid whose cells have half of `side_px`."""
    grid = WindowGrid(side_px // 2, side_px // 2, 0)
    for cell in grid.iter_intersecting_cells(region):
        if rect := intersect_rects(grid.compute_owned_rect(*cell), region):
            yield rect
