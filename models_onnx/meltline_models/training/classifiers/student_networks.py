"""The two student networks of the architecture "fast", which are distilled from a larger pretrained teacher.

They use plain convolutions, which run fastest in int8 on a lab PC. Their inputs are `view`, the aligned greyscale
image; `log_span_px`, its log length and log breadth in pixels; and `features`, the scaled measurements.
"""

from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from meltline_imaging.preprocessing.aligned import BACKGROUND_LEVEL


class ConvolutionSpec(NamedTuple):
    """One convolution, which is followed by batch normalisation and a ReLU."""

    channel_count: int
    kernel_size: int = 3
    stride: int = 1


SMALL_STUDENT_LAYERS = [
    ConvolutionSpec(32, kernel_size=6, stride=4),
    ConvolutionSpec(32),
    ConvolutionSpec(64, stride=2),
    ConvolutionSpec(64),
    ConvolutionSpec(128, stride=2),
    ConvolutionSpec(128),
]
LARGE_STUDENT_LAYERS = [
    ConvolutionSpec(32, kernel_size=4, stride=2),
    ConvolutionSpec(64, stride=2),
    ConvolutionSpec(64),
    ConvolutionSpec(96, stride=2),
    ConvolutionSpec(96),
    ConvolutionSpec(96),
    ConvolutionSpec(192, stride=2),
    ConvolutionSpec(192),
]
_GREY_LEVEL_STD = 48.0
_TYPICAL_LOG_SPAN = 4.0
_SIZE_BRANCH_WIDTH = 32
_EMBEDDING_WIDTH = 192


def standardise_levels(view: Tensor) -> Tensor:
    """Return the input of the convolutions for views with levels from 0 to 255."""
    return (view.float() - BACKGROUND_LEVEL) / _GREY_LEVEL_STD


def build_convolutions(layers: list[ConvolutionSpec]) -> nn.Sequential:
    """Return `layers` for a greyscale image, followed by the mean over all positions."""
    modules: list[nn.Module] = []
    input_channels = 1
    for output_channels, kernel_size, stride in layers:
        padding = (kernel_size - stride + 1) // 2
        convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding, bias=False)
        modules += [convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True)]
        input_channels = output_channels
    return nn.Sequential(*modules, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class StudentNetwork(nn.Module):
    """An image encoder (`picture`) and an encoder of sizes and features (`size`), fused by one layer (`join`)."""

    def __init__(self, layers: list[ConvolutionSpec], class_count: int, feature_count: int) -> None:
        super().__init__()
        self.image_feature_count = layers[-1].channel_count
        size_branch_width = _SIZE_BRANCH_WIDTH + 2 * feature_count
        # The image branch. Its name is a key of the saved weights.
        self.picture = build_convolutions(layers)
        self.size = nn.Sequential(nn.Linear(2 + feature_count, size_branch_width), nn.ReLU())
        self.join = nn.Sequential(nn.Linear(self.image_feature_count + size_branch_width, _EMBEDDING_WIDTH), nn.ReLU())
        self.logits = nn.Linear(_EMBEDDING_WIDTH, class_count)

    @override
    def forward(self, view: Tensor, log_span_px: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.classify_features(self.extract_image_features(view), log_span_px, features)

    def extract_image_features(self, view: Tensor) -> Tensor:
        """Return the pooled convolutional features of views with levels from 0 to 255."""
        image_features: Tensor = self.picture(standardise_levels(view))
        return image_features

    def classify_features(
        self, image_features: Tensor, log_span_px: Tensor, features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the class logits, and the embedding that they are computed from."""
        measurements = 2 * (log_span_px - _TYPICAL_LOG_SPAN)
        if features is not None:
            measurements = torch.cat([measurements, features], dim=1)
        embedding = self.join(torch.cat([image_features, self.size(measurements)], dim=1))
        return self.logits(embedding), embedding
