"""When to restart a failed process or task, when to give up, and how long to show an alarm about it."""

import math
import time
from collections.abc import Callable


class RestartPolicy:
    """Counts consecutive failures and schedules the next start. The caller starts and stops the processes."""

    def __init__(
        self,
        *,
        max_failure_count: int | None = None,
        stable_uptime_s: float = math.inf,
        min_start_interval_s: float = 0.0,
        retry_delay_s: float = 0.0,
        alarm_duration_s: float = 0.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Create a policy that, by default, restarts immediately and indefinitely.

        Args:
            max_failure_count: The number of consecutive failures that are tolerated. None sets no limit.
            stable_uptime_s: A failure after a longer uptime starts a new count.
            min_start_interval_s: The minimum time from one start to the next.
            retry_delay_s: The minimum time from a failure to the next start.
            alarm_duration_s: The time for which `alarm` keeps the text of `set_alarm`.
            clock: Returns monotonic time in seconds.

        """
        self._max_failure_count = max_failure_count
        self._stable_uptime_s = stable_uptime_s
        self._min_start_interval_s = min_start_interval_s
        self._retry_delay_s = retry_delay_s
        self._alarm_duration_s = alarm_duration_s
        self._clock = clock
        self._failure_count = 0
        self._next_start_s = -math.inf
        self._alarm_text = ""
        self._alarm_end_s = -math.inf

    @property
    def is_exhausted(self) -> bool:
        """Whether there have been more than `max_failure_count` consecutive failures."""
        return self._max_failure_count is not None and self._failure_count > self._max_failure_count

    @property
    def remaining_delay_s(self) -> float:
        """The time until the next start is allowed, or 0."""
        return max(self._next_start_s - self._clock(), 0.0)

    @property
    def is_restart_due(self) -> bool:
        """Whether the delay after the last failure has elapsed."""
        return self.remaining_delay_s == 0

    @property
    def alarm(self) -> str:
        """The text of the last `set_alarm`, or an empty string once it has expired."""
        return self._alarm_text if self._clock() < self._alarm_end_s else ""

    def record_failure(self, uptime_s: float = 0.0) -> None:
        """Count a failure that occurred `uptime_s` after the start, and schedule the next start."""
        if uptime_s > self._stable_uptime_s:
            self.reset_failure_count()
        self._failure_count += 1
        self._next_start_s = self._clock() + max(self._retry_delay_s, self._min_start_interval_s - uptime_s)

    def reset_failure_count(self) -> None:
        """Forget earlier failures, after evidence that the process works."""
        self._failure_count = 0

    def set_alarm(self, text: str) -> None:
        """Show `text` as `alarm` for the next `alarm_duration_s`."""
        self._alarm_text = text
        self._alarm_end_s = self._clock() + self._alarm_duration_s
