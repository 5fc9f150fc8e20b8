"""Measure the memory of a process tree."""

import contextlib
import time

import psutil


def measure_peak_memory_bytes(process: psutil.Popen) -> int:
    """Wait for `process` to end, and return the peak resident memory of it and its children together."""
    peak_bytes = 0
    while process.poll() is None:
        time.sleep(0.05)
        with contextlib.suppress(psutil.Error):
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in (process, *process.children())))
    return peak_bytes
