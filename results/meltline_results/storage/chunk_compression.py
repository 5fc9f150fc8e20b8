"""Append to new gzip datasets by compressing their chunks in threads.

HDF5's own filter uses one core and a slower deflate implementation, and compresses a chunk again on each partial write.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import h5py
import imagecodecs
import numpy as np

from meltline_core.parallel import get_thread_count
from meltline_core.types import Array

_ISAL_LEVEL = 2
_BYTES_PER_TASK = 1 << 20
_MAX_PENDING_BYTES = 1 << 25
"""The uncompressed size of the tasks above which `append_values` waits for the oldest."""


@dataclass
class _DatasetState:
    dataset: h5py.Dataset
    chunk_rows: int
    is_shuffled: bool
    partial_chunk: Array
    """The last rows, which do not fill a chunk."""
    submitted_row_count: int = 0
    """The number of rows before `partial_chunk`."""


class _Task(NamedTuple):
    state: _DatasetState
    start_row: int
    stop_row: int
    size_bytes: int
    chunks: Future[list[bytes]]


class CompressedChunkWriter:
    """Appends rows to empty datasets whose chunks span whole rows. The rows can be read after `flush_chunks`."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(get_thread_count())
        self._state_by_dataset: dict[h5py.Dataset, _DatasetState] = {}
        self._tasks = deque[_Task]()
        self._pending_bytes = 0

    def append_values(self, dataset: h5py.Dataset, values: Array) -> None:
        """Append a copy of `values`, which is not empty, to `dataset`."""
        state = self._state_by_dataset.get(dataset)
        if state is None:
            no_rows = np.empty((0, *values.shape[1:]), dataset.dtype)
            state = _DatasetState(dataset, dataset.chunks[0], dataset.shuffle, no_rows)
            self._state_by_dataset[dataset] = state
        rows = np.concatenate([state.partial_chunk, values], dtype=state.partial_chunk.dtype, casting="unsafe")
        row_count = len(rows) - len(rows) % state.chunk_rows
        rows_per_task = state.chunk_rows * max(_BYTES_PER_TASK // (state.chunk_rows * rows[:1].nbytes), 1)
        for start in range(0, row_count, rows_per_task):
            task_rows = rows[start : min(start + rows_per_task, row_count)]
            self._submit_task(state, task_rows)
            state.submitted_row_count += len(task_rows)
        state.partial_chunk = rows[row_count:].copy()
        while self._pending_bytes > _MAX_PENDING_BYTES:
            self._write_oldest_task()

    def flush_chunks(self) -> None:
        """Write every appended row to its dataset. Rows that are appended later replace the last, partial chunk."""
        for state in self._state_by_dataset.values():
            if len(state.partial_chunk):
                self._submit_task(state, state.partial_chunk)
        while self._tasks:
            self._write_oldest_task()

    def close(self) -> None:
        """End the threads, without writing any more rows."""
        self._pool.shutdown(cancel_futures=True)

    def _submit_task(self, state: _DatasetState, rows: Array) -> None:
        chunks = self._pool.submit(_compress_chunks, rows, state.chunk_rows, state.is_shuffled)
        start_row = state.submitted_row_count
        self._tasks.append(_Task(state, start_row, start_row + len(rows), rows.nbytes, chunks))
        self._pending_bytes += rows.nbytes

    def _write_oldest_task(self) -> None:
        state, start_row, stop_row, size_bytes, chunks = self._tasks.popleft()
        row_shape = state.partial_chunk.shape[1:]
        dataset_id = state.dataset.id
        dataset_id.set_extent((stop_row, *row_shape))
        for chunk_start, chunk in zip(range(start_row, stop_row, state.chunk_rows), chunks.result(), strict=True):
            dataset_id.write_direct_chunk((chunk_start, *(0 for _ in row_shape)), chunk)
        self._pending_bytes -= size_bytes


def _compress_chunks(rows: Array, chunk_rows: int, is_shuffled: bool) -> list[bytes]:
    """Return the chunks of `rows` as HDF5's filters would store them. The last is padded with zeros."""
    if missing_count := -len(rows) % chunk_rows:
        rows = np.concatenate([rows, np.zeros((missing_count, *rows.shape[1:]), rows.dtype)])
    chunk_bytes = rows.reshape(len(rows) // chunk_rows, -1, 1).view(np.uint8)
    if is_shuffled:
        chunk_bytes = np.ascontiguousarray(chunk_bytes.transpose(0, 2, 1))
    return [bytes(imagecodecs.isal_encode(chunk.reshape(-1), level=_ISAL_LEVEL)) for chunk in chunk_bytes]
