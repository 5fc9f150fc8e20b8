"""Model the transport of water through tubes and mixers. A composition is a vector of concentrations."""

import math
from collections import deque

import numpy as np

from meltline_core.types import Array

_VOLUME_TOLERANCE_ML = 1e-12


class PlugFlowTube:
    """A tube that delays water by its volume, without mixing it."""

    def __init__(self, volume_ml: float, initial_composition: Array) -> None:
        self._segments = deque([(volume_ml, initial_composition)])

    def push_volume(self, volume_ml: float, composition: Array) -> Array:
        """Push `volume_ml` into the inlet, and return the mean composition of the water that leaves the outlet."""
        if not volume_ml:
            _, outlet_composition = self._segments[0]
            return outlet_composition
        self._segments.append((volume_ml, composition))
        amounts = np.zeros_like(composition)
        remaining_ml = volume_ml
        while remaining_ml > _VOLUME_TOLERANCE_ML:
            segment_ml, segment_composition = self._segments.popleft()
            if segment_ml > remaining_ml:
                self._segments.appendleft((segment_ml - remaining_ml, segment_composition))
            amounts = amounts + min(remaining_ml, segment_ml) * segment_composition
            remaining_ml -= segment_ml
        return np.asarray(amounts / volume_ml)


class StirredMixer:
    """A debubbler: a small, perfectly mixed volume that smooths every change in composition."""

    def __init__(self, volume_ml: float, initial_composition: Array) -> None:
        self._volume_ml = volume_ml
        self._composition = initial_composition

    def push_volume(self, volume_ml: float, composition: Array) -> Array:
        """Mix in `volume_ml` of water, and return the composition at the outlet."""
        self._composition = composition + (self._composition - composition) * math.exp(-volume_ml / self._volume_ml)
        return np.asarray(self._composition)
