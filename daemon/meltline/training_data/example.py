"""The record and the callback type that all readers of classifier training data share."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline_core.schema.particle_columns import FEATURE_COLUMNS
from meltline_core.types import Array, Image

type WarningCallback = Callable[[str], None]
"""Receives one line about data that were skipped or are ambiguous. The line may be a `UserMessage`."""


class LabelledExample(NamedTuple):
    """One particle image with its class and origin."""

    image: Image
    directory: Path
    """The directory or run file that the image was read from."""
    directory_names: tuple[str, ...] = ()
    """The directories between the input's root and the image. They determine the class if `class_name` is empty."""
    class_name: str = ""
    run_name: str = ""
    """The run, sample or field that the image is from; empty if unknown."""
    features: Array = np.full(len(FEATURE_COLUMNS), np.nan, np.float32)
    """The values of `FEATURE_COLUMNS`; NaN where a measurement is missing."""
    um_per_px: float = np.nan
    is_simulated: bool = False
    has_selection_bias: bool = False
    """Whether the image is from a partly reviewed run, whose reviewed particles are not a random sample."""
    cloud_um: Array = np.empty((0, 3), np.float32)
    """The particle's point cloud, with shape (point count, 3)."""
    is_from_slide_run: bool = False
