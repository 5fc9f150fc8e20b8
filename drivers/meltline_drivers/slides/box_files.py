"""Read bounding boxes from Pascal VOC files, and from CSV tables with one row per box."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from meltline_core.errors import InputError, SettingsError
from meltline_core.io.text_files import read_text_file
from meltline_core.limits import MAX_ANNOTATION_FILE_BYTES
from meltline_core.schema.annotations import Annotations
from meltline_core.tabular.reader import ColumnSpec, normalise_column_name, read_table
from meltline_drivers.slides.annotations import (
    ImageAnnotation,
    normalise_label,
    parse_size,
    validate_annotations,
    wrap_parse_errors,
)

_CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_COLUMN_SPECS = {
    "file": ColumnSpec(("filename", "file", "image", "imagename", "imagepath", "path")),
    "class": ColumnSpec(("class", "classname", "label", "category", "taxon", "species")),
    **{name: ColumnSpec((name,), {"px": 1.0}) for name in (*_CORNER_COLUMNS, "width", "height")},
}

type _LabelledBox = tuple[str, list[float]]


def is_box_table(head: bytes) -> bool:
    """Return whether `head`, the first bytes of a CSV file, has columns for a file name and a box's corners."""
    cells = {normalise_column_name(cell) for cell in re.split(r"[,;|\t\r\n]", head.decode(errors="ignore"))}
    return cells.issuperset(_CORNER_COLUMNS) and not cells.isdisjoint(_COLUMN_SPECS["file"].aliases)


def read_voc(path: Path) -> ImageAnnotation:
    """Read a Pascal VOC file. As in the VOC evaluation, objects flagged `difficult` become ignore regions."""
    with wrap_parse_errors(path, "Pascal VOC"):
        root = ElementTree.fromstring(read_text_file(path, InputError, MAX_ANNOTATION_FILE_BYTES).strip())
        grain_boxes: list[_LabelledBox] = []
        ignored_boxes: list[_LabelledBox] = []
        for element in root.findall("object"):
            box = [float(element.findtext(f"bndbox/{corner}", "")) for corner in _CORNER_COLUMNS]
            _check_corner_order(box)
            class_name = normalise_label(element.findtext("name"))
            if (element.findtext("difficult") or "").strip() == "1":
                ignored_boxes.append((class_name, box))
            else:
                grain_boxes.append((class_name, box))
        size_px = parse_size(root.findtext("size/width"), root.findtext("size/height"))
        return ImageAnnotation(_build_box_annotations(grain_boxes), size_px, _build_box_annotations(ignored_boxes))


def read_box_table(path: Path) -> list[tuple[str, ImageAnnotation]]:
    """Return each image's file name and boxes from a CSV in TensorFlow's layout.

    The `width` and `height` columns are the image size. They are ignored if `width` equals the box's width.
    """
    try:
        _, rows = read_table(path, _COLUMN_SPECS, ("file", *_CORNER_COLUMNS))
    except SettingsError as error:
        raise InputError(error.message) from error
    boxes_by_image: dict[str, list[_LabelledBox]] = defaultdict(list)
    sizes_px = {}
    for row in rows:
        with wrap_parse_errors(row.location, "as a box"):
            image_name = row.texts["file"].replace("\\", "/")
            box = [row.numbers[column] for column in _CORNER_COLUMNS]
            _check_corner_order(box)
            boxes_by_image[image_name].append((normalise_label(row.texts.get("class")), box))
            size_px = parse_size(row.numbers.get("width"), row.numbers.get("height"))
            is_box_size = size_px is not None and abs(size_px[0] - (box[2] - box[0])) <= 1
            sizes_px[image_name] = None if is_box_size else size_px
    return [
        (image_name, ImageAnnotation(_build_box_annotations(boxes), sizes_px[image_name]))
        for image_name, boxes in boxes_by_image.items()
    ]


def _build_box_annotations(boxes: Sequence[_LabelledBox]) -> Annotations:
    return validate_annotations(Annotations.from_boxes(boxes))


def _check_corner_order(box: list[float]) -> None:
    left, top, right, bottom = box
    if right < left:
        raise ValueError(f"xmax is less than xmin ({right:g} < {left:g})")
    if bottom < top:
        raise ValueError(f"ymax is less than ymin ({bottom:g} < {top:g})")
