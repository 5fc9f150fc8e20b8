"""Creation of a melt line's devices (pumps, valves, sensors and logs) from their settings.

Built-in and plug-in drivers are both looked up by name in the entry-point group `meltline.drivers`. A `SettingsError`
about one device starts with the offending key, so that the caller can prefix it with `devices.NAME.`.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from meltline_core.errors import SettingsError
from meltline_core.settings.line import DeviceSettings
from meltline_core.validation_errors import list_validation_messages
from meltline_drivers.line.device import Log, Options, Pump, Sensor, SerialOptions, describe_error
from meltline_drivers.line.serial_connection import SerialConnection

_ENTRY_POINT_GROUP = "meltline.drivers"


@dataclass(frozen=True)
class Device:
    """A configured device and its driver. No port is opened until the driver is used."""

    name: str
    poll_interval_s: float
    options: Options
    driver: Sensor | Log
    link: SerialConnection | None
    """None unless the device is on a serial port. Devices on the same port share one connection."""
    entry: DeviceSettings
    """The `[devices.NAME]` table from which the device was created."""


def create_devices(entries: Mapping[str, DeviceSettings]) -> dict[str, Device]:
    """Return the device for each entry, by name. Raise one `SettingsError` that lists the errors of all entries."""
    devices, error_messages = create_valid_devices(entries)
    if error_messages:
        raise SettingsError("; ".join(error_messages))
    return devices


def create_valid_devices(entries: Mapping[str, DeviceSettings]) -> tuple[dict[str, Device], list[str]]:
    """Return the devices whose settings are valid, by name, and a message for each error in the other entries."""
    devices: dict[str, Device] = {}
    links: dict[str, SerialConnection] = {}
    error_messages: list[str] = []
    for name, entry in entries.items():
        table_key = f"devices.{name}"
        try:
            devices[name] = _create_device(name, entry, devices, links)
        except ValidationError as error:
            error_messages += list_validation_messages(error, table_key)
        except SettingsError as error:
            error_messages.append(f"{table_key}.{error}")
        except Exception as error:
            error_messages.append(f"{table_key}.driver: '{entry.driver}' cannot be loaded: {describe_error(error)}")
    return devices, error_messages


def load_driver_class(driver_name: str) -> Any:
    """Import and return the class that is registered as `driver_name`."""
    driver_entry_points = entry_points(group=_ENTRY_POINT_GROUP)
    if driver_name not in driver_entry_points.names:
        driver_names = ", ".join(sorted(driver_entry_points.names))
        raise SettingsError(
            f"driver: unknown driver '{driver_name}'; expected one of {driver_names}", code="unknown_driver"
        )
    return driver_entry_points[driver_name].load()


def create_driver(
    driver_class: Any, options: Options, links: dict[str, SerialConnection]
) -> tuple[Any, SerialConnection | None]:
    """Return an instance of `driver_class` and its serial connection, if it has one.

    `links` holds the connections by `get_port_key`. A connection is reused from it, or else added to it.
    """
    if not isinstance(options, SerialOptions):
        return driver_class(options), None
    link = links.setdefault(get_port_key(options.port), SerialConnection(options.port, options.baud, options.framing))
    return driver_class(options, link), link


def get_port_key(port: str) -> str:
    """Return a canonical name for `port`: a URL unchanged, or a path with its symbolic links resolved."""
    return port if "://" in port else os.path.realpath(port)


def _create_device(
    name: str, entry: DeviceSettings, existing_devices: Mapping[str, Device], links: dict[str, SerialConnection]
) -> Device:
    driver_class = load_driver_class(entry.driver)
    options = driver_class.Options.model_validate(entry.model_extra)
    heartbeat_s = getattr(options, "heartbeat_s", math.inf)
    if 2 * entry.every_s > heartbeat_s:
        raise SettingsError(f"every_s: {entry.every_s:g} s must be at most half of heartbeat_s ({heartbeat_s} s)")
    driver, link = create_driver(driver_class, options, links)
    if hasattr(driver, "set_flow") and not isinstance(driver, Pump):
        raise SettingsError(
            f"driver: '{entry.driver}' has set_flow, so it also needs the methods connect, read, is_running and stop"
        )
    for other_device in existing_devices.values():
        if link and link is other_device.link and not _can_share_port(other_device.options, options):
            raise SettingsError(f"port: {link.port} is in use by {other_device.name}")
    return Device(name, entry.every_s, options, driver, link, entry)


def _can_share_port(first_options: Any, second_options: Any) -> bool:
    """Return whether two devices have the same options class and baud rate, and two distinct bus addresses."""
    bus_addresses = {first_options.place_on_port(), second_options.place_on_port()} - {None}
    return (
        type(first_options) is type(second_options)
        and first_options.baud == second_options.baud
        and len(bus_addresses) == 2
    )
