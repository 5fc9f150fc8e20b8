"""Each period of melting is assigned to the correct core, in histories typical of operators and logs.

A melt is one core's ice, melted in one or more periods. `prepared_mm` is the core's length after cutting. The encoder
measures the melted length by the position of a weight that rests on the ice.
"""

from typing import NamedTuple

import numpy as np
import pytest

from meltline_core.settings.line import LineSettings
from meltline_core.settings.pipeline import Settings
from meltline_results.melt_line.line_record import FLUID_ICE, FLUID_OTHER, MeltLineRecord
from meltline_results.melt_line.quality_flags import compute_flagged_ranges_m
from meltline_results.melt_line.readings import LineHistory
from meltline_results.run_config import LineRunConfig, RunConfig

pytestmark = pytest.mark.unit


DAY_S = 86_400
SETTINGS = LineSettings.model_validate({"ice": {"position": "log", "counts_per_mm": 1}})
CONFIG = RunConfig(inputs=(), model=None, settings=Settings(), line=LineRunConfig(settings=SETTINGS))


class LogPeriod(NamedTuple):
    """A part of a log with one reading per second. `is_ice` is the value of its channel `sample`."""

    start_s: int
    duration_s: int
    speed_mm_s: float = 0.5
    is_ice: bool = True


def create_pause(start_s, duration_s):
    return LogPeriod(start_s, duration_s, speed_mm_s=0, is_ice=False)


def build_line_record(periods, events):
    """Return the `MeltLineRecord` of a log that consists of the `LogPeriod`s `periods`, and of `events`."""
    history = LineHistory()
    position_mm = 0.0
    for period in periods:
        elapsed_s = np.arange(period.duration_s, dtype=float)
        times_s = (period.start_s + elapsed_s).tolist()
        history.add_readings("log.position_counts", times_s, (position_mm - period.speed_mm_s * elapsed_s).tolist())
        history.add_readings("log.sample", times_s, [float(period.is_ice)] * period.duration_s)
        position_mm -= period.speed_mm_s * period.duration_s
    for event in events:
        history.add_event(event)
    return MeltLineRecord(history, CONFIG)


def create_core_event(time_s, top_m, prepared_mm=None, is_from_settings=False):
    """Return the event that declares a core. One from the settings file has no start time."""
    return {
        "kind": "core",
        "time_s": time_s,
        "since_s": None if is_from_settings else time_s,
        "after_s": None,
        "core": {"top_m": top_m, "cutting": {"prepared_mm": prepared_mm}},
    }


def assert_depths(line_record, expected_m_by_time_s):
    depths_m = line_record.compute_depths_m(np.array(list(expected_m_by_time_s), float))
    assert depths_m.tolist() == pytest.approx(list(expected_m_by_time_s.values()), abs=0.002, nan_ok=True)


@pytest.mark.parametrize("prepared_mm", [None, 500])
@pytest.mark.parametrize("is_log_interrupted", [False, True])
def test_core_from_settings_applies_only_to_latest_melt_in_log(prepared_mm, is_log_interrupted):
    previous_day = [LogPeriod(100, 1000), create_pause(1100, 0 if is_log_interrupted else 10)]
    core_event = create_core_event(DAY_S - 60, 300, prepared_mm, is_from_settings=True)
    line_record = build_line_record([*previous_day, LogPeriod(DAY_S, 300)], [core_event])
    assert_depths(line_record, {300: np.nan, DAY_S + 200: 300.1})

    core_event = create_core_event(DAY_S, 300, prepared_mm, is_from_settings=True)
    assert_depths(build_line_record(previous_day, [core_event]), {300: 300.1})


@pytest.mark.parametrize(
    ("prepared_mm", "pause_s", "is_declared_same", "is_same_core"),
    [
        (None, 600, False, True),
        (None, 7200, False, False),
        (None, 7200, True, True),
        (2000, 7200, False, True),
        (530, 600, False, False),
        (530, 600, True, True),
    ],
)
def test_second_period_continues_core_only_if_likely_or_declared(prepared_mm, pause_s, is_declared_same, is_same_core):
    periods = [LogPeriod(100, 1000), create_pause(1100, pause_s)]
    events = [create_core_event(1, 10, prepared_mm)]
    if is_declared_same:
        events.append({"kind": "same_core", "time_s": 1200})
    resume_s = 1100 + pause_s
    assert build_line_record(periods, events).has_ice_to_melt(resume_s) == is_same_core
    line_record = build_line_record([*periods, LogPeriod(resume_s, 300)], events)
    assert_depths(line_record, {resume_s + 200: 10.6 if is_same_core else np.nan})


def test_history_of_finished_core_is_not_needed_after_30_days():
    periods = [LogPeriod(100, 1000), create_pause(1100, 10)]
    line_record = build_line_record(periods, [create_core_event(1, 10, is_from_settings=True)])
    assert line_record.compute_context_start_s(2000) < 1
    assert line_record.compute_context_start_s(30 * DAY_S) > 29 * DAY_S


def test_initial_and_final_stalls_are_not_ice_and_inner_stall_is_flagged():
    periods = [
        LogPeriod(100, 100, speed_mm_s=0),
        LogPeriod(200, 400),
        LogPeriod(600, 100, speed_mm_s=0),
        LogPeriod(700, 600),
        LogPeriod(1300, 150, speed_mm_s=0),
        create_pause(1450, 10),
    ]
    line_record = build_line_record(periods, [create_core_event(1, 10, prepared_mm=500)])
    fluid_types = line_record.classify_fluid(np.array([150, 195, 203, 650, 1297, 1305, 1400.0]))
    assert fluid_types.tolist() == [FLUID_OTHER] * 2 + [FLUID_ICE] * 3 + [FLUID_OTHER] * 2
    assert line_record.melts[0].fitted_length
    assert compute_flagged_ranges_m(line_record)["stop"].tolist() == [pytest.approx([10.2, 10.2], abs=0.002)]


def test_lifting_encoder_weight_after_melt_adds_no_length():
    periods = [
        LogPeriod(100, 1000),
        LogPeriod(1100, 2, speed_mm_s=200),
        LogPeriod(1102, 120, speed_mm_s=0),
        create_pause(1222, 10),
    ]
    line_record = build_line_record(periods, [create_core_event(1, 10, prepared_mm=500)])
    assert line_record.melts[0].fitted_length
    assert_depths(line_record, {600: 10.25, 1200: np.nan})
