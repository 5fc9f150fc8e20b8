"""Classify the detections in annotated fields as a run would, to evaluate a detector and a classifier together.

An annotated field is a rectangle of a slide or an image, with the true boxes of its grains.
"""

from collections.abc import Sequence

import numpy as np

from meltline.analysis.analyser import classify_crops
from meltline.training_data.specimens import read_sharpest_crops, select_centred_annotations
from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import ModelError
from meltline_core.schema.class_names import UNCLASSIFIED, UNKNOWN
from meltline_core.schema.particle_columns import create_particle_rows
from meltline_core.types import Array
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.dataset import compute_digests
from meltline_models.classification.evaluation import load_split_digests
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.detection.dataset import AnnotatedField
from meltline_models.detection.evaluation import DetectionRun


def check_can_classify(model: ClassifierModel, fields: Sequence[AnnotatedField]) -> None:
    """Raise ModelError unless `model` needs only pixels and supports the pixel size of each of `fields`."""
    manifest = model.manifest
    if (manifest.features and not manifest.estimates_missing_features) or manifest.cloud:
        raise ModelError(f"{manifest.name} needs measurements or point clouds, but annotated fields have only images")
    min_um_per_px, max_um_per_px = manifest.um_per_px_range or (0, np.inf)
    for field in fields:
        if field.um_per_px and not min_um_per_px <= field.um_per_px <= max_um_per_px:
            raise ModelError(
                f"{manifest.name} supports pixel sizes of {min_um_per_px:g} to {max_um_per_px:g} µm, "
                f"but {field.name} has {field.um_per_px:g} µm"
            )


def classify_detections(model: ClassifierModel, detection_run: DetectionRun) -> Array:
    """Return the class name of each detection of `detection_run`, concatenated in field order."""
    classifier = Classifier(model, thread_count=0)
    class_names = np.array([UNCLASSIFIED, *model.manifest.classes, UNKNOWN], object)
    class_index_blocks = [np.empty(0, int)]
    for field, detections in zip(detection_run.fields, detection_run.detections, strict=True):
        if crops := read_sharpest_crops(field, detections.boxes):
            rows = classify_crops(classifier, CropBuffer.from_images(crops), create_particle_rows(len(crops)))
            class_index_blocks.append(rows["class_index"])
    return np.asarray(class_names[np.concatenate(class_index_blocks)])


def find_training_fields(model: ClassifierModel, fields: Sequence[AnnotatedField]) -> list[bool]:
    """Return for each field whether `model` was trained on the crop of one of its annotations."""
    training_digests = load_split_digests(model)["train"]
    is_training_field = []
    for field in fields:
        crops = read_sharpest_crops(field, select_centred_annotations(field).boxes)
        is_training_field.append(bool(np.isin(compute_digests(crops), training_digests).any()))
    return is_training_field
