"""A child process's connection to its parent: commands arrive on stdin and reports leave on stdout."""

import contextlib
import json
import os
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue

from meltline.processes.control_messages import QuitCommand, format_control_line, parse_control_line
from meltline_core.heartbeat import send_heartbeat
from meltline_core.io.message_codec import Message, TypedMessage, decode_message
from meltline_core.settings.base import FrozenModel

_POLL_INTERVAL_S = 0.05
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class ControlChannel:
    """Takes over stdin and stdout of this process, and exits the process if the parent dies."""

    def __init__(self) -> None:
        # Redirect stdout to stderr, so that the parent does not parse a library's output as a report.
        self._report_stream = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "w", buffering=1)
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        self.grace_period_s = 0.0
        """The time for which this process may continue after its parent has died."""
        self._config_lines: SimpleQueue[str] = SimpleQueue()
        self._commands: SimpleQueue[Message] = SimpleQueue()
        self._writer = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        threading.Thread(target=self._read_stdin, daemon=True).start()

    @property
    def has_commands(self) -> bool:
        """Whether a command has arrived that has not been received yet."""
        return not self._commands.empty()

    def receive_config[Config: FrozenModel](self, config_class: type[Config]) -> Config:
        """Return the configuration that the parent sent at the start. Call this once."""
        return config_class.model_validate(json.loads(self._config_lines.get()))

    def receive_commands(self) -> list[TypedMessage]:
        """Return the commands that have arrived since the last call, without waiting."""
        commands = [decode_message(self._commands.get()) for _ in range(self._commands.qsize())]
        return [command for command in commands if command is not None]

    def wait_for_command(self) -> TypedMessage | None:
        """Return the next command, and send heartbeats until it arrives."""
        while True:
            send_heartbeat()
            with contextlib.suppress(Empty):
                return decode_message(self._commands.get(timeout=_POLL_INTERVAL_S))

    def send_report(self, report: TypedMessage) -> None:
        """Send `report`, and wait until it has been written."""
        self._submit_write(report).result()

    def try_send_report(self, report: TypedMessage) -> bool:
        """Send `report` without waiting. Return False, and drop it, if the previous one is still being written.

        A parent whose terminal is paused reads nothing, so a write can block indefinitely.
        """
        if self._pending_write and not self._pending_write.done():
            return False
        self._pending_write = self._submit_write(report)
        return True

    def _submit_write(self, report: TypedMessage) -> Future[None]:
        return self._writer.submit(self._write_line, format_control_line(report))

    def _write_line(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._report_stream.write(line)

    def _read_stdin(self) -> None:
        if config_line := sys.stdin.readline():
            self._config_lines.put(config_line)
        for line in sys.stdin:
            self._commands.put(parse_control_line(line))
        # The parent has died. Exit, so that its successor can lock the run file.
        self._commands.put(QuitCommand().to_message())
        time.sleep(self.grace_period_s)
        os._exit(1)
