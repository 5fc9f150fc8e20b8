"""Deterministic stand-ins for published checkpoints, for which the authors' code gave the reference outputs."""

import math
import zlib

import numpy as np


def generate_uniform_values(key, shape, low=-1):
    """Return values from `low` to 1, seeded by `key`."""
    return np.random.RandomState(zlib.crc32(key.encode())).uniform(low, 1, shape)


def generate_state_dict(shape_by_key):
    """Return a `state_dict` whose magnitudes keep the activations finite."""
    import torch

    state_dict = {}
    for key, shape in shape_by_key.items():
        if key.endswith("num_batches_tracked"):
            state_dict[key] = torch.tensor(0)
            continue
        noise = generate_uniform_values(key, shape)
        if len(shape) > 1:
            values = noise * math.sqrt(3 / math.prod(shape[1:]))
        elif key.endswith(("weight", "running_var")):
            values = 1 + 0.2 * noise
        else:
            values = 0.1 * noise
        state_dict[key] = torch.tensor(values, dtype=torch.float32)
    return state_dict
