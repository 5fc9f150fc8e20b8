"""Convert crops to the inputs of an encoder's tiers. Training and inference both use these functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meltline_core.types import Array, Image
from meltline_imaging.preprocessing.aligned import OrientedCrops


@dataclass(frozen=True)
class TierInputs:
    """The network inputs of the crops that belong to one tier."""

    rows: Array
    """The indices of these crops, in increasing order."""
    views: Image
    """Shape (rows, channels, height, width)."""
    log_span_px: Array
    """Shape (rows, 2): the log length and log breadth that each view spans."""


def assign_tiers(oriented_crops: OrientedCrops, length_limits_px: Sequence[float]) -> Array:
    """Return the index of the first limit that each crop's length does not exceed; -1 for a crop without pixels.

    A crop that exceeds all `length_limits_px` has the index `len(length_limits_px)`.
    """
    tier_indices = np.searchsorted(length_limits_px, oriented_crops.lengths_px)
    return np.where(oriented_crops.crops.byte_counts > 0, tier_indices, -1)


def build_tier_inputs(
    oriented_crops: OrientedCrops, length_limits_px: Sequence[float], view_shapes: Sequence[tuple[int, int]]
) -> list[TierInputs]:
    """Return the aligned views of each tier. `view_shapes` has one (height, width) more than `length_limits_px`."""
    tier_indices = assign_tiers(oriented_crops, length_limits_px)
    tier_inputs = []
    for tier_index, (height, width) in enumerate(view_shapes):
        rows = np.flatnonzero(tier_indices == tier_index)
        tier_inputs.append(TierInputs(rows, *oriented_crops.resample_views(rows, height, width)))
    return tier_inputs
