"""Emulate a Sensirion liquid flow meter on an SCC1 cable, using the SHDLC protocol."""

import re
import struct
import time
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import Literal, override

from meltline_simulators.emulators.transport import Emulator

_FRAME_DELIMITER = b"\x7e"
_ERROR_WRONG_LENGTH = 1
_ERROR_UNKNOWN_COMMAND = 2
_ERROR_INVALID_PARAMETER = 4
_ERROR_INVALID_CHECKSUM = 5
_DEVICE_INFO = {0: b"00070000\0", 1: b"SCC1\0", 2: b"0-000000-00\0", 3: b"EMULATED\0"}
_VERSIONS = bytes([1, 8, 0, 2, 0, 1, 0])
"""Firmware 1.8, not a debug build, hardware 2.0, protocol 1.0."""
_PRODUCT_AND_SERIAL = b"07030202" + b"0000000000000001\0"
_UNIT_ML_MIN = 0x0845
_TEMPERATURE_C = 20
_MAX_FRAME_BYTES = 520
_MAX_SENSOR_TYPE = 4
_SF06_MEASUREMENT_COMMANDS = (b"\x36\x08", b"\x36\x15")
_BUFFER_SAMPLES = 333
_FRAME_SAMPLES = 40


class _Command(IntEnum):
    SENSOR_TYPE = 0x24
    SENSOR_ADDRESS = 0x25
    SENSOR_STATUS = 0x30
    CONTINUOUS_MEASUREMENT = 0x33
    STOP_MEASUREMENT = 0x34
    LAST_MEASUREMENT = 0x35
    MEASUREMENT_BUFFER = 0x36
    PART_NAME = 0x50
    SCALE_FACTOR = 0x53
    SENSOR_RESET = 0x65
    DEVICE_INFO = 0xD0
    VERSION = 0xD1
    DEVICE_RESET = 0xD3


def _escape_bytes(content: bytes) -> bytes:
    return re.sub(rb"[\x7e\x7d\x11\x13]", lambda match: bytes([0x7D, match[0][0] ^ 0x20]), content)


def _unescape_bytes(content: bytes) -> bytes:
    return re.sub(rb"(?s)\x7d(.)", lambda match: bytes([match[1][0] ^ 0x20]), content)


def _compute_checksum(content: bytes) -> int:
    return ~sum(content) & 0xFF


def _encode_reply(command: int, state: int, data: bytes) -> bytes:
    content = bytes([0, command, state, len(data)]) + data
    content += bytes([_compute_checksum(content)])
    return _FRAME_DELIMITER + _escape_bytes(content) + _FRAME_DELIMITER


class Scc1Emulator(Emulator):
    """A cable at address 0 with an SF04 or SF06 sensor. Only the SF06 reports temperature and air."""

    def __init__(
        self,
        family: Literal["sf06", "sf04"],
        read_flow_ml_min: Callable[[], float],
        has_air: Callable[[], bool] = lambda: False,
        counts_per_ml_min: int = 500,
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._read_flow_ml_min = read_flow_ml_min
        self._has_air = has_air
        self._counts_per_ml_min = counts_per_ml_min
        self._clock = clock
        self._installed_sensor_type = self._selected_sensor_type = {"sf04": 0, "sf06": 3}[family]
        self._is_sf06 = family == "sf06"
        self._partial_frame = b""
        self._samples: deque[bytes] = deque(maxlen=_BUFFER_SAMPLES)
        self._reset_measurement(None)

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        self._acquire_samples()
        # Discard the bytes before the first delimiter.
        _, *frames = (self._partial_frame + data).split(_FRAME_DELIMITER)
        self._partial_frame = _FRAME_DELIMITER + frames.pop()[:_MAX_FRAME_BYTES] if frames else b""
        frames = [_unescape_bytes(frame) for frame in frames]
        return [self._handle_request(frame) for frame in frames if len(frame) >= 4 and frame[0] == 0]

    @override
    def poll_unsolicited(self) -> list[bytes]:
        self._acquire_samples()
        return []

    def _reset_measurement(self, interval_ms: int | None) -> None:
        self._interval_ms = interval_ms
        self._last_sample_s = self._clock()
        self._last_sample = b""
        self._lost_bytes = 0
        self._samples.clear()

    def _acquire_samples(self) -> None:
        if self._interval_ms is None:
            return
        interval_s = max(self._interval_ms, 1) / 1000
        if due_count := int((self._clock() - self._last_sample_s) / interval_s):
            self._last_sample_s += due_count * interval_s
            flow_counts = min(max(round(self._read_flow_ml_min() * self._counts_per_ml_min), -32768), 32767)
            if self._is_sf06:
                self._last_sample = struct.pack(">hhH", flow_counts, 200 * _TEMPERATURE_C, self._has_air())
            else:
                self._last_sample = struct.pack(">h", flow_counts)
            self._lost_bytes += max(len(self._samples) + due_count - _BUFFER_SAMPLES, 0) * len(self._last_sample)
            self._samples.extend([self._last_sample] * min(due_count, _BUFFER_SAMPLES))

    def _handle_request(self, frame: bytes) -> bytes:
        command = frame[1]
        data = frame[3:-1]
        if frame[-1] != _compute_checksum(frame[:-1]):
            return _encode_reply(command, _ERROR_INVALID_CHECKSUM, b"")
        result = self._execute_command(command, data) if frame[2] == len(data) else _ERROR_WRONG_LENGTH
        return _encode_reply(command, result, b"") if isinstance(result, int) else _encode_reply(command, 0, result)

    def _execute_command(self, command: int, data: bytes) -> bytes | int:
        """Return the reply's data, or an error code."""
        match command, len(data):
            case _Command.SENSOR_TYPE, 1:
                if data[0] > _MAX_SENSOR_TYPE:
                    return _ERROR_INVALID_PARAMETER
                self._selected_sensor_type = data[0]
                return b""
            case _Command.CONTINUOUS_MEASUREMENT, length if length == (4 if self._is_sf06 else 2):
                return self._start_measurement(int.from_bytes(data[:2]), sensor_command=data[2:])
            case _Command.STOP_MEASUREMENT | _Command.SENSOR_RESET | _Command.DEVICE_RESET, 0:
                self._reset_measurement(None)
                return b""
            case _Command.MEASUREMENT_BUFFER, 1 if self._is_sf06:
                return b"" if self._interval_ms is None else self._drain_samples()
            case _:
                return self._execute_query(command, data)

    def _execute_query(self, command: int, data: bytes) -> bytes | int:
        match command, len(data):
            case _Command.DEVICE_INFO, 1:
                return _DEVICE_INFO.get(data[0], _ERROR_INVALID_PARAMETER)
            case _Command.VERSION, 0:
                return _VERSIONS
            case _Command.SENSOR_TYPE, 0:
                return bytes([self._selected_sensor_type])
            case _Command.SENSOR_ADDRESS, 0:
                return b"\x08" if self._is_sf06 else b"\x40"
            case _Command.SENSOR_STATUS, 0:
                return b"\x00" if self._interval_ms is None else b"\x02"
            case _Command.CONTINUOUS_MEASUREMENT, 0:
                return b"" if self._interval_ms is None else self._interval_ms.to_bytes(2)
            case _Command.LAST_MEASUREMENT, 0 | 1:
                return self._last_sample
            case _Command.PART_NAME, 0 | 1:
                return _PRODUCT_AND_SERIAL if self._is_sf06 else b"SLS-1500\0"
            case _Command.SCALE_FACTOR, 2 if self._is_sf06:
                return struct.pack(">HHH", self._counts_per_ml_min, _UNIT_ML_MIN, 0)
            case _:
                return _ERROR_WRONG_LENGTH if command in _Command else _ERROR_UNKNOWN_COMMAND

    def _start_measurement(self, interval_ms: int, sensor_command: bytes) -> bytes | int:
        if self._selected_sensor_type != self._installed_sensor_type:
            return _ERROR_INVALID_PARAMETER
        if sensor_command and sensor_command not in _SF06_MEASUREMENT_COMMANDS:
            return _ERROR_INVALID_PARAMETER
        self._reset_measurement(interval_ms)
        return b""

    def _drain_samples(self) -> bytes:
        samples = [self._samples.popleft() for _ in range(min(len(self._samples), _FRAME_SAMPLES))]
        lost_bytes = min(self._lost_bytes, 2**32 - 1)
        self._lost_bytes = 0
        return struct.pack(">IHH", lost_bytes, 6 * len(self._samples), 3) + b"".join(samples)
