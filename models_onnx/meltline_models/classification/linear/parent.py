"""Use a linear classifier as the parent of another: its head is the prior, and its score is the baseline."""

from collections.abc import Sequence

import numpy as np

from meltline_core.errors import ModelError
from meltline_core.text_normalisation import find_name_ignoring_case
from meltline_core.types import Array
from meltline_models.classification.dataset import compute_digests
from meltline_models.classification.evaluation import load_split_digests, score_macro_f1_by_name
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.head import LinearHead, load_weights
from meltline_models.classification.linear.solver import LinearMap
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.reference_file import load_reference
from meltline_models.encoding.manifest import EncoderSpec


def build_parent_prior(parent: ClassifierModel, encoder: EncoderSpec, classes: Sequence[str]) -> LinearMap:
    """Return the calibrated logits of `parent` for `classes`, with 0 for a class that it lacks."""
    weights, bias = load_weights(parent).compute_image_only_weights()
    manifest = parent.manifest
    assert manifest.linear
    assert manifest.trust
    if manifest.linear.encoder.sha256 != encoder.sha256:
        raise ModelError(f"{manifest.name} has another encoder than {encoder.name}", code="encoder_mismatch")
    class_map = np.zeros((len(manifest.classes), len(classes)))
    for index, name in enumerate(classes):
        if parent_name := find_name_ignoring_case(name, manifest.classes):
            class_map[manifest.classes.index(parent_name), index] = 1 / manifest.trust.temperature
    class_map -= class_map.mean(axis=0)
    return LinearMap(weights @ class_map, bias @ class_map)


def is_in_parent_training_set(parent: ClassifierModel, examples: LabelledEmbeddings) -> Array:
    """Return for each of `examples` whether `parent` records its image or its embedding as trained on."""
    training_digests = load_split_digests(parent)["train"]
    reference_digests = compute_digests(list(load_reference(parent).examples))
    is_known = np.isin(examples.embedding_digests, np.concatenate([training_digests, reference_digests]))
    if examples.digests is not None:
        is_known |= np.isin(examples.digests, training_digests)
    return np.asarray(is_known)


def compute_parent_macro_f1(parent: ClassifierModel, examples: LabelledEmbeddings) -> float:
    """Return the macro F1 of `parent` on `examples`. A class that it lacks scores 0."""
    probabilities = LinearHead(parent)(examples.embeddings, examples.features).probabilities
    return score_macro_f1_by_name(probabilities, parent.manifest.classes, examples.labels, examples.classes)
