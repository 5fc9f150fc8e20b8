"""Detection of events in a time series: an elevated count or signal, a dip from a bubble, and a step change.

A step change is the rise or fall of a signal when a tracer, which is added to measure a delay, reaches the sensor.
"""

import numpy as np
import scipy  # SciPy imports a submodule on first use.

from meltline_core.types import Array

_SIGMA_PER_MAD = 1.4826
"""The standard deviation of a normal distribution, divided by its median absolute deviation (MAD)."""
_DIP_RATIO = 0.6
"""A reading is a dip if it is below this fraction of both of its neighbours."""
_STEP_WINDOW_READINGS = 10
_MIN_STEP_SIGMAS = 4


def is_count_elevated(
    count: int,
    window_s: float,
    background_count: int,
    background_s: float,
    min_ratio: float,
    false_alarm_probability: float,
) -> bool:
    """Return whether the rate of `count` is at least `min_ratio` times the background rate, and significantly so.

    The binomial test is conditional on the total, so it includes the uncertainty of `background_count`, even if 0.
    """
    exceeds_ratio = count / window_s >= min_ratio * background_count / background_s
    if not count or not exceeds_ratio:
        return False
    p_value = scipy.special.betainc(count, background_count + 1, window_s / (window_s + background_s))
    return bool(p_value < false_alarm_probability)


def is_signal_elevated(
    window_values: Array, background_values: Array, min_ratio: float, false_alarm_probability: float
) -> bool:
    """Return whether the median of `window_values` is at least `min_ratio` times the background, and significantly so.

    Sensor readings are autocorrelated, so the window is tested as a single reading.
    """
    baseline = np.median(background_values)
    level = np.median(window_values)
    sigma = _SIGMA_PER_MAD * np.median(np.abs(background_values - baseline))
    return bool(
        level > baseline - scipy.special.ndtri(false_alarm_probability) * sigma and level >= min_ratio * baseline
    )


def find_dip_indices(values: Array) -> Array:
    """Return the indices of single readings far below both neighbours, which indicate air in a conductivity cell."""
    return np.flatnonzero(values[1:-1] < _DIP_RATIO * np.minimum(values[:-2], values[2:])) + 1


def measure_step_response_s(times_s: Array, values: Array, start_s: float) -> tuple[float, float] | None:
    """Return the midpoint time and 10–90 % rise time of the largest step after `start_s`, or None if there is none."""
    window_size = _STEP_WINDOW_READINGS
    if len(values) <= 3 * window_size:
        return None
    # Levels are measured close to the step, because the ice that follows it has its own signal.
    windows = np.lib.stride_tricks.sliding_window_view(values, window_size)
    levels = np.median(windows, axis=1)
    is_after_start = times_s[2 * window_size : len(levels)] > start_s
    changes = np.where(is_after_start, levels[2 * window_size :] - levels[: -2 * window_size], 0)
    step_index = int(np.abs(changes).argmax())
    noise_mad = np.median(np.abs(windows[step_index] - levels[step_index]))
    if abs(changes[step_index]) <= _MIN_STEP_SIGMAS * _SIGMA_PER_MAD * noise_mad:
        return None
    step_span = slice(step_index, step_index + 3 * window_size)
    step_fractions = (values[step_span] - levels[step_index]) / changes[step_index]
    intervals_s = np.gradient(times_s[step_span])

    def estimate_crossing_time_s(fraction: float) -> float:
        """Sum the time spent below `fraction`, which noise biases less than it does the first crossing."""
        return float(times_s[step_index] - intervals_s[0] / 2 + float(intervals_s @ (step_fractions < fraction)))

    return estimate_crossing_time_s(0.5), estimate_crossing_time_s(0.9) - estimate_crossing_time_s(0.1)
