"""Run files, models and calibrations of format version 1 open with all their data, and crashed runs resume.

`write_archive.py` wrote these files, with the values that its release read from them in `expected/`. A sealed run is a
finished one; a crashed run still has its journal, the SQLite file to which results are written first.
"""

import json
import shutil
import signal

import h5py
import numpy as np
import pandas as pd
import pytest

import meltline
from meltline_core.schema.calibrations import read_calibrations
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.detection.manifest import DetectorModel
from meltline_simulators.melt_line.simulator import LineSimulator
from tests.helpers.commands import run_command, stop_command
from tests.helpers.line_process import start_line
from tests.helpers.polling import wait_until
from tests.helpers.reviewer import ScriptedReviewer
from tests.helpers.run_files import read_live_summary

MEASURED_COLUMNS = ["particle_id", "sample", "source_file", "source_id", "frame", "diameter_abd_um", "area_px2"]


def read_expected_table(directory, name, table):
    return pd.read_parquet(directory / "expected" / f"{name}.{table}.parquet")


def read_expected_summary(directory, name):
    return json.loads((directory / "expected" / f"{name}.summary.json").read_text())


def find_line_runs(directory):
    """Return the paths of the melt line's sealed run file and its crashed one, in that order."""
    return sorted(directory.glob("line/runs/*.h5"))


def assert_same_values(actual, expected):
    """Compare all columns of `expected`. Later releases may add columns."""
    actual = actual[list(expected.columns)].reset_index(drop=True)
    options = {"check_dtype": False, "check_categorical": False}
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), **options)


def assert_same_particles(actual, expected):
    """Compare what the input alone determines. Scores differ between processors in their last digits."""
    assert_same_values(actual.sort_values("particle_id"), expected.sort_values("particle_id")[MEASURED_COLUMNS])


def copy_detector_at_recorded_scale(run_path, output_directory):
    """Return a copy of the shipped detector that divides a slide into the same windows as in `run_path`."""
    detector = DetectorModel.open("pollen-detector")
    shutil.copytree(detector.directory, output_directory)
    scale = meltline.open_run(run_path).config.detector.scale
    detector.with_manifest_fields(scale=scale).manifest.save(output_directory)
    return DetectorModel.open(output_directory)


def test_sealed_runs_open_with_all_rows_images_and_reviews(archive_directory):
    paths = {name: archive_directory / f"{name}.h5" for name in ("flow", "calibrated", "slide", "sector")}
    for name, path in (paths | {"line": find_line_runs(archive_directory)[0]}).items():
        run = meltline.open_run(path)
        summary = run.summary()
        expected_summary = read_expected_summary(archive_directory, name)
        particles = run.particles.query("particle_id > 0")  # drawn grains have no row in the file
        assert run.sealed
        assert_same_values(particles, read_expected_table(archive_directory, name, "particles"))
        assert_same_values(run.reviews, read_expected_table(archive_directory, name, "reviews"))
        for key in ("particles", "counted", "items", "flags"):
            assert summary.get(key) == expected_summary.get(key), (name, key)
        assert set(expected_summary) <= set(summary)
        assert set(read_expected_table(archive_directory, name, "bins").columns) <= set(run.bins().columns)
        for particle in particles.itertuples():
            crop_shape = (particle.crop_height_px, particle.crop_width_px)
            assert run.crop(particle.particle_id).shape[:2] == crop_shape
            if particle.sample != "exported":
                assert run.mask(particle.particle_id).shape == crop_shape


def test_flow_run_keeps_its_concentrations_embeddings_and_audit(archive_directory):
    run = meltline.open_run(archive_directory / "flow.h5")
    expected = read_expected_summary(archive_directory, "flow")
    summary = run.summary()
    for sample, expected_sample in zip(summary["samples"], expected["samples"], strict=True):
        for key in ("name", "imaged_volume_ml", "concentration_per_ml"):
            assert sample[key] == pytest.approx(expected_sample[key])
    assert run.probabilities.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-3)
    assert np.abs(run.embeddings).sum(axis=1).min() > 0
    for key in ("particles", "reviewers", "agreement"):
        assert summary["review"][key] == expected["review"][key]
    assert [audit["key"] for audit in summary["review"]["audits"]] == [expected["review"]["audits"][0]["key"]]


def test_slide_and_3d_runs_keep_their_stacks_clouds_and_checked_fields(archive_directory):
    slide_run = meltline.open_run(archive_directory / "slide.h5")
    sector_run = meltline.open_run(archive_directory / "sector.h5")
    particle_ids = read_expected_table(archive_directory, "slide", "particles").particle_id
    assert {len(slide_run.stack(particle_id)) for particle_id in particle_ids} == {3}
    review = slide_run.summary()["review"]
    assert (review["checked_fields"], review["classes"]["Pinus"]["confirmed"]) == (1, 3)
    field = ScriptedReviewer(slide_run.path).fetch_field("slide", 0)
    assert field["is_checked"] and len(field["particles"]) == 9
    for particle in sector_run.particles.itertuples():
        assert len(sector_run.cloud(particle.particle_id)) == particle.points > 0


def test_line_run_keeps_its_depth_bins_channels_and_marks(archive_directory):
    run = meltline.open_run(find_line_runs(archive_directory)[0])
    expected = read_expected_summary(archive_directory, "line")
    columns = ["depth_top_m", "class_name", "count", "concentration_per_ml", "log.conductivity_us_cm"]
    assert_same_values(run.bins(), read_expected_table(archive_directory, "line", "bins")[columns])
    line_summary = run.summary()["line"]
    assert line_summary["marks"] == [pytest.approx(mark) for mark in expected["line"]["marks"]]
    assert line_summary["melts"][0]["depth_bottom_m"] == pytest.approx(1200.091)


def test_unchanged_input_gives_the_same_particle_ids(archive_directory, record_run):
    flow_run = record_run(archive_directory / "flow", model=str(archive_directory / "model"))
    expected = read_expected_table(archive_directory, "flow", "particles")
    assert_same_particles(flow_run.particles, expected)
    assert flow_run.particles.class_name.tolist() == expected.class_name.tolist()


def test_unchanged_slide_gives_the_same_particle_ids(archive_directory, record_run, tmp_path):
    """A window's ids count up from a value that the input determines. Their number depends on the weights."""
    detector = copy_detector_at_recorded_scale(archive_directory / "slide.h5", tmp_path / "detector")
    actual = record_run(archive_directory / "slide", model=detector.directory).particles
    expected = read_expected_table(archive_directory, "slide", "particles")
    assert set(expected.frame) == set(actual.frame)
    for window, expected_ids in expected.groupby("frame").particle_id:
        actual_ids = actual.particle_id[actual.frame == window]
        shared_count = min(len(actual_ids), len(expected_ids))
        assert shared_count > len(expected_ids) / 2
        assert sorted(actual_ids)[:shared_count] == sorted(expected_ids)[:shared_count]


def test_model_checksum_is_unchanged(archive_directory):
    assert (
        ClassifierModel.open(archive_directory / "model").sha256
        == "f49d3adb4c7a22b3b9d573593468e52a07aeaaf34af6ee3e4316960b6bd81a4a"
    )


def test_each_kind_of_calibration_opens_with_its_values(archive_directory):
    kinds = set()
    for path in archive_directory.glob("calibrations/*.json"):
        (calibration,) = read_calibrations([path])
        saved_values = json.loads(path.read_text())
        read_values = calibration.model_dump(mode="json")
        assert {key: read_values[key] for key in saved_values} == saved_values
        kinds.add(calibration.kind)
    assert kinds == {"beads", "pump", "delay", "blanks", "recovery"}


def test_sealed_runs_resume_without_recording_anything_twice(archive_directory, tmp_path):
    detector = copy_detector_at_recorded_scale(archive_directory / "slide.h5", tmp_path / "detector")
    # The weights that recorded the slide are not kept, so the unpacked file is attributed to the shipped ones.
    recorded_sha256 = meltline.open_run(archive_directory / "slide.h5").config.detector.sha256
    with h5py.File(archive_directory / "slide.h5", "r+") as file:
        file.attrs["job"] = file.attrs["job"].replace(recorded_sha256, detector.sha256)
    for name, model in (("flow", archive_directory / "model"), ("slide", detector.directory)):
        run = meltline.process([archive_directory / name], archive_directory / f"{name}.h5", model=str(model))
        assert_same_values(
            run.particles.query("particle_id > 0"), read_expected_table(archive_directory, name, "particles")
        )
        assert run.summary()["items"] == read_expected_summary(archive_directory, name)["items"]


def test_crashed_run_is_sealed_from_its_journal_alone(archive_directory):
    (archive_directory / "crashed.h5").unlink()
    assert run_command("recover", archive_directory / "crashed.h5").returncode == 0
    run = meltline.open_run(archive_directory / "crashed.h5")
    assert run.sealed
    assert_same_values(run.particles, read_expected_table(archive_directory, "crashed", "particles"))


def test_crashed_run_resumes_to_the_rows_of_an_uninterrupted_one(archive_directory):
    run = meltline.process(
        [archive_directory / "crashed"], archive_directory / "crashed.h5", model=str(archive_directory / "model")
    )
    assert_same_particles(run.particles, read_expected_table(archive_directory, "uninterrupted", "particles"))
    assert run.sealed and run.rejections.file.tolist() == ["stray.lst"]


def test_crashed_line_resumes_from_its_device_journal_and_rollover_state(
    archive_directory, shipped_archive_directory, tmp_path
):
    sealed_path, crashed_path = find_line_runs(archive_directory)
    # Both releases shipped the same weights. The line names a copy of them.
    shutil.copytree(shipped_archive_directory / "models/icecore-sim", archive_directory / "line/icecore-sim")
    settings_path = archive_directory / "line/line.toml"
    settings_path.write_text(settings_path.read_text().replace('"icecore-sim"', '"./icecore-sim"'))
    reading_count = len(meltline.open_run(crashed_path).channel("meter.flow_ml_min"))
    list_lines = (archive_directory / "line/flowcam/melt/melt.lst").read_text().splitlines()
    listed_count = sum(line.count("|") > 1 for line in list_lines)
    sealed_ids = set(meltline.open_run(sealed_path).particles.particle_id)
    with LineSimulator(tmp_path / "devices", clock_speed=5, frames_per_s=1) as simulator:
        (archive_directory / "line" / "ports").symlink_to(simulator.output_directory / "ports")
        with start_line(settings_path) as line:
            wait_until(lambda: read_live_summary(crashed_path)["particles"] == listed_count - len(sealed_ids))
            assert simulator.main.get_flow_ml_min() == 0
            stop_command(line.process, signal.SIGTERM)
    run = meltline.open_run(crashed_path)
    assert run.sealed and find_line_runs(archive_directory) == [sealed_path, crashed_path]
    resumed_ids = set(run.particles.particle_id)
    assert resumed_ids >= set(read_expected_table(archive_directory, "crashed_line", "particles").particle_id)
    assert len(resumed_ids | sealed_ids) == len(run.particles) + len(sealed_ids) == listed_count
    assert len(run.channel("meter.flow_ml_min")) > reading_count
