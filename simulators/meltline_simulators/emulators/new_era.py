"""Emulate a New Era NE-1000 syringe pump, in Basic mode and in Safe mode (framed, with a CRC and a timeout)."""

import binascii
import math
import re
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, override

from meltline_simulators.emulators.transport import Emulator

_STX = b"\x02"
_ETX = b"\x03"
_ERROR_OUT_OF_RANGE = "?OOR"
_ERROR_NOT_APPLICABLE = "?NA"
_MAX_BUFFER_BYTES = 256
_PACKET_TIMEOUT_S = 0.5
_MIN_SPEED_CM_MIN = 0.004205 / 60
_MAX_SPEED_CM_MIN = 5.1005
_ML_MIN_PER_RATE_UNIT = {"UM": 1e-3, "MM": 1.0, "UH": 1e-3 / 60, "MH": 1 / 60}
_ML_PER_VOLUME_UNIT = {"UL": 1e-3, "ML": 1.0}
_NUMBER_PATTERN = re.compile(r"(?=\.?[0-9])([0-9]{1,4}\.?|(?=[0-9.]{2,5}(?![0-9.]))[0-9]*\.[0-9]{1,3})([UM][MH])?")


class _State(Enum):
    STOPPED = auto()
    PAUSED = auto()
    RUNNING = auto()
    PURGING = auto()


_STATUS_CODES = {_State.STOPPED: "S", _State.PAUSED: "P", _State.PURGING: "X"}


class _Rate(NamedTuple):
    value: float
    unit: str

    @property
    def ml_min(self) -> float:
        return self.value * _ML_MIN_PER_RATE_UNIT[self.unit]


def _format_number(value: float) -> str:
    """Return four digits and a decimal point, which may be the last character."""
    for decimal_count in (3, 2, 1):
        text = f"{value:.{decimal_count}f}"
        if len(text) <= 5:
            return text
    return f"{value:#.0f}"


def _parse_number(argument: str) -> tuple[float, str | None]:
    """Return the value, or NaN if `argument` is invalid, and the rate unit if there is one."""
    if number := _NUMBER_PATTERN.fullmatch(argument):
        return float(number[1]), number[2]
    return math.nan, None


def _compute_crc(payload: bytes) -> bytes:
    return binascii.crc_hqx(payload, 0).to_bytes(2)


def _encode_reply(text: str, is_safe_mode: bool) -> bytes:
    payload = f"00{text}".encode()
    if is_safe_mode:
        return _STX + bytes([len(payload) + 4]) + payload + _compute_crc(payload) + _ETX
    return _STX + payload + _ETX


class Ne1000Emulator(Emulator):
    """A pump at address 0. Only the first phase of its program pumps."""

    _state: _State

    def __init__(self, *, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_received_s = clock()
        self._last_update_s = clock()
        self._timeout_s = 0
        """The communication timeout of Safe mode, or 0 in Basic mode."""
        self._bore_mm = 14.43
        self._direction = "INF"
        self._volume = 0.0
        """The volume after which the pump stops, in `_volume_unit`, or 0 for no limit."""
        self._volume_unit = "ML"
        self._saved_rate = _Rate(1.0, "MM")
        self._pending_alarm_frames: list[bytes] = []
        self.simulate_power_cycle()

    def get_flow_ml_min(self) -> float:
        """Return the flow, negative while withdrawing."""
        if self._clock() >= min(self._compute_end_time_s(), self._deadline_s):
            return 0.0
        return self._compute_rate_ml_min() * (1 if self._direction == "INF" else -1)

    def simulate_stall(self) -> None:
        """Pause the pump and raise its stall alarm."""
        self.press_stop()
        self._raise_alarm("S")

    def press_stop(self) -> None:
        """Press the keypad's stop key: pause a running program, and otherwise stop."""
        self._advance_time()
        self._pause_or_stop()

    def simulate_power_cycle(self) -> None:
        """Stop, restore the saved rate, clear the dispensed volumes and raise the reset alarm."""
        self._state = _State.STOPPED
        self._phase = 1
        self._rate = self._saved_rate
        self._buffer = b""
        self._deadline_s = math.inf
        self._run_ml = 0.0
        self._totals_ml = {"INF": 0.0, "WDR": 0.0}
        self._raise_alarm("R")

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        now_s = self._advance_time()
        if self._buffer.startswith(_STX) and now_s - self._last_received_s >= _PACKET_TIMEOUT_S:
            self._buffer = b""
        self._buffer += data
        self._last_received_s = now_s
        replies = []
        while delimiter := re.search(rb"[\x02\r]", self._buffer):
            if delimiter[0] == b"\r":
                line = self._buffer[: delimiter.start()]
                self._buffer = self._buffer[delimiter.end() :]
                if not self._is_safe_mode:
                    replies += self._handle_request(line)
                continue
            # The length and CRC bytes can equal any delimiter, so only the length locates the end of a frame.
            self._buffer = self._buffer[delimiter.start() :]
            if len(self._buffer) < 2 or len(self._buffer) <= self._buffer[1]:
                break
            frame_length = self._buffer[1] + 1
            frame = self._buffer[:frame_length]
            self._buffer = self._buffer[frame_length:]
            replies += self._handle_frame(frame)
        self._buffer = self._buffer[-_MAX_BUFFER_BYTES:]
        return replies

    @override
    def poll_unsolicited(self) -> list[bytes]:
        self._advance_time()
        alarm_frames = self._pending_alarm_frames
        self._pending_alarm_frames = []
        return alarm_frames

    @property
    def _is_safe_mode(self) -> bool:
        return self._timeout_s > 0

    @property
    def _is_pumping(self) -> bool:
        return self._state in (_State.RUNNING, _State.PURGING)

    def _pause_or_stop(self) -> None:
        self._state = _State.PAUSED if self._state is _State.RUNNING else _State.STOPPED

    def _raise_alarm(self, alarm: str) -> None:
        """Set `alarm`: "R" (reset), "S" (stall) or "T" (timeout). Safe mode also sends it unsolicited."""
        self._alarm = alarm
        if self._is_safe_mode:
            self._pending_alarm_frames.append(_encode_reply(f"A?{alarm}", is_safe_mode=True))

    def _get_status_code(self) -> str:
        return self._direction[0] if self._state is _State.RUNNING else _STATUS_CODES[self._state]

    def _compute_bore_area_cm2(self) -> float:
        return math.pi * (self._bore_mm / 20) ** 2

    def _is_rate_in_range(self, rate: _Rate) -> bool:
        return _MIN_SPEED_CM_MIN <= rate.ml_min / self._compute_bore_area_cm2() <= _MAX_SPEED_CM_MIN

    def _compute_rate_ml_min(self) -> float:
        if self._state is _State.RUNNING:
            return self._rate.ml_min
        if self._state is _State.PURGING:
            return _MAX_SPEED_CM_MIN * self._compute_bore_area_cm2()
        return 0.0

    def _compute_end_time_s(self) -> float:
        if self._state is not _State.RUNNING or not self._volume:
            return math.inf
        remaining_ml = self._volume * _ML_PER_VOLUME_UNIT[self._volume_unit] - self._run_ml
        return self._last_update_s + 60 * remaining_ml / self._rate.ml_min

    def _advance_time(self) -> float:
        """Update the volumes and the state to the current time, and return that time."""
        now_s = self._clock()
        end_time_s = min(self._compute_end_time_s(), self._deadline_s)
        pumped_ml = self._compute_rate_ml_min() * (min(now_s, end_time_s) - self._last_update_s) / 60
        self._totals_ml[self._direction] += pumped_ml
        self._last_update_s = now_s
        self._run_ml += pumped_ml
        if now_s >= end_time_s:
            self._state = _State.STOPPED
        if now_s >= self._deadline_s:
            self._deadline_s = math.inf
            self._raise_alarm("T")
        return now_s

    def _handle_frame(self, frame: bytes) -> list[bytes]:
        payload = frame[2:-3]
        if len(frame) >= 5 and frame[-3:] == _compute_crc(payload) + _ETX:
            return self._handle_request(payload)
        return [_encode_reply(self._get_status_code() + "?COM", self._is_safe_mode)]

    def _handle_request(self, payload: bytes) -> list[bytes]:
        text = re.sub(r"[\x00-\x20]", "", payload.decode("ascii", "replace")).upper()
        command = text.lstrip("0123456789")
        is_for_other_address = bool(text.removesuffix(command).strip("0"))
        if is_for_other_address:
            return []
        data = "" if self._alarm else self._execute_command(command[:3], command[3:])
        self._deadline_s = self._last_update_s + (self._timeout_s or math.inf)
        if not self._alarm:
            return [_encode_reply(self._get_status_code() + data, self._is_safe_mode)]
        reply = f"A?{self._alarm}"
        self._alarm = ""
        # Clients parse the reply to SAF in the mode that they requested, even if an alarm blocked the change.
        mode_request = re.fullmatch("SAF([0-9]{1,3})", command)
        return [_encode_reply(reply, int(mode_request[1]) > 0 if mode_request else self._is_safe_mode)]

    def _execute_command(self, name: str, argument: str) -> str:
        """Return the reply's data or error code, which is empty for a successful command."""
        match name, argument:
            case "RUN", "" if not self._is_rate_in_range(self._rate):
                self._alarm = "O"
            case "RUN" | "PUR", "" if not self._is_pumping:
                self._start_pumping(_State.RUNNING if name == "RUN" else _State.PURGING)
            case "RUN", "":
                pass
            case "STP", "":
                self._pause_or_stop()
            case "SAF", _ if argument.isdigit():
                if int(argument) > 255:
                    return _ERROR_OUT_OF_RANGE
                self._timeout_s = int(argument)
            case "DIA" | "RAT" | "VOL" | "DIR" | "CLD" | "PHN" | "FUN", _ if argument:
                return self._set_parameter(name, argument)
            case _:
                return self._build_query_replies().get(name + argument, "?")
        return ""

    def _start_pumping(self, state: _State) -> None:
        if self._state is not _State.PAUSED:
            self._run_ml = 0
        self._state = state
        self._phase = 1

    def _set_parameter(self, name: str, argument: str) -> str:
        can_change_while_pumping = name == "RAT" or (name == "DIR" and not self._volume)
        if self._is_pumping and not can_change_while_pumping:
            return _ERROR_NOT_APPLICABLE
        if self._phase > 1 and name in ("RAT", "VOL", "DIR"):
            return _ERROR_NOT_APPLICABLE
        error = self._set_rate(argument) if name == "RAT" else self._store_parameter(name, argument)
        if self._state is _State.PAUSED and not error:
            self._state = _State.STOPPED
        return error

    def _set_rate(self, argument: str) -> str:
        value, unit = _parse_number(argument)
        rate = _Rate(value, unit or self._rate.unit)
        if self._is_pumping and rate.unit != self._rate.unit:
            return _ERROR_NOT_APPLICABLE
        if not self._is_rate_in_range(rate):
            return _ERROR_OUT_OF_RANGE
        self._rate = rate
        if not self._is_pumping:
            self._saved_rate = rate
        return ""

    def _store_parameter(self, name: str, argument: str) -> str:
        value, unit = _parse_number(argument)
        match name, argument:
            case "DIA", _ if 0.1 <= value <= 50 and not unit:
                self._bore_mm = value
                self._volume_unit = "UL" if value <= 14 else "ML"
            case "VOL", "UL" | "ML":
                self._volume_unit = argument
            case "VOL", _ if not math.isnan(value) and not unit:
                self._volume = value
            case "DIR", "INF" | "WDR":
                self._direction = argument
            case "CLD", "INF" | "WDR":
                self._totals_ml[argument] = 0
            case "PHN", _ if argument.isdigit() and 1 <= value <= 41:
                self._phase = int(value)
            case "FUN", _ if argument == ("RAT" if self._phase == 1 else "STP"):
                pass
            case _:
                return _ERROR_OUT_OF_RANGE
        return ""

    def _build_query_replies(self) -> dict[str, str]:
        infused, withdrawn = (
            _format_number(total_ml / _ML_PER_VOLUME_UNIT[self._volume_unit] % 10_000)
            for total_ml in self._totals_ml.values()
        )
        return {
            "": "",
            "VER": "NE1000V3.923",
            "SAF": str(self._timeout_s),
            "DIA": _format_number(self._bore_mm),
            "RAT": _format_number(self._rate.value) + self._rate.unit,
            "VOL": _format_number(self._volume) + self._volume_unit,
            "DIR": self._direction,
            "DIS": f"I{infused}W{withdrawn}{self._volume_unit}",
            "PHN": f"{self._phase:02d}",
            "FUN": "RAT" if self._phase == 1 else "STP",
        }
