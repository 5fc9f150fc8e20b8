"""Print the stacks per second of Feng et al.'s network in PyTorch, on all cores, for nine decoded 1,024² planes."""

import time

import torch

from meltline_models.training.detectors.feng import FengNetwork

_STACK_COUNT = 3

if __name__ == "__main__":
    network = FengNetwork(130, pretrained=False).eval()
    stack = torch.rand(1, 27, 1024, 1024)
    with torch.inference_mode():
        network(stack)
        start_s = time.perf_counter()
        for _ in range(_STACK_COUNT):
            network(stack)
    print(_STACK_COUNT / (time.perf_counter() - start_s))
