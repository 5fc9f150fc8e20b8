"""Fit linear heads on synthetic embeddings, whose classes are Gaussian clusters."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.errors import InputError, ModelError
from meltline_models.classification.calibration import create_calibrated_copy
from meltline_models.classification.evaluation import evaluate_classifier
from meltline_models.classification.linear.cross_validation import assign_example_folds
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.fit import LinearFitConfig, fit_linear_classifier
from meltline_models.classification.linear.head import LinearHead
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.preprocessing import FEATURE_NAMES
from meltline_models.classification.training_config import ModelMetadata
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.manifest import EncoderModel
from meltline_models.model_directory import SHIPPED_MODELS_DIRECTORY

ENCODER = EncoderModel.open("particle-encoder")
DIMENSIONS = ENCODER.spec.dimensions
CLASSES = ("dust", "pollen", "tephra")
CENTRES = np.random.default_rng(0).normal(size=(4, DIMENSIONS)) / np.sqrt(DIMENSIONS)
NOISE_STEPS = 12
LENGTH_INDEX = FEATURE_NAMES.index("length_um")


def generate_examples(class_sizes, separation=12.0, seed=1, noise=1.0, **fields):
    """Return clusters whose centres are `separation` standard deviations from the origin."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    points = separation * CENTRES[labels] + np.random.default_rng(seed).normal(0, noise, (len(labels), DIMENSIONS))
    embeddings = np.rint(NOISE_STEPS * points).clip(-127, 127).astype(np.int8)
    return LabelledEmbeddings(embeddings, labels, CLASSES[: len(class_sizes)], **fields)


def add_features(examples):
    """Return `examples` with random measurements, of which the length depends on the class."""
    rng = np.random.default_rng(len(examples.labels))
    features = rng.uniform(1, 2, (len(examples.labels), len(FEATURE_NAMES))).astype(np.float32)
    features[:, LENGTH_INDEX] *= 4.0**examples.labels
    return replace(examples, features=features)


def compute_accuracy(model, examples):
    probabilities = LinearHead(model)(examples.embeddings, examples.features).probabilities
    return np.mean(probabilities.argmax(axis=1) == examples.labels)


def compute_unknown_fraction(model, embeddings):
    return np.mean(LinearHead(model)(embeddings).novelty > model.manifest.novelty.unknown_above)


@pytest.fixture
def fit_model(tmp_path):
    numbers = count()

    def fit_examples(examples, held_out=None, unlabelled=None, **config_fields):
        directory = tmp_path / f"model-{next(numbers)}"
        config = LinearFitConfig(**config_fields)
        return fit_linear_classifier(examples, ENCODER.spec, ENCODER.directory, directory, config, held_out, unlabelled)

    return fit_examples


def test_cross_validated_accuracy_and_probabilities_match_new_data(fit_model):
    fit = fit_model(generate_examples([150] * 3, separation=2.2))
    new_examples = generate_examples([1000] * 3, separation=2.2, seed=2)
    accuracy = compute_accuracy(fit.model, new_examples)
    assert 0.6 < accuracy < 0.95
    assert fit.evaluation.accuracy == pytest.approx(accuracy, abs=0.08)
    probabilities = LinearHead(fit.model)(new_examples.embeddings).probabilities
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.08)


def test_random_labels_score_at_chance_despite_duplicates(fit_model):
    examples = generate_examples([40] * 3, separation=0)
    tripled = LabelledEmbeddings(np.tile(examples.embeddings, (3, 1)), np.tile(examples.labels, 3), CLASSES)
    assert fit_model(tripled).evaluation.accuracy < 0.5


def test_result_of_a_row_does_not_depend_on_its_batch(fit_model):
    head = LinearHead(fit_model(add_features(generate_examples([20] * 3, separation=3))).model)
    examples = add_features(generate_examples([300] * 3, separation=3, seed=2))
    examples.features[::7, :9] = np.nan
    examples.embeddings[5] = 0
    expected = head(examples.embeddings, examples.features)
    assert np.flatnonzero(~expected.is_labelled).tolist() == [5]
    for rows in np.split(np.arange(900), [0, 1, 2, 5, 22, 333]):
        predictions = head(examples.embeddings[rows], examples.features[rows])
        np.testing.assert_array_equal(predictions.probabilities, expected.probabilities[rows])
        np.testing.assert_array_equal(predictions.novelty, expected.novelty[rows])
    np.testing.assert_array_equal(expected.embeddings, examples.embeddings)


@pytest.mark.parametrize("class_size", [3, 10, 200])
def test_foreign_particles_are_unknown_and_familiar_ones_are_not(fit_model, class_size):
    model = fit_model(generate_examples([class_size] * 3)).model
    examples = generate_examples([300] * 4, seed=2)
    assert compute_unknown_fraction(model, examples.embeddings[examples.labels < 3]) < 0.08
    assert compute_unknown_fraction(model, generate_examples([0, 0, 0, 300], 25, seed=3).embeddings) > 0.95


def test_near_identical_labels_do_not_make_most_of_a_run_unknown(fit_model):
    examples = generate_examples([5] * 3, noise=0.3)
    run_embeddings = generate_examples([300] * 3, seed=2).embeddings
    assert compute_unknown_fraction(fit_model(examples).model, run_embeddings) > 0.5
    model = fit_model(examples, unlabelled=run_embeddings).model
    assert compute_unknown_fraction(model, run_embeddings) < 0.1
    assert compute_unknown_fraction(model, generate_examples([0, 0, 0, 300], 25, seed=3).embeddings) > 0.95


def test_common_class_without_labels_stays_unknown_and_is_reported(fit_model):
    run_embeddings = generate_examples([20, 20, 20, 540], 25, seed=2).embeddings
    model = fit_model(generate_examples([10] * 3, 25), unlabelled=run_embeddings).model
    assert compute_unknown_fraction(model, run_embeddings) == pytest.approx(0.9, abs=0.02)
    assert any("are called unknown" in note for note in model.manifest.notes)


def test_overcounted_rare_class_is_reported(fit_model):
    run_embeddings = generate_examples([2000, 2000, 5], separation=2.5, seed=2).embeddings
    model = fit_model(generate_examples([60] * 3, separation=2.5), unlabelled=run_embeddings).model
    (note,) = [note for note in model.manifest.notes if "its probabilities suggest" in note]
    assert "tephra" in note
    assert "equally common" in (model.directory / "card.md").read_text()


def test_small_class_is_not_outvoted_by_a_large_one(fit_model):
    model = fit_model(generate_examples([2000, 10], separation=6)).model
    assert compute_accuracy(model, generate_examples([0, 500], separation=6, seed=2)) > 0.8


def test_row_weights_set_the_class_priors(fit_model):
    examples = generate_examples([1000, 1000], separation=1)
    model = fit_model(replace(examples, weights=np.where(examples.labels == 0, 9.0, 1.0))).model
    probabilities = LinearHead(model)(generate_examples([500, 500], separation=1, seed=2).embeddings).probabilities
    assert np.mean(probabilities.argmax(axis=1) == 0) > 0.7


def test_measurements_separate_classes_that_look_alike(fit_model):
    examples = add_features(generate_examples([200, 200], separation=0))
    examples.features[:, FEATURE_NAMES.index("particles_per_chain")] = 1
    examples.features[examples.labels == 0, FEATURE_NAMES.index("roughness")] = np.nan
    model = fit_model(examples).model
    assert not {"particles_per_chain", "roughness", "symmetry", "intensity"} & model.manifest.features.keys()
    assert compute_accuracy(model, add_features(generate_examples([300, 300], separation=0, seed=2))) > 0.9


def test_missing_measurements_are_estimated_from_the_embedding(fit_model):
    model = fit_model(add_features(generate_examples([30] * 3))).model
    assert "length_um" in model.manifest.features
    examples = add_features(generate_examples([100] * 3, seed=2))
    expected = LinearHead(model)(examples.embeddings, examples.features).probabilities
    assert LinearHead(model)(examples.embeddings).probabilities == pytest.approx(expected, abs=0.1)


def test_samples_are_held_out_whole_unless_one_dominates_a_class():
    sample_names = np.array([*"aabbccddee", *"aaaaaaaaab"])
    folds, is_by_sample = assign_example_folds(generate_examples([10, 10], sample_names=sample_names))
    assert is_by_sample.tolist() == [True] * 10 + [False] * 10
    assert folds[:10].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert np.bincount(folds[10:]).tolist() == [2] * 5


def test_identical_images_with_conflicting_labels_can_be_fitted(fit_model):
    embeddings = generate_examples([3]).embeddings
    fit = fit_model(LabelledEmbeddings(np.tile(embeddings, (2, 1)), np.repeat([0, 1], 3), CLASSES[:2]))
    assert fit.evaluation.accuracy == 0.5


def test_only_a_random_sample_gives_confusion_counts(fit_model):
    assert fit_model(generate_examples([10] * 3)).model.manifest.trust.outcomes is None
    outcomes = fit_model(generate_examples([10] * 3, has_selection_bias=False)).model.manifest.trust.outcomes
    assert np.sum(outcomes) == 30


def test_too_few_distinct_labels_are_refused(fit_model, tmp_path):
    examples = generate_examples([10, 3, 3])
    examples.embeddings[11] = examples.embeddings[10]
    examples.embeddings[13] = 0
    with pytest.raises(InputError, match=r"needs 3 distinct images .* pollen has 2, tephra has 2") as error:
        fit_model(examples)
    assert error.value.code == "too_few_labels"
    assert not list(tmp_path.iterdir())


def test_held_out_set_and_metadata_reach_the_model_directory(fit_model):
    metadata = ModelMetadata(um_per_px_range=(0.2, 0.7), density_g_cm3={"dust": 2.5}, credit="A lab", licence="CC0")
    model = fit_model(
        generate_examples([10] * 3, is_simulated=True),
        held_out=generate_examples([7] * 3, seed=2),
        metadata=metadata,
        held_out_description="another lab's",
        notes=("glass looks like quartz",),
        card_appendix="## Limits",
    ).model
    manifest = model.manifest
    assert (manifest.um_per_px_range, manifest.density_g_cm3) == ((0.2, 0.7), {"dust": 2.5})
    assert manifest.training_data.simulated and manifest.training_data.credit == "A lab"
    assert (manifest.scores.images, manifest.scores.test_set) == (21, "another lab's")
    card = (model.directory / "card.md").read_text()
    assert "glass looks like quartz" in card and card.endswith("## Limits\n")


def test_model_carries_the_licence_of_its_encoder(tmp_path):
    encoder_directory = ENCODER.directory.copy(tmp_path / "encoder")
    licence_path = (SHIPPED_MODELS_DIRECTORY / "slide-encoder" / "LICENSE-DINOv2.txt").copy_into(encoder_directory)
    fit_linear_classifier(generate_examples([3] * 2), ENCODER.spec, encoder_directory, tmp_path / "model")
    assert "Apache License" in (tmp_path / "model" / licence_path.name).read_text()


def test_parent_head_improves_a_fit_on_few_labels(fit_model):
    metadata = ModelMetadata(display_names={"tephra": "Glass"})
    parent = fit_model(generate_examples([400] * 3, separation=3), metadata=metadata).model
    examples = generate_examples([6] * 3, separation=3, seed=2, is_simulated=True)
    new_examples = generate_examples([300] * 3, separation=3, seed=3)
    child = fit_model(examples, parent=parent, dataset_names=("run.h5",)).model
    assert compute_accuracy(child, new_examples) > compute_accuracy(fit_model(examples).model, new_examples) + 0.1
    (entry,) = child.manifest.lineage
    assert (entry.parent_sha256, entry.data) == (parent.sha256, ("run.h5",))
    assert child.manifest.display_names == {"tephra": "Glass"}
    assert not child.manifest.training_data.simulated


def test_parent_head_is_ignored_where_the_labels_contradict_it(fit_model):
    parent = fit_model(generate_examples([100] * 3)).model
    examples = replace(generate_examples([5] * 3, seed=2), classes=("pollen", "tephra", "fibre"))
    child = fit_model(examples, parent=parent).model
    assert compute_accuracy(child, generate_examples([100] * 3, seed=3)) > 0.98
    assert child.manifest.lineage[0].parent_score == 0


def test_images_that_the_parent_was_trained_on_are_not_scored(fit_model):
    examples = generate_examples([20] * 3)
    parent = fit_model(examples.select_rows(np.arange(60) % 4 > 0)).model
    fit = fit_model(examples, parent=parent)
    assert (fit.evaluation.images, fit.model.manifest.training_data.images) == (15, 60)
    with pytest.raises(InputError, match="trained on nearly all of these images"):
        fit_model(examples, parent=fit.model)


def test_parent_recognises_more_training_embeddings_than_its_reference_holds(fit_model):
    examples = generate_examples([800] * 3)
    parent = fit_model(examples, held_out=generate_examples([5] * 3, seed=2)).model
    last_examples = examples.select_rows(np.arange(2400) % 800 >= 790)
    with pytest.raises(InputError, match="only 0 are left"):
        fit_model(last_examples, parent=parent)
    with pytest.raises(InputError, match="trained on 30 of the validation images"):
        fit_model(generate_examples([5] * 3, seed=3), held_out=last_examples, parent=parent)


def test_model_fitted_from_embeddings_is_not_scored_or_calibrated_on_its_training_images(
    fit_model, labelled_directory, tmp_path
):
    dataset = read_labelled_dataset(labelled_directory).limit_per_class(12)
    train_set = dataset.limit_per_class(5)
    embeddings = Encoder(ENCODER.directory, ENCODER.spec, "cpu")(train_set.crops)
    model = fit_model(LabelledEmbeddings(embeddings, train_set.labels, train_set.classes)).model
    assert evaluate_classifier(model, dataset).images_trained_on == 5 * len(dataset.classes)
    calibrated_model = create_calibrated_copy(model, dataset, tmp_path / "calibrated", 0.98)
    assert np.sum(calibrated_model.manifest.trust.outcomes) == 7 * len(dataset.classes)


def test_head_that_does_not_match_its_manifest_or_input_is_refused(fit_model):
    model = fit_model(generate_examples([5] * 3)).model
    with pytest.raises(ModelError, match=f"int8 embeddings of {DIMENSIONS} dimensions"):
        LinearHead(model)(np.ones((2, 64), np.int8))
    manifest_path = model.directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"classes": ["a", "b"]}))
    with pytest.raises(ModelError, match="does not match the manifest"):
        LinearHead(ClassifierModel.open(model.directory))
    (model.directory / "head.npz").write_bytes(b"")
    with pytest.raises(ModelError, match=r"head\.npz is corrupt"):
        ClassifierModel.open(model.directory)


def test_head_does_not_import_onnx_runtime():
    script = "import sys, meltline_models.classification.linear.head; sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
