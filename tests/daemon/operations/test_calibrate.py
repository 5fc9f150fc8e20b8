"""Bead, blank and recovery calibrations are measured by `calibrate`, and applied by `process` and `recompute`.

Beads of a known diameter give the pixel size. Blanks are clean water, and give the background. Recovery is the measured
concentration divided by a reference value.
"""

import json

import numpy as np
import pytest

import meltline
from meltline_simulators.flowcam.camera import FlowCellScene
from meltline_simulators.flowcam.populations import ParticlePopulation
from tests.helpers.commands import run_command, run_json_command
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run


def test_bead_calibration_rescales_particle_sizes_and_imaged_volume(record_run, run_directory, tmp_path):
    calibration_directory = tmp_path / "calibrations"
    scene = FlowCellScene(2, [ParticlePopulation("dust", 1, 5, 0.01, 1.05)], optics=SMALL_OPTICS)
    bead_run = record_run(simulate_run(tmp_path / "beads", 60, scene=scene))
    arguments = ("calibrate", "beads", bead_run.path, "-o", calibration_directory)
    assert "too far from 20" in run_command(*arguments, "--diameter-um", 20).stderr
    assert run_command(*arguments, "--diameter-um", 5.5).returncode == 0
    calibration = json.loads(next(calibration_directory.iterdir()).read_text())
    scale_factor = calibration["um_per_px"] / SMALL_OPTICS.um_per_px
    assert scale_factor == pytest.approx(1.1, rel=0.03)

    uncalibrated_run = record_run(run_directory)
    expected_volume_ml = uncalibrated_run.summary()["imaged_volume_ml"] * scale_factor**2
    expected_volumes_um3 = uncalibrated_run.particles.volume_abd_um3 * scale_factor**3
    for command, input_path in (("process", run_directory), ("recompute", uncalibrated_run.path)):
        output_path = tmp_path / f"{command}.h5"
        summary = run_json_command(command, input_path, "-o", output_path, "--calibration", calibration_directory)
        assert summary["imaged_volume_ml"] == pytest.approx(expected_volume_ml)
        particles = meltline.open_run(output_path).particles
        np.testing.assert_allclose(particles.volume_abd_um3, expected_volumes_um3, rtol=1e-5)


def test_blanks_are_subtracted_and_recovery_divides_the_net_result(record_run, run_directory, tmp_path):
    calibration_directory = tmp_path / "calibrations"
    net_path = tmp_path / "net.h5"
    for seed in range(4):
        simulate_run(tmp_path / "blanks" / f"b{seed}", 30, scene=FlowCellScene(0.3, optics=SMALL_OPTICS), seed=seed)
    blank_run = record_run(tmp_path / "blanks")
    sample_run = record_run(run_directory)
    blanks_per_ml = [sample["concentration_per_ml"] for sample in blank_run.summary()["samples"]]
    assert "needs 3 blanks" in run_command("calibrate", "blanks", sample_run.path).stderr
    assert run_command("calibrate", "blanks", blank_run.path, "-o", calibration_directory).returncode == 0

    net_summary = run_json_command("recompute", sample_run.path, "-o", net_path, "--calibration", calibration_directory)
    level_per_ml = np.median(blanks_per_ml)
    expected_limit = level_per_ml + 3 * np.std(blanks_per_ml, ddof=1)
    assert net_summary["calibrations"][0]["number_per_ml"]["(all)"]["detection_limit"] == pytest.approx(expected_limit)
    assert net_summary["net_concentration_per_ml"] == pytest.approx(net_summary["concentration_per_ml"] - level_per_ml)
    assert net_summary["below_detection_limit"] is False

    coarse_summary = meltline.open_run(net_path, min_diameter_um=3).summary()
    coarse_blanks = meltline.open_run(blank_run.path, min_diameter_um=3).summary()["samples"]
    coarse_level_per_ml = np.median([sample["concentration_per_ml"] for sample in coarse_blanks])
    expected_per_ml = coarse_summary["concentration_per_ml"] - coarse_level_per_ml
    assert coarse_summary["net_concentration_per_ml"] == pytest.approx(expected_per_ml)

    net_ng_ml = net_summary["net_mass_concentration_ng_ml"]
    reference_path = tmp_path / "coulter.csv"
    reference_path.write_text(f"Sample,Mass (ppm)\nICE,{net_ng_ml / 860}")
    assert "0.860" in run_command("calibrate", "recovery", net_path, reference_path, "-o", calibration_directory).stdout
    recovered_summary = run_json_command(
        "recompute", sample_run.path, "-o", tmp_path / "both.h5", "--calibration", calibration_directory
    )
    assert recovered_summary["net_mass_concentration_ng_ml"] == pytest.approx(net_ng_ml / 0.86)
