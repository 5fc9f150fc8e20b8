"""Full-size phytolith classifiers are trained with the optimisers and rates that the Sorometry paper gives."""

import pytest

pytest.importorskip("torch", reason="training needs the 'train' extra")

import torch

from meltline_models.classification.manifest import CloudSampling
from meltline_models.training.classifiers.multimodal.networks import FusionNetwork, ImageNetwork, PointCloudNetwork
from meltline_models.training.classifiers.multimodal.trainer import create_optimiser

pytestmark = pytest.mark.slow


def test_full_size_networks_use_published_optimisers():
    sampling = CloudSampling(points=64, centres=(16, 8), radii=(0.2, 0.4), neighbours=(4, 4))
    cloud_network = PointCloudNetwork(2, sampling, width_divisor=2)
    image_network = ImageNetwork(2, pretrained=False)
    for network, expected in (
        (cloud_network, (torch.optim.Adam, 1e-3, 0)),
        (image_network, (torch.optim.AdamW, 3e-4, 0.05)),
        (FusionNetwork(image_network, cloud_network), (torch.optim.AdamW, 3e-4, 0.05)),
    ):
        optimiser = create_optimiser(network, is_full_size=True, rate_factor=1)
        groups = optimiser.param_groups
        assert {(type(optimiser), group["initial_lr"], group["weight_decay"]) for group in groups} == {expected}
        assert sum(len(group["params"]) for group in groups) == len(list(network.parameters()))
