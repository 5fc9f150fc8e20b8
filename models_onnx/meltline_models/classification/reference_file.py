"""Load `reference.npz`, the description of a classifier's training embeddings against which novelty is measured."""

from meltline_models.classification.linear.reference import LinearReference
from meltline_models.classification.manifest import REFERENCE_FILE_NAME, ClassifierModel
from meltline_models.classification.novelty import EmbeddingReference, NoveltyReference


def load_reference(model: ClassifierModel) -> EmbeddingReference:
    """Return the novelty reference of `model`, which must have a novelty calibration."""
    reference_class = LinearReference if model.manifest.linear else NoveltyReference
    return reference_class.load(model.directory / REFERENCE_FILE_NAME)
