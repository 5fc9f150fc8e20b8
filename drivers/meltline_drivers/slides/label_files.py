"""Find which of a slide's images have annotations, without parsing the annotations.

An image with its own annotations is evidence that it is a separate field of view, and not a focal plane. `grouping`
uses that.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from meltline_core.limits import MAX_ANNOTATION_FILE_BYTES
from meltline_drivers.slides.mosaic import TileStore

_SIDECAR_SUFFIXES = (".txt", ".json", ".xml")
_LISTED_IMAGE_PATTERN = re.compile(rb'"file_?name"\s*:\s*"([^"]+)"')
_MAX_JSON_FILE_COUNT = 8


def find_labelled_images(store: TileStore, names: Sequence[str]) -> set[str]:
    """Return the `names` that have a YOLO, Labelme or VOC sidecar file, or else an entry in a COCO or VIA file."""
    if store.zip_members:
        return _find_images_with_sidecars(names, store.zip_members)

    # YOLO keeps its labels in a parallel tree, in which the last `images` of the path is `labels`.
    yolo_directory = Path("/labels/".join(f"{store.path}/".rsplit("/images/", 1)))
    file_names = [path.name for directory in {store.path, yolo_directory} for path in directory.glob("*")]
    if labelled_names := _find_images_with_sidecars(names, file_names):
        return labelled_names

    json_paths = sorted(store.path.glob("*.json")) + sorted(store.path.parent.glob("annotations/*.json"))
    listed_names = {name for path in json_paths[:_MAX_JSON_FILE_COUNT] for name in _read_listed_images(path)}
    return listed_names.intersection(names)


def _find_images_with_sidecars(image_names: Sequence[str], file_names: Iterable[str]) -> set[str]:
    stems = {PurePosixPath(name).stem.lower() for name in file_names if name.lower().endswith(_SIDECAR_SUFFIXES)}
    return {name for name in image_names if PurePosixPath(name).stem.lower() in stems}


def _read_listed_images(path: Path) -> list[str]:
    """Return the base names of the images that a COCO or VIA file refers to."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_ANNOTATION_FILE_BYTES:
            return []
        image_paths = _LISTED_IMAGE_PATTERN.findall(path.read_bytes())
    except PermissionError:
        return []
    return [re.split(r"[/\\]", image_path.decode(errors="replace"))[-1] for image_path in image_paths]
