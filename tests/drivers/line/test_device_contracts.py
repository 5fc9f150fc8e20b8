"""One contract for each kind of device, run against each driver's emulator on a pseudo-terminal."""

import contextlib
import time
from types import SimpleNamespace

import pytest
import serial

from meltline_core.errors import DeviceError, PortInUseError, SettingsError
from meltline_core.settings.line import DeviceSettings
from meltline_drivers.line.device import Pump, Valve
from meltline_drivers.line.registry import create_devices
from meltline_simulators.emulators.cavro import CavroEmulator
from meltline_simulators.emulators.dimetix import DimetixEmulator
from meltline_simulators.emulators.ismatec import RegloIccEmulator
from meltline_simulators.emulators.new_era import Ne1000Emulator
from meltline_simulators.emulators.qsb import QsbEmulator
from meltline_simulators.emulators.transport import PtyEmulatorTransport
from meltline_simulators.emulators.vici import ViciEmulator
from tests.helpers.emulated_devices import PUMP_CASES, SENSOR_CASES, read_accelerated_clock
from tests.helpers.polling import wait_until

REPLY_FAULTS = ["split", "late", "garbled", "missing"]
VALVE_EMULATOR_OPTIONS = [
    {},
    {"long_replies": True},
    {"position_count": 10},
    {"position_count": 10, "long_replies": True},
    {"device_id": "3"},
]


def connect_pump(connect_driver, driver_name):
    case = PUMP_CASES[driver_name]
    return connect_driver(driver_name, case.create_emulator(), **case.options)


@pytest.fixture(params=PUMP_CASES)
def connected_pump(request, connect_driver):
    return connect_pump(connect_driver, request.param)


def wait_for_flow(driver, transport, expected_ml_min):
    """Wait until the driver reports `expected_ml_min` and the emulator delivers the reported flow."""

    def has_expected_flow():
        reported_ml_min = driver.read()["flow_ml_min"]
        if reported_ml_min != pytest.approx(expected_ml_min, rel=0.02):
            return False
        return transport.emulator.get_flow_ml_min() == pytest.approx(reported_ml_min)

    wait_until(has_expected_flow, timeout_s=10)


def test_pump_starts_changes_flow_and_stops(connected_pump):
    driver, transport = connected_pump
    assert isinstance(driver, Pump)
    assert not isinstance(driver, Valve)
    wait_for_flow(driver, transport, 0)
    assert not driver.is_running()
    for ml_min in (1.7, 0.5, 0, 2.0):
        driver.set_flow(ml_min)
        wait_for_flow(driver, transport, ml_min)
        assert driver.is_running() == (ml_min > 0)
    driver.stop()
    assert transport.emulator.get_flow_ml_min() == 0


def test_flow_out_of_range_is_rejected_before_any_request(connected_pump):
    driver, transport = connected_pump
    initial_received_bytes = transport.received_bytes
    for ml_min in (1000, 1e-7, -1, float("nan")):
        with pytest.raises(SettingsError, match="outside the pump's range"):
            driver.set_flow(ml_min)
    assert transport.received_bytes == initial_received_bytes


@pytest.mark.parametrize("fault", REPLY_FAULTS)
def test_pump_recovers_from_faulty_reply(connected_pump, fault):
    driver, transport = connected_pump
    transport.inject_fault(fault, skip_count=1)
    driver.set_flow(1.7)
    wait_for_flow(driver, transport, 1.7)
    transport.inject_fault(fault)
    driver.stop()
    wait_for_flow(driver, transport, 0)


def test_unresponsive_or_disconnected_pump_raises_error_and_recovers(connected_pump):
    driver, transport = connected_pump
    transport.inject_fault("missing", reply_count=3)
    with pytest.raises(DeviceError, match="no reply"):
        driver.read()
    driver.set_flow(1.7)
    transport.disconnect_cable()
    with pytest.raises(DeviceError):
        driver.read()
    transport.connect_cable()
    driver.stop()
    assert transport.emulator.get_flow_ml_min() == 0


@pytest.mark.parametrize("driver_name", ["ismatec-icc", "ismatec-ipc", "ne1000"])
def test_stop_at_keypad_is_detected(connect_driver, driver_name):
    driver, transport = connect_pump(connect_driver, driver_name)
    driver.set_flow(1)
    transport.emulator.press_stop()
    assert driver.read() == {"flow_ml_min": 0}
    assert not driver.is_running()


@pytest.mark.parametrize(
    ("driver_name", "fault_method_name", "expected_message"),
    [
        ("ismatec-ipc", "simulate_overload", "overload"),
        ("ne1000", "simulate_stall", "stalled"),
        ("cavro", "simulate_overload", "overloaded"),
    ],
)
def test_error_names_fault_that_pump_reports(connect_driver, driver_name, fault_method_name, expected_message):
    driver, transport = connect_pump(connect_driver, driver_name)
    driver.set_flow(1.7)
    wait_for_flow(driver, transport, 1.7)
    getattr(transport.emulator, fault_method_name)()
    with pytest.raises(DeviceError, match=expected_message):
        driver.read()


def test_ne1000_stops_itself_without_heartbeat(connect_driver):
    emulator = Ne1000Emulator(clock=lambda: 4 * time.monotonic())
    driver, _ = connect_driver("ne1000", emulator, bore_mm=4.699, direction="withdraw")
    driver.set_flow(0.02)
    assert emulator.get_flow_ml_min() == pytest.approx(-0.02)
    wait_until(lambda: emulator.get_flow_ml_min() == 0, timeout_s=5)
    assert driver.read() == {"flow_ml_min": 0}


def test_cavro_reports_zero_flow_while_refilling(connect_driver):
    driver, _ = connect_driver("cavro", CavroEmulator(clock=read_accelerated_clock), syringe_ml=1)

    def wait_for_reported_flow(expected_ml_min):
        wait_until(lambda: driver.read()["flow_ml_min"] == pytest.approx(expected_ml_min), timeout_s=10)

    driver.set_flow(5)
    for ml_min in (5, 0, 5):
        wait_for_reported_flow(ml_min)
        assert driver.is_running()


def test_distinct_channels_of_one_pump_share_port(tmp_path):
    emulator = RegloIccEmulator()
    with PtyEmulatorTransport(emulator, tmp_path / "port") as transport:
        entries = {
            "first": DeviceSettings(driver="ismatec-icc", port=transport.port, channel=1),
            "second": DeviceSettings(driver="ismatec-icc", port=transport.port, channel=3),
        }
        first_device, second_device = create_devices(entries).values()
        with contextlib.closing(first_device.link):
            for device, ml_min in ((first_device, 1.7), (second_device, 0.02)):
                device.driver.connect()
                device.driver.set_flow(ml_min)
            first_device.driver.stop()
        assert [emulator.get_flow_ml_min(channel) for channel in (1, 2, 3)] == [0, 0, pytest.approx(0.02)]
        with pytest.raises(SettingsError, match="is in use by first"):
            create_devices(entries | {"second": entries["first"]})


def test_wrong_pump_model_is_rejected(connect_driver):
    with pytest.raises(DeviceError, match=r"REGLO ICC.*expected IPC"):
        connect_driver("ismatec-ipc", RegloIccEmulator())


def test_locked_port_raises_port_in_use_error(tmp_path):
    with (
        PtyEmulatorTransport(ViciEmulator(), tmp_path / "port") as transport,
        serial.Serial(transport.port, exclusive=True),
    ):
        device = create_devices({"valve": DeviceSettings(driver="vici", port=transport.port)})["valve"]
        with pytest.raises(PortInUseError, match="in use by another program"):
            device.driver.connect()


@pytest.mark.parametrize("emulator_options", VALVE_EMULATOR_OPTIONS, ids=str)
def test_valve_moves_and_reports_position_despite_faulty_replies(connect_driver, emulator_options):
    emulator = ViciEmulator(**emulator_options)
    driver, transport = connect_driver("vici", emulator, id=emulator_options.get("device_id", ""))
    position_count = emulator_options.get("position_count", 2)
    assert isinstance(driver, Valve)
    assert len(driver.positions) == position_count
    last_index = position_count - 1
    for fault, position_index in zip(REPLY_FAULTS, (last_index, 0, last_index, 0), strict=True):
        transport.inject_fault(fault)
        driver.move(driver.positions[position_index])
        assert emulator.position == driver.positions[position_index]
        assert driver.read() == {"port": position_index + 1}
    with pytest.raises(SettingsError, match="invalid valve position '11'"):
        driver.move("11")


def test_jammed_valve_raises_error(connect_driver):
    driver, transport = connect_driver("vici", ViciEmulator())
    transport.emulator.simulate_jam()
    with pytest.raises(DeviceError, match="sent to B, but is at A"):
        driver.move("B")


def list_sensor_faults(driver_name, use_tcp):
    if use_tcp:
        return ["split"]
    if driver_name == "dimetix":  # The other faults would each wait for the 5 s measurement timeout.
        return ["split", "late"]
    return REPLY_FAULTS


@pytest.mark.parametrize("use_tcp", [False, True], ids=["pty", "tcp"])
@pytest.mark.parametrize("case", SENSOR_CASES, ids=lambda case: case.driver_name)
def test_sensor_reads_correct_value_despite_faulty_replies_and_after_reconnect(connect_driver, case, use_tcp):
    driver, transport = connect_driver(case.driver_name, case.create_emulator(), use_tcp, **case.options)
    time.sleep(0.02)  # A flow meter needs one measurement interval before its first reading.
    for fault in list_sensor_faults(case.driver_name, use_tcp):
        transport.inject_fault(fault)
        assert driver.read()[case.channel] == pytest.approx(case.expected_value)
    transport.disconnect_cable()
    with pytest.raises(DeviceError):
        driver.read()
    transport.connect_cable()
    driver.connect()
    assert wait_until(driver.read)[case.channel] == pytest.approx(case.expected_value)


def test_obstructed_laser_returns_no_reading(connect_driver):
    driver, _ = connect_driver("dimetix", DimetixEmulator(lambda: None))
    assert driver.read() == {}


def test_encoder_reports_large_and_negative_counts_and_detects_power_loss(connect_driver):
    encoder = SimpleNamespace(count=0)
    driver, transport = connect_driver("qsb", QsbEmulator(lambda: encoder.count))
    for count in (28_241, -3):  # With its factory settings, the QSB would count modulo 500.
        encoder.count = count
        assert driver.read() == {"position_counts": count}
    transport.emulator.simulate_power_cycle()
    with pytest.raises(DeviceError, match="lost power"):
        driver.read()
