"""Read the openly licensed real images that the flow models learn from. Each function takes the data directory."""

import json
import zipfile
from pathlib import Path

import cv2
import numpy as np

from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.in_process import InProcessReader
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.settings.pipeline import Settings
from meltline_core.types import Image
from meltline_imaging.focal_planes import to_grey
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.model_set import ModelSet

LIFEWATCH_CREDIT = (
    "Decrop, Lagaisse, Mortelmans, Muyle, Amadei Martínez and Deneudt (VLIZ), "
    '"LifeWatch observatory data: phytoplankton annotated trainingset by FlowCam imaging '
    'in the Belgian Part of the North Sea", doi:10.5281/zenodo.10554845'
)
OPEN_IMAGES_CREDIT = (
    "Rendered particles; Decrop et al., LifeWatch (doi:10.5281/zenodo.10554845); Benet et al., VolcAshDB "
    "(doi:10.1038/s41597-025-04942-9); Durand et al. 2024 (doi:10.1371/journal.pone.0302424); Torstensson et al., "
    "SMHI (doi:10.17044/scilifelab.25883455.v3); Bazenova 2026 (doi:10.5281/zenodo.20549576); Joe Futrelle, WHOI "
    "(pyifcb); Ola Olsson and Northern European Palynology; the COMICS cruise (MorphoCut); ShameeraC's diatomaceous "
    "earth; atomon3space1's maize pollen (Roboflow)"
)
OPEN_IMAGES_LICENCE = "CC BY 4.0, CC BY-SA 4.0, MIT and Apache 2.0 for the images; Apache 2.0 for DINOv2, the teacher"

_MAX_SIDE_PX = 200
"""Larger images are reduced on reading, since no view has use for more."""
_FIELD_DIRECTORIES = ("diatomaceous-earth", "bazenova-fossil-fields", "maize-germination-yolo")
_WINDOW_SIDE_RANGE_PX = (40, 200)
_MIN_WINDOW_CONTRAST = 0.06
_MIN_ASH_AREA_PX2 = 200
_GRAIN_MARGIN_PX = 10
_IFCB_COLUMNS_BY_PREFIX = {"D": (15, 16, 17), "I": (11, 12, 13)}
"""The columns of an `.adc` file with an image's width, height and first byte, by the first letter of its name."""


def read_lifewatch(data_directory: Path) -> LabelledDataset:
    """Return the labelled FlowCam images of North Sea plankton, with the splits that all recipes share."""
    return read_labelled_dataset(data_directory / "flowcam" / "lifewatch-flowcam-labelled")


def read_ash_grains(data_directory: Path) -> list[tuple[Image, Image]]:
    """Return the reflected-light image and the mask of each volcanic ash grain."""
    grains = []
    with zipfile.ZipFile(data_directory / "flowcam" / "volcashdb-ash-outlines" / "grains.zip") as archive:
        for image_name in sorted(name for name in archive.namelist() if name.endswith(".jpg")):
            mask_name = "masks" + image_name.removeprefix("images").removesuffix(".jpg") + ".png"
            mask = _decode_grey(archive.read(mask_name))
            if (mask > 127).sum() >= _MIN_ASH_AREA_PX2:
                grains.append((_decode_grey(archive.read(image_name)), mask))
    return grains


def read_bright_field_pollen(data_directory: Path) -> list[Image]:
    """Return stained grains in colour: a reference library, and each grain of two z-stacks at every plane."""
    slides_directory = data_directory / "slides"
    grains = [_read_colour(path) for path in _list_files(slides_directory / "nepal-library", "*.jpg")]
    coco = json.loads((slides_directory / "olsson-stacks" / "coco.json").read_text(encoding="utf-8"))
    for image in coco["images"]:
        boxes = [box["bbox"] for box in coco["annotations"] if box["image_id"] == image["id"] and not box["iscrowd"]]
        for plane_path in _list_files((slides_directory / "olsson-stacks" / image["file_name"]).parent, "*.jpg"):
            plane = _read_colour(plane_path)
            grains += [_crop_with_margin(plane, *map(int, box)) for box in boxes]
    return [_limit_size(grain) for grain in grains]


def read_dark_field_pollen(data_directory: Path) -> list[Image]:
    """Return labelled dark-field grains, inverted so that their bright walls are dark on a bright background."""
    return _read_inverted(data_directory / "slides" / "durand-labelled")


def read_dark_field_fossils(data_directory: Path) -> list[Image]:
    """Return unlabelled dark-field grains and debris, inverted."""
    return _read_inverted(data_directory / "slides" / "durand-fossil-grains")


def read_ifcb_plankton(data_directory: Path) -> list[Image]:
    """Return the images of Imaging FlowCytobot bins, whose magnification is that of a FlowCam at 20×."""
    images = []
    for adc_path in _list_files(data_directory / "ifcb", "*.adc"):
        pixels = np.fromfile(adc_path.with_suffix(".roi"), np.uint8)
        rows = np.loadtxt(adc_path, delimiter=",", usecols=_IFCB_COLUMNS_BY_PREFIX[adc_path.name[0]], ndmin=2)
        for width, height, start in rows.astype(int):
            if width and height:
                images.append(_limit_size(pixels[start : start + width * height].reshape(height, width)))
    return images


def read_small_flowcam_particles(data_directory: Path) -> list[Image]:
    """Return the unlabelled crops of a FlowCam run whose particles are a few pixels long."""
    run_directory = data_directory / "flowcam" / "morphocut-comics"
    run_config = build_run_config((str(run_directory.resolve()),), ModelSet(), Settings())
    images: list[Image] = []
    for _, batch in InProcessReader(run_config).iter_results():
        images += batch.crops
    return images


def sample_field_windows(data_directory: Path, windows_per_directory: int) -> list[Image]:
    """Return random windows of whole microscope fields, except empty ones, for their variety of real textures."""
    rng = np.random.default_rng(0)
    windows = []
    for directory_name in _FIELD_DIRECTORIES:
        paths = _list_files(data_directory / "slides" / directory_name, "*.jpg")
        fields = [_decode_grey(path.read_bytes()) for path in paths]
        for field_index in rng.integers(len(fields), size=windows_per_directory):
            field = fields[field_index]
            height, width = np.minimum(rng.uniform(*_WINDOW_SIDE_RANGE_PX) * rng.uniform(0.7, 1, 2), field.shape)
            top, left = (rng.random(2) * (np.array(field.shape) - (height, width))).astype(int)
            window = field[top : top + int(height), left : left + int(width)]
            if window.std() > _MIN_WINDOW_CONTRAST * window.mean():
                windows.append(np.ascontiguousarray(window))
    return windows


def _list_files(directory: Path, pattern: str) -> list[Path]:
    paths = sorted(path for path in directory.rglob(pattern) if path.is_file())
    if not paths:
        raise FileNotFoundError(f"{directory} contains no {pattern} file")
    return paths


def _decode_grey(content: bytes) -> Image:
    return np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE), np.uint8)


def _read_colour(path: Path) -> Image:
    return np.asarray(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), np.uint8)


def _read_inverted(directory: Path) -> list[Image]:
    greys = (to_grey(_read_colour(path)) for path in _list_files(directory, "*.png"))
    return [_limit_size((220 * np.exp(-grey.astype(np.float32) / 90)).astype(np.uint8)) for grey in greys]


def _crop_with_margin(plane: Image, left: int, top: int, width: int, height: int) -> Image:
    rows = slice(max(top - _GRAIN_MARGIN_PX, 0), top + height + _GRAIN_MARGIN_PX)
    columns = slice(max(left - _GRAIN_MARGIN_PX, 0), left + width + _GRAIN_MARGIN_PX)
    return plane[rows, columns].copy()


def _limit_size(image: Image) -> Image:
    scale = _MAX_SIDE_PX / max(image.shape[:2])
    if scale >= 1:
        return image
    return np.asarray(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)
