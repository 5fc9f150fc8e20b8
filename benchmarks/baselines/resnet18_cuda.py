"""Print the crops per second of ResNet-18 at 128 px in PyTorch, in float16, with its input already on the GPU."""

import time

import torch
from torchvision.models import resnet18

_BATCH_SIZE = 1024
_BATCH_COUNT = 100

if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    network = resnet18(num_classes=16).eval().to("cuda", torch.float16, memory_format=torch.channels_last)
    crops = torch.rand(_BATCH_SIZE, 3, 128, 128).to("cuda", torch.float16, memory_format=torch.channels_last)
    with torch.inference_mode():
        network(crops)
        torch.cuda.synchronize()
        start_s = time.perf_counter()
        for _ in range(_BATCH_COUNT):
            network(crops)
        torch.cuda.synchronize()
    print(_BATCH_SIZE * _BATCH_COUNT / (time.perf_counter() - start_s))
