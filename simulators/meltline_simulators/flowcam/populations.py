"""Particle populations in the simulated water: the ground truth that results are compared with.

The class names are those of Maffezzoli et al. (2023): `camp` and `grim` are tephra (volcanic glass); `corylus`, `qrob`
and `qsub` are pollen; and `cont` is contamination.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from numpy.random import Generator
from scipy.special import ndtr

_MIN_Z_SCORE = -4.0


@dataclass(frozen=True)
class ParticlePopulation:
    """One class of particles, with log-normal diameters that are truncated as by a sieve or the flow cell."""

    class_name: str
    fraction: float
    """The fraction of all particles that belong to this class."""
    median_diameter_um: float
    log_sigma: float
    """The standard deviation of the diameter's natural logarithm."""
    density_g_cm3: float
    max_diameter_um: float = 70.0

    def sample_diameter_um(self, rng: Generator) -> float:
        """Return one random diameter, by rejection sampling."""
        while True:
            z_score = rng.standard_normal()
            if _MIN_Z_SCORE < z_score < self._max_z_score:
                return self.median_diameter_um * math.exp(self.log_sigma * z_score)

    @property
    def mean_mass_ng(self) -> float:
        """The mean mass of a spherical particle, from the third moment of the truncated distribution."""
        shift = 3 * self.log_sigma
        shifted_probability = ndtr(self._max_z_score - shift) - ndtr(_MIN_Z_SCORE - shift)
        probability = ndtr(self._max_z_score) - ndtr(_MIN_Z_SCORE)
        mean_cube_um3 = self.median_diameter_um**3 * math.exp(shift**2 / 2) * shifted_probability / probability
        return float(math.pi / 6 * mean_cube_um3 * self.density_g_cm3 * 1e-3)

    @property
    def _max_z_score(self) -> float:
        return math.log(self.max_diameter_um / self.median_diameter_um) / self.log_sigma


ICE_CORE_POPULATIONS = (
    ParticlePopulation("dust", 0.94, 2.5, 0.35, 2.5),
    ParticlePopulation("camp", 0.008, 22, 0.35, 2.4),
    ParticlePopulation("grim", 0.008, 25, 0.35, 2.7),
    ParticlePopulation("corylus", 0.008, 24, 0.06, 1.2),
    ParticlePopulation("qrob", 0.008, 31, 0.08, 1.2),
    ParticlePopulation("qsub", 0.008, 30, 0.08, 1.2),
    ParticlePopulation("cont", 0.02, 14, 0.4, 1.5, max_diameter_um=40),
)
"""Far more tephra and pollen than in real ice, so that one minute of frames contains every class."""

BEAD_POPULATION = ParticlePopulation("bead", 1, 10, 0.01, 1.05)
"""A polystyrene size standard."""
BUBBLE_POPULATION = ParticlePopulation("bubble", 1, 25, 0.4, 0.0012)
FIBRE_POPULATION = ParticlePopulation("fibre", 1, 16, 0.25, 1.4, max_diameter_um=30)


def build_mixture(
    particles_per_frame: float, bubbles_per_frame: float, fibres_per_frame: float, bead_diameter_um: float | None
) -> list[ParticlePopulation]:
    """Return populations whose `fraction` is their mean count per frame, for a scene with one particle per frame.

    The particles are those of an ice core or, if `bead_diameter_um` is given, beads.
    """
    populations: Sequence[ParticlePopulation] = ICE_CORE_POPULATIONS
    if bead_diameter_um is not None:
        populations = [replace(BEAD_POPULATION, median_diameter_um=bead_diameter_um)]
    mixture = [replace(population, fraction=particles_per_frame * population.fraction) for population in populations]
    for population, count_per_frame in ((BUBBLE_POPULATION, bubbles_per_frame), (FIBRE_POPULATION, fibres_per_frame)):
        if count_per_frame:
            mixture.append(replace(population, fraction=count_per_frame))
    return mixture
