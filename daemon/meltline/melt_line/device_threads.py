"""Communicates with a melt line's devices, in one thread per port, so that an unresponsive port blocks no other."""

import threading
import time
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import cast

import numpy as np

from meltline.melt_line.clock import LineClock
from meltline.melt_line.device_events import (
    ChannelReadings,
    DeviceConnected,
    DeviceDisconnected,
    DeviceEvent,
    LogCheckpoint,
    ReadingsReceived,
)
from meltline.melt_line.log_timestamps import LogTimestamper
from meltline_core.errors import DeviceError
from meltline_drivers.line.device import Log, Pump, Sensor, Valve, describe_error, stop_pump
from meltline_drivers.line.registry import Device

_RETRY_INTERVAL_S = 1.0
_LOG_POLL_INTERVAL_S = 0.1
_DRIVER_TIMEOUT_S = 20.0


@dataclass(frozen=True, eq=False)
class DeviceTarget:
    """A set point for a pump or a valve. Targets are compared by identity, so a repeated value is sent again."""

    value: float | str
    """A pump's flow in mL/min, or a valve's position."""
    may_start: bool
    """Whether the target may start a pump that is not running."""


@dataclass(eq=False)
class DeviceHandle:
    """The state of one device, which its thread shares with the control loop."""

    device: Device
    target: DeviceTarget | None = None
    applied_target: DeviceTarget | None = None
    """The latest target that the device has confirmed."""
    is_connected: bool = False
    error: BaseException | None = None
    next_poll_s: float = 0.0
    call_started_s: float | None = None
    """The monotonic time at which its thread entered the driver, or None outside the driver."""
    wake_event: threading.Event = field(default_factory=threading.Event)
    """Shared by all devices on one port."""

    def set_target(self, value: float | str, may_start: bool = True) -> None:
        """Request a flow or a position, without waiting for the device."""
        self.target = DeviceTarget(value, may_start)
        self.wake_event.set()

    def request_reading(self) -> None:
        """Request a reading now, instead of at the end of the poll interval."""
        self.next_poll_s = 0.0
        self.wake_event.set()

    @property
    def pump(self) -> Pump:
        """The driver, for a device that is known to be a pump."""
        return cast(Pump, self.device.driver)

    @property
    def valve(self) -> Valve:
        """The driver, for a device that is known to be a valve."""
        return cast(Valve, self.device.driver)

    @property
    def has_pending_target(self) -> bool:
        """Whether the device has not confirmed the latest target."""
        return self.applied_target is not self.target

    @property
    def is_target_applied(self) -> bool:
        """Whether the device is connected and has confirmed the latest target."""
        return self.is_connected and not self.has_pending_target


class DeviceThreads:
    """Applies each device's target, polls its readings, and reports both through `event_queue`.

    The first action on every pump is a stop.
    """

    def __init__(
        self, devices: dict[str, Device], clock: LineClock, checkpoints: dict[str, LogCheckpoint | None]
    ) -> None:
        self.handles = {name: DeviceHandle(device) for name, device in devices.items()}
        self.pump_handles = {
            name: handle for name, handle in self.handles.items() if isinstance(handle.device.driver, Pump)
        }
        self.event_queue: SimpleQueue[list[DeviceEvent]] = SimpleQueue()
        """Each entry holds the events of one poll, so that readings are stored together with their checkpoint."""
        self._clock = clock
        self._is_closing = False
        self._state_lock = threading.Lock()
        self._log_timestampers = {
            name: LogTimestamper(device, checkpoints.get(name) or {})
            for name, device in devices.items()
            if isinstance(device.driver, Log)
        }
        handles_by_port: dict[object, list[DeviceHandle]] = {}
        for name, handle in self.handles.items():
            handles_by_port.setdefault(handle.device.link or name, []).append(handle)
        for port_handles in handles_by_port.values():
            for handle in port_handles:
                handle.wake_event = port_handles[0].wake_event
        self.request_stop()
        self._threads = [
            threading.Thread(target=self._run_port_thread, args=(port_handles,), daemon=True)
            for port_handles in handles_by_port.values()
        ]
        for thread in self._threads:
            thread.start()

    def request_stop(self) -> None:
        """Set every pump's target to zero, without waiting."""
        for handle in self.pump_handles.values():
            handle.set_target(0.0)

    def report_hung_drivers(self) -> None:
        """Mark as disconnected each device whose driver has not returned, and the devices that share its thread."""
        for hung_handle in self.handles.values():
            started_s = hung_handle.call_started_s
            if started_s is None or time.monotonic() - started_s < _DRIVER_TIMEOUT_S:
                continue
            error = DeviceError(f"the driver of {hung_handle.device.name} has not returned for {_DRIVER_TIMEOUT_S:g} s")
            for handle in self.handles.values():
                if handle.wake_event is hung_handle.wake_event:
                    self._mark_disconnected(handle, error)

    def close(self, timeout_s: float) -> list[str]:
        """Stop every pump and end the threads. Return the pumps that did not confirm within `timeout_s`."""
        self.request_stop()
        self._is_closing = True
        deadline_s = time.monotonic() + timeout_s
        for handle in self.handles.values():
            handle.wake_event.set()
        for thread in self._threads:
            thread.join(max(deadline_s - time.monotonic(), 0))
        return self.unconfirmed_pumps

    @property
    def unconfirmed_pumps(self) -> list[str]:
        """The names of the pumps that have not confirmed their latest target."""
        return [name for name, handle in self.pump_handles.items() if handle.has_pending_target]

    def _run_port_thread(self, handles: list[DeviceHandle]) -> None:
        wake_event = handles[0].wake_event
        while True:
            is_last_pass = self._is_closing
            wake_event.clear()
            for handle in handles:
                if _should_poll(handle, is_last_pass):
                    self._poll_device(handle)
            if is_last_pass:
                break
            wake_event.wait(min(handle.next_poll_s for handle in handles) - time.monotonic())
        if link := handles[0].device.link:
            link.close()

    def _poll_device(self, handle: DeviceHandle) -> None:
        name = handle.device.name
        log_timestamper = self._log_timestampers.get(name)
        interval_s = handle.device.poll_interval_s / self._clock.speed
        if log_timestamper:
            interval_s = min(interval_s, _LOG_POLL_INTERVAL_S)
        handle.next_poll_s = time.monotonic() + interval_s
        handle.call_started_s = time.monotonic()
        try:
            if log_timestamper:
                identity = "log file"
                events = log_timestamper.poll_log(self._clock)
            else:
                identity, events = self._apply_target_and_read(handle)
        except (
            Exception,
            SystemExit,
        ) as error:  # A plug-in driver may raise anything, and must affect no other device.
            handle.call_started_s = None
            if handle.device.link:
                handle.device.link.close()
            self._mark_disconnected(handle, error)
            handle.next_poll_s = time.monotonic() + _RETRY_INTERVAL_S
        else:
            handle.call_started_s = None
            with self._state_lock:
                if not handle.is_connected:
                    events = [DeviceConnected(name, identity or name), *events]
                self.event_queue.put(events)
                handle.is_connected = True
                handle.error = None

    def _mark_disconnected(self, handle: DeviceHandle, error: BaseException) -> None:
        with self._state_lock:
            if handle.error is None:
                self.event_queue.put([DeviceDisconnected(handle.device.name, describe_error(error))])
            handle.is_connected = False
            handle.error = error

    def _apply_target_and_read(self, handle: DeviceHandle) -> tuple[str, list[DeviceEvent]]:
        """Send any pending target, and read the device.

        Return the device's identity, which is empty if it was already connected, and its readings.
        """
        driver = cast(Sensor, handle.device.driver)
        target = handle.target  # The control loop may replace `handle.target` during this call.
        # A stop precedes `connect`, so that it reaches a pump whose `connect` fails.
        if target and target.value == 0 and (target is not handle.applied_target or not handle.is_connected):
            stop_pump(handle.pump)
            handle.applied_target = target
        identity = "" if handle.is_connected else driver.connect()
        if target and target is not handle.applied_target:
            if isinstance(target.value, str):
                handle.valve.move(target.value)
            # After a reconnect, apply the flow only if the pump is already running. A pending target must not start it.
            elif (target.may_start and handle.is_connected) or (driver.read() and handle.pump.is_running()):
                handle.pump.set_flow(target.value)
        read_start_s = self._clock()
        values = driver.read()
        time_s = (read_start_s + self._clock()) / 2
        handle.applied_target = target
        readings = {
            quantity: ChannelReadings([time_s], [float(value)])
            for quantity, value in values.items()
            if np.isfinite(value)
        }
        return identity, [ReadingsReceived(handle.device.name, readings)]


def _should_poll(handle: DeviceHandle, is_last_pass: bool) -> bool:
    """Return whether to poll now. A disconnected device waits for its retry time, except for its final target."""
    if time.monotonic() >= handle.next_poll_s:
        return True
    if is_last_pass:
        return handle.has_pending_target or handle.is_connected
    return handle.has_pending_target and handle.is_connected
