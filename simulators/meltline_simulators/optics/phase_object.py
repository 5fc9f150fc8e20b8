"""The optical description of a particle, which is independent of the microscope."""

import math
from dataclasses import dataclass

from meltline_core.types import Array

DIAMETER_RANGE_UM = (0.2, 2000.0)


@dataclass(frozen=True)
class PhaseObject:
    """A particle projected along the optical axis, as float32 maps of one shape."""

    optical_path_um: Array
    """The thickness times the refractive index's difference from that of water."""
    optical_depth: Array
    """The loss by absorption and by wide-angle scattering: the transmitted intensity is exp(-optical_depth)."""
    height_um: Array
    """The position along the optical axis, relative to the particle's centre. It is smooth across the outline."""
    coverage: Array
    """The fraction of each pixel that lies inside the true outline."""
    um_per_px: float

    @property
    def diameter_um(self) -> float:
        """The diameter of the circle that has the true outline's area."""
        return compute_equivalent_diameter(float(self.coverage.sum())) * self.um_per_px


def compute_equivalent_diameter(area: float) -> float:
    """Return the diameter of the circle of `area`."""
    return 2 * math.sqrt(area / math.pi)


def check_diameter(diameter_um: float) -> None:
    """Raise ValueError if `diameter_um` is outside `DIAMETER_RANGE_UM`."""
    minimum_um, maximum_um = DIAMETER_RANGE_UM
    if not minimum_um <= diameter_um <= maximum_um:
        raise ValueError(f"diameter_um must be between {minimum_um} and {maximum_um}, not {diameter_um}")
