"""Fixtures that provide a simulated sector: one scanned area of a phytolith slide, with all its focal planes."""

import numpy as np
import pytest

from meltline_core.simulation_marker import write_simulation_marker
from meltline_simulators.phytoliths.sectors import SimulatedSector
from tests.helpers import in_process_pipeline
from tests.helpers.phytolith_sectors import MICROSCOPE, SECTOR_PLANE_COUNT, build_3d_settings, write_planes


@pytest.fixture(scope="session")
def sector_and_planes():
    """Return a `SimulatedSector` and its rendered focal planes."""
    rng = np.random.default_rng(2)
    class_names = ("spheroid psilate", "elongate entire", "debris")
    sector = SimulatedSector.generate_random(rng, MICROSCOPE, 840, SECTOR_PLANE_COUNT, class_names)
    return sector, list(sector.render_planes(rng))


@pytest.fixture(scope="session")
def sector_directory_and_run(sector_and_planes, tmp_path_factory):
    """Return the directory of the sector's plane images, and the 3D run recorded from it."""
    _, planes = sector_and_planes
    directory = write_planes(tmp_path_factory.mktemp("stacked") / "sector", planes)
    write_simulation_marker(directory)
    run = in_process_pipeline.record_in_process(directory, directory.parent / "run.h5", **build_3d_settings())
    return directory, run
