"""Stuck and repeated particles are flagged, and do not bias the concentration. All data are simulated.

A stuck particle stays at one position in the flow cell over many frames. A repeated particle moves, but appears in two
consecutive frames; its column `sighting` is then above 1.
"""

import numpy as np
import pandas as pd
import pytest

import meltline
from meltline_results.aggregation import derived_columns
from meltline_results.storage import reader
from meltline_simulators.flowcam.camera import FlowCellScene
from tests.helpers.simulated_flowcam import SMALL_OPTICS, simulate_run

CALIBRATION_FRAME_COUNT = 32
"""The offset from the frame numbers in `truth.tsv` to those of the run, which also count calibration frames."""
MAX_MATCH_DISTANCE_PX = 4


@pytest.fixture(scope="module")
def artefact_directory(tmp_path_factory):
    """Return a FlowCam run with stuck particles, and with consecutive frames that overlap."""
    scene = FlowCellScene(stuck_particle_count=2, overlap_fraction=0.4, optics=SMALL_OPTICS)
    return simulate_run(tmp_path_factory.mktemp("artefacts") / "ice", 500, scene=scene, seed=3)


def join_with_ground_truth(run, input_directory):
    """Return the particles of `run` that are not at the edge, each with its true values in columns `*_true`."""
    truth = pd.read_csv(input_directory / "truth.tsv", sep="\t")
    truth["frame"] += CALIBRATION_FRAME_COUNT
    truth["sighting"] = truth.groupby("particle").cumcount() + 1
    pairs = run.particles[~run.particles.edge].merge(truth, on="frame", suffixes=("", "_true"))
    distances_px = np.hypot(pairs.x_px - pairs.x_px_true, pairs.y_px - pairs.y_px_true)
    return pairs[distances_px < MAX_MATCH_DISTANCE_PX]


def test_stuck_and_repeated_particles_are_flagged(record_run, artefact_directory):
    pairs = join_with_ground_truth(record_run(artefact_directory), artefact_directory)
    assert pairs.stuck[pairs.stuck_true].mean() > 0.99
    assert not pairs.stuck[~pairs.stuck_true].any()
    moving_pairs = pairs[~pairs.stuck_true]
    is_flagged_repeat = moving_pairs.sighting > 1
    assert is_flagged_repeat[moving_pairs.sighting_true > 1].mean() > 0.85
    assert is_flagged_repeat[moving_pairs.sighting_true == 1].mean() < 0.01


def test_concentration_is_unbiased_by_stuck_and_repeated_particles(record_run, artefact_directory):
    summary = record_run(artefact_directory).summary()
    true_per_ml = 3 / SMALL_OPTICS.frame_volume_ml
    low_per_ml, high_per_ml = summary["concentration_interval_per_ml"]
    assert low_per_ml < true_per_ml < high_per_ml < summary["raw_concentration_per_ml"] * 0.75
    assert summary["counted"] / summary["effective_volume_ml"] == pytest.approx(summary["concentration_per_ml"])
    assert summary["effective_volume_ml"] == pytest.approx(0.6 * summary["imaged_volume_ml"], rel=0.08)


def test_results_do_not_depend_on_block_size(record_run, artefact_directory, monkeypatch):
    reference_run = record_run(artefact_directory)
    expected_particles = reference_run.particles
    expected_ng_ml = reference_run.summary()["mass_concentration_ng_ml"]
    monkeypatch.setattr(reader, "ROWS_PER_BLOCK", 97)
    monkeypatch.setattr(derived_columns, "_ROW_RANGES_PER_BLOCK", 1)
    run = meltline.open_run(record_run(artefact_directory).path)
    pd.testing.assert_frame_equal(run.particles, expected_particles)
    assert run.summary()["mass_concentration_ng_ml"] == pytest.approx(expected_ng_ml)


def test_high_concentration_causes_few_false_flags(record_run, tmp_path):
    input_directory = simulate_run(tmp_path / "ice", 80, scene=FlowCellScene(25, optics=SMALL_OPTICS))
    flag_counts = record_run(input_directory).summary()["flags"]
    assert flag_counts["stuck"] <= 2
    assert flag_counts["repeats"] <= 12
