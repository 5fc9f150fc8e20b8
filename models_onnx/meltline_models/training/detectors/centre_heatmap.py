"""The architecture "fast": a small head that predicts grain centres and sizes from frozen ImageNet features.

The backbone is frozen because a network that learns all of its features from simulated slides overfits the simulator.
"""

from itertools import pairwise
from typing import Self, override

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from meltline_models.detection.centre_decoding import HEATMAP_STRIDE_PX
from meltline_models.detection.manifest import DetectorManifest
from meltline_models.training.backbones import create_backbone
from meltline_models.training.detectors.network import (
    DetectorNetwork,
    TrainingBatch,
    build_convolution_block,
    compute_pixel_centres,
)
from meltline_models.training.muon import ConvolutionMuon

_BACKBONE_WIDTHS = (256, 128)
"""The backbone's channel counts at strides of 16 and 8 px."""
_LEVEL_WIDTHS = (128, 64, 32)
_RESIDUAL_BLOCK_COUNTS = (2, 1, 0)
"""The pyramid's channel counts and residual block counts, at strides of 16, 8 and 4 px."""
_INITIAL_HEAD_BIAS = [-4.0, 0, 0, 0, 0]
"""The heatmap logit and the four box parameters."""
_PEAK_SIGMA_DIAMETERS = 1 / 8
"""The standard deviation of a centre's Gaussian target, in diameters of the grain."""
_MIN_PEAK_SIGMA_PX = 0.6 * HEATMAP_STRIDE_PX
_MIN_BOX_LOSS_TARGET = 0.3
"""The box loss applies where the target heatmap exceeds this value."""
_BOX_LOSS_WEIGHT = 2


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = build_convolution_block(width, width)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return features.add(self.inner(features))


class CentreHeatmapNetwork(DetectorNetwork):
    """A feature pyramid on a frozen ResNet-18.

    The attribute names are keys in `weights.pt`: `trunk` is the backbone, `detail` a high-resolution branch, `entries`
    the lateral convolutions, `narrowings` the channel reductions, and `blends` the blocks that merge two levels.
    """

    output_names = ("heat", "shapes")
    batch_size = 12
    default_step_count = 800

    def __init__(self, grain_px: float, pretrained: bool) -> None:
        super().__init__()
        self.grain_px = grain_px
        self.trunk = create_backbone("resnet18.a1_in1k", pretrained, features_only=True, out_indices=(2, 3))
        self.trunk.requires_grad_(False).eval()
        self.detail = nn.Sequential(
            build_convolution_block(4, 16, stride=2), build_convolution_block(16, _LEVEL_WIDTHS[2], stride=2)
        )
        self.entries = nn.ModuleList(
            build_convolution_block(backbone_width, level_width, kernel_size=1)
            for backbone_width, level_width in zip(_BACKBONE_WIDTHS, _LEVEL_WIDTHS, strict=False)
        )
        self.narrowings = nn.ModuleList(
            build_convolution_block(coarse_width, fine_width, kernel_size=1)
            for coarse_width, fine_width in pairwise(_LEVEL_WIDTHS)
        )
        self.blends = nn.ModuleList(
            nn.Sequential(build_convolution_block(width, width), *(_ResidualBlock(width) for _ in range(block_count)))
            for width, block_count in zip(_LEVEL_WIDTHS, _RESIDUAL_BLOCK_COUNTS, strict=True)
        )
        self.head = nn.Conv2d(_LEVEL_WIDTHS[2], len(_INITIAL_HEAD_BIAS), 1)
        with torch.no_grad():
            self.head.weight *= 0.1
            self.head.bias.copy_(torch.tensor(_INITIAL_HEAD_BIAS))  # type: ignore[union-attr]

    @classmethod
    @override
    def from_manifest(cls, manifest: DetectorManifest, pretrained: bool) -> Self:
        return cls(manifest.scale.grain_px, pretrained)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.trunk.eval()
        return self

    @override
    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        maps = self._compute_maps(views)
        return maps[:, :1].sigmoid(), maps[:, 1:]

    @override
    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        # The extra row keeps the padded tensors from being empty in a batch without grains.
        boxes = functional.pad(pad_sequence(batch.boxes, batch_first=True), (0, 0, 0, 1))
        target_scores = (boxes[..., 2] > boxes[..., 0]).float()
        return self.compute_padded_loss(batch.views, boxes, target_scores, batch.valid_mask)

    def compute_padded_loss(self, views: Tensor, boxes: Tensor, target_scores: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the loss for `boxes` of shape (views, grains, 4), without synchronising with a GPU.

        `target_scores` has the height of each grain's heatmap peak, which is 0 in the rows that are padding.
        """
        maps = self._compute_maps(views).float()
        target_heatmaps, box_loss = self._compute_heatmaps_and_box_loss(boxes, target_scores, maps[:, 1:])
        cross_entropy = functional.binary_cross_entropy_with_logits(maps[:, 0], target_heatmaps, reduction="none")
        cell_centres = slice(HEATMAP_STRIDE_PX // 2, None, HEATMAP_STRIDE_PX)
        valid_cells = valid_mask[:, cell_centres, cell_centres]
        # The quality focal loss keeps the easy background pixels from dominating the grains.
        heatmap_loss = (cross_entropy * (maps[:, 0].sigmoid() - target_heatmaps) ** 2 * valid_cells).sum()
        return (heatmap_loss + _BOX_LOSS_WEIGHT * box_loss) / target_scores.sum().clamp(min=len(views))

    @override
    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        kernels = []
        other_parameters = []
        for parameter in self.parameters():
            if not parameter.requires_grad:
                continue
            if parameter.ndim == 4 and parameter is not self.head.weight:
                kernels.append(parameter)
            else:
                other_parameters.append(parameter)
        return [
            ConvolutionMuon(kernels, learning_rate=0.015, weight_decay=0.03),
            torch.optim.AdamW(other_parameters, lr=4e-3),
        ]

    def _compute_maps(self, views: Tensor) -> Tensor:
        """Return maps of shape (views, 5, height / 4, width / 4): the heatmap logit, then the four box parameters."""
        # Optical density relative to the surroundings is independent of the lamp. Its square root enhances faint walls.
        log_intensity = (views + 0.03).log()
        background = functional.avg_pool2d(functional.avg_pool2d(log_intensity, 16), 7, 1, 3, count_include_pad=False)
        contrast = log_intensity - functional.interpolate(background, scale_factor=16, mode="bilinear")
        contrast = contrast / (contrast.abs() + 0.05).sqrt()
        stride_8_features, stride_16_features = self.trunk(2 * contrast[:, :3])
        features = self.blends[0](self.entries[0](stride_16_features))
        for index, lateral_features in enumerate((self.entries[1](stride_8_features), self.detail(contrast))):
            upsampled_features = functional.interpolate(self.narrowings[index](features), scale_factor=2)
            features = self.blends[index + 1](lateral_features + upsampled_features)
        maps: Tensor = self.head(features)
        return maps

    def _compute_heatmaps_and_box_loss(
        self, boxes: Tensor, target_scores: Tensor, predicted_box_maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the target heatmaps, and the weighted L1 error of the box parameters near each centre."""
        pixel_centres = compute_pixel_centres(predicted_box_maps.shape[-1], HEATMAP_STRIDE_PX, predicted_box_maps)
        sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)
        centres = (boxes[..., 2:] + boxes[..., :2]) / 2
        offsets_px = centres[..., None] - pixel_centres  # (views, grains, x or y, pixels)
        sigmas_px = (sizes * _PEAK_SIGMA_DIAMETERS).clamp(min=_MIN_PEAK_SIGMA_PX)[..., None]
        profiles = (-0.5 * (offsets_px / sigmas_px) ** 2).exp()
        profiles = profiles / profiles.amax(dim=3, keepdim=True).clamp(min=1e-6)
        gaussians = (target_scores[..., None] * profiles[:, :, 1])[..., None] * profiles[:, :, 0, None, :]
        heatmaps, grain_indices = gaussians.max(dim=1)

        # Each pixel takes the box and the weight sum of the grain whose Gaussian is highest there.
        weight_sums = (gaussians * (gaussians > _MIN_BOX_LOSS_TARGET)).sum(dim=(2, 3)).clamp(min=1)
        grain_table = torch.cat([centres, sizes, weight_sums[..., None]], dim=2)
        view_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None]
        pixel_grain_centres, pixel_sizes, pixel_weight_sums = grain_table[view_indices, grain_indices].split(2, dim=3)
        pixel_positions = torch.stack(torch.meshgrid(pixel_centres, pixel_centres, indexing="xy"), dim=2)
        centre_offsets = (pixel_grain_centres - pixel_positions) / pixel_sizes
        targets = torch.cat([centre_offsets, (pixel_sizes / self.grain_px).log()], dim=3)
        weights = heatmaps * (heatmaps > _MIN_BOX_LOSS_TARGET) / pixel_weight_sums[..., 0]
        errors = (predicted_box_maps.permute(0, 2, 3, 1) - targets).abs().sum(dim=3)
        return heatmaps, (errors * weights).sum()
