"""Decides from its heartbeat and its scheduler state whether a process is hung."""

import contextlib
import os
import time
from typing import NamedTuple, Self

import psutil

from meltline_core.heartbeat import HEARTBEAT_BYTE, PROVIDER_CALL_BYTE

BUSY_TIMEOUT_FACTOR = 10
"""A process that runs without a heartbeat, for example to compile, has this many times the timeout of a blocked one."""

_SAMPLE_INTERVAL_S = 0.2
_MAX_SAMPLE_GAP_S = 1.0
"""A longer gap between samples means that the observer was suspended or blocked, and the excess is not counted."""
_MIN_BUSY_CPU_FRACTION = 0.1
_PIPE_READ_BYTES = 1 << 16


class ProcessSample(NamedTuple):
    """A process's scheduler state at `time_s`. On Linux, `status` and the switch count are the main thread's."""

    time_s: float
    status: str
    context_switch_count: int
    cpu_s: float

    @classmethod
    def from_pid(cls, pid: int) -> Self:
        """Sample the process `pid` now. A process that cannot be inspected has the status `dead`."""
        try:
            process = psutil.Process(pid)
            with process.oneshot():
                switch_count = sum(process.num_ctx_switches())
                cpu_times = process.cpu_times()
                return cls(time.monotonic(), process.status(), switch_count, cpu_times.user + cpu_times.system)
        except psutil.Error:
            return cls(time.monotonic(), psutil.STATUS_DEAD, 0, 0.0)

    def compute_interval_s(self, previous: Self) -> float:
        """Return the time since the `previous` sample, without any time for which the observer was suspended."""
        return min(self.time_s - previous.time_s, _MAX_SAMPLE_GAP_S)

    def is_blocked_since(self, previous: Self) -> bool:
        """Return whether the main thread stayed in one system call, and no other thread was computing."""
        cpu_fraction = (self.cpu_s - previous.cpu_s) / (self.time_s - previous.time_s)
        return (
            self.status != psutil.STATUS_RUNNING
            and self.context_switch_count == previous.context_switch_count
            and cpu_fraction < _MIN_BUSY_CPU_FRACTION
        )


class HeartbeatMonitor:
    """The parent's end of one child's heartbeat pipe. `update_state` must be called at least once a second."""

    def __init__(self) -> None:
        self._read_descriptor, self.write_descriptor = os.pipe()
        os.set_blocking(self._read_descriptor, False)
        self._pid = 0
        self._last_sample = ProcessSample(time.monotonic(), psutil.STATUS_RUNNING, 0, 0.0)
        self._has_counters = True
        """False if `_last_sample` stands for a heartbeat, and has only its time."""
        self._is_closed = False
        self.has_heartbeat = False
        """Whether the working loop has started."""
        self.is_in_provider_call = False
        """Whether the child was last inside a call to ONNX Runtime's GPU execution provider."""
        self.silent_s = 0.0
        """The time since the last heartbeat, less the time that the process waited for a CPU."""
        self.blocked_s = 0.0
        """The time since the last heartbeat, with busy time divided by BUSY_TIMEOUT_FACTOR."""

    @property
    def is_suspended(self) -> bool:
        """Whether the last sample found the process stopped by a signal."""
        return self._last_sample.status == psutil.STATUS_STOPPED

    @property
    def is_waiting_for_storage(self) -> bool:
        """Whether the last sample found the process in uninterruptible sleep."""
        return self._last_sample.status == psutil.STATUS_DISK_SLEEP

    def start_monitoring(self, pid: int) -> None:
        """Monitor the process `pid`, which must have inherited `write_descriptor`."""
        os.close(self.write_descriptor)
        self._pid = pid

    def update_state(self) -> None:
        """Read the heartbeats, sample the process if it sent none, and update `silent_s` and `blocked_s`."""
        if self._is_closed or time.monotonic() - self._last_sample.time_s < _SAMPLE_INTERVAL_S:
            return
        if self._read_heartbeats():
            # Sampling processes that are known to be alive would be most of an idle supervisor's work.
            self._last_sample = ProcessSample(time.monotonic(), psutil.STATUS_RUNNING, 0, 0.0)
            self._has_counters = False
            self.silent_s = self.blocked_s = 0.0
            return
        sample = ProcessSample.from_pid(self._pid)
        previous = self._last_sample
        if not self._has_counters:  # The first interval after a heartbeat counts as busy.
            previous = previous._replace(context_switch_count=-1, cpu_s=sample.cpu_s)
        self._last_sample = sample
        self._has_counters = True
        interval_s = sample.compute_interval_s(previous)
        busy_interval_s = interval_s / BUSY_TIMEOUT_FACTOR
        self.blocked_s += interval_s if sample.is_blocked_since(previous) else busy_interval_s
        if sample.status == psutil.STATUS_RUNNING:
            used_cpu_s = sample.cpu_s - previous.cpu_s
            self.silent_s += min(max(used_cpu_s, busy_interval_s), interval_s)
        else:
            self.silent_s += interval_s

    def close(self) -> None:
        """Read the last bytes, so that `is_in_provider_call` describes the child at its exit, and close the pipe."""
        if not self._is_closed:
            self._is_closed = True
            self._read_heartbeats()
            os.close(self._read_descriptor)

    def _read_heartbeats(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._read_descriptor, _PIPE_READ_BYTES):
                self.has_heartbeat |= HEARTBEAT_BYTE in data
                self.is_in_provider_call = data.endswith(PROVIDER_CALL_BYTE)
                return True
        return False
