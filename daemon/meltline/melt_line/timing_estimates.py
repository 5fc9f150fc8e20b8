"""Predicts a melt line's transport delays for the self-test, and whether a layer can be collected in time.

A transport delay is the time that water takes from the melt head, where the ice melts, to a detector or a valve. A
layer is a rise in particles or readings, such as from tephra, which a trigger detects and a valve diverts into a vial.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from meltline_calibration.transport_delay import compute_transport_delay_s
from meltline_core.errors import MeltlineError
from meltline_core.schema.calibrations import DelayCalibration, index_calibrations_by_subject
from meltline_core.settings.line import (
    CAMERA_DETECTOR,
    FractionCollectorSettings,
    LineSettings,
    StateSettings,
    TriggerSettings,
    resolve_flow_channel,
)
from meltline_drivers.flowcam.reader import ListReader
from meltline_drivers.flowcam.rows import ListRows
from meltline_results.run_config import RunConfig

_PIPELINE_LATENCY_S = 1.0
_MAX_LIST_BLOCKS = 20


def predict_sample_flows(settings: LineSettings) -> dict[str, float]:
    """Return the flow in mL/min that the state `sample` sets, by the channel of each pump or of its meter."""
    pump_flows_ml_min = settings.states.get("sample", StateSettings()).pumps
    return {resolve_flow_channel(settings.hold.get(name, name)): ml_min for name, ml_min in pump_flows_ml_min.items()}


def describe_delay(
    settings: LineSettings, detector: str, flows_ml_min: Mapping[str, float], speed_mm_min: float
) -> str:
    """Return a line of text with the delay from the melt head to `detector`, in seconds and in mm of ice."""
    delay_s = _compute_delay_s(settings, detector, flows_ml_min)
    if not np.isfinite(delay_s):
        return f"delay to {detector}: unknown, because a flow in its tubes is currently zero"
    return f"delay to {detector}: {delay_s:.0f} s, or {delay_s * speed_mm_min / 60:.0f} mm of ice"


def check_collection_timing(
    run_config: RunConfig, trigger: TriggerSettings, flows_ml_min: Mapping[str, float], speed_mm_min: float
) -> tuple[bool, str]:
    """Return whether `trigger` can fire before its water reaches the valve, and a description of its limits."""
    assert run_config.line and run_config.line.settings.catch
    settings = run_config.line.settings
    collector_settings = run_config.line.settings.catch
    available_s = (
        _compute_delay_s(settings, collector_settings.valve, flows_ml_min)
        - _compute_delay_s(settings, trigger.channel or CAMERA_DETECTOR, flows_ml_min)
        - trigger.window_s
        - collector_settings.margin_s
        - collector_settings.switch_s
        - _PIPELINE_LATENCY_S
    )
    if not np.isfinite(available_s):
        return True, f"catching {trigger.name}: the time to decide is unknown, because a delay is unknown"
    description = f"catching {trigger.name}: {available_s:.0f} s are left to decide"
    if trigger.classes:
        if collage_latency_s := _measure_collage_latency_s(settings):
            available_s -= collage_latency_s
            description += f", and the latest run's collages took up to {collage_latency_s:.0f} s"
        else:
            description += ", if collages come in time"
    description += "; " + _describe_smallest_layer(run_config, collector_settings, trigger, speed_mm_min)
    if available_s <= 0:
        return False, description + "; lengthen the tube to the valve"
    return True, description


def _describe_smallest_layer(
    run_config: RunConfig, collector_settings: FractionCollectorSettings, trigger: TriggerSettings, speed_mm_min: float
) -> str:
    delay_calibrations = index_calibrations_by_subject(run_config.calibrations, DelayCalibration).values()
    rise_time_s = max((calibration.rise_s for calibration in delay_calibrations), default=0)
    # A channel is tested by its window's median. For particles, a single frame with enough of them suffices.
    detection_s = trigger.window_s / 2 if trigger.channel else 0
    min_duration_s = max(detection_s, 2 * collector_settings.switch_s, rise_time_s)
    layer_mm = min_duration_s * speed_mm_min / 60
    vial_mm = (min_duration_s + 2 * collector_settings.margin_s) * speed_mm_min / 60
    description = f"the smallest layer is {layer_mm:.1f} mm, in a vial of {vial_mm:.0f} mm of ice"
    if not trigger.channel:
        window_fraction = trigger.window_s / (trigger.window_s + trigger.background_s)
        min_particle_count = np.ceil(np.log(trigger.chance) / np.log(window_fraction))
        description += f", and must show {min_particle_count:.0f} particles even in clean ice"
    return description


def _compute_delay_s(settings: LineSettings, detector: str, flows_ml_min: Mapping[str, float]) -> float:
    """Return the delay from the melt head to `detector` at constant flows. It is infinite if one of them is zero."""
    flow_path = []
    for segment in settings.get_flow_path(detector) or ():
        source = segment.flow_source
        flow_ml_min = flows_ml_min.get(source, 0) if isinstance(source, str) else source
        flow_path.append((segment.effective_volume_ml, max(flow_ml_min, 0)))
    return compute_transport_delay_s(0, flow_path)


def _measure_collage_latency_s(settings: LineSettings) -> float | None:
    """Return the longest time from a collage's first particle to its last, or None if it cannot be measured.

    A collage is a FlowCam image file with many particles. The times come from the first rows of the newest `.lst` file.
    """
    if not (settings.flowcam and settings.flowcam.folder):
        return None
    with contextlib.suppress(OSError, MeltlineError, ValueError):
        newest_list_path = max(Path(settings.flowcam.folder).rglob("*.lst"), key=lambda path: path.stat().st_mtime)
        reader = ListReader(newest_list_path)
        row_blocks: list[ListRows] = []
        for _ in range(_MAX_LIST_BLOCKS):
            row_blocks += [block for block in reader.read_block(is_final=False) if isinstance(block, ListRows)]
        collage_names = np.concatenate([block.extra_columns["collage"] for block in row_blocks])
        times_s = np.concatenate([block.particles["instrument_time_s"] for block in row_blocks])
        return float(max(np.ptp(times_s[collage_names == name]) for name in set(collage_names)))
    return None
