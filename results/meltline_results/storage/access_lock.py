"""A lock on a run file's content, which keeps readers and a change in place from overlapping.

It is the same `flock` that HDF5 takes, so a change also waits for a program that has the file open with h5py or xarray.
"""

import contextlib
import fcntl
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from meltline_core.errors import OutputError
from meltline_core.heartbeat import send_heartbeat

_logger = logging.getLogger(__name__)

_TIMEOUT_S = 120.0
_WARNING_DELAY_S = 2.0
_RETRY_INTERVAL_S = 0.02


@contextlib.contextmanager
def acquire_access_lock(path: Path, is_exclusive: bool, timeout_s: float | None = None) -> Iterator[None]:
    """Lock `path`, shared for reading or exclusively for a change. Raise `OutputError` after `timeout_s`."""
    timeout_s = timeout_s or _TIMEOUT_S
    with path.open("r+b" if is_exclusive else "rb") as file:
        start_s = time.monotonic()
        has_warned = False
        while not _try_lock(file.fileno(), fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH):
            elapsed_s = time.monotonic() - start_s
            if elapsed_s > timeout_s:
                raise OutputError(
                    f"{path} is still open in a command or a notebook after {timeout_s:g} s; close it, and try again",
                    code="file_in_use",
                )
            if elapsed_s > _WARNING_DELAY_S and not has_warned:
                _logger.warning("waiting for another command or a notebook to close %s", path)
                has_warned = True
            send_heartbeat()
            time.sleep(_RETRY_INTERVAL_S)
        yield


def _try_lock(descriptor: int, operation: int) -> bool:
    """Return False if a conflicting lock is held. A file system without locks grants every request."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
