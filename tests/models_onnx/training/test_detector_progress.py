"""A detector's training reports progress and saves at short intervals in every phase, and resumes from any of them."""

import time

import pytest

from meltline.training_data.annotations import read_annotated_fields
from meltline_core.settings.pipeline import Settings
from meltline_core.types import ignore_progress
from meltline_models.detection.evaluation import DetectionRun
from meltline_models.detection.manifest import DetectorModel
from meltline_simulators.slides.training_images import simulate_fields
from tests.helpers.simulated_slides import DETECTOR_NAME

torch = pytest.importorskip("torch", reason="training needs the 'train' extra")

from meltline.cli.app import app  # noqa: E402
from meltline.cli.commands import train_detectors  # noqa: E402
from meltline_models.training.detectors import train  # noqa: E402
from meltline_models.training.detectors.centre_heatmap import CentreHeatmapNetwork  # noqa: E402
from meltline_models.training.detectors.sampler import BatchSampler  # noqa: E402
from meltline_models.training.detectors.training_config import DetectorTrainingConfig  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fields") / "data"
    simulate_fields(directory, 6, 192, is_varied=False, seed=5)
    return directory


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(CentreHeatmapNetwork, "batch_size", 2)


def record_calls(monkeypatch, owner, name, delay_s=0):
    """Wrap a function so that it takes `delay_s` longer, and return the list that receives each call's arguments."""
    calls = []
    function = getattr(owner, name)

    def call_function(*arguments):
        calls.append(arguments)
        time.sleep(delay_s)
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_function)
    return calls


def test_intervals_are_at_most_half_of_30_s():
    assert train.SAVE_INTERVAL_S <= 15
    assert train_detectors.MAX_TRAINING_SILENCE_S <= 15


def test_command_prints_progress_during_every_blocking_call(data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(train_detectors, "MAX_TRAINING_SILENCE_S", 0.05)
    for owner, name in (
        (train_detectors, "load_annotated_images"),
        (train, "split_fields"),
        (train, "load_weights"),
        (BatchSampler, "sample_batch"),
        (train, "export_member"),
        (DetectionRun, "from_fields"),
    ):
        record_calls(monkeypatch, owner, name, delay_s=0.3)
    arguments = ["train", "detector", data_directory, "-o", tmp_path / "model", "--from", DETECTOR_NAME, "--steps", 2]
    app(list(map(str, arguments)), standalone_mode=False)
    heartbeat_lines = [line for line in capsys.readouterr().err.splitlines() if line.endswith("s elapsed)")]
    assert {line.split(": ")[0] for line in heartbeat_lines} >= {
        "reading the annotations",
        "splitting the fields",
        "loading the initial weights",
        "steps",
        "export",
        "validation fields, by general.onnx",
        "test fields",
        "test fields, by the parent",
    }


def test_interrupted_training_repeats_no_saved_step_or_field(data_directory, tmp_path, monkeypatch):
    fields = read_annotated_fields(data_directory, Settings())
    parent = DetectorModel.open(DETECTOR_NAME)
    config = DetectorTrainingConfig(step_count=4)
    batch_calls = record_calls(monkeypatch, BatchSampler, "sample_batch")
    detection_calls = record_calls(monkeypatch, DetectionRun, "from_fields")
    expected_model = train.train_detector(fields, tmp_path / "whole", config, parent, ignore_progress)
    expected_counts = (len(batch_calls), len(detection_calls))
    batch_calls.clear()
    detection_calls.clear()

    monkeypatch.setattr(train, "SAVE_INTERVAL_S", 0.001)
    interruptions = [("steps", 3), ("test fields", 1)]

    def interrupt_training(phase_name, completed_count, _total_count):
        if interruptions[0] == (phase_name, completed_count):
            interruptions.pop(0)
            raise KeyboardInterrupt

    while interruptions:
        with pytest.raises(KeyboardInterrupt):
            train.train_detector(fields, tmp_path / "resumed", config, parent, interrupt_training)
    model = train.train_detector(fields, tmp_path / "resumed", config, parent, ignore_progress)
    assert (len(batch_calls), len(detection_calls)) == expected_counts
    assert model.sha256 == expected_model.sha256
    assert model.manifest.scores == expected_model.manifest.scores
