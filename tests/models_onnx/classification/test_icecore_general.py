"""The shipped `icecore-general` names rendered particles, and labels no real run until it is calibrated."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.preflight import check_model_applicable
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.errors import InputError, ModelError
from meltline_core.settings.pipeline import Settings
from meltline_models.classification.calibration import MIN_HELD_OUT_PER_CLASS, create_calibrated_copy
from meltline_models.classification.evaluation import evaluate_classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.encoding.manifest import EncoderModel
from meltline_models.model_directory import SHIPPED_MODELS_DIRECTORY
from meltline_models.model_set import ModelSet
from meltline_simulators import optics


@pytest.fixture(scope="module")
def model():
    return ClassifierModel.open("icecore-general")


@pytest.fixture(scope="module")
def image_directory(model, tmp_path_factory):
    """Return rendered images of each class. They have no simulation marker, so they count as real."""
    directory = tmp_path_factory.mktemp("rendered")
    rng = np.random.default_rng(5)
    for kind in model.manifest.classes:
        (directory / kind).mkdir()
        for index in range(max(MIN_HELD_OUT_PER_CLASS, 12)):
            particle = optics.create_particle(kind, optics.sample_diameter_um(kind, rng), rng)
            crop = optics.capture_crop(optics.render_particle(particle, optics.Microscope()), rng)
            cv2.imwrite(str(directory / kind / f"{index}.png"), crop)
    return directory


def test_model_names_most_rendered_particles(model, image_directory):
    assert evaluate_classifier(model, read_labelled_dataset(image_directory)).accuracy > 0.8


def test_model_is_built_on_the_shipped_encoder(model):
    assert model.manifest.linear.encoder.sha256 == EncoderModel.open("particle-encoder").sha256


def test_model_refuses_real_data_until_it_is_calibrated_on_some(model, image_directory, tmp_path):
    def get_refusal(classifier):
        run_config = build_run_config((str(image_directory),), ModelSet(classifier), Settings())
        return run_config.model.real_data_refusal

    with pytest.raises(ModelError, match="icecore-general scored too low on other labs' real images"):
        check_model_applicable(model, image_directory)
    assert "scored too low" in get_refusal(model)

    calibrated = create_calibrated_copy(model, read_labelled_dataset(image_directory), tmp_path / "calibrated", 0.98)

    check_model_applicable(calibrated, image_directory)
    assert not get_refusal(calibrated)


def test_calibration_is_refused_if_the_model_names_the_images_wrongly(model, image_directory, tmp_path):
    dataset = read_labelled_dataset(image_directory)
    mislabelled = replace(dataset, labels=(dataset.labels + 1) % len(dataset.classes))
    with pytest.raises(InputError, match="it needs 80% to label real runs"):
        create_calibrated_copy(model, mislabelled, tmp_path / "calibrated", 0.98)
    assert not list(tmp_path.iterdir())


def test_shipped_models_together_are_under_60_mb():
    assert sum(path.stat().st_size for path in SHIPPED_MODELS_DIRECTORY.glob("*/*")) < 60e6
