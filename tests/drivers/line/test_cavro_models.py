"""Tests of the Cavro driver against the emulator of each pump model."""

import contextlib

import pytest

from meltline_core.errors import SettingsError
from meltline_core.settings.line import DeviceSettings
from meltline_drivers.line.registry import create_devices
from meltline_simulators.emulators.cavro import CavroEmulator
from meltline_simulators.emulators.transport import PtyEmulatorTransport


class ManualClock:
    time_s = 0.0

    def __call__(self):
        return self.time_s


def create_device(port, **options):
    return create_devices({"pump": DeviceSettings(driver="cavro", port=port, syringe_ml=1, **options)})["pump"]


@contextlib.contextmanager
def start_delivery_stroke(directory, ml_min, **options):
    """Yield the driver, the emulator and the clock at the start of the first delivery stroke."""
    clock = ManualClock()
    emulator = CavroEmulator(clock=clock, **options)
    with PtyEmulatorTransport(emulator, directory / "port") as transport:
        device = create_device(transport.port, **options)
        with contextlib.closing(device.link):
            device.driver.connect()
            device.driver.set_flow(ml_min)
            while device.driver.read()["flow_ml_min"] == 0:
                assert clock.time_s < 1000
                clock.time_s += 30
            clock.time_s += 0.3  # The valve turns before the plunger moves.
            yield device.driver, emulator, clock


@pytest.mark.parametrize(("model", "expected_speed"), [("xcalibur", 100), ("c3000", 100), ("c24000", 400)])
def test_model_delivers_full_syringe_at_recorded_flow(tmp_path, model, expected_speed):
    with start_delivery_stroke(tmp_path, 1, model=model) as (driver, emulator, clock):
        assert emulator.receive_bytes(b"/1?2\r") == [b"/0@%d\x03\r\n" % expected_speed]
        clock.time_s += 59
        assert driver.read() == {"flow_ml_min": pytest.approx(1)}
        assert emulator.get_flow_ml_min() == pytest.approx(1)
        clock.time_s += 2
        assert emulator.get_flow_ml_min() == 0


@pytest.mark.parametrize("options", [{}, {"stroke_s_at_speed_1": 6000}])
@pytest.mark.parametrize("model", ["c3000", "c24000"])
def test_c_series_pump_without_model_is_rejected_but_can_be_stopped(tmp_path, model, options):
    with PtyEmulatorTransport(CavroEmulator(model=model), tmp_path / "port") as transport:
        device = create_device(transport.port, **options)
        with contextlib.closing(device.link):
            with pytest.raises(SettingsError, match="set model = 'c3000' or 'c24000'"):
                device.driver.connect()
            device.driver.stop()


def test_xcalibur_does_not_require_model_option(tmp_path):
    with start_delivery_stroke(tmp_path, 1) as (_, emulator, _):
        assert emulator.get_flow_ml_min() == pytest.approx(1)


def test_speed_above_2000_is_applied_although_pump_rejects_it_during_stroke(tmp_path):
    with start_delivery_stroke(tmp_path, 1, model="c24000") as (driver, emulator, _):
        assert emulator.receive_bytes(b"/1V2001R\r") == [b"/0C\x03\r\n"]
        for ml_min in (5, 6, 2):
            driver.set_flow(ml_min)
            assert driver.read() == {"flow_ml_min": pytest.approx(ml_min)}
            assert emulator.get_flow_ml_min() == pytest.approx(ml_min)


def test_stroke_aborted_by_another_process_is_not_restarted(tmp_path):
    with start_delivery_stroke(tmp_path, 1) as (driver, emulator, _):
        emulator.receive_bytes(b"/1T\r")
        assert driver.read() == {"flow_ml_min": 0}
        assert not driver.is_running()
        assert emulator.get_flow_ml_min() == 0


@pytest.mark.parametrize(
    "options", [{"stroke_s_at_speed_1": 3000}, {"increments": 24_000}, {"model": "c24000", "stroke_s_at_speed_1": 6000}]
)
def test_options_that_would_scale_flow_of_known_model_are_rejected(options):
    with pytest.raises(SettingsError, match="model"):
        create_device("unopened", **options)
