"""Divide the periods in which ice was on the melt head into melts, one for each core, and convert times to depths.

An array of periods has the shape (periods, 2), and holds start and end times in ascending order.

The melt head is the heated plate on which the ice melts. A core's prepared length is its length after damaged ice was
cut out. A stall is a period in which almost nothing melted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from meltline_calibration.depth import compute_depths_m, fit_to_prepared_length
from meltline_calibration.melted_length import MeltedLength, compute_melted_length
from meltline_core.schema.ice_core import IceCore
from meltline_core.types import Array
from meltline_results.melt_line.readings import TimeSeries

LONG_PAUSE_S = 3600.0
"""A longer pause ends a core whose prepared length is unknown."""
_FINISHED_FRACTION = 0.9
"""A core is finished at any pause once this fraction of its prepared length has melted."""
_POSITION_MARGIN_S = 120.0
"""The time before and after a melt from which position readings are also used."""
_READING_VALIDITY_S = 5.0
"""The time before the first and after the last position reading for which the melted length is still defined."""
_LENGTH_TOLERANCE_MM = 10.0
_STALL_MARGIN_S = 1.5


@dataclass(frozen=True)
class Melt:
    """One core's ice, melted in one or more periods."""

    core: IceCore | None
    """None if no core was declared for this ice."""
    since_s: float
    """The time before which no reading or event affects its depths."""
    periods_s: Array
    """The periods in which this ice was on the melt head. The last ends at infinity while the melt continues."""
    measured_length: MeltedLength
    fitted_length: MeltedLength | None
    """`measured_length` fitted to the prepared length, or None until the entire core has melted."""

    @property
    def measured_mm(self) -> float:
        """The length that has melted, according to the position sensor."""
        return float(self.measured_length.melted_mm.max(initial=0))

    @cached_property
    def active_periods_s(self) -> Array:
        """`periods_s` without an initial or final stall, during which no ice was on the melt head."""
        periods_s = self.periods_s.copy()
        if not self.measured_mm > _LENGTH_TOLERANCE_MM:
            return periods_s
        length = self._best_length
        for stall_start_s, stall_end_s in length.stall_periods_s:
            start_mm, end_mm = np.interp([stall_start_s, stall_end_s], length.times_s, length.melted_mm)
            if start_mm == 0:
                periods_s = np.maximum(periods_s, stall_end_s - _STALL_MARGIN_S)
            elif end_mm == length.melted_mm[-1] and (self.fitted_length or np.isfinite(periods_s[-1, 1])):
                periods_s = np.minimum(periods_s, stall_start_s + _STALL_MARGIN_S)
        return periods_s

    def is_finished(self, pause_s: float) -> bool:
        """Return whether ice that follows a pause of `pause_s` belongs to another core."""
        return _is_core_finished(self.core, self.measured_mm, pause_s)

    def compute_melted_mm(self, times_s: Array) -> Array:
        """Return the length that had melted at each of `times_s`; NaN outside the range of the position readings."""
        length = self._best_length
        if not len(length.times_s):
            return np.full(len(times_s), np.nan)
        earliest_s = length.times_s[0] - _READING_VALIDITY_S
        latest_s = length.times_s[-1] + _READING_VALIDITY_S
        is_in_range = (times_s >= earliest_s) & (times_s <= latest_s)
        return np.where(is_in_range, np.interp(times_s, length.times_s, length.melted_mm), np.nan)

    def compute_depths_m(self, times_s: Array) -> Array:
        """Return the depth of the ice that melted at each of `times_s`; NaN without a core."""
        if self.core is None:
            return np.full(len(times_s), np.nan)
        return compute_depths_m(self.compute_melted_mm(times_s), self.core)

    def compute_depth_range_m(self, start_s: float, end_s: float) -> tuple[float, float] | None:
        """Return the top and bottom of the ice that melted from `start_s` to `end_s`, or None if it has no depths."""
        times_s = self.measured_length.times_s
        if self.core is None or not len(times_s):
            return None
        overlaps_melt = self.periods_s[0, 0] <= end_s and start_s < self.periods_s[-1, 1]
        if not overlaps_melt:
            return None
        top_m, bottom_m = self.compute_depths_m(np.clip([start_s, end_s], times_s[0], times_s[-1])).tolist()
        return top_m, bottom_m

    @property
    def _best_length(self) -> MeltedLength:
        return self.fitted_length or self.measured_length


def is_within_periods(times_s: Array, periods_s: Array) -> Array:
    """Return which of `times_s` are in one of `periods_s`, including its start and excluding its end."""
    earlier_edge_counts = np.searchsorted(periods_s.ravel(), times_s, "right")
    return np.asarray((earlier_edge_counts % 2 == 1) & np.isfinite(times_s))


def find_nonzero_periods(series: TimeSeries) -> Array:
    """Return the periods in which `series` is non-zero. A period that has not ended ends at infinity."""
    edge_indices = np.flatnonzero(np.diff(series.values != 0, prepend=False, append=False))
    return np.asarray(np.append(series.times_s, np.inf)[edge_indices].reshape(-1, 2))


def build_melts(
    positions_mm: TimeSeries,
    periods_s: Array,
    cores: Mapping[float, IceCore],
    corrected_cores: Mapping[int, IceCore],
    same_core_times_s: Sequence[float] = (),
) -> list[Melt]:
    """Group `periods_s` into melts, in chronological order.

    `cores` is keyed by the time from which each core applies. `corrected_cores` overrides it by melt number, from 1.
    At each of `same_core_times_s`, the operator declared that the current or next period continues the same core.
    """
    core_by_start_s: dict[float, IceCore | None] = {-np.inf: None, **cores}
    starts_s = sorted(core_by_start_s)
    melts: list[Melt] = []
    for since_s, until_s in zip(starts_s, [*starts_s[1:], np.inf], strict=True):
        declared_core = core_by_start_s[since_s]
        remaining_periods_s = periods_s[(periods_s[:, 0] >= since_s) & (periods_s[:, 0] < until_s)]
        while len(remaining_periods_s):
            core = corrected_cores.get(len(melts) + 1, declared_core)
            melt = _build_first_melt(positions_mm, remaining_periods_s, core, since_s, same_core_times_s)
            melts.append(melt)
            remaining_periods_s = remaining_periods_s[len(melt.periods_s) :]
            declared_core = None  # Ice that follows a finished core must not get that core's depths.
    return melts


def _build_first_melt(
    positions_mm: TimeSeries, periods_s: Array, core: IceCore | None, since_s: float, same_core_times_s: Sequence[float]
) -> Melt:
    """Return the melt of `core`, which consists of the first one or more of `periods_s`."""

    @cache
    def measure_length(period_count: int) -> MeltedLength:
        return _measure_melted_length(positions_mm, periods_s[:period_count])

    total_length = measure_length(len(periods_s))
    if len(total_length.times_s):
        period_ends_mm = np.interp(periods_s[:, 1], total_length.times_s, total_length.melted_mm)
    else:
        period_ends_mm = np.zeros(len(periods_s))

    # A period can be the core's last only if the operator did not declare that the next one continues it.
    declaration_counts = np.diff(np.searchsorted(np.sort(same_core_times_s), periods_s[:, 1]))
    boundary_indices: list[int] = np.flatnonzero(declaration_counts == 0).tolist()
    final_index = len(periods_s) - 1

    prepared_mm = core.cutting.prepared_mm if core else None
    if prepared_mm:
        last_index = min([*boundary_indices, final_index], key=lambda index: abs(period_ends_mm[index] - prepared_mm))
        has_reached_length = period_ends_mm[last_index] >= prepared_mm - _LENGTH_TOLERANCE_MM
        if np.isfinite(periods_s[last_index, 1]) or has_reached_length:
            measured_length = measure_length(last_index + 1)
            if fitted_length := fit_to_prepared_length(measured_length, prepared_mm):
                return Melt(core, since_s, periods_s[: last_index + 1], measured_length, fitted_length)

    pauses_s = periods_s[1:, 0] - periods_s[:-1, 1]
    finishing_indices = (
        index for index in boundary_indices if _is_core_finished(core, period_ends_mm[index], pauses_s[index])
    )
    period_count = next(finishing_indices, final_index) + 1
    return Melt(core, since_s, periods_s[:period_count], measure_length(period_count), fitted_length=None)


def _measure_melted_length(positions_mm: TimeSeries, periods_s: Array) -> MeltedLength:
    time_range_s = [periods_s[0, 0] - _POSITION_MARGIN_S, periods_s[-1, 1] + _POSITION_MARGIN_S]
    start, stop = np.searchsorted(positions_mm.times_s, time_range_s)
    return compute_melted_length(positions_mm.times_s[start:stop], positions_mm.values[start:stop], periods_s)


def _is_core_finished(core: IceCore | None, melted_mm: float, pause_s: float) -> bool:
    if core and core.cutting.prepared_mm:
        return bool(melted_mm >= _FINISHED_FRACTION * core.cutting.prepared_mm)
    return bool(pause_s > LONG_PAUSE_S)
