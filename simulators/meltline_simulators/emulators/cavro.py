"""Emulate a Cavro XCalibur or TriContinent C-series syringe pump, using the DT (data terminal) protocol."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, override

from meltline_simulators.emulators.line_buffer import LineBuffer
from meltline_simulators.emulators.transport import Emulator

_VALVE_SWITCH_S = 0.25
_HOMING_S = 0.5
_ERROR_UNKNOWN_COMMAND = 2
_ERROR_INVALID_OPERAND = 3
_ERROR_NOT_INITIALISED = 7
_ERROR_OVERLOAD = 9
_ERROR_VALVE_IN_BYPASS = 11
_ERROR_BUSY = 15

_STATUS_BUSY = 0x40
_STATUS_IDLE = 0x60
_MAX_SPEED = 6000
_HOMING_LETTERS = "ZYW"
_PLUNGER_LETTERS = "APD"
_VALVE_LETTERS = "IOB"


class _Command(NamedTuple):
    letter: str
    operand: int | None


@dataclass(frozen=True)
class _PumpModel:
    stroke_increments: int
    """In fine increments, eight per standard increment. All positions are stored in this unit."""
    stroke_s_at_speed_1: int
    min_speed: int
    max_speed_during_move: int
    firmware_version: str


_MODELS = {
    "xcalibur": _PumpModel(24_000, 6000, 5, 6000, "XCalibur emulator"),
    "c3000": _PumpModel(24_000, 6000, 1, 2000, "C3000: 010120"),
    "c24000": _PumpModel(192_000, 24_000, 1, 2000, "C3000: 010120"),
}


@dataclass(frozen=True)
class _PumpState:
    model: _PumpModel
    position: float = 0
    """The plunger's position in fine increments; 0 is an empty syringe."""
    valve: str = "i"
    speed: int = 1400
    increment: int = 8
    """The number of fine increments per unit of a move's operand: 8 in standard mode, and 1 in fine mode."""
    is_initialised: bool = False


@dataclass(frozen=True)
class _MotionStep:
    """One scheduled command, with the clock time and the pump's state at its start and its end."""

    command: _Command
    start_s: float
    end_s: float
    start_state: _PumpState
    end_state: _PumpState


class _CommandRejectedError(Exception):
    def __init__(self, error_code: int) -> None:
        super().__init__(error_code)
        self.error_code = error_code


def _compute_travel_time_s(state: _PumpState, target: float) -> float:
    return abs(target - state.position) / state.model.stroke_increments * state.model.stroke_s_at_speed_1 / state.speed


def _apply_command(state: _PumpState, letter: str, operand: int | None) -> tuple[_PumpState, float]:
    """Return the state after one command, and the command's duration in seconds."""
    if letter in _HOMING_LETTERS:
        homed_state = _PumpState(state.model, valve="o", increment=state.increment, is_initialised=True)
        return homed_state, _HOMING_S + _compute_travel_time_s(homed_state, state.position)
    if letter in _PLUNGER_LETTERS + _VALVE_LETTERS and not state.is_initialised:
        raise _CommandRejectedError(_ERROR_NOT_INITIALISED)
    if letter in _VALVE_LETTERS:
        return replace(state, valve=letter.lower()), 0 if state.valve == letter.lower() else _VALVE_SWITCH_S
    if letter == "V" and operand is not None and state.model.min_speed <= operand <= _MAX_SPEED:
        return replace(state, speed=operand), 0
    if letter == "N" and operand in (0, 1):
        return replace(state, increment=1 if operand else 8), 0
    if letter in _PLUNGER_LETTERS and operand is not None:
        if state.valve == "b":
            raise _CommandRejectedError(_ERROR_VALVE_IN_BYPASS)
        distance = operand * state.increment
        target = {"A": distance, "P": state.position + distance, "D": state.position - distance}[letter]
        if 0 <= target <= state.model.stroke_increments:
            return replace(state, position=target), _compute_travel_time_s(state, target)
    raise _CommandRejectedError(_ERROR_INVALID_OPERAND)


class CavroEmulator(Emulator):
    """A syringe pump with a three-port valve, whose address switch is at 0."""

    def __init__(
        self,
        syringe_ml: float = 1.0,
        *,
        model: Literal["xcalibur", "c3000", "c24000"] = "xcalibur",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._syringe_ml = syringe_ml
        self._clock = clock
        self._line_buffer = LineBuffer()
        self._final_state = _PumpState(_MODELS[model])
        self._error_code = 0
        self._steps: list[_MotionStep] = []
        self._stored_commands: list[_Command] = []

    def get_flow_ml_min(self) -> float:
        """Return the plunger's flow, positive while dispensing, whatever the valve's position."""
        steps = self._list_pending_steps(self._clock())
        if not steps:
            return 0.0
        step = steps[0]
        strokes = (step.start_state.position - step.end_state.position) / step.start_state.model.stroke_increments
        return 60 * self._syringe_ml * strokes / (step.end_s - step.start_s)

    @property
    def valve(self) -> str:
        """The valve's position: "i" (input), "o" (output) or "b" (bypass)."""
        return self._interpolate_state(self._clock()).valve

    def simulate_overload(self) -> None:
        """Stall the plunger. The pump then reports an overload until it is initialised again."""
        self._final_state = replace(self._interpolate_state(self._clock()), is_initialised=False)
        self._steps = []
        self._error_code = _ERROR_OVERLOAD

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        replies = []
        for line in self._line_buffer.extract_lines(data):
            if request := re.search("/([1_])(.*)", line):
                address, text = request.groups()
                reply = self._handle_request(text.replace(" ", ""))
                if address == "1":  # A broadcast, to address "_", gets no reply.
                    replies.append(reply)
        return replies

    @override
    def poll_unsolicited(self) -> list[bytes]:
        return []

    def _handle_request(self, text: str) -> bytes:
        now_s = self._clock()
        # The status precedes execution, so only the reply to Q shows whether a move is in progress.
        status = _STATUS_BUSY if self._list_pending_steps(now_s) else _STATUS_IDLE
        try:
            data = self._execute_command(text, now_s)
            error_code = self._error_code
        except _CommandRejectedError as error:
            data = ""
            error_code = error.error_code
            if error_code == _ERROR_NOT_INITIALISED:
                # This error persists, and does not replace an earlier overload.
                self._error_code = self._error_code or error_code
                error_code = self._error_code
        return f"/0{status + error_code:c}{data}\x03\r\n".encode()

    def _list_pending_steps(self, now_s: float) -> list[_MotionStep]:
        return [step for step in self._steps if now_s < step.end_s]

    def _interpolate_state(self, now_s: float) -> _PumpState:
        steps = self._list_pending_steps(now_s)
        if not steps:
            return self._final_state
        step = steps[0]
        travel = (
            (step.end_state.position - step.start_state.position) * (now_s - step.start_s) / (step.end_s - step.start_s)
        )
        # The plunger stops on a multiple of the current mode's increment.
        rounded_travel = round(travel / step.start_state.increment) * step.start_state.increment
        return replace(step.start_state, position=step.start_state.position + rounded_travel)

    def _execute_command(self, text: str, now_s: float) -> str:
        state = self._interpolate_state(now_s)
        pending_steps = self._list_pending_steps(now_s)
        readings = {
            "Q": "",
            "&": state.model.firmware_version,
            "?": str(int(state.position // state.increment)),
            "?2": str(state.speed),
            "?6": state.valve,
            "?19": f"{state.is_initialised:d}",
        }
        query = text.removesuffix("R")
        if query in readings:
            return readings[query]
        if query == "T":
            self._terminate_motion(state, pending_steps)
            return ""
        if not re.fullmatch("([ZYWIOBAPDVN][0-9]*)*R?", text):
            raise _CommandRejectedError(_ERROR_UNKNOWN_COMMAND)
        commands = [
            _Command(letter, int(digits) if digits else None) for letter, digits in re.findall(r"(\D)(\d*)", query)
        ]
        if pending_steps:
            self._change_speed_during_move(commands, state, pending_steps, now_s)
        elif text.endswith("R"):
            commands = commands or self._stored_commands
            self._stored_commands = []
            self._schedule_commands(commands, state, now_s)
        else:
            self._stored_commands = commands
        return ""

    def _terminate_motion(self, state: _PumpState, pending_steps: list[_MotionStep]) -> None:
        """Stop the plunger at `state`. A valve that is turning completes its turn."""
        if pending_steps and pending_steps[0].command.letter in _VALVE_LETTERS:
            self._final_state = pending_steps[0].end_state
            self._steps = pending_steps[:1]
        else:
            self._final_state = state
            self._steps = []

    def _change_speed_during_move(
        self, commands: list[_Command], state: _PumpState, pending_steps: list[_MotionStep], now_s: float
    ) -> None:
        """Apply a single V (speed) command during a plunger move. A busy pump rejects all other `commands`."""
        current_step, *later_steps = pending_steps
        if [command.letter for command in commands] != ["V"] or current_step.command.letter not in _PLUNGER_LETTERS:
            raise _CommandRejectedError(_ERROR_BUSY)
        if (commands[0].operand or 0) > state.model.max_speed_during_move:
            raise _CommandRejectedError(_ERROR_INVALID_OPERAND)
        remaining_move = _Command("A", int(current_step.end_state.position // state.increment))
        self._schedule_commands([*commands, remaining_move, *(step.command for step in later_steps)], state, now_s)

    def _schedule_commands(self, commands: list[_Command], state: _PumpState, start_s: float) -> None:
        steps = []
        for command in commands:
            end_state, duration_s = _apply_command(state, *command)
            steps.append(_MotionStep(command, start_s, start_s + duration_s, state, end_state))
            state = end_state
            start_s += duration_s
        self._steps = steps
        self._final_state = state
        if state.is_initialised:
            self._error_code = 0
