"""The interface that training requires of a detector's network, and building blocks for its implementations.

A view is an image that the network takes. In training it is cut from a field, an annotated microscope field of view.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from meltline_core.types import Array
from meltline_models.detection.manifest import DetectorManifest


class LabelledOutline(NamedTuple):
    """A polygon in pixels, and the index of its taxon."""

    points: Array
    class_index: int


@dataclass(frozen=True)
class TrainingBatch:
    """Square views with their ground truth. Each list has one item for each view."""

    views: Tensor
    """Shape (views, channels, side, side), with levels from 0 to 1."""
    boxes: list[Tensor]
    """The left, top, right and bottom of the grains that are centred in each view, in its pixels."""
    class_indices: list[Tensor]
    valid_mask: Tensor
    """For each pixel, 1 if it has ground truth, and 0 if the loss must ignore it."""
    outlines: list[list[LabelledOutline]]
    """All outlines of each view's field, including those that are not centred in the view."""


class DetectorNetwork(nn.Module, ABC):
    """A trainable detector. `forward` is exported to ONNX; it takes channels-first views with levels from 0 to 1."""

    output_names: ClassVar[tuple[str, str]]
    batch_size: ClassVar[int]
    default_step_count: ClassVar[int]
    working_grain_px: ClassVar[int] = 36
    """The default working scale gives the median grain this diameter."""

    @classmethod
    @abstractmethod
    def from_manifest(cls, manifest: DetectorManifest, pretrained: bool) -> Self:
        """Return an untrained network for the classes and working scale of `manifest`."""

    @abstractmethod
    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        """Return the scalar training loss."""

    @abstractmethod
    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        """Return optimisers with their peak learning rates, each with one parameter group."""

    def get_dynamic_axes(self, output_name: str) -> dict[int, str]:
        """Return the names of the output's axes whose lengths depend on the input size, by axis index."""
        return {2: f"{output_name}_rows", 3: f"{output_name}_columns"}


def build_convolution_block(
    input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a padded convolution, followed by batch normalisation and a ReLU."""
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(output_channels),
        nn.ReLU(),
    )


def compute_pixel_centres(pixel_count: int, stride: int, reference_tensor: Tensor) -> Tensor:
    """Return the input coordinate of each pixel along one axis of a map, on the device of `reference_tensor`."""
    return (torch.arange(pixel_count, device=reference_tensor.device) + 0.5) * stride
