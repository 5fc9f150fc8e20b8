"""Tells the user, once for each command, that kernels are being compiled."""

import logging
from pathlib import Path

_logger = logging.getLogger(__name__)
_logged_messages: set[str] = set()


def drop_repeated_notices() -> None:
    """Log each notice only once. A parent calls this too, because each of its children forwards its own notices."""
    _logger.addFilter(_is_first_occurrence)


def log_compilation(cache_directory: Path | None) -> None:
    """Log that a kernel is being compiled into `cache_directory`, which is None if no directory is writable."""
    drop_repeated_notices()
    if cache_directory:
        _logger.warning("compiling the routines that this input needs, once; they are stored in %s", cache_directory)
    else:
        _logger.warning(
            "compiling the routines that this input needs; every command will repeat this, because no cache directory "
            "is writable: set NUMBA_CACHE_DIR to one that is"
        )


def log_write_failure(cache_directory: Path, error: OSError) -> None:
    """Log that a compiled kernel could not be stored in `cache_directory`."""
    _logger.warning("compiled routines cannot be stored in %s: %s", cache_directory, error.strerror)


def _is_first_occurrence(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    is_first = message not in _logged_messages
    _logged_messages.add(message)
    return is_first
