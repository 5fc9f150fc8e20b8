"""The arguments that every particle generator takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.silhouette import Silhouette, rasterise_outline


@dataclass(frozen=True)
class ParticleRequest:
    """The style and size of one particle, with the real outline and texture that the caller may supply."""

    rng: Generator
    style: str
    diameter_um: float
    outline: Array | None = None
    """A polygon that replaces the generator's own."""
    texture: Array | None = None
    """A grey image that replaces the generator's surface texture."""

    def rasterise_outline(self, polygons: Sequence[Array]) -> Silhouette:
        """Return the silhouette of the caller's outline, or else that of `polygons`."""
        if self.outline is not None:
            polygons = [self.outline]
        return rasterise_outline(self.rng, polygons, self.diameter_um)

    def generate_texture(self, silhouette: Silhouette, scale_um: float) -> Array:
        """Return the caller's texture, or else noise with the correlation length `scale_um`, at unit variance."""
        if self.texture is None:
            return silhouette.generate_noise(self.rng, scale_um)
        size = silhouette.coverage.shape[::-1]
        texture: Array = cv2.resize(self.texture.astype(np.float32), size, interpolation=cv2.INTER_AREA)
        texture -= cv2.GaussianBlur(texture, (0, 0), 4)
        return np.asarray(texture / (float(texture.std()) + 1e-3))
