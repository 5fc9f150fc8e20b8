"""Property-based tests of the invariants of intervals, frame counts, depths, box matching and flags."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2

from meltline_calibration.clock_offset import remove_backward_steps
from meltline_calibration.depth import (
    compute_bin_indices,
    compute_break_ranges_m,
    compute_depths_m,
    fit_to_prepared_length,
)
from meltline_calibration.melted_length import MeltedLength
from meltline_calibration.statistics.confidence_intervals import compute_gamma_intervals, compute_jeffreys_intervals
from meltline_calibration.statistics.marker_concentration import compute_marker_ratio_interval
from meltline_calibration.volume import ImagedFrameCounter, count_imaged_frames
from meltline_core.schema.ice_core import CuttingTable, IceCore
from meltline_imaging.boxes import compute_iou_matrix, match_boxes
from meltline_imaging.nms import find_suppressor_indices
from meltline_results.aggregation.flags import FLAG_INPUT_COLUMNS, compute_flags

pytestmark = pytest.mark.unit


BOXES = st.lists(st.tuples(*[st.integers(0, 20)] * 2, *[st.integers(1, 15)] * 2), max_size=8).map(
    lambda rows: np.array([(x, y, x + width, y + height) for x, y, width, height in rows], float).reshape(-1, 4)
)
"""Generates up to 8 boxes as an array of (left, top, right, bottom) rows."""


@given(st.integers(0, 100_000), st.floats(0.001, 1000))
def test_equal_weights_give_the_exact_poisson_interval(count, weight):
    expected = [chi2.ppf(0.025, 2 * count) / 2 if count else 0, chi2.ppf(0.975, 2 * count + 2) / 2]
    assert np.divide(compute_gamma_intervals(count * weight, count * weight**2, weight), weight) == pytest.approx(
        expected
    )


@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=20))
def test_gamma_interval_contains_weighted_sum(weights):
    low, high = compute_gamma_intervals(sum(weights), np.square(weights).sum(), max(weights))
    assert 0 <= low < sum(weights) < high


@given(st.integers(0, 5000), st.integers(1, 5000), st.floats(0, 0.4))
def test_fraction_and_marker_ratio_intervals_contain_their_estimates(grain_count, marker_count, dose_error):
    fraction = np.array(grain_count / (grain_count + marker_count))
    low, high = compute_jeffreys_intervals(fraction, np.array(grain_count + marker_count))
    assert 0 <= low <= fraction < high <= 1
    low, high = compute_marker_ratio_interval(grain_count, marker_count, dose_error)
    exact_dose_low, exact_dose_high = compute_marker_ratio_interval(grain_count, marker_count, 0)
    assert 0 <= low <= exact_dose_low <= grain_count / marker_count < exact_dose_high <= high < np.inf


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=5), min_size=1, max_size=4), st.integers(1, 6))
def test_frame_count_is_independent_of_batch_size(gaps_by_calibration, batch_size):
    gaps = []
    for first_gap, *later_gaps in gaps_by_calibration:
        gaps += [first_gap + 31, *later_gaps]  # Each calibration uses 31 frame numbers.
    calibrations = np.array([number for number, group in enumerate(gaps_by_calibration, 1) for _ in group])
    frames = np.cumsum(gaps)
    counter = ImagedFrameCounter()
    for start in range(0, len(frames), batch_size):
        counter.add_frames(frames[start : start + batch_size], calibrations[start : start + batch_size])
    assert (
        counter.count_frames(31)
        == count_imaged_frames(frames, calibrations, 31).sum()
        == sum(map(sum, gaps_by_calibration))
    )


@given(st.floats(0, 3500), st.lists(st.tuples(st.integers(0, 1000), st.floats(0, 200)), max_size=6))
def test_depth_increases_and_skips_exactly_the_removed_ice(top_m, breaks):
    positions_mm, lengths_mm = np.array(sorted(breaks)).reshape(-1, 2).T.tolist()
    core = IceCore(top_m=top_m, cutting=CuttingTable(positions_mm=positions_mm, lengths_mm=lengths_mm))
    depths_m = compute_depths_m(np.arange(0, 1000.5, 0.5), core)
    assert (np.diff(depths_m) > 0.000499).all() and depths_m[-1] == pytest.approx(top_m + 1 + sum(lengths_mm) / 1e3)
    assert not any(
        ((depths_m > top + 1e-9) & (depths_m < bottom - 1e-9)).any() for top, bottom in compute_break_ranges_m(core)
    )


@given(st.integers(0, 3_500_000), st.sampled_from([0.001, 0.005, 0.01, 0.025, 0.05, 0.55]))
def test_depth_on_bin_edge_belongs_to_deeper_bin(bin_index, bin_m):
    depths_m = round(bin_index * bin_m, 3) + np.array([-1e-5, 0, bin_m / 2])
    assert compute_bin_indices(depths_m, bin_m).tolist() == [bin_index - 1, bin_index, bin_index]


@given(st.lists(st.floats(0.1, 50), min_size=2, max_size=30), st.floats(-0.009, 0.009))
def test_fitted_length_is_monotonic_and_ends_at_prepared_length(steps_mm, error):
    melt = MeltedLength(np.arange(len(steps_mm)), np.cumsum(steps_mm), ())
    prepared_mm = sum(steps_mm) * (1 + error)
    melted_mm = fit_to_prepared_length(melt, prepared_mm).melted_mm
    assert (np.diff(melted_mm) > 0).all() and melted_mm[-1] == pytest.approx(prepared_mm)
    assert fit_to_prepared_length(melt, 1.1 * prepared_mm + 20) is None


@given(st.lists(st.integers(-3600, 60), max_size=12))
def test_corrected_times_are_monotonic_and_keep_positive_intervals(steps_s):
    steps_s = np.array(steps_s, float)
    corrected_steps_s = np.diff(remove_backward_steps(1e9 + np.cumsum([0.0, *steps_s])))
    assert (corrected_steps_s >= 0).all() and (corrected_steps_s == steps_s)[steps_s >= 0].all()


@given(BOXES, st.floats(0.1, 0.9), st.randoms(use_true_random=False))
def test_suppression_is_order_independent_and_idempotent(boxes, min_iou, random):
    scores = np.sin(np.arange(len(boxes)))
    order = np.array(random.sample(range(len(boxes)), len(boxes)), int)
    kept_indices = np.unique(find_suppressor_indices(boxes, scores, min_iou))
    assert (
        sorted(order[np.unique(find_suppressor_indices(boxes[order], scores[order], min_iou))]) == kept_indices.tolist()
    )
    assert find_suppressor_indices(boxes[kept_indices], scores[kept_indices], min_iou).tolist() == list(
        range(len(kept_indices))
    )


@given(BOXES, BOXES, st.floats(0.1, 0.9))
def test_box_matching_is_one_to_one_and_maximal(boxes, true_boxes, min_iou):
    match_indices = match_boxes(boxes, np.sin(np.arange(len(boxes))), true_boxes, min_iou)
    ious = compute_iou_matrix(boxes, true_boxes)
    matched_indices = match_indices[match_indices >= 0]
    assert (
        len(set(matched_indices)) == len(matched_indices)
        and (ious[match_indices >= 0, matched_indices] >= min_iou).all()
    )
    assert (np.delete(ious[match_indices < 0], matched_indices, axis=1) < min_iou).all()


@given(st.lists(st.lists(st.integers(1, 30), max_size=5), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_stuck_particle_counts_once_in_any_row_order(gaps_by_position, random):
    observations = [
        (frame, 50.0 * position_index, repeat_index)
        for position_index, gaps in enumerate(gaps_by_position)
        for repeat_index, frame in enumerate(np.cumsum([0, *gaps]))
    ]
    frames, x_px, repeat_indices = np.array(random.sample(observations, len(observations))).T
    rows = dict.fromkeys(FLAG_INPUT_COLUMNS, np.full(len(observations), 9.0))
    rows |= {"frame": frames, "x_px": x_px, "is_cut": frames < 0}
    is_stuck_position = np.array([len(gaps) >= 2 for gaps in gaps_by_position])[(x_px // 50).astype(int)]
    assert (compute_flags(rows, None)["stuck"] == (is_stuck_position & (repeat_indices > 0))).all()
