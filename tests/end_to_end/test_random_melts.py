"""Tests of melts through real processes and drivers, with kills and signals, against the simulator's ground truth."""

import contextlib
import os
import random
import signal
from unittest import mock

import numpy as np
import psutil
import pytest

from meltline.melt_line.command_socket import LineNotRunningError
from meltline_core.errors import SettingsError
from meltline_simulators.melt_line.ice_core import DUST_INDEX, ULTRAPURE_WATER, SimulatedIceCore
from meltline_simulators.melt_line.simulator import LineSimulator
from tests.helpers.commands import list_child_processes
from tests.helpers.files import replace_in_file
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until

pytestmark = pytest.mark.paced
SEEDS = range(*map(int, os.environ.get("MELTLINE_SEEDS", "0:1").split(":")))
ICE = SimulatedIceCore(stick_count=1, stick_length_mm=300, tephra_position_mm=250)
FRAME_VOLUME_ML = 638 * 478 * 0.2752**2 * 80 * 0.85e-12
"""Width and height in px, times the pixel area in µm², the flow cell's depth in µm, VolumeCF and mL per µm³."""
BIN_HALF_WIDTH_M = 0.005
QUALITY_FLAGS = ["near_break", "bridged", "gap", "bubble", "stop"]


class LineOperator:
    """Runs the line of `simulator`, and restarts it after each kill."""

    def __init__(self, simulator, exit_stack):
        self.simulator = simulator
        self._exit_stack = exit_stack
        replace_in_file(simulator.settings_path, "[ice]", "[ice]\nbreak_margin_mm = 5")
        replace_in_file(
            simulator.settings_path,
            '"tephra"] }]',
            '"tephra"] }, { channel = "log.conductivity_us_cm" }]\nmargin_s = 8',
        )
        self.line = exit_stack.enter_context(start_line(simulator.settings_path))
        wait_until(lambda: "meter.flow_ml_min" in self.line.send_command("status")["readings"])
        self.send_command("state", state="sample")

    def send_command(self, command, **fields):
        """Retry the command until the line responds and has connected to its devices."""

        def try_command():
            with contextlib.suppress(LineNotRunningError, SettingsError):
                return self.line.send_command(command, **fields)

        return wait_until(try_command)

    def wait_for_melt(self, length_mm):
        """Wait until a further `length_mm` have melted, or all of the ice."""
        end_mm = min(self.simulator.melt_head.melted_mm + length_mm, ICE.prepared_length_mm)
        wait_until(lambda: self.simulator.melt_head.melted_mm >= end_mm)

    def kill_all_processes(self):
        """Kill the line, and restart it after 20 mm. The branch pump's watchdog stops it; the main pump continues."""
        processes = [psutil.Process(self.line.process.pid), *list_child_processes(self.line.process)]
        # Suspend them first, so that none reacts to the exit of another.
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)
        wait_until(lambda: self.simulator.branch.get_flow_ml_min() == 0)
        self.wait_for_melt(20)
        with self._pause_melting():
            self._exit_stack.close()
            self.line = self._exit_stack.enter_context(start_line(self.simulator.settings_path))
            self.send_command("resume")

    def kill_child(self, role):
        """Kill the first child process with `role`, if there is one, and resume the pumps."""
        for child in list_child_processes(self.line.process, role)[:1]:
            child.kill()
            wait_until(lambda child=child: not child.is_running())
        self.send_command("resume")

    def unplug_device(self, name, main_ml_min):
        """Disconnect the device `name` for 15 mm, and meanwhile set the main flow to `main_ml_min`."""
        self.simulator.transports[name].disconnect_cable()
        wait_until(lambda: ("device", name) in self.line.get_alarms())
        with contextlib.suppress(SettingsError):  # The command is rejected if the main pump is unplugged.
            self.line.send_command("flow", pump="main", ml_min=main_ml_min)
        self.wait_for_melt(15)
        self.simulator.transports[name].connect_cable()
        self.send_command("resume")

    def halt_pumps(self):
        """Stop the pumps for 10 mm."""
        self.send_command("stop")
        self.wait_for_melt(10)
        self.send_command("resume")

    def end_line(self, signal_number):
        """End the line with a signal while the FlowCam continues, and return the run."""
        self.line.process.send_signal(signal_number)
        _, stderr = self.line.process.communicate(timeout=120)
        assert "Traceback" not in stderr, stderr
        assert (self.simulator.main.get_flow_ml_min(), self.simulator.branch.get_flow_ml_min()) == (0, 0)
        return self.line.open_latest_run()

    def _pause_melting(self):
        """Suspend melting, so that the ice does not run out while a slow machine starts the processes."""
        return mock.patch.object(self.simulator.melt_head, "advance_melt", return_value=ULTRAPURE_WATER)


@contextlib.contextmanager
def start_melt(directory):
    """Start a simulator and its line in the state `sample`, and yield their `LineOperator`."""
    with (
        LineSimulator(directory / "line", ICE, clock_speed=10, frames_per_s=2) as simulator,
        contextlib.ExitStack() as exit_stack,
    ):
        yield LineOperator(simulator, exit_stack)


@pytest.fixture
def operator(tmp_path):
    with start_melt(tmp_path) as line_operator:
        yield line_operator


def get_total_bins(run):
    """Return the depth bins of all classes together."""
    return run.by_depth().query("class_name == '(all)'")


def select_unflagged_bins(run):
    """Return the bins that have no quality flag and lie above the last particle."""
    bins = get_total_bins(run)
    # Below the last particle lies the ice of collages that the FlowCam had not written by the end.
    return bins[~bins[QUALITY_FLAGS].any(axis=1) & (bins.depth_bottom_m < run.particles.depth_m.max())]


def assert_dust_matches_ground_truth(bins):
    """Assert that no bin is null, and that each has the simulated dust count within its counting error."""
    ((break_position_mm, break_length_mm),) = ICE.breaks_mm
    below_top_mm = 1e3 * (bins.depth_top_m + BIN_HALF_WIDTH_M - ICE.top_m)
    positions_mm = np.where(below_top_mm > break_position_mm, below_top_mm - break_length_mm, below_top_mm)
    dust_per_frame = [ICE.compute_composition(position_mm)[DUST_INDEX] for position_mm in positions_mm]
    expected_counts = bins.imaged_volume_ml / FRAME_VOLUME_ML * dust_per_frame
    counts = bins.concentration_per_ml * bins.imaged_volume_ml
    is_layer = np.abs(positions_mm - ICE.tephra_position_mm) < 12
    is_correct = (counts - expected_counts).abs() < 0.15 * expected_counts + 4 * np.sqrt(expected_counts)
    assert (is_correct | is_layer).all(), bins[~is_correct][["depth_top_m", "concentration_per_ml", "imaged_volume_ml"]]
    # One bin holds too few particles to show an error of a third in the volume, but all of them together do.
    expected_total = expected_counts[~is_layer].sum()
    assert abs(counts[~is_layer].sum() - expected_total) <= 0.1 * expected_total + 4 * np.sqrt(expected_total)


def assert_run_matches_ground_truth(run, simulator):
    """Assert that the unflagged dust counts, the conductivity peak and the collected layers are correct."""
    assert_dust_matches_ground_truth(select_unflagged_bins(run))
    bins = get_total_bins(run)
    is_peak = (bins["log.conductivity_us_cm"] > 4) & ~bins[QUALITY_FLAGS].any(axis=1)
    peak_depths_m = bins.depth_top_m[is_peak] + BIN_HALF_WIDTH_M
    assert (np.abs(peak_depths_m - ICE.tephra_depth_m) < 0.011).all()
    for layer in run.summary()["line"]["layers"]:
        if layer["outcome"] == "caught":
            assert simulator.tephra_by_port[layer["vial"]] > 0.7 * sum(simulator.tephra_by_port.values()), layer


@pytest.fixture(scope="module")
def crashed_melt(tmp_path_factory):
    """Return the run and the simulator of a melt with a crash of all processes, and a stop during its drain."""
    with start_melt(tmp_path_factory.mktemp("melt")) as operator:
        operator.wait_for_melt(85)
        operator.kill_all_processes()
        operator.wait_for_melt(ICE.prepared_length_mm)
        operator.send_command("state", state="idle")
        operator.send_command("stop")
        wait_until(lambda: operator.send_command("status")["readings"]["meter.flow_ml_min"] < 0.1)
        operator.send_command("resume")
        wait_until(lambda: operator.send_command("status")["state"] == "idle")
        return operator.end_line(signal.SIGTERM), operator.simulator


def test_crash_flags_affected_bins_and_leaves_others_correct(crashed_melt):
    run, simulator = crashed_melt
    assert_run_matches_ground_truth(run, simulator)
    assert len(select_unflagged_bins(run)) >= 8
    (restart_event,) = run.line_record.history.get_events("restart")
    (crash_depth_m,) = run.line_record.compute_depths_m(np.array([restart_event["down_since_s"]]))
    bins = get_total_bins(run)
    bins_in_tubes = bins[bins.depth_top_m.between(crash_depth_m - 0.025, crash_depth_m)]
    assert len(bins_in_tubes) >= 2
    assert bins_in_tubes.gap.all()
    assert bins_in_tubes[["concentration_per_ml", "imaged_volume_ml"]].isna().all(axis=None)


def test_last_ice_reaches_detectors_after_stop_and_resume(crashed_melt):
    run, _ = crashed_melt
    assert run.channel("abakus.all_total").depth_m.max() > ICE.compute_depth_m(ICE.prepared_length_mm - 5)


def test_summary_names_pending_collage(crashed_melt):
    run, simulator = crashed_melt
    summary = run.summary()
    notes = [*summary["notes"], *(note for sample in summary["samples"] for note in sample["notes"])]
    collage_names = {path.name for path in simulator.output_directory.glob("flowcam/melt/*.tif")}
    unrecorded_names = collage_names - set(run.particles.source_file)
    is_named = any("pending" in note and name in note for note in notes for name in unrecorded_names)
    assert is_named == bool(summary["items"]["pending"]), notes


@pytest.mark.parametrize("seed", SEEDS)
def test_melt_with_random_faults_matches_ground_truth(operator, seed):
    rng = random.Random(seed)
    actions = [
        lambda: operator.unplug_device("meter", rng.choice([1.0, 2.2])),
        lambda: operator.unplug_device(rng.choice(["main", "branch", "outflow", "encoder"]), 1.7),
        lambda: operator.kill_child(rng.choice(["devices", "recorder", "source", "worker"])),
        lambda: operator.send_command("flow", pump="main", ml_min=rng.choice([1.2, 2.0])),
        lambda: operator.send_command("valve", valve="outflow", position="1"),
        operator.halt_pumps,
        operator.kill_all_processes,
    ]
    for action in rng.sample(actions, 4):
        operator.wait_for_melt(rng.uniform(20, 70))
        action()
    operator.wait_for_melt(ICE.prepared_length_mm)
    run = operator.end_line(rng.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]))
    assert_run_matches_ground_truth(run, operator.simulator)
