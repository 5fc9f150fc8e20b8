"""Training, importing and scoring detectors, and a slide counted from end to end.

A field is one annotated image. A parent is the model from which training starts, and an expert is a second network for
small grains. `feng` and `multifocal` are published architectures.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

import meltline
from meltline.training_data.annotations import read_annotated_fields
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.errors import InputError, ModelError
from meltline_core.settings.pipeline import Settings
from meltline_core.types import ignore_progress
from meltline_models.detection.architectures import ARCHITECTURE_SPECS
from meltline_models.detection.manifest import DetectorModel
from meltline_models.onnx_session import load_session
from meltline_simulators.slides.training_images import simulate_fields
from tests.helpers.commands import run_command, run_json_command
from tests.helpers.real_data import SLIDE_DATA_DIRECTORY
from tests.helpers.reference_checkpoints import generate_state_dict, generate_uniform_values
from tests.helpers.simulated_slides import DETECTOR_NAME
from tests.helpers.skip_markers import needs_real_slides

torch = pytest.importorskip("torch", reason="training needs the 'train' extra")

from meltline_models.detection.dataset import select_field_split  # noqa: E402
from meltline_models.training.detectors.sampler import BatchSampler  # noqa: E402
from meltline_models.training.detectors.train import train_detector  # noqa: E402
from meltline_models.training.detectors.training_config import DetectorTrainingConfig  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Return a directory of 14 simulated, annotated fields of 256 × 256 pixels."""
    directory = tmp_path_factory.mktemp("fields") / "data"
    simulate_fields(directory, 14, 256, is_varied=False, seed=5)
    return directory


@needs_real_slides
def test_imported_feng_checkpoint_reproduces_reference_outputs(tmp_path):
    reference = json.loads((SLIDE_DATA_DIRECTORY.parent / "checkpoints" / "paleopollen.json").read_text())
    torch.save(generate_state_dict(reference["shapes"]), tmp_path / "best.pth")
    result = run_command("models", "import", tmp_path / "best.pth", "-o", tmp_path / "feng")
    assert result.returncode == 0, result.stderr
    assert DetectorModel.open(tmp_path / "feng").manifest.decoder == "paleopollen"
    stack = generate_uniform_values("stack", reference["inputs"]["stack"], low=0).astype(np.float32)
    session = load_session(tmp_path / "feng" / "general.onnx", "cpu", 1)
    outputs = session.run(list(reference["expected"]), {"stack": stack})
    for actual, expected in zip(outputs, reference["expected"].values(), strict=True):
        assert np.abs(actual[0, 0, ::8, ::8] - expected).max() < 1e-4


def test_feng_maps_decode_to_circles_and_views_cover_any_plane_count():
    y, x = np.mgrid[:300, :400] + 0.5
    distance = np.maximum(60 - np.hypot(x - 120, y - 150), 45 - np.hypot(x - 222, y - 160)).clip(0).astype(np.float32)
    detections = ARCHITECTURE_SPECS["feng"].decode_outputs(
        [(distance > 0)[None, None] * np.float32(0.9), distance[None, None]], 130
    )
    assert ARCHITECTURE_SPECS["feng"].merge_detections([detections]).boxes == pytest.approx(
        np.array([(60, 90, 180, 210), (177, 115, 267, 205)]), abs=8
    )
    views = ARCHITECTURE_SPECS["feng"].build_views(np.full((2, 2, 3), plane + 1, np.uint8) for plane in range(11))
    assert [view[0, 0, ::3].tolist() for view in views] == [[1, 3, 5, 7, 9, 11, 0, 0, 0], [2, 4, 6, 8, 10, 0, 0, 0, 0]]


def test_detector_without_parent_is_trained_and_evaluated(data_directory, tmp_path):
    result = run_command("train", "detector", data_directory, "-o", tmp_path / "model", "--steps", 60)
    assert result.returncode == 0, result.stderr
    scores = run_json_command("evaluate", tmp_path / "model", data_directory, "--part", "test", "--precision", 0.5)
    assert scores["map"] == pytest.approx(DetectorModel.open(tmp_path / "model").manifest.scores.ap_30, abs=1e-3)
    assert scores["map"] > 0.6
    assert scores["for_wanted_precision"]["precision"] >= 0.5
    assert "Betula" in scores["by_taxon"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model"]


def test_training_fields_of_parent_are_never_held_out(data_directory):
    fields = read_annotated_fields(data_directory, Settings())
    training_digests = {field.digest for field in fields[::2]}
    default_held_out = select_field_split(fields, "validation") + select_field_split(fields, "test")
    assert any(field.digest in training_digests for field in default_held_out)
    for split_name in ("validation", "test"):
        held_out = select_field_split(fields, split_name, training_digests)
        assert held_out
        assert not any(field.digest in training_digests for field in held_out)


def test_fine_tuning_adds_small_grain_expert(data_directory, tmp_path):
    fields = read_annotated_fields(data_directory, Settings())
    parent = DetectorModel.open(DETECTOR_NAME)
    model = train_detector(
        fields, tmp_path / "both", DetectorTrainingConfig(step_count=8, expert_max_diameter=26), parent, ignore_progress
    )
    general, expert = model.manifest.members
    assert general.below_px is None
    assert expert.below_px
    assert expert.slope != 1
    assert model.manifest.scores.ap_30 > 0.85
    with pytest.raises(ModelError, match="cannot become"):
        train_detector(fields, tmp_path / "other", DetectorTrainingConfig("feng"), parent, ignore_progress)
    with pytest.raises(InputError, match="at least three"):
        train_detector(fields[:2], tmp_path / "other", DetectorTrainingConfig(), None, ignore_progress)


@pytest.mark.parametrize("method", ["feng", "multifocal"])
def test_published_networks_train_export_and_run(record_run, data_directory, tmp_path, method):
    config = DetectorTrainingConfig(method, step_count=2, use_pretrained=False)
    model = train_detector(
        read_annotated_fields(data_directory, Settings())[:5], tmp_path / method, config, None, ignore_progress
    )
    run = record_run([data_directory / "field_00001.tif"], model=model.directory, slides={"threshold": 0.001})
    assert run.summary()["samples"][0]["slide"]["complete"]
    assert ("Betula" in run.config.class_names) == (method == "multifocal")
    assert ("candidate" in set(run.particles.class_name)) == (method == "feng" and len(run.particles) > 0)


def test_boxes_match_grains_after_augmentation(data_directory):
    class RectangleStack:
        plane_count = 1

        def read_region(self, plane, rect):
            image = np.full((256, 256, 3), 255, np.uint8)
            image[60:100, 130:150] = 0
            return image

    field = read_annotated_fields(data_directory, Settings())[0]
    annotations = field.annotations.from_boxes([("a", (130, 60, 150, 100))])
    field = replace(field, open_stack=RectangleStack, annotations=annotations, is_fully_annotated=False)
    batch = BatchSampler([field], [1], ARCHITECTURE_SPECS["fast"], ()).sample_batch(np.random.default_rng(0), 20, None)
    for view, boxes, valid_mask in zip(batch.views, batch.boxes, batch.valid_mask, strict=True):
        rows, columns = torch.nonzero(view[0] < 0.3, as_tuple=True)
        expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert boxes[0].clamp(0, 192).tolist() == pytest.approx(list(map(int, expected_box)), abs=1.5)
        assert valid_mask.sum() < 1500


def test_percentages_and_concentration_of_simulated_slide_are_recovered(tmp_path):
    from meltline_models.classification.training_config import ClassifierTrainingConfig, ModelMetadata
    from meltline_models.training.classifiers.train import train_classifier
    from meltline_simulators.slides.scanner import SimulatedScanner
    from meltline_simulators.slides.simulator import simulate_slide
    from meltline_simulators.slides.specimen import SlidePreparation
    from meltline_simulators.slides.training_images import simulate_grains

    simulate_grains(tmp_path / "grains", 110, 0.6, seed=1)
    config = ClassifierTrainingConfig("fast", 24, use_pretrained=False, metadata=ModelMetadata(um_per_px=0.6))
    train_classifier(read_labelled_dataset(tmp_path / "grains"), tmp_path / "taxa", config, ignore_progress)
    slide_directory = tmp_path / "slide"
    simulate_slide(slide_directory, (3072, 2048), "ndpi", SimulatedScanner(0.6, 5, 5), SlidePreparation(100, 60, 300))
    run = meltline.process(
        slide_directory,
        tmp_path / "run.h5",
        model=[DETECTOR_NAME, tmp_path / "taxa"],
        sample_sheet=slide_directory / "samples.csv",
    )
    truth = json.loads((slide_directory / "truth.json").read_text())
    (depth_summary,) = run.summary()["depths"]
    low, high = depth_summary["pollen"]["concentration_interval_per_cm3"]
    assert low < truth["concentration_per_cm3"] < high < 3 * low
    intervals = {name: taxon["percent_interval"] for name, taxon in depth_summary["pollen"]["taxa"].items()}
    assert sum(low < truth["percent"][name] < high for name, (low, high) in intervals.items()) >= 6
    bins = run.bins().set_index("class_name")
    assert bins.percent["Pinus"] == depth_summary["pollen"]["taxa"]["Pinus"]["percent"]
    assert bins.concentration_low_per_cm3["(all)"] == low
    assert "Betula (outside the sum)" in run_command("summary", run.path, "--pollen-sum", "pinus").stdout
    for name in ("report.html", "archive.h5"):
        run.export(tmp_path / name)
    assert "Pollen on slide" in (tmp_path / "report.html").read_text()
