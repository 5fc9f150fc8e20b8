"""Simulate an ice core on a melt head, and the encoder that measures the height of the remaining ice.

The melt head is the heated plate on which the ice melts. The core is cut into sticks, which are loaded in turn; adding
one is a reload. A break is a position at which ice was removed before melting, and the cutting table lists the breaks.
The prepared ice is what remains. The encoder follows a weight that rests on top of the ice.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from meltline_core.types import Array

ENCODER_COUNTS_PER_MM = 25
DUST_INDEX, POLLEN_INDEX, TEPHRA_INDEX, CONDUCTIVITY_INDEX = range(4)
ULTRAPURE_WATER = np.array([0.05, 0.0, 0.0, 0.1])
"""A composition vector: dust, pollen and tephra in particles per frame, and conductivity in µS/cm."""
_RELOAD_HEIGHT_MM = 80.0
"""The next stick is loaded when less than this height of ice remains on the melt head."""
_RELOAD_DURATION_S = 45.0
_WEIGHT_RETURN_DURATION_S = 5
_DISTURBANCE_DURATION_S = 2
_DISTURBANCE_HEIGHT_MM = 12
_DISTURBANCE_INTERVAL_S = 400.0


@dataclass(frozen=True)
class SimulatedIceCore:
    """An ice core with annual layers and one tephra layer, cut into sticks of equal length."""

    top_m: float = 1200.0
    stick_count: int = 3
    stick_length_mm: float = 200.0
    speed_mm_min: float = 38.0
    annual_layer_mm: float = 150.0
    tephra_position_mm: float = 330.0
    """Measured along the prepared ice, which excludes the breaks."""
    tephra_thickness_mm: float = 8.0

    @property
    def prepared_length_mm(self) -> float:
        """The total length of the sticks."""
        return self.stick_count * self.stick_length_mm

    @property
    def breaks_mm(self) -> list[tuple[float, float]]:
        """The position and removed length of each break: one inside the first stick, and one at each joint."""
        return [
            (0.55 * self.stick_length_mm, 31.0),
            *((joint * self.stick_length_mm, 6.0) for joint in range(1, self.stick_count)),
        ]

    @property
    def cutting_table_csv(self) -> str:
        """The text of the core's cutting table."""
        rows = [*self.breaks_mm, (self.prepared_length_mm, 0.0)]
        lines = [f"{position_mm:g},{length_mm:g}\n" for position_mm, length_mm in rows]
        return "Break position (mm),Break length (mm)\n" + "".join(lines)

    @property
    def tephra_depth_m(self) -> float:
        """The true depth of the tephra layer's centre."""
        return self.compute_depth_m(self.tephra_position_mm)

    def compute_depth_m(self, melted_mm: float) -> float:
        """Return the true depth after `melted_mm` of prepared ice, including the ice removed at breaks."""
        removed_mm = sum(length_mm for position_mm, length_mm in self.breaks_mm if position_mm <= melted_mm)
        return self.top_m + (melted_mm + removed_mm) / 1e3

    def compute_composition(self, melted_mm: float) -> Array:
        """Return the composition at `melted_mm`. Dust peaks in spring, and pollen a quarter of a year later."""
        annual_phase = 2 * math.pi * 1e3 * self.compute_depth_m(melted_mm) / self.annual_layer_mm
        dust = 2.5 + 1.5 * math.sin(annual_phase)
        pollen = 0.06 * max(math.cos(annual_phase), 0)
        is_tephra = abs(melted_mm - self.tephra_position_mm) < self.tephra_thickness_mm / 2
        tephra = 1.0 if is_tephra else 0.0
        conductivity_us_cm = 7.0 if is_tephra else 2.0
        return np.array([dust, pollen, tephra, conductivity_us_cm])


class SimulatedMeltHead:
    """Melts the sticks of an ice core at a varying speed, and loads each stick before the previous one ends."""

    def __init__(self, ice: SimulatedIceCore) -> None:
        self._ice = ice
        self.melted_mm = 0.0
        self._stick_tops_mm = list(accumulate([ice.stick_length_mm] * ice.stick_count))
        self._melting_time_s = 0.0
        self._time_since_reload_s = math.inf

    @property
    def is_finished(self) -> bool:
        """Whether all the ice has melted."""
        return self.melted_mm >= self._ice.prepared_length_mm

    def advance_melt(self, step_s: float) -> Array:
        """Melt for `step_s`, and return the composition of the meltwater."""
        if self.is_finished:
            return ULTRAPURE_WATER
        self._melting_time_s += step_s
        self._time_since_reload_s += step_s
        self.melted_mm += step_s * self._ice.speed_mm_min / 60 * (1 + 0.1 * math.sin(self._melting_time_s / 70))
        if len(self._stick_tops_mm) > 1 and self._stick_tops_mm[0] - self.melted_mm < _RELOAD_HEIGHT_MM:
            self._stick_tops_mm = self._stick_tops_mm[1:]
            self._time_since_reload_s = 0.0
        return self._ice.compute_composition(self.melted_mm)

    def read_encoder_counts(self) -> int:
        """Return the height of the encoder's weight, in counts.

        During a reload the weight is removed, and then overshoots the top of the new stick. At other times, a brief
        periodic disturbance lifts it.
        """
        height_mm = self._stick_tops_mm[0] - self.melted_mm
        time_to_disturbance_s = _DISTURBANCE_INTERVAL_S - self._melting_time_s % _DISTURBANCE_INTERVAL_S
        if self._time_since_reload_s < _RELOAD_DURATION_S:
            returning_s = max(self._time_since_reload_s - _RELOAD_DURATION_S + _WEIGHT_RETURN_DURATION_S, 0)
            height_mm = 2 + 1.1 * height_mm * returning_s / _WEIGHT_RETURN_DURATION_S
        elif time_to_disturbance_s < _DISTURBANCE_DURATION_S and not self.is_finished:
            height_mm += _DISTURBANCE_HEIGHT_MM
        return round(ENCODER_COUNTS_PER_MM * height_mm)
