"""Loading and running a classifier, with the shipped model `icecore-sim`, which was trained on simulated particles."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import ModelError
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.model_directory import SHIPPED_MODELS_DIRECTORY
from meltline_models.onnx_session import load_session
from tests.helpers.commands import run_json_command


def test_predictions_do_not_depend_on_batch(labelled_directory):
    images = read_labelled_dataset(labelled_directory).images[::7]
    classifier = Classifier(ClassifierModel.open("icecore-sim"), "cpu")
    batch_predictions = classifier(CropBuffer.from_images([*images, np.empty((0, 0), np.uint8)]))
    single_predictions = [classifier(CropBuffer.from_images([image])) for image in images]
    for name, values in vars(batch_predictions).items():
        assert (values[:-1] == np.concatenate([getattr(row, name) for row in single_predictions])).all()
    assert np.allclose(batch_predictions.probabilities[:-1].sum(axis=1), 1, atol=1e-5)
    assert np.isnan([*batch_predictions.probabilities[-1], batch_predictions.novelty[-1]]).all()
    assert not batch_predictions.embeddings[-1].any()


def test_icecore_sim_classifies_new_simulated_images(labelled_directory):
    assert run_json_command("evaluate", "icecore-sim", labelled_directory)["accuracy"] > 0.95


def test_corrupt_model_is_rejected(tmp_path):
    directory = shutil.copytree(ClassifierModel.open("icecore-sim").directory, tmp_path / "model")
    manifest_path = directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    changes = {"classes": ["a", "b"], "density_g_cm3": {}, "display_names": {}, "groups": {}, "trust": None}
    manifest_path.write_text(json.dumps(manifest | changes))
    with pytest.raises(ModelError, match="do not match the manifest"):
        Classifier(ClassifierModel.open(directory), "cpu")
    (directory / "quick.onnx").write_bytes(b"")
    with pytest.raises(ModelError, match=r"quick\.onnx is corrupt"):
        ClassifierModel.open(directory)


def test_concurrent_session_loading_restores_stdout():
    original_stdout = sys.stdout
    paths = [SHIPPED_MODELS_DIRECTORY / "icecore-sim" / name for name in ("quick.onnx", "careful.onnx")]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: load_session(path, "cpu", 1), paths * 8))
    assert sys.stdout is original_stdout
