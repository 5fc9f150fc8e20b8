"""Progress lines for the recipes, which often run with their output in a log file."""

import time

_REPORT_INTERVAL_S = 10


class ProgressPrinter:
    """A `ProgressCallback` that prints the end of each phase, and otherwise one line every ten seconds."""

    def __init__(self) -> None:
        self._start_s = time.monotonic()
        self._last_report_s = self._start_s

    def __call__(self, label: str, done_count: int, total_count: int) -> None:
        """Print the phase `label` with the elapsed time, if a line is due."""
        now_s = time.monotonic()
        if done_count == total_count or now_s - self._last_report_s >= _REPORT_INTERVAL_S:
            print(f"{now_s - self._start_s:5.0f} s  {label}: {done_count:,} of {total_count:,}", flush=True)
            self._last_report_s = now_s
