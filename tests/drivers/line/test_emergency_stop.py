"""Tests of stopping a pump on an RFC 2217 port, and of the emergency stop with a driver that blocks."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest
import serial
from serial.rfc2217 import PortManager

from meltline_core.settings.line import DeviceSettings
from meltline_drivers.line import emergency_stop
from meltline_drivers.line.ismatec import RegloIcc
from meltline_drivers.line.registry import create_devices
from meltline_simulators.emulators.ismatec import IpcEmulator
from meltline_simulators.emulators.transport import PtyEmulatorTransport


@contextlib.contextmanager
def serve_rfc2217(emulator):
    """Yield the URL of a serial server for one client, built on pyserial's protocol implementation."""

    def serve_client(listener):
        with contextlib.suppress(OSError), listener.accept()[0] as client, serial.serial_for_url("loop://") as port:
            manager = PortManager(port, SimpleNamespace(write=client.sendall))
            while chunk := client.recv(4096):
                for reply in emulator.receive_bytes(b"".join(manager.filter(chunk))):
                    client.sendall(b"".join(manager.escape(reply)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_thread = threading.Thread(target=serve_client, args=(listener,), daemon=True)
        server_thread.start()
        yield f"rfc2217://127.0.0.1:{listener.getsockname()[1]}"
        server_thread.join(10)


def test_pump_runs_and_stops_on_rfc2217_port():
    emulator = IpcEmulator()
    with serve_rfc2217(emulator) as url:
        device = create_devices({"pump": DeviceSettings(driver="ismatec-ipc", port=url)})["pump"]
        with contextlib.closing(device.link):
            device.driver.connect()
            device.driver.set_flow(1.5)
            assert abs(emulator.get_flow_ml_min() - 1.5) < 0.02
            device.driver.stop()
    assert emulator.get_flow_ml_min() == 0


@pytest.mark.parametrize("blocking_method_name", ["__init__", "stop"])
def test_blocked_driver_does_not_prevent_stop_of_other_pump(tmp_path, monkeypatch, blocking_method_name):
    unblock_event = threading.Event()
    monkeypatch.setattr(RegloIcc, blocking_method_name, lambda *_: unblock_event.wait(60))
    monkeypatch.setattr(emergency_stop, "_STOP_TIMEOUT_S", 3.0)
    emulator = IpcEmulator()
    with PtyEmulatorTransport(emulator, tmp_path / "port") as transport:
        emulator.receive_bytes(b"1L\r1S00200\r1H\r")  # Run at 20 % of the maximum speed.
        assert emulator.get_flow_ml_min() > 0
        errors = emergency_stop.stop_pumps(
            {
                "blocked": {"driver": "ismatec-icc", "port": "unopened"},
                "pump": {"driver": "ismatec-ipc", "port": transport.port},
            }
        )
        unblock_event.set()
    assert errors == {"blocked": "the driver did not return within 3 s", "pump": None}
    assert emulator.get_flow_ml_min() == 0
