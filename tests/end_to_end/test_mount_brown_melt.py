"""Tests of the depth model against the real melt log of Mount Brown South, run 224."""

import time

import numpy as np
import pandas as pd
import pytest

from meltline_calibration.depth import compute_depths_m
from meltline_results.melt_line.cutting_table import read_core
from meltline_simulators.flowcam.camera import FlowCamOptics, FlowCellScene, SimulatedCamera
from meltline_simulators.flowcam.populations import ICE_CORE_POPULATIONS
from meltline_simulators.flowcam.writers import OutputOptions, RunDirectoryWriter
from meltline_simulators.output_directory import create_output_directory
from tests.helpers.commands import run_command, run_json_command, stop_command
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until
from tests.helpers.real_data import MOUNT_BROWN_DIRECTORY

pytestmark = pytest.mark.skipif(
    not MOUNT_BROWN_DIRECTORY.is_dir(), reason=f"the real melt log is not in {MOUNT_BROWN_DIRECTORY}"
)
LOG_PATH = MOUNT_BROWN_DIRECTORY / "20191022_100753_MBS224_depth_processing.dat"
CUTTING_TABLE_PATH = MOUNT_BROWN_DIRECTORY / "MBS_run_224.json"
LAB_DEPTHS_PATH = MOUNT_BROWN_DIRECTORY / "MBS_run_224.brk"
LAB_ENCODER_PATH = MOUNT_BROWN_DIRECTORY / "MBS_run_224_encoder.out"
TOP_M = 223.312
CORE_ARGUMENTS = ("--cutting-table", CUTTING_TABLE_PATH, "--top-m", TOP_M)
REPLAY_SPEED = 400
LOG_ROWS_PER_FRAME = 4
"""The log has one row per second."""
REPLAY_OPTICS = FlowCamOptics(width_px=320, height_px=240, frames_per_s=1 / LOG_ROWS_PER_FRAME)


def read_lab_reload_periods_s():
    """Return the start and end of the lab's nine reloads, in seconds from the start of the log."""
    header_lines = LAB_ENCODER_PATH.read_text().splitlines()[6:15]
    return np.array([line[1:].split(",") for line in header_lines], float)


def test_depth_detects_nine_reloads_and_matches_marks_and_lab_results(tmp_path):
    log = pd.read_csv(LOG_PATH, sep="\t").dropna(axis=1, how="all")
    log.drop(columns=["NEW BAG", "BREAK", "LOG", "Diff_counts"]).to_csv(tmp_path / "unmarked.csv", index=False)
    report = run_json_command("depth", tmp_path / "unmarked.csv", *CORE_ARGUMENTS, "-o", tmp_path / "depth.csv")
    depths = pd.read_csv(tmp_path / "depth.csv")
    ice_rows = log[log["MQ/SPLE"] == 1].reset_index()
    times_s = pd.to_datetime(depths.time_utc).map(pd.Timestamp.timestamp)
    assert np.allclose(times_s, ice_rows.Epoch_time, rtol=0, atol=1e-3)

    expected_periods_s = read_lab_reload_periods_s() + log.Epoch_time[0]
    reloads = [disturbance for disturbance in report["disturbances"] if disturbance["kind"] == "reload"]
    periods_s = [[pd.Timestamp(reload[key]).timestamp() for key in ("start_utc", "end_utc")] for reload in reloads]
    assert np.abs(periods_s - expected_periods_s).max() < 10

    marked_mm = depths.melted_mm[(ice_rows["NEW BAG"] + ice_rows["BREAK"]) > 0].to_numpy()
    break_positions_mm = read_core(0, CUTTING_TABLE_PATH).cutting.positions_mm
    mark_errors_mm = np.abs(marked_mm[:, None] - break_positions_mm).min(axis=1)
    mark_rms_mm = np.sqrt(np.mean(mark_errors_mm**2))
    lab_lengths_mm = (
        pd.read_csv(LAB_DEPTHS_PATH, comment="#")["length_melting"],
        pd.read_csv(LAB_ENCODER_PATH, sep="\t", comment="#")["Total_length"],
    )
    max_differences_mm = [(depths.melted_mm - lengths_mm).abs().max() for lengths_mm in lab_lengths_mm]
    print(f"marks: {mark_rms_mm:.1f} mm rms; the lab's files: {max_differences_mm}; {report['mismatch_mm']:+.1f} mm")
    assert len(mark_errors_mm) == 17
    assert mark_rms_mm < 10
    assert max(max_differences_mm) < 30


def test_depths_across_breaks_equal_lab_depths():
    lab_table = pd.read_csv(LAB_DEPTHS_PATH)
    depths_m = compute_depths_m(lab_table.length_melting.to_numpy(), read_core(TOP_M, CUTTING_TABLE_PATH))
    assert np.abs(1e3 * depths_m - lab_table.true_depth).max() < 1e-6


def test_wrong_encoder_scale_is_rejected(tmp_path):
    result = run_command("depth", LOG_PATH, *CORE_ARGUMENTS, "-o", tmp_path / "depth.csv", "--counts-per-mm", 20)
    assert result.returncode == 2
    assert "the cutting table has 8,645 mm" in result.stderr


def start_flowcam_run(run_directory):
    """Write the first frame of a run with two dust particles per frame, and return its camera and writer."""
    create_output_directory(run_directory)
    camera = SimulatedCamera(FlowCellScene(2, ICE_CORE_POPULATIONS[:1], optics=REPLAY_OPTICS), seed=0)
    options = OutputOptions(
        run_directory,
        REPLAY_OPTICS,
        camera.background,
        start_time_s=1.6e9,
        is_paced=True,
        lzw=False,
        delay_writes=False,
        particles_per_collage=60,
    )
    writer = RunDirectoryWriter(options)
    writer.write_frame(camera.capture_frame()[0], 0)
    return camera, writer


def replay_log(log_file, camera, writer):
    """Write the real log to `log_file` at `REPLAY_SPEED`, together with simulated frames."""
    log_lines = LOG_PATH.read_bytes().splitlines(keepends=True)
    log_file.write(b"".join(log_lines[:LOG_ROWS_PER_FRAME]))
    start_s = time.monotonic()
    row_indices = range(LOG_ROWS_PER_FRAME, len(log_lines), LOG_ROWS_PER_FRAME)
    for frame_index, row_index in enumerate(row_indices, 1):
        time.sleep(max(start_s + row_index / REPLAY_SPEED - time.monotonic(), 0))
        log_file.write(b"".join(log_lines[row_index : row_index + LOG_ROWS_PER_FRAME]))
        writer.write_frame(camera.capture_frame()[0], frame_index)
    writer.finish_run(len(row_indices) + 1)


@pytest.mark.paced
def test_replayed_log_with_simulated_flowcam_gives_depth_bins(tmp_path):
    (tmp_path / "line.toml").write_text(f"""
        line.clock_speed = {REPLAY_SPEED}
        ice = {{ top_m = {TOP_M}, cutting_table = "{CUTTING_TABLE_PATH}", bin_mm = 50 }}
        flowcam.folder = "flowcam"
        instrument.volume_cf = {REPLAY_OPTICS.volume_cf}
        devices.log = {{ driver = "log", path = "melt.dat", every_s = 0.05 }}
        tubes.flowcam = [{{ volume_ml = 0.6, flow = "log" }}, {{ volume_ml = 0.01, flow = 0.02 }}]
        tubes.log = [{{ volume_ml = 1.07, flow = "log" }}]
    """)
    camera, writer = start_flowcam_run(tmp_path / "flowcam" / "melt")
    with (tmp_path / "melt.dat").open("wb", buffering=0) as log_file, start_line(tmp_path / "line.toml") as line:
        replay_log(log_file, camera, writer)
        wait_until(lambda: line.send_command("status")["readings"]["log.position_counts"] == 164)
        stop_command(line.process)

    run = line.open_latest_run()
    (melt_summary,) = run.summary()["line"]["melts"]
    assert melt_summary["final"]
    assert melt_summary["marks"] == 17
    assert melt_summary["marks_rms_mm"] < 10
    bins = run.by_depth().query("class_name == '(all)'")
    assert (bins.depth_top_m.min(), bins.depth_bottom_m.max()) == (223.3, 232.35)
    assert bins["count"].notna().mean() > 0.97
    expected_per_ml = 2 * ICE_CORE_POPULATIONS[0].fraction / REPLAY_OPTICS.frame_volume_ml
    assert bins.concentration_per_ml.median() == pytest.approx(expected_per_ml, rel=0.1)
    dust_by_near_break = bins.groupby("near_break")["log.dust_above_1_um"].median()
    assert dust_by_near_break[True] > dust_by_near_break[False]
    assert bins["log.conductivity_us_cm"].notna().mean() > 0.97
