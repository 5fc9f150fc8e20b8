"""Test teaching and audits where they cannot cover every particle: thinned crops, and a melt line's finished files."""

import pytest

import meltline
from meltline.melt_line.config_loader import load_line_config
from meltline.review.audit_sampling import draw_count_audit
from meltline.review.session import ReviewSession
from meltline_results.reviews.records import ReviewDecision
from meltline_results.reviews.state import ReviewState
from meltline_results.reviews.training_labels import select_training_labels
from meltline_results.storage.recorder import RunRecorder
from meltline_results.storage.run_paths import RunPaths
from meltline_simulators.melt_line.simulator import LineSimulator
from tests.helpers.reviewer import ScriptedReviewer, get_particle_ids


def complete_count_audit(run_path, class_by_id):
    """Answer every particle of a count audit with its class in `class_by_id`, and return the audit's summary."""
    reviewer = ScriptedReviewer(run_path)
    reviewer.submit_request("count_audit", key="audit")
    while particle_ids := get_particle_ids(reviewer.fetch_page(200, audit="audit")):
        labels = [{"particle_id": particle_id, "class_name": class_by_id[particle_id]} for particle_id in particle_ids]
        reviewer.submit_request("decide", labels=labels)
    return meltline.open_run(run_path).summary()["review"]["count_audit"]


@pytest.mark.parametrize("recorded_model", ["icecore-sim", "three"], ids=["retained", "embedded"])
def test_count_audit_weights_thinned_rows_by_their_recorded_class(
    recorded_model, record_run, flowcam_directories, size_models
):
    model = size_models.get(recorded_model, recorded_model)
    thinned_class = record_run(flowcam_directories["run"], model=model).particles.class_name.mode()[0]
    run = record_run(flowcam_directories["run"], model=model, storage={"keep_crops": {thinned_class: 0.4}})
    expected_count = run.summary()["classes"][thinned_class]["counted"]
    particles = meltline.apply_model(run.path, size_models["two"]).particles.set_index("particle_id")
    true_classes = (particles.class_name_0 == thinned_class).map({True: "thinned", False: "complete"})

    strata = draw_count_audit(ReviewSession(run.path).particle_index, ReviewState())["strata"]
    assert all(true_classes[stratum["particle_ids"]].nunique() <= 1 for stratum in strata)
    audit = complete_count_audit(run.path, true_classes)

    unsampled_count = sum(stratum["population"] for stratum in strata if not stratum["particle_ids"])
    assert unsampled_count < 0.05 * expected_count
    assert audit["classes"]["thinned"]["count"] + unsampled_count == pytest.approx(expected_count)


def test_class_without_crops_keeps_its_count_in_an_audit(record_run, flowcam_directories):
    run = record_run(flowcam_directories["run"], model="icecore-sim", storage={"keep_crops": {"dust": 0}})
    audit = complete_count_audit(run.path, dict.fromkeys(run.particles.particle_id, "soot"))
    dust = audit["classes"]["dust"]
    assert dust["model"] > 0
    assert (dust["count"], dust["count_interval"][0]) == (dust["model"], 0)
    assert sum(row["count"] for row in audit["classes"].values()) == pytest.approx(audit["population"])


def test_preview_and_class_audit_state_that_they_omit_rows_without_crops(record_run, flowcam_directories, tmp_path):
    run = record_run(flowcam_directories["run"], model="icecore-sim", storage={"keep_crops": {"dust": 0.5}})
    particle_ids = run.particles.query("crop_channels > 0").sort_values("diameter_abd_um").particle_id
    reviewer = ScriptedReviewer(run.path)
    reviewer.submit_labels(particle_ids[:8], "dust")
    reviewer.submit_labels(particle_ids[-8:], "ash")
    preview = reviewer.session.teacher.fit_candidate(reviewer.session.create_teaching_snapshot())
    assert "have no stored image" in " ".join(preview["notes"])
    reviewer.session.teacher.apply_candidate(preview["key"])

    reviewer.submit_request("audit", key="audit", choice={"class_name": "dust"}, size=2000)
    reviewer.submit_labels(get_particle_ids(reviewer.fetch_page(audit="audit")), "dust")

    run = meltline.open_run(run.path)
    (audit,) = run.summary()["review"]["audits"]
    assert audit["population"] == audit["drawn"]
    run.export(tmp_path / "report.html")
    assert "(only status unreviewed, image kept)" in (tmp_path / "report.html").read_text()


def test_status_marks_only_the_finished_file_of_a_line_as_rolled_over(flow_run_path, tmp_path):
    with LineSimulator(tmp_path / "line") as simulator:
        run_config = load_line_config(simulator.settings_path).job
    run_paths = RunPaths(tmp_path / "line.h5")
    recorder = RunRecorder(run_paths, run_config, "")
    recorder.seal_run()
    assert ReviewSession(run_paths.path).get_teaching_status()["is_rolled_over"]
    assert not ReviewSession(flow_run_path).get_teaching_status()["is_rolled_over"]


@pytest.mark.unit
def test_rejected_detections_join_the_reviewers_debris_class():
    outcomes = [ReviewDecision(1, "Debris", "yes", "", 0), ReviewDecision(2, "pollen", "no", "", 0)]
    assert select_training_labels(outcomes, detects_candidates=True) == {1: "Debris", 2: "Debris"}
