"""The clock that timestamps all of a melt line's readings and events."""

import time
from pathlib import Path
from typing import TypedDict

from meltline_results.melt_line.melts import LONG_PAUSE_S

_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
_MONOTONIC_CLOCK_ID = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class ClockState(TypedDict):
    """The parameters of a `LineClock`, as stored in the device journal."""

    boot: str | None
    """The kernel's boot id, if it has one."""
    speed: float
    zero_s: float
    """The line's time when the monotonic clock was zero."""


class LineClock:
    """Returns UTC seconds when called. It is set from the system time once, and ignores later changes of that."""

    def __init__(self, speed: float, saved_state: ClockState | None, last_alive_s: float | None) -> None:
        """Continue from `saved_state` after a short interruption without a reboot, or start after `last_alive_s`.

        `speed` is the rate relative to real time, and exceeds 1 only in simulations.
        """
        self.speed = speed
        boot_id = _BOOT_ID_PATH.read_text() if _BOOT_ID_PATH.exists() else None
        if saved_state and last_alive_s and boot_id and (saved_state["boot"], saved_state["speed"]) == (boot_id, speed):
            self.state = saved_state
            if self() - last_alive_s < LONG_PAUSE_S:
                return
        start_s = max(time.time(), (last_alive_s or 0) + 1)
        zero_s = start_s - speed * time.clock_gettime(_MONOTONIC_CLOCK_ID)
        self.state = ClockState(boot=boot_id, speed=speed, zero_s=zero_s)

    def __call__(self) -> float:
        """Return the current time in seconds since the Unix epoch."""
        return float(self.state["zero_s"] + self.speed * time.clock_gettime(_MONOTONIC_CLOCK_ID))
