"""Copy a run file, either in one step or so that the copy can be edited while its images are still being copied."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO

import h5py

from meltline_core.heartbeat import send_heartbeat
from meltline_core.io.atomic_output import sync_files
from meltline_core.io.writeback import sync_in_background
from meltline_results.storage.access_lock import acquire_access_lock
from meltline_results.storage.image_reader import IMAGE_DATASETS

_BLOCK_BYTES = 4096
"""Ranges are aligned to file system blocks, so that the two threads and HDF5 never write to the same block."""
_BYTES_PER_CALL = 1 << 24
_HEARTBEAT_INTERVAL_S = 0.5


def copy_closed_file(source_path: Path, output_path: Path) -> None:
    """Copy a file that no writer has open, and sync the copy. Heartbeats are sent only while the copy grows."""
    output_path.touch()
    copied_bytes = 0
    with sync_in_background(lambda: [output_path]), ThreadPoolExecutor(1) as pool:
        file_copy = pool.submit(shutil.copy, source_path, output_path)
        while not wait([file_copy], _HEARTBEAT_INTERVAL_S).done:
            size_bytes = output_path.stat().st_size
            if size_bytes > copied_bytes:
                copied_bytes = size_bytes
                send_heartbeat()
        file_copy.result()
    sync_files(output_path)


@contextlib.contextmanager
def copy_run_file(source_path: Path, output_path: Path) -> Iterator[None]:
    """Copy a run file. In the block, `output_path` can be read and edited, except for its `IMAGE_DATASETS`.

    After the block the copy is complete and synced.
    """
    is_cancelled = threading.Event()
    with sync_in_background(lambda: [output_path]), contextlib.ExitStack() as files, ThreadPoolExecutor(1) as pool:
        # Storing sample edits changes the source in place, which would corrupt a copy in progress.
        files.enter_context(acquire_access_lock(source_path, is_exclusive=False))
        source = files.enter_context(source_path.open("rb"))
        output = files.enter_context(output_path.open("wb", buffering=0))
        size_bytes = os.fstat(source.fileno()).st_size
        image_ranges = _list_image_ranges(source)
        output.truncate(size_bytes)
        _copy_ranges(source, output, _list_other_ranges(image_ranges, size_bytes), is_cancelled)

        def copy_images() -> None:
            with files:  # This releases the lock before the block ends, which can be hours later.
                _copy_ranges(source, output, image_ranges, is_cancelled)

        try:
            image_copy = pool.submit(copy_images)
            yield
            image_copy.result()
        finally:
            is_cancelled.set()
    sync_files(output_path)


def _list_image_ranges(source: BinaryIO) -> list[range]:
    """Return the ascending byte ranges of whole blocks that hold nothing but chunks of `IMAGE_DATASETS`."""
    chunks: list[h5py.h5d.StoreInfo] = []
    with h5py.File(source, "r") as file:
        for table, dataset_name, _ in IMAGE_DATASETS:
            file[table][dataset_name].id.chunk_iter(chunks.append)
    ranges: list[range] = []
    for start, size_bytes in sorted((chunk.byte_offset, chunk.size) for chunk in chunks):
        stop = start + size_bytes
        if ranges and ranges[-1].stop == start:
            ranges[-1] = range(ranges[-1].start, stop)
        else:
            ranges.append(range(start, stop))
    aligned_ranges = (
        range(part.start + -part.start % _BLOCK_BYTES, part.stop - part.stop % _BLOCK_BYTES) for part in ranges
    )
    return list(filter(len, aligned_ranges))


def _list_other_ranges(ranges: list[range], size_bytes: int) -> list[range]:
    """Return the byte ranges of a file of `size_bytes` before, between and after the ascending `ranges`."""
    starts = [0, *(part.stop for part in ranges)]
    stops = [*(part.start for part in ranges), size_bytes]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]


def _copy_ranges(source: BinaryIO, output: BinaryIO, ranges: list[range], is_cancelled: threading.Event) -> None:
    for part in ranges:
        offset = output.seek(part.start)
        while offset < part.stop and not is_cancelled.is_set():
            copied_bytes = os.sendfile(
                output.fileno(), source.fileno(), offset, min(part.stop - offset, _BYTES_PER_CALL)
            )
            if not copied_bytes:
                raise OSError(f"{source.name} ends at byte {offset:,}, and {part.stop:,} were expected")
            offset += copied_bytes
