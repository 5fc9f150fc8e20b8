"""Print the crops per second of ResNet-18 at 128 px in PyTorch, on all cores, without preprocessing."""

import time

import torch
from torchvision.models import resnet18

_BATCH_SIZE = 64
_BATCH_COUNT = 10

if __name__ == "__main__":
    network = resnet18(num_classes=16).eval()
    crops = torch.rand(_BATCH_SIZE, 3, 128, 128)
    with torch.inference_mode():
        network(crops)
        start_s = time.perf_counter()
        for _ in range(_BATCH_COUNT):
            network(crops)
    print(_BATCH_SIZE * _BATCH_COUNT / (time.perf_counter() - start_s))
