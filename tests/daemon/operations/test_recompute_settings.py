"""`recompute --settings` applies each changed key, or names it in an error."""

import json
import re
import shutil
import tarfile

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import meltline
from meltline.cli.app import app
from meltline.cli.output.messages import format_message
from meltline_core.errors import SettingsError
from tests.helpers.files import replace_in_file
from tests.helpers.paths import REPOSITORY_ROOT


def run_recompute(run_path, *options):
    """Run `recompute` in this process, with the output `{stem}-new.h5` next to `run_path`, and return the new run."""
    output_path = run_path.with_name(f"{run_path.stem}-new.h5")
    arguments = ["recompute", run_path, "-o", output_path, *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return meltline.open_run(output_path)


@pytest.fixture
def line_run(tmp_path):
    """Extract a simulated line's run and its settings, into a directory other than the one it was recorded in."""
    with tarfile.open(REPOSITORY_ROOT / "tests" / "fixtures" / "format_1.tar.xz") as archive:
        archive.extractall(
            tmp_path, [member for member in archive if member.name.removeprefix("./").startswith("line/")]
        )
    return meltline.open_run(min(tmp_path.glob("line/runs/*.h5")))


@pytest.fixture
def settings_path(line_run):
    return line_run.path.parent.parent / "line.toml"


def get_depth_shifts_m(run, original_run):
    """Return the change in depth from `original_run` to `run` of each particle that has a depth in both."""
    shifts_m = (run.particles.depth_m - original_run.particles.depth_m).dropna().to_numpy()
    assert len(shifts_m) > 100
    return shifts_m


def test_unchanged_settings_change_nothing(line_run, settings_path):
    run = run_recompute(line_run.path, "--settings", settings_path)
    assert run.config == line_run.config and set(get_depth_shifts_m(run, line_run)) == {0}


@pytest.mark.parametrize("is_partial", [False, True])
def test_corrected_top_depth_is_applied(line_run, settings_path, is_partial):
    replace_in_file(settings_path, "top_m = 1200.0", "top_m = 1300.0")
    if is_partial:
        settings_path.write_text("[ice]\ntop_m = 1300.0")
    run = run_recompute(line_run.path, "--settings", settings_path)
    assert run.by_depth().depth_top_m.min() == 1300 and get_depth_shifts_m(run, line_run) == pytest.approx(100)


def test_cutting_table_edited_in_place_is_applied(line_run, settings_path):
    replace_in_file(settings_path.with_name("cutting.csv"), "(mm)\n", "(mm)\n0,100\n")
    run = run_recompute(line_run.path, "--settings", settings_path)
    assert get_depth_shifts_m(run, line_run) == pytest.approx(0.1)


def test_pump_as_flow_source_restores_depths_after_meter_outage(line_run, settings_path):
    outage_path = shutil.copyfile(line_run.path, line_run.path.with_name("outage.h5"))
    with h5py.File(outage_path, "r+") as file:
        meter_index = file["channels/name"][:].astype(str).tolist().index("meter.flow_ml_min")
        is_meter = file["readings/channel"][:] == meter_index
        file["readings/value"][:] = np.where(is_meter, np.nan, file["readings/value"][:])
    assert run_recompute(outage_path).particles.depth_m.isna().all()
    outage_path.with_name("outage-new.h5").unlink()
    settings_path.write_text(
        '[tubes]\nflowcam = [{volume_ml = 0.63, flow = "main"}, {volume_ml = 0.01, flow = "branch"}]'
    )
    run = run_recompute(outage_path, "--settings", settings_path)
    assert get_depth_shifts_m(run, line_run) == pytest.approx(0, abs=0.002)
    assert run.summary()["concentration_per_ml"] == pytest.approx(line_run.summary()["concentration_per_ml"], rel=0.1)


def test_calibrated_pixel_size_is_applied_to_line_run(line_run, settings_path):
    replace_in_file(settings_path, "[instrument]", f"[instrument]\ncalibrated_um_per_px = {0.2752 * 1.02}")
    particles = run_recompute(line_run.path, "--settings", settings_path).particles
    assert particles.diameter_abd_um.to_numpy() == pytest.approx(1.02 * line_run.particles.diameter_abd_um, rel=1e-5)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_pattern"),
    [
        ("volume_cf = 0.85", "volume_cf = 0.5\nflow_cell_depth_um = 9", "flow_cell_depth_um, instrument.volume_cf:"),
        ("bore_mm = 4.699", "bore_mm = 7", "devices.branch.bore_mm:"),
        ("icecore-sim", "flowcam-general", "flowcam.model: .* --model"),
        ("[ice]", '[ice]\nposition = "log"', "ice.position:"),
        ("ports/meter", "ports/other", "devices.meter.port:"),
        ("flowcam = [", "flowcm = [", "tubes.flowcm:"),
        ("[instrument]", "[instrument]\num_per_px = 2", "instrument.um_per_px: .* calibrated_um_per_px"),
    ],
)
def test_uncorrectable_key_is_named_in_error(line_run, settings_path, old_text, new_text, expected_pattern):
    replace_in_file(settings_path, old_text, new_text)
    with pytest.raises(SettingsError) as error_info:
        run_recompute(line_run.path, "--settings", settings_path)
    assert re.search(expected_pattern, format_message(error_info.value.message))
    assert not list(line_run.path.parent.glob("*-new.h5"))


def test_complete_line_settings_do_not_replace_delay_calibration(line_run, settings_path, tmp_path):
    tubes = [{"volume_ml": 0.63, "flow": "meter"}, {"volume_ml": 0.012, "flow": "branch"}]
    calibration = {"kind": "delay", "subject": "flowcam", "tubes": tubes, "delay_s": 58, "rise_s": 1}
    (tmp_path / "delay.json").write_text(
        json.dumps(calibration | {"format_version": 1, "made_utc": "2026-01-01T00:00Z"})
    )
    calibrated_run = run_recompute(line_run.path, "--calibration", tmp_path / "delay.json")
    with pytest.raises(SettingsError, match=r"tubes\.flowcam: the run has a delay calibration"):
        run_recompute(calibrated_run.path, "--settings", settings_path)
    settings_path.write_text(
        '[tubes]\nflowcam = [{volume_ml = 0.63, flow = "meter"}, {volume_ml = 0.01, flow = "branch"}]'
    )
    assert set(get_depth_shifts_m(run_recompute(calibrated_run.path, "--settings", settings_path), line_run)) == {0}


@pytest.mark.parametrize("first_um_per_px", [None, 0.5])
@pytest.mark.parametrize("option", ["--settings", "--um-per-px"])
def test_recomputed_pixel_size_matches_recording_with_that_size(record_run, tmp_path, first_um_per_px, option):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    cv2.imwrite(image_directory / "disc.tif", cv2.circle(np.full((80, 80), 200, np.uint8), (40, 40), 15, 60, -1))
    settings_path = tmp_path / "px.toml"
    settings_path.write_text("[instrument]\num_per_px = 2.0")
    original_run = record_run(image_directory, instrument={"um_per_px": first_um_per_px})
    run = run_recompute(original_run.path, option, settings_path if option == "--settings" else 2)
    pd.testing.assert_frame_equal(run.particles, record_run(image_directory, instrument={"um_per_px": 2.0}).particles)
    assert run.particles.diameter_abd_um.tolist() == [pytest.approx(55, abs=8)]
    assert run.summary()["samples"][0]["um_per_px"] == 2
