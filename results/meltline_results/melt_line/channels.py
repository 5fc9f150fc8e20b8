"""Assign depths to the readings of a melt line's sensor channels, and average them in depth or time bins.

A channel is one series of a device's readings, named `DEVICE.QUANTITY`. Its flow path is the sequence of tubes from the
melt head to its sensor, which determines the delay between melting and measurement.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from meltline_calibration.counter_totals import compute_interval_counts
from meltline_calibration.depth import find_range_indices
from meltline_calibration.transport_delay import FlowSeries
from meltline_core.types import Array, Columns
from meltline_results.exclusions.index import ExclusionIndex
from meltline_results.melt_line.line_record import MeltLineRecord

_NON_FLUID_CHANNEL_PATTERN = re.compile(
    r".*\.(position_counts|port|sample|blank|mark_\w+|clock_ahead_s|air|laser_mv|temperature_c)"
)
"""Matches the channels that describe the equipment, and not the meltwater."""
_SECONDS_PER_MINUTE = 60


class ChannelValues(NamedTuple):
    """A channel's readings as ratios. The mean of several is the sum of `amounts` over the sum of `weights`."""

    name: str
    """The channel's name. For a cumulative counter, `_total` is replaced by `_per_ml` or `_per_s`."""
    times_s: Array
    amounts: Array
    weights: Array


class BinnedChannel(NamedTuple):
    """A channel's mean in each bin that has readings. `name` is that of `ChannelValues`."""

    name: str
    bin_numbers: Array
    means: Array


def is_size_bin_channel(channel: str) -> bool:
    """Return whether `channel` is one of a particle counter's dozens of size bins, which are shown only on request."""
    return ".size_" in channel


def list_channels_without_flow_path(line_record: MeltLineRecord) -> list[str]:
    """Return the meltwater channels that have no depths, because their transport delay is unknown."""
    return [name for name in _list_fluid_channels(line_record) if not _has_flow_path(line_record, name)]


def list_counters_with_partial_flow(line_record: MeltLineRecord) -> list[str]:
    """Return the counters whose results are per mL, but whose tubes have no flow for some of their readings."""
    channels = []
    for channel in line_record.history.channels:
        if not channel.endswith("_total"):
            continue
        periods = [
            period
            for period in line_record.setup_periods
            if not any(tube.flow for tube in period.settings.get_flow_path(channel) or ())
        ]
        if 0 < len(periods) < len(line_record.setup_periods):
            times_s = line_record.history.get_series(channel).times_s
            if any(period.contains(times_s).any() for period in periods):
                channels.append(channel)
    return channels


def list_axis_channels(line_record: MeltLineRecord, is_depth_axis: bool) -> list[str]:
    """Return the meltwater channels that can be plotted against depth or, unless `is_depth_axis`, against time."""
    channels = _list_fluid_channels(line_record)
    if not is_depth_axis:
        return channels
    return [name for name in channels if _has_flow_path(line_record, name)]


def compute_channel_depths_m(line_record: MeltLineRecord, channel: str, times_s: Array) -> Array:
    """Return the depth of the ice that each reading of `channel` at `times_s` describes, or NaN."""
    return compute_channel_origins(line_record, channel, times_s)["depth_m"]


def compute_channel_origins(line_record: MeltLineRecord, channel: str, times_s: Array) -> Columns:
    """Return the `melted_utc_s` and `depth_m` of the water that each reading of `channel` at `times_s` describes."""
    # A change of flow affects the entire line at once, so a flow channel has no delay.
    if _is_flow_channel(channel) or _NON_FLUID_CHANNEL_PATTERN.fullmatch(channel):
        departure_times_s = times_s
    elif _has_flow_path(line_record, channel):
        departure_times_s = line_record.compute_departure_times_s(channel, times_s)
    else:
        departure_times_s = times_s * np.nan
    return {"melted_utc_s": departure_times_s, "depth_m": line_record.compute_depths_m(departure_times_s)}


def find_excluded_readings(line_record: MeltLineRecord, channel: str, times_s: Array) -> Array:
    """Return which readings of `channel` at `times_s` an exclusion covers."""
    exclusions = ExclusionIndex(line_record.config, line_record)
    if not exclusions.list_channel_entries(channel):
        return np.zeros(len(times_s), bool)
    return exclusions.find_excluded_readings(channel, compute_channel_origins(line_record, channel, times_s))


def read_included_values(line_record: MeltLineRecord, channel: str) -> ChannelValues:
    """Return `read_channel_values` for results: the amount of an excluded reading is NaN."""
    values = read_channel_values(line_record, channel)
    is_excluded = find_excluded_readings(line_record, channel, values.times_s)
    return values._replace(amounts=np.where(is_excluded, np.nan, values.amounts))


def compute_channel_means(line_record: MeltLineRecord, ranges_m: Array) -> dict[str, Array]:
    """Return each channel's mean in the ascending, disjoint depth ranges `ranges_m`; NaN in one without readings."""
    means_by_name = {}
    previous_delay_key = None
    previous_times_s = range_indices = np.empty(0)
    for channel in list_axis_channels(line_record, is_depth_axis=True):
        values = read_included_values(line_record, channel)
        delay_key = _build_delay_key(line_record, channel)
        # The dozens of size bins of a counter have the same tubes and times, and so the same depths.
        if delay_key != previous_delay_key or not np.array_equal(values.times_s, previous_times_s):
            range_indices = find_range_indices(compute_channel_depths_m(line_record, channel, values.times_s), ranges_m)
            previous_delay_key = delay_key
            previous_times_s = values.times_s
        binned = _compute_bin_means(values, range_indices)
        means = np.full(len(ranges_m), np.nan)
        means[binned.bin_numbers] = binned.means
        means_by_name[binned.name] = means
    return means_by_name


def bin_channel_values(
    line_record: MeltLineRecord, channel: str, is_depth_axis: bool, to_bin_numbers: Callable[[Array], Array]
) -> BinnedChannel:
    """Average `channel` in bins. `to_bin_numbers` receives depths in m if `is_depth_axis`, and otherwise times in s."""
    values = read_included_values(line_record, channel)
    coordinates = compute_channel_depths_m(line_record, channel, values.times_s) if is_depth_axis else values.times_s
    return _compute_bin_means(values, to_bin_numbers(coordinates))


def _build_delay_key(line_record: MeltLineRecord, channel: str) -> object:
    """Return a value that is equal for fluid channels whose simultaneous readings have the same depth."""
    return _is_flow_channel(channel), [period.settings.get_flow_path(channel) for period in line_record.setup_periods]


def _compute_bin_means(values: ChannelValues, reading_bins: Array) -> BinnedChannel:
    name, _, amounts, weights = values
    is_valid = np.isfinite(reading_bins) & np.isfinite(amounts) & (weights > 0)
    bin_numbers, group_indices = np.unique(reading_bins[is_valid], return_inverse=True)
    with np.errstate(all="ignore"):
        means = np.bincount(group_indices, amounts[is_valid]) / np.bincount(group_indices, weights[is_valid])
        return BinnedChannel(name, bin_numbers.astype(np.int64), means)


def read_channel_values(line_record: MeltLineRecord, channel: str, since_s: float = -np.inf) -> ChannelValues:
    """Return the readings of `channel` from `since_s`. A cumulative counter gives counts per mL, or else per second."""
    times_s, values = line_record.get_calibrated_series(channel, since_s)
    if not channel.endswith("_total") or len(times_s) < 2:
        return ChannelValues(channel, times_s, values, np.ones(len(times_s)))
    midpoints_s, intervals_s, counts = compute_interval_counts(times_s, values)
    name_prefix = channel.removesuffix("total")
    flows_ml_min = compute_detector_flows_ml_min(line_record, channel, midpoints_s)
    if flows_ml_min is None:
        return ChannelValues(f"{name_prefix}per_s", midpoints_s, counts, intervals_s)
    volumes_ml = flows_ml_min * intervals_s / _SECONDS_PER_MINUTE
    return ChannelValues(f"{name_prefix}per_ml", midpoints_s, counts, volumes_ml)


def compute_detector_flows_ml_min(line_record: MeltLineRecord, detector: str, times_s: Array) -> Array | None:
    """Return the flow through `detector`, which is that of its last tube with a flow, or None if no tube has one."""
    flows_ml_min = None
    for period in line_record.setup_periods:
        tubes_with_flow = [tube for tube in period.settings.get_flow_path(detector) or () if tube.flow]
        if not tubes_with_flow:
            continue
        if flows_ml_min is None:
            flows_ml_min = np.full(len(times_s), np.nan)
        _, flow = line_record.build_flow_path((tubes_with_flow[-1],), period)[0]
        is_in_period = period.contains(times_s)
        if isinstance(flow, FlowSeries):
            flows_ml_min[is_in_period] = flow.get_flows_ml_min(times_s[is_in_period])
        else:
            flows_ml_min[is_in_period] = flow
    return flows_ml_min


def _list_fluid_channels(line_record: MeltLineRecord) -> list[str]:
    return [name for name in line_record.history.channels if not _NON_FLUID_CHANNEL_PATTERN.fullmatch(name)]


def _is_flow_channel(channel: str) -> bool:
    return channel.endswith(".flow_ml_min")


def _has_flow_path(line_record: MeltLineRecord, channel: str) -> bool:
    return line_record.has_flow_path(channel) or _is_flow_channel(channel)
