"""Train the network of `pollen-detector` on a stream of composed fields.

Worker processes compose the fields. Half of each batch is new, and the rest is from a replay buffer on the training
device, since a GPU learns from a field faster than a core composes one.
"""

import contextlib
import multiprocessing
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meltline_core.types import Array, ProgressCallback
from meltline_models.training.detectors.centre_heatmap import CentreHeatmapNetwork
from meltline_models.training.detectors.train import compute_rate_factor
from meltline_models.training.device import DEVICE
from meltline_models.training.weights import load_weights, save_weights
from recipes.pollen.composition import compose_field, simulate_field
from recipes.pollen.library import ObjectLibrary

GRAIN_PX = 33.5
"""The median diameter of the composed grains."""
_SAVE_INTERVAL_S = 20
_USES_PER_FIELD = 2
_SIMULATOR_FRACTION = 0.025
_REPLAY_CAPACITY_BATCHES = 128
_PENDING_CHUNKS_PER_WORKER = 8
_LOG_GAMMA_RANGE = 0.25
_MAX_GRADIENT_NORM = 5.0

_worker_library: ObjectLibrary


@dataclass(frozen=True)
class TrainingPlan:
    """The size of a training."""

    worker_count: int
    step_count: int = 564
    deadline_s: float | None = None
    """If set, the `time.monotonic` at which training ends. The learning rate follows it, and not `step_count`."""
    batch_size: int = 8
    initial_directory: Path | None = None
    """The directory of a `weights.pt` to fine-tune. None starts from ImageNet weights."""
    peak_rate_factor: float = 1.0
    """The peak learning rate, relative to the network's own."""
    first_seed: int = 0
    """The seed of the first step's new fields. Each later step takes the next seed."""

    @property
    def new_fields_per_step(self) -> int:
        """The number of fields in each batch that no earlier batch had."""
        return max(self.batch_size // _USES_PER_FIELD, 1)


class Candidate(NamedTuple):
    """One of the networks that learn from the same batches."""

    backbone_learning_rate: float
    """With 0, the backbone keeps its ImageNet weights."""
    directory: Path
    """Receives `weights.pt`."""


class _Batch(NamedTuple):
    views: Tensor
    boxes: Tensor
    target_scores: Tensor


class _ReplayBuffer:
    """The most recent fields, in a ring on the training device."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._columns: list[Tensor] = []
        self._added_count = 0

    def add_fields(self, columns: Sequence[Array]) -> None:
        tensors = [torch.from_numpy(column) for column in columns]
        if not self._columns:
            self._columns = [
                torch.empty((self._capacity, *tensor.shape[1:]), dtype=tensor.dtype, device=DEVICE)
                for tensor in tensors
            ]
        indices = (self._added_count + torch.arange(len(tensors[0]), device=DEVICE)) % self._capacity
        for column, tensor in zip(self._columns, tensors, strict=True):
            host_tensor = tensor.pin_memory() if DEVICE.type == "cuda" else tensor
            column[indices] = host_tensor.to(DEVICE, non_blocking=True)
        self._added_count += len(indices)

    def sample_batch(self, batch_size: int, new_field_count: int) -> _Batch:
        """Return the `new_field_count` newest fields, and random ones up to `batch_size`."""
        new_indices = torch.arange(self._added_count - new_field_count, self._added_count, device=DEVICE)
        stored_count = min(self._added_count, self._capacity)
        replayed_indices = torch.randint(stored_count, (batch_size - new_field_count,), device=DEVICE)
        indices = torch.cat([new_indices % self._capacity, replayed_indices])
        return _Batch(*(column[indices] for column in self._columns))


class _CandidateTrainer:
    def __init__(self, candidate: Candidate, plan: TrainingPlan) -> None:
        self.candidate = candidate
        self.network = CentreHeatmapNetwork(GRAIN_PX, pretrained=not plan.initial_directory)
        self._peak_rate_factor = plan.peak_rate_factor
        if plan.initial_directory:
            load_weights(self.network, plan.initial_directory)
        self.network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network.train()
        self._optimisers = self.network.create_optimisers()
        if candidate.backbone_learning_rate:
            backbone = self.network.trunk.requires_grad_(True).train()
            self._optimisers.append(torch.optim.AdamW(backbone.parameters(), candidate.backbone_learning_rate))

    def train_step(self, batch: _Batch, rate_factor: float) -> Tensor:
        """Take one optimiser step, and return the loss."""
        self.network.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            loss = self.network.compute_padded_loss(*batch, valid_mask=torch.ones_like(batch.views[:, 0]))
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate_factor * self._peak_rate_factor
            optimiser.step()
        return loss.detach()

    def save_weights(self) -> None:
        self.candidate.directory.mkdir(parents=True, exist_ok=True)
        save_weights(self.network, self.candidate.directory)


def train_candidates(
    library: ObjectLibrary, candidates: Sequence[Candidate], plan: TrainingPlan, report_progress: ProgressCallback
) -> int:
    """Train and save each candidate, and return the number of steps."""
    torch.manual_seed(0)
    with _open_field_stream(library, plan) as chunks:
        trainers = [_CandidateTrainer(candidate, plan) for candidate in candidates]
        replay_buffer = _ReplayBuffer(_REPLAY_CAPACITY_BATCHES * plan.batch_size)
        for _ in range(plan.batch_size // plan.new_fields_per_step):
            replay_buffer.add_fields(next(chunks))
        start_s = last_save_s = time.monotonic()
        step = 0
        while (progress := _compute_progress(plan, step, start_s)) < 1:
            replay_buffer.add_fields(next(chunks))
            batch = _augment_batch(replay_buffer.sample_batch(plan.batch_size, plan.new_fields_per_step), step)
            losses = [trainer.train_step(batch, compute_rate_factor(progress)) for trainer in trainers]
            step += 1
            if step == 1:  # The first step loads and selects the GPU's kernels, and would use up the warm-up.
                start_s = time.monotonic()
            report_progress("training, %", int(100 * progress), 100)
            if time.monotonic() - last_save_s > _SAVE_INTERVAL_S:
                last_save_s = time.monotonic()
                print(f"step {step}: loss", *(f"{loss:.3f}" for loss in losses), flush=True)
                for trainer in trainers:
                    trainer.save_weights()
        for trainer in trainers:
            trainer.save_weights()
    return step


def _compute_progress(plan: TrainingPlan, step: int, start_s: float) -> float:
    if plan.deadline_s is None:
        return (step + 0.5) / plan.step_count
    if step == 0:
        return 0.0
    return (time.monotonic() - start_s) / max(plan.deadline_s - start_s, 1e-6)


def _augment_batch(batch: _Batch, step: int) -> _Batch:
    """Return channels-first views from 0 to 1, with a random gamma and one of the eight symmetries of a square."""
    views, boxes, target_scores = batch
    side_px = views.shape[1]
    left, top, right, bottom = boxes.unbind(2)
    if step & 1:
        views = views.flip(2)
        left, right = side_px - right, side_px - left
    if step & 2:
        views = views.flip(1)
        top, bottom = side_px - bottom, side_px - top
    if step & 4:
        views = views.transpose(1, 2).contiguous()
        left, top, right, bottom = top, left, bottom, right
    gammas = torch.empty((len(views), 1, 1, 1), device=DEVICE).uniform_(-_LOG_GAMMA_RANGE, _LOG_GAMMA_RANGE).exp()
    return _Batch(
        ((views / 255) ** gammas).permute(0, 3, 1, 2), torch.stack([left, top, right, bottom], 2), target_scores
    )


@contextlib.contextmanager
def _open_field_stream(library: ObjectLibrary, plan: TrainingPlan) -> Iterator[Iterator[list[Array]]]:
    """Yield an endless iterator over seeded chunks of fields, each as the stacked columns of `ComposedField`."""
    # Forked workers share the library's memory, and need no copy of it.
    executor = ProcessPoolExecutor(plan.worker_count, multiprocessing.get_context("fork"), _set_library, (library,))
    seeds = count(plan.first_seed)
    futures: deque[Future[list[Array]]] = deque()

    def submit_chunk() -> None:
        futures.append(executor.submit(_compose_chunk, next(seeds), plan.new_fields_per_step))

    def iterate_chunks() -> Iterator[list[Array]]:
        while True:
            submit_chunk()
            yield futures.popleft().result()

    try:
        for _ in range(_PENDING_CHUNKS_PER_WORKER * plan.worker_count):
            submit_chunk()
        yield iterate_chunks()
    finally:
        executor.shutdown(cancel_futures=True)


def _set_library(library: ObjectLibrary) -> None:
    global _worker_library
    _worker_library = library


def _compose_chunk(seed: int, field_count: int) -> list[Array]:
    rng = np.random.default_rng([2, seed])
    fields = [
        simulate_field(rng) if rng.random() < _SIMULATOR_FRACTION else compose_field(rng, _worker_library)
        for _ in range(field_count)
    ]
    return [np.stack(column) for column in zip(*fields, strict=True)]
