"""Training and running phytolith classifiers with the Sorometry study's image, point cloud and fusion networks.

Classification has two stages. The quality model separates well segmented objects from the others, such as debris, and
the morphotype model gives each well segmented object its shape class. A sector is one focus-stacked area of a slide.
"""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import meltline
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.errors import InputError, ModelError
from meltline_core.types import ignore_progress
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.preprocessing import build_network_inputs, normalise_view
from meltline_models.classification.training_config import ClassifierTrainingConfig
from meltline_simulators.phytoliths import sectors
from tests.helpers.commands import run_command, run_json_command
from tests.helpers.phytolith_sectors import MICROSCOPE, find_nearest_true_objects
from tests.helpers.reviewer import ScriptedReviewer

torch = pytest.importorskip("torch", reason="training needs the 'train' extra")

from meltline_models.training import export  # noqa: E402
from meltline_models.training.classifiers.train import train_classifier  # noqa: E402

pytestmark = pytest.mark.slow

SCALE_OPTIONS = ("--um-per-px", MICROSCOPE.um_per_px, "--z-step-um", MICROSCOPE.z_step_um)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Return a labelled data set of simulated images and point clouds, with two morphotypes and debris."""
    directory = tmp_path_factory.mktemp("morphotypes") / "data"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sectors, "CLASS_NAMES", ("spheroid psilate", "elongate entire", "debris"))
        sectors.simulate_morphotypes(directory, 40, MICROSCOPE)
    return directory


@pytest.mark.parametrize("network", ["image", "cloud", "fusion"])
def test_onnx_agrees_with_pytorch(data_directory, tmp_path, monkeypatch, network):
    export_calls = []
    original_export = export.export_and_verify

    def record_export(*arguments):
        export_calls.append(arguments)
        original_export(*arguments)

    monkeypatch.setattr(export, "export_and_verify", record_export)
    dataset = read_labelled_dataset(data_directory, stage="morphotype").limit_per_class(10)
    config = ClassifierTrainingConfig(network, 1, use_pretrained=False)
    model = train_classifier(dataset, tmp_path / "model", config, ignore_progress)
    torch_network, tracing_inputs, *_ = export_calls[0]
    manifest = model.manifest
    inputs = build_network_inputs(dataset.crops, None, manifest.preprocessing, {}, manifest.cloud)
    inputs["view"] = normalise_view(inputs["view"], manifest.preprocessing)
    logits, _ = torch_network(*(torch.from_numpy(inputs[name]) for name in tracing_inputs))
    expected = logits.softmax(1).detach().numpy()
    actual = Classifier(model).predict_uncalibrated(dataset.crops).probabilities
    assert np.abs(actual - expected).max() < 1e-4 < np.ptp(expected[:, 0])


def test_quality_model_runs_before_morphotype_model(
    data_directory, sector_directory_and_run, sector_and_planes, run_directory, tmp_path
):
    model_options = []
    for stage in ("morphotype", "quality"):
        result = run_command(
            "train",
            "classifier",
            data_directory,
            "--stage",
            stage,
            "--network",
            "cloud",
            "-o",
            tmp_path / stage,
            "--epochs",
            70,
        )
        assert result.returncode == 0, result.stderr
        model_options += ["--model", tmp_path / stage]
    assert set(run_json_command("evaluate", tmp_path / "quality", data_directory)["classes"]) == {
        "debris",
        "well segmented",
    }
    summary = run_json_command(
        "process", sector_directory_and_run[0], "-o", tmp_path / "run.h5", *model_options, *SCALE_OPTIONS
    )
    run = meltline.open_run(tmp_path / "run.h5")
    rows = run.particles
    assert (
        rows.class_name
        == [true_object.class_name for true_object in find_nearest_true_objects(rows, sector_and_planes[0])]
    ).mean() >= 0.75
    is_debris = rows.class_name == "debris"
    assert is_debris.any()
    assert (run.probabilities[is_debris].drop(columns="debris") == 0).all(axis=None)
    assert summary["pollen"]["sum"] == rows.class_name.isin(["spheroid psilate", "elongate entire"]).sum()

    assert set(run_json_command("assemblage", "composition", tmp_path / "run.h5")["taxa"]) == {
        "spheroid psilate",
        "elongate entire",
    }

    run_json_command("recompute", sector_directory_and_run[1].path, "-o", tmp_path / "again.h5", *model_options)
    pd.testing.assert_frame_equal(meltline.open_run(tmp_path / "again.h5").probabilities, run.probabilities, atol=1e-4)
    with pytest.raises(InputError, match="FlowCam's list"):
        meltline.process(run_directory, tmp_path / "flow.h5", model=tmp_path / "quality")
    dataset = replace(read_labelled_dataset(data_directory), clouds_um=())
    with pytest.raises(InputError, match="needs a cloud for each image"):
        train_classifier(dataset, tmp_path / "other", ClassifierTrainingConfig("cloud"), ignore_progress)
    image_only_directory = shutil.copytree(data_directory, tmp_path / "plain", ignore=shutil.ignore_patterns("*.ply"))
    assert "requires point clouds" in run_command("evaluate", tmp_path / "quality", image_only_directory).stderr
    with pytest.raises(ModelError, match="one classifier"):
        meltline.process(
            sector_directory_and_run[0], tmp_path / "x.h5", model=[tmp_path / "morphotype", "flowcam-general"]
        )


def test_one_review_labels_both_stages(sector_directory_and_run, tmp_path):
    run_file = shutil.copy(sector_directory_and_run[1].path, tmp_path / "run.h5")
    particle_ids = sector_directory_and_run[1].particles.particle_id
    for offset, name in enumerate(("Bilobate", "Cross", "well segmented", "Poorly segmented")):
        ScriptedReviewer(run_file).submit_labels(particle_ids[offset::4], name)
    quality, morphotype = (read_labelled_dataset(run_file, stage=stage) for stage in ("quality", "morphotype"))
    assert (quality.classes, np.bincount(quality.labels).tolist()) == (("Poorly segmented", "well segmented"), [4, 12])
    assert morphotype.classes == ("Bilobate", "Cross")
    assert sorted(map(len, quality.clouds_um)) == sorted(sector_directory_and_run[1].particles.points)
