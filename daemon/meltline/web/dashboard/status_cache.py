"""Caches the responses that change several times a second: the status, the gallery and the latest frame.

The gallery holds thumbnails of the newest particles of each class.
"""

import contextlib
import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from meltline.melt_line.status import LineStatus
from meltline.processes.control_channel import ControlChannel
from meltline.web.dashboard.frame import read_latest_frame, render_frame
from meltline.web.dashboard.records import DashboardAlarm, DashboardStatus, FlowReading, RunPhase
from meltline.web.dashboard.run_monitor import RunMonitor
from meltline.web.launcher import DashboardUpdate, ServerConfig
from meltline.web.run_end import RunEnd
from meltline_core.errors import OutputError
from meltline_results.depth.registry import get_depth_model_class
from meltline_results.json_records import convert_to_json
from meltline_results.sample_edits.pending_file import read_pending_lines
from meltline_results.storage.reader import RunFileReader
from meltline_results.storage.run_paths import RunPaths
from meltline_results.views.column_cache import RunIdentity, get_run_identity, open_locked

REFRESH_INTERVAL_S = 0.2
_GALLERY_INTERVAL_S = 0.4
_FRAME_INTERVAL_S = 1.0
_CPU_FRACTION_PER_RESPONSE = 0.02
_STATUS_TIMEOUT_S = 4.0
_POLL_STALL_TIMEOUT_S = 10.0
_VIEWER_TIMEOUT_S = 10.0
_MTIME_RESOLUTION_S = 2.0
_LAG_RESOLUTION_S = 5
"""The plots' lag is rounded down to this, so that it does not change the status on every refresh."""


class CachedResponse[Data]:
    """JSON that is built from the newest rows, at most every `min_interval_s` and within a CPU budget.

    `read_data` holds the lock on the run file, so slow work belongs in `render_data`.
    """

    def __init__(
        self,
        status_cache: StatusCache,
        min_interval_s: float,
        read_data: Callable[[RunMonitor, RunFileReader], Data],
        render_data: Callable[[Data], object] | None = None,
    ) -> None:
        self._status_cache = status_cache
        self._min_interval_s = min_interval_s
        self._read_data = read_data
        self._render_data = render_data
        self._lock = threading.Lock()
        self._next_refresh_s = 0.0
        self._cache_key: tuple[RunIdentity, int] | None = None
        self.json_text = "null"
        """The latest response. It is the same object until it changes, which makes comparisons cheap."""

    def get_fresh_json(self) -> str:
        """Refresh `json_text` if that is due and the run file is readable, and return it."""
        with self._lock:
            run_monitor = self._status_cache.run_monitor
            run_path = self._status_cache.run_path
            if run_monitor and run_path and time.monotonic() >= self._next_refresh_s:
                with contextlib.suppress(OutputError):
                    self._refresh_json(run_monitor, run_path)
            return self.json_text

    def _refresh_json(self, run_monitor: RunMonitor, run_path: Path) -> None:
        cache_key = (run_monitor.identity, int(run_monitor.commit["particles"]))
        if cache_key == self._cache_key:
            return
        start_cpu_s = time.thread_time()
        with open_locked(run_path) as reader:
            if get_run_identity(reader) != run_monitor.identity:
                return
            data = self._read_data(run_monitor, reader)
        self.json_text = json.dumps(self._render_data(data) if self._render_data else data)
        interval_s = (time.thread_time() - start_cpu_s) / _CPU_FRACTION_PER_RESPONSE
        self._cache_key = cache_key
        self._next_refresh_s = time.monotonic() + max(interval_s, self._min_interval_s)


class StatusCache:
    """The latest state of the run file and of the parent process. One thread polls, and any thread reads."""

    def __init__(self, server_config: ServerConfig, control_channel: ControlChannel | None) -> None:
        self.run_path = Path(server_config.run_file) if server_config.run_file else None
        self.run_monitor: RunMonitor | None = None
        self._monitored_path: Path | None = None
        """The file that `run_monitor` has read. After a rollover, `run_path` changes before its file exists."""
        self._idle_file_version: tuple[object, ...] | None = None
        """The result of `_read_idle_file_version` before the last read of the run file."""
        self.last_viewed_s = -_VIEWER_TIMEOUT_S
        self.plots_version = ""
        """Identifies the snapshot from which the plot data were computed."""
        self.plots_checked_s = time.monotonic()
        """When the plot data were last known to cover the whole run."""
        self.gallery = CachedResponse(self, _GALLERY_INTERVAL_S, RunMonitor.build_gallery)
        self.frame = CachedResponse(self, _FRAME_INTERVAL_S, lambda _, reader: read_latest_frame(reader), render_frame)
        self.exclusions = server_config.exclusions
        self.line_directory = Path(server_config.line_settings.line.folder) if server_config.line_settings else None
        self._controls_line = server_config.line_settings is not None
        self._has_library = server_config.library_directory is not None
        self._can_end = server_config.can_end
        self._previous_run_name: str | None = None
        self._control_channel = control_channel
        self._version = version("meltline")
        self._latest_update = DashboardUpdate()
        self._status_json = ""
        self._status_json_time_s = 0.0
        self._read_error = ""
        self._last_poll_s = time.monotonic()
        self._last_writer_seen_s = time.monotonic()

    @property
    def has_viewers(self) -> bool:
        """Whether a page has had the event stream open recently."""
        return time.monotonic() - self.last_viewed_s < _VIEWER_TIMEOUT_S

    @property
    def run_end(self) -> RunEnd | None:
        """The state of the live run's end, or None if none has been requested."""
        return self._latest_update.run_end

    @property
    def has_ended(self) -> bool:
        """Whether the parent process has stopped recording, with or without an error."""
        return self.run_end is not None and self.run_end.stage in ("finished", "failed")

    def poll_updates(self) -> None:
        """Receive the parent process's updates, and read the run file's new rows."""
        commands = self._control_channel.receive_commands() if self._control_channel else []
        for command in commands:
            if isinstance(command, DashboardUpdate):
                self._latest_update = command
        line_status = self._latest_update.line_status
        if self.run_end and self.run_end.run_file:
            self.run_path = Path(self.run_end.run_file)
        elif line_status and line_status.run_file:
            if self.run_path and self.run_path != Path(line_status.run_file):
                self._previous_run_name = self.run_path.name
            self.run_path = Path(line_status.run_file)
        if self.run_path:
            try:
                self._poll_run_file(self.run_path)
            except OutputError as error:
                self._read_error = str(error)
        self._last_poll_s = time.monotonic()

    def get_status_json(self) -> str:
        """Return the status as JSON text. It is built once per refresh interval, for any number of pages."""
        now_s = time.monotonic()
        if now_s - self._status_json_time_s > REFRESH_INTERVAL_S / 2:
            self._status_json = json.dumps(convert_to_json(self.get_status()))
            self._status_json_time_s = now_s
        return self._status_json

    def get_status(self) -> DashboardStatus:
        """Return the current status, without opening the run file."""
        run_monitor = self.run_monitor
        update = self._latest_update
        if self.has_ended:
            update = DashboardUpdate(run_end=update.run_end)
        line_config = run_monitor.run_config.line if run_monitor else None
        phase = self._get_phase(run_monitor)
        plots_lag_s = round(time.monotonic() - self.plots_checked_s)
        is_line_run = run_monitor is not None and get_depth_model_class(run_monitor.run_config).is_continuous
        reported_path = self._monitored_path or self.run_path
        return DashboardStatus(
            version=self._version,
            run=reported_path.name if reported_path else None,
            phase=phase,
            stale=self._list_stale_reasons(update, phase),
            alarms=_list_alarms(update, run_monitor),
            line=update.line_status,
            flows=_list_flows(update.line_status) if update.line_status else [],
            disk_free_bytes=self._get_disk_free_bytes(),
            views_version=self.plots_version,
            views_lag_s=plots_lag_s // _LAG_RESOLUTION_S * _LAG_RESOLUTION_S,
            is_line=self._controls_line or is_line_run,
            has_collector=bool(line_config and line_config.settings.catch),
            can_end=self._can_end,
            end=update.run_end,
            previous_run=self._previous_run_name,
            has_library=self._has_library,
            run_status=run_monitor.get_status() if run_monitor else None,
        )

    def _poll_run_file(self, run_path: Path) -> None:
        if run_path.exists():
            file_version = _read_idle_file_version(run_path)
            if file_version is None or file_version != self._idle_file_version:
                self._read_new_rows(run_path)
            self._idle_file_version = file_version
            self._read_error = ""
        elif self.run_monitor and not self._controls_line:
            self._read_error = f"{run_path} no longer exists"
        if RunPaths(run_path).is_being_written:
            self._last_writer_seen_s = time.monotonic()

    def _read_new_rows(self, run_path: Path) -> None:
        with open_locked(run_path) as reader:
            run_monitor = self.run_monitor
            if run_monitor is None or run_monitor.identity != get_run_identity(reader):
                run_monitor = RunMonitor(reader)
            run_monitor.read_new_rows(reader)
        self.run_monitor = run_monitor
        self._monitored_path = run_path

    def _get_phase(self, run_monitor: RunMonitor | None) -> RunPhase:
        if run_monitor is None:
            return "starting"
        # A melt line continues in its next run file.
        is_last_file = self.has_ended or not self._controls_line
        return "finished" if run_monitor.commit["sealed"] and is_last_file else "recording"

    def _list_stale_reasons(self, update: DashboardUpdate, phase: RunPhase) -> list[str]:
        now_s = time.monotonic()
        reasons = []
        if self._read_error:
            reasons.append(self._read_error)
        if now_s - self._last_poll_s > _POLL_STALL_TIMEOUT_S:
            reasons.append("the run file cannot be read at present")
        update_age_s = now_s - update.published_s
        if update.line_status and update_age_s > _STATUS_TIMEOUT_S:
            reasons.append(f"the line has not reported for {update_age_s:.0f} s")
        if phase == "recording" and not self._controls_line and now_s - self._last_writer_seen_s > _STATUS_TIMEOUT_S:
            reasons.append("nothing is recording this run, and it was not finished; resume or recover it")
        return reasons

    def _get_disk_free_bytes(self) -> int | None:
        if self.run_path and self.run_path.parent.exists():
            return shutil.disk_usage(self.run_path.parent).free
        return None


def _read_idle_file_version(run_path: Path) -> tuple[object, ...] | None:
    """Return a value that any later write or edit changes, or None if the last write is too recent to show that."""
    # Opening the file makes a network file system refresh its cached status.
    with contextlib.suppress(OSError), run_path.open("rb") as file:
        status = os.fstat(file.fileno())
        if time.time() - status.st_ctime > _MTIME_RESOLUTION_S:
            return run_path, status.st_ino, status.st_size, status.st_ctime_ns, read_pending_lines(run_path)
    return None


def _list_alarms(update: DashboardUpdate, run_monitor: RunMonitor | None) -> list[DashboardAlarm]:
    if update.line_status:  # A line raises the pipeline and drift alarms itself.
        return [
            DashboardAlarm(alarm.alarm, alarm.subject, alarm.text, alarm.acknowledged)
            for alarm in update.line_status.alarms
        ]
    alarms = [DashboardAlarm("pipeline", "", text, None) for text in update.alarms if text]
    if run_monitor and run_monitor.drift_alarm:
        alarms.append(DashboardAlarm("drift", "", run_monitor.drift_alarm, None))
    return alarms


def _list_flows(line_status: LineStatus) -> list[FlowReading]:
    """Return the flows of the flow meters, followed by those of the pumps."""
    flows = []
    for channel, value in line_status.readings.items():
        device, quantity = channel.split(".", 1)
        if quantity == "flow_ml_min":
            flows.append(FlowReading(device, value, is_measured=device not in line_status.controls.pumps))
    return sorted(flows, key=lambda flow: (not flow.is_measured, flow.device))
