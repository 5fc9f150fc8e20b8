"""Converts the rows of a log file that another program writes into readings on the melt line's clock."""

import time

import numpy as np

from meltline.melt_line.clock import LineClock
from meltline.melt_line.device_events import (
    ChannelReadings,
    DeviceEvent,
    LogCheckpoint,
    LogCheckpointReached,
    LogRowSkipped,
    ReadingsReceived,
)
from meltline_calibration.clock_offset import ClockOffsetEstimator, remove_backward_steps
from meltline_core.types import Array
from meltline_drivers.line.device import Log, LogRows
from meltline_drivers.line.registry import Device

_MAX_POLL_GAP_S = 2.0
_MAX_WRITE_DELAY_S = 60.0
"""The longest span of rows that the other program is assumed to write at once."""
_CLOCK_OFFSET_TIMEOUT_S = 4.0
_MAX_REPORTED_SKIPPED_ROWS = 10


class LogTimestamper:
    """Polls one log device.

    The clock offset, which is the log's time minus the line's, is measured when a new row appears. Rows that exist at
    the start wait up to `_CLOCK_OFFSET_TIMEOUT_S` for that.
    """

    def __init__(self, device: Device, checkpoint: LogCheckpoint) -> None:
        assert isinstance(device.driver, Log)
        self._device_name = device.name
        self._log_driver = device.driver
        self._configured_offset_s: float | None = getattr(device.options, "clock_ahead_s", None)
        self._offset_estimator = ClockOffsetEstimator(checkpoint.get("ahead_s"))
        self._bookmark = checkpoint.get("bookmark", {})
        self._last_time_s = checkpoint.get("last_s", -np.inf)
        self._pending_blocks: list[LogRows] = []
        self._last_poll_s = -np.inf
        self._first_poll_s = time.monotonic()

    def poll_log(self, clock: LineClock) -> list[DeviceEvent]:
        """Read the new rows, and return their readings followed by a checkpoint."""
        rows = self._log_driver.rows_after(self._bookmark)
        now_s = clock()
        was_polled_recently = time.monotonic() - self._last_poll_s < _MAX_POLL_GAP_S
        self._bookmark = rows.bookmark
        self._last_poll_s = time.monotonic()

        # An old log that is copied into place also appears between two polls, but spans more time than has passed.
        span_s = np.ptp(remove_backward_steps(rows.own_times_s)) if len(rows.own_times_s) else 0
        is_live = was_polled_recently and span_s < _MAX_WRITE_DELAY_S + _MAX_POLL_GAP_S * clock.speed
        self._offset_estimator.update_offset(rows.own_times_s, now_s if is_live else None)
        if len(rows.own_times_s) or rows.problems:
            self._pending_blocks.append(rows)

        offset_s = self._offset_estimator.offset_s if self._configured_offset_s is None else self._configured_offset_s
        is_awaiting_offset = offset_s is None and time.monotonic() - self._first_poll_s < _CLOCK_OFFSET_TIMEOUT_S
        if not self._pending_blocks or is_awaiting_offset:
            return []
        return self._flush_pending_blocks(offset_s or 0, now_s)

    def _flush_pending_blocks(self, offset_s: float, now_s: float) -> list[DeviceEvent]:
        device_times_s = np.concatenate([block.own_times_s for block in self._pending_blocks])
        remaining_times_s = self._convert_times_s(device_times_s, offset_s, now_s)
        events: list[DeviceEvent] = []
        for block in self._pending_blocks:
            block_times_s, remaining_times_s = np.split(remaining_times_s, [len(block.own_times_s)])
            events.append(ReadingsReceived(self._device_name, _extract_readings(block, block_times_s)))
            events += [
                LogRowSkipped(self._device_name, reason) for reason in block.problems[:_MAX_REPORTED_SKIPPED_ROWS]
            ]
        self._pending_blocks = []
        checkpoint = LogCheckpoint(
            bookmark=self._bookmark, ahead_s=self._offset_estimator.offset_s, last_s=self._last_time_s
        )
        return [*events, LogCheckpointReached(self._device_name, checkpoint)]

    def _convert_times_s(self, device_times_s: Array, offset_s: float, now_s: float) -> Array:
        """Return non-decreasing times on the line's clock, between the previous row's time and `now_s`."""
        times_s = remove_backward_steps(device_times_s)
        if len(times_s):
            times_s += device_times_s[-1] - times_s[-1] - offset_s
            excess_s = max(times_s[-1] - now_s, 0)
            times_s = np.maximum(times_s - excess_s, self._last_time_s)
            self._last_time_s = float(times_s[-1])
        return times_s


def _extract_readings(block: LogRows, times_s: Array) -> dict[str, ChannelReadings]:
    """Return the finite values of each column of `block`, and the clock offset that was applied to each row."""
    columns = block.values | {"clock_ahead_s": block.own_times_s - times_s}
    readings = {}
    for quantity, values in columns.items():
        is_finite = np.isfinite(values)
        if is_finite.any():
            readings[quantity] = ChannelReadings(times_s[is_finite].tolist(), values[is_finite].tolist())
    return readings
