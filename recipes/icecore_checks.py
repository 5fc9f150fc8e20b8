"""Score `icecore-general` on real images from labs whose data it never learnt from, for its model card."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline.analysis.analyser import classify_crops
from meltline.training_data.dataset_reader import read_labelled_dataset
from meltline_core.crop_buffer import CropBuffer
from meltline_core.schema.class_names import UNKNOWN
from meltline_core.types import Image
from meltline_imaging.decode import decode_specimen
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.markdown import format_markdown_table

_DEVELOPMENT_SHARD_STEP = 3
"""Every third real shard guided the renderer and the head's settings, so those are scored apart."""


class PercentageTarget(NamedTuple):
    """The range that the percentage of a set with one label must lie in."""

    label: str
    minimum: float
    maximum: float


class RealImageSet(NamedTuple):
    """Images of one kind from one lab."""

    description: str
    images: list[Image]
    target: PercentageTarget | None = None


class RealImageScores(NamedTuple):
    """A model's results on all sets."""

    markdown: str
    meets_targets: bool


def read_real_image_sets(data_directory: Path) -> list[RealImageSet]:
    """Return the real tephra, plankton and pollen that the card reports on."""
    flowcam_directory = data_directory / "flowcam"
    shard_paths = sorted((flowcam_directory / "icelearning-felsic-tephra").rglob("*.png"))
    shards = [decode_specimen(path.read_bytes()) for path in shard_paths]
    test_shards = [shard for index, shard in enumerate(shards) if index % _DEVELOPMENT_SHARD_STEP]
    station40 = read_labelled_dataset(
        flowcam_directory / "station40-vs4.0-run", excluded_classes=["Unidentified", "Detritus"]
    )
    vickot = read_labelled_dataset(flowcam_directory / "vickot-vs4.19-runs" / "classes.zip")
    polen23e = read_labelled_dataset(data_directory / "slides" / "polen23e")
    return [
        RealImageSet(
            "Felsic tephra, FlowCam 20× (Maffezzoli et al.)", test_shards, PercentageTarget("tephra", 85, 100)
        ),
        RealImageSet("The same, shards seen in development", shards[::_DEVELOPMENT_SHARD_STEP]),
        RealImageSet("Lake plankton, FlowCam 10× (Station40)", station40.images, PercentageTarget("tephra", 0, 5)),
        RealImageSet("A protist culture, FlowCam 10× (VickoT)", vickot.images),
        RealImageSet("Pollen on slides (POLEN23E)", polen23e.images, PercentageTarget("pollen", 80, 100)),
    ]


def score_real_images(model: ClassifierModel, data_directory: Path) -> RealImageScores:
    """Return the percentage of each set that gets each label, and whether all targets are met."""
    classifier = Classifier(model, "cpu")
    labels = (*model.manifest.classes, UNKNOWN)
    rows = []
    meets_targets = True
    for description, images, target in read_real_image_sets(data_directory):
        class_indices = classify_crops(classifier, CropBuffer.from_images(images), {})["class_index"]
        percentages = 100 * np.bincount(class_indices, minlength=len(labels) + 1)[1:] / len(images)
        target_text = ""
        if target:
            is_met = bool(target.minimum <= percentages[labels.index(target.label)] <= target.maximum)
            meets_targets = meets_targets and is_met
            target_text = f"{target.label} {target.minimum} to {target.maximum}: {'met' if is_met else 'missed'}"
        rows.append((description, f"{len(images):,}", *(f"{value:.1f}" for value in percentages), target_text))
    markdown = (
        "## Real images from other labs\n\n"
        "The percentage of each set that gets each label. No image of these sets was trained on.\n\n"
        f"{format_markdown_table(('set', 'images', *labels, 'target'), rows)}"
    )
    return RealImageScores(markdown, meets_targets)
