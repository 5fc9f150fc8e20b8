"""One simulated melt with injected faults, recorded through the real drivers, and tests of all its results."""

import json
import os
import signal
import time
import zipfile
from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import meltline
from meltline_results.run import Run
from meltline_simulators.melt_line.ice_core import SimulatedIceCore
from meltline_simulators.melt_line.simulator import FLOWCAM_CLOCK_OFFSET_S, LOG_CLOCK_OFFSET_S, LineSimulator
from tests.helpers.commands import list_child_processes, run_command, run_json_command, stop_command
from tests.helpers.dashboard import start_dashboard
from tests.helpers.files import replace_in_file
from tests.helpers.line_process import start_line
from tests.helpers.model_copies import copy_model_with_class_names
from tests.helpers.polling import wait_until
from tests.helpers.run_files import compute_tephra_depth_m

pytestmark = pytest.mark.paced
ICE = SimulatedIceCore(stick_count=2, stick_length_mm=170, tephra_position_mm=215, annual_layer_mm=100)
FRAME_VOLUME_ML = 638 * 478 * 0.2752**2 * 80 * 0.85e-12
"""Width and height in px, times the pixel area in µm², the flow cell's depth in µm, VolumeCF and mL per µm³."""
CLOCK_STEP_SOURCE = """
import os, time
real_time = time.time
time.time = lambda: real_time() - (3600 if os.path.exists(os.environ["CLOCK_STEP"]) else 0)
"""
"""A `sitecustomize` module that sets the clock back by an hour once the file at `CLOCK_STEP` exists."""


@dataclass(frozen=True)
class RecordedMelt:
    """The finished run, and the observations that were made while the line ran."""

    simulator: LineSimulator
    run: Run
    summary: dict
    exit_code: int
    systemd_notifications: list[str]
    live_depth_errors_mm: list[float]
    flows_before_stop_ml_min: list[float]
    state_after_flush_request: str
    drain_branch_flow_ml_min: float
    final_alarms: set[tuple[str, str]]


class MeltMonitor:
    """Samples the error of the live depth, and the lower of the two pump flows, while it waits for ice to melt."""

    def __init__(self, simulator, line):
        self._simulator = simulator
        self._line = line
        self.depth_errors_mm = []
        self.flows_ml_min = []

    def wait_until_melted(self, melted_mm):
        """Take a sample every 0.1 s until `melted_mm` of ice have melted."""
        simulator = self._simulator
        while simulator.melt_head.melted_mm < melted_mm:
            live_depth_m = self._line.send_command("status")["depth_m"]
            true_depth_m = ICE.compute_depth_m(simulator.melt_head.melted_mm)
            self.depth_errors_mm.append(1e3 * abs(live_depth_m - true_depth_m) if live_depth_m else 0)
            # The branch pump withdraws, so its flow is negative.
            self.flows_ml_min.append(min(simulator.main.get_flow_ml_min(), -simulator.branch.get_flow_ml_min()))
            time.sleep(0.1)


def record_melt(simulator, line, clock_step_path):
    """Run a blank, melt all the ice with faults and operator commands, drain, and end the line."""
    monitor = MeltMonitor(simulator, line)
    line.send_command("state", state="blank")
    time.sleep(7)
    line.send_command("state", state="sample")
    monitor.wait_until_melted(20)

    for role in ("worker", "recorder"):
        list_child_processes(line.process, role)[0].kill()
    simulator.transports["abakus"].disconnect_cable()
    wait_until(lambda: ("device", "abakus") in line.get_alarms())
    simulator.transports["abakus"].connect_cable()
    clock_step_path.touch()
    monitor.wait_until_melted(170)
    line.send_command("mark", mark="joint", note="=1+1")
    flows_before_stop_ml_min = monitor.flows_ml_min.copy()

    monitor.wait_until_melted(222)
    line.send_command("flow", pump="main", ml_min=1.2)
    monitor.wait_until_melted(240)
    line.send_command("stop")
    monitor.wait_until_melted(252)
    line.send_command("resume")
    monitor.wait_until_melted(ICE.prepared_length_mm)

    state_after_flush_request = line.send_command("state", state="flush")["state"]
    drain_branch_flow_ml_min = simulator.branch.get_flow_ml_min()
    wait_until(lambda: line.send_command("status")["state"] == "flush")
    final_alarms = line.get_alarms()
    simulator.end_flowcam_run()
    stop_command(line.process, signal.SIGTERM)
    run = line.open_latest_run()
    return RecordedMelt(
        simulator=simulator,
        run=run,
        summary=run.summary(),
        exit_code=line.process.returncode,
        systemd_notifications=line.systemd_notifications,
        live_depth_errors_mm=monitor.depth_errors_mm,
        flows_before_stop_ml_min=flows_before_stop_ml_min,
        state_after_flush_request=state_after_flush_request,
        drain_branch_flow_ml_min=drain_branch_flow_ml_min,
        final_alarms=final_alarms,
    )


@pytest.fixture(scope="module")
def melt(tmp_path_factory):
    directory = tmp_path_factory.mktemp("melt")
    (directory / "sitecustomize.py").write_text(CLOCK_STEP_SOURCE)
    clock_step_path = directory / "step"
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    with LineSimulator(directory / "line", ICE, clock_speed=10) as simulator:
        replace_in_file(simulator.settings_path, "[ice]", '[ice]\nage_table = "ages.csv"')
        replace_in_file(simulator.settings_path, '"tephra"] }]', '"tephra"] }]\nmargin_s = 8')
        (simulator.output_directory / "ages.csv").write_text("depth,age\n1200,5000\n1201,5010")
        with start_line(simulator.settings_path, PYTHONPATH=python_path, CLOCK_STEP=str(clock_step_path)) as line:
            return record_melt(simulator, line, clock_step_path)


def get_dust_bins(run):
    return run.by_depth().query("class_name == 'dust'")


def test_layer_depth_is_correct_despite_reload_flow_change_stop_and_clock_errors(melt):
    tephra_error_mm = 1e3 * (compute_tephra_depth_m(melt.run.particles) - ICE.tephra_depth_m)
    peak_depth_m = melt.run.channel("log.conductivity_us_cm").query("value > 4.5").depth_m.median()
    print(f"tephra {tephra_error_mm:+.1f} mm, conductivity {1e3 * (peak_depth_m - ICE.tephra_depth_m):+.1f} mm")
    assert abs(tephra_error_mm) < 5
    assert peak_depth_m == pytest.approx(ICE.tephra_depth_m, abs=0.005)
    ahead_s = melt.summary["line"]["clocks_ahead_s"]
    assert ahead_s["flowcam"] - ahead_s["log"] == pytest.approx(FLOWCAM_CLOCK_OFFSET_S - LOG_CLOCK_OFFSET_S, abs=3)
    assert np.quantile(melt.live_depth_errors_mm, 0.95) < 8


def test_melt_is_final_and_reload_is_detected(melt):
    (melt_summary,) = melt.summary["line"]["melts"]
    assert melt_summary["final"]
    assert abs(melt_summary["mismatch_mm"]) < 8
    assert melt_summary["marks_rms_mm"] < 5
    assert [disturbance["kind"] for disturbance in melt_summary["disturbances"]].count("reload") == 1
    assert melt_summary["depth_top_m"] == pytest.approx(1200)
    assert melt_summary["depth_bottom_m"] == pytest.approx(ICE.compute_depth_m(ICE.prepared_length_mm))


def test_layer_is_collected_in_first_vial(melt):
    (layer,) = melt.summary["line"]["layers"]
    assert (layer["outcome"], layer["vial"]) == ("caught", "2")
    assert layer["depth_top_m"] < ICE.tephra_depth_m < layer["depth_bottom_m"] < layer["depth_top_m"] + 0.04
    assert melt.simulator.tephra_by_port["2"] > 0.9 * sum(melt.simulator.tephra_by_port.values())


def test_killed_processes_and_unplugged_device_interrupt_neither_pumps_nor_recording(melt):
    assert min(melt.flows_before_stop_ml_min) > 0
    assert not melt.final_alarms
    assert "device" in {alarm["alarm"] for alarm in melt.summary["line"]["alarms"]}
    assert melt.run.channel("abakus.all_total").depth_m.max() > ICE.compute_depth_m(ICE.prepared_length_mm - 5)
    assert melt.summary["items"]["pending"] == melt.summary["items"]["rejected"] == 0


def test_tubes_drain_before_flush_and_pumps_stop_at_exit(melt):
    assert melt.state_after_flush_request == "drain"
    assert melt.drain_branch_flow_ml_min == pytest.approx(-0.02)
    assert melt.exit_code == 0
    assert (melt.simulator.main.get_flow_ml_min(), melt.simulator.branch.get_flow_ml_min()) == (0, 0)
    assert melt.run.particles.depth_m.max() > ICE.compute_depth_m(ICE.prepared_length_mm - 3)


def test_systemd_receives_ready_watchdog_and_stopping_notifications(melt):
    assert melt.systemd_notifications.count("READY=1") == 1
    assert melt.systemd_notifications.count("WATCHDOG=1") > 30
    assert "STOPPING=1" in melt.systemd_notifications


def test_flow_regulation_compensates_for_worn_tube(melt):
    readings = melt.run.channel("meter.flow_ml_min")
    assert readings.value[readings.depth_m.between(1200.02, 1200.2)].mean() == pytest.approx(1.7, rel=0.015)


def test_bins_follow_annual_cycle_and_are_null_where_nothing_was_imaged(melt):
    bins = get_dust_bins(melt.run).set_index("depth_top_m")
    annual_phases = 2 * np.pi * (bins.index.to_series() + 0.005) * 10
    expected_per_ml = 0.98 * (2.5 + 1.5 * np.sin(annual_phases)) / FRAME_VOLUME_ML
    assert (bins.concentration_per_ml / expected_per_ml).dropna().median() == pytest.approx(1, abs=0.06)
    for column_name in ("concentration_per_ml", "abakus.all_per_ml"):
        assert bins[column_name].corr(expected_per_ml) > 0.85

    break_bins = bins.loc[1200.1:1200.11]
    assert len(break_bins) == 2
    assert break_bins[["count", "concentration_per_ml", "imaged_volume_ml"]].isna().all(axis=None)
    assert break_bins.near_break.all()
    assert not bins.near_break.iloc[0]
    assert not bins.provisional.any()
    assert bins.stop[round(ICE.compute_depth_m(246), 2)]
    assert not bins.stop.iloc[5]
    assert bins.bridged[round(ICE.compute_depth_m(108), 2)]
    assert bins.age_yr.iloc[0] == pytest.approx(5000.05)


def test_water_type_follows_state_at_departure_from_melt_head(melt):
    particles = melt.run.particles
    is_ice = particles.water == "ice"
    melt_start = pd.Timestamp(melt.summary["line"]["melts"][0]["start_utc"].removesuffix("Z"))
    first_arrival = particles.time_utc[is_ice].min().tz_localize(None)
    assert (first_arrival - melt_start).total_seconds() == pytest.approx(52, abs=6)
    assert (particles.depth_m.notna() == is_ice).all()
    assert melt.summary["line"]["blank"]["concentration_per_ml"] < melt.summary["concentration_per_ml"] / 10


def test_bins_and_channels_are_readable_with_plain_h5py(melt):
    bins = melt.run.by_depth().query("class_name == '(all)'")
    with h5py.File(melt.run.path) as file:
        np.testing.assert_allclose(file["bin_classes/concentration_per_ml"][:, -1], bins.concentration_per_ml)
        size_totals_per_ml = file["bin_sizes/sizes_per_ml"][:, -1].sum(axis=1)
        np.testing.assert_allclose(size_totals_per_ml, bins.concentration_per_ml, rtol=1e-4)
        channel_index = file["bin_channels/name"][:].astype(str).tolist().index("log.conductivity_us_cm")
        np.testing.assert_allclose(file["bin_channels/mean"][:, channel_index], bins["log.conductivity_us_cm"])
        assert np.nanmedian(file["particles/depth_m"]) == melt.run.particles.depth_m.median()
    assert "near_break" in run_command("summary", melt.run.path, "--by-depth", 20, "--by-time", 60).stdout


def test_dashboard_matches_depth_bins(melt):
    bins = get_dust_bins(melt.run)
    with start_dashboard(melt.run.path) as client:
        depth_profile = client.get("/api/profile").json()
        selection = client.get("/api/selection", params={"axis": "depth", "start": 1200.2, "end": 1200.3}).json()
        time_profile = client.get("/api/profile?axis=time").json()
    (dust_series,) = (series for series in depth_profile["classes"] if series["name"] == "dust")
    for key, column_name in (("number", "concentration_per_ml"), ("corrected", "corrected_concentration_per_ml")):
        values = [value for value in dust_series[key][0] if value is not None]
        assert values == pytest.approx(bins[column_name].dropna().tolist(), rel=1e-3)
    for profile in (depth_profile, time_profile):
        assert {"break", "stop", "bridged", "layer"} <= {shaded_range["flag"] for shaded_range in profile["shaded"]}
    assert selection["classes"][-1]["count"] == melt.run.particles.depth_m.between(1200.2, 1200.3, "left").sum()


def test_hdf5_export_matches_depth_bins_and_summary(melt, tmp_path):
    melt.run.export(tmp_path / "archive.h5")
    with xr.open_dataset(tmp_path / "archive.h5") as dataset:
        dust_per_ml = dataset.concentration_per_ml.sel(class_name="dust")
        np.testing.assert_array_equal(dust_per_ml, get_dust_bins(melt.run).concentration_per_ml)
        assert (dataset.depth_m.units, dataset["log.conductivity_us_cm"].units) == ("m", "uS/cm")
    assert meltline.open_run(tmp_path / "archive.h5").summary() == melt.summary


def test_tabular_exports_filter_by_flag_and_depth(melt, tmp_path):
    bins = get_dust_bins(melt.run)
    melt.run.export(tmp_path / "bins.csv", table="bins", classes="dust", without="near_break", top_m=1200.05)
    expected_bins = bins.query("not near_break and depth_top_m >= 1200.05")
    assert pd.read_csv(tmp_path / "bins.csv").depth_top_m.tolist() == expected_bins.depth_top_m.tolist()
    melt.run.export(tmp_path / "only_stop.parquet", only="stop")
    assert pd.read_parquet(tmp_path / "only_stop.parquet").depth_m.min() >= bins.depth_top_m[bins.stop].min()
    melt.run.export(tmp_path / "without_stop.parquet", without="stop")
    assert set(pd.read_parquet(tmp_path / "without_stop.parquet").water) == {"ice"}


def test_ecotaxa_export_reproduces_concentration(melt, tmp_path):
    melt.run.export(tmp_path / "ecotaxa.zip")
    with zipfile.ZipFile(tmp_path / "ecotaxa.zip") as archive:
        table = pd.read_csv(archive.open(archive.namelist()[-1]), sep="\t", skiprows=[1])
    ice_rows = table.query("object_water == 'ice'")
    assert ice_rows.acq_id.nunique() == 1
    concentration_per_ml = ice_rows.object_weight.sum() / ice_rows.acq_imaged_volume_ml.mean()
    assert concentration_per_ml == pytest.approx(melt.summary["concentration_per_ml"], rel=0.005)


def test_report_shows_blank_channels_and_layer(melt, tmp_path):
    melt.run.export(tmp_path / "report.html")
    report_html = (tmp_path / "report.html").read_text()
    for phrase in ("Blank water", "abakus:", "caught, vial 2"):
        assert phrase in report_html


def test_recompute_applies_cutting_table_delay_and_model(melt, tmp_path):
    original_bytes = melt.run.path.read_bytes()
    original_depth_m = compute_tephra_depth_m(melt.run.particles)

    # The top moves from 1200 m to 10 m, and the first break is 0.1 m longer.
    table_path = tmp_path / "corrected_cutting.csv"
    table_path.write_text(ICE.cutting_table_csv.replace(",31", ",131"))
    recut_path = tmp_path / "recut.h5"
    result = run_command("recompute", melt.run.path, "-o", recut_path, "--cutting-table", table_path, "--top-m", 10)
    assert result.returncode == 0
    recut_depth_m = compute_tephra_depth_m(meltline.open_run(recut_path).particles)
    assert recut_depth_m == pytest.approx(original_depth_m - 1190 + 0.1)

    # The tube is 0.3 mL larger, at a flow of 1.7 mL/min and a melt speed of 0.038 m/min.
    settings_path = tmp_path / "line.toml"
    settings_path.write_text(melt.simulator.settings_path.read_text().replace("0.63", "0.93").replace("age_table", "#"))
    model_directory = copy_model_with_class_names(tmp_path / "other", {"dust": "silt"})
    delayed_path = tmp_path / "delayed.h5"
    summary = run_json_command(
        "recompute", melt.run.path, "-o", delayed_path, "--settings", settings_path, "--model", model_directory
    )
    depth_shifts_m = meltline.open_run(delayed_path).particles.depth_m - melt.run.particles.depth_m
    assert depth_shifts_m.median() == pytest.approx(-0.3 / 1.7 * 0.038, rel=0.2)
    assert summary["classes"]["unclassified"]["count"] == 0
    assert summary["classes"]["silt"]["count"] > 1000

    assert "never overwritten" in run_command("recompute", melt.run.path, "-o", melt.run.path).stderr
    assert melt.run.path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("detector", "expected_volume_ml"), [("log.conductivity_us_cm", 0.93), ("abakus", 0.93), ("flowcam", 0.01)]
)
def test_delay_is_calibrated_from_step_at_start_of_ice(melt, tmp_path, detector, expected_volume_ml):
    assert run_command("calibrate", "delay", melt.run.path, detector, "--within-s", 75, "-o", tmp_path).returncode == 0
    (calibration_path,) = tmp_path.iterdir()
    calibration = json.loads(calibration_path.read_text())
    assert calibration["tubes"][-1]["volume_ml"] == pytest.approx(expected_volume_ml, rel=0.15)
    summary = run_json_command("recompute", melt.run.path, "-o", tmp_path / "run.h5", "--calibration", calibration_path)
    assert summary["calibrations"] == [calibration]


def test_blanks_are_calibrated_from_blank_water(melt, tmp_path):
    assert run_command("calibrate", "blanks", melt.run.path, "--minutes", 0.2, "-o", tmp_path).returncode == 0
    assert run_command("recompute", melt.run.path, "-o", tmp_path / "run.h5", "--calibration", tmp_path).returncode == 0
    bins = get_dust_bins(meltline.open_run(tmp_path / "run.h5")).dropna(subset="count")
    assert (bins.net_concentration_per_ml <= bins.concentration_per_ml).all()
    assert bins.below_detection_limit.mean() < 0.1
