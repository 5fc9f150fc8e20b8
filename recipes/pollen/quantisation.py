"""Quantise the network of `pollen-detector` to int8, which runs twice as fast on a CPU."""

import tempfile
from pathlib import Path

import numpy as np

from meltline_models.detection.detector import build_input_batch
from meltline_models.detection.manifest import EnsembleMember
from meltline_models.model_directory import compute_file_sha256
from meltline_models.training.export import quantise_with_batches
from meltline_models.training.weight_rounding import round_convolution_weights
from recipes.pollen.composition import compose_field
from recipes.pollen.library import ObjectLibrary

_EXAMPLE_FIELD_COUNT = 48
_FLOAT_NODE_NAMES = ("/Add", "/Add_1", "/head/Conv")
"""The additions that compute the contrast, and the layer that gives the heatmap and the boxes."""


def quantise_member(member: EnsembleMember, model_directory: Path, library: ObjectLibrary) -> EnsembleMember:
    """Replace the file of `member` by its int8 version, fitted on fields composed from the training `library`."""
    path = model_directory / member.file
    fields = (compose_field(np.random.default_rng([4, index]), library) for index in range(_EXAMPLE_FIELD_COUNT))
    example_batches = [{"stack": build_input_batch(view)} for view, _, _ in fields]
    with tempfile.TemporaryDirectory() as temporary_directory:
        rounded_path = Path(temporary_directory, member.file)
        round_convolution_weights(path, example_batches, _FLOAT_NODE_NAMES, rounded_path)
        quantise_with_batches(rounded_path, example_batches, path, _FLOAT_NODE_NAMES, averages_ranges=True)
    return member.model_copy(update={"sha256": compute_file_sha256(path)})
