"""Gas bubbles, oil droplets and calibration beads."""

import numpy as np

from meltline_simulators.optics.outlines import UNIT_CIRCLE, scale_outline
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import compute_smooth_step

BUBBLE_STYLES = ("air",)
BEAD_STYLES = ("polystyrene", "silica", "dyed")

_INDEX_CONTRASTS = {"air": -0.333, "polystyrene": 0.26, "silica": 0.12, "dyed": 0.26}


def create_sphere(request: ParticleRequest) -> PhaseObject:
    """Return a homogeneous sphere of the material that the style names."""
    rng = request.rng
    # The flow deforms a bubble slightly.
    aspect_ratio = 1 + rng.exponential(0.015) if request.style == "air" else 1.0
    silhouette = request.rasterise_outline([scale_outline(UNIT_CIRCLE, aspect_ratio)])
    radius_um = silhouette.radius_um
    relative_radius = silhouette.compute_distance_um(0j, aspect_ratio) * (aspect_ratio**0.5 / radius_um)
    thickness_um = 2 * radius_um * np.sqrt(np.maximum(1 - relative_radius**2, 0))
    if request.style == "air":
        # Rays beyond 1 / 1.333 of the radius are totally reflected.
        optical_depth = 0.05 + 6 * compute_smooth_step(relative_radius, 0.55, 0.8)
    else:
        optical_depth = 2 * compute_smooth_step(relative_radius, 0.8, 1)
    if request.style == "dyed":
        optical_depth += thickness_um * (rng.uniform(0.5, 3) / request.diameter_um)
    return silhouette.build_object(rng, thickness_um * _INDEX_CONTRASTS[request.style], optical_depth)
