"""The events that the threads of a melt line's devices send to the control loop.

A channel is one named series of a device's readings. A log device reads them from a file that another program writes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict


class ChannelReadings(NamedTuple):
    """Consecutive readings of one channel, with times on the line's clock."""

    times_s: list[float]
    values: list[float]


class LogCheckpoint(TypedDict, total=False):
    """The state from which a log device resumes after a restart. It is stored in the device journal."""

    bookmark: dict[str, Any]
    """The driver's read position."""
    ahead_s: float | None
    """The log's time minus the line's time."""
    last_s: float
    """The time of the latest row on the line's clock."""


@dataclass(frozen=True)
class ReadingsReceived:
    """A device returned readings."""

    device_name: str
    readings_by_quantity: dict[str, ChannelReadings]


@dataclass(frozen=True)
class DeviceConnected:
    """A device responded for the first time, or after an error."""

    device_name: str
    identity: str
    """The device's description, as its driver's `connect` returns it."""


@dataclass(frozen=True)
class DeviceDisconnected:
    """A device's driver raised an exception or did not return."""

    device_name: str
    error_message: str


@dataclass(frozen=True)
class LogRowSkipped:
    """A log device found a row that it cannot parse."""

    device_name: str
    reason: str


@dataclass(frozen=True)
class LogCheckpointReached:
    """A log device has delivered all rows up to `checkpoint`."""

    device_name: str
    checkpoint: LogCheckpoint


type DeviceEvent = ReadingsReceived | DeviceConnected | DeviceDisconnected | LogRowSkipped | LogCheckpointReached
