"""A slide's windows are dispatched in groups that shrink towards its end."""

import numpy as np
import pytest
import tifffile

from tests.helpers.simulated_slides import PIXEL_SIZE_SETTINGS
from tests.helpers.stepped_slide_source import SteppedSlideSource


@pytest.mark.parametrize(
    ("worker_count", "expected_sizes"), [(1, [8, 8, 8, 6]), (2, [8, 8, 5, 3, 2, 2, 1, 1]), (16, [1] * 30)]
)
def test_group_sizes_follow_the_worker_count(tmp_path, worker_count, expected_sizes):
    source = SteppedSlideSource(tmp_path / "in", instrument=PIXEL_SIZE_SETTINGS, pipeline={"workers": worker_count})
    planes = np.full((2, 256, 30 * 1024), 200, np.uint8)
    tifffile.imwrite(source.input_directory / "slide.tif", planes, tile=(256, 256), compression="zlib")
    source.advance_clock(100)
    assert [len(work.windows) for work in source.work_groups] == expected_sizes
    assert len(set(source.windows)) == 30
