"""Read and compare run files."""

import h5py
import pandas as pd
import pytest

import meltline


def compute_tephra_depth_m(particles):
    """Return the median depth of the tephra particles that are not stuck."""
    return particles.depth_m[particles.class_name.isin(["camp", "grim"]) & ~particles.stuck].median()


def format_rejections(run):
    """Return all rejections of `run` as one string of "file: reason" entries."""
    return " | ".join(run.rejections.file + ": " + run.rejections.reason) if len(run.rejections) else ""


def read_live_summary(run_path):
    """Return the summary of a run, or counts of -1 while its file does not exist."""
    if not run_path.exists():
        return {"particles": -1, "items": {"committed": -1}}
    return meltline.open_run(run_path).summary()


def assert_same_rows(run_path, expected_run_path):
    """Assert that two run files hold the same particles, probabilities, crops, items and volume."""
    actual = meltline.open_run(run_path)
    expected = meltline.open_run(expected_run_path)
    pd.testing.assert_frame_equal(actual.particles, expected.particles)
    pd.testing.assert_frame_equal(actual.probabilities, expected.probabilities)
    for particle_id in actual.particles.particle_id[:: max(len(actual.particles) // 10, 1)]:
        assert (actual.crop(particle_id) == expected.crop(particle_id)).all()
    assert actual.summary()["items"] == expected.summary()["items"]
    assert actual.summary()["imaged_volume_ml"] == pytest.approx(expected.summary()["imaged_volume_ml"])


def read_committed_count(run_path):
    """Return the number of committed items, read with plain h5py as another program would."""
    try:
        with h5py.File(run_path, "r", swmr=True, locking=False) as file:
            return int(file["commits/rows"][-1]["items"])
    except FileNotFoundError:
        return 0
