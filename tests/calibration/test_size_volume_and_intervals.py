"""Tests of fringe correction, imaged volume and Poisson intervals against reference values.

The fringe is the diffraction halo, which makes a particle appear larger. Calibration frames record the background; they
use frame numbers, but add no imaged volume.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltline_calibration.particle_features import add_fringe_px, subtract_fringe_px
from meltline_calibration.statistics.confidence_intervals import compute_gamma_intervals
from meltline_calibration.volume import ImagedFrameCounter, compute_frame_volume_ml, count_imaged_frames

pytestmark = pytest.mark.unit


def test_fringe_correction_removes_at_most_half_of_length():
    assert subtract_fringe_px(np.array([20.0, 9.0, 6.0, 1.0]), 4.5).tolist() == [15.5, 4.5, 3.0, 1.0]


@given(st.floats(1, 500))
def test_add_fringe_is_inverse_of_subtract_fringe(length_px):
    assert subtract_fringe_px(np.array(add_fringe_px(length_px, 4.5)), 4.5) == pytest.approx(length_px)


def test_frame_volume_matches_vendor_value():
    assert 889 * compute_frame_volume_ml((1, 1, 1278, 958), 0.5544, 100, 0.8677) == pytest.approx(0.02903, rel=1e-3)


def test_empty_frames_count_and_calibration_frames_do_not():
    frames = np.array([32, 33, 40, 80, 81])
    calibrations = np.array([1, 1, 1, 2, 2])
    assert count_imaged_frames(frames, calibrations, 31).tolist() == [1, 1, 7, 9, 1]
    counter = ImagedFrameCounter()
    for batch in (slice(3, 5), slice(0, 3)):
        counter.add_frames(frames[batch], calibrations[batch])
    assert counter.count_frames(31) == 19


@pytest.mark.parametrize(("count", "expected"), [(0, (0, 3.689)), (1, (0.0253, 5.572)), (10, (4.795, 18.39))])
def test_equal_weights_give_the_exact_poisson_interval(count, expected):
    assert compute_gamma_intervals(count, count, 1) == pytest.approx(expected, rel=2e-3)
