"""Emulate a Dimetix D-series laser distance sensor."""

import re
import time
from collections.abc import Callable
from typing import override

from meltline_simulators.emulators.line_buffer import LineBuffer
from meltline_simulators.emulators.transport import Emulator

_ERROR_SYNTAX = 203
_ERROR_NOT_TRACKING = 210
_ERROR_INTERVAL_TOO_SHORT = 211
_ERROR_TRACKING_ACTIVE = 212
_ERROR_WEAK_SIGNAL = 255
_MIN_INTERVAL_MS = 50
_TEMPERATURE_C = -2.8


class DimetixEmulator(Emulator):
    """A sensor with device ID 0 and instantaneous measurements. `read_distance_mm` returns None for a weak signal."""

    def __init__(
        self, read_distance_mm: Callable[[], float | None], *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._read_distance_mm = read_distance_mm
        self._clock = clock
        self._line_buffer = LineBuffer(rb"\r\n")
        self._tracking_mode = ""
        """The mode of periodic measurement: "f" (buffered), "h" (sent unsolicited) or "" (off)."""
        self._interval_s = 0.0
        self._next_measurement_s = 0.0
        self._buffered_measurement = ""
        self._unread_count = 0
        self._has_restarted = False

    def simulate_power_cycle(self) -> None:
        """Stop tracking, and send the start-up message at the next poll."""
        self._line_buffer = LineBuffer(rb"\r\n")
        self._tracking_mode = ""
        self._has_restarted = True

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        requests = [line[2:] for line in self._line_buffer.extract_lines(data) if re.match("s0(?![0-9])", line)]
        replies = [self._handle_request(request) for request in requests]
        return [f"g0{reply}\r\n".encode() for reply in replies if reply]

    @override
    def poll_unsolicited(self) -> list[bytes]:
        messages = ["?"] if self._has_restarted else []
        self._has_restarted = False
        self._fill_buffer()
        if self._tracking_mode == "h" and self._advance_measurement_timer():
            messages.append(self._format_measurement("h"))
        return [f"g0{message}\r\n".encode() for message in messages]

    def _advance_measurement_timer(self) -> int:
        """Return the number of measurements that have become due since the previous call."""
        due_count = max(int((self._clock() - self._next_measurement_s) // self._interval_s) + 1, 0)
        self._next_measurement_s += due_count * self._interval_s
        return due_count

    def _format_measurement(self, letter: str) -> str:
        distance_mm = self._read_distance_mm()
        return f"@E{_ERROR_WEAK_SIGNAL}" if distance_mm is None else f"{letter}{round(distance_mm * 10):+09d}"

    def _fill_buffer(self) -> None:
        if self._tracking_mode != "f":
            return
        if due_count := self._advance_measurement_timer():
            self._buffered_measurement = self._format_measurement("q")
            self._unread_count += due_count

    def _handle_request(self, command: str) -> str:
        if command == "c":
            self._tracking_mode = ""
            return "?"
        if command == "q":
            return self._read_buffer()
        request = re.fullmatch(r"[goth]|[fh]\+([0-9]{1,8})", command)
        if not request:
            return f"@E{_ERROR_SYNTAX}"
        if self._tracking_mode:
            return f"@E{_ERROR_TRACKING_ACTIVE}"
        match command:
            case "g":
                return self._format_measurement("g")
            case "o":  # laser on
                return "?"
            case "t":
                return f"t{round(_TEMPERATURE_C * 10):+09d}"
            case _:
                return self._start_tracking(command[0], interval_ms=int(request[1] or 0) or _MIN_INTERVAL_MS)

    def _read_buffer(self) -> str:
        """Return the latest measurement, followed by the number since the previous read: 0, 1, or 2 for more."""
        self._fill_buffer()
        unread_count = min(self._unread_count, 2)
        self._unread_count = 0
        if self._tracking_mode != "f":
            return f"@E{_ERROR_NOT_TRACKING}+0"
        return f"{self._buffered_measurement}+{unread_count}"

    def _start_tracking(self, mode: str, interval_ms: int) -> str:
        """Start periodic measurements: buffered in `mode` "f", or sent unsolicited in `mode` "h"."""
        if interval_ms < _MIN_INTERVAL_MS:
            return f"@E{_ERROR_INTERVAL_TOO_SHORT}"
        self._tracking_mode = mode
        self._interval_s = interval_ms / 1000
        self._next_measurement_s = self._clock()
        self._unread_count = 0
        return "f?" if mode == "f" else ""
