"""Fixtures that provide one simulated slide in each file format."""

import shutil
from functools import cache, partial

import pytest

from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from tests.helpers.simulated_slides import DETECTOR_NAME, SLIDE_PLANE_COUNT, SLIDE_SIZE_PX, TILE_PX, UM_PER_PX


@pytest.fixture(scope="session")
def get_simulated_slide(tmp_path_factory):
    """Return a function that writes the slide once for each `form`, and returns its directory and its scan."""

    @cache
    def write_slide(form):
        directory = tmp_path_factory.mktemp("slides") / form
        scanner = SimulatedScanner(UM_PER_PX, SLIDE_PLANE_COUNT, 7)
        return directory, simulate_slide(directory, SLIDE_SIZE_PX, form, scanner, tile_px=TILE_PX)

    return write_slide


@pytest.fixture
def scan(get_simulated_slide):
    """Return the slide's focal planes and true grains."""
    return get_simulated_slide("ndpi")[1]


@pytest.fixture
def copy_slide(get_simulated_slide, tmp_path):
    """Return a function that copies the slide in a given `form` into the test's directory."""
    return lambda form: shutil.copytree(get_simulated_slide(form)[0], tmp_path / form)


@pytest.fixture
def record_with_detector(record_run):
    """Return `record_run` with the shipped pollen detector as its model."""
    return partial(record_run, model=DETECTOR_NAME)
