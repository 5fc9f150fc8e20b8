"""Fixtures for tests that add, rename and overwrite input files."""

import pytest

from tests.helpers.traceable_inputs import InputRunFactory


@pytest.fixture
def run_factory():
    """Return a factory of FlowCam runs whose particles can be traced into the run file."""
    return InputRunFactory()


@pytest.fixture
def input_directory(tmp_path):
    """Return an empty directory that stands for the instrument's network share."""
    (tmp_path / "share").mkdir()
    return tmp_path / "share"


@pytest.fixture
def output_path(tmp_path):
    """Return the path of a run file that does not exist yet."""
    return tmp_path / "run.h5"
