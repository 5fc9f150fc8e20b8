"""The classifiers of focus-stacked objects: ConvNeXt on the image, PointNet++ on the point cloud, and their fusion."""

from abc import ABC, abstractmethod
from typing import override

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from meltline_models.classification.manifest import CloudSampling
from meltline_models.training.backbones import create_backbone
from meltline_models.training.classifiers.multimodal.pointnet import PointNet

_IMAGE_EMBEDDING_WIDTH = 768
_FUSION_WIDTH = 256
_FUSION_LAYER_COUNT = 2
_FUSION_HEAD_COUNT = 4
_GATE_COUNT = 3
"""One each for the logits of the transformer, the image branch and the cloud branch."""


class MultimodalNetwork(nn.Module, ABC):
    """A classifier that may have branches with their own logits, which get an auxiliary loss in training."""

    @override
    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        branch_logits, embedding = self.compute_branch_logits(*inputs)
        return branch_logits[0], embedding

    @abstractmethod
    def compute_branch_logits(self, *inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the final logits followed by those of any branches, and the embedding."""


class ImageNetwork(MultimodalNetwork):
    """A ConvNeXt-Tiny classifier of crops."""

    def __init__(self, class_count: int, pretrained: bool) -> None:
        super().__init__()
        self.convnext = create_backbone("convnext_tiny.fb_in22k_ft_in1k", pretrained, num_classes=0, global_pool="")
        self.norm = nn.LayerNorm(_IMAGE_EMBEDDING_WIDTH)
        self.logits = nn.Linear(_IMAGE_EMBEDDING_WIDTH, class_count)

    def encode_image(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled embedding, and one token for each patch."""
        tokens = self.convnext(view).flatten(2).transpose(1, 2)
        return self.norm(tokens.mean(dim=1)), tokens

    @override
    def compute_branch_logits(self, *inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        embedding, _ = self.encode_image(*inputs)
        return [self.logits(embedding)], embedding


class PointCloudNetwork(MultimodalNetwork):
    """A PointNet++ classifier of point clouds."""

    def __init__(self, class_count: int, sampling: CloudSampling, width_divisor: int) -> None:
        super().__init__()
        self.pointnet = PointNet(sampling, width_divisor)
        self.logits = nn.Linear(self.pointnet.width, class_count)

    @override
    def compute_branch_logits(self, *inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        embedding, _ = self.pointnet(*inputs)
        return [self.logits(embedding)], embedding


class FusionNetwork(MultimodalNetwork):
    """A transformer on the tokens of both branches. Gates weight its logits against theirs for each object."""

    def __init__(self, image_network: ImageNetwork, cloud_network: PointCloudNetwork) -> None:
        super().__init__()
        self.image = image_network
        self.cloud = cloud_network
        pointnet = cloud_network.pointnet
        input_widths = (_IMAGE_EMBEDDING_WIDTH, _IMAGE_EMBEDDING_WIDTH, pointnet.width, pointnet.token_width)
        self.entries = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _FUSION_WIDTH)) for width in input_widths
        )
        """The input projections of the image embedding, patch tokens, cloud embedding and centre tokens."""
        blocks = [Block(_FUSION_WIDTH, _FUSION_HEAD_COUNT, mlp_ratio=2) for _ in range(_FUSION_LAYER_COUNT)]
        self.mixer = nn.Sequential(*blocks, nn.LayerNorm(_FUSION_WIDTH))
        self.logits = nn.Linear(2 * _FUSION_WIDTH, image_network.logits.out_features)
        self.gates = nn.Linear(2 * _FUSION_WIDTH, _GATE_COUNT)
        nn.init.zeros_(self.gates.weight)

    @override
    def compute_branch_logits(self, *inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        view, *cloud_inputs = inputs
        image_embedding, patch_features = self.image.encode_image(view)
        cloud_embedding, centre_features = self.cloud.pointnet(*cloud_inputs)
        image_token = self.entries[0](image_embedding[:, None])
        patch_tokens = self.entries[1](patch_features)
        cloud_token = self.entries[2](cloud_embedding[:, None])
        centre_tokens = self.entries[3](centre_features)
        tokens = torch.cat([image_token, cloud_token, patch_tokens, centre_tokens], dim=1)
        embedding = self.mixer(tokens)[:, :2].flatten(1)
        branch_logits = [self.logits(embedding), self.image.logits(image_embedding), self.cloud.logits(cloud_embedding)]
        stacked_logits = torch.stack(branch_logits, dim=2)
        gate_weights = self.gates(embedding).softmax(dim=1)
        gated_logits = (stacked_logits * gate_weights[:, None]).sum(dim=2)
        return [gated_logits, *branch_logits], embedding
