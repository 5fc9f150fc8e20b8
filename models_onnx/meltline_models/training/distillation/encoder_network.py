"""The networks of the particle encoder: one for each size tier, all with the same outputs."""

from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from meltline_models.classification.manifest import Preprocessing
from meltline_models.training.classifiers.student_networks import (
    LARGE_STUDENT_LAYERS,
    SMALL_STUDENT_LAYERS,
    ConvolutionSpec,
    build_convolutions,
    standardise_levels,
)

_TYPICAL_LOG_SPAN = 3.7
_SIZE_BRANCH_WIDTH = 32


class TierDesign(NamedTuple):
    """The input, layers and share of the training of one tier."""

    name: str
    length_range_px: tuple[int, int]
    """The aligned lengths that it is trained on. The last tier also takes all longer particles."""
    preprocessing: Preprocessing
    layers: list[ConvolutionSpec]
    hidden_width: int
    view_count: int
    step_count: int
    initial_file_name: str | None = None
    """The network of `flowcam-general` whose convolutions the training starts from."""


TIER_DESIGNS = (
    TierDesign(
        "small",
        (9, 26),
        Preprocessing(height_px=16, width_px=24),
        [
            ConvolutionSpec(32, kernel_size=4, stride=2),
            ConvolutionSpec(48, stride=2),
            ConvolutionSpec(64),
            ConvolutionSpec(128, stride=2),
        ],
        hidden_width=256,
        view_count=50_000,
        step_count=3500,
    ),
    TierDesign(
        "medium",
        (26, 48),
        Preprocessing(),
        SMALL_STUDENT_LAYERS,
        hidden_width=384,
        view_count=50_000,
        step_count=2400,
        initial_file_name="quick.onnx",
    ),
    TierDesign(
        "large",
        (48, 120),
        Preprocessing(),
        LARGE_STUDENT_LAYERS,
        hidden_width=512,
        view_count=110_000,
        step_count=3600,
        initial_file_name="careful.onnx",
    ),
)
"""About 1.5, 7 and 28 million multiplications a particle. Plain convolutions are what int8 runs fastest."""


class TierNetwork(nn.Module):
    """Convolutions on the view, joined with its span by one hidden layer."""

    def __init__(self, design: TierDesign, output_count: int) -> None:
        super().__init__()
        self.convolutions = build_convolutions(design.layers)
        self.size_branch = nn.Sequential(nn.Linear(2, _SIZE_BRANCH_WIDTH), nn.ReLU())
        joined_width = design.layers[-1].channel_count + _SIZE_BRANCH_WIDTH
        self.hidden = nn.Sequential(nn.Linear(joined_width, design.hidden_width), nn.ReLU())
        self.output = nn.Linear(design.hidden_width, output_count)

    @override
    def forward(self, view: Tensor, log_span_px: Tensor) -> tuple[Tensor]:
        image_features = self.convolutions(standardise_levels(view))
        size_features = self.size_branch(2 * (log_span_px - _TYPICAL_LOG_SPAN))
        return (self.output(self.hidden(torch.cat([image_features, size_features], dim=1))),)

    @torch.no_grad()
    def transform_output(self, offset: Tensor, matrix: Tensor) -> None:
        """Make the network return (its present output - `offset`) @ `matrix`."""
        self.output.bias = nn.Parameter((self.output.bias - offset) @ matrix)
        self.output.weight = nn.Parameter(matrix.T @ self.output.weight)
