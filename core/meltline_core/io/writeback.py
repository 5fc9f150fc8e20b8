"""Send a large file to the disk while it is still being written, so that its final sync has little left to do."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SYNC_INTERVAL_S = 0.5


@contextlib.contextmanager
def sync_in_background(list_paths: Callable[[], Iterable[Path]]) -> Iterator[None]:
    """Sync the existing files among `list_paths()` repeatedly during the block. This does not replace a final sync.

    A sync's `OSError` is raised when the block ends, because Linux may not report the same failure to a later sync.
    """
    has_ended = threading.Event()

    def sync_until_ended() -> None:
        while not has_ended.wait(_SYNC_INTERVAL_S):
            for path in filter(Path.is_file, list_paths()):
                with path.open("rb") as file:
                    os.fdatasync(file.fileno())

    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(sync_until_ended)
        try:
            yield
        finally:
            has_ended.set()
        syncing.result()
