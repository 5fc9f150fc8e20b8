"""Cut grains, debris and backgrounds out of openly licensed photographs.

`model_labelled_objects.csv` sorts the objects of two unlabelled data sets into grains, saccate grains and debris. Its
boxes in Bazenova's fields exclude the marks that are burnt into those images.
"""

import csv
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from meltline_core.errors import InputError
from meltline_core.types import Array, Image
from meltline_imaging.focal_planes import find_sharpest_index
from recipes.pollen.cutouts import Cutout, compute_density, compute_support, find_largest_region

_LABELS_PATH = Path(__file__).with_name("model_labelled_objects.csv")
_GREEN = 1
_RED = 0
"""Fuchsin absorbs green light and hardly any red, so the red channel of a stained grain resembles an unstained one."""
_OLSSON_SCALE = 0.5
_MAX_PLANE_DISTANCE = 2
_MIN_DARK_FIELD_LEVEL = 3
_MAX_BOX_FILL = 0.89
"""An object that fills more of its box was truncated by a burnt-in mark."""
_MIN_INTACT_SOLIDITY = 0.92


def read_olsson_grains(data_directory: Path) -> list[Cutout]:
    """Return each grain of Olsson's stacks, in every plane within `_MAX_PLANE_DISTANCE` of its sharpest."""
    cutouts = []
    for planes, grain_boxes, _ in _read_olsson_stacks(data_directory):
        background_colour = np.median(planes[0][::8, ::8], axis=(0, 1))
        for left, top, right, bottom in grain_boxes:
            crops = [plane[max(top - 4, 0) : bottom + 4, max(left - 4, 0) : right + 4] for plane in planes]
            sharpest_index = find_sharpest_index(crops)
            mask = _find_grain_mask(compute_density(crops[sharpest_index], background_colour), margin_px=2)
            for index, crop in enumerate(crops):
                if mask is not None and abs(index - sharpest_index) <= _MAX_PLANE_DISTANCE:
                    cutouts.append(_extract_stained_object(compute_density(crop, background_colour), mask))
    return cutouts


def read_nepal_grains(data_directory: Path) -> list[Cutout]:
    """Return the grains of the Northern European Palynology library."""
    directory = data_directory / "slides" / "nepal-library"
    cutouts = []
    for path in list_files(directory, "images/*/*.jpg") + list_files(directory, "stacks/*/*.jpg")[2::4]:
        image = _read_colour_image(path)
        density = compute_density(image, np.percentile(_get_border_pixels(image), 75, axis=0))
        if (mask := _find_grain_mask(density, margin_px=0)) is not None:
            cutouts.append(_extract_stained_object(density, mask))
    return cutouts


def read_bazenova_objects(data_directory: Path, label: str) -> list[Cutout]:
    """Return the objects of Bazenova's fields that have `label`: grain, saccate or debris."""
    cutouts = []
    for row in _read_labels("bazenova-fossil-fields", label):
        image = _read_colour_image(data_directory / "slides" / row["dataset"] / row["file"])
        left, top, right, bottom = (int(row[side]) for side in ("left", "top", "right", "bottom"))
        surroundings = image[max(top - 50, 0) : bottom + 50 : 2, max(left - 50, 0) : right + 50 : 2]
        density = compute_density(image[top:bottom, left:right], np.median(surroundings, axis=(0, 1)))
        density = np.pad(density, ((2, 2), (2, 2), (0, 0)))
        mask = find_largest_region(density[..., _GREEN] > max(0.12, 0.3 * np.percentile(density[..., _GREEN], 75)))
        if mask is None or mask.sum() > _MAX_BOX_FILL * (right - left) * (bottom - top):
            continue
        if label == "grain":
            mask &= _compute_central_mask(mask.shape, margin_px=0)
        # Compression has left little but noise in the red channel.
        cutouts.append(Cutout.from_density(density[..., _GREEN] * compute_support(mask, margin_px=2), mask))
    return cutouts


def read_durand_fossil_objects(data_directory: Path, label: str) -> list[Cutout]:
    """Return the fossil objects of Durand et al. that have `label`: grain, saccate or debris."""
    rows = _read_labels("durand-fossil-grains", label)
    return _extract_dark_field_objects(data_directory / "slides" / row["dataset"] / row["file"] for row in rows)


def read_durand_reference_grains(data_directory: Path) -> list[Cutout]:
    """Return the intact ones of the grains that Durand et al. labelled."""
    paths = list_files(data_directory / "slides" / "durand-labelled", "*/*.png")
    return [cutout for cutout in _extract_dark_field_objects(paths) if cutout.solidity >= _MIN_INTACT_SOLIDITY]


def read_lifewatch_objects(data_directory: Path, class_name: str, max_count: int) -> list[Cutout]:
    """Return the largest object in each of the first `max_count` LifeWatch images of `class_name`."""
    cutouts = []
    with zipfile.ZipFile(data_directory / "flowcam" / "lifewatch-flowcam-labelled" / f"{class_name}.zip") as archive:
        for name in [name for name in sorted(archive.namelist()) if not name.endswith("/")][:max_count]:
            image = _decode_grey_image(archive.read(name))
            density = compute_density(image, float(np.median(_get_border_pixels(image))))
            if (mask := find_largest_region(np.abs(density) > 0.09)) is not None:
                density *= compute_support(mask, margin_px=4)
                cutouts.append(Cutout.from_maps(density, density, mask))
    return cutouts


def read_ash_grains(data_directory: Path, step: int) -> list[Cutout]:
    """Return every `step`th ash grain of VolcAshDB as a mineral, with its reflected texture as density."""
    cutouts = []
    with zipfile.ZipFile(data_directory / "flowcam" / "volcashdb-ash-outlines" / "grains.zip") as archive:
        for name in [name for name in sorted(archive.namelist()) if name.endswith(".jpg")][::step]:
            mask = _decode_grey_image(archive.read(name.replace("images/", "masks/").replace(".jpg", ".png"))) > 127
            density = (1.1 - _decode_grey_image(archive.read(name)) / np.float32(255)) * mask
            cutouts.append(Cutout.from_density(density, mask))
    return cutouts


def read_diatom_backgrounds(data_directory: Path) -> list[Array]:
    """Return the grey optical density of each field of diatomaceous earth."""
    backgrounds = []
    for path in list_files(data_directory / "slides" / "diatomaceous-earth", "*.jpg"):
        image = _decode_grey_image(path.read_bytes())
        backgrounds.append(compute_density(image, float(np.median(image[::4, ::4]))))
    return backgrounds


def read_olsson_backgrounds(data_directory: Path) -> list[Array]:
    """Return the grey optical density of some planes of Olsson's stacks, with the grains erased."""
    backgrounds = []
    for planes, _, all_boxes in _read_olsson_stacks(data_directory):
        is_empty = np.ones(planes[0].shape[:2], np.float32)
        for left, top, right, bottom in all_boxes:
            is_empty[max(top - 30, 0) : bottom + 30, max(left - 30, 0) : right + 30] = 0
        weights = cv2.GaussianBlur(is_empty, (0, 0), 6)
        for plane in planes[::3]:
            green = plane[..., _GREEN]
            backgrounds.append(compute_density(green, float(np.median(green[::4, ::4]))) * weights)
    return backgrounds


def _read_olsson_stacks(data_directory: Path) -> Iterable[tuple[list[Image], list[Array], list[Array]]]:
    """Yield each stack's planes at `_OLSSON_SCALE`, the boxes of its whole grains, and those of all its grains."""
    directory = data_directory / "slides" / "olsson-stacks"
    coco = json.loads((directory / "coco.json").read_text(encoding="utf-8"))
    for entry in coco["images"]:
        paths = list_files((directory / entry["file_name"]).parent, "*.jpg")
        if all("_Z" in path.stem for path in paths):
            paths.sort(key=lambda path: int(path.stem.split("_Z")[1]))
        planes = [cv2.imread(str(path), cv2.IMREAD_REDUCED_COLOR_2)[..., ::-1] for path in paths]
        grain_boxes = []
        all_boxes = []
        for annotation in coco["annotations"]:
            if annotation["image_id"] == entry["id"]:
                left, top, width, height = annotation["bbox"]
                all_boxes.append((np.array([left, top, left + width, top + height]) * _OLSSON_SCALE).astype(int))
                if not annotation["iscrowd"]:
                    grain_boxes.append(all_boxes[-1])
        yield planes, grain_boxes, all_boxes


def _find_grain_mask(density: Array, margin_px: int) -> Array | None:
    """Return the convex mask of a grain that fills its crop but for `margin_px`, without neighbours in the corners."""
    is_central = _compute_central_mask(density.shape[:2], margin_px)
    return find_largest_region((density[..., _GREEN] > 0.15) & is_central, is_convex=True)


def _compute_central_mask(shape: tuple[int, ...], margin_px: int) -> Array:
    """Return the mask of a slightly squared ellipse that ends `margin_px` from the sides."""
    height, width = shape
    rows, columns = np.ogrid[:height, :width]
    relative_y = np.abs(rows - (height - 1) / 2) / (height / 2 - margin_px)
    relative_x = np.abs(columns - (width - 1) / 2) / (width / 2 - margin_px)
    return np.asarray(relative_x**2.3 + relative_y**2.3 < 1)


def _extract_stained_object(density: Array, mask: Array) -> Cutout:
    support = compute_support(mask, margin_px=max(len(mask) / 20, 2))
    return Cutout.from_maps(density[..., _GREEN] * support, density[..., _RED] * support, mask)


def _extract_dark_field_objects(paths: Iterable[Path]) -> list[Cutout]:
    """Take the light that an object scatters in dark field as the light that it removes in bright field."""
    cutouts = []
    for path in paths:
        image = _decode_grey_image(path.read_bytes())
        scale = min(120 / max(image.shape), 1)
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        if (mask := find_largest_region(image > _MIN_DARK_FIELD_LEVEL)) is not None:
            cutouts.append(Cutout.from_density(image * mask / np.float32(255), mask))
    return cutouts


def _read_labels(dataset_name: str, label: str) -> list[dict[str, str]]:
    with _LABELS_PATH.open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if row["dataset"] == dataset_name and row["label"] == label]


def list_files(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted files that match `pattern`. Raise `InputError` if there are none."""
    paths = sorted(directory.glob(pattern))
    if not paths:
        raise InputError(f"{directory} has no file that matches {pattern}")
    return paths


def _read_colour_image(path: Path) -> Image:
    return np.asarray(cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR_RGB))


def _decode_grey_image(content: bytes) -> Image:
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE))


def _get_border_pixels(image: Image) -> Array:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
