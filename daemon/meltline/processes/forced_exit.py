"""Ends a command that receives a stop request while its main thread is blocked, for example on a hung share."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator

from meltline.progress import Stop

BLOCKED_TIMEOUT_S = 30.0

_logger = logging.getLogger(__name__)
_SAMPLE_INTERVAL_S = 0.5
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_MAX_SIGNALS_PER_READ = 1024


@contextlib.contextmanager
def exit_if_blocked_after_stop(stop: Stop, exit_status: int) -> Iterator[None]:
    """Exit without cleanup once the main thread has been blocked for BLOCKED_TIMEOUT_S after a stop request.

    This is as safe as SIGKILL: the journal keeps what was committed, and the device loop stops the pumps.
    """
    is_finished = threading.Event()
    with _open_signal_socket() as signal_socket:
        arguments = (stop, signal_socket, exit_status, is_finished)
        thread = threading.Thread(target=_monitor_main_thread, args=arguments, name="forced exit", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_finished.set()
            thread.join()


@contextlib.contextmanager
def _open_signal_socket() -> Iterator[socket.socket]:
    """Yield a socket that receives each delivered signal's number, even if the main thread cannot run its handler."""
    reader, writer = socket.socketpair()
    with reader, writer, contextlib.ExitStack() as stack:
        reader.setblocking(False)
        writer.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, previous_descriptor)
        yield reader


def _read_signal_numbers(signal_socket: socket.socket) -> set[int]:
    """Return the signals that are pending, and those delivered since the last call."""
    signal_numbers: set[int] = set(signal.sigpending())
    with contextlib.suppress(BlockingIOError):
        signal_numbers.update(signal_socket.recv(_MAX_SIGNALS_PER_READ))
    return signal_numbers


def _monitor_main_thread(
    stop: Stop, signal_socket: socket.socket, exit_status: int, is_finished: threading.Event
) -> None:
    from meltline.processes.liveness import ProcessSample

    # A signal for a thread in uninterruptible sleep stays pending, and `sigpending` lists only blocked signals.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    blocked_s = 0.0
    has_stop_signal = False
    previous_sample = ProcessSample.from_pid(os.getpid())
    while not is_finished.wait(_SAMPLE_INTERVAL_S):
        if _read_signal_numbers(signal_socket) & _STOP_SIGNALS:
            has_stop_signal = True
        if not (stop.request_count or has_stop_signal):
            continue
        sample = ProcessSample.from_pid(os.getpid())
        if sample.is_blocked_since(previous_sample):
            blocked_s += sample.compute_interval_s(previous_sample)
        else:
            blocked_s = 0.0
        previous_sample = sample
        if blocked_s > BLOCKED_TIMEOUT_S:
            _logger.critical(
                "blocked for %.0f s after the stop request, probably on a hung disk or share; exiting. "
                "What was committed is kept: run the same command again",
                blocked_s,
            )
            logging.shutdown()
            os._exit(exit_status)
