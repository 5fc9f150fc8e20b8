"""Open NDPI, OME-TIFF and multi-page TIFF files: check that they are complete, and find their scenes and planes.

A scene is one scanned area, and its planes are its images at different focal depths. A series is tifffile's group of
pages that form one image. An auxiliary series, such as a photograph of the slide's label, is not read.
"""

import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import tifffile

from meltline_core.errors import InputError
from meltline_core.limits import MAX_IMAGE_PIXELS
from meltline_drivers.slides.scene import NonSquarePixelsError, Scene, check_no_missing_planes
from meltline_drivers.slides.tiff_scale import read_ome_scale, read_resolution, read_tag_scale
from meltline_drivers.slides.tiff_scene import NdpiScene, TiffPage, TiffScene

_NDPI_MAGNIFICATION_TAG = 65421
_NDPI_CENTRE_X_TAG = 65422
_NDPI_CENTRE_Y_TAG = 65423
_NDPI_FOCUS_TAG = 65424
_NM_PER_UM = 1000
_AUXILIARY_WORD_PATTERN = re.compile(r"\b(label|macro|thumbnail|overview|map|preview)\b", re.IGNORECASE)
_AUXILIARY_NAME_PATTERN = re.compile(rf"(slide |macro )?{_AUXILIARY_WORD_PATTERN.pattern}( image)?", re.IGNORECASE)
_MIN_SCAN_TO_AUXILIARY_SIZE_RATIO = 4


def open_tiff_scenes(path: Path, channel: int | None) -> list[Scene | InputError]:
    """Return each scene of a TIFF, or the error that makes that scene unreadable."""
    tiff = tifffile.TiffFile(path)
    _check_not_truncated(tiff)
    if tiff.is_ndpi:
        return [_open_ndpi_scene(tiff, channel)]
    return _open_series_scenes(tiff, channel)


def is_single_small_image(path: Path) -> bool:
    """Return whether a TIFF holds one small untiled image, and so may be one plane or field of a slide.

    Return False for a corrupt file, so that it is opened as a slide and rejected with a specific reason.
    """
    try:
        with tifffile.TiffFile(path) as tiff:
            _check_not_truncated(tiff)
            page = tiff.pages.first
            is_small = page.imagewidth * page.imagelength <= MAX_IMAGE_PIXELS and not page.is_tiled
            return len(tiff.pages) == 1 and is_small and tiff.series[0].size == page.size
    except InputError, ValueError, struct.error, IndexError, TypeError:
        return False


def _check_not_truncated(tiff: tifffile.TiffFile) -> None:
    """Raise InputError for a truncated file, which tifffile would open without an error but with fewer pages."""
    file_size = tiff.filehandle.size
    pages = list(tiff.pages)
    if not pages or not _is_page_list_terminated(tiff):
        raise InputError(f"it is truncated: its list of pages breaks off after {len(pages)}")

    tiff.filehandle.seek(tiff.pages.first.offset)
    (declared_tag_count,) = struct.unpack(tiff.tiff.tagnoformat, tiff.filehandle.read(tiff.tiff.tagnosize))
    if declared_tag_count > len(tiff.pages.first.tags):
        raise InputError("it is truncated: its description is not all there")

    for page_index, page in enumerate(pages):
        segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        if not any(page.databytecounts) or max(segment_ends) > file_size:
            raise InputError(f"it is truncated: the pixels of page {page_index} are not all there")


def _is_page_list_terminated(tiff: tifffile.TiffFile) -> bool:
    """Return whether the last page's offset to a next page is zero."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return tiff.filehandle.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)


def _open_ndpi_scene(tiff: tifffile.TiffFile, channel: int | None) -> Scene:
    pages: list[TiffPage] = [page for page in tiff.pages if page.aspage().tags.valueof(_NDPI_MAGNIFICATION_TAG, 0) > 0]
    if not pages:
        raise InputError("it holds only a preview, and no scan")
    full_width_px = max(page.imagewidth for page in pages)
    full_size_pages: dict[int, TiffPage] = {}
    for page in pages:
        if page.imagewidth == full_width_px:
            full_size_pages.setdefault(page.tags.valueof(_NDPI_FOCUS_TAG, 0), page)

    depths_nm = sorted({page.tags.valueof(_NDPI_FOCUS_TAG, 0) for page in pages})
    for depth_nm in depths_nm:
        if depth_nm not in full_size_pages:
            raise InputError(f"the plane at {depth_nm / _NM_PER_UM:g} µm has only a preview, and no full-size pixels")
    depths_um = tuple(depth_nm / _NM_PER_UM for depth_nm in depths_nm)
    check_no_missing_planes(depths_um)

    centre_nm = (pages[0].tags.valueof(_NDPI_CENTRE_X_TAG, 0), pages[0].tags.valueof(_NDPI_CENTRE_Y_TAG, 0))
    pages_by_plane = [[full_size_pages[depth_nm]] for depth_nm in depths_nm]
    scene = NdpiScene(tiff, pages_by_plane, channel, depths_um=depths_um, centre_nm=centre_nm)
    scene.um_per_px = read_resolution(full_size_pages[depths_nm[0]])
    return scene


def _open_series_scenes(tiff: tifffile.TiffFile, channel: int | None) -> list[Scene | InputError]:
    """Open every scan of an OME-TIFF, or the largest series of any other TIFF."""
    pixels_elements = ElementTree.fromstring(tiff.ome_metadata or "<none/>").findall("{*}Image/{*}Pixels")
    scan_indices = [index for index, series in enumerate(tiff.series) if not _is_auxiliary(series, tiff.series)]
    if not scan_indices:
        raise InputError("it holds only a preview, and no scan")
    if not tiff.is_ome:
        scan_indices = [max(scan_indices, key=lambda index: tiff.series[index].keyframe.size)]

    scenes: list[Scene | InputError] = []
    for index in scan_indices:
        series = tiff.series[index]
        pages = _group_pages_by_plane(tiff, series)
        try:
            if pixels_elements:
                scale = read_ome_scale(pixels_elements[index], len(pages))
            else:
                scale = read_tag_scale(tiff.imagej_metadata or {}, series.keyframe, len(pages))
        except NonSquarePixelsError as error:  # The file's other scans are still read.
            scenes.append(NonSquarePixelsError(t"'{series.name}': {error}") if len(scan_indices) > 1 else error)
            continue
        scene = TiffScene(tiff, [pages[plane] for plane in scale.plane_order], channel, depths_um=scale.depths_um)
        scene.name = series.name
        scene.um_per_px = scale.um_per_px
        scene.has_default_depths = scale.has_default_depths
        scenes.append(scene)
    return scenes


def _is_auxiliary(series: tifffile.TiffPageSeries, all_series: Iterable[tifffile.TiffPageSeries]) -> bool:
    """Return whether `series` is a label or an overview. A user's name for a scan may contain such a word too."""
    if _AUXILIARY_NAME_PATTERN.fullmatch(series.name):
        return True
    max_size = max(other_series.size for other_series in all_series)
    is_small = _MIN_SCAN_TO_AUXILIARY_SIZE_RATIO * series.size <= max_size and "Z" not in series.axes
    return is_small and bool(_AUXILIARY_WORD_PATTERN.search(series.name))


def _group_pages_by_plane(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[list[TiffPage]]:
    """Return, for each plane in file order, its single page or its page for each channel."""
    if not (tiff.is_ome or tiff.is_imagej) and "C" not in series.axes:
        # Programs that append pages one at a time may describe each page as a series.
        return [[page] for page in tiff.pages if page.shape == series.keyframe.shape]

    sizes_by_axis = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"}
    pages = _list_series_pages(tiff, series)
    expected_count = math.prod(sizes_by_axis.values())
    if None in pages or len(pages) < expected_count:
        present_count = sum(page is not None for page in pages)
        raise InputError(f"a plane is missing: it has {present_count} of the {expected_count} that it lists")
    if any(page.parent is not tiff for page in pages if page):
        raise InputError("its planes are spread over several files; save it as one")
    if len(sizes_by_axis.keys() - {"C"}) > 1 or "T" in sizes_by_axis:
        raise InputError(f"it has the axes {series.axes}; only focal planes and channels are read")

    page_indices = np.arange(len(pages)).reshape(list(sizes_by_axis.values()))
    if "C" in sizes_by_axis:
        page_indices = np.moveaxis(page_indices, list(sizes_by_axis).index("C"), -1)
    indices_by_plane = page_indices.reshape(-1, sizes_by_axis.get("C", 1))
    return [[pages[index] for index in plane_indices] for plane_indices in indices_by_plane]


def _list_series_pages(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[TiffPage]:
    # An ImageJ stack above 4 GB has one page entry, and the pixels of the other planes follow those of the first.
    start = series.dataoffset if series.is_truncated else None
    if start and start + series.nbytes <= tiff.filehandle.size:
        offsets = range(start, start + series.nbytes, series.keyframe.nbytes)
        return [SimpleNamespace(dataoffsets=[offset], keyframe=series.keyframe, parent=tiff) for offset in offsets]
    return list(series.pages)
