"""Load the labelled real images of the few-shot benchmark.

No shipped model is trained or tuned on the test tasks. Designs are compared on the development tasks.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from benchmarks.inputs import FLOWCAM_DATA_DIRECTORY, LABELLED_DATA_DIRECTORY
from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.in_process import InProcessReader
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.schema.particle_columns import FEATURE_COLUMNS, build_feature_matrix
from meltline_core.settings.pipeline import Settings
from meltline_imaging.decode import decode_specimen
from meltline_models.classification.dataset import LabelledDataset, compute_digests
from meltline_models.model_set import ModelSet

DATA_DIRECTORY = FLOWCAM_DATA_DIRECTORY.parent
_MIN_STATION40_CLASS_SIZE = 20


def load_vickot() -> LabelledDataset:
    """Return the three classes of a protist culture, with the measurements of the runs that they are from."""
    directory = FLOWCAM_DATA_DIRECTORY / "vickot-vs4.19-runs"
    dataset = read_labelled_dataset(directory / "classes.zip")
    run_directories = tuple(str(path.parent) for path in sorted(directory.glob("*/*.lst")))
    features_by_digest = {}
    for _, batch in InProcessReader(build_run_config(run_directories, ModelSet(), Settings())).iter_results():
        rows = batch.particles
        if not len(rows):
            continue
        digests = compute_digests(list(batch.crops))
        features_by_digest.update(zip(digests.tolist(), build_feature_matrix(rows), strict=True))
    return replace(dataset, features=np.array([features_by_digest[digest] for digest in dataset.digests.tolist()]))


def load_station40() -> LabelledDataset:
    """Return the identified classes of a lake sample that have enough particles: four of plankton, and detritus."""
    dataset = read_labelled_dataset(FLOWCAM_DATA_DIRECTORY / "station40-vs4.0-run", excluded_classes=["Unidentified"])
    dataset = dataset.select_rows(np.bincount(dataset.labels)[dataset.labels] >= _MIN_STATION40_CLASS_SIZE)
    present_labels, labels = np.unique(dataset.labels, return_inverse=True)
    return replace(dataset, labels=labels, classes=tuple(dataset.classes[label] for label in present_labels))


def load_shoji() -> LabelledDataset:
    """Return volcanic ash grains in four shape classes."""
    return read_labelled_dataset(FLOWCAM_DATA_DIRECTORY / "shoji-volcanic-ash" / "ash.zip")


def load_polen23e() -> LabelledDataset:
    """Return pollen grains of 23 taxa."""
    return read_labelled_dataset(DATA_DIRECTORY / "slides" / "polen23e")


def load_diez_pastor() -> LabelledDataset:
    """Return phytoliths of eight morphotypes."""
    return read_labelled_dataset(DATA_DIRECTORY / "microfossils" / "diez-pastor-crops")


def load_lifewatch() -> LabelledDataset:
    """Return marine FlowCam images."""
    return read_labelled_dataset(LABELLED_DATA_DIRECTORY)


def load_pollen13k() -> LabelledDataset:
    """Return stained airborne pollen and debris in four classes."""
    paths = sorted((DATA_DIRECTORY / "slides" / "pollen13k").glob("*/train_OBJ/*"))
    return _read_images(paths, [path.parents[1].name for path in paths])


def load_durand() -> LabelledDataset:
    """Return dark-field pollen in four classes."""
    return read_labelled_dataset(DATA_DIRECTORY / "slides" / "durand-labelled")


def load_emds5() -> LabelledDataset:
    """Return micrographs of aquatic micro-organisms, whose file names give the class."""
    paths = sorted((DATA_DIRECTORY / "microfossils" / "emds5" / "EMDS5-Original").glob("*.png"))
    return _read_images(paths, [path.stem.split("-")[1] for path in paths])


def convert_to_grey(dataset: LabelledDataset) -> LabelledDataset:
    """Return `dataset` without colour."""
    images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image for image in dataset.images]
    return replace(dataset, images=images)


def _read_images(paths: list[Path], class_names: list[str]) -> LabelledDataset:
    classes, labels = np.unique(class_names, return_inverse=True)
    return LabelledDataset(
        images=[decode_specimen(path.read_bytes()) for path in paths],
        labels=labels,
        classes=tuple(classes.tolist()),
        features=np.full((len(paths), len(FEATURE_COLUMNS)), np.nan, np.float32),
        run_names=np.full(len(paths), ""),
        um_per_px=np.full(len(paths), np.nan),
        is_simulated=False,
    )


TEST_TASKS: dict[str, Callable[[], LabelledDataset]] = {
    "VickoT protists": load_vickot,
    "Station40": load_station40,
    "Shoji ash": load_shoji,
    "POLEN23E": load_polen23e,
    "Díez-Pastor phytoliths": load_diez_pastor,
}
DEVELOPMENT_TASKS: dict[str, Callable[[], LabelledDataset]] = {
    "LifeWatch": load_lifewatch,
    "Pollen13K": load_pollen13k,
    "Durand pollen": load_durand,
    "EMDS-5": load_emds5,
}
