"""Run a linear classifier's encoder and head on particle crops."""

from meltline_core.crop_buffer import CropBuffer
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array
from meltline_models.classification.linear.head import load_weights, predict_uncalibrated
from meltline_models.classification.manifest import ClassifierModel
from meltline_models.classification.predictions import Predictions
from meltline_models.encoding.encoder import Encoder


class LinearNetwork:
    """The loaded encoder and head of a linear classifier. Call it for uncalibrated predictions."""

    def __init__(self, model: ClassifierModel, device: ComputeDevice, thread_count: int) -> None:
        assert model.manifest.linear
        self._scaling = model.manifest.features
        self._weights = load_weights(model)
        self._encoder = Encoder(model.directory, model.manifest.linear.encoder, device, thread_count)

    @property
    def provider(self) -> str:
        """The active execution providers, as the run file stores them."""
        return self._encoder.provider

    def __call__(self, crops: CropBuffer, features: Array | None) -> Predictions:
        """Return the head's probabilities, with the encoder's int8 embeddings."""
        return predict_uncalibrated(self._weights, self._scaling, self._encoder(crops), features)
