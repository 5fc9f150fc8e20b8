"""Score a linear head that is fitted on ten labelled images of each class, on real images.

`python -m benchmarks.few_shot` scores the test tasks, and `python -m benchmarks.few_shot development` the others.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import few_shot_tasks
from meltline_core.types import Array
from meltline_models.classification.dataset import LabelledDataset
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.fit import fit_linear_classifier
from meltline_models.classification.linear.head import LinearHead
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.manifest import EncoderModel
from meltline_models.encoding.selection import PARTICLE_ENCODER, select_encoder

_LABELS_PER_CLASS = 10
_DRAW_COUNT = 10
_MAX_DEVELOPMENT_IMAGES_PER_CLASS = 60


def score_draw(dataset: LabelledDataset, embeddings: Array, encoder_model: EncoderModel, seed: int) -> float:
    """Fit a head on a random draw of each class, and return its mean recall on the remaining images.

    An image's prediction is its most probable class, even if its novelty would make it `unknown`.
    """
    rng = np.random.default_rng(seed)
    class_labels = range(len(dataset.classes))
    is_drawn = np.zeros(len(dataset.labels), bool)
    for label in class_labels:
        is_drawn[rng.choice(np.flatnonzero(dataset.labels == label), _LABELS_PER_CLASS, replace=False)] = True
    examples = LabelledEmbeddings(embeddings, dataset.labels, dataset.classes, dataset.features).select_rows(is_drawn)
    with tempfile.TemporaryDirectory() as directory:
        fit = fit_linear_classifier(examples, encoder_model.spec, encoder_model.directory, Path(directory) / "head")
        predictions = LinearHead(fit.model)(embeddings, dataset.features)
    is_correct = predictions.is_labelled & (predictions.probabilities.argmax(axis=1) == dataset.labels)
    is_test = ~np.isin(dataset.digests, dataset.digests[is_drawn])
    return float(np.mean([is_correct[is_test & (dataset.labels == label)].mean() for label in class_labels]))


def print_scores(tasks: list[tuple[str, LabelledDataset, EncoderModel]]) -> None:
    """Print a table row for each (name, dataset, encoder), and one for the mean of their scores."""
    print("| Task | Classes | Images | Encoder | CPU ms/crop | Balanced accuracy | Standard error |")
    print("|---" * 7 + "|")
    mean_scores = []
    for name, dataset, encoder_model in tasks:
        encoder = Encoder(encoder_model.directory, encoder_model.spec, "cpu")
        encoder(dataset.crops.slice_rows(slice(0, 1)))  # This loads the compiled kernels.
        start_s = time.process_time()
        embeddings = encoder(dataset.crops)
        ms_per_crop = 1000 * (time.process_time() - start_s) / len(embeddings)
        scores = [score_draw(dataset, embeddings, encoder_model, seed) for seed in range(_DRAW_COUNT)]
        mean_scores.append(np.mean(scores))
        standard_error = np.std(scores, ddof=1) / np.sqrt(_DRAW_COUNT)
        print(
            f"| {name} | {len(dataset.classes)} | {len(embeddings):,} | `{encoder_model.spec.name}` "
            f"| {ms_per_crop:.3g} | {mean_scores[-1]:.1%} | {standard_error:.1%} |",
            flush=True,
        )
    print(f"| Mean | | | | | {np.mean(mean_scores):.1%} | |")


def score_test_tasks() -> None:
    """Print the scores of the five tasks that no shipped model is trained or tuned on."""
    datasets = {name: load_dataset() for name, load_dataset in few_shot_tasks.TEST_TASKS.items()}
    print_scores([(name, data, select_encoder(data.crops, data.features)) for name, data in datasets.items()])


def score_development_tasks() -> None:
    """Print the scores of the development tasks. Those in colour are also scored in grey, by the particle encoder."""
    particle_encoder = EncoderModel.open(PARTICLE_ENCODER)
    tasks = []
    for name, load_dataset in few_shot_tasks.DEVELOPMENT_TASKS.items():
        dataset = load_dataset().limit_per_class(_MAX_DEVELOPMENT_IMAGES_PER_CLASS)
        encoder_model = select_encoder(dataset.crops, dataset.features)
        tasks.append((name, dataset, encoder_model))
        if encoder_model != particle_encoder:
            tasks.append((f"{name}, grey", few_shot_tasks.convert_to_grey(dataset), particle_encoder))
    print_scores(tasks)


ROWS = {"test": score_test_tasks, "development": score_development_tasks}

if __name__ == "__main__":
    for row_name in sys.argv[1:] or ["test"]:
        ROWS[row_name]()
