"""Fixtures for the tests of the melt-line drivers."""

import contextlib

import pytest

from meltline_core.settings.line import DeviceSettings
from meltline_drivers.line.registry import create_devices
from meltline_simulators.emulators.transport import PtyEmulatorTransport, TcpEmulatorTransport


@pytest.fixture
def connect_driver(tmp_path):
    """Provide a function that serves an emulator, connects a driver to it, and returns the driver and the transport."""
    with contextlib.ExitStack() as stack:

        def connect_driver(driver_name, emulator, use_tcp=False, **options):
            transport = TcpEmulatorTransport(emulator) if use_tcp else PtyEmulatorTransport(emulator, tmp_path / "port")
            stack.enter_context(transport)
            settings = DeviceSettings(driver=driver_name, port=transport.port, **options)
            device = create_devices({"device": settings})["device"]
            stack.callback(device.link.close)
            device.driver.connect()
            return device.driver, transport

        yield connect_driver
