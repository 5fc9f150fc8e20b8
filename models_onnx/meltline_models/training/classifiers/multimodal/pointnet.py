"""PointNet++ with single-scale grouping. The neighbour indices are inputs, so that it exports to ONNX unchanged."""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn

from meltline_models.classification.manifest import CloudSampling

_LEVEL_WIDTHS = ((64, 64, 128), (128, 128, 256), (256, 512, 1024))
"""The layer widths of each of the three levels. The last level pools all remaining centres as one group."""
_EMBEDDING_WIDTH = 256
_COORDINATE_COUNT = 3
_TYPICAL_LOG_POINT_COUNT = 3.3


class _SetAbstraction(nn.Module):
    """A perceptron that is applied to each point of a group, followed by max pooling over the group."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        modules: list[nn.Module] = []
        for input_width, output_width in pairwise(widths):
            modules += [nn.Linear(input_width, output_width, bias=False), nn.BatchNorm1d(output_width), nn.ReLU()]
        self.layers = nn.Sequential(*modules)
        self.width = widths[-1]

    @override
    def forward(self, groups: Tensor) -> Tensor:
        features: Tensor = self.layers(groups.flatten(0, 2))
        return features.reshape(-1, groups.shape[1], groups.shape[2], self.width).max(dim=2).values


class PointNet(nn.Module):
    """An encoder of point clouds, whose layer widths are the paper's divided by `width_divisor`."""

    def __init__(self, sampling: CloudSampling, width_divisor: int) -> None:
        super().__init__()
        self.sampling = sampling
        level_widths = [[width // width_divisor for width in widths] for widths in _LEVEL_WIDTHS]
        input_widths = (0, level_widths[0][-1], level_widths[1][-1])
        self.levels = nn.ModuleList(
            _SetAbstraction(_COORDINATE_COUNT + input_width, *widths)
            for input_width, widths in zip(input_widths, level_widths, strict=True)
        )
        self.token_width = _COORDINATE_COUNT + level_widths[1][-1]
        self.width = _EMBEDDING_WIDTH
        self.head = nn.Sequential(nn.Linear(level_widths[2][-1], self.width), nn.LayerNorm(self.width), nn.ReLU())
        self.size = nn.Sequential(nn.Linear(self.width + 1, self.width), nn.ReLU())

    @override
    def forward(self, points: Tensor, near: Tensor, far: Tensor, log_points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cloud's embedding, and a token for each centre of the second level.

        `near` and `far` are the neighbour indices of the two levels, whose centres are the first of `points`.
        `log_points` is the base-10 logarithm of the point count before sampling.
        """
        tokens = points
        for level_index, neighbour_indices in enumerate((near, far)):
            groups = _gather_neighbours(tokens, neighbour_indices)
            centres = points[:, : self.sampling.centres[level_index]]
            offsets = (groups[..., :_COORDINATE_COUNT] - centres[:, :, None]) / self.sampling.radii[level_index]
            centre_features = self.levels[level_index](torch.cat([offsets, groups[..., _COORDINATE_COUNT:]], dim=3))
            tokens = torch.cat([centres, centre_features], dim=2)
        shape_features = self.head(self.levels[2](tokens[:, None])[:, 0])
        size_feature = 4 * (log_points - _TYPICAL_LOG_POINT_COUNT)
        return self.size(torch.cat([shape_features, size_feature], dim=1)), tokens


def _gather_neighbours(values: Tensor, neighbour_indices: Tensor) -> Tensor:
    """Return the rows of `values` at `neighbour_indices`, with shape (batch, centres, neighbours, width)."""
    flat_indices = neighbour_indices.long().flatten(1)[..., None].expand(-1, -1, values.shape[2])
    neighbours = values.gather(1, flat_indices)
    return neighbours.reshape(-1, neighbour_indices.shape[1], neighbour_indices.shape[2], values.shape[2])
