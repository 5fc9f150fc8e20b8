"""Pytest marks that skip a test when real data or a program is absent."""

import shutil

import pytest

from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY, MICROFOSSIL_DATA_DIRECTORY, SLIDE_DATA_DIRECTORY

needs_real_tables = pytest.mark.skipif(
    not MICROFOSSIL_DATA_DIRECTORY.is_dir(), reason=f"the real tables are not in {MICROFOSSIL_DATA_DIRECTORY}"
)


def needs_program(program):
    """Return a mark that skips a test unless `program` is on the PATH."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


needs_real_slides = pytest.mark.skipif(
    not SLIDE_DATA_DIRECTORY.is_dir(), reason=f"the real slides are not in {SLIDE_DATA_DIRECTORY}"
)
needs_real_flowcam_data = pytest.mark.skipif(
    not FLOWCAM_DATA_DIRECTORY.is_dir(), reason=f"the real FlowCam files are not in {FLOWCAM_DATA_DIRECTORY}"
)
