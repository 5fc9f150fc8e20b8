"""Test the emulators with third-party client libraries that were written for the real devices."""

import time
from types import SimpleNamespace

import nesp_lib
import pytest
import serial
from sensirion_shdlc_driver import ShdlcConnection, ShdlcSerialPort
from sensirion_shdlc_driver.errors import ShdlcUnknownCommandError
from sensirion_uart_scc1.drivers.scc1_sf06 import Scc1Sf06
from sensirion_uart_scc1.drivers.slf_common import SlfProductName, get_flow_unit_label
from sensirion_uart_scc1.scc1_shdlc_device import Scc1ShdlcDevice
from vicivalve import VICI

from meltline_simulators.emulators.new_era import Ne1000Emulator
from meltline_simulators.emulators.sensirion import Scc1Emulator
from meltline_simulators.emulators.transport import PtyEmulatorTransport
from meltline_simulators.emulators.vici import ViciEmulator


@pytest.fixture
def ne1000(tmp_path, monkeypatch):
    """Yield the emulator, a port connected to it, and its clock, whose `now_s` the test sets."""
    # nesp-lib reads without a timeout, so a missing reply would hang the test.
    serial_class = serial.Serial
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(serial, "Serial", lambda **options: serial_class(timeout=2, **options))
    emulator = Ne1000Emulator(clock=lambda: clock.now_s)
    with PtyEmulatorTransport(emulator, tmp_path / "pump") as transport, nesp_lib.Port(transport.port, 19200) as port:
        yield emulator, port, clock


@pytest.mark.parametrize("timeout_s", [0, 200])
def test_nesp_lib_withdraws_a_volume(ne1000, timeout_s):
    emulator, port, clock = ne1000
    pump = nesp_lib.Pump(port, model_number=1000, safe_mode_timeout_s=timeout_s)
    try:
        assert (pump.firmware_version, pump.safe_mode_timeout_s) == ((3, 923), timeout_s)
        pump.syringe_diameter_mm = 4.699
        pump.pumping_volume_ml = 0.5
        pump.pumping_rate_ml_per_min = 0.25
        pump.pumping_direction = nesp_lib.PumpingDirection.WITHDRAW
        assert (pump.syringe_diameter_mm, pump.pumping_volume_ml, pump.pumping_rate_ml_per_min) == (4.699, 0.5, 0.25)
        with pytest.raises(ValueError, match="Pumping rate invalid"):
            pump.pumping_rate_ml_per_min = 5.0
        pump.run(wait_while_running=False)
        assert (pump.status, emulator.get_flow_ml_min()) == (nesp_lib.Status.WITHDRAWING, -0.25)
        clock.now_s = 150
        assert (pump.running, pump.volume_withdrawn_ml, pump.volume_infused_ml) == (False, 0.5, 0)
    finally:
        # Ends the client's heartbeat thread.
        pump.safe_mode_timeout_s = 0


def test_nesp_lib_raises_timeout_alarm_after_missed_heartbeat(ne1000):
    emulator, port, clock = ne1000
    pump = nesp_lib.Pump(port, safe_mode_timeout_s=200)
    try:
        pump.run(wait_while_running=False)
        clock.now_s = 201
        assert emulator.get_flow_ml_min() == 0
        with pytest.raises(nesp_lib.StatusAlarmException) as raised:
            pump.wait_while_running()
        assert raised.value.alarm_status == nesp_lib.AlarmStatus.TIMEOUT
        # The alarm is sent twice, unsolicited and as the reply, and the client has read only one.
        assert port._receive(10)[2:7] == b"00A?T"
    finally:
        pump.safe_mode_timeout_s = 0


def test_vicivalve_switches_two_positions(tmp_path):
    emulator = ViciEmulator(switch_s=0.01)
    with PtyEmulatorTransport(emulator, tmp_path / "valve") as transport, serial.Serial(transport.port) as port:
        valve = VICI(port)
        assert valve.switch_valve("B")
        assert valve.current_position() == emulator.position == "B"
        assert [valve.toggle(), valve.toggle()] == ["A", "B"]
        assert valve.learn()
        assert valve.home()


def test_vicivalve_selects_one_of_ten_positions(tmp_path):
    emulator = ViciEmulator(10, switch_s=0.01)
    with PtyEmulatorTransport(emulator, tmp_path / "valve") as transport, serial.Serial(transport.port) as port:
        valve = VICI(port, positions=10)
        assert valve.switch_valve(4)
        assert (valve.current_position(), emulator.position) == (4, "4")
        assert valve.move_counterclockwise_to_position(10)
        assert valve.current_position() == 10


def test_sensirion_driver_reads_sf06_measurements(tmp_path):
    # The flow's two bytes, 11 7E, both need stuffing.
    emulator = Scc1Emulator("sf06", lambda: 0x117E / 500, has_air=lambda: True)
    with (
        PtyEmulatorTransport(emulator, tmp_path / "meter") as transport,
        ShdlcSerialPort(transport.port, 115200, 2) as port,
    ):
        cable = Scc1ShdlcDevice(ShdlcConnection(port))
        cable.set_sensor_type(3)
        sensor = Scc1Sf06(cable)
        scale, unit = sensor.get_flow_unit_and_scale()
        assert (scale, get_flow_unit_label(unit)) == (500, "ml/min")
        assert SlfProductName.from_product_id(sensor.product_id) == "SLF3S_1300"
        assert sensor.get_last_measurement() is None
        sensor.start_continuous_measurement(0x13)
        time.sleep(0.05)
        assert sensor.get_continuous_measurement_status() == 0x13
        assert sensor.get_last_measurement() == (0x117E, 4000, 1)
        _, lost_bytes, samples = sensor.read_extended_buffer()
        assert (lost_bytes, set(samples)) == (0, {(0x117E, 4000, 1)})
        sensor.stop_continuous_measurement()
        assert sensor.get_last_measurement() is None
        with pytest.raises(ShdlcUnknownCommandError):
            cable.transceive(0x7E, [])
