"""Compares a slide's images: finds repeats and overlaps among separate fields, and measures the seams between tiles.

A repeat is a second image of the same field of view. A seam is the overlap of two neighbouring tiles. The fixed pattern
is what all images share, such as dirt on the optics; it is subtracted so that only the specimen's objects are compared.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from meltline_core.errors import InputError
from meltline_core.geometry import Rect, compute_total_area_px2, intersect_rects, translate_rect
from meltline_core.schema.slides import TileSeam
from meltline_core.types import Array, Image
from meltline_drivers.slides.comparison import Axis, FieldPlan
from meltline_imaging import field_registration
from meltline_imaging.field_registration import BandPassImage, ImageOffset
from meltline_imaging.focal_planes import is_same_field, rescale_image, to_grey

_PREVIEW_SIDE_PX = 256
_PATTERN_BLOCK_SIZE = 16
"""Dirt on the optics may change between sessions, so the fixed pattern is estimated per block of this many images."""
_OVERLAP_SEARCH_COUNT = 24
"""How many earlier fields may overlap a field."""
_REPEAT_SEARCH_COUNT = 3
"""How many later fields may replace a field as a sharper repeat."""
_MIN_REPEAT_AREA_FRACTION = 0.9
_MIN_LAYOUT_CORRELATION = 0.4
_CACHE_SIZE = _OVERLAP_SEARCH_COUNT + 3 * _PATTERN_BLOCK_SIZE
_PATTERN_FREE_CACHE_SIZE = _OVERLAP_SEARCH_COUNT + 2 * _REPEAT_SEARCH_COUNT
_ZERO_OFFSET = ImageOffset(0, 0)


class _ImagePreview(NamedTuple):
    extent: Rect
    """The rectangle of the full-size image."""
    scale: float
    """The size of `pixels` relative to the full-size image."""
    pixels: Image
    detail: BandPassImage
    """`pixels` after band-pass filtering."""
    sharpness: float


class PixelComparer:
    """An `ImageComparer` that decodes an image when it is first compared, and caches a bounded number of previews."""

    def __init__(self, read_image: Callable[[str], Image], names: Sequence[str]) -> None:
        self._read_image = read_image
        self._names = names
        self._index_by_name = {name: index for index, name in enumerate(names)}
        self._get_preview = lru_cache(_CACHE_SIZE)(self._read_preview)
        self._get_fixed_pattern = lru_cache(_CACHE_SIZE)(self._estimate_fixed_pattern)
        self._get_pattern_free_image = lru_cache(_PATTERN_FREE_CACHE_SIZE)(self._subtract_fixed_pattern)

    def have_different_sizes(self, first_name: str, second_name: str) -> bool:
        """Return whether both images can be decoded and differ in size."""
        first = self._get_preview(first_name)
        second = self._get_preview(second_name)
        return bool(first and second and first.extent != second.extent)

    def check_resemblance(self, first_name: str, second_name: str) -> bool | None:
        """Return whether the images may be two planes of one field; None if either cannot be decoded."""
        first = self._get_preview(first_name)
        second = self._get_preview(second_name)
        if not (first and second):
            return None
        return first.extent == second.extent and is_same_field(first.pixels, second.pixels)

    def have_same_view(self, first_name: str, second_name: str) -> bool:
        """Return whether the images show the same objects at the same positions."""
        first = self._get_preview(first_name)
        second = self._get_preview(second_name)
        if not (first and second and first.extent == second.extent):
            return False
        if _has_same_objects(first.detail, second.detail):
            return True
        first_image = self._get_pattern_free_image(first_name)
        second_image = self._get_pattern_free_image(second_name)
        return field_registration.measure_agreement(first_image, second_image, _ZERO_OFFSET).is_match

    def have_same_layout(self, first_name: str, second_name: str) -> bool:
        """Return whether the images have their objects in correlated positions."""
        first = self._get_preview(first_name)
        second = self._get_preview(second_name)
        if not (first and second and first.extent == second.extent):
            return False
        correlation = field_registration.compute_layout_correlation(
            self._get_pattern_free_image(first_name), self._get_pattern_free_image(second_name)
        )
        return correlation >= _MIN_LAYOUT_CORRELATION

    def plan_field(self, name: str) -> FieldPlan:
        """Return which image to search for the field `name`, and which parts earlier fields already cover."""
        preview = self._get_preview(name)
        if preview is None:
            return FieldPlan(name)
        index = self._index_by_name[name]
        earlier_names = self._names[max(index - _OVERLAP_SEARCH_COUNT, 0) : index]
        earlier_rects = self._find_overlaps(name, preview, earlier_names)
        for earlier_name, rect in earlier_rects.items():
            if _is_repeat(rect, preview.extent):
                return FieldPlan(name, (preview.extent,), f"{name} repeats {earlier_name}; that field is counted once")
        repeat_rects = {name: preview.extent}
        later_names = self._names[index + 1 : index + 1 + _REPEAT_SEARCH_COUNT]
        for later_name, rect in self._find_overlaps(name, preview, later_names).items():
            if _is_repeat(rect, preview.extent):
                repeat_rects[later_name] = rect
        sharpest_name = max(repeat_rects, key=self._get_sharpness)
        left, top, _, _ = repeat_rects[sharpest_name]
        excluded_rects = tuple(translate_rect(rect, -left, -top) for rect in earlier_rects.values())
        note = f"{name} overlaps {', '.join(earlier_rects)}; the shared part is counted once" if earlier_rects else ""
        return FieldPlan(sharpest_name, excluded_rects, note)

    def measure_seam(self, first_name: str, second_name: str, axis: Axis) -> TileSeam | None:
        """Return the overlap of two tiles that are neighbours along `axis`; None if they cannot be compared."""
        try:
            first = to_grey(self._read_image(first_name))
            second = to_grey(self._read_image(second_name))
        except InputError:
            return None
        if first.shape != second.shape:
            return None
        if axis == "x":
            return field_registration.measure_seam(first, second)
        return field_registration.measure_seam(first.T, second.T)

    def _find_overlaps(self, name: str, preview: _ImagePreview, other_names: Sequence[str]) -> dict[str, Rect]:
        """Return the rectangle of each of `other_names` that overlaps the image `name`, in that image's pixels."""
        rects = {}
        for other_name in other_names:
            other_preview = self._get_preview(other_name)
            if other_preview is None or other_preview.extent != preview.extent:
                continue
            if offset := field_registration.register_fields(
                self._get_pattern_free_image(name), self._get_pattern_free_image(other_name)
            ):
                shifts_px = (round(shift / preview.scale) for shift in offset)
                rects[other_name] = translate_rect(preview.extent, *shifts_px)
        return rects

    def _get_sharpness(self, name: str) -> float:
        preview = self._get_preview(name)
        return preview.sharpness if preview else 0

    def _read_preview(self, name: str) -> _ImagePreview | None:
        try:
            grey = to_grey(self._read_image(name))
        except InputError:
            return None
        height, width = grey.shape
        scale = min(_PREVIEW_SIDE_PX / max(height, width), 1)
        pixels = rescale_image(grey, scale)
        fine_detail = BandPassImage.from_image(grey, min(2 * scale, 1))
        sharpness = float(np.square(fine_detail.values).mean())
        return _ImagePreview((0, 0, width, height), scale, pixels, BandPassImage.from_image(pixels, 1), sharpness)

    def _subtract_fixed_pattern(self, name: str) -> BandPassImage:
        preview = self._get_preview(name)
        assert preview
        last_block = max(len(self._names) // _PATTERN_BLOCK_SIZE - 1, 0)
        block = min(self._index_by_name.get(name, 0) // _PATTERN_BLOCK_SIZE, last_block)
        return BandPassImage(
            preview.detail.values - self._get_fixed_pattern(block, block == last_block, preview.extent)
        )

    def _estimate_fixed_pattern(self, block: int, is_last_block: bool, extent: Rect) -> Array | int:
        """Return the fixed pattern of `block`, or 0 if it shows fewer than two distinct fields.

        Consecutive repeats count once, or their objects would be mistaken for dirt.
        """
        start = block * _PATTERN_BLOCK_SIZE
        max_count = 2 * _PATTERN_BLOCK_SIZE if is_last_block else _PATTERN_BLOCK_SIZE
        previews = map(self._get_preview, self._names[start : start + max_count])
        details = [preview.detail for preview in previews if preview and preview.extent == extent]
        distinct_details = details[:1] + [
            detail for previous, detail in pairwise(details) if not _has_same_objects(previous, detail)
        ]
        return field_registration.estimate_fixed_pattern(distinct_details) if len(distinct_details) > 1 else 0


def _has_same_objects(first: BandPassImage, second: BandPassImage) -> bool:
    """Return whether every object in either image, dirt included, has a counterpart in the other."""
    agreement = field_registration.measure_agreement(first, second, _ZERO_OFFSET)
    return agreement.is_match and not agreement.has_conflict


def _is_repeat(rect: Rect, extent: Rect) -> bool:
    shared_rect = intersect_rects(rect, extent)
    if shared_rect is None:
        return False
    return compute_total_area_px2([shared_rect]) >= _MIN_REPEAT_AREA_FRACTION * compute_total_area_px2([extent])
