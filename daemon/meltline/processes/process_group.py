"""The parent's side of child processes: starting and killing them, sending commands and reading reports."""

import contextlib
import json
import os
import selectors
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue

from meltline.processes.control_messages import ExitReport, format_control_line, parse_control_line
from meltline.processes.process_config import ProcessConfig, ProcessRole
from meltline.processes.process_launch import LaunchedProcess, SpareProcesses
from meltline_core.io.message_codec import TypedMessage, decode_message
from meltline_core.settings.base import FrozenModel

_PIPE_READ_BYTES = 1 << 16


def create_socket_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a private directory for Unix sockets. It ignores TMPDIR, because their paths are limited to 107 bytes."""
    return tempfile.TemporaryDirectory(prefix="meltline-", dir="/tmp")


class ChildProcess:
    """One running child, with its command, report, log and heartbeat pipes."""

    def __init__(
        self,
        role: ProcessRole,
        config: FrozenModel,
        inherited_descriptors: tuple[int, ...],
        spare: LaunchedProcess | None = None,
    ) -> None:
        """Start a process with `role`, unless `spare` is one, and send it `config`."""
        self._launched = spare or LaunchedProcess(role, inherited_descriptors)
        self.role = role
        self.started_s = time.monotonic()
        self.is_ready = False
        """The parent sets it once the child has reported that its start-up is complete."""
        self.heartbeat = self._launched.heartbeat
        self._partial_line = b""
        self._has_reported_exit = False
        self._process = self._launched.process
        assert self._process.stdout
        self.stdout = self._process.stdout
        self.pid = self._process.pid
        self._stdin_lines: SimpleQueue[str | None] = SimpleQueue()
        threading.Thread(target=self._write_stdin, name=f"{role} commands", daemon=True).start()
        self._stdin_lines.put(json.dumps(config.model_dump(mode="json", exclude_unset=True)) + "\n")

    @property
    def uptime_s(self) -> float:
        """The time since the process was started."""
        return time.monotonic() - self.started_s

    @property
    def is_alive(self) -> bool:
        """Whether the process has not exited."""
        return self._process.poll() is None

    @property
    def was_killed_externally(self) -> bool:
        """Whether it ended on a SIGKILL that `kill` did not send, such as the kernel's when memory runs out."""
        return self._has_reported_exit and self._process.returncode == -signal.SIGKILL

    @property
    def exit_reason(self) -> str:
        """The exit status or the signal of a process that has ended, as text for the log."""
        return_code = self._process.returncode or 0
        if return_code >= 0:
            return f"exit status {return_code}"
        return signal.strsignal(-return_code) or f"signal {-return_code}"

    def send_command(self, command: TypedMessage) -> None:
        """Queue `command` for the child. This never blocks, even if the child has stopped reading."""
        self._stdin_lines.put(format_control_line(command))

    def read_reports(self) -> list[TypedMessage]:
        """Return the complete reports in `stdout`, or `ExitReport` at its end. Block unless `stdout` is readable."""
        data = os.read(self.stdout.fileno(), _PIPE_READ_BYTES)
        if not data:
            self._has_reported_exit = True
            return [ExitReport()]
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        reports = [decode_message(parse_control_line(line)) for line in lines]
        return [report for report in reports if report is not None]

    def is_hung(self, timeout_s: float, allow_busy: bool = True) -> bool:
        """Return whether the child has sent no heartbeat for `timeout_s`. Call this at least once a second.

        With `allow_busy`, and always before its first heartbeat, a process that is running has BUSY_TIMEOUT_FACTOR
        times as long. Time during which the caller was suspended too is not counted.
        """
        heartbeat = self.heartbeat
        heartbeat.update_state()
        if allow_busy or not heartbeat.has_heartbeat:
            return heartbeat.blocked_s > timeout_s
        return heartbeat.silent_s > timeout_s

    def kill(self) -> None:
        """Kill the process and close its pipes.

        This returns even if the process is in uninterruptible sleep; `is_alive` then stays true until it wakes.
        """
        self._launched.kill()
        self._stdin_lines.put(None)

    def _write_stdin(self) -> None:
        assert self._process.stdin
        # `read_reports` detects the child's exit, so a broken pipe needs no handling here.
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            for line in iter(self._stdin_lines.get, None):
                pipe.write(line.encode())
                pipe.flush()


class ProcessGroup:
    """The children of one parent, whose reports are polled together."""

    def __init__(self, spares: SpareProcesses | None = None) -> None:
        self._spares = spares or SpareProcesses()
        self._selector = selectors.DefaultSelector()
        self._running_children: list[ChildProcess] = []
        self._killed_children: list[ChildProcess] = []

    def start_child(
        self, role: ProcessRole, config: ProcessConfig, inherited_descriptors: tuple[int, ...] = ()
    ) -> ChildProcess:
        """Start a child, add it to the group and return it. It only holds `inherited_descriptors`, which are locks."""
        child = ChildProcess(role, config, inherited_descriptors, self._spares.pop_process(role, inherited_descriptors))
        self._running_children.append(child)
        self._selector.register(child.stdout, selectors.EVENT_READ, child)
        return child

    def list_by_role(self, *roles: ProcessRole) -> list[ChildProcess]:
        """Return the children that have one of `roles` and have not been killed, oldest first."""
        return [child for child in self._running_children if child.role in roles]

    def is_exiting(self, role: ProcessRole) -> bool:
        """Return whether a killed process with `role` is still in uninterruptible sleep, with its files open."""
        self._killed_children = [child for child in self._killed_children if child.is_alive]
        return any(child.role == role for child in self._killed_children)

    def poll_reports(self, timeout_s: float) -> Iterator[tuple[ChildProcess, TypedMessage]]:
        """Wait up to `timeout_s`, and yield each available report with its sender.

        If the caller kills a child during the iteration, that child's remaining reports are dropped.
        """
        for selector_key, _ in self._selector.select(timeout_s):
            child: ChildProcess = selector_key.data
            if child not in self._running_children:
                continue
            for report in child.read_reports():
                if child in self._running_children:
                    yield child, report

    def kill_children(self, children: list[ChildProcess]) -> None:
        """Kill `children`, and remove them from the group."""
        for child in children:
            self._running_children.remove(child)
            self._selector.unregister(child.stdout)
            child.kill()
            if child.is_alive:
                self._killed_children.append(child)

    def close(self) -> None:
        """Kill all children."""
        self.kill_children(list(self._running_children))
        self._selector.close()
