"""Score the classifiers on real images: `python -m benchmarks.classifiers ROW...`.

Each ROW is a key of `ROWS` and names one benchmark; `paper=7` passes 7 as its argument. Trained models are cached in
`inputs.WORK_DIRECTORY`.
"""

import sys
from dataclasses import replace

import numpy as np

from benchmarks import inputs, speed
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_calibration.statistics.confusion_correction import compute_confusion_counts, estimate_true_counts
from meltline_core.types import ignore_progress
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.evaluation import evaluate_classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.training_config import ClassifierTrainingConfig

_EXCLUDED_CLASSES = ("Faecal_pellet", "Fibers", "Paralia")
"""The classes that `score_novelty_detection` leaves out of training. They were drawn at random."""
_MIXTURE_SIZE = 20_000
_MIXTURES_PER_CLASS = 50


def train_or_open_model(name: str, dataset: LabelledDataset, config: ClassifierTrainingConfig) -> ClassifierModel:
    """Return the model `name` of the work directory, which is trained on first use."""
    from meltline_models.training.classifiers.train import train_classifier

    directory = inputs.WORK_DIRECTORY / "models" / name
    if directory.exists():
        return ClassifierModel.open(directory)
    return train_classifier(dataset, directory, config, ignore_progress)


def compare_with_paper(epoch_count: int = 15) -> None:
    """Score and time the image branch of Maffezzoli et al. and `flowcam-general`, on the same split."""
    dataset = read_labelled_dataset(inputs.LABELLED_DATA_DIRECTORY)
    paper_model = train_or_open_model("paper", dataset, ClassifierTrainingConfig("paper", epoch_count))
    for model in (paper_model, ClassifierModel.open("flowcam-general")):
        result = evaluate_classifier(model, dataset.select_split("test"))
        print(f"{model.manifest.recipe}: {result.accuracy:.1%} of {result.images:,}, {result.crops_per_s:,.0f} crops/s")
    timers = speed.create_crop_timers()
    rates = [(timers.measure_meltline(), timers.measure_baseline()) for _ in range(3)]
    meltline_rate, torch_rate = np.median(rates, axis=0)
    ratio = meltline_rate / torch_rate
    print(f"On all cores: {meltline_rate:,.0f} crops/s against {torch_rate:.0f} in PyTorch, {ratio:.0f}×")


def compare_feature_inputs() -> None:
    """Score classifiers with and without measurements as inputs, leaving each run out of training in turn."""
    dataset = read_labelled_dataset(inputs.FLOWCAM_DATA_DIRECTORY / "vickot-vs4.19-runs")
    for run_name in np.unique(dataset.run_names):
        test_set = dataset.select_rows(dataset.run_names == run_name)
        train_set = dataset.select_rows(dataset.run_names != run_name)
        train_set = replace(train_set, run_names=np.full(len(train_set.run_names), ""))
        for use_features in (False, True):
            name = f"{run_name}-{'features' if use_features else 'image'}"
            config = ClassifierTrainingConfig("fast", 20, use_pretrained=False, use_features=use_features)
            result = evaluate_classifier(train_or_open_model(name, train_set, config), test_set)
            print(f"{name}: accuracy {result.accuracy:.1%}, macro F1 {result.macro_f1:.3f}", flush=True)


def score_novelty_detection() -> None:
    """Print how many images of untrained classes are called unknown, at thresholds that keep 95 % of the others."""
    test_set = read_labelled_dataset(inputs.LABELLED_DATA_DIRECTORY).select_split("test")
    train_set = read_labelled_dataset(inputs.LABELLED_DATA_DIRECTORY, excluded_classes=_EXCLUDED_CLASSES)
    model = train_or_open_model("without-three", train_set, ClassifierTrainingConfig("fast", 16, keep_fraction=0.95))
    predictions = Classifier(model)(test_set.crops)
    class_names = np.array(test_set.classes)[test_set.labels]
    is_novel = np.isin(class_names, _EXCLUDED_CLASSES)
    scores_by_method = {"novelty": predictions.novelty, "top probability": -predictions.probabilities.max(axis=1)}
    for method, scores in scores_by_method.items():
        is_unknown = scores > np.quantile(scores[~is_novel], 0.95)
        details = ", ".join(f"{name} {is_unknown[class_names == name].mean():.0%}" for name in _EXCLUDED_CLASSES)
        print(f"{method}: {is_unknown[is_novel].mean():.1%} of {is_novel.sum()} called unknown ({details})")
    is_unknown = predictions.novelty > 0.95
    kept_fraction = 1 - is_unknown[~is_novel].mean()
    print(f"At the model's own threshold: {is_unknown[is_novel].mean():.1%}, and {kept_fraction:.1%} kept")


def score_count_correction() -> None:
    """Print the errors of raw and corrected counts of a rare class in random mixtures; each class is rare in turn."""
    test_set = read_labelled_dataset(inputs.LABELLED_DATA_DIRECTORY).select_split("test")
    model = ClassifierModel.open("flowcam-general")
    predictions = Classifier(model)(test_set.crops)
    calibration = model.manifest.trust
    class_count = len(test_set.classes)
    is_unknown = predictions.novelty > calibration.novelty.unknown_above
    outcome_counts = compute_confusion_counts(test_set.labels, predictions.probabilities, is_unknown)
    outcome_probabilities = outcome_counts / outcome_counts.sum(axis=(1, 2), keepdims=True)
    rng = np.random.default_rng(0)
    print("| Rare fraction | Raw error | Corrected error | Ratio | Interval covers | Above the detection limit |")
    print("|---" * 6 + "|")
    for rare_fraction in (0, 0.001, 0.01):
        rows = []
        for rare_index in np.repeat(np.arange(class_count), _MIXTURES_PER_CLASS):
            fractions = np.insert(rng.dirichlet(np.ones(class_count - 1)) * (1 - rare_fraction), rare_index, 0)
            true_counts = rng.multinomial(round(_MIXTURE_SIZE * (1 - rare_fraction)), fractions / fractions.sum())
            true_count = round(_MIXTURE_SIZE * rare_fraction)
            true_counts[rare_index] = true_count
            counts = np.zeros(outcome_counts.shape[1:], int)
            for class_total, probabilities in zip(true_counts, outcome_probabilities, strict=True):
                counts += rng.multinomial(class_total, probabilities.ravel()).reshape(counts.shape)
            estimates = estimate_true_counts(counts, np.array(calibration.outcomes))
            count, low, high, detection_limit = (values[rare_index] for values in estimates)
            raw_error = abs(counts[rare_index].sum() - true_count)
            rows.append((raw_error, abs(count - true_count), low <= true_count <= high, count > detection_limit))
        raw_error, corrected_error, coverage, detection_rate = np.mean(rows, axis=0)
        print(
            f"| {rare_fraction:.1%} | {raw_error:.0f} | {corrected_error:.0f} | {corrected_error / raw_error:.2f} "
            f"| {coverage:.1%} | {detection_rate:.1%} |"
        )


ROWS = {
    "paper": compare_with_paper,
    "features": compare_feature_inputs,
    "unknown": score_novelty_detection,
    "mixtures": score_count_correction,
}

if __name__ == "__main__":
    for argument in sys.argv[1:]:
        row_name, *numbers = argument.split("=")
        ROWS[row_name](*map(int, numbers))
