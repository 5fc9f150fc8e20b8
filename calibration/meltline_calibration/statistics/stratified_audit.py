"""Estimate the true size of a class from the review of a random sample of each predicted class (a stratum)."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from meltline_calibration.statistics.review_agreement import compute_true_count_interval

_compute_cached_interval = lru_cache(maxsize=1 << 14)(compute_true_count_interval)


class StratumCounts(NamedTuple):
    """The size of one stratum, and the number of its audited particles that are of one class."""

    population: int
    audited_count: int
    confirmed_count: int
    """The audited particles that are certainly of the class."""
    possible_count: int
    """Those, and the audited particles that are probably of the class."""


class CountEstimate(NamedTuple):
    """A number of particles, with its 95 % confidence limits."""

    value: float
    low: float
    high: float


def estimate_stratified_count(strata: Sequence[StratumCounts]) -> CountEstimate:
    """Return the number of particles of a class in all `strata`.

    The exact limits of each stratum are combined in quadrature (Zou and Donner). Uncertain answers count in the
    estimate but not in its lower limit, and all of a stratum without an answer is added to the upper limit.
    """
    count = confirmed_total = unaudited_count = 0.0
    lower_margins = []
    upper_margins = []
    for population, audited_count, confirmed_count, possible_count in strata:
        if not audited_count:
            unaudited_count += population
            continue
        confirmed_estimate = population * confirmed_count / audited_count
        possible_estimate = population * possible_count / audited_count
        confirmed_total += confirmed_estimate
        count += possible_estimate
        low = _compute_cached_interval(confirmed_count, audited_count, population)[0]
        high = _compute_cached_interval(possible_count, audited_count, population)[1]
        lower_margins.append(max(confirmed_estimate - low, 0))
        upper_margins.append(max(high - possible_estimate, 0))
    return CountEstimate(
        count, confirmed_total - math.hypot(*lower_margins), count + math.hypot(*upper_margins) + unaudited_count
    )
