"""Emulate a US Digital QSB quadrature counter, the serial adapter that reads a position encoder."""

import re
import time
from collections.abc import Callable
from typing import override

from meltline_simulators.emulators.line_buffer import LineBuffer
from meltline_simulators.emulators.transport import Emulator

_REGISTER_MODE = 0x03
_REGISTER_LIMIT = 0x08
_REGISTER_CLEAR = 0x09
_REGISTER_THRESHOLD = 0x0B
_REGISTER_INTERVAL = 0x0C
_REGISTER_COUNT = 0x0E
_REGISTER_VERSION = 0x14
_REGISTER_FORMAT = 0x15
_FACTORY_DEFAULTS = {
    _REGISTER_MODE: 0x4F,
    _REGISTER_LIMIT: 0x1F3,
    _REGISTER_THRESHOLD: 0,
    _REGISTER_INTERVAL: 0x200,
    _REGISTER_FORMAT: 0xB,
}
_MAX_REGISTER_VALUES = {
    _REGISTER_MODE: 0xFF,
    _REGISTER_LIMIT: 0xFFFF_FFFF,
    _REGISTER_CLEAR: 3,
    _REGISTER_THRESHOLD: 0xFFFF,
    _REGISTER_INTERVAL: 0xFFFF,
    _REGISTER_FORMAT: 0xF,
}
_FLAG_LF = 1
_FLAG_CR = 2
_FLAG_TIMESTAMP = 4
_FLAG_SPACES = 8
_CLEAR_COUNT = 2
_QUADRATURE_MODE_MASK = 0x03
_MODULO_MODE_MASK = 0x0C
_EDGES_PER_COUNT = (4, 4, 2, 1)
"""The encoder edges per count, indexed by the quadrature bits of the mode register."""
_TICKS_PER_S = 512


class QsbEmulator(Emulator):
    """A counter whose `read_edge_count` returns the encoder's total travel in x4 quadrature counts."""

    def __init__(self, read_edge_count: Callable[[], int], *, clock: Callable[[], float] = time.monotonic) -> None:
        self._read_edge_count = read_edge_count
        self._clock = clock
        self._last_edge_count = 0
        self._has_restarted = False
        self._last_streamed_count = 0
        self._next_stream_s = 0.0
        self._reset_state()

    def simulate_power_cycle(self) -> None:
        """Restore the factory defaults, clear the count, and send the start-up message at the next poll."""
        self._reset_state()
        self._last_edge_count = self._read_edge_count()
        self._has_restarted = True

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        return [self._handle_request(line) for line in self._line_buffer.extract_lines(data)]

    @override
    def poll_unsolicited(self) -> list[bytes]:
        messages = [b"QSB-D  0E!\r\n"] if self._has_restarted else []
        self._has_restarted = False
        if self._is_streaming and self._clock() >= self._next_stream_s:
            self._next_stream_s = max(
                self._next_stream_s + self._registers[_REGISTER_INTERVAL] / _TICKS_PER_S, self._clock()
            )
            if abs(self._update_count() - self._last_streamed_count) >= self._registers[_REGISTER_THRESHOLD]:
                self._last_streamed_count = self._count
                messages.append(self._encode_reply("s", _REGISTER_COUNT, self._count))
        return messages

    def _reset_state(self) -> None:
        self._line_buffer = LineBuffer(rb"[\r\n]")
        self._registers = dict(_FACTORY_DEFAULTS)
        self._power_on_s = self._clock()
        self._count = 0
        self._is_streaming = False

    def _update_count(self) -> int:
        """Add the travel since the previous call, and return the count. A wrap in modulo mode is irreversible."""
        edge_count = self._read_edge_count()
        mode = self._registers[_REGISTER_MODE]
        edges_per_count = _EDGES_PER_COUNT[mode & _QUADRATURE_MODE_MASK]
        self._count += edge_count // edges_per_count - self._last_edge_count // edges_per_count
        self._last_edge_count = edge_count
        if mode & _MODULO_MODE_MASK == _MODULO_MODE_MASK:
            self._count %= self._registers[_REGISTER_LIMIT] + 1
        return self._count

    def _encode_reply(self, letter: str, register: int, value: int) -> bytes:
        format_flags = self._registers[_REGISTER_FORMAT]
        numbers = [value]
        if format_flags & _FLAG_TIMESTAMP:
            numbers.append(int((self._clock() - self._power_on_s) * _TICKS_PER_S))
        separator = " " if format_flags & _FLAG_SPACES else ""
        text = separator.join([letter, f"{register:02X}", *(f"{number % 2**32:08X}" for number in numbers), "!"])
        if format_flags & _FLAG_CR:
            text += "\r"
        if format_flags & _FLAG_LF:
            text += "\n"
        return text.encode()

    def _handle_request(self, line: str) -> bytes:
        request = re.fullmatch("([RWS])([0-9A-F]{2})(.*)", line.upper())
        if not request:
            return self._encode_reply("x", 0, 0)
        letter, register_digits, data = request.groups()
        register = int(register_digits, 16)
        readable_registers = self._registers | {_REGISTER_COUNT: self._update_count(), _REGISTER_VERSION: 0x0000_1013}
        if letter == "R" and register in readable_registers:
            if register == _REGISTER_COUNT:
                self._is_streaming = False
            return self._encode_reply("r", register, readable_registers[register])
        if letter == "S" and register == _REGISTER_COUNT:
            self._is_streaming = True
            self._last_streamed_count = self._count
            self._next_stream_s = self._clock() + self._registers[_REGISTER_INTERVAL] / _TICKS_PER_S
            return self._encode_reply("s", register, self._count)
        if letter == "W" and register in _MAX_REGISTER_VALUES:
            return self._write_register(register, data)
        return self._encode_reply("x", register, 0)

    def _write_register(self, register: int, digits: str) -> bytes:
        if not re.fullmatch("[0-9A-F]{1,8}", digits) or int(digits, 16) > _MAX_REGISTER_VALUES[register]:
            return self._encode_reply("e", register, 0)
        value = int(digits, 16)
        if register != _REGISTER_CLEAR:
            self._registers[register] = value
        elif value == _CLEAR_COUNT:
            self._count = 0
        return self._encode_reply("w", register, value)
