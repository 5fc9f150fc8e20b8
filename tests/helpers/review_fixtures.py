"""Fixtures of recorded runs that a test can review."""

import shutil

import pytest

from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.simulator import simulate_slide
from tests.helpers import in_process_pipeline


@pytest.fixture(scope="session")
def runs_directory_and_scan(flowcam_directories, tmp_path_factory):
    """Return a directory with the run files `flow.h5` and `slide.h5`, and the slide's ground truth."""
    runs_directory = tmp_path_factory.mktemp("recorded")
    scan = simulate_slide(runs_directory / "in", (1536, 1024), "ndpi", SimulatedScanner(0.6, 3, 7), seed=4)
    in_process_pipeline.record_in_process(
        runs_directory / "in", runs_directory / "slide.h5", "pollen-detector", runs_directory / "in" / "samples.csv"
    )
    in_process_pipeline.record_in_process(flowcam_directories["run"], runs_directory / "flow.h5", "icecore-sim")
    return runs_directory, scan


@pytest.fixture
def flow_run_path(runs_directory_and_scan, tmp_path):
    """Return a private copy of the FlowCam run file."""
    return shutil.copy(runs_directory_and_scan[0] / "flow.h5", tmp_path / "run.h5")


@pytest.fixture
def slide_run_path(runs_directory_and_scan, tmp_path):
    """Return a private copy of the slide run file."""
    return shutil.copy(runs_directory_and_scan[0] / "slide.h5", tmp_path / "run.h5")
