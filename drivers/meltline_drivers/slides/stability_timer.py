"""Measure how long a file or directory has been unchanged, to decide whether the scanner has finished writing it."""

import math
import time

from meltline_drivers.discovery.source_state import SourceState

_MIN_OBSERVATION_S = 2.0
"""How long a state must be observed unchanged before the file's timestamp is trusted."""
_STARTUP_PERIOD_S = 5.0
"""A file that is first seen within this time of the source's start is assumed to have existed before it."""


class StabilityTimer:
    """Tracks the idle time of one file or directory, whose timestamp is the Unix time `changed_utc_s`."""

    def __init__(self, source_state: SourceState, changed_utc_s: float, now_s: float) -> None:
        self._source_state = source_state
        self._state = object()
        self._unchanged_since_s = math.inf
        self._initial_idle_s = 0.0
        # A network share's clock may be wrong, so the timestamp is used only for files that existed at startup.
        if now_s - source_state.started_s < _STARTUP_PERIOD_S:
            self._initial_idle_s = max(time.time() - changed_utc_s, 0)

    def measure_idle_s(self, state: object, now_s: float) -> float:
        """Record the current `state`, and return the seconds since it changed, or infinity if the input is finished."""
        if self._source_state.mode == "finished":
            return math.inf
        if state != self._state:
            is_first_observation = self._unchanged_since_s == math.inf
            if not is_first_observation:
                self._initial_idle_s = 0.0
            self._state = state
            self._unchanged_since_s = now_s
        observed_idle_s = now_s - self._unchanged_since_s
        if observed_idle_s < _MIN_OBSERVATION_S:
            return observed_idle_s
        return observed_idle_s + self._initial_idle_s
