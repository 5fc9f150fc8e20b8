"""Emulate a Klotz Abakus particle counter."""

import re
from collections.abc import Iterable, Sequence
from typing import override

from meltline_simulators.emulators.line_buffer import LineBuffer
from meltline_simulators.emulators.transport import Emulator

_SIZES_TENTH_UM = range(10, 106, 3)
_MAX_COUNT = 16_777_216
_ACK = b"\x06"
_NAK = b"\x15"


def _format_fields(values: Iterable[int]) -> str:
    return "".join(f" {value:08d}" for value in values)


class AbakusEmulator(Emulator):
    """A counter with 32 size channels.

    The manual enters remote mode with C0000 and leaves it with C0001, but laboratory programs do the reverse.
    `remote_command` selects the command that enters it.
    """

    sizes_um = tuple(size / 10 for size in _SIZES_TENTH_UM)

    def __init__(self, remote_command: str = "C0001") -> None:
        if remote_command not in ("C0000", "C0001"):
            raise ValueError(f"invalid remote_command {remote_command!r}; expected 'C0000' or 'C0001'")
        self._remote_command = remote_command
        self.laser_mv = 5307
        self.simulate_power_cycle()

    def add_particles(self, channel_counts: Sequence[int]) -> None:
        """Add the particles that pass the cell to each channel's total. Ignore them unless counting."""
        if len(channel_counts) > len(self._totals):
            raise ValueError(f"channel_counts has {len(channel_counts)} values; expected at most {len(self._totals)}")
        if self._is_counting:
            for channel, count in enumerate(channel_counts):
                self._totals[channel] = min(self._totals[channel] + int(count), _MAX_COUNT)

    def simulate_power_cycle(self) -> None:
        """Leave remote mode, stop counting and clear the totals."""
        self._line_buffer = LineBuffer(rb"[\r\n]")
        self._is_remote = False
        self._is_counting = False
        self._totals = [0] * len(_SIZES_TENTH_UM)

    @override
    def receive_bytes(self, data: bytes) -> list[bytes]:
        replies = []
        for line in self._line_buffer.extract_lines(data):
            # Real devices accept a command number without its leading zeros.
            request = re.fullmatch("([A-Z])([0-9]{1,4})", line)
            command = f"{request[1]}{request[2]:0>4}" if request else line
            fields = self._execute_command(command)
            result = _NAK if fields is None else fields.encode() + _ACK
            replies.append(command.encode("ascii", "replace") + result)
        return replies

    @override
    def poll_unsolicited(self) -> list[bytes]:
        return []

    def _execute_command(self, command: str) -> str | None:
        """Return the reply's fields, or None if `command` is rejected."""
        match command:
            case "C0000" | "C0001":
                self._is_remote = command == self._remote_command
                return _format_fields(_SIZES_TENTH_UM) if self._is_remote and command == "C0001" else ""
            case "C0005" | "C0009" if self._is_remote:
                self._is_counting = True
                self._totals = [0] * len(self._totals)
                return ""
            case "C0002" | "C0006" if self._is_remote:
                self._is_counting = False
                return ""
            case "C0012" if self._is_remote:
                return "".join(map(_format_fields, zip(_SIZES_TENTH_UM, self._totals, strict=True)))
            case "C0013":
                return "".join(_format_fields((size * size // 2, size)) for size in _SIZES_TENTH_UM[::2])
        return {
            "C0010": _format_fields([1]),
            "U0003": _format_fields([2829]),
            "U0004": _format_fields([self.laser_mv]),
            "X0003": " ABAKUS.296 06/11/01",
        }.get(command)
