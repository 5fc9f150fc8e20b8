"""Water with an unknown flow contributes no volume, and flags cover all water that was in the tubes.

Each test melts ice on a `SteppedLine`, a melt line on a simulated clock, and compares its depth bins with the ground
truth. A bin has the flag `gap` if a flow or the position was not recorded, and `stop` if a flow stopped or a valve
diverted the water. An undisturbed bin of 10 mm has 32 frames.
"""

import numpy as np
import pytest

from meltline_results.melt_line.summary import list_line_notes
from tests.helpers.stepped_line import FIXED_DELAY_SETTINGS, SteppedLine, find_incorrect_bins

PUMP_FLOW_TUBES = {"flowcam": [{"volume_ml": 1.45, "flow": "main"}], "outflow": [{"volume_ml": 3, "flow": "main"}]}
"""Tubes whose delays are computed from the main pump's reported flow instead of the flow meter's."""


def start_melt(directory, **settings):
    """Return a new `SteppedLine` that has been told to enter the state `sample`, in which ice melts."""
    line = SteppedLine(directory, **settings)
    line.state_machine.request_state("sample")
    return line


def finish_melt(line, melted_mm=200):
    """Melt to `melted_mm`, stop the line, and return its 10 mm bins, keyed by their top in mm."""
    line.advance_to_melted_length(melted_mm)
    line.state_machine.request_state("idle")
    line.advance_until(lambda: line.state == "idle")
    return line.compute_bins(line.stop_loop())


def assert_complete_and_unflagged(bins, expected_bin_count):
    assert len(bins) == expected_bin_count
    for depth_bin in bins.values():
        assert depth_bin.flags == set()
        assert depth_bin.frame_count == pytest.approx(32, abs=2)


def test_undisturbed_melt_has_all_frames_and_no_flags(tmp_path):
    bins = finish_melt(start_melt(tmp_path))
    assert_complete_and_unflagged(bins, expected_bin_count=20)
    assert max(depth_bin.depth_error_mm for depth_bin in bins.values()) < 0.5


@pytest.mark.parametrize("settings", [{}, FIXED_DELAY_SETTINGS], ids=["metered", "fixed delays"])
def test_water_in_tubes_during_crash_has_no_volume(tmp_path, settings):
    line = start_melt(tmp_path, **settings)
    line.advance_to_melted_length(100)
    line.kill_loop()
    line.advance_clock(40)
    line.start_loop()
    line.state_machine.resume_pumps()
    bins = finish_melt(line)
    # The tubes hold 32 mm of ice, and 25 mm more melt during the crash.
    assert [bins[top_mm].frame_count for top_mm in range(70, 120, 10)] == [0] * 5
    assert [top_mm for top_mm, depth_bin in bins.items() if "gap" in depth_bin.flags] == list(range(60, 130, 10))
    assert not find_incorrect_bins(bins)


def test_unmeasured_flow_change_gives_no_incorrect_depth(tmp_path):
    line = start_melt(tmp_path)
    line.advance_to_melted_length(72)
    line.meter.is_plugged = False
    line.state_machine.set_flow("main", 0.8)
    line.advance_clock(60)
    line.meter.is_plugged = True
    bins = finish_melt(line)
    assert max(depth_bin.depth_error_mm for depth_bin in bins.values()) < 1
    assert (bins[60].frame_count, bins[60].flags) == (0, {"gap"})
    # Water that had already entered the camera's branch does not depend on the meter.
    assert (bins[40].frame_count, bins[40].flags) == (32, set())


def test_summary_names_unrecorded_flow(tmp_path):
    line = start_melt(tmp_path)
    line.advance_clock(30)
    line.meter.is_plugged = False
    line.advance_clock(60)
    line.meter.is_plugged = True
    line.advance_clock(30)
    (note,) = list_line_notes(line.stop_loop(should_drain=False))
    assert note.startswith("meter.flow_ml_min was not recorded for 61 s of melting")


def test_meter_unplugged_at_start_flags_initial_ice(tmp_path):
    line = SteppedLine(tmp_path, unplugged=["meter"])
    line.state_machine.request_state("sample")
    line.advance_to_melted_length(35)
    line.meter.is_plugged = True
    bins = finish_melt(line, 80)
    assert [top_mm for top_mm, depth_bin in bins.items() if depth_bin.flags] == [0, 10, 20, 30]


def test_ice_melted_before_pumps_start_is_flagged(tmp_path):
    line = start_melt(tmp_path)
    line.state_machine.halt_pumps()
    line.advance_to_melted_length(28)
    line.state_machine.resume_pumps()
    bins = finish_melt(line, 80)
    assert {top_mm: depth_bin.flags for top_mm, depth_bin in bins.items() if depth_bin.flags} == {
        0: {"stop"},
        10: {"stop"},
        20: {"stop"},
    }


def test_fixed_delay_pauses_while_pumps_are_stopped(tmp_path):
    line = start_melt(tmp_path, **FIXED_DELAY_SETTINGS)
    line.advance_to_melted_length(100)
    line.state_machine.halt_pumps()
    line.advance_clock(40)
    line.state_machine.resume_pumps()
    bins = finish_melt(line)
    assert [top_mm for top_mm, depth_bin in bins.items() if "stop" in depth_bin.flags] == list(range(60, 130, 10))
    assert sum(depth_bin.false_frame_count for depth_bin in bins.values()) < 4
    assert bins[80].frame_count == 32
    assert bins[80].depth_error_mm < 1


def test_syringe_refill_with_fixed_delay_is_flagged_and_keeps_volume(tmp_path):
    line = start_melt(tmp_path, **FIXED_DELAY_SETTINGS)
    line.advance_to_melted_length(100)
    line.state_machine.set_flow("branch", 0)
    line.advance_clock(7)
    line.state_machine.set_flow("branch", 0.02)
    bins = finish_melt(line)
    assert (bins[80].frame_count, bins[80].flags) == (32, {"stop"})
    assert not find_incorrect_bins(bins)


def test_summary_explains_unknown_fixed_delay(tmp_path):
    line = start_melt(tmp_path, **FIXED_DELAY_SETTINGS)
    line.advance_clock(30)
    line.state_machine.set_flow("branch", 0)
    line.advance_clock(60)
    line.state_machine.set_flow("branch", 0.02)
    line.advance_clock(30)
    (note,) = list_line_notes(line.stop_loop(should_drain=False))
    assert "unknown flow for 60 s" in note
    assert "branch.flow_ml_min, main.flow_ml_min" in note


def test_extra_readings_of_slowly_polled_pump_cause_no_gap(tmp_path):
    """The flow is read back immediately after each adjustment by `[hold]`, as after a command."""
    line = start_melt(tmp_path, tubes=PUMP_FLOW_TUBES, poll_intervals_s={"main": 30})
    for pause_s in [5] * 10 + [35] + [5] * 10:
        line.advance_clock(pause_s)
        line.state_machine.set_flow("main", 1.7)
    bins = finish_melt(line, 100)
    assert_complete_and_unflagged(bins, expected_bin_count=10)


@pytest.mark.parametrize(("poll_interval_s", "outage_s", "is_gap"), [(1, 4, False), (10, 10, False), (10, 17, True)])
def test_meter_times_out_when_reading_is_overdue(tmp_path, poll_interval_s, outage_s, is_gap):
    line = start_melt(tmp_path, poll_intervals_s={"meter": poll_interval_s})
    line.advance_clock(118)  # The meter has just been read.
    line.meter.is_plugged = False
    line.advance_clock(outage_s)
    line.meter.is_plugged = True
    bins = finish_melt(line, 120)
    assert (bins[70].frame_count < 30) == is_gap
    assert ("gap" in bins[70].flags) == is_gap


def test_collector_valve_movement_is_not_flagged(tmp_path):
    sample_state = {"pumps": {"main": 1.7, "branch": 0.02}, "valves": {"inlet": "B", "outflow": 1}}
    line = start_melt(tmp_path, states={"sample": sample_state})
    bins = finish_melt(line)
    assert line.get_vial_fraction("2") == pytest.approx(1)
    assert not any(depth_bin.flags for depth_bin in bins.values())


def test_inlet_valve_diversion_is_flagged(tmp_path):
    line = start_melt(tmp_path)
    line.advance_to_melted_length(100)
    line.state_machine.move_valve("inlet", "A")
    line.advance_clock(15)
    line.state_machine.move_valve("inlet", "B")
    bins = finish_melt(line)
    assert bins[100].false_frame_count > 25
    assert bins[100].flags == {"stop"}
    assert not bins[130].flags


def test_clog_is_flagged_when_tubes_use_pump_flow(tmp_path):
    line = start_melt(tmp_path, tubes=PUMP_FLOW_TUBES)
    line.advance_to_melted_length(100)
    line.clog_fraction = 0.9
    line.advance_clock(30)
    line.clog_fraction = 0
    bins = finish_melt(line)
    assert bins[90].depth_error_mm > 10
    assert not find_incorrect_bins(bins)


def test_encoder_gap_across_pause_loses_no_length(tmp_path):
    line = start_melt(tmp_path)
    line.advance_to_melted_length(50)
    line.encoder.is_plugged = False
    line.advance_to_melted_length(70)
    line.state_machine.request_state("blank")
    line.advance_clock(60)
    line.encoder.is_plugged = True
    line.advance_clock(5)
    line.state_machine.request_state("sample")
    assert finish_melt(line)[150].depth_error_mm < 1


@pytest.mark.parametrize(
    "intervals_s",
    [[1], [20], [0, 0, 0, 60], [1] * 100 + [10] * 100, [1, 1, 1, 1, 10], np.random.default_rng(0).exponential(5, 50)],
    ids=len,
)
def test_irregular_log_has_gaps_only_where_rows_are_missing(tmp_path, intervals_s):
    line = SteppedLine(tmp_path)
    times_s = line.clock() + np.cumsum(np.resize(intervals_s, 400))
    line.journal.add_readings("log.flow_ml_min", [*times_s, *times_s + 1e5], [1.7] * 800)
    flow = line.journal.build_line_record().get_flow("log.flow_ml_min")
    line.kill_loop()
    assert flow.get_flows_ml_min(times_s[times_s < times_s[-1]] + 0.5) == pytest.approx(1.7)
    assert np.isnan(flow.get_flows_ml_min(times_s[-1] + np.array([500, 1e5 + 500]))).all()
