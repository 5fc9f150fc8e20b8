"""Run a quality model, and then a morphotype model on the objects that are well segmented.

The quality model decides whether an object on a phytolith slide is well segmented. The morphotype model assigns its
shape class.
"""

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.schema.class_names import WELL_SEGMENTED
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.predictions import Predictions
from meltline_models.classification.quality import combine_manifests
from meltline_models.execution_providers import join_providers


class TwoStageClassifier:
    """A quality model and a morphotype model, with the interface of one `Classifier`."""

    def __init__(
        self,
        quality_model: ClassifierModel,
        morphotype_model: ClassifierModel,
        device: ComputeDevice,
        thread_count: int,
    ) -> None:
        self._quality_classifier = Classifier(quality_model, device, thread_count)
        self._morphotype_classifier = Classifier(morphotype_model, device, thread_count)
        self.manifest = combine_manifests(quality_model.manifest, morphotype_model.manifest)

    @property
    def provider(self) -> str:
        """The active execution providers, as the run file stores them."""
        return join_providers([self._quality_classifier.provider, self._morphotype_classifier.provider])

    def __call__(self, crops: CropBuffer, features: Array | None = None) -> Predictions:
        """Return each object's probabilities from the model that labelled it, with 0 for the other model's classes."""
        quality = self._quality_classifier(crops, features)
        well_segmented_index = self._quality_classifier.manifest.classes.index(WELL_SEGMENTED)
        is_accepted = quality.is_labelled & (quality.probabilities.argmax(axis=1) == well_segmented_index)
        accepted_rows = np.flatnonzero(is_accepted)
        poor_quality_probabilities = np.delete(quality.probabilities, well_segmented_index, axis=1)
        poor_quality_probabilities[is_accepted] = 0

        # Without accepted rows, classify row 0 to obtain the shapes and dtypes of the output.
        input_rows = accepted_rows if len(accepted_rows) else np.zeros(1, int)
        input_features = None if features is None else features[input_rows]
        morphotype = self._morphotype_classifier(crops.select_rows(input_rows), input_features)

        probabilities = _expand_rows(morphotype.probabilities, accepted_rows, len(crops))
        probabilities[~quality.is_labelled] = np.nan
        embeddings = _expand_rows(morphotype.embeddings, accepted_rows, len(crops))
        novelty = _expand_rows(morphotype.novelty, accepted_rows, len(crops))
        novelty[~is_accepted] = np.nan
        return Predictions(np.hstack([probabilities, poor_quality_probabilities]), embeddings, novelty)


def _expand_rows(values: Array, row_indices: Array, row_count: int) -> Array:
    """Return `row_count` rows of zeros, with the first rows of `values` at `row_indices`."""
    expanded = np.zeros((row_count, *values.shape[1:]), values.dtype)
    expanded[row_indices] = values[: len(row_indices)]
    return expanded
