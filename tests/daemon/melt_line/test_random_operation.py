"""Tests of random commands, faults and crashes on a line with a simulated clock, checked against the ground truth."""

import contextlib
import os
import random

import pytest

from meltline_core.errors import DeviceError
from tests.helpers.stepped_line import BIN_WIDTH_MM, FIXED_DELAY_SETTINGS, SteppedLine, find_incorrect_bins, get_layers

SEEDS = range(*map(int, os.environ.get("MELTLINE_SEEDS", "0:12").split(":")))
"""Set `MELTLINE_SEEDS=START:STOP` to run other seeds."""
BURST_COUNT = 3
UNDISTURBED_LENGTH_MM = 110
"""The length that melts after each burst of actions. The tubes to the camera hold 32 mm."""
SETTINGS_BY_TUBE_MODEL = {"metered": {}, "fixed delays": FIXED_DELAY_SETTINGS}


class RandomOperator:
    """Applies random commands and faults to a `SteppedLine`. Each action returns its details for `history`."""

    def __init__(self, line, rng, may_change_flows):
        self._line = line
        self._rng = rng
        self._may_change_flows = may_change_flows
        self.history = []

    def run_action(self):
        """Run one of the actions that the line's current state allows."""
        line = self._line
        actions = [
            self._unplug_device,
            self._kill_loop,
            self._halt_pumps,
            self._stall_pump,
            self._move_outflow,
            self._move_inlet,
        ]
        if self._may_change_flows:
            actions += [self._set_flow, self._set_flow, self._set_clog]
        if line.state != "sample":
            actions += [self._request_sample] * 8
        elif line.melted_mm > 20 and not line.is_melting_tephra:  # Blank water would split the layer in two.
            actions += [self._leave_sample]
        if line.state_machine.is_halted or not (line.main.is_running() and line.branch.is_running()):
            actions += [self._resume_pumps] * 12
        if not all(driver.is_plugged for driver in line.drivers.values()):
            actions += [self._reconnect_devices] * 12
        action = self._rng.choice(actions)
        with contextlib.suppress(DeviceError):  # A command for an unplugged device is rejected.
            self.history.append((round(line.melted_mm), action.__name__, action()))

    def restore_line(self):
        """Return the line to an undisturbed melt."""
        line = self._line
        self._reconnect_devices()
        line.clog_fraction = 0
        line.advance_clock(5)  # A pending alarm may still halt the pumps.
        self._request_sample()

    def _unplug_device(self):
        name = self._rng.choice(list(self._line.drivers))
        self._line.drivers[name].is_plugged = False
        return name

    def _reconnect_devices(self):
        for driver in self._line.drivers.values():
            driver.is_plugged = True

    def _kill_loop(self):
        self._line.kill_loop()
        downtime_s = self._rng.choice([3, 10, 40])
        self._line.advance_clock(downtime_s)
        self._line.start_loop()
        return downtime_s

    def _halt_pumps(self):
        self._line.state_machine.halt_pumps()

    def _resume_pumps(self):
        self._line.state_machine.resume_pumps()

    def _stall_pump(self):
        name = self._rng.choice(["main", "branch"])
        self._line.drivers[name].flow_ml_min = 0.0
        return name

    def _set_flow(self):
        name, ml_min = self._rng.choice([("main", 1.0), ("main", 2.4), ("main", 0), ("branch", 0.04), ("branch", 0)])
        self._line.state_machine.set_flow(name, ml_min)
        return name, ml_min

    def _set_clog(self):
        self._line.clog_fraction = self._rng.choice([0, 0.3, 0.6])
        return self._line.clog_fraction

    def _move_outflow(self):
        if self._rng.random() < 0.5:
            self._line.state_machine.move_valve("outflow", "1")
            return "by command"
        self._line.outflow.position = "1"
        return "manually"

    def _move_inlet(self):
        self._line.state_machine.move_valve("inlet", "A")
        self._line.advance_clock(self._rng.choice([3, 15]))
        self._line.state_machine.move_valve("inlet", "B" if self._line.state == "sample" else "A")

    def _request_sample(self):
        self._line.state_machine.request_state("sample")

    def _leave_sample(self):
        states = ["idle", "blank"]
        if self._may_change_flows:
            states.append("flush")
        state = self._rng.choice(states)
        self._line.state_machine.request_state(state)
        return state


def run_random_melt(line, operator, rng):
    """Alternate bursts of actions with undisturbed melting, and return where each undisturbed length starts, in mm."""
    mean_pause_s = rng.choice([10, 25, 60])
    line.state_machine.request_state("sample")
    undisturbed_tops_mm = []
    for _ in range(BURST_COUNT):
        for _ in range(rng.randint(1, 5)):
            operator.run_action()
            line.advance_clock(1 + min(rng.expovariate(1 / mean_pause_s), 60))
        operator.restore_line()
        undisturbed_tops_mm.append(line.melted_mm)
        line.advance_to_melted_length(line.melted_mm + UNDISTURBED_LENGTH_MM)
    for _ in range(rng.randint(0, 2)):  # The line may end during a fault.
        operator.run_action()
        line.advance_clock(rng.uniform(1, 20))
    return undisturbed_tops_mm


@pytest.mark.parametrize("seed", SEEDS)
def test_bins_layers_and_pumps_match_ground_truth(tmp_path, seed):
    rng = random.Random(seed)
    (tube_model,) = rng.choices(list(SETTINGS_BY_TUBE_MODEL), weights=[4, 1])
    alarm_kind = rng.choice(["device", "pump_stopped"])
    alarm_action = rng.choice(["warn", "warn", "stop_pumps"])
    line = SteppedLine(
        tmp_path,
        tephra_top_mm=rng.uniform(40, 350),
        alarms={"low_disk_mb": 0, alarm_kind: alarm_action},
        **SETTINGS_BY_TUBE_MODEL[tube_model],
    )
    operator = RandomOperator(line, rng, may_change_flows=tube_model == "metered")
    undisturbed_tops_mm = run_random_melt(line, operator, rng)
    line_record = line.stop_loop(should_drain=rng.random() < 0.8)
    layers = get_layers(line_record)
    context = f"{tube_model}, layer at {line.tephra_top_mm:.0f} mm: {operator.history}, {layers}"

    bins = line.compute_bins(line_record)
    assert not find_incorrect_bins(bins), context
    # Flagging or dropping every bin must not pass.
    for top_mm in undisturbed_tops_mm:
        undisturbed_bin = bins[BIN_WIDTH_MM * round(top_mm / BIN_WIDTH_MM + 4)]
        assert undisturbed_bin.flags == set(), context
        assert undisturbed_bin.frame_count == pytest.approx(32, abs=2), context
    for layer in layers:
        if layer["outcome"] == "caught":
            assert line.get_vial_fraction(layer["vial"]) > 0.8, context
    for pump_name in ("main", "branch"):
        pump = line.drivers[pump_name]
        if pump.is_running():
            assert pump_name in line.device_threads.unconfirmed_pumps, context
            assert not pump.is_plugged, context
