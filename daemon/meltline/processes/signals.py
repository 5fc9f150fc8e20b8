"""Signal handling for commands that must finish their cleanup, such as stopping a pump."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

_logger = logging.getLogger(__name__)

type SignalHandler = Callable[[int, FrameType | None], object] | signal.Handlers

_CRASH_SIGNAL_NAMES = ("ABRT", "BUS", "FPE", "ILL", "SEGV", "SYS", "TRAP")
_JOB_CONTROL_SIGNAL_NAMES = ("CONT", "STOP", "TSTP", "TTIN", "TTOU")
_IGNORED_SIGNAL_NAMES = ("CHLD", "INFO", "PIPE", "URG", "WINCH", "XFSZ")
_TERMINATION_SIGNALS = signal.valid_signals() - {
    signal.Signals.__members__.get(f"SIG{name}")
    for name in ("KILL", *_CRASH_SIGNAL_NAMES, *_JOB_CONTROL_SIGNAL_NAMES, *_IGNORED_SIGNAL_NAMES)
}
"""The catchable signals that terminate a Python process by default, such as SIGINT, SIGQUIT, SIGHUP and SIGUSR1."""


@contextlib.contextmanager
def handle_termination(callback: Callable[[int], object]) -> Iterator[None]:
    """Call `callback` with the signal number instead of terminating. SIGHUP stays ignored under `nohup`.

    SIGHUP counts only as the first signal: a closing terminal sends it twice, from the shell and from the kernel,
    and a second stop request would end the run without draining the tubes or processing the remaining input.
    """
    has_received_signal = False

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        nonlocal has_received_signal
        if signal_number != signal.SIGHUP or not has_received_signal:
            has_received_signal = True
            callback(signal_number)

    signal_numbers = set(_TERMINATION_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal_numbers.remove(signal.SIGHUP)
    with _install_handler(signal_numbers, handle_signal):
        yield


@contextlib.contextmanager
def defer_termination() -> Iterator[list[int]]:
    """Yield the list of termination signals received so far, and raise the first one again after the block."""
    received_signals: list[int] = []
    try:
        with disable_suspension(), handle_termination(received_signals.append):
            yield received_signals
    finally:
        if received_signals:
            signal.raise_signal(received_signals[0])


@contextlib.contextmanager
def disable_suspension() -> Iterator[None]:
    """Disable job-control stops, because a suspended process cannot stop the pumps that it started."""

    def log_ignored_suspension(_signal_number: int, _frame: FrameType | None) -> None:
        _logger.warning("Ctrl-Z (SIGTSTP) is ignored while meltline controls pumps; use Ctrl-C to end it")

    with (
        _install_handler([signal.SIGTSTP], log_ignored_suspension),
        _install_handler([signal.SIGTTIN, signal.SIGTTOU], signal.SIG_IGN),
    ):
        yield


@contextlib.contextmanager
def _install_handler(signal_numbers: Iterable[int], handler: SignalHandler) -> Iterator[None]:
    """Install `handler` during the block. Do nothing outside the main thread, where Python forbids that."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                previous_handler = signal.signal(signal_number, handler)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield
