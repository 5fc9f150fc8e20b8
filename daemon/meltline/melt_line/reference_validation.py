"""Checks that each device, channel and class that a melt line's settings refer to exists and is of the right kind.

A channel is a series of readings, named `device.quantity`. In the settings, `[hold]` regulates pumps by flow meters,
`[tubes]` gives the flow path to each detector, and `[catch]` configures the fraction collector.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from meltline.melt_line.settings_errors import SettingsErrorCollector
from meltline_core.settings.line import CAMERA_DETECTOR
from meltline_drivers.line.device import Valve
from meltline_drivers.line.registry import Device
from meltline_results.run_config import RunConfig


def validate_references(
    run_config: RunConfig, devices: Mapping[str, Device], error_collector: SettingsErrorCollector
) -> None:
    """Report each invalid reference in the line settings of `run_config` to `error_collector`."""
    validator = _ReferenceValidator(run_config, devices, error_collector)
    validator.check_device_names()
    validator.check_states()
    validator.check_flow_regulation()
    validator.check_tubes()
    validator.check_fraction_collector()
    validator.check_required_flow_paths()


class _ReferenceValidator:
    def __init__(
        self, run_config: RunConfig, devices: Mapping[str, Device], error_collector: SettingsErrorCollector
    ) -> None:
        assert run_config.line
        self._settings = run_config.line.settings
        self._error_collector = error_collector
        self._device_names = list(devices)
        self._pump_names = run_config.line.pumps
        self._valve_names = [name for name, device in devices.items() if isinstance(device.driver, Valve)]
        self._naming = replace(
            run_config.naming, classes=run_config.class_names[1:]
        )  # Index 0 is for unclassified particles.

    def check_device_names(self) -> None:
        if CAMERA_DETECTOR in self._device_names:
            self._error_collector.add_message(
                f"devices.{CAMERA_DETECTOR}: this name is reserved for the FlowCam, which is set under [flowcam]"
            )

    def check_states(self) -> None:
        collector_settings = self._settings.catch
        for state, setup in self._settings.states.items():
            for name in setup.pumps:
                self._check_name(f"states.{state}.pumps", name, self._pump_names, "a pump")
            for name in setup.valves:
                self._check_name(f"states.{state}.valves", name, self._valve_names, "a valve")
                if collector_settings and name == collector_settings.valve:
                    self._error_collector.add_message(f"states.{state}.valves: {name} is reserved for [catch]")

    def check_flow_regulation(self) -> None:
        for pump_name, meter in self._settings.hold.items():
            self._check_name("hold", pump_name, self._pump_names, "a pump")
            self._check_channel(f"hold.{pump_name}", meter)
            if f"{pump_name}.flow_ml_min" in self._settings.flow_channels:
                self._error_collector.add_message(
                    f"tubes: the set point of {pump_name} is regulated under [hold], so take the flow from {meter}"
                )

    def check_tubes(self) -> None:
        for detector, segments in self._settings.tubes.items():
            if detector != CAMERA_DETECTOR:
                self._check_channel("tubes", detector)
            flow_channels = (segment.flow_source for segment in segments if isinstance(segment.flow_source, str))
            for channel in dict.fromkeys(flow_channels):
                self._check_channel(f"tubes.{detector}.flow", channel)

    def check_fraction_collector(self) -> None:
        collector_settings = self._settings.catch
        if collector_settings is None:
            return
        self._check_name("catch.valve", collector_settings.valve, self._valve_names, "a valve")
        for trigger in collector_settings.triggers:
            if trigger.channel:
                continue
            if not self._settings.flowcam and not self._error_collector.is_invalid("flowcam"):
                self._error_collector.add_message("catch.triggers: classes and sizes need a [flowcam]")
            elif not self._error_collector.is_invalid("flowcam.model"):
                for name in trigger.classes:
                    valid_names = [*self._naming.classes, *self._naming.classes_by_group]
                    resolved_name = self._naming.find_trigger_name(name) or name
                    self._check_name("catch.triggers.classes", resolved_name, valid_names, "a class of the model")

    def check_required_flow_paths(self) -> None:
        detectors = [CAMERA_DETECTOR] if self._settings.flowcam else []
        if collector_settings := self._settings.catch:
            if collector_settings.valve in self._valve_names:
                detectors.append(collector_settings.valve)
            detectors += [trigger.channel for trigger in collector_settings.triggers if trigger.channel]
        for detector in dict.fromkeys(detectors):
            if self._settings.get_flow_path(detector) is None:
                self._error_collector.add_message(
                    f"tubes.{detector}: missing; list the tube segments from the melt head to '{detector}'"
                )

    def _check_name(self, key: str, name: str, valid_names: Sequence[str], description: str) -> None:
        if name not in valid_names and not self._error_collector.is_invalid(f"devices.{name}"):
            choices = ", ".join(valid_names) or "there is none"
            self._error_collector.add_message(f"{key}: '{name}' is not {description} ({choices})")

    def _check_channel(self, key: str, channel: str) -> None:
        self._check_name(key, channel.partition(".")[0], self._device_names, "a device")
