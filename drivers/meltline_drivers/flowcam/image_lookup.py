"""Map the rows of a list to the names of their image files: collages, or one image per particle.

A list is a FlowCam's table of particles, and an export is such a table as a CSV. A collage is one image file that holds
the images of many particles. `stem` is the table's file name without its suffix.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from pathlib import PureWindowsPath

import numpy as np

from meltline_drivers.discovery.directory_listing import DirectoryListing, is_raw_frame_name, normalise_file_name
from meltline_drivers.flowcam.rows import ListRows
from meltline_drivers.image_directory.reader import MAX_IMAGES_PER_WORK

_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)[ _-]*(\d+)\.\w+")
_NUMBERED_COLLAGE_PATTERN = re.compile(r"_\d{6}(_bin)?\.tiff?$")
_SELECTION_COLLAGE_PATTERN = re.compile(r"(.*_images)_\d+\.\w+")


def get_collage_name(rows: ListRows) -> str:
    """Return the file name of the first row's collage, or "" if the list has no such column."""
    if "collage" not in rows.extra_columns:
        return ""
    return _get_base_name(rows.extra_columns["collage"][0])


def build_mask_name(collage_name: str) -> str:
    """Return the name of the binary mask image that accompanies `collage_name`."""
    stem, dot, suffix = collage_name.rpartition(".")
    return f"{stem}_bin{dot}{suffix}"


def split_by_collage(rows: ListRows) -> Iterator[ListRows]:
    """Split `rows` wherever the collage name changes."""
    names = rows.extra_columns.get("collage", np.zeros(len(rows.particles)))
    change_indices = (np.flatnonzero(names[1:] != names[:-1]) + 1).tolist()
    return (rows[start:stop] for start, stop in pairwise([0, *change_indices, len(names)]))


def split_into_batches(rows: ListRows) -> Iterator[ListRows]:
    """Split `rows` into batches of at most `MAX_IMAGES_PER_WORK`."""
    return (rows[start : start + MAX_IMAGES_PER_WORK] for start in range(0, len(rows.particles), MAX_IMAGES_PER_WORK))


def is_collage_name(name: str) -> bool:
    """Return whether `name` follows the vendor's pattern for a collage or its mask."""
    is_numbered = bool(_NUMBERED_COLLAGE_PATTERN.search(name.lower()))
    return name.lower().startswith("collage") or (is_numbered and not is_raw_frame_name(name))


def is_selection(rows: ListRows | None, stem: str) -> bool:
    """Return whether the list named `stem` was filtered and saved again, which adds `_images` to its collage names."""
    if rows is None:
        return False
    match = _SELECTION_COLLAGE_PATTERN.fullmatch(normalise_file_name(get_collage_name(rows)))
    return match is not None and match[1] != normalise_file_name(stem)


class RowImageIndex:
    """Matches an export's images to its rows: by a name in the row, or else by the number that ends a file name."""

    def __init__(self, listings: list[DirectoryListing], stem: str) -> None:
        """Index `listings`, which are the CSV's directory followed by its subdirectories."""
        self._stem = normalise_file_name(stem)
        self._paths_by_name: dict[str, str] = {}
        self._numbered_paths_by_prefix: dict[str, dict[int, str]] = {}
        for listing_index, listing in enumerate(listings):
            for name in listing.image_names:
                self._add_image(name, f"{listing.directory.name}/{name}" if listing_index else name)

    def find_image_paths(self, rows: ListRows, first_id: int, is_only_table: bool) -> list[str | None]:
        """Return each row's image path relative to the CSV's directory, or None where there is none.

        `first_id` is the particle id of the CSV's first row, and negative if it has no ids. `is_only_table` says that
        the directory has no other CSV to which images with a different name could belong.
        """
        named_paths = self._find_paths_by_name(rows)
        numbered_paths = self._find_paths_by_number(rows, first_id, is_only_table)
        return [next(filter(None, candidates), None) for candidates in zip(*named_paths, numbered_paths, strict=True)]

    def _add_image(self, name: str, relative_path: str) -> None:
        self._paths_by_name[normalise_file_name(name)] = relative_path
        self._paths_by_name[_normalise_uuid(name.rpartition(".")[0])] = relative_path
        match = _NUMBERED_NAME_PATTERN.fullmatch(name)
        if match and not (is_raw_frame_name(name) or is_collage_name(name)):
            paths_by_number = self._numbered_paths_by_prefix.setdefault(normalise_file_name(match[1]), {})
            paths_by_number[int(match[2])] = relative_path

    def _find_paths_by_name(self, rows: ListRows) -> list[list[str | None]]:
        """Return one list of paths for each column that names images, in order of precedence."""
        normalisers = {"image_path": _normalise_base_name, "uuid": _normalise_uuid}
        if not is_collage_name(get_collage_name(rows)):
            normalisers["collage"] = _normalise_base_name
        return [
            [self._paths_by_name.get(normalise(text)) for text in rows.extra_columns[column]]
            for column, normalise in normalisers.items()
            if column in rows.extra_columns
        ]

    def _find_paths_by_number(self, rows: ListRows, first_id: int, is_only_table: bool) -> list[str | None]:
        paths: list[str | None] = []
        source_ids = rows.particles["source_id"].tolist()
        run_names = rows.extra_columns.get("run_name", [""] * len(source_ids))
        for run_name, indices in groupby(range(len(source_ids)), run_names.__getitem__):
            paths_by_number = self._select_numbered_paths(str(run_name), is_only_table)
            is_zero_based = 0 in paths_by_number
            # Images that start at 0 while the ids do not are numbered by row index.
            if (is_zero_based and first_id != 0) or first_id < 0:
                first_number = rows.start if is_zero_based else rows.start + 1
                paths += [paths_by_number.get(first_number + index) for index in indices]
            else:
                paths += [paths_by_number.get(source_ids[index]) for index in indices]
        return paths

    def _select_numbered_paths(self, run_name: str, is_only_table: bool) -> dict[int, str]:
        paths_by_number = self._numbered_paths_by_prefix.get(normalise_file_name(run_name)) if run_name else None
        paths_by_number = paths_by_number or self._numbered_paths_by_prefix.get(self._stem) or {}
        if not paths_by_number and is_only_table and len(self._numbered_paths_by_prefix) == 1:
            (paths_by_number,) = self._numbered_paths_by_prefix.values()
        return paths_by_number


@lru_cache(maxsize=1024)
def _get_base_name(windows_path: str) -> str:
    return PureWindowsPath(windows_path).name


def _normalise_base_name(text: str) -> str:
    return normalise_file_name(text.replace("\\", "/").rpartition("/")[2])


def _normalise_uuid(text: str) -> str:
    return normalise_file_name(text).replace("-", "")
