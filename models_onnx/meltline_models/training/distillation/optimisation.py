"""The optimisation loop of one tier of the particle encoder."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from meltline_core.types import ProgressCallback
from meltline_models.training.device import DEVICE
from meltline_models.training.muon import create_optimisers, step_optimisers

_MUON_LEARNING_RATE = 0.012
_MUON_WEIGHT_DECAY = 0.02
_ADAMW_LEARNING_RATE = 2e-3


def optimise_network(
    network: nn.Module,
    compute_loss: Callable[[], Tensor],
    step_count: int,
    progress_label: str,
    report_progress: ProgressCallback,
) -> None:
    """Minimise `compute_loss`, which must draw its own random batch on `DEVICE`."""
    network.to(DEVICE, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimisers = create_optimisers(network, _MUON_LEARNING_RATE, _MUON_WEIGHT_DECAY, _ADAMW_LEARNING_RATE)
    for step in range(step_count):
        network.zero_grad()
        compute_loss().backward()
        step_optimisers(optimisers, progress=(step + 0.5) / step_count)
        report_progress(progress_label, step + 1, step_count)
    network.eval()
