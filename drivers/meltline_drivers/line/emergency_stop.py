"""An emergency stop that sends each pump's stop command directly to its port.

It needs no running melt line process, and tolerates settings that are partly invalid. Because a plug-in driver may call
`sys.exit`, `SystemExit` is caught like any other exception.
"""

import difflib
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from meltline_core.errors import DeviceError, PortInUseError, SettingsError
from meltline_core.settings.line import DeviceSettings
from meltline_drivers.line.device import Pump, describe_error, stop_pump
from meltline_drivers.line.registry import create_driver, get_port_key, load_driver_class
from meltline_drivers.line.serial_connection import SerialConnection

_STOP_TIMEOUT_S = 10.0
_PORT_LOCK_TIMEOUT_S = 1.0
_PORT_LOCK_POLL_INTERVAL_S = 0.05
_ADDRESS_KEYS = ("address", "channel", "switch")
_MIN_ADDRESS_KEY_SIMILARITY = 0.7

type StopErrors = dict[str, str | None]
"""For each pump, why its stop is unconfirmed, or None if it has stopped."""


@dataclass(frozen=True)
class _DeviceDefinition:
    """A device whose driver class is loaded, but not yet instantiated."""

    name: str
    driver_class: Any
    table: dict[str, Any]

    @property
    def has_pump_class(self) -> bool:
        return hasattr(self.driver_class, "set_flow")


@dataclass(frozen=True)
class _StopTarget:
    name: str
    pump: Pump
    link: SerialConnection | None
    invalid_address_key: str | None
    """A key that was ignored as invalid and resembles one of `_ADDRESS_KEYS`, so the wrong pump may be addressed."""


def stop_pumps(device_tables: Mapping[str, Any]) -> StopErrors:
    """Try to stop every pump in the unvalidated `[devices]` tables, with one thread for each port.

    Never raise, and wait at most `_STOP_TIMEOUT_S` for the drivers. A device whose driver cannot be loaded is reported
    as a pump that did not stop.
    """
    errors: StopErrors = {}
    definitions_by_port: dict[str, list[_DeviceDefinition]] = {}
    for name, table in device_tables.items():
        try:
            definition = _DeviceDefinition(name, _load_driver_from_table(table), table)
            port_key = get_port_key(table["port"]) if isinstance(table.get("port"), str) else name
        except (Exception, SystemExit) as error:
            errors[name] = describe_error(error)
            continue
        definitions_by_port.setdefault(port_key, []).append(definition)
        if definition.has_pump_class:
            _mark_unconfirmed(name, errors)

    threads = [
        threading.Thread(target=_stop_pumps_on_port, args=(definitions, errors), daemon=True)
        for definitions in definitions_by_port.values()
    ]
    for thread in threads:
        thread.start()
    deadline_s = time.monotonic() + _STOP_TIMEOUT_S
    for thread in threads:
        thread.join(max(deadline_s - time.monotonic(), 0))
    # Return a copy, because a thread that has timed out may still write to `errors`.
    return {name: errors[name] for name in device_tables if name in errors}


def check_stop_errors(errors: StopErrors) -> None:
    """Raise a `DeviceError` that names every pump whose stop is unconfirmed, if there is one."""
    messages = [f"{name} may still be running ({error})" for name, error in errors.items() if error]
    if messages:
        raise DeviceError("; ".join(messages), code="pump_not_stopped")


def _mark_unconfirmed(name: str, errors: StopErrors) -> None:
    """Record the error that remains if the pump's thread never returns a result."""
    errors[name] = f"the driver did not return within {_STOP_TIMEOUT_S:g} s"


def _stop_pumps_on_port(definitions: list[_DeviceDefinition], errors: StopErrors) -> None:
    """Stop the pumps among `definitions`, and record each result in `errors`.

    The drivers are instantiated in this thread too, because a plug-in's constructor may block on its device.
    """
    failed_targets = []
    for definition in definitions:
        try:
            target = _create_target(definition)
        except (Exception, SystemExit) as error:
            if definition.has_pump_class:
                errors[definition.name] = describe_error(error)
            continue
        if target is None:
            continue
        _mark_unconfirmed(target.name, errors)
        errors[target.name] = _stop_target(target)
        if errors[target.name]:
            failed_targets.append(target)
    # Retry once: a pump may reply to the first attempt with a stored alarm, or another process may have read the reply.
    for target in failed_targets:
        errors[target.name] = _stop_target(target)


def _load_driver_from_table(table: Any) -> Any:
    if not isinstance(table, dict) or not isinstance(table.get("driver"), str):
        raise SettingsError("the device's settings cannot be parsed, or name no driver")
    return load_driver_class(table["driver"])


def _create_target(definition: _DeviceDefinition) -> _StopTarget | None:
    """Instantiate the driver, and return None unless it is a pump.

    As in a running melt line, the instance decides that, and not its class.
    """
    option_values = {key: value for key, value in definition.table.items() if key not in DeviceSettings.model_fields}
    options, invalid_keys = _create_options(definition.driver_class.Options, option_values)
    if "port" in invalid_keys:
        raise SettingsError("the device's settings have no valid port")
    driver, link = create_driver(definition.driver_class, options, {})
    if not hasattr(driver, "set_flow"):
        return None
    return _StopTarget(definition.name, driver, link, _find_address_key(invalid_keys))


def _find_address_key(keys: list[str]) -> str | None:
    """Return the first of `keys` that is one of `_ADDRESS_KEYS` or a likely misspelling of one."""
    for key in keys:
        if difflib.get_close_matches(key.lower(), _ADDRESS_KEYS, cutoff=_MIN_ADDRESS_KEY_SIMILARITY):
            return key
    return None


def _create_options(options_class: Any, values: dict[str, Any]) -> tuple[Any, list[str]]:
    """Return the options without their invalid or missing keys, and those keys.

    Incomplete options are sufficient, because a stop needs only the port and the address.
    """
    invalid_keys: list[str] = []
    while True:
        try:
            return options_class.model_validate(values), invalid_keys
        except ValidationError as error:
            rejected_keys = [str(details["loc"][0]) for details in error.errors() if details["loc"]]
        invalid_keys += rejected_keys
        if values.keys().isdisjoint(rejected_keys):  # Removing keys cannot resolve the remaining errors.
            return options_class.model_construct(**values), invalid_keys
        values = {key: value for key, value in values.items() if key not in rejected_keys}


def _stop_target(target: _StopTarget) -> str | None:
    """Stop one pump and close its port. Return why the stop is unconfirmed, or None if it is confirmed."""
    try:
        _send_stop(target)
    except (Exception, SystemExit) as error:
        return describe_error(error)
    finally:
        if target.link:
            target.link.close()
    if target.invalid_address_key:
        return f"the key '{target.invalid_address_key}' is invalid, so only the default address was stopped"
    return None


def _send_stop(target: _StopTarget) -> None:
    """Stop the pump. If its port stays locked for `_PORT_LOCK_TIMEOUT_S`, open the port without the lock."""
    deadline_s = time.monotonic() + _PORT_LOCK_TIMEOUT_S
    while True:
        try:
            stop_pump(target.pump)
            return
        except PortInUseError:
            # A concurrent stop releases the lock promptly. A hung process never does.
            if target.link is None or not target.link.is_exclusive:
                raise
            target.link.is_exclusive = time.monotonic() < deadline_s
            time.sleep(_PORT_LOCK_POLL_INTERVAL_S)
