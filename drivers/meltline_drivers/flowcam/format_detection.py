"""Classifies the files of a FlowCam directory, so that no particle is counted in two forms.

A table of particles is a list (`.lst`, `.flb`), which the instrument's software saves, or an export (a data CSV). An
image is a frame (a whole camera image), a collage (many particles on black) or a plain image of one particle. A `.ctx`
file holds a run's settings, and a summary holds its totals.
"""

import contextlib
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from meltline_core.errors import InputError
from meltline_core.io.text_files import decode_instrument_text
from meltline_core.types import Image
from meltline_drivers.discovery.directory_listing import (
    LIST_SUFFIXES,
    DirectoryListing,
    FileSignature,
    normalise_file_name,
    read_file_signature,
)
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.flowcam.image_lookup import is_collage_name
from meltline_drivers.flowcam.list_header import is_data_csv
from meltline_drivers.flowcam.sidecar_files import find_orphan_sidecars, has_named_summary, is_summary_name

ImageKind = Literal["frames", "images", "collages"]

_HEADER_BYTES = 32_768
_MIN_FRAME_PIXELS = 640 * 480
_MIN_COLLAGE_PIXELS = _MIN_FRAME_PIXELS // 4
_MIN_COLLAGE_BLACK_FRACTION = 0.02
_SAMPLED_IMAGE_COUNT = 4
_MAX_SNAPSHOTS = 5
"""A directory with more images than this is never skipped as screenshots or photographs."""
_SEARCH_DEPTH = 4
"""The number of directory levels that are searched for runs."""
_FRAME_NAME_PATTERN = re.compile(r"frame[ _-]*\d+\.\w+", re.IGNORECASE)


def find_data_csvs(listing: DirectoryListing) -> list[str]:
    """Return the CSVs whose header has FlowCam columns."""
    paths = [listing.directory / name for name in listing.find_by_suffix(".csv") if not is_summary_name(name)]
    return [path.name for path in paths if _is_data_csv_file(path, read_file_signature(path))]


def find_tables(listing: DirectoryListing) -> list[str]:
    """Return the lists and the data CSVs, except a CSV named like a list, which is the instrument's copy of it."""
    list_names = listing.find_by_suffix(*LIST_SUFFIXES)
    copy_names = {f"{Path(name).stem.lower()}.csv" for name in list_names}
    other_names = [name for name in listing.other_file_names if name.lower() not in copy_names]
    return list_names + find_data_csvs(replace(listing, other_file_names=other_names))


def find_compiled_tables(listing: DirectoryListing) -> list[str]:
    """Return the CSVs in which a user has gathered the rows of the runs below.

    An export differs from those by having images or a summary of its own.
    """
    if listing.image_names:
        return []
    csv_names = find_data_csvs(listing)
    if len(csv_names) == 1 and find_orphan_sidecars(listing, [], has_sibling_lists=False):
        return []
    names_without_summary = [name for name in csv_names if not has_named_summary(listing, Path(name).stem)]
    if names_without_summary and _has_runs_below(listing, _SEARCH_DEPTH):
        return names_without_summary
    return []


def has_images_in_subdirectories(listing: DirectoryListing) -> bool:
    """Return whether the directory holds an export without images, which are then one level down."""
    if listing.image_names:
        return False
    export_names = set(find_tables(listing)) - {*listing.find_by_suffix(*LIST_SUFFIXES), *find_compiled_tables(listing)}
    return bool(export_names)


def contains_only_images(listing: DirectoryListing) -> bool:
    """Return whether the directory has images, and no table or `.ctx`."""
    if not listing.image_names or listing.find_by_suffix(*LIST_SUFFIXES, ".ctx"):
        return False
    return not find_data_csvs(listing)


def find_parent_list(listing: DirectoryListing, parent: DirectoryListing) -> str | None:
    """Return the table in `parent` whose raw frames or single-particle images `listing` holds, or None."""
    table_names = find_tables(parent)
    if listing.has_raw_frames:
        list_names = parent.find_by_suffix(".lst")
        return list_names[0] if len(list_names) == 1 and not parent.has_raw_frames else None
    for name in table_names:
        image_prefix = normalise_file_name(Path(name).stem) + "_"
        if normalise_file_name(listing.image_names[0]).startswith(image_prefix):
            return name
    return None


def are_snapshots_among_runs(listing: DirectoryListing, source_state: SourceState, is_input: bool) -> bool:
    """Return whether a directory's few loose images are screenshots or photographs that were saved among runs.

    In a directory above a run, any few images are. In a directory beside a run, they must also be large.
    """
    image_names = listing.image_names
    if len(image_names) > _MAX_SNAPSHOTS or listing.has_raw_frames or listing.calibration_image_names:
        return False
    has_instrument_names = any(_FRAME_NAME_PATTERN.fullmatch(name) or is_collage_name(name) for name in image_names)
    if has_instrument_names or listing.find_by_suffix(".ctx"):
        return False
    if _has_instrument_files_below(listing, _SEARCH_DEPTH):
        return True
    if is_input or not all(_is_frame_sized(listing.directory / name, source_state) for name in image_names):
        return False
    return _has_instrument_files_below(DirectoryListing.from_directory(listing.directory.parent), 1)


def detect_image_kind(listing: DirectoryListing, source_state: SourceState) -> ImageKind:
    """Return what the images of a directory without a table are."""
    preferred_kind = source_state.settings.instrument.prefer
    if preferred_kind != "auto":
        return preferred_kind
    if listing.has_raw_frames:
        return "frames"
    names = listing.image_names
    images = _read_sampled_images(listing, source_state)
    if any(is_collage_name(name) and _has_black_background(name, image) for name, image in images.items()):
        return "collages"
    if not images and source_state.mode != "finished" and any(map(is_collage_name, names)):
        return "collages"  # until one is complete and shows otherwise
    if len({image.shape[:2] for image in images.values()}) > 1:
        return "images"
    if listing.calibration_image_names or listing.find_by_suffix(".ctx") or _FRAME_NAME_PATTERN.fullmatch(names[0]):
        return "frames"
    are_large = all(_count_pixels(image) >= _MIN_FRAME_PIXELS for image in images.values())
    return "frames" if are_large and len(images) > 1 else "images"


def _read_sampled_images(listing: DirectoryListing, source_state: SourceState) -> dict[str, Image]:
    """Return a few evenly spaced images by name, without those that are corrupt."""
    step = max(len(listing.image_names) // _SAMPLED_IMAGE_COUNT, 1)
    images = {}
    for name in listing.image_names[::step][:_SAMPLED_IMAGE_COUNT]:
        with contextlib.suppress(InputError):
            images[name] = source_state.read_image(listing.directory / name, may_end_black=True)
    return images


def _has_runs_below(listing: DirectoryListing, max_depth: int) -> bool:
    if max_depth == 0:
        return False
    for name in listing.subdirectory_names:
        sublisting = DirectoryListing.from_directory(listing.directory / name)
        has_table = sublisting.find_by_suffix(*LIST_SUFFIXES) or find_data_csvs(sublisting)
        if has_table or _has_runs_below(sublisting, max_depth - 1):
            return True
    return False


def _has_instrument_files_below(listing: DirectoryListing, max_depth: int) -> bool:
    if max_depth == 0:
        return False
    for name in listing.subdirectory_names:
        with contextlib.suppress(OSError):
            sublisting = DirectoryListing.from_directory(listing.directory / name)
            has_files = sublisting.has_raw_frames or find_tables(sublisting)
            if has_files or _has_instrument_files_below(sublisting, max_depth - 1):
                return True
    return False


def _is_frame_sized(path: Path, source_state: SourceState) -> bool:
    try:
        image = source_state.read_image(path, may_end_black=True)
    except InputError:
        return False
    return _count_pixels(image) >= _MIN_FRAME_PIXELS


def _count_pixels(image: Image) -> int:
    return int(image.shape[0] * image.shape[1])


def _has_black_background(name: str, image: Image) -> bool:
    if name.lower().startswith("collage"):
        return True
    if _count_pixels(image) < _MIN_COLLAGE_PIXELS:
        return False
    return bool((image[::4, ::3] == 0).mean() > _MIN_COLLAGE_BLACK_FRACTION)


@lru_cache(maxsize=4096)
def _is_data_csv_file(path: Path, signature: FileSignature) -> bool:
    """Return whether the CSV has FlowCam columns. `signature` is unused, except as part of the cache key."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    # Without its zero bytes, UTF-16 is recognised here, and so is rejected later with a clear message.
    return is_data_csv(decode_instrument_text(header.replace(b"\0", b"")).split("\n"))
