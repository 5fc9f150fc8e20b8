"""Read grain annotations from Labelme, NDPA, YOLO and COCO files, and provide the helpers that all formats share.

A grain is a particle on a slide, such as pollen. Every reader raises InputError with the location of invalid content.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from meltline_core.errors import InputError
from meltline_core.io.text_files import read_text_file
from meltline_core.limits import MAX_ANNOTATION_FILE_BYTES
from meltline_core.schema.annotations import Annotations
from meltline_core.schema.class_names import UNNAMED_GRAIN
from meltline_core.schema.slides import Slide
from meltline_core.text_normalisation import normalise_name, normalise_whitespace
from meltline_core.types import Array

POINT_ANNOTATION_MESSAGE = "a point or pin annotation has no size; replace it with a circle, or remove it"
_ELLIPSE_VERTEX_COUNT = 48
_NM_PER_UM = 1000

type LabelledOutline = tuple[str, Array]
"""A class name, and (n, 2) points in pixels. Two points are opposite corners of a box."""


@dataclass(frozen=True)
class ImageAnnotation:
    """The content of an annotation file for one image."""

    annotations: Annotations
    size_px: tuple[float, float] | None = None
    """The width and height of the annotated image, if the file states them."""
    ignore_regions: Annotations = field(default_factory=lambda: Annotations.from_boxes([]))
    """Regions whose grains are not annotated individually. They count as neither grains nor background."""


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the top-level object of a JSON file, or an empty dict if its top level is of another type."""
    with wrap_parse_errors(path, "JSON"):
        content = json.loads(read_text_file(path, InputError, MAX_ANNOTATION_FILE_BYTES))
    return content if isinstance(content, dict) else {}


def parse_labelme(path: Path, content: dict[str, Any], size_px: tuple[int, int]) -> ImageAnnotation:
    """Parse a Labelme file, skipping lines. If it states only a width or a height, `size_px` supplies the other."""
    outlines = []
    with wrap_parse_errors(path, "Labelme"):
        width = content.get("imageWidth")
        height = content.get("imageHeight")
        annotated_size_px = parse_size(width or size_px[0], height or size_px[1]) if width or height else None
        for shape in content["shapes"]:
            points = np.array(shape["points"], float)
            shape_type = normalise_name(shape.get("shape_type") or "polygon")
            if shape_type in ("point", "points"):
                raise InputError(f"{path}: {POINT_ANNOTATION_MESSAGE}")
            if shape_type == "circle":
                class_name = normalise_label(shape["label"])
                radius_px = math.dist(*points)
                outlines.append((class_name, build_ellipse_polygon(points[0], (radius_px, radius_px))))
            elif shape_type in ("rectangle", "polygon", "mask", "oriented_rectangle"):
                outlines.append((normalise_label(shape["label"]), points))
            elif shape_type not in ("line", "linestrip"):
                raise ValueError(f"unsupported shape '{shape_type:.40}'")
        return ImageAnnotation(build_annotations(outlines), annotated_size_px)


def read_ndpa(path: Path, slide: Slide, um_per_px: float | None) -> Annotations:
    """Read the circles and freehand outlines of a Hamamatsu NDPA file, in the pixels of `slide`. Skip rulers."""
    if not (slide.centre_nm and um_per_px):
        raise InputError(f"{path} has coordinates relative to the slide's centre, which only an NDPI file records")
    image_centre_px = np.array([slide.width_px, slide.height_px]) / 2
    nm_per_px = _NM_PER_UM * um_per_px
    outlines = []
    with wrap_parse_errors(path, "NDPA"):
        for view_state in ElementTree.fromstring(read_text_file(path, InputError, MAX_ANNOTATION_FILE_BYTES).strip()):
            if view_state.findall("annotation[@type='pin']"):
                raise InputError(f"{path}: {POINT_ANNOTATION_MESSAGE}")
            circles = view_state.findall("annotation[@type='circle']")
            freehand_shapes = view_state.findall("annotation[@type='freehand']")
            for shape in circles + freehand_shapes:
                points = image_centre_px + (_parse_ndpa_points_nm(shape) - slide.centre_nm) / nm_per_px
                if radius_nm := shape.findtext("radius"):
                    radius_px = float(radius_nm) / nm_per_px
                    points = build_ellipse_polygon(points[0], (radius_px, radius_px))
                outlines.append((normalise_label(view_state.findtext("title")), points))
        return build_annotations(outlines)


def _parse_ndpa_points_nm(shape: ElementTree.Element) -> Array:
    """Return the vertices of a freehand outline, or the centre of a circle."""
    point_elements = shape.findall("pointlist/point") or [shape]
    return np.array([[float(element.findtext(axis, "")) for axis in "xy"] for element in point_elements])


def read_yolo(path: Path, size_px: tuple[int, int], class_names: Sequence[str]) -> Annotations:
    """Read a YOLO file of boxes or polygons, whose coordinates are fractions of the image size `size_px`."""
    outlines = []
    for line_number, line in enumerate(read_text_file(path, InputError).split("\n"), 1):
        # A comma is the decimal separator only in a line that has no decimal point.
        comma_replacement = " " if "." in line else "."
        cells = line.replace(";", " ").replace(",", comma_replacement).split()
        if not cells or cells[0].startswith("#"):
            continue
        with wrap_parse_errors(f"{path}, line {line_number},", "YOLO"):
            class_name, fractions = _parse_yolo_line(cells, class_names)
            outlines.append((class_name, fractions * size_px))
    return build_annotations(outlines)


def _parse_yolo_line(cells: list[str], class_names: Sequence[str]) -> tuple[str, Array]:
    """Return the class name and the points, as fractions of the image size."""
    class_index = int(float(cells[0]))
    values = np.array(cells[1:], float)
    if len(values) < 4 or not (np.abs(values - 0.5) <= 1).all():
        raise ValueError("expected a class index followed by at least four fractions of the image size")
    class_count = len(class_names) or math.inf
    if not 0 <= class_index < class_count or class_index != float(cells[0]):
        raise ValueError(f"invalid class index {cells[0]}")
    class_name = class_names[class_index] if class_names else str(class_index)
    is_polygon = len(values) > 5  # A box has four values, and optionally a score.
    if is_polygon:
        return class_name, values.reshape(-1, 2)
    centre = values[:2]
    half_size = values[2:4] / 2
    return class_name, np.stack([centre - half_size, centre + half_size])


def read_yolo_class_names(path: Path) -> list[str]:
    """Read the class names from a data set's YAML file, or from a text file with one name per line."""
    text = read_text_file(path, InputError)
    if path.suffix.lower() not in (".yaml", ".yml"):
        return list(filter(None, map(normalise_whitespace, text.split("\n"))))
    with wrap_parse_errors(path, "YAML"):
        content = yaml.safe_load(text)
        names = content.get("names", []) if isinstance(content, dict) else []
        if isinstance(names, dict):
            names = {int(index): name for index, name in names.items()}
        return [normalise_label(names[index]) for index in range(len(names))]


def parse_coco(path: Path, content: dict[str, Any]) -> list[tuple[str, ImageAnnotation]]:
    """Return each image's file name and annotation. An image without annotations is a field with no grains."""
    with wrap_parse_errors(path, "COCO"):
        class_names = {str(category["id"]): normalise_label(category["name"]) for category in content["categories"]}
        grains_by_image: dict[str, list[LabelledOutline]] = {str(image["id"]): [] for image in content["images"]}
        crowds_by_image: dict[str, list[LabelledOutline]] = {image_id: [] for image_id in grains_by_image}
        if len(grains_by_image) < len(content["images"]):
            raise ValueError("two images have the same id")

        for annotation in content["annotations"]:
            outlines_by_image = crowds_by_image if _is_coco_crowd(annotation) else grains_by_image
            outline = (class_names[str(annotation["category_id"])], _parse_coco_points(annotation))
            outlines_by_image[str(annotation["image_id"])].append(outline)

        image_annotations = []
        for image in content["images"]:
            file_name = image["file_name"].replace("\\", "/")
            image_annotation = ImageAnnotation(
                annotations=build_annotations(grains_by_image[str(image["id"])]),
                size_px=parse_size(image.get("width"), image.get("height")),
                ignore_regions=build_annotations(crowds_by_image[str(image["id"])]),
            )
            image_annotations.append((file_name, image_annotation))
        return image_annotations


def _is_coco_crowd(annotation: dict[str, Any]) -> bool:
    return any(str(annotation.get(key)).lower() in ("1", "1.0", "true") for key in ("iscrowd", "ignore"))


def _parse_coco_points(annotation: dict[str, Any]) -> Array:
    """Return the polygon of an object that has exactly one, and otherwise two corners of its box."""
    polygons = annotation["segmentation"] if isinstance(annotation.get("segmentation"), list) else []
    if len(polygons) == 1 and len(polygons[0]) > 4:
        return np.array(polygons[0], float).reshape(-1, 2)
    left, top, width, height = map(float, annotation["bbox"])
    return np.array([(left, top), (left + width, top + height)])


def parse_size(width: str | float | None, height: str | float | None) -> tuple[float, float] | None:
    """Return an image's width and height, or None if either is missing or zero."""
    size_px = (float(width or 0), float(height or 0))
    return size_px if all(size_px) else None


def normalise_label(label: object) -> str:
    """Return `label` as a class name, or `UNNAMED_GRAIN` if it is missing or blank."""
    if label is None:
        return UNNAMED_GRAIN
    return normalise_whitespace(str(label)) or UNNAMED_GRAIN


def build_ellipse_polygon(centre: Sequence[float] | Array, radii: Sequence[float], rotation_rad: float = 0) -> Array:
    """Return the (n, 2) vertices of a polygon that approximates an ellipse."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    offsets = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * np.exp(1j * rotation_rad)
    return np.asarray(np.stack([offsets.real, offsets.imag], axis=1).round(9) + centre)


def build_annotations(outlines: Sequence[LabelledOutline]) -> Annotations:
    """Convert `outlines` to annotations, and apply `validate_annotations`."""
    return validate_annotations(Annotations.from_outlines(outlines))


def validate_annotations(annotations: Annotations) -> Annotations:
    """Drop shapes under one pixel wide or high, which a click without a drag creates.

    Raise ValueError if a coordinate is not finite.
    """
    if not np.isfinite(annotations.boxes).all():
        raise ValueError("a coordinate is not a finite number")
    sizes_px = annotations.boxes[:, 2:] - annotations.boxes[:, :2]
    return annotations[sizes_px.min(axis=1, initial=1) >= 1]


@contextlib.contextmanager
def wrap_parse_errors(location: Path | str, format_name: str) -> Iterator[None]:
    """Convert the exceptions that malformed content causes into an InputError that names `location`."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{location} is not valid {format_name}: missing key {error}") from error
    except (
        ValueError,
        TypeError,
        OverflowError,
        IndexError,
        AttributeError,
        RecursionError,
        ElementTree.ParseError,
        yaml.YAMLError,
    ) as error:
        single_line_message = " ".join(str(error).split())
        raise InputError(f"{location} is not valid {format_name}: {single_line_message}") from error
