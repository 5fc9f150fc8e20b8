"""Formulas for laboratory calibrations: bead diameters, gravimetric pump flow and blank levels.

A blank is clean water that is measured to find the background. A system blank measures the instrument's background, and
a procedural blank also that of sample preparation. Original water is the sample before any dilution.
"""

from typing import NamedTuple, Self

import numpy as np

from meltline_core.schema.calibrations import BlankLevel
from meltline_core.types import Array

_BEAD_DIAMETER_TOLERANCE = 0.15
"""The maximum relative difference between a single bead's diameter and the typical diameter."""
_DETECTION_LIMIT_SIGMAS = 3
_BUOYANCY_FACTOR = 1.00106
"""The air-buoyancy correction for water on a balance that is calibrated with steel weights."""


def compute_single_bead_mask(diameters: Array) -> Array:
    """Return a mask of the `diameters` near the area-weighted mode, which excludes small debris and bead clusters."""
    sorted_diameters = np.sort(diameters)
    start_indices = np.searchsorted(sorted_diameters, sorted_diameters * (1 - _BEAD_DIAMETER_TOLERANCE))
    stop_indices = np.searchsorted(sorted_diameters, sorted_diameters * (1 + _BEAD_DIAMETER_TOLERANCE))
    mode = sorted_diameters[((stop_indices - start_indices) * sorted_diameters**2).argmax()]
    median = np.median(sorted_diameters[np.abs(sorted_diameters / mode - 1) < _BEAD_DIAMETER_TOLERANCE])
    return np.asarray(np.abs(diameters / median - 1) < _BEAD_DIAMETER_TOLERANCE)


def compute_water_volume_ml(mass_g: float, temperature_c: float) -> float:
    """Return the volume of weighed pure water. The quadratic density model is within 0.02 % from 0 to 30 °C."""
    return mass_g * _BUOYANCY_FACTOR / (0.99997 - 6.6e-6 * (temperature_c - 4) ** 2)


class BlankStatistics(NamedTuple):
    """The median and standard deviation of the concentrations in a set of blanks."""

    median: float
    standard_deviation: float

    @classmethod
    def from_level(cls, level: BlankLevel) -> Self:
        """Recover the statistics from a stored median and detection limit."""
        return cls(level.median, (level.detection_limit - level.median) / _DETECTION_LIMIT_SIGMAS)

    @property
    def level(self) -> BlankLevel:
        """The median and the detection limit: the median plus three standard deviations (Maffezzoli et al. 2023)."""
        return BlankLevel(
            median=self.median, detection_limit=self.median + _DETECTION_LIMIT_SIGMAS * self.standard_deviation
        )


def compute_blank_statistics(concentrations: list[float]) -> BlankStatistics:
    """Summarise blank concentrations. A negative median, which only noise in a subtraction can give, becomes 0."""
    return BlankStatistics(max(float(np.median(concentrations)), 0.0), float(np.std(concentrations, ddof=1)))


def combine_blanks(
    system: BlankStatistics | None, procedural: BlankStatistics | None, dilution: float, procedural_dilution: float
) -> BlankLevel:
    """Return the blank level per mL of original water, for a sample with `dilution` imaged mL per original mL.

    `system` is per imaged mL, so it scales with the dilution. `procedural` is per original mL, with the system
    blank subtracted. Its deviation already contains the system's at `procedural_dilution`, so only the excess of
    the system's variance at the sample's dilution is added.
    """
    system = system or BlankStatistics(0.0, 0.0)
    if procedural is None:
        return BlankStatistics(system.median * dilution, system.standard_deviation * dilution).level
    excess_variance = system.standard_deviation**2 * max(dilution**2 - procedural_dilution**2, 0.0)
    deviation = float(np.sqrt(procedural.standard_deviation**2 + excess_variance))
    return BlankStatistics(system.median * dilution + procedural.median, deviation).level
