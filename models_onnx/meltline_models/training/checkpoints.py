"""Save the state of a training between epochs, so that an interrupted training resumes."""

import glob
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from meltline_core.errors import OutputError
from meltline_core.io.atomic_output import check_output_available
from meltline_core.types import ProgressCallback

_MARKER_FILE_NAME = ".meltline-checkpoint"
_DIGEST_LENGTH = 16
_SEED_STRIDE = 100_000
"""Larger than any epoch count, so that two base seeds never share a seed."""


class Trainer(Protocol):
    """A training loop whose state `CheckpointManager` saves and restores."""

    @property
    def networks(self) -> nn.Module:
        """A module that contains all trained parameters."""

    @property
    def optimisers(self) -> Sequence[torch.optim.Optimizer]:
        """The optimisers, in a fixed order."""

    def train_epoch(self, epoch: int, epoch_count: int, /) -> None:
        """Train for the zero-based `epoch`, with randomness derived only from PyTorch's global generator."""


@dataclass(frozen=True)
class CheckpointManager:
    """The checkpoint directory, random seed and progress callback of one training."""

    directory: Path
    base_seed: int
    report_progress: ProgressCallback

    def create_subdirectory(self, name: str) -> Path:
        """Return the subdirectory `name` of the checkpoint directory, creating it if necessary."""
        subdirectory = self.directory / name
        subdirectory.mkdir(exist_ok=True)
        return subdirectory

    def set_seed(self, seed_offset: int = 0) -> None:
        """Seed PyTorch's global generator from `base_seed` and `seed_offset`."""
        torch.manual_seed(_SEED_STRIDE * self.base_seed + seed_offset)

    def load_or_compute(
        self, checkpoint_name: str, compute_tensors: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Return the tensors saved as `checkpoint_name`, computing and saving them first if they are missing."""
        path = self.directory / f"{checkpoint_name}.pt"
        if not path.exists():
            self.set_seed()
            _save_atomically(compute_tensors(), path)
        return dict(torch.load(path, weights_only=True))

    def run_training(
        self,
        trainer: Trainer,
        epoch_count: int,
        checkpoint_name: str,
        phase_name: str = "epochs",
        save_interval_s: float = 0,
    ) -> None:
        """Train up to `epoch_count` epochs. Each epoch is seeded, so interruptions do not change the final weights.

        The state is saved after the last epoch, and after each that ends `save_interval_s` or more after the last save.
        """
        path = self.directory / f"{checkpoint_name}.pt"
        completed_epoch_count = _restore_checkpoint(trainer, path, epoch_count)
        last_save_s = time.monotonic()
        for epoch in range(completed_epoch_count, epoch_count):
            self.report_progress(phase_name, epoch, epoch_count)
            self.set_seed(epoch)
            trainer.networks.train()
            trainer.train_epoch(epoch, epoch_count)
            if epoch + 1 < epoch_count and time.monotonic() - last_save_s < save_interval_s:
                continue
            last_save_s = time.monotonic()
            state = {
                "epoch": epoch + 1,
                "weights": trainer.networks.state_dict(),
                "optimisers": [optimiser.state_dict() for optimiser in trainer.optimisers],
            }
            _save_atomically(state, path)
        self.report_progress(phase_name, epoch_count, epoch_count)


def create_checkpoint_directory(output_directory: Path, digest: str) -> Path:
    """Create the checkpoint directory beside `output_directory`, or return the one of an interrupted training.

    `digest` identifies the data and the configuration. It is part of the name, so no user directory is reused.
    """
    check_output_available(output_directory)
    directory = output_directory.resolve().with_name(_get_name_prefix(output_directory) + digest[:_DIGEST_LENGTH])
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _MARKER_FILE_NAME).touch()
    except OSError as error:
        raise OutputError(f"{output_directory} cannot be written: {error.strerror}") from error
    return directory


def remove_checkpoint_directories(output_directory: Path) -> None:
    """Remove the checkpoints of all trainings of `output_directory`, including those with other configurations.

    A directory is removed only if its name matches and it contains the marker file.
    """
    pattern = glob.escape(_get_name_prefix(output_directory)) + "[0-9a-f]" * _DIGEST_LENGTH
    for directory in output_directory.resolve().parent.glob(pattern):
        if (directory / _MARKER_FILE_NAME).is_file():
            shutil.rmtree(directory, ignore_errors=True)


def _get_name_prefix(output_directory: Path) -> str:
    return f"{output_directory.resolve().name}.checkpoint-"


def _restore_checkpoint(trainer: Trainer, path: Path, max_epoch_count: int) -> int:
    """Restore `trainer` and return the number of completed epochs; 0 if `path` is missing or has too many."""
    if not path.exists():
        return 0
    state = torch.load(path, "cpu", weights_only=True)
    if state["epoch"] > max_epoch_count:
        return 0
    trainer.networks.load_state_dict(state["weights"])
    for optimiser, optimiser_state in zip(trainer.optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(optimiser_state)
    return int(state["epoch"])


def _save_atomically(state: dict[str, Any], path: Path) -> None:
    temporary_path = path.with_suffix(".new")
    torch.save(state, temporary_path)
    temporary_path.replace(path)
