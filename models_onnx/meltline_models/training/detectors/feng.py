"""The architecture "feng": the network of Feng et al. Its layers are named as in their checkpoint, so that it loads."""

from typing import Self, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from meltline_models.detection.circle_decoding import FENG_PLANE_COUNT
from meltline_models.detection.manifest import DetectorManifest
from meltline_models.training.backbones import create_backbone
from meltline_models.training.detectors.network import DetectorNetwork, TrainingBatch, compute_pixel_centres

_ENCODER_WIDTH = 512
_DECODER_WIDTHS = (256, 128, 64, 32, 16)
_SKIP_WIDTHS = (256, 128, 64, 64, 0)


class FengNetwork(DetectorNetwork):
    """A U-Net on a ResNet-34, which maps nine RGB planes to a foreground map and a distance map."""

    output_names = ("foreground", "distance")
    batch_size = 4
    default_step_count = 1500

    def __init__(self, grain_px: float, pretrained: bool) -> None:
        super().__init__()
        self.grain_px = grain_px
        resnet = create_backbone("resnet34.a1_in1k", pretrained, in_chans=3 * FENG_PLANE_COUNT)
        self.encoder = _wrap_module("encoder", resnet)
        layers = nn.ModuleList()
        input_width = _ENCODER_WIDTH
        for width, skip_width in zip(_DECODER_WIDTHS, _SKIP_WIDTHS, strict=True):
            layers.append(_wrap_module("conv", _build_convolution(input_width, width)))
            layers.append(_wrap_module("conv", _build_convolution(width + skip_width, width)))
            input_width = width
        layers.extend(_build_convolution(input_width, 1) for _ in self.output_names)
        self.decoder = _wrap_module("decoder", layers)

    @classmethod
    @override
    def from_manifest(cls, manifest: DetectorManifest, pretrained: bool) -> Self:
        return cls(manifest.scale.grain_px, pretrained)

    @override
    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        foreground_logits, distance = self._compute_maps(views)
        return foreground_logits.sigmoid(), distance

    @override
    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        foreground_logits, distance = (maps[:, 0] for maps in self._compute_maps(batch.views))
        pixel_centres = compute_pixel_centres(distance.shape[-1], 1, distance)
        target_distance_px = torch.zeros_like(distance)
        for view_index, boxes in enumerate(batch.boxes):
            for left, top, right, bottom in boxes:
                x = pixel_centres - (left + right) / 2
                y = pixel_centres[:, None] - (top + bottom) / 2
                radius_px = (right - left + bottom - top) / 4
                target_distance_px[view_index] = target_distance_px[view_index].maximum(radius_px - torch.hypot(x, y))
        target_foreground = (target_distance_px > 0).float()
        foreground_loss = functional.binary_cross_entropy_with_logits(
            foreground_logits, target_foreground, reduction="none"
        )
        # Distances are in typical grain radii, so that the two terms have the same weight at any magnification.
        distance_loss = (distance - target_distance_px / (self.grain_px / 2)).abs()
        return ((foreground_loss + distance_loss) * batch.valid_mask).mean()

    @override
    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        # The ResNet's classifier head is in the checkpoint, but is unused.
        parameters = [parameter for name, parameter in self.named_parameters() if ".fc." not in name]
        return [torch.optim.Adam(parameters, lr=5e-4, fused=True)]

    def _compute_maps(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the foreground logits, and each pixel's distance to its grain's edge in typical grain radii."""
        resnet = dict(self.get_submodule("encoder.encoder").named_children())
        *layers, foreground_head, distance_head = self.get_submodule("decoder.decoder").children()
        skips = [resnet["bn1"](resnet["conv1"](views)).relu()]
        skips.append(resnet["layer1"](resnet["maxpool"](skips[0])))
        for stage_name in ("layer2", "layer3", "layer4"):
            skips.append(resnet[stage_name](skips[-1]))
        features = skips.pop()
        for reduction_layer, merge_layer in zip(layers[::2], layers[1::2], strict=True):
            features = functional.interpolate(functional.elu(reduction_layer(features)), scale_factor=2)
            if skips:
                features = torch.cat([features, skips.pop()], dim=1)
            features = functional.elu(merge_layer(features))
        return foreground_head(features), distance_head(features)


def _wrap_module(name: str, module: nn.Module) -> nn.Module:
    """Return `module` in a container that prefixes its `state_dict` keys with `name`."""
    container = nn.Sequential()
    container.add_module(name, module)
    return container


def _build_convolution(input_channels: int, output_channels: int) -> nn.Module:
    return _wrap_module("conv", nn.Conv2d(input_channels, output_channels, 3, padding=1, padding_mode="reflect"))
