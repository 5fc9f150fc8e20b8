"""Decides how many worker processes a run has on this computer.

Unless the setting `pipeline.workers` fixes it, the cores and the memory give a maximum. Starting a worker costs about a
second of CPU time, so a run starts only as many as the size of its input justifies, and adds more during a backlog.
"""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from meltline.pipeline.modalities import get_modality
from meltline.pipeline.modality_input_checks import walk_directory
from meltline.processes.process_config import ProcessConfig
from meltline_core.system_resources import read_available_memory_bytes, read_core_count

_MAX_DEFAULT_WORKER_COUNT = 32
"""One source and one recorder cannot keep more workers busy."""
_CORES_PER_SERIAL_CORE = 8
"""The source and the recorder together need about one core in this many."""
_MAX_SERIAL_CORE_COUNT = 2
_MAX_SHARED_CORE_COUNT = 2
"""With at most this many cores, no core is reserved for other processes."""
_USABLE_MEMORY_FRACTION = 0.8
_OTHER_PROCESS_MEMORY_BYTES = 600_000_000
_INPUT_BYTES_PER_WORKER = 16_000_000
"""Analysing this much input takes about as long as starting a worker."""
_MIN_FILE_COST_BYTES = 16_000
"""A smaller file takes as long to analyse as this many bytes of a large one."""
_INITIAL_LIVE_WORKER_COUNT = 2
_BACKLOG_ITEMS_PER_WORKER = 4
_BACKLOG_DURATION_S = 1.0


def compute_max_worker_count(core_count: int, memory_bytes: int, worker_memory_bytes: int, is_live: bool) -> int:
    """Return the default limit on workers. With `is_live`, a core is left for the dashboard and the device loop."""
    reserved_core_count = min(core_count // _CORES_PER_SERIAL_CORE, _MAX_SERIAL_CORE_COUNT)
    if is_live and core_count > _MAX_SHARED_CORE_COUNT:
        reserved_core_count += 1
    usable_bytes = int(_USABLE_MEMORY_FRACTION * memory_bytes) - _OTHER_PROCESS_MEMORY_BYTES
    worker_count = min(core_count - reserved_core_count, usable_bytes // worker_memory_bytes, _MAX_DEFAULT_WORKER_COUNT)
    return max(worker_count, 1)


def estimate_worker_count(input_paths: Iterable[Path], max_count: int) -> int:
    """Return the number of workers, from 1 to `max_count`, that the size of a finished input justifies."""
    total_bytes = 0
    listings = (listing for input_path in input_paths for listing in walk_directory(input_path))
    for path in (directory / name for directory, file_names in listings for name in file_names):
        with contextlib.suppress(OSError):  # The source reports an unreadable file.
            total_bytes += max(path.stat().st_size, _MIN_FILE_COST_BYTES)
        if total_bytes > (max_count - 1) * _INPUT_BYTES_PER_WORKER:
            return max_count
    return max(math.ceil(total_bytes / _INPUT_BYTES_PER_WORKER), 1)


class WorkerScaler:
    """Holds the number of workers that should be running, and doubles it up to `max_count` while a backlog lasts."""

    def __init__(self, initial_count: int, max_count: int) -> None:
        self.worker_count = initial_count
        self.max_count = max_count
        self._initial_count = initial_count
        self._backlog_start_s: float | None = None
        self._backlog_start_done_count = 0

    @classmethod
    def from_config(cls, config: ProcessConfig) -> Self:
        """Create the scaler for the settings and the input of `config`, and for this computer."""
        if config.scheduler:
            return cls(0, 0)
        modality = get_modality(config.job)
        if modality.uses_one_worker_per_machine:
            return cls(1, 1)
        if fixed_count := config.job.settings.pipeline.workers:
            return cls(fixed_count, fixed_count)
        max_count = compute_max_worker_count(
            read_core_count(), read_available_memory_bytes(), modality.worker_memory_bytes, config.live
        )
        if config.live:
            return cls(min(_INITIAL_LIVE_WORKER_COUNT, max_count), max_count)
        return cls(estimate_worker_count(map(Path, config.job.inputs), max_count), max_count)

    @property
    def has_added_workers(self) -> bool:
        """Whether `worker_count` exceeds the initial count."""
        return self.worker_count > self._initial_count

    def remove_added_worker(self) -> None:
        """Reduce `worker_count` by one, and make that the maximum."""
        self.max_count = self.worker_count = self.worker_count - 1

    def update_backlog(self, pending_count: int, done_count: int, now_s: float) -> None:
        """Take the numbers of pending and of recorded items. Pass a `pending_count` of 0 while a worker is starting.

        No worker is added while `done_count` is constant, as when the disk is full or directories are only listed.
        """
        if pending_count <= _BACKLOG_ITEMS_PER_WORKER * self.worker_count:
            self._backlog_start_s = None
        elif self._backlog_start_s is None:
            self._backlog_start_s = now_s
            self._backlog_start_done_count = done_count
        elif now_s - self._backlog_start_s >= _BACKLOG_DURATION_S and done_count > self._backlog_start_done_count:
            self.worker_count = min(2 * self.worker_count, self.max_count)
            self._backlog_start_s = None
