"""The Muon optimiser for convolutions: momentum with an orthogonalised update, which needs fewer epochs than Adam.

PyTorch's implementation takes only matrices and computes in bfloat16, which most lab processors emulate slowly.
"""

from collections.abc import Iterable
from typing import override

import torch
from torch import Tensor, nn

_WARM_UP_FRACTION = 0.02
_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5


class ConvolutionMuon(torch.optim.Optimizer):
    """Muon with Nesterov momentum, applied to each kernel as a matrix with one row for each output channel."""

    def __init__(self, kernels: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": learning_rate, "decay": weight_decay})

    @override
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                velocity = self.state[kernel].setdefault("velocity", torch.zeros_like(kernel))
                velocity.lerp_(kernel.grad, 1 - _MOMENTUM)
                update = _orthogonalise_matrix(kernel.grad.lerp(velocity, _MOMENTUM).flatten(1))
                kernel.mul_(1 - group["lr"] * group["decay"])
                kernel.sub_(update.view(kernel.shape), alpha=group["lr"])


def create_optimisers(
    network: nn.Module, muon_learning_rate: float, muon_weight_decay: float, adamw_learning_rate: float
) -> list[torch.optim.Optimizer]:
    """Return Muon for the convolutions of `network` that have several input channels, and AdamW for the rest."""
    kernels = []
    other_parameters = []
    for parameter in network.parameters():
        if parameter.ndim == 4 and parameter.shape[1] > 1:
            kernels.append(parameter)
        else:
            other_parameters.append(parameter)
    return [
        ConvolutionMuon(kernels, muon_learning_rate, muon_weight_decay),
        torch.optim.AdamW(other_parameters, adamw_learning_rate),
    ]


def step_optimisers(optimisers: Iterable[torch.optim.Optimizer], progress: float) -> None:
    """Take one step. Over `progress` from 0 to 1, the learning rates rise briefly and then fall linearly to 0."""
    rate_factor = min(progress / _WARM_UP_FRACTION, 1 - progress)
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate_factor
        optimiser.step()


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        gram_polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, gram_polynomial, matrix, beta=linear)
    return matrix
