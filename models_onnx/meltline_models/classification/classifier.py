"""Run a classifier on particle crops: its cascade or its encoder and linear head, then its calibration.

A crop is the image of one particle. Novelty measures how unlike the training images a crop is.
"""

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import ModelError
from meltline_core.schema.particle_columns import FEATURE_COLUMNS
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array
from meltline_models.classification.cascade import Cascade
from meltline_models.classification.linear.network import LinearNetwork
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.predictions import Predictions, apply_calibration
from meltline_models.classification.reference_file import load_reference
from meltline_models.execution_providers import ProviderError


class Classifier:
    """The loaded networks of a classifier model. Call it to classify crops."""

    def __init__(self, model: ClassifierModel, device: ComputeDevice = "auto", thread_count: int = 1) -> None:
        self.manifest = model.manifest
        network_class = LinearNetwork if self.manifest.linear else Cascade
        self._network = network_class(model, device, thread_count)
        self.novelty_reference = load_reference(model) if self.manifest.novelty else None
        try:
            self._validate_networks()
        except ProviderError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise ModelError(t"{model.directory}: the networks do not match the manifest ({error})") from error

    @property
    def provider(self) -> str:
        """The active execution providers, as the run file stores them."""
        return self._network.provider

    def __call__(self, crops: CropBuffer, features: Array | None = None) -> Predictions:
        """Return calibrated predictions with int8 embeddings. `features` has the columns of `FEATURE_COLUMNS`."""
        return apply_calibration(self._network(crops, features), self.manifest.trust, self.novelty_reference)

    def predict_uncalibrated(self, crops: CropBuffer, features: Array | None = None) -> Predictions:
        """Return the probabilities before temperature scaling, and the embeddings that `novelty_reference` takes."""
        return self._network(crops, features)

    def _validate_networks(self) -> None:
        """Classify a blank crop, so that a mismatch with the manifest fails before the run starts."""
        blank_crop = CropBuffer.from_images([np.zeros((8, 8), np.uint8)])
        if isinstance(self._network, Cascade):
            self._network.validate_outputs(blank_crop)
        self(blank_crop, np.ones((1, len(FEATURE_COLUMNS))))
