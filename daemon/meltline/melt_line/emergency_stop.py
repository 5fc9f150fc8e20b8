"""Stops a melt line's pumps: through its device loop if that responds, and otherwise directly at their ports.

The device loop is the process that normally drives the pumps. The running marker is the file `line.running`, which
holds the settings with which the line started. A device table is one device's section of the settings.
"""

import contextlib
import json
import logging
import os
import signal
import sqlite3
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meltline.melt_line import journal_keys
from meltline.melt_line.clock import LineClock
from meltline.melt_line.command_socket import LineNotRunningError, get_listener_pid, send_command
from meltline.melt_line.commands import StatusCommand, StopCommand
from meltline.melt_line.status import LineStatus
from meltline.processes.signals import disable_suspension, handle_termination
from meltline_core.settings.line import LineSettings
from meltline_drivers.line.emergency_stop import StopErrors, check_stop_errors, stop_pumps
from meltline_results.melt_line.device_journal import DeviceJournal

logger = logging.getLogger(__name__)

_RESPONSE_TIMEOUT_S = 3.0
_CONFIRMATION_TIMEOUT_S = 4.0
_JOURNAL_TIMEOUT_S = 3.0
_RETRY_INTERVAL_S = 0.05


@dataclass(frozen=True)
class PumpStopResult:
    """The outcome of a successful `stop_all_pumps`."""

    status: LineStatus | None
    """None if no device loop responded."""
    directly_stopped_pumps: list[str]


def get_running_marker_path(output_directory: Path | str) -> Path:
    """Return the file that holds the settings of a line from its start until it has ended with all pumps stopped."""
    return Path(output_directory, "line.running")


def get_device_tables(settings: LineSettings) -> dict[str, Any]:
    """Return each device's settings as a plain dictionary, as in the TOML file."""
    return {name: entry.model_dump() for name, entry in settings.devices.items()}


def stop_all_pumps(
    output_directory: Path, device_tables: Mapping[str, Any], sender: str | None = None
) -> PumpStopResult:
    """Stop every pump, and raise DeviceError unless each confirms it. `sender` is stored with the command's event.

    Termination signals are ignored, because they would replace the result of the stop in the exit status.
    """
    with disable_suspension(), handle_termination(lambda _: None):
        listener_pid = get_listener_pid(output_directory)
        status = _request_stop(output_directory, sender) if listener_pid is not None else None
        if status and not status.unconfirmed_pumps:
            return PumpStopResult(status, [])
        if status is None and listener_pid and listener_pid == get_listener_pid(output_directory):
            _kill_device_loop(listener_pid)
        pump_names = status.unconfirmed_pumps if status else None
        stop_errors = stop_pumps_directly(output_directory, device_tables, pump_names)
    check_stop_errors(stop_errors)
    return PumpStopResult(status, list(stop_errors))


def stop_pumps_directly(
    output_directory: Path, device_tables: Mapping[str, Any], pump_names: Collection[str] | None = None
) -> StopErrors:
    """Stop `pump_names`, or all pumps, at their ports. Return each pump's error, which is None if it has stopped.

    The settings in the running marker take precedence, because the file may have been edited since the start.
    Those of `device_tables` that differ are tried too, because the marker may remain from an earlier crash.
    """
    startup_tables = _read_startup_device_tables(output_directory)
    stop_errors: StopErrors = dict.fromkeys(pump_names or (), "it has not answered")
    stop_errors |= stop_pumps(_select_tables(startup_tables, pump_names))
    remaining_tables = _select_tables(device_tables, pump_names)
    if startup_tables:
        remaining_tables = {
            name: table
            for name, table in remaining_tables.items()
            if isinstance(table, dict) and not _is_same_table(table, startup_tables.get(name))
        }
    for name, error in stop_pumps(remaining_tables).items():
        if name not in startup_tables or stop_errors.get(name):
            stop_errors[name] = error
    if stopped_pumps := [name for name, error in stop_errors.items() if error is None]:
        logger.info("stopped directly at the port: %s", ", ".join(stopped_pumps))
        journal_thread = threading.Thread(target=_record_stops, args=(output_directory, stopped_pumps), daemon=True)
        journal_thread.start()
        journal_thread.join(_JOURNAL_TIMEOUT_S)  # The disk may be hung.
    return stop_errors


def _select_tables(device_tables: Mapping[str, Any], names: Collection[str] | None) -> dict[str, Any]:
    return {name: table for name, table in device_tables.items() if names is None or name in names}


def _request_stop(output_directory: Path, sender: str | None) -> LineStatus | None:
    """Return the status once all pumps have confirmed or the timeout has passed, or None without a response."""
    response_deadline_s = time.monotonic() + _RESPONSE_TIMEOUT_S
    try:
        while True:
            try:
                status = send_command(output_directory, StopCommand(), sender)
                break
            except LineNotRunningError:
                if time.monotonic() > response_deadline_s:
                    return None
                time.sleep(_RETRY_INTERVAL_S)
        confirmation_deadline_s = time.monotonic() + _CONFIRMATION_TIMEOUT_S
        while status.unconfirmed_pumps and time.monotonic() < confirmation_deadline_s:
            time.sleep(_RETRY_INTERVAL_S)
            status = send_command(output_directory, StatusCommand())
    except Exception as error:  # No failure may prevent the direct stop.
        logger.warning("the device loop did not confirm the stop: %s", error)
        return None
    return status


def _kill_device_loop(pid: int) -> None:
    """Free the loop's ports, and prevent it from driving a pump if it recovers. Its replacement waits for `resume`."""
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError as error:
        logger.warning("the device loop (pid %d) does not respond and cannot be killed: %s", pid, error.strerror)
    else:
        logger.warning("killed the device loop (pid %d), because it did not respond to the stop command", pid)


def _read_startup_device_tables(output_directory: Path) -> dict[str, Any]:
    """Return the running marker's devices, or none if it is missing or corrupt, as after a start on a full disk."""
    try:
        return dict(json.loads(get_running_marker_path(output_directory).read_bytes())["devices"])
    except OSError, ValueError, LookupError, TypeError:
        return {}


def _is_same_table(table: dict[str, Any], other_table: Any) -> bool:
    """Compare two device tables without `every_s`, which has a default that only one of them may state."""
    return isinstance(other_table, dict) and table | {"every_s": None} == other_table | {"every_s": None}


def _record_stops(output_directory: Path, pump_names: list[str]) -> None:
    """Write a zero flow for each pump, because after a crash the depth model needs the time at which it stopped."""
    if not get_running_marker_path(output_directory).exists():
        return
    try:
        with contextlib.closing(DeviceJournal(output_directory)) as device_journal:
            if clock_state := device_journal.get_state(journal_keys.CLOCK):
                last_alive_s = device_journal.get_state(journal_keys.LAST_ALIVE_S)
                clock = LineClock(clock_state["speed"], clock_state, last_alive_s)
                time_s = clock()
                device_journal.write_entries([(f"{name}.flow_ml_min", time_s, 0.0) for name in pump_names], [], {})
    except sqlite3.Error as error:
        logger.warning("the time of the stop cannot be written to the device journal: %s", error)
