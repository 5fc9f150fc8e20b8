"""Outside a classifier's pixel size range, particles are unclassified but their embeddings are still stored."""

import json

import h5py
import numpy as np
import pytest

import meltline
from tests.helpers.commands import run_command

MODEL = "icecore-sim"
OUT_OF_RANGE_UM_PER_PX = 0.7


def assert_unclassified_with_embeddings(path):
    run = meltline.open_run(path)
    assert set(run.particles.class_name) == {"unclassified"}
    with h5py.File(path, "r", swmr=True, locking=False) as file:
        for name in ("score", "novelty", "probabilities"):
            assert np.isnan(file[f"particles/{name}"][:]).all()
        assert file["particles/embedding"][:].any(axis=1).all()


def write_bead_calibration(path, um_per_px):
    """Write a calibration file that sets the pixel size to `um_per_px`, and return `path`."""
    beads = {"kind": "beads", "um_per_px": um_per_px, "diameter_um": 10, "beads": 100, "spread": 0.01}
    path.write_text(
        json.dumps(beads | {"edge_gradient": None, "format_version": 1, "made_utc": "2025-01-01T00:00:00Z"})
    )
    return path


def test_pipeline_classifies_only_within_range(run_directory, record_run):
    assert "dust" in set(record_run(run_directory, model=MODEL).particles.class_name)
    assert_unclassified_with_embeddings(
        record_run(run_directory, model=MODEL, instrument={"calibrated_um_per_px": OUT_OF_RANGE_UM_PER_PX}).path
    )


def test_recompute_does_not_classify_outside_range(run_directory, record_run, tmp_path):
    result = run_command(
        "recompute",
        record_run(run_directory, instrument={"calibrated_um_per_px": OUT_OF_RANGE_UM_PER_PX}).path,
        "-o",
        tmp_path / "new.h5",
        "--model",
        MODEL,
    )
    assert result.returncode == 0, result.stderr
    assert_unclassified_with_embeddings(tmp_path / "new.h5")


@pytest.mark.parametrize("model_options", [(), ("--model", MODEL)])
def test_corrected_pixel_size_outside_range_removes_classes(run_directory, record_run, tmp_path, model_options):
    calibration = write_bead_calibration(tmp_path / "beads.json", OUT_OF_RANGE_UM_PER_PX)
    run_path = record_run(run_directory, model=MODEL).path
    result = run_command("recompute", run_path, "-o", tmp_path / "new.h5", "--calibration", calibration, *model_options)
    assert result.returncode == 0, result.stderr
    assert_unclassified_with_embeddings(tmp_path / "new.h5")


def test_corrected_pixel_size_inside_range_requires_model(run_directory, record_run, tmp_path):
    run_path = record_run(run_directory, model=MODEL, instrument={"calibrated_um_per_px": OUT_OF_RANGE_UM_PER_PX}).path
    calibration = write_bead_calibration(tmp_path / "beads.json", 0.275)
    arguments = ("recompute", run_path, "-o", tmp_path / "new.h5", "--calibration", calibration)
    result = run_command(*arguments)
    assert result.returncode == 2
    assert "give that model with --model" in result.stderr
    assert run_command(*arguments, "--model", MODEL).returncode == 0
    expected = record_run(run_directory, model=MODEL).particles.class_name.tolist()
    assert meltline.open_run(tmp_path / "new.h5").particles.class_name.tolist() == expected
