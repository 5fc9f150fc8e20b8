"""Generate training data on all cores. Workers are forked, so that they share the source images without copies."""

import multiprocessing
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from meltline_core.types import ProgressCallback

type ChunkFunction[T] = Callable[[np.random.Generator], T]

_worker_function: list[ChunkFunction[Any]] = []


def generate_chunks[T](
    create_chunk: ChunkFunction[T], chunk_count: int, seed: int, progress_label: str, report_progress: ProgressCallback
) -> list[T]:
    """Call `create_chunk` `chunk_count` times, each with its own generator. The result depends on `seed` alone."""
    generators = np.random.default_rng(seed).spawn(chunk_count)
    # The first chunk is made here, so that each worker inherits the compiled Numba kernels.
    chunks = [create_chunk(generators[0])]
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        with multiprocessing.get_context("fork").Pool(None, _worker_function.append, (create_chunk,)) as pool:
            for chunk in pool.imap(_call_worker_function, generators[1:]):
                chunks.append(chunk)
                report_progress(progress_label, len(chunks), chunk_count)
    finally:
        cv2.setNumThreads(thread_count)
    return chunks


def _call_worker_function(rng: np.random.Generator) -> Any:
    return _worker_function[0](rng)
