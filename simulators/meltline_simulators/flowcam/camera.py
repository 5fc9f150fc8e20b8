"""Render the frames of a simulated FlowCam, and report the particles in each frame.

A frame is one whole camera image of the flow cell. A transmission map holds the intensity at each pixel of a particle,
relative to the background.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from meltline_core.geometry import InclusiveRect
from meltline_core.types import Array, Image
from meltline_simulators.flowcam.populations import ICE_CORE_POPULATIONS, ParticlePopulation
from meltline_simulators.flowcam.sprites import SpriteBank

_MARGIN_PX = 200
"""A particle centred up to this far outside the frame can still overlap it."""
_MAX_RADIUS_DIAMETERS = 4
"""A straight fibre reaches this many area-based diameters from its centre."""
NOISE_SIGMA_GREY_LEVELS = 1.5


@dataclass(frozen=True)
class FlowCamOptics:
    """Camera and flow cell parameters. The defaults are those of Maffezzoli et al. (2023)."""

    width_px: int = 1280
    height_px: int = 960
    um_per_px: float = 0.2752
    flow_cell_depth_um: float = 80
    volume_cf: float = 0.85
    """VisualSpreadsheet's volume correction factor."""
    fringe_px: float = 4.5
    """VisualSpreadsheet's fringe size: the pixels by which a particle's apparent diameter exceeds its true one."""
    frames_per_s: float = 22

    @property
    def region_px(self) -> InclusiveRect:
        """The capture region: the frame without its outermost pixels."""
        return 1, 1, self.width_px - 2, self.height_px - 2

    @property
    def ml_per_px2(self) -> float:
        """The volume that one pixel images."""
        return self.um_per_px**2 * self.flow_cell_depth_um * self.volume_cf * 1e-12

    @property
    def frame_volume_ml(self) -> float:
        """The volume that the capture region images."""
        return (self.width_px - 2) * (self.height_px - 2) * self.ml_per_px2


@dataclass(frozen=True)
class FlowCellScene:
    """The contents of the flow cell, and the optics that image it."""

    particles_per_frame: float = 3
    populations: Sequence[ParticlePopulation] = ICE_CORE_POPULATIONS
    stuck_particle_count: int = 0
    """Particles that adhere to the cell after the calibration image, and appear in every frame."""
    overlap_fraction: float = 0.0
    """The fraction of each frame's water that was also in the previous frame."""
    optics: FlowCamOptics = FlowCamOptics()

    def compute_concentration_per_ml(self, population: ParticlePopulation) -> float:
        """Return the true number concentration of `population`."""
        return self.particles_per_frame * population.fraction / self.optics.frame_volume_ml


@dataclass(frozen=True)
class RenderedParticle:
    """The ground truth of one particle. `x_px` and `y_px` are its centre in the frame."""

    particle_id: int
    class_name: str
    diameter_um: float
    x_px: int
    y_px: int
    appearance_seed: int
    """The seed of its sprite and orientation, so that the other fields do not depend on the renderer."""
    is_stuck: bool = False


class SimulatedCamera:
    """A seeded sequence of frames in which water flows from top to bottom."""

    def __init__(self, scene: FlowCellScene, seed: int) -> None:
        self.scene = scene
        self._rng = np.random.default_rng(seed)
        self._particle_count = 0
        self._sprite_bank = SpriteBank(seed, scene.optics.um_per_px, scene.optics.fringe_px)
        width, height = scene.optics.width_px, scene.optics.height_px
        x, y = np.linspace(-1, 1, width), np.linspace(-1, 1, height)[:, None]
        vignetting = 1 - 0.04 * (x**2 + y**2)
        self.background: Image = (self._rng.uniform(135, 150) * vignetting).astype(np.uint8)
        # Generating noise for each frame would dominate the run time, so frames use random slices of this buffer.
        noise = self._rng.normal(0, NOISE_SIGMA_GREY_LEVELS, 2 * width * height)
        self._noise = noise.clip(-5, 5).round().astype(np.int8)
        stuck_positions_px = self._rng.uniform(0.1, 0.9, (scene.stuck_particle_count, 2)) * (width, height)
        self._stuck_particles = [
            replace(self._create_particle(scene.populations[0], x_px, y_px), is_stuck=True)
            for x_px, y_px in stuck_positions_px
        ]
        self._moving_particles: list[RenderedParticle] = []
        if scene.overlap_fraction:
            self._moving_particles = self._generate_inflow(-_MARGIN_PX, height + _MARGIN_PX)

    def capture_frame(self) -> tuple[Image, list[RenderedParticle]]:
        """Return the next frame and the particles whose centres are inside it."""
        height, width = self.background.shape
        self._advance_flow()
        particles = self._stuck_particles + self._moving_particles
        image = self.background.copy()
        for particle in particles:
            if self._can_overlap_frame(particle):
                rng = np.random.default_rng(particle.appearance_seed)
                transmission = self._sprite_bank.render_transmission(rng, particle.class_name, particle.diameter_um)
                apply_transmission(image, transmission, particle.x_px, particle.y_px)
        noise_offset = int(self._rng.integers(image.size))
        noise = self._noise[noise_offset : noise_offset + image.size].reshape(image.shape)
        in_frame = [particle for particle in particles if 0 <= particle.x_px < width and 0 <= particle.y_px < height]
        return cv2.add(image, noise, dtype=cv2.CV_8U).astype(np.uint8, copy=False), in_frame

    def _can_overlap_frame(self, particle: RenderedParticle) -> bool:
        height, width = self.background.shape
        optics = self.scene.optics
        max_radius_px = _MAX_RADIUS_DIAMETERS * (particle.diameter_um / optics.um_per_px + optics.fringe_px)
        return max(-particle.x_px, particle.x_px - width, -particle.y_px, particle.y_px - height) < max_radius_px

    def _advance_flow(self) -> None:
        height = len(self.background)
        if self.scene.overlap_fraction:
            advance_px = round((1 - self.scene.overlap_fraction) * height)
        else:
            advance_px = height + 2 * _MARGIN_PX
        remaining_particles = [
            replace(particle, y_px=particle.y_px + advance_px)
            for particle in self._moving_particles
            if particle.y_px + advance_px < height + _MARGIN_PX
        ]
        self._moving_particles = remaining_particles + self._generate_inflow(-_MARGIN_PX, advance_px - _MARGIN_PX)

    def _generate_inflow(self, top_px: int, bottom_px: int) -> list[RenderedParticle]:
        left_px, right_px = -_MARGIN_PX, self.scene.optics.width_px + _MARGIN_PX
        volume_ml = (right_px - left_px) * (bottom_px - top_px) * self.scene.optics.ml_per_px2
        particles = []
        for population in self.scene.populations:
            expected_count = self.scene.compute_concentration_per_ml(population) * volume_ml
            for _ in range(self._rng.poisson(expected_count)):
                x_px = self._rng.uniform(left_px, right_px)
                y_px = self._rng.uniform(top_px, bottom_px)
                particles.append(self._create_particle(population, x_px, y_px))
        return particles

    def _create_particle(self, population: ParticlePopulation, x_px: float, y_px: float) -> RenderedParticle:
        diameter_um = population.sample_diameter_um(self._rng)
        appearance_seed = int(self._rng.integers(2**63))
        self._particle_count += 1
        return RenderedParticle(
            self._particle_count, population.class_name, diameter_um, int(x_px // 1), int(y_px // 1), appearance_seed
        )


def apply_transmission(image: Image, transmission: Array, x_px: int, y_px: int) -> None:
    """Multiply `image` in place by the square `transmission` map, centred at (`x_px`, `y_px`) and clipped to it."""
    side_px = len(transmission)
    left, top = x_px - side_px // 2, y_px - side_px // 2
    if min(left, top) > -side_px:
        region = image[max(top, 0) : top + side_px, max(left, 0) : left + side_px]
        overlap = transmission[max(-top, 0) :, max(-left, 0) :][: region.shape[0], : region.shape[1]]
        region[:] = np.minimum(region * overlap + 0.5, 255)
