"""Training removes the checkpoint directories that it created, and no other directory."""

import cv2
import numpy as np
import pytest

from meltline.training_data.annotations import read_annotated_fields
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.settings.pipeline import Settings
from meltline_core.types import ignore_progress
from meltline_models.classification.training_config import ClassifierTrainingConfig

pytest.importorskip("torch", reason="training needs the 'train' extra")

from meltline_models.training.classifiers.train import train_classifier
from meltline_models.training.detectors.train import train_detector
from meltline_models.training.detectors.training_config import DetectorTrainingConfig

pytestmark = pytest.mark.slow


def write_disc_image(path, seed, radius_px):
    image = np.random.default_rng(seed).integers(190, 210, (96, 96), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), cv2.circle(image, (48, 48), radius_px, 60, -1))


def read_tree(directory):
    """Return the content of each file below `directory` by path, and None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def interrupt_training(*_):
    raise KeyboardInterrupt


def test_classifier_training_keeps_input_named_after_the_output(tmp_path):
    data_directory = tmp_path / "diatoms.training"
    for index in range(24):
        write_disc_image(data_directory / ("small", "large")[index % 2] / f"{index}.png", index, (15, 30)[index % 2])
    expected_files = read_tree(data_directory)
    dataset = read_labelled_dataset(data_directory)
    with pytest.raises(KeyboardInterrupt):
        train_classifier(
            dataset,
            tmp_path / "diatoms",
            ClassifierTrainingConfig("fast", 1, use_pretrained=False, seed=1),
            interrupt_training,
        )
    train_classifier(
        dataset, tmp_path / "diatoms", ClassifierTrainingConfig("fast", 1, use_pretrained=False), ignore_progress
    )
    assert read_tree(data_directory) == expected_files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["diatoms", "diatoms.training"]


def test_detector_training_keeps_input_named_after_the_output(tmp_path):
    data_directory = tmp_path / "grains.training"
    for index in range(3):
        write_disc_image(data_directory / f"{index}.png", index, 18)
        (data_directory / f"{index}.txt").write_text("0 0.5 0.5 0.375 0.375")
    cv2.imwrite(str(data_directory / "1.png"), np.full((96, 128), 200, np.uint8))
    cv2.imwrite(str(data_directory / "2.png"), np.full((128, 96), 200, np.uint8))
    unrelated_directory = tmp_path / "grains.checkpoint-0123456789abcdef"
    unrelated_directory.mkdir()
    expected_files = read_tree(data_directory)
    config = DetectorTrainingConfig(step_count=0, use_pretrained=False)
    train_detector(
        read_annotated_fields(data_directory, Settings()), tmp_path / "grains", config, None, ignore_progress
    )
    assert read_tree(data_directory) == expected_files
    assert sorted(tmp_path.iterdir()) == [tmp_path / "grains", unrelated_directory, data_directory]
