"""Tests of melted length, depth, transport delay, clock offset, signal detection and bench formulas.

An encoder measures the melted length by the position of a weight on the ice. In a reload the weight is lifted to add
ice, and in a knock it is bumped. The length is bridged, that is estimated, across both and across gaps in the readings.
The prepared length is the core's length after cutting.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meltline_calibration.bench_calibration import (
    compute_blank_statistics,
    compute_single_bead_mask,
    compute_water_volume_ml,
)
from meltline_calibration.clock_offset import ClockOffsetEstimator, convert_to_host_times_s, remove_backward_steps
from meltline_calibration.depth import compute_depths_m, fit_to_prepared_length
from meltline_calibration.melted_length import compute_melted_length
from meltline_calibration.signal_detection import is_count_elevated
from meltline_calibration.transport_delay import FlowSeries, compute_departure_times_s
from meltline_core.schema.ice_core import CuttingTable, IceCore
from meltline_simulators.melt_line.fluidics import PlugFlowTube
from meltline_simulators.melt_line.ice_core import ENCODER_COUNTS_PER_MM, SimulatedIceCore, SimulatedMeltHead

pytestmark = pytest.mark.unit


UNBOUNDED_ICE_PERIOD = np.array([[0, np.inf]])
"""One (start, end) period in seconds, so that ice is melting at all times."""


def simulate_encoder_log(ice, step_s=1.0):
    """Return the times, the encoder positions and the true melted lengths of a simulated melt."""
    head = SimulatedMeltHead(ice)
    rows = []
    while not head.is_finished:
        rows.append((len(rows) * step_s, head.read_encoder_counts() / ENCODER_COUNTS_PER_MM, head.melted_mm))
        head.advance_melt(step_s)
    return np.array(rows).T


@pytest.mark.parametrize("step_s", [0.2, 1, 4])
@pytest.mark.parametrize(("sign", "noise_mm"), [(1, 0), (-1, 0.3)])
@pytest.mark.parametrize("speed_mm_min", [15, 38, 70])
def test_melted_length_is_accurate_across_reloads_and_knocks(step_s, sign, noise_mm, speed_mm_min):
    times_s, positions_mm, expected_mm = simulate_encoder_log(
        SimulatedIceCore(stick_count=4, stick_length_mm=555, speed_mm_min=speed_mm_min), step_s
    )
    melted_length = compute_melted_length(
        times_s, sign * positions_mm + np.random.default_rng(0).normal(0, noise_mm, len(times_s)), UNBOUNDED_ICE_PERIOD
    )
    assert [disturbance.kind for disturbance in melted_length.disturbances].count("reload") == 3
    assert np.abs(fit_to_prepared_length(melted_length, expected_mm[-1]).melted_mm - expected_mm).max() < 5


def test_melted_length_is_extrapolated_during_reload():
    times_s, positions_mm, expected_mm = simulate_encoder_log(SimulatedIceCore())
    for row_count in range(30, 400, 7):
        assert compute_melted_length(times_s[:row_count], positions_mm[:row_count], UNBOUNDED_ICE_PERIOD).melted_mm[
            -1
        ] == pytest.approx(expected_mm[row_count - 1], abs=8)


@pytest.mark.parametrize(("missing_rows", "kind"), [(slice(20, 120), "gap"), (slice(150, 260), "reload")])
def test_melted_length_is_estimated_across_missing_readings(missing_rows, kind):
    times_s, positions_mm, expected_mm = np.delete(simulate_encoder_log(SimulatedIceCore()), missing_rows, axis=1)
    melted_length = compute_melted_length(times_s, positions_mm, UNBOUNDED_ICE_PERIOD)
    assert melted_length.disturbances[0].kind == kind and melted_length.melted_mm[-1] == pytest.approx(
        expected_mm[-1], abs=8
    )


def test_stall_and_time_outside_ice_periods_add_no_length():
    times_s = np.arange(1000.0)
    positions_mm = -0.6 * (times_s - np.clip(times_s - 400, 0, 300))
    melted_length = compute_melted_length(times_s, positions_mm, np.array([[100, 800], [900, np.inf]]))
    assert melted_length.melted_mm[-1] == pytest.approx(0.6 * (400 + 99)) and not melted_length.disturbances
    assert fit_to_prepared_length(melted_length, 1.05 * melted_length.melted_mm[-1] + 10) is None


def test_depth_includes_removed_ice():
    core = IceCore(top_m=10, cutting=CuttingTable(positions_mm=(0, 100), lengths_mm=(1, 50)))
    assert compute_depths_m(np.array([0, 99.9, 100]), core).tolist() == pytest.approx([10.001, 10.1009, 10.151])


@given(
    st.lists(st.tuples(st.sampled_from([0, 0.5, 1.7, 3]), st.sampled_from([0, 0.02, 0.05])), min_size=5, max_size=12)
)
def test_departure_times_match_plug_flow_simulation(flow_steps):
    flows_ml_min = np.repeat([(1.7, 0.02), (1.7, 0.02), *flow_steps], 300, axis=0)
    times_s = np.arange(len(flows_ml_min)) / 10
    main_tube = PlugFlowTube(0.6, np.zeros(1))
    branch_tube = PlugFlowTube(0.01, np.zeros(1))
    expected_s = []
    for time_s, (main_ml, branch_ml) in zip(times_s, flows_ml_min / 600, strict=True):
        expected_s += [*branch_tube.push_volume(branch_ml, main_tube.push_volume(main_ml, np.array([time_s])))]
    flow_path = [(0.6, FlowSeries(times_s, flows_ml_min[:, 0])), (0.01, FlowSeries(times_s, flows_ml_min[:, 1]))]
    errors_s = np.abs(compute_departure_times_s(times_s + 0.05, flow_path) - expected_s)
    assert np.isnan(errors_s[flows_ml_min[:, 1] == 0]).all()
    # A volume element that spans a flow stop mixes two departure times.
    assert np.nanquantile(errors_s, 0.97) < 0.7


def test_clock_offset_is_estimated_despite_delays_and_clock_steps():
    rng = np.random.default_rng(0)
    host_times_s = np.arange(900.0)
    device_times_s = host_times_s * 1.0001 + 28_890
    device_times_s[300:] -= 100
    device_times_s[600:] += 3600
    delays_s = rng.exponential(0.3, 900)
    delays_s[rng.random(900) < 0.02] += 20
    delays_s[400:550] += 30  # The instrument's computer is busy.
    estimator = ClockOffsetEstimator()
    offsets_s = np.empty(900)
    for index, arrival_time_s in enumerate(host_times_s + delays_s):
        estimator.update_offset(device_times_s[index : index + 1], arrival_time_s)
        offsets_s[index] = estimator.offset_s
    assert np.quantile(np.abs(device_times_s - offsets_s - host_times_s), 0.98) < 0.2
    sequence_indices = np.arange(900)
    measurements = np.stack([sequence_indices, offsets_s, device_times_s - offsets_s], axis=1)[[20, 290, 310, 590, 620]]
    assert np.abs(convert_to_host_times_s(sequence_indices, device_times_s, measurements) - host_times_s).max() < 0.3


def test_backward_step_is_replaced_by_median_interval():
    assert remove_backward_steps(np.array([5.0, 6, 7, 2, 3])).tolist() == [5, 6, 7, 8, 9]


def test_background_counts_rarely_test_as_elevated():
    rng = np.random.default_rng(0)
    for rate in (0.01, 1, 100):
        false_alarm_count = sum(
            is_count_elevated(rng.poisson(10 * rate), 10, rng.poisson(600 * rate), 600, 1, 0.01) for _ in range(3000)
        )
        assert false_alarm_count < 45
    assert is_count_elevated(4, 10, 0, 600, 2, 1e-6)
    assert not is_count_elevated(3, 10, 0, 600, 2, 1e-6)


def test_single_bead_mask_excludes_specks_and_clumps():
    rng = np.random.default_rng(0)
    diameters = np.concatenate([rng.normal(40, 1, 200), rng.normal(56, 2, 30), rng.lognormal(1.5, 0.4, 2000)])
    assert np.median(diameters[compute_single_bead_mask(diameters)]) == pytest.approx(40, abs=0.2)


def test_water_volume_matches_z_factor_of_iso_8655():
    assert compute_water_volume_ml(1, 20) == pytest.approx(1.0029, abs=2e-4)


def test_detection_limit_is_median_plus_three_standard_deviations():
    assert compute_blank_statistics([1, 2, 3]).level.detection_limit == 5


@pytest.mark.parametrize("stuck_s", [20, 60, 240])
def test_encoder_weight_that_sticks_and_then_drops_loses_no_length(stuck_s):
    times_s = np.arange(1000.0)
    melted_length = compute_melted_length(
        times_s, -0.6 * np.where((times_s > 400) & (times_s < 400 + stuck_s), 400, times_s), UNBOUNDED_ICE_PERIOD
    )
    assert [disturbance.kind for disturbance in melted_length.disturbances] == ["knock"]
    assert np.abs(melted_length.melted_mm - 0.6 * times_s).max() < 0.5
