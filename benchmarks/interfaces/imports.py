"""Time the commands that convert published networks, with random weights of the same shapes. They need PyTorch."""

import json

import torch
import transformers

from benchmarks.interfaces.timing import WORKSPACE, Group, Timings, create_workspace, time_commands
from tests.helpers.real_data import SLIDE_DATA_DIRECTORY
from tests.helpers.reference_checkpoints import generate_state_dict


def measure_timings(_: int) -> Timings:
    """Yield the timings for Feng et al.'s pollen detector, and for the smallest SAM 2."""
    create_workspace()
    reference = json.loads((SLIDE_DATA_DIRECTORY.parent / "checkpoints" / "paleopollen.json").read_text())
    torch.save(generate_state_dict(reference["shapes"]), WORKSPACE / "checkpoint.pth")
    transformers.Sam2Model(transformers.Sam2Config()).save_pretrained(WORKSPACE / "sam2")
    yield from time_commands("models import checkpoint.pth -o out", "models sam2 --weights sam2 -o out")


GROUP = Group(measure_timings, "random weights", (1,))
