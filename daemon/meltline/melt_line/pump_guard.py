"""Runs one pump on its own, for a self-test or a calibration, and stops it however the calling process ends.

Run as a script, this module is the guard process that `run_pump` starts.
"""

import contextlib
import json
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from meltline.logging_config import configure_logging
from meltline.processes.signals import defer_termination
from meltline_core.errors import DeviceError
from meltline_drivers.line.device import Pump
from meltline_drivers.line.emergency_stop import check_stop_errors, stop_pumps
from meltline_drivers.line.registry import Device

_MODULE_NAME = "meltline.melt_line.pump_guard"
"""`__name__` is `__main__` in the guard process."""
_POLL_INTERVAL_S = 0.25

logger = logging.getLogger(_MODULE_NAME)


def run_pump(device: Device, ml_min: float, duration_s: float) -> None:
    """Run a pump at `ml_min` for `duration_s`. Raise DeviceError if it stops early or does not confirm its stop.

    A termination signal ends the run, and takes effect only after the pump has been stopped.
    """
    pump = device.driver
    assert isinstance(pump, Pump)
    device_tables = {device.name: device.entry.model_dump(mode="json")}
    with defer_termination() as received_signals, _start_guard_process(device_tables):
        try:
            pump.set_flow(ml_min)
            deadline_s = time.monotonic() + duration_s
            while not received_signals:
                remaining_s = deadline_s - time.monotonic()
                if remaining_s <= 0:
                    break
                time.sleep(min(remaining_s, _POLL_INTERVAL_S))
                pump.read()
                if not pump.is_running():
                    raise DeviceError(f"the pump stopped by itself within duration_s={duration_s:g}")
        finally:
            try:
                pump.stop()
            except Exception:
                if device.link:
                    device.link.close()
                _stop_at_port(device_tables, should_log=bool(received_signals))


def _stop_at_port(device_tables: dict[str, Any], should_log: bool) -> None:
    """Stop the pump over a new connection. Set `should_log` if the DeviceError will not reach the user."""
    try:
        check_stop_errors(stop_pumps(device_tables))
    except DeviceError as error:
        if should_log:
            logger.error("%s", error)
        raise


@contextlib.contextmanager
def _start_guard_process(device_tables: dict[str, Any]) -> Iterator[None]:
    """Run a process that stops the pump when its stdin closes, as it does after SIGKILL or a crash of this process."""
    command = [sys.executable, "-P", "-m", _MODULE_NAME, json.dumps(device_tables)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guard_process:
        try:
            yield
        finally:
            guard_process.kill()


def _run_guard(device_tables_json: str) -> None:
    configure_logging()
    with defer_termination(), contextlib.suppress(DeviceError):
        sys.stdin.read()
        _stop_at_port(json.loads(device_tables_json), should_log=True)


if __name__ == "__main__":
    _run_guard(sys.argv[1])
