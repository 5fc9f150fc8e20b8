"""Confirmed concentrations are null, or have a wider interval, where particles are unreviewed.

A confirmed concentration counts only the particles that a reviewer has accepted for the class.
"""

import pytest

import meltline
from tests.helpers.reviewer import ScriptedReviewer
from tests.helpers.simulated_flowcam import simulate_run


def test_unreviewed_classes_and_samples_have_null_concentrations(record_run, run_directory):
    simulate_run(run_directory.parent / "other", 20, seed=5)
    run = record_run(run_directory.parent, model="icecore-sim")
    dust = run.particles.query("sample == 'ice' and class_name == 'dust'")
    ScriptedReviewer(run.path).submit_labels(dust.particle_id, "dust")
    run = meltline.open_run(run.path)
    samples = {sample["name"]: sample for sample in run.summary()["samples"]}
    reviewed_classes = samples["ice"]["review"]["classes"]
    expected_per_ml = samples["ice"]["classes"]["dust"]["concentration_per_ml"]
    assert reviewed_classes.pop("dust")["confirmed_per_ml"] == pytest.approx(expected_per_ml, rel=1e-5)
    assert reviewed_classes
    for class_review in [*reviewed_classes.values(), *samples["other"]["review"]["classes"].values()]:
        assert class_review["confirmed_per_ml"] is None and class_review["confirmed_or_maybe_interval_per_ml"] is None
    reviewed_bins = run.bins().dropna(subset="confirmed_per_ml")
    assert set(reviewed_bins["sample"]) == {"ice"} and set(reviewed_bins.class_name) == {"dust", "(all)"}


def test_interval_of_a_partly_reviewed_class_covers_its_unreviewed_particles(flow_run_path):
    dust = meltline.open_run(flow_run_path).particles.query("class_name == 'dust' and weight > 0")
    ScriptedReviewer(flow_run_path).submit_labels(dust.particle_id[:5], "dust")
    summary = meltline.open_run(flow_run_path).summary()
    low_per_ml, high_per_ml = summary["review"]["classes"]["dust"]["confirmed_interval_per_ml"]
    assert low_per_ml < summary["classes"]["dust"]["concentration_per_ml"] < high_per_ml
