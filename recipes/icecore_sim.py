"""Build `icecore-sim`, the classifier of the simulated FlowCam's seven classes. It needs no outside data."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import cv2

from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.training_config import ClassifierTrainingConfig, ModelMetadata
from meltline_simulators.flowcam.camera import FlowCamOptics
from meltline_simulators.flowcam.populations import ICE_CORE_POPULATIONS
from meltline_simulators.flowcam.training_images import simulate_training_images
from recipes.progress import ProgressPrinter

# Each seed has its own sprites. The demo, the docs and the tests use small seeds, so their particles are unseen too.
_TRAINING_SEEDS = range(1_000_000, 1_000_012)
_TEST_SEEDS = range(2_000_000, 2_000_008)
_IMAGES_PER_CLASS_AND_SEED = 80
_EPOCH_COUNT = 10

_METADATA = ModelMetadata(
    um_per_px=FlowCamOptics().um_per_px,
    density_g_cm3={population.class_name: population.density_g_cm3 for population in ICE_CORE_POPULATIONS},
    credit="meltline's wave-optics simulator",
    licence="no outside data",
    display_names={
        "camp": "Campanian tephra",
        "cont": "Contamination",
        "corylus": "Corylus avellana",
        "dust": "Mineral dust",
        "grim": "Grímsvötn tephra",
        "qrob": "Quercus robur",
        "qsub": "Quercus suber",
    },
    groups={"camp": "tephra", "grim": "tephra", "corylus": "pollen", "qrob": "pollen", "qsub": "pollen"},
)


def build_model(data_directory: Path, output_directory: Path) -> None:
    """Simulate images, then train, score and calibrate the model. `data_directory` is not read."""
    training_set = _simulate_dataset(_TRAINING_SEEDS)
    test_set = _simulate_dataset(_TEST_SEEDS)
    # The simulating processes import this module, and need no PyTorch.
    from meltline_models.training.classifiers.train import train_classifier

    config = ClassifierTrainingConfig("fast", _EPOCH_COUNT, use_pretrained=False, metadata=_METADATA)
    train_classifier(training_set, output_directory, config, ProgressPrinter(), test_set)


def _simulate_dataset(seeds: range) -> LabelledDataset:
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(initializer=_limit_threads) as pool:
        seed_directories = [Path(directory, str(seed)) for seed in seeds]
        list(pool.map(simulate_training_images, seed_directories, repeat(_IMAGES_PER_CLASS_AND_SEED), seeds))
        return read_labelled_dataset(seed_directories, print)


def _limit_threads() -> None:
    cv2.setNumThreads(1)
