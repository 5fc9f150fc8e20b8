"""`recompute --model` with a linear classifier whose encoder made the run's embeddings."""

import shutil

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import meltline
from meltline.cli.app import app
from meltline.operations import reclassify_task
from tests.helpers.linear_models import assert_same_labels


@pytest.mark.parametrize("missing_count", [0, 5])
def test_only_crops_without_an_embedding_are_encoded(
    missing_count, record_run, flowcam_directories, size_models, tmp_path, monkeypatch
):
    run_path = shutil.copy(record_run(flowcam_directories["run"], model=size_models["three"]).path, tmp_path / "old.h5")
    with h5py.File(run_path, "r+") as file:
        file["particles/embedding"][:missing_count] = 0
    expected_run = record_run(flowcam_directories["run"], model=size_models["two"])
    classify_crops = reclassify_task.classify_crops
    encoded_counts = []

    def count_encoded_crops(classifier, crops, features):
        encoded_counts.append(np.count_nonzero(crops.byte_counts))
        return classify_crops(classifier, crops, features)

    monkeypatch.setattr(reclassify_task, "classify_crops", count_encoded_crops)
    arguments = ["recompute", run_path, "-o", tmp_path / "new.h5", "--model", size_models["two"]]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    new_run = meltline.open_run(tmp_path / "new.h5")
    assert sum(encoded_counts) == missing_count
    assert_same_labels(new_run, expected_run)
    assert np.array_equal(new_run.embeddings, expected_run.embeddings)
