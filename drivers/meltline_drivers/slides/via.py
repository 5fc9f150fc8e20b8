"""Read annotations from the CSV and JSON files of the VGG Image Annotator (VIA)."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meltline_core.errors import InputError, SettingsError
from meltline_core.schema.annotations import Annotations
from meltline_core.tabular.reader import ColumnSpec, read_table
from meltline_core.text_normalisation import normalise_name
from meltline_core.types import Array
from meltline_drivers.slides.annotations import (
    POINT_ANNOTATION_MESSAGE,
    build_annotations,
    build_ellipse_polygon,
    wrap_parse_errors,
)

_COLUMN_SPECS = {
    "file": ColumnSpec(("filename",)),
    "shape": ColumnSpec(("regionshapeattributes",)),
    "attributes": ColumnSpec(("regionattributes",)),
}
_CLASS_ATTRIBUTE_NAMES = ("class", "label", "morphotype", "name", "type", "taxon")
"""The attributes that may hold the class, in order of preference."""
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


class _ViaRegion(NamedTuple):
    shape: dict[str, Any]
    attributes: dict[str, Any]


def is_via_table(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a CSV file, has VIA's shape column."""
    return b"regionshapeattributes" in re.sub(rb"[^a-z]", b"", head.lower())


def read_via_table(path: Path) -> dict[str, Annotations]:
    """Return the annotations of a VIA CSV file by image file name."""
    try:
        _, rows = read_table(path, _COLUMN_SPECS, ("file", "shape"))
    except SettingsError as error:
        raise InputError(error.message) from error
    regions_by_image = defaultdict(list)
    for row in rows:
        if not row.texts:
            continue
        with wrap_parse_errors(row.location, "VIA"):
            shape = json.loads(row.texts.get("shape", "{}"))
            attributes = json.loads(row.texts.get("attributes", "{}"))
            regions_by_image[row.texts["file"]].append(_ViaRegion(shape, attributes))
    return _convert_regions(path, regions_by_image)


def parse_via_json(path: Path, content: dict[str, Any]) -> dict[str, Annotations]:
    """Return the annotations of a VIA export or project by image file name, or an empty dict for any other JSON."""
    images = content.get("_via_img_metadata", content)
    regions_by_image = {}
    with wrap_parse_errors(path, "VIA"):
        for image in images.values():
            if not (isinstance(image, dict) and {"filename", "regions"} <= image.keys()):
                continue
            regions = image["regions"].values() if isinstance(image["regions"], dict) else image["regions"]
            regions_by_image[image["filename"]] = [
                _ViaRegion(region["shape_attributes"], region.get("region_attributes", {})) for region in regions
            ]
    return _convert_regions(path, regions_by_image)


def _convert_regions(path: Path, regions_by_image: dict[str, list[_ViaRegion]]) -> dict[str, Annotations]:
    """Omit images without regions: VIA lists every image that was loaded, whether or not it was inspected."""
    annotations_by_image = {}
    with wrap_parse_errors(path, "VIA"):
        all_regions = [region for regions in regions_by_image.values() for region in regions]
        attribute_names = {name.casefold() for region in all_regions for name in region.attributes}
        class_attribute = _find_class_attribute(path, attribute_names)
        for image_name, regions in regions_by_image.items():
            outlines = [
                (_parse_class_name(path, image_name, attributes, class_attribute), _parse_outline(path, shape))
                for shape, attributes in regions
                if shape
            ]
            if outlines:
                annotations_by_image[image_name.replace("\\", "/")] = build_annotations(outlines)
    return annotations_by_image


def _find_class_attribute(path: Path, attribute_names: set[str]) -> str:
    """Return the name of the attribute that holds the class, or "" if the file has no attributes."""
    for name in _CLASS_ATTRIBUTE_NAMES:
        if name in attribute_names:
            return name
    if len(attribute_names) > 1:
        candidates = ", ".join(sorted(attribute_names))
        raise InputError(f"{path}: any of the attributes {candidates} could be the class; name one of them 'class'")
    return next(iter(attribute_names), "")


def _parse_class_name(path: Path, image_name: str, attributes: dict[str, Any], class_attribute: str) -> str:
    """Return a region's class. In a file without attributes, it is the name of the file's directory."""
    if not class_attribute:
        return path.resolve().parent.name
    values_by_name = {name.casefold(): value for name, value in attributes.items()}
    value = values_by_name.get(class_attribute, "")
    if isinstance(value, dict):  # a group of checkboxes
        class_names = [name for name, is_checked in value.items() if is_checked]
    else:
        class_names = [str(value).strip()]
    if len(class_names) != 1 or not class_names[0]:
        raise InputError(f"{path}: a region of {image_name} needs exactly one '{class_attribute}'")
    return str(class_names[0])


def _parse_outline(path: Path, shape: dict[str, Any]) -> Array:
    def parse_values(*keys: str) -> Array:
        return np.array([shape[key] for key in keys], float)

    shape_type = normalise_name(shape["name"])
    if shape_type in ("polygon", "polyline"):
        return parse_values("all_points_x", "all_points_y").T
    if shape_type == "rect":
        return np.asarray(parse_values("x", "y") + _UNIT_SQUARE * parse_values("width", "height"))
    if shape_type == "point":
        raise InputError(f"{path}: {POINT_ANNOTATION_MESSAGE}")
    if shape_type not in ("circle", "ellipse"):
        raise ValueError(f"unsupported shape '{shape_type:.40}'")
    radii = parse_values("r", "r") if shape_type == "circle" else parse_values("rx", "ry")
    return build_ellipse_polygon(parse_values("cx", "cy"), radii.tolist(), float(shape.get("theta", 0)))
