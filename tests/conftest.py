"""Pytest configuration, and fixtures that provide simulated FlowCam input."""

import gc
import itertools
import logging
import os
import shutil

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.helpers")

from tests.helpers import in_process_pipeline  # noqa: E402
from tests.helpers.simulated_flowcam import simulate_run  # noqa: E402

pytest_plugins = [
    "tests.helpers.input_fixtures",
    "tests.helpers.linear_models",
    "tests.helpers.phytolith_fixtures",
    "tests.helpers.review_fixtures",
    "tests.helpers.slide_fixtures",
    "tests.helpers.training_data_fixtures",
]

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# Which test is the first to need a kernel depends on the order of the tests and on the cache.
logging.getLogger("meltline_core.jit.notice").disabled = True


@pytest.fixture(autouse=True)
def prevent_pauses_in_paced_test(request):
    """Keep what earlier tests left in memory and on the disk from pausing a test that runs in real time.

    The emulated devices are threads of this process, so they send no readings during a full garbage collection, and a
    journal's commit can wait for the write-back of unrelated files.
    """
    if request.node.get_closest_marker("paced"):
        gc.collect()
        gc.freeze()
        os.sync()
        request.addfinalizer(gc.unfreeze)


@pytest.fixture
def record_run(tmp_path_factory):
    """Return a function that records its inputs into a new run file, without subprocesses, and returns the `Run`."""
    output_directory = tmp_path_factory.mktemp("runs")
    run_numbers = itertools.count()

    def record_inputs(inputs, **options):
        return in_process_pipeline.record_in_process(inputs, output_directory / f"{next(run_numbers)}.h5", **options)

    return record_inputs


@pytest.fixture(scope="session")
def flowcam_directories(tmp_path_factory):
    """Return the directories of one simulated sample, by output form. Tests must not modify them."""
    return {
        form: simulate_run(tmp_path_factory.mktemp(form) / "ice", form=form) for form in ("run", "frames", "export")
    }


@pytest.fixture
def run_directory(flowcam_directories, tmp_path):
    """Return a private copy of the sample as a `.lst` particle table with collages, which are images of many crops."""
    return shutil.copytree(flowcam_directories["run"], tmp_path / "runs" / "ice")


@pytest.fixture
def frame_directory(flowcam_directories, tmp_path):
    """Return a private copy of the sample as raw frames."""
    return shutil.copytree(flowcam_directories["frames"], tmp_path / "frames" / "ice")


@pytest.fixture
def export_directory(flowcam_directories, tmp_path):
    """Return a private copy of the sample as a data CSV with an image for each particle."""
    return shutil.copytree(flowcam_directories["export"], tmp_path / "exports" / "ice")


@pytest.fixture(scope="session")
def large_input_directory(tmp_path_factory):
    """Return a directory of three samples that takes long enough to process to be interrupted."""
    directory = tmp_path_factory.mktemp("tree") / "tree"
    simulate_run(directory / "listed", 500, particles_per_collage=10)
    simulate_run(directory / "raw", 1200, "frames", seed=1)
    (directory / "raw" / "cal_image_000001.tif").unlink()
    simulate_run(directory / "exported", 150, "export", seed=2)
    return directory


@pytest.fixture(scope="session")
def reference_run_path(large_input_directory):
    """Return the run file of `large_input_directory`, recorded without interruption."""
    return in_process_pipeline.record_in_process(
        large_input_directory, large_input_directory.with_name("undisturbed.h5"), model="icecore-sim"
    ).path
