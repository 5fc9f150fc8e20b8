"""The parameters of a bright-field microscope, and their distribution over instruments."""

import math
from dataclasses import dataclass

from numpy.random import Generator

from meltline_simulators.optics.random_fields import sample_log_uniform

MAX_DEFOCUS_UM = 500.0


@dataclass(frozen=True)
class Microscope:
    """A bright-field microscope with white light. The defaults resemble a FlowCam with a 20× objective."""

    um_per_px: float = 0.2752
    numerical_aperture: float = 0.35
    condenser_aperture: float = 0.2
    """The numerical aperture of the illumination, at most `numerical_aperture`. Zero gives coherent light."""
    defocus_um: float = 0.0
    """The distance in water from the particle's centre to the focal plane, positive towards the objective."""
    wavelength_um: float = 0.55
    """The centre of the spectrum."""
    spherical_aberration_waves: float = 0.0
    """The wavefront error at the pupil's edge, which the flow cell's wall causes."""
    stray_light: float = 0.2
    """The relative intensity behind an opaque particle."""
    glare: float = 0.1
    """The fraction of the light that the optics spread over about twice the resolution distance."""
    blur_um: float = 0.25
    """The standard deviation of the Gaussian blur that stands for the other aberrations and for the sensor."""

    def __post_init__(self) -> None:
        ranges = {
            "um_per_px": (0.05, 20.0),
            "numerical_aperture": (0.02, 1.0),
            "condenser_aperture": (0.0, self.numerical_aperture),
            "defocus_um": (-MAX_DEFOCUS_UM, MAX_DEFOCUS_UM),
            "wavelength_um": (0.3, 1.0),
            "spherical_aberration_waves": (-5.0, 5.0),
            "stray_light": (0.0, 1.0),
            "glare": (0.0, 1.0),
            "blur_um": (0.0, 50.0),
        }
        for name, (minimum, maximum) in ranges.items():
            value = getattr(self, name)
            if not minimum <= value <= maximum:
                raise ValueError(f"{name} must be between {minimum} and {maximum}, not {value}")


def sample_microscope(rng: Generator, um_per_px: float | None = None) -> Microscope:
    """Return a plausible instrument and focus for `um_per_px`, which is itself sampled if it is None.

    The aperture follows the pixel size: about 0.35 at 20× (0.28 µm), 0.22 at 10× (0.6 µm) and 0.11 at 4× (1.8 µm).
    """
    if um_per_px is None:
        um_per_px = sample_log_uniform(rng, 0.2, 0.7) if rng.random() < 0.85 else rng.uniform(0.7, 2.0)
    if not um_per_px > 0:
        raise ValueError(f"um_per_px must be positive, not {um_per_px}")
    aperture = min(0.35 * math.pow(0.2752 / um_per_px, 0.6) * sample_log_uniform(rng, 0.75, 1.3), 0.7)
    depth_of_field_um = 0.55 / aperture**2
    defocus_scale = rng.choice([0.5, 1.2, 2.3], p=[0.45, 0.42, 0.13])
    defocus_um = rng.normal(0, defocus_scale * depth_of_field_um)
    return Microscope(
        um_per_px=um_per_px,
        numerical_aperture=aperture,
        condenser_aperture=aperture * rng.uniform(0.35, 0.85),
        defocus_um=max(-MAX_DEFOCUS_UM, min(defocus_um, MAX_DEFOCUS_UM)),
        wavelength_um=rng.uniform(0.48, 0.6),
        spherical_aberration_waves=rng.normal(0, 0.2),
        stray_light=rng.uniform(0.02, 0.28),
        glare=rng.uniform(0, 0.3),
        blur_um=rng.uniform(0.03, 0.13) / aperture,
    )
