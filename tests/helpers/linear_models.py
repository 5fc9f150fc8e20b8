"""Fit small linear classifiers whose classes are size ranges, so that no test depends on particular weights."""

import numpy as np
import pandas as pd
import pytest

from meltline_core.crop_buffer import CropBuffer
from meltline_core.schema.particle_columns import build_feature_matrix
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.fit import LinearFitConfig, fit_linear_classifier
from meltline_models.classification.training_config import ModelMetadata
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.manifest import EncoderModel
from tests.helpers.in_process_pipeline import record_in_process


def fit_size_model(run, output_directory, classes, is_simulated=False, **metadata):
    """Fit a model that divides the particles of `run` into equal `classes` by area, and return its directory."""
    particles = run.particles[run.particles.crop_channels > 0].head(150)
    encoder_model = EncoderModel.open("particle-encoder")
    crops = CropBuffer.from_images(run.crops(particles.particle_id))
    examples = LabelledEmbeddings(
        embeddings=Encoder(encoder_model.directory, encoder_model.spec, "cpu")(crops),
        labels=np.argsort(np.argsort(crops.byte_counts)) * len(classes) // len(crops),
        classes=tuple(classes),
        features=build_feature_matrix(particles),
        is_simulated=is_simulated,
        has_selection_bias=False,
    )
    config = LinearFitConfig(ModelMetadata(**metadata))
    fit_linear_classifier(examples, encoder_model.spec, encoder_model.directory, output_directory, config)
    return output_directory


@pytest.fixture(scope="session")
def size_models(flowcam_directories, tmp_path_factory):
    """Return the directories of two models with different classes, by name."""
    directory = tmp_path_factory.mktemp("size_models")
    run = record_in_process(flowcam_directories["run"], directory / "run.h5")
    return {
        "two": fit_size_model(run, directory / "two", ["small", "large"]),
        "three": fit_size_model(run, directory / "three", ["fine", "medium", "large"]),
    }


def assert_same_labels(run, expected_run):
    """Assert that both runs have the same particles, with the same output of their current models."""
    column_names = ["particle_id", "class_name", "score", "novelty"]
    pd.testing.assert_frame_equal(run.particles[column_names], expected_run.particles[column_names])
    pd.testing.assert_frame_equal(run.probabilities, expected_run.probabilities)
