"""Rebuild `icecore-general`: a linear head on the shipped `particle-encoder`, fitted on rendered and real images."""

from pathlib import Path

import numpy as np

from meltline_core.types import Array
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.fit import LinearFit, LinearFitConfig, fit_linear_classifier
from meltline_models.classification.model_card import write_manifest_and_card
from meltline_models.classification.training_config import ModelMetadata
from meltline_models.encoding.encoder import Encoder
from meltline_models.encoding.manifest import EncoderModel
from meltline_models.encoding.selection import PARTICLE_ENCODER
from recipes.icecore_checks import score_real_images
from recipes.icecore_examples import EmbeddedExamples, embed_examples
from recipes.open_images import OPEN_IMAGES_CREDIT, OPEN_IMAGES_LICENCE
from recipes.particle_images import ICE_CORE_CLASSES
from recipes.progress import ProgressPrinter

_MIN_TEPHRA_LENGTH_PX = 32
"""A shorter shard shows too little to tell it from dust, which is far more common in ice, so it is labelled dust."""
_PRIOR_BY_CLASS = {"dust": 3, "tephra": 1.5, "pollen": 2, "fibre": 0.5, "bubble": 0.5, "diatom": 0.5, "other": 1.5}
_PENALTY_FACTOR = 300
"""It keeps the head to coarse features, in which rendered and real shards agree. Chosen on development images."""
_KEEP_FRACTION = 0.995
_HELD_OUT_DESCRIPTION = "held out, three quarters of them rendered and the rest real plankton"
_METADATA = ModelMetadata(
    um_per_px_range=(0.2, 0.7),
    density_g_cm3={"dust": 2.5, "tephra": 2.4, "pollen": 1.2, "fibre": 1.4, "diatom": 2.1, "other": 1.5},
    credit=OPEN_IMAGES_CREDIT,
    licence=OPEN_IMAGES_LICENCE,
)
_NOTES = (
    "Its tephra is for review: a bright-field image does not tell glass from quartz or feldspar, so a large mineral "
    "grain is often called tephra too.",
    f"It finds no tephra under {_MIN_TEPHRA_LENGTH_PX} px, and confuses small dust with small organic particles.",
    "It often calls sharply focused, rough pollen tephra.",
)


def build_model(data_directory: Path, output_directory: Path) -> None:
    """Fit and calibrate the head, and add its scores on other labs' images to its card. This needs no GPU."""
    encoder_model = EncoderModel.open(PARTICLE_ENCODER)
    encoder = Encoder(encoder_model.directory, encoder_model.spec, "cpu")
    training_examples, held_out_examples = embed_examples(data_directory, encoder, ProgressPrinter())
    fit = fit_head(training_examples, held_out_examples, encoder_model, output_directory)
    write_scores(fit, data_directory)


def write_scores(fit: LinearFit, data_directory: Path) -> None:
    """Score the model on real images, and let it label real runs only if it meets every target."""
    real_scores = score_real_images(fit.model, data_directory)
    training_data = fit.model.manifest.training_data.model_copy(update={"partly_rendered": True})
    model = fit.model.with_manifest_fields(validated=real_scores.meets_targets, training_data=training_data)
    write_manifest_and_card(model, fit.evaluation, _HELD_OUT_DESCRIPTION, real_scores.markdown)


def fit_head(
    training_examples: EmbeddedExamples,
    held_out_examples: EmbeddedExamples,
    encoder_model: EncoderModel,
    output_directory: Path,
) -> LinearFit:
    """Write the model directory. It has no confusion counts, since no held-out image is a sample of real ice."""
    config = LinearFitConfig(
        metadata=_METADATA,
        keep_fraction=_KEEP_FRACTION,
        penalty_factor=_PENALTY_FACTOR,
        held_out_description=_HELD_OUT_DESCRIPTION,
        notes=_NOTES,
    )
    return fit_linear_classifier(
        _label_examples(training_examples),
        encoder_model.spec,
        encoder_model.directory,
        output_directory,
        config,
        _label_examples(held_out_examples),
    )


def _label_examples(examples: EmbeddedExamples) -> LabelledEmbeddings:
    is_small_shard = (examples.labels == ICE_CORE_CLASSES.index("tephra")) & (
        examples.lengths_px < _MIN_TEPHRA_LENGTH_PX
    )
    labels = np.where(is_small_shard, ICE_CORE_CLASSES.index("dust"), examples.labels)
    return LabelledEmbeddings(examples.embeddings, labels, ICE_CORE_CLASSES, weights=_compute_weights(labels))


def _compute_weights(labels: Array) -> Array:
    """Return row weights with a mean of 1, whose sum for each class is proportional to its prior."""
    priors = np.array([_PRIOR_BY_CLASS[name] for name in ICE_CORE_CLASSES])
    weights = (priors / np.bincount(labels))[labels]
    return np.asarray(weights / weights.mean())
