"""Read third-party PyTorch checkpoints, and the `weights.pt` that a model directory keeps for fine-tuning.

The attribute names of every `nn.Module` in this package are keys in such files, so they cannot be renamed.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meltline_core.errors import ModelError

_WEIGHTS_FILE_NAME = "weights.pt"


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Return the dictionary in a checkpoint, without executing pickled code. Any other content gives an empty one."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise ModelError(f"{path} is corrupt, or contains more than weights and so is not safe to load") from error
    return checkpoint if isinstance(checkpoint, dict) else {}


def save_weights(network: nn.Module, model_directory: Path) -> None:
    """Write `weights.pt`. It only initialises fine-tuning, so matrices and kernels are stored as float16."""
    weights = {}
    for name, tensor in network.state_dict().items():
        cpu_tensor = tensor.cpu().contiguous()
        weights[name] = cpu_tensor.half() if cpu_tensor.ndim > 1 else cpu_tensor
    torch.save(weights, model_directory / _WEIGHTS_FILE_NAME)


def load_weights(network: nn.Module, model_directory: Path, reinitialised_layers: Sequence[str] = ()) -> None:
    """Load `weights.pt`, except tensors whose shape differs or whose key contains one of `reinitialised_layers`."""
    path = model_directory / _WEIGHTS_FILE_NAME
    initial_weights = network.state_dict()
    stored_weights = load_checkpoint(path)
    if not stored_weights or not stored_weights.keys() <= initial_weights.keys():
        raise ModelError(f"{path} does not contain the weights of a {type(network).__name__}")
    reused_weights = {
        name: tensor
        for name, tensor in stored_weights.items()
        if tensor.shape == initial_weights[name].shape and not any(layer in name for layer in reinitialised_layers)
    }
    network.load_state_dict(initial_weights | reused_weights)
