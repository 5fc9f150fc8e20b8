"""Test groups of similar particles, teaching a model from a review, and the audit of its counts."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import meltline
from meltline.review.clustering import assign_size_bins, cluster_particles, sample_evenly
from meltline_calibration.statistics.stratified_audit import StratumCounts, estimate_stratified_count
from meltline_core.errors import SettingsError
from meltline_models.classification.manifest import ClassifierModel
from tests.helpers.commands import run_command
from tests.helpers.in_process_pipeline import record_in_process
from tests.helpers.reviewer import ScriptedReviewer, get_particle_ids
from tests.helpers.simulated_flowcam import simulate_run

CLASSES = ("fine", "medium", "coarse")


@pytest.fixture(scope="module")
def unclassified_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teaching")
    return record_in_process(simulate_run(directory / "ice", 200), directory / "run.h5")


@pytest.fixture(scope="module")
def true_classes(unclassified_run):
    """Return the size tercile of each particle, by id."""
    diameters_um = unclassified_run.particles.set_index("particle_id").diameter_abd_um
    return pd.qcut(diameters_um.rank(method="first"), 3, CLASSES).astype(str)


@pytest.fixture
def reviewer(unclassified_run, tmp_path):
    return ScriptedReviewer(shutil.copy(unclassified_run.path, tmp_path / "run.h5"))


def label_examples(reviewer, true_classes, example_slice=slice(12)):
    for class_name in CLASSES:
        reviewer.submit_labels(true_classes.index[true_classes == class_name][example_slice], class_name)


def fit_model(reviewer):
    return reviewer.session.teacher.fit_candidate(reviewer.session.create_teaching_snapshot())


def teach_model(reviewer):
    reviewer.session.teacher.apply_candidate(fit_model(reviewer)["key"])
    return reviewer.session.get_teaching_status()


def open_reviewed_run(reviewer):
    return meltline.open_run(reviewer.session.particle_index.run_path)


def answer_audit(reviewer, audit_key, true_classes, max_count=200):
    particle_ids = get_particle_ids(reviewer.fetch_page(max_count, audit=audit_key))
    labels = [{"particle_id": particle_id, "class_name": true_classes[particle_id]} for particle_id in particle_ids]
    reviewer.submit_request("decide", labels=labels)
    return particle_ids


@pytest.mark.unit
def test_rare_large_particles_form_their_own_groups():
    rng = np.random.default_rng(1)
    kinds = rng.choice(3, 200_000, p=[0.9996, 0.0002, 0.0002])
    sizes_px = np.where(kinds > 0, 200, 12) * rng.lognormal(0, 0.3, len(kinds))
    indices = sample_evenly(assign_size_bins(sizes_px), 1000, rng)
    assert len(set(indices)) == 1000
    assert np.count_nonzero(kinds[indices]) == np.count_nonzero(kinds)
    embeddings = (rng.normal(0, 20, (3, 64))[kinds[indices]] + rng.normal(0, 10, (1000, 64))).astype(np.int8)
    clusters = cluster_particles(embeddings, sizes_px[indices], 12, rng)
    assert all(len(set(kinds[indices[members]])) == 1 for members in clusters)
    assert len(cluster_particles(embeddings[:1].repeat(50, axis=0), np.ones(50), 12, rng)) == 1


def test_groups_are_reproducible_and_only_shown_members_are_confirmed(reviewer, true_classes):
    session = reviewer.session
    groups = session.create_groups(None)["groups"]
    assert [group["particles"] for group in session.create_groups(None)["groups"]] == [
        group["particles"] for group in groups
    ]
    assert sum(group["count"] for group in groups) == len(true_classes)
    assert groups[0]["size_range_um"][0] > groups[-1]["size_range_um"][1]

    group = max(groups, key=lambda group: group["count"])
    shown_ids = get_particle_ids(group["particles"])
    further_ids = get_particle_ids(session.list_group_members(group["key"], len(shown_ids))["particles"])
    assert further_ids
    assert not set(further_ids) & set(shown_ids)
    subgroups = session.create_groups(group["key"])["groups"]
    assert len(subgroups) == 3
    assert sum(subgroup["count"] for subgroup in subgroups) == group["count"]

    reviewer.submit_labels(shown_ids, "dust", key="group")
    reviewer.submit_labels(further_ids[:1], "soot")
    assert sum(group["count"] for group in session.create_groups(None)["groups"]) == len(true_classes) - 25
    with pytest.raises(SettingsError, match="nothing to undo"):
        ScriptedReviewer(None, "Bo", session).submit_request("undo", target="group")
    reviewer.submit_request("undo", target="group")
    assert session.get_teaching_status()["label_counts"] == {"soot": 1}


def test_uncertain_disputed_and_scarce_labels_are_not_taught(reviewer, true_classes):
    with pytest.raises(SettingsError, match="so far there is none"):
        fit_model(reviewer)
    label_examples(reviewer, true_classes, slice(5))
    reviewer.submit_labels(true_classes.index[-2:], "soot")
    reviewer.submit_labels(true_classes.index[-8:-2], "fine", "maybe")
    disputed_id = true_classes.index[true_classes == "coarse"][0]
    ScriptedReviewer(None, "Bo", reviewer.session).submit_labels([disputed_id], "fine")
    preview = fit_model(reviewer)
    rows = {row["class_name"]: row for row in preview["classes"]}
    assert [rows[name]["labels"] for name in (*CLASSES, "soot")] == [5, 5, 4, 2]
    assert (rows["soot"]["recall"], rows["soot"]["new_count"]) == (None, None)
    assert "soot has 2" in preview["notes"][0]
    assert "coarse has 4" in preview["notes"][1]
    assert preview["notes"][2].endswith(": 7.")
    assert open_reviewed_run(reviewer).config.model is None


def test_preview_warns_until_every_group_has_labels(reviewer):
    groups = reviewer.session.create_groups(None)["groups"]
    reviewer.submit_labels(get_particle_ids(groups[0]["particles"] + groups[1]["particles"]), "coarse")
    reviewer.submit_labels(get_particle_ids(groups[-1]["particles"]), "fine")
    assert "groups without a label" in " ".join(fit_model(reviewer)["notes"])
    for group in groups[2:-1]:
        reviewer.submit_labels(get_particle_ids(group["particles"]), "medium")
    assert "groups without a label" not in " ".join(fit_model(reviewer)["notes"])


def test_applied_model_gives_the_previewed_counts_and_can_be_reverted(reviewer, true_classes):
    session = reviewer.session
    label_examples(reviewer, true_classes)
    preview = fit_model(reviewer)
    session.teacher.apply_candidate(preview["key"])
    session.teacher.apply_candidate(preview["key"])
    status = session.get_teaching_status()
    assert (status["revision"], [model["name"] for model in status["models"]]) == (1, [None, "taught-1"])
    run = open_reviewed_run(reviewer)
    summary_counts = Counter({name: row["counted"] for name, row in run.summary()["classes"].items()})
    assert summary_counts == Counter(status["counts"])
    assert summary_counts == Counter({row["class_name"]: row["new_count"] or 0 for row in preview["classes"]})
    particles = run.particles.set_index("particle_id")
    assert (particles.class_name == true_classes).mean() > 0.55
    scores = [card["score"] for card in reviewer.fetch_page(10, order="uncertainty")]
    assert scores == pytest.approx(particles.score[particles.review_class == ""].nsmallest(10).tolist(), abs=1e-3)

    session.teacher.select_model(0, status["revision"])
    assert session.get_teaching_status()["counts"] == {"unclassified": summary_counts.total()}
    with pytest.raises(SettingsError, match="changed the run's model meanwhile"):
        session.teacher.select_model(1, status["revision"])


def test_one_of_two_simultaneous_applications_is_refused(reviewer, true_classes):
    label_examples(reviewer, true_classes)
    keys = [fit_model(reviewer)["key"]]
    label_examples(reviewer, true_classes, slice(12, 20))
    keys.append(fit_model(reviewer)["key"])
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(reviewer.session.teacher.apply_candidate, key) for key in keys]
    assert [future.exception().code for future in futures if future.exception()] == ["model_revision_mismatch"]
    assert len(open_reviewed_run(reviewer).config.list_models()) == 2


def test_count_audit_corrects_counts_and_vouches_only_for_its_model(reviewer, true_classes, tmp_path):
    session = reviewer.session
    label_examples(reviewer, true_classes)
    teach_model(reviewer)
    taught_ids = set(open_reviewed_run(reviewer).reviews.particle_id)
    reviewer.submit_request("count_audit", key="first")
    offered_ids = get_particle_ids(reviewer.fetch_page(200, audit="first"))
    assert not taught_ids & set(offered_ids)
    reviewer.submit_labels(offered_ids[:1], "fine", "no")
    assert session.get_teaching_status()["count_audit"]["reviewed"] == 0
    assert answer_audit(reviewer, "first", true_classes) == offered_ids
    audit = open_reviewed_run(reviewer).summary()["review"]["count_audit"]
    assert audit == session.get_teaching_status()["count_audit"]
    assert (audit["reviewed"], audit["finished_rounds"]) == (len(offered_ids), 1)
    assert sum(row["count"] for row in audit["classes"].values()) == pytest.approx(audit["population"])
    assert "corrected by audit" in run_command("summary", session.particle_index.run_path).stdout
    open_reviewed_run(reviewer).export(tmp_path / "report.html")
    assert "Corrected by audit" in (tmp_path / "report.html").read_text()

    assert teach_model(reviewer)["count_audit"] is None
    taught_ids |= set(offered_ids)
    reviewer.submit_request("audit", key="class", choice={"class_name": "fine"}, size=2000)
    assert not taught_ids & set(session._reviews.actions["class"].details["particle_ids"])
    reviewer.submit_request("count_audit", key="second")
    while (audit := session.get_teaching_status()["count_audit"])["reviewed"] < audit["drawn"]:
        assert not taught_ids & set(answer_audit(reviewer, "second", true_classes))
    confirmed = open_reviewed_run(reviewer).summary()["review"]["classes"]
    for class_name in CLASSES:  # An audit of every particle is exact.
        assert audit["classes"][class_name]["count_interval"] == [confirmed[class_name]["confirmed"]] * 2

    session.teacher.select_model(1, 2)
    assert session.get_teaching_status()["count_audit"]["key"] == "first"


def test_display_names_and_groups_of_classes_select_particles(flowcam_directories, tmp_path):
    model_directory = shutil.copytree(ClassifierModel.open("icecore-sim").directory, tmp_path / "model")
    manifest = json.loads((model_directory / "manifest.json").read_text())
    manifest |= {"display_names": {"camp": "Campanian tephra"}, "groups": {"camp": "mineral", "dust": "mineral"}}
    (model_directory / "manifest.json").write_text(json.dumps(manifest))
    run = record_in_process(flowcam_directories["run"], tmp_path / "run.h5", str(model_directory))
    reviewer = ScriptedReviewer(run.path)
    assert reviewer.session.get_overview()["display_names"] == {"camp": "Campanian tephra"}
    mineral_ids = run.particles.particle_id[run.particles.class_name.isin(["camp", "dust"])]
    assert set(get_particle_ids(reviewer.fetch_page(10_000, class_name="mineral", order="recorded"))) == set(
        mineral_ids
    )
    reviewer.submit_request("audit", key="class", choice={"class_name": "mineral"}, size=5)
    reviewer.submit_labels(get_particle_ids(reviewer.fetch_page(audit="class")), "campanian TEPHRA")
    reviewer.submit_request("count_audit", key="all")
    reviewer.submit_labels(get_particle_ids(reviewer.fetch_page(200, audit="all")), "dust")
    review = open_reviewed_run(reviewer).summary()["review"]
    assert review["classes"]["camp"]["confirmed"] == 5
    assert review["audits"][0]["confirmed"]["precision"] == 1
    assert review["count_audit"]["groups"]["mineral"]["count"] == pytest.approx(review["count_audit"]["population"])


def test_run_with_only_a_detector_is_taught_with_debris(slide_run_path):
    reviewer = ScriptedReviewer(slide_run_path)
    particle_ids = get_particle_ids(reviewer.fetch_page(order="recorded"))
    reviewer.submit_labels(particle_ids[:3], "Betula")
    reviewer.submit_labels(particle_ids[3:6], "pollen", "no")
    status = teach_model(reviewer)
    assert status["label_counts"] == {"Betula": 3, "debris": 3}
    assert status["counts"]["candidate"] == 0


@pytest.mark.unit
@pytest.mark.parametrize("true_fractions", [(0.9, 0.02, 0.3), (0.5, 0.5, 0.5), (1, 0.001, 0)])
def test_stratified_interval_has_95_percent_coverage(true_fractions):
    rng = np.random.default_rng(0)
    populations = np.array([300, 20_000, 900])
    true_counts = (populations * true_fractions).astype(int)
    draws = rng.hypergeometric(true_counts, populations - true_counts, 32, (1000, 3)).tolist()
    estimates = [
        estimate_stratified_count(list(map(StratumCounts, populations.tolist(), [32] * 3, counts, counts, strict=True)))
        for counts in draws
    ]
    assert np.mean([low <= true_counts.sum() <= high for _, low, high in estimates]) >= 0.95
    standard_error = np.std([estimate.value for estimate in estimates]) / np.sqrt(len(estimates))
    assert abs(np.mean([estimate.value for estimate in estimates]) - true_counts.sum()) < 4 * standard_error
