"""Fixtures that provide simulated training data."""

import pytest

from meltline_simulators.flowcam.training_images import simulate_training_images


@pytest.fixture(scope="session")
def labelled_directory(tmp_path_factory):
    """Return a directory with 60 simulated images in a subdirectory for each class."""
    directory = tmp_path_factory.mktemp("labelled")
    simulate_training_images(directory, 60, seed=77)
    return directory
