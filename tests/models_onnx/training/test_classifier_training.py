"""Training and importing classifiers, which needs PyTorch.

"The paper" is Maffezzoli et al. (2023), whose network takes an image and the FlowCam's measured features. MISO is a
third-party classifier tool.
"""

import json
import shutil
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import pytest

from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import InputError, ModelError
from meltline_core.types import ignore_progress
from meltline_drivers.flowcam.column_mapping import COLUMNS_BY_CSV_HEADER
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.evaluation import evaluate_classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.network import ClassifierNetwork
from meltline_models.classification.predictions import compute_softmax
from meltline_models.classification.preprocessing import FEATURE_NAMES
from meltline_models.classification.training_config import ClassifierTrainingConfig
from tests.helpers import in_process_pipeline
from tests.helpers.commands import run_command, run_json_command
from tests.helpers.files import list_file_names
from tests.helpers.real_data import FLOWCAM_DATA_DIRECTORY
from tests.helpers.reference_checkpoints import generate_state_dict, generate_uniform_values

torch = pytest.importorskip("torch", reason="training needs the 'train' extra")

from meltline_models.training.classifiers.maffezzoli import MaffezzoliNetwork  # noqa: E402
from meltline_models.training.classifiers.train import train_classifier  # noqa: E402

pytestmark = pytest.mark.slow

REFERENCE_PATH = FLOWCAM_DATA_DIRECTORY.parent / "checkpoints" / "icelearning.json"
"""The weight shapes of the paper's network, and the outputs of the authors' code for generated weights."""
PAPER_CLASSES = ("camp", "corylus", "dust", "grim", "qrob", "qsub", "cont")


@pytest.fixture(autouse=True)
def limit_thread_count(monkeypatch):
    """Use one thread, because thread synchronisation is very slow while other tests occupy the cores."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def paper_data_directory(labelled_directory, tmp_path_factory):
    """Return the paper's layout: one CSV per class, with the vendor's headers and paths from another computer."""
    directory = tmp_path_factory.mktemp("datasets")
    run = in_process_pipeline.record_in_process(
        labelled_directory, directory.with_suffix(".h5"), instrument={"um_per_px": 0.2752}
    )
    header_by_column = {column: header for header, column in reversed(COLUMNS_BY_CSV_HEADER.items())}
    for name, rows in run.particles.groupby("sample"):
        shutil.copytree(labelled_directory / name, directory / "train" / name)
        table = rows[FEATURE_NAMES].rename(columns=header_by_column)
        one_hot_label = {class_name: int(class_name == name) for class_name in PAPER_CLASSES}
        table = table.assign(imgpaths=f"/home/lab/train/{name}/" + rows.source_file, **one_hot_label)
        table.to_csv(directory / f"{name}.csv")
    return directory


def test_model_trained_with_features_classifies_run_and_rejects_input_without_features(
    paper_data_directory, labelled_directory, record_run, run_directory, tmp_path
):
    skip_options = [argument for name in ("qrob", "qsub", "cont", "corylus") for argument in ("--skip", name)]
    result = run_command(
        "train",
        "classifier",
        paper_data_directory,
        "-o",
        tmp_path / "model",
        "--no-teacher",
        "--epochs",
        25,
        *skip_options,
    )
    assert result.returncode == 0, result.stderr
    assert "epochs: 25 of 25" in result.stderr, result.stderr
    manifest = ClassifierModel.open(tmp_path / "model").manifest
    assert manifest.scores.accuracy > 0.8
    assert len(manifest.features) == 30
    assert (tmp_path / "model" / "card.md").exists()
    run = record_run(run_directory, model=tmp_path / "model")
    assert (run.probabilities.idxmax(axis=1) == "dust").mean() > 0.85
    recomputed_summary = run_json_command(
        "recompute", record_run(run_directory).path, "-o", tmp_path / "again.h5", "--model", tmp_path / "model"
    )
    assert recomputed_summary["classes"]["dust"]["count"] == run.summary()["classes"]["dust"]["count"]
    rejected_result = run_command(
        "process", labelled_directory / "dust", "-o", tmp_path / "run.h5", "--model", tmp_path / "model"
    )
    assert "cannot supply: area_abd_um2" in rejected_result.stderr and "--um-per-px" in rejected_result.stderr
    assert (
        "that these images lack"
        in run_command("evaluate", tmp_path / "model", labelled_directory, *skip_options).stderr
    )
    assert (
        "never overwritten" in run_command("train", "classifier", paper_data_directory, "-o", tmp_path / "model").stderr
    )
    assert list_file_names(tmp_path) == ["again.h5", "model", "runs"]


def test_resumed_training_gives_same_weights(labelled_directory, tmp_path):
    dataset = read_labelled_dataset(labelled_directory).limit_per_class(12)
    config = ClassifierTrainingConfig("fast", 3, use_pretrained=False)

    def interrupt_after_two_epochs(_step_name, completed_count, _total_count):
        if completed_count == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_classifier(dataset, tmp_path / "a", config, interrupt_after_two_epochs)
    assert not (tmp_path / "a").exists()
    reported_epochs = []
    resumed_model = train_classifier(
        dataset, tmp_path / "a", config, lambda _, epoch, _total: reported_epochs.append(epoch)
    )
    assert reported_epochs == [2, 3]
    assert resumed_model.sha256 == train_classifier(dataset, tmp_path / "b", config, ignore_progress).sha256


def test_error_names_class_that_is_too_small_to_split(labelled_directory, tmp_path):
    dataset = read_labelled_dataset(labelled_directory)
    with pytest.raises(InputError, match="but camp has 4"):
        train_classifier(
            dataset.select_rows((dataset.labels > 0) | (np.arange(420) < 4)),
            tmp_path / "a",
            ClassifierTrainingConfig(),
            ignore_progress,
        )


def test_few_shot_network_is_selected_and_accurate_for_small_dataset(labelled_directory, tmp_path):
    dataset = read_labelled_dataset(labelled_directory, excluded_classes=["qrob", "qsub", "cont", "corylus"])
    try:
        model = train_classifier(
            dataset.limit_per_class(6), tmp_path / "few", ClassifierTrainingConfig(), ignore_progress
        )
    except ModelError as error:
        if error.code != "weights_download_failed":
            raise
        pytest.skip(str(error))
    larger_dataset = dataset.limit_per_class(16)
    result = evaluate_classifier(
        model, larger_dataset.select_rows(~np.isin(larger_dataset.digests, dataset.limit_per_class(6).digests))
    )
    assert "DINOv2" in model.manifest.recipe
    assert result.accuracy >= 0.9
    assert result.unknown_share < 0.4


def test_paper_network_trains_from_published_data_layout(paper_data_directory, tmp_path):
    dataset = read_labelled_dataset(paper_data_directory, excluded_classes=PAPER_CLASSES[2:]).limit_per_class(12)
    model = train_classifier(
        dataset, tmp_path / "paper", ClassifierTrainingConfig("paper", 1, use_pretrained=False), ignore_progress
    )
    assert list(model.manifest.features) == FEATURE_NAMES and model.manifest.preprocessing.height_px == 128
    assert Classifier(model)(dataset.crops, dataset.features).probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.skipif(not REFERENCE_PATH.exists(), reason=f"{REFERENCE_PATH} is not there")
def test_imported_checkpoint_reproduces_reference_logits(paper_data_directory, tmp_path):
    reference = json.loads(REFERENCE_PATH.read_text())
    weights = generate_state_dict(reference["shapes"])
    checkpoint_path = tmp_path / "ICELEARNING_net.pth"
    torch.save({"epoch_state_dict": 39, "model_state_dict": weights}, checkpoint_path)
    result = run_command("models", "import", checkpoint_path, "--data", paper_data_directory, "-o", tmp_path / "paper")
    assert result.returncode == 0, result.stderr
    inputs = {name: generate_uniform_values(name, shape, 0).astype("f4") for name, shape in reference["inputs"].items()}
    onnx_network = ClassifierNetwork(tmp_path / "paper" / "hybrid.onnx")
    logits, _ = onnx_network({"view": inputs["image"], "features": inputs["features"]})
    assert np.abs(logits - reference["expected"]["logits"]).max() < 1e-4

    # Compare the entire path from a crop with an explicit copy of the authors' preprocessing.
    dataset = read_labelled_dataset(paper_data_directory)
    model = ClassifierModel.open(tmp_path / "paper")
    z_scores = (dataset.features - np.nanmean(dataset.features, 0)) / (np.nanstd(dataset.features, 0) + 1e-9)
    features = np.nan_to_num(z_scores)[:3]
    images = np.stack([(cv2.resize(image, (128, 128)).astype("f4") - 94) / 12 for image in dataset.images[:3]])
    network = MaffezzoliNetwork(7, 34, pretrained=False).eval()
    network.load_state_dict(weights)
    expected = network(torch.tensor(images)[:, None].expand(-1, 3, -1, -1), torch.tensor(features))[0].softmax(1)
    actual = Classifier(model)(CropBuffer.from_images(dataset.images[:3]), dataset.features[:3]).probabilities
    assert model.manifest.classes == PAPER_CLASSES
    assert actual == pytest.approx(expected.detach().numpy(), abs=1e-3)


def test_checkpoint_with_pickled_code_is_rejected(paper_data_directory, tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model_state_dict": FileCreatingPayload()}, tmp_path / "net.pth")
    result = run_command(
        "models", "import", tmp_path / "net.pth", "--data", paper_data_directory, "-o", tmp_path / "paper"
    )
    assert "not safe to load" in result.stderr and list_file_names(tmp_path) == ["net.pth"]


class ChannelMeanNetwork(torch.nn.Module):
    """A network whose logits are the mean of each channel."""

    def __init__(self, channels_last):
        super().__init__()
        self.channels_last = channels_last

    def forward(self, image):
        return (4 * image.mean((1, 2))).softmax(1) if self.channels_last else image.mean((2, 3))


@pytest.mark.filterwarnings("ignore")
def test_generic_and_miso_onnx_classifiers_are_imported(tmp_path, record_run):
    (tmp_path / "miso").mkdir()
    torch.onnx.export(ChannelMeanNetwork(False), (torch.zeros(2, 3, 32, 32),), tmp_path / "any.onnx", dynamo=False)
    torch.onnx.export(
        ChannelMeanNetwork(True), (torch.zeros(1, 32, 32, 3),), tmp_path / "miso" / "model.onnx", dynamo=False
    )
    labels = "".join(f"<label><code>{name}</code></label>" for name in ("red", "green", "blue"))
    (tmp_path / "miso" / "network_info.xml").write_text(f'<network version="2.1"><labels>{labels}</labels></network>')
    import_command = [
        "models",
        "import",
        tmp_path / "any.onnx",
        "-o",
        tmp_path / "a",
        "--resize",
        "stretched",
        "--classes",
    ]
    assert "--deviation" in run_command(*import_command, "red,green,blue").stderr
    assert "returns 3 classes" in run_command(*import_command, "red,green", "--deviation", 255).stderr
    assert run_command(*import_command, "red, green, blue", "--mean", "10,20,30", "--deviation", 50).returncode == 0
    assert run_command("models", "import", tmp_path / "miso", "-o", tmp_path / "b").returncode == 0
    image = np.full((10, 20, 3), (60, 200, 90), np.uint8)
    image[1:-1, 1:-1] = 250, 10, 10
    stretched, padded = (
        Classifier(ClassifierModel.open(tmp_path / name))(CropBuffer.from_images([image] * 3)).probabilities[2]
        for name in "ab"
    )
    assert stretched == pytest.approx(compute_softmax((image.mean((0, 1))[None] - [10, 20, 30]) / 50)[0], abs=0.01)
    assert padded == pytest.approx(compute_softmax(4 * (image.mean((0, 1)) + image[0, 0])[None] / 2 / 255)[0], abs=0.01)
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "one.png").write_bytes(imagecodecs.png_encode(image))
    run = record_run(tmp_path / "images", model=tmp_path / "a")
    assert run.particles.class_name.tolist() == ["red"] and run.embeddings.shape == (1, 0)
    run.export(tmp_path / "rows.csv")
    assert pd.read_csv(tmp_path / "rows.csv").probability_red[0] == pytest.approx(stretched[0])
