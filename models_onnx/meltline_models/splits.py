"""The names of the splits of a labelled dataset."""

from typing import Literal

SplitName = Literal["all", "train", "validation", "test"]

EXTERNAL_SET_DESCRIPTION = "given for the purpose"
"""How a manifest describes a test or calibration set that the user supplied separately from the training data."""
