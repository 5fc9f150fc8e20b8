"""Configures standard `logging` for the command line and for child processes.

The Python API configures nothing. A child process sends its records to its parent, which passes them to whatever
handlers the parent has: this module's under the command line, and the host program's under the Python API.
"""

import contextlib
import json
import logging
import os
import re
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, override

from meltline.package_names import PACKAGE_NAMES
from meltline_core.jit.notice import drop_repeated_notices

LOG_FILE_NAME = "meltline.log"
MAX_LOG_FILE_BYTES = 5_000_000
LOG_BACKUP_COUNT = 5

_MAX_QUEUED_RECORDS = 10_000
_EMIT_TIMEOUT_S = 0.1
_FLUSH_TIMEOUT_S = 2.0
_JOURNAL_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))
_JOURNAL_DEBUG_PRIORITY = 7
_FORWARDED_ATTRIBUTES = ("name", "levelno", "levelname", "created", "msecs", "process", "pathname", "lineno")


def configure_logging(verbose: bool = False) -> None:
    """Send records to stderr: from DEBUG if `verbose`, from INFO under systemd, and otherwise from WARNING."""
    _replace_root_handler(_StderrHandler(verbose))
    _set_package_level(logging.DEBUG if verbose else logging.INFO)


def add_log_file(output_directory: Path) -> None:
    """Also send the records of this process, and of children started later, to a file in `output_directory`.

    Records are dropped while the directory is missing or its disk is full.
    """
    _replace_root_handler(_SharedFileHandler(output_directory.absolute() / LOG_FILE_NAME))


def replace_control_characters(text: str) -> str:
    """Replace control characters with spaces, so that `text` cannot control the terminal or start a new log line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


class ChildLogReceiver:
    """The parent's end of the pipe that carries one child's records."""

    def __init__(self) -> None:
        self._read_descriptor, self.write_descriptor = os.pipe()
        self._thread = threading.Thread(target=self._dispatch_records, name="child log", daemon=True)

    def get_child_argument(self) -> str:
        """Return the argument for `configure_child_logging`."""
        level = min(logging.getLogger(name).getEffectiveLevel() for name in PACKAGE_NAMES)
        log_paths = [str(handler.path) for handler in logging.root.handlers if isinstance(handler, _SharedFileHandler)]
        return json.dumps([self.write_descriptor, level, log_paths])

    def start_receiving(self) -> None:
        """Start dispatching records. Call this once the child has inherited `write_descriptor`, or failed to start."""
        os.close(self.write_descriptor)
        drop_repeated_notices()
        self._thread.start()

    def wait_for_last_record(self) -> None:
        """Wait, with a timeout, until all records of a child that has exited are dispatched."""
        self._thread.join(_FLUSH_TIMEOUT_S)

    def _dispatch_records(self) -> None:
        with os.fdopen(self._read_descriptor, "rb") as pipe:
            for line in pipe:
                if not line.endswith(b"\n"):
                    return  # The child was killed during a write.
                record = logging.makeLogRecord(json.loads(line))
                logger = logging.getLogger(record.name)
                if logger.isEnabledFor(record.levelno):
                    logger.handle(record)


def configure_child_logging(argument: str) -> None:
    """Send all records to the parent. `argument` comes from `ChildLogReceiver.get_child_argument`."""
    descriptor, level, log_paths = json.loads(argument)
    os.set_inheritable(descriptor, False)
    _replace_root_handler(_ParentHandler(descriptor, [Path(path) for path in log_paths]))
    _set_package_level(level)
    logging.captureWarnings(True)


class _TextFormatter(logging.Formatter):
    """Formats a record as one line, followed by its traceback if it has one."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        lines = [self.format_prefix(record) + record.getMessage().rstrip(), *_format_traceback(record).splitlines()]
        return "\n".join(map(replace_control_characters, lines))

    def format_prefix(self, record: logging.LogRecord) -> str:
        return "meltline: "


class _TimestampFormatter(_TextFormatter):
    @override
    def format_prefix(self, record: logging.LogRecord) -> str:
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        return f"{timestamp}.{int(record.msecs):03d}Z {record.levelname} {record.name}[{record.process}]: "


_LOG_FILE_FORMATTER = _TimestampFormatter()


class _JournalFormatter(_TextFormatter):
    """Starts each line with its syslog priority. The journal adds the time and the program's name."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        priority = _get_journal_priority(record.levelno)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))

    @override
    def format_prefix(self, record: logging.LogRecord) -> str:
        return ""


class _QueuedRecord(NamedTuple):
    record: logging.LogRecord
    text: str
    written_event: threading.Event


class _NonBlockingHandler(logging.Handler):
    """Writes in its own thread, so that a paused terminal or a hung disk cannot block the code that logs.

    While the destination keeps up, `emit` returns after the write, which preserves the order with other output.
    """

    def __init__(self) -> None:
        super().__init__()
        self._queue: SimpleQueue[_QueuedRecord | None] = SimpleQueue()
        self._last_write = threading.Event()
        self._last_write.set()
        threading.Thread(target=self._write_records, name="log writer", daemon=True).start()

    def write_record(self, record: logging.LogRecord, text: str) -> None:
        """Write `text`, which is the formatted `record`. This may block."""
        raise NotImplementedError

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if self._queue.qsize() >= _MAX_QUEUED_RECORDS:
            return
        try:
            text = self.format(record)
        except Exception:
            self.handleError(record)
            return
        is_idle = self._last_write.is_set()
        self._last_write = threading.Event()
        self._queue.put(_QueuedRecord(record, text, self._last_write))
        if is_idle:
            self._last_write.wait(_EMIT_TIMEOUT_S)

    @override
    def flush(self) -> None:
        self._last_write.wait(_FLUSH_TIMEOUT_S)

    @override
    def close(self) -> None:
        self._queue.put(None)
        super().close()

    def _write_records(self) -> None:
        for record, text, written_event in iter(self._queue.get, None):
            with contextlib.suppress(OSError, ValueError):  # A full disk or a closed stream loses only the record.
                self.write_record(record, text)
            written_event.set()


class _StderrHandler(_NonBlockingHandler):
    """Writes in the format, and from the level, that suit the destination of stderr."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        formatter, level = _select_stderr_format(verbose)
        self.setFormatter(formatter)
        self.setLevel(level)

    @override
    def write_record(self, record: logging.LogRecord, text: str) -> None:
        _write_to_stderr(text)


class _SharedFileHandler(_NonBlockingHandler):
    """A rotating file for several processes, which `logging.handlers.RotatingFileHandler` does not support."""

    def __init__(self, path: Path) -> None:
        self.path = path
        super().__init__()
        self.setFormatter(_LOG_FILE_FORMATTER)

    @override
    def write_record(self, record: logging.LogRecord, text: str) -> None:
        _append_to_log_file(self.path, text)


class _ParentHandler(_NonBlockingHandler):
    """Sends records to the parent. After the parent has died, it writes them to stderr and the log file itself."""

    def __init__(self, descriptor: int, log_paths: list[Path]) -> None:
        self._pipe = os.fdopen(descriptor, "w")
        self._log_paths = log_paths
        super().__init__()

    @override
    def format(self, record: logging.LogRecord) -> str:
        attributes = {name: getattr(record, name) for name in _FORWARDED_ATTRIBUTES}
        return json.dumps(attributes | {"msg": record.getMessage(), "exc_text": _format_traceback(record)})

    @override
    def write_record(self, record: logging.LogRecord, text: str) -> None:
        try:
            print(text, file=self._pipe, flush=True)
        except BrokenPipeError:
            self._write_without_parent(record)

    def _write_without_parent(self, record: logging.LogRecord) -> None:
        for path in self._log_paths:
            with contextlib.suppress(OSError):
                _append_to_log_file(path, _LOG_FILE_FORMATTER.format(record))
        formatter, min_level = _select_stderr_format(verbose=False)
        if record.levelno >= min_level:
            _write_to_stderr(formatter.format(record))


def _select_stderr_format(verbose: bool) -> tuple[logging.Formatter, int]:
    """Return the formatter and the minimum level for stderr."""
    if _is_stderr_journal():
        return _JournalFormatter(), logging.DEBUG if verbose else logging.INFO
    if verbose:
        return _TimestampFormatter(), logging.NOTSET
    return _TextFormatter(), logging.WARNING


def _write_to_stderr(text: str) -> None:
    # A live display replaces `sys.stderr` with a proxy that prints above it, so it is looked up for each record.
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


def _append_to_log_file(path: Path, text: str) -> None:
    """Append `text` in one write, and rotate the file if it has reached MAX_LOG_FILE_BYTES."""
    import fcntl  # Windows lacks it, and `meltline source` writes no log file.

    with path.open("ab", buffering=0) as file:
        file.write(f"{text}\n".encode())
        if file.tell() < MAX_LOG_FILE_BYTES:
            return
        # This raises BlockingIOError if another process is rotating the file.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            _rotate_log_files(path)


def _rotate_log_files(path: Path) -> None:
    paths = [path, *(Path(f"{path}.{index + 1}") for index in range(LOG_BACKUP_COUNT))]
    for index in reversed(range(LOG_BACKUP_COUNT)):
        with contextlib.suppress(FileNotFoundError):
            paths[index].replace(paths[index + 1])


def _get_journal_priority(level: int) -> int:
    for min_level, priority in _JOURNAL_PRIORITIES:
        if level >= min_level:
            return priority
    return _JOURNAL_DEBUG_PRIORITY


def _format_traceback(record: logging.LogRecord) -> str:
    if record.exc_info:
        return logging.Formatter().formatException(record.exc_info)
    return record.exc_text or ""


def _is_stderr_journal() -> bool:
    """Return whether stderr is connected to the systemd journal.

    Device and inode are compared, because a program that redirects stderr still inherits JOURNAL_STREAM.
    """
    try:
        status = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def _replace_root_handler(handler: logging.Handler) -> None:
    for previous_handler in list(logging.root.handlers):
        if type(previous_handler) is type(handler):
            logging.root.removeHandler(previous_handler)
            previous_handler.close()
    logging.root.addHandler(handler)


def _set_package_level(level: int) -> None:
    for name in PACKAGE_NAMES:
        logging.getLogger(name).setLevel(level)
