"""Emulate two Ismatec peristaltic pumps: the Reglo ICC (one motor per channel) and the IPC (one motor).

The manuals do not say whether a second start command restarts a running timer. `renews_timer` selects either behaviour.
"""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np

from meltline_simulators.emulators.line_buffer import LineBuffer
from meltline_simulators.emulators.transport import Emulator

_BORES_MM = (
    *(0.13, 0.19, 0.25, 0.38, 0.44, 0.51, 0.57, 0.64, 0.76, 0.89, 0.95, 1.02, 1.09),
    *(1.14, 1.22, 1.30, 1.42, 1.52, 1.65, 1.75, 1.85, 2.06, 2.29, 2.54, 2.79, 3.17),
)
_MAX_FLOW_ML_MIN_BY_BORE = {
    0.13: 0.11,
    0.19: 0.23,
    0.25: 0.41,
    0.38: 0.94,
    0.51: 1.7,
    0.76: 3.6,
    1.02: 6.3,
    1.52: 13,
    2.06: 20,
    3.17: 35,
}
_MAX_RPM = 100
_MAX_RUN_DURATION_TENTH_S = 35_964_000
_SUCCESS = "*"
_FAILURE = "#"
_STATUS_INTERVAL_S = 1.0
_ICC_REQUEST_PATTERN = re.compile(r"([0-9])(x?.)(.*)")
_ICC_NUMBER_PATTERN = re.compile(r"([0-9]{4})([+-][0-9])")


def _encode_reply(reply: str) -> bytes:
    return reply.encode() if reply in (_SUCCESS, _FAILURE, "+", "-") else f"{reply}\r\n".encode()


def _is_fixed_width_number(text: str, width: int) -> bool:
    return len(text) == width and text.isdigit()


def _format_scientific(value: float) -> str:
    mantissa, exponent = f"{value:.3e}".split("e")
    return f"{mantissa.replace('.', '')}E{int(exponent):+d}"


@dataclass
class _PumpChannel:
    """The settings and state of one motor of a Reglo ICC. `bore_mm` is the inner diameter of its tube."""

    bore_mm: float
    mode: str = "L"
    """L: rpm. M: flow rate. N: time. O: volume at a rate. G: volume in a time. P and Q: cycles, not emulated."""
    direction: str = "J"
    """J: clockwise. K: anticlockwise."""
    uses_flow_setpoint: bool = False
    rpm: float = 10
    flow_setpoint_ml_min: float = 0
    volume_ml: float = 0
    run_duration_s: float = 0
    end_time_s: float | None = None
    """None when stopped, and infinite in a continuous mode."""
    paused_remaining_s: float = 0
    delivered_ml: float = 0
    """The volume since the last start, not counting a resume. `total_ml` is the volume since the last reset."""
    total_ml: float = 0

    @property
    def max_flow_ml_min(self) -> float:
        squared_bores_mm2 = np.square(list(_MAX_FLOW_ML_MIN_BY_BORE))
        flow_ml_min = np.interp(self.bore_mm**2, squared_bores_mm2, list(_MAX_FLOW_ML_MIN_BY_BORE.values()))
        return float(f"{flow_ml_min:.3g}")

    @property
    def rate_ml_min(self) -> float:
        if self.mode == "G":
            return 60 * self.volume_ml / self.run_duration_s if self.run_duration_s else 0
        return self.flow_setpoint_ml_min if self.uses_flow_setpoint else self.max_flow_ml_min * self.rpm / _MAX_RPM

    @property
    def start_error(self) -> str:
        """The reason that the motor cannot start, in the protocol's format, or "" if it can."""
        if self.mode in "PQ":
            return f"C {_format_scientific(0)}"
        return "" if 0 < self.rate_ml_min <= self.max_flow_ml_min else f"R {_format_scientific(self.max_flow_ml_min)}"

    def start_motor(self, now_s: float) -> None:
        if self.paused_remaining_s:
            self.end_time_s = now_s + self.paused_remaining_s
            self.paused_remaining_s = 0
        else:
            self.end_time_s = now_s + self._compute_duration_s()
            self.delivered_ml = 0

    def execute_command(self, name: str, argument: str, now_s: float) -> str:
        match name, argument:
            case "I" | "xI", "":
                self._stop_motor(now_s, is_pause=name == "xI")
            case "J" | "K", "":
                self.direction = name
            case "L" | "M" | "N" | "O" | "G" | "P" | "Q", "" if self.end_time_s is None or name == self.mode:
                self.mode = name
                if name in ("L", "M"):
                    self.uses_flow_setpoint = name == "M"
                self.paused_remaining_s = 0
            case _, "":
                return self._build_query_replies().get(name, _FAILURE)
            case _:
                return self._set_parameter(name, argument, now_s)
        return _SUCCESS

    def _compute_duration_s(self) -> float:
        if self.mode in ("N", "G"):
            return self.run_duration_s
        if self.mode == "O":
            return 60 * self.volume_ml / self.rate_ml_min
        return math.inf

    def _stop_motor(self, now_s: float, is_pause: bool) -> None:
        if is_pause and self.end_time_s is not None and self.mode in ("N", "O", "G"):
            self.paused_remaining_s = self.end_time_s - now_s
        else:
            self.paused_remaining_s = 0
        self.end_time_s = None

    def _set_parameter(self, name: str, argument: str, now_s: float) -> str:
        number = _ICC_NUMBER_PATTERN.fullmatch(argument)
        value = float(f"{number[1]}e{int(number[2]) - 3}") if number else 0
        is_running = self.end_time_s is not None
        match name:
            case "f" if number and (not is_running or 0 < value <= self.max_flow_ml_min):
                self.flow_setpoint_ml_min = value
                if is_running and self.mode == "O" and self.rate_ml_min:
                    self.end_time_s = now_s + 60 * (self.volume_ml - self.delivered_ml) / self.rate_ml_min
                return _format_scientific(value)
            case "v" if number:
                self.volume_ml = value
                return _format_scientific(value)
            case "S" if _is_fixed_width_number(argument, 6) and int(argument) <= 100 * _MAX_RPM:
                self.rpm = int(argument) / 100
            case "xT" if _is_fixed_width_number(argument, 8) and int(argument) <= _MAX_RUN_DURATION_TENTH_S:
                self.run_duration_s = int(argument) / 10
            case "xf" if argument in ("0", "1"):
                self.uses_flow_setpoint = argument == "1"
            case "+" if _is_fixed_width_number(argument, 4) and int(argument) / 100 in _BORES_MM:
                self.bore_mm = int(argument) / 100
            case _:
                return _FAILURE
        return _SUCCESS

    def _build_query_replies(self) -> dict[str, str]:
        return {
            "xD": self.direction,
            "xM": self.mode,
            "f": _format_scientific(self.flow_setpoint_ml_min),
            "v": _format_scientific(self.volume_ml),
            "S": f"{self.rpm:.2f}",
            "xT": f"{self.run_duration_s * 10:.0f}",
            "xf": f"{self.uses_flow_setpoint:d}",
            "+": f"{self.bore_mm:.2f} mm",
            "xe": self.start_error or _FAILURE,
            "xG": f"{int(self.total_ml):010d}",
        } | dict.fromkeys("?!", f"{self.max_flow_ml_min:.3f} ml/min")


class RegloIccEmulator(Emulator):
    """A Reglo ICC. All channels follow each command until channel addressing is enabled."""

    def __init__(
        self,
        channel_count: int = 4,
        bore_mm: float = 0.76,
        *,
        renews_timer: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._channel_count = channel_count
        self._bore_mm = bore_mm
        self._renews_timer = renews_timer
        self._clock = clock
        self._line_buffer = LineBuffer()
        self._last_update_s = clock()
        self._next_status_s = clock()
        self._events: list[str] = []
        self._reset_state()

    def get_flow_ml_min(self, channel: int = 1) -> float:
        """Return the flow, positive for clockwise rotation."""
        motor = self._channels[channel]
        end_time_s = motor.end_time_s
        if end_time_s is None or self._clock() >= end_time_s:
            return 0.0
        return min(motor.rate_ml_min, motor.max_flow_ml_min) * (1 if motor.direction == "J" else -1)

    def press_stop(self) -> None:
        """Press the keypad's stop key, which stops all channels."""
        self._advance_time()
        for channel in self._get_running_channels():
            self._stop_channel(channel, "1")

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        replies = [self._handle_request(line) for line in self._line_buffer.extract_lines(data)]
        return [_encode_reply(reply) for reply in replies if reply]

    @override
    def poll_unsolicited(self) -> list[bytes]:
        now_s = self._advance_time()
        if self._sends_events and now_s >= self._next_status_s:
            self._next_status_s = now_s + _STATUS_INTERVAL_S
            for channel, motor in self._get_running_channels().items():
                remaining_s = int(motor.end_time_s - now_s) if motor.end_time_s and motor.end_time_s < math.inf else 0
                self._events.append(f"^U{channel}|A|{remaining_s:010d}|{round(motor.delivered_ml * 1000):010d}|0001")
        events = self._events
        self._events = []
        return [_encode_reply(event) for event in events]

    def _reset_state(self) -> None:
        self._channels = {channel: _PumpChannel(self._bore_mm) for channel in range(1, self._channel_count + 1)}
        self._address = 1
        self._uses_channel_addressing = False
        self._sends_events = False

    def _get_running_channels(self) -> dict[int, _PumpChannel]:
        return {channel: motor for channel, motor in self._channels.items() if motor.end_time_s is not None}

    def _stop_channel(self, channel: int, cause: str) -> None:
        """Stop a motor, and queue an event with `cause` if events are on: "A" for completion, "1" for the stop key."""
        self._channels[channel].end_time_s = None
        if self._sends_events:
            self._events.append(f"^X{channel}|{cause}")

    def _advance_time(self) -> float:
        now_s = self._clock()
        for channel, motor in self._channels.items():
            if motor.end_time_s is not None:
                pumped_ml = motor.rate_ml_min * (min(now_s, motor.end_time_s) - self._last_update_s) / 60
                motor.delivered_ml += pumped_ml
                motor.total_ml += pumped_ml
                if now_s >= motor.end_time_s:
                    self._stop_channel(channel, "A")
        self._last_update_s = now_s
        return now_s

    def _handle_request(self, line: str) -> str:
        now_s = self._advance_time()
        if re.fullmatch("@[1-8]", line):
            self._address = int(line[1])
            return _SUCCESS
        request = _ICC_REQUEST_PATTERN.fullmatch(line)
        if not request:
            return _FAILURE
        address = int(request[1])
        name = request[2]
        argument = request[3]
        if not self._uses_channel_addressing and address != self._address:
            return ""
        if reply := self._execute_global_command(name + argument):
            return reply
        if not self._uses_channel_addressing or (address == 0 and name in ("H", "I", "xI")):
            motors = list(self._channels.values())
        elif address in self._channels:
            motors = [self._channels[address]]
        else:
            return _FAILURE
        if name + argument != "H":
            replies = [motor.execute_command(name, argument, now_s) for motor in motors]
            return replies[0]
        return self._start_motors(motors, now_s)

    def _start_motors(self, motors: list[_PumpChannel], now_s: float) -> str:
        if any(motor.start_error for motor in motors):
            return "-"
        for motor in motors:
            if motor.end_time_s is None or self._renews_timer:
                motor.start_motor(now_s)
        return _SUCCESS

    def _execute_global_command(self, command: str) -> str:
        """Return the reply to a command for the entire pump, or "" if `command` is not one."""
        match command:
            case "~0" | "~1":
                self._uses_channel_addressing = command == "~1"
            case "xE0" | "xE1":
                self._sends_events = command == "xE1"
            case "0":
                self._reset_state()
            case "A" | "B":
                pass
            case _:
                return {
                    "E": "+" if self._get_running_channels() else "-",
                    "#": f"REGLO ICC 0208 {self._channel_count}08",
                    "x!": "2",
                    "xA": str(self._channel_count),
                    "~": f"{self._uses_channel_addressing:d}",
                    "xE": f"{self._sends_events:d}",
                }.get(command, "")
        return _SUCCESS


class IpcEmulator(Emulator):
    """An IPC at address 1, whose speed is set as a percentage of `max_flow_ml_min`."""

    def __init__(
        self, max_flow_ml_min: float = 3.0, *, renews_timer: bool = False, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_flow_ml_min = max_flow_ml_min
        self._renews_timer = renews_timer
        self._clock = clock
        self._line_buffer = LineBuffer()
        self._is_overloaded = False
        self._total_ml = 0.0
        self._last_update_s = clock()
        self._reset_state()

    def get_flow_ml_min(self) -> float:
        """Return the flow, positive for clockwise rotation."""
        if self._clock() >= self._end_time_s:
            return 0.0
        return self._direction_sign * self._max_flow_ml_min * self._speed_percent / 100

    def simulate_overload(self) -> None:
        """Stop the motor, and reject all commands until the overload is reset."""
        self.press_stop()
        self._is_overloaded = True

    def press_stop(self) -> None:
        """Press the keypad's stop key, which stops all channels."""
        self._advance_time()
        self._end_time_s = -math.inf

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        return [
            _encode_reply(self._handle_request(line[1:]))
            for line in self._line_buffer.extract_lines(data)
            if line[0] == "1"
        ]

    @override
    def poll_unsolicited(self) -> list[bytes]:
        return []

    def _reset_state(self) -> None:
        self._mode = "L"
        self._direction_sign = 1
        self._speed_percent = 10.0
        self._bore_mm = 0.76
        self._run_duration_s = 0.0
        self._end_time_s = -math.inf

    def _advance_time(self) -> float:
        now_s = self._clock()
        running_s = max(min(now_s, self._end_time_s) - self._last_update_s, 0)
        self._total_ml += self._max_flow_ml_min * self._speed_percent / 6000 * running_s
        self._last_update_s = now_s
        return now_s

    def _handle_request(self, command: str) -> str:
        now_s = self._advance_time()
        is_running = now_s < self._end_time_s
        name = command.rstrip("0123456789") or command
        argument = command.removeprefix(name)
        if self._is_overloaded and command != "-":
            return _FAILURE
        match name, len(argument):
            case "H", 0 if self._mode != "O":
                if not is_running or self._renews_timer:
                    self._end_time_s = now_s + self._run_duration_s if self._mode == "N" else math.inf
            case "I", 0:
                self._end_time_s = -math.inf
            case "J" | "K", 0:
                self._direction_sign = 1 if name == "J" else -1
            case "L" | "M" | "N" | "O", 0 if not is_running or name == self._mode:
                self._mode = name
            case _:
                return self._execute_setting_command(name, argument, is_running)
        return _SUCCESS

    def _execute_setting_command(self, name: str, argument: str, is_running: bool) -> str:
        match name, len(argument):
            case "S", 5 if int(argument) <= 1000:
                self._speed_percent = int(argument) / 10
            case "+", 4 if int(argument) / 100 in _BORES_MM:
                self._bore_mm = int(argument) / 100
            case ("V", 4) | ("VM" | "VH", 3):
                self._run_duration_s = int(argument) * {"V": 0.1, "VM": 60, "VH": 3600}[name]
            case "W", 0:
                self._total_ml = 0
            case "-" | "A" | "B" | "*", 0:
                self._is_overloaded = False
            case "0", 0:
                self._reset_state()
            case _:
                return self._build_query_replies(is_running).get(name + argument, _FAILURE)
        return _SUCCESS

    def _format_total_volume(self) -> str:
        if self._total_ml < 1:
            return f"{self._total_ml * 1000:#.4g} ul"
        if self._total_ml < 1000:
            return f"{self._total_ml:#.4g} ml"
        return f"{self._total_ml * 0.001:#.4g} l"

    def _build_query_replies(self, is_running: bool) -> dict[str, str]:
        return {
            "E": "+" if is_running else "-",
            "S": f"{self._speed_percent:4.1f}",
            "+": f"{self._bore_mm:.2f} mm",
            "#": "IPC 403",
            "(": "0403",
            ":": self._format_total_volume(),
        } | dict.fromkeys("?!", f"{self._max_flow_ml_min:#.3g} ml/min")
