"""Emulate a VICI Valco universal actuator, with a two-position or a multiposition valve."""

import re
import time
from collections.abc import Callable
from typing import override

from meltline_simulators.emulators.line_buffer import LineBuffer
from meltline_simulators.emulators.transport import Emulator


class ViciEmulator(Emulator):
    """A valve that takes `switch_s` seconds to move.

    Clients disagree on the reply to GO in mode IFM1: the command itself (`echoes_moves`), or the position.
    """

    def __init__(
        self,
        position_count: int = 2,
        long_replies: bool = False,
        device_id: str = "",
        switch_s: float = 0.05,
        *,
        echoes_moves: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._position_names = (
            ["A", "B"] if position_count == 2 else [str(number + 1) for number in range(position_count)]
        )
        self._device_id = device_id
        self._switch_s = switch_s
        self._echoes_moves = echoes_moves
        self._clock = clock
        self._settings = {"IFM": 0, "LG": int(long_replies), "AM": 1 if position_count == 2 else 3, "DT": 100}
        """Keyed by command: IFM (report moves), LG (long replies), AM (actuator mode) and DT (toggle delay in ms)."""
        self._line_buffer = LineBuffer()
        self._is_jammed = False
        self._arrivals = [(clock(), 0)]
        """(arrival time, position index) pairs, from the current position to the final one requested."""
        self._pending_reports: list[tuple[float, str]] = []
        """(due time, text) of each move that is yet to be reported. An empty text stands for the position."""

    @property
    def position(self) -> str:
        """The current position. During a move, it is the previous one until the rotor arrives."""
        return self._position_names[self._get_position_index()]

    def simulate_jam(self) -> None:
        """Lock the rotor at its current position. Move commands are still accepted."""
        self._is_jammed = True
        self._arrivals = [(self._clock(), self._get_position_index())]

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        prefix = f"/?{re.escape(self._device_id)}" if self._device_id else "(?![0-9/])"
        replies = []
        for line in self._line_buffer.extract_lines(data):
            request = re.fullmatch(rf"(?:\*|{prefix})(.+)", line.upper())
            reply = self._handle_request(request[1]) if request else ""
            if reply:
                replies.append(self._encode_reply(reply))
        return replies

    @override
    def poll_unsolicited(self) -> list[bytes]:
        # In mode IFM1, each move is reported when it ends.
        now_s = self._clock()
        due_reports = [text for due_s, text in self._pending_reports if due_s <= now_s]
        del self._pending_reports[: len(due_reports)]
        return [self._encode_reply(text or self._format_position()) for text in due_reports]

    def _get_position_index(self) -> int:
        arrivals = self._arrivals
        now_s = self._clock()
        return next((index for arrival_s, index in reversed(arrivals) if arrival_s <= now_s), arrivals[0][1])

    def _encode_reply(self, text: str) -> bytes:
        return f"{'' if self._settings['LG'] else self._device_id}{text}\r".encode()

    def _format_position(self) -> str:
        is_two_position = len(self._position_names) == 2
        if self._settings["LG"]:
            return f'Position is "{self.position}"' if is_two_position else f"Position is  = {self.position}"
        return f"CP{self.position}" if is_two_position else f"CP{self.position:0>2}"

    def _handle_request(self, command: str) -> str:
        separator = " = " if self._settings["LG"] else ""
        readings = self._settings | {"NP": len(self._position_names), "ID": self._device_id or "not used"}
        if command in readings:
            return f"{command}{separator}{readings[command]}"
        if command in ("CP", "VR"):
            return self._format_position() if command == "CP" else "MUA_MAIN_F\rMay 26 2022"
        setting = re.fullmatch("(IFM|LG|AM|DT)([0-9]+)", command)
        if setting and self._is_valid_setting(setting[1], int(setting[2])):
            self._settings[setting[1]] = int(setting[2])
            return command if self._settings["IFM"] else ""
        return self._execute_move(command)

    def _execute_move(self, command: str) -> str:
        target_index = self._parse_target_index(command)
        if target_index is None:
            return "Bad command"
        origin_index = self._arrivals[-1][1]
        arrival_s = self._schedule_move(target_index, 0)
        if command == "TT":  # timed toggle: return after DT milliseconds
            arrival_s = self._schedule_move(origin_index, self._settings["DT"] / 1000)
        if self._settings["IFM"]:
            is_echoed = self._echoes_moves and re.fullmatch("(GO|CW|CC).+", command)
            self._pending_reports = sorted([*self._pending_reports, (arrival_s, command if is_echoed else "")])
        return ""

    def _is_valid_setting(self, name: str, value: int) -> bool:
        if name == "AM":
            return value in ((1, 2) if len(self._position_names) == 2 else (3,))
        return value <= (65_000 if name == "DT" else 1)

    def _parse_target_index(self, command: str) -> int | None:
        last_index = self._arrivals[-1][1]
        position_count = len(self._position_names)
        if position_count == 2:
            return {
                "GOA": 0,
                "GOB": 1,
                "CW": 0,
                "CC": 1,
                "HM": 0,
                "LRN": 0,
                "TO": 1 - last_index,
                "TT": 1 - last_index,
            }.get(command)
        move = re.fullmatch("(?:GO|CW|CC)([0-9]{1,2})", command)
        if move and 1 <= int(move[1]) <= position_count:
            return int(move[1]) - 1
        return {"CW": (last_index + 1) % position_count, "CC": (last_index - 1) % position_count, "HM": 0}.get(command)

    def _schedule_move(self, target_index: int, delay_s: float) -> float:
        """Queue a move after all earlier ones, and return its arrival time."""
        now_s = self._clock()
        last_arrival_s, last_index = self._arrivals[-1]
        arrival_s = max(now_s, last_arrival_s) + delay_s + (self._switch_s if target_index != last_index else 0)
        if not self._is_jammed:
            future_arrivals = [arrival for arrival in self._arrivals if arrival[0] > now_s]
            self._arrivals = [(now_s, self._get_position_index()), *future_arrivals, (arrival_s, target_index)]
        return arrival_s
