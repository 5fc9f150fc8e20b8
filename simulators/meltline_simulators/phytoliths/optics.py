"""Render focal stacks of a transparent solid: dark where its surface refracts light, and blurred by defocus."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from meltline_core.types import Array, Image
from meltline_simulators.phytoliths.shapes import ImplicitShape, Rng

_MARGIN_UM = 5
_SURFACE_THICKNESS_UM = 0.25
_ILLUMINATION_RGB = np.array([228, 225, 218], np.float32)
_ABSORPTION_RGB = np.array([0.85, 1, 1.1], np.float32)


@dataclass(frozen=True)
class SimulatedMicroscope:
    """The sampling, blur and noise of a bright-field microscope."""

    um_per_px: float = 0.25
    z_step_um: float = 0.75
    in_focus_blur_um: float = 0.15
    defocus_blur_per_um: float = 0.5
    """The blur's standard deviation in µm, per µm of defocus."""
    noise_sigma: float = 1.5
    """The standard deviation of the sensor noise, in 8-bit levels."""

    def compute_densities(self, rng: Rng, shape: ImplicitShape) -> Array:
        """Return the optical density of `shape` as (plane, y, x), from just below the shape to just above it."""
        side_px = fft.next_fast_len(round(2 * (shape.radius_um + _MARGIN_UM) / self.um_per_px), real=True)
        plane_count = 2 * round(shape.radius_um / self.z_step_um) + 5
        offsets_um = (np.arange(side_px, dtype=np.float32) - side_px / 2) * self.um_per_px
        depths_um = (np.arange(plane_count, dtype=np.float32) - plane_count // 2) * self.z_step_um
        margin_px = int(_MARGIN_UM / self.um_per_px) - 2
        inner = slice(margin_px, side_px - margin_px)
        distance_um = shape.signed_distance(offsets_um[inner], offsets_um[inner, None], depths_um[:, None, None])
        # Surfaces parallel to the optical axis have the most contrast. Perpendicular ones show only their pits.
        slope = np.hypot(*np.gradient(distance_um, self.um_per_px, axis=(1, 2))).clip(0, 1)
        thickness_um = np.maximum(_SURFACE_THICKNESS_UM, 0.4 * self.z_step_um * (1 - slope))
        surface = np.exp(-((distance_um / thickness_um) ** 2))
        is_pit = rng.random(distance_um.shape, np.float32) < 0.1 * self.um_per_px**2 * rng.uniform(1, 8)
        contrast = 0.03 + 0.45 * slope**2 + np.where(is_pit, 3, 0)
        volume = np.zeros((plane_count, side_px, side_px), np.float32)
        volume[:, inner, inner] = surface * contrast * rng.uniform(0.6, 1.2) * self.z_step_um
        return self._apply_defocus(volume)

    def render_image(self, rng: Rng, density: Array) -> Image:
        """Convert optical `density` to 8-bit intensities with sensor noise, adding a last axis for RGB."""
        intensity = np.exp(-density[..., None] * _ABSORPTION_RGB) * _ILLUMINATION_RGB
        noise = self.noise_sigma * rng.standard_normal((*density.shape, 1), np.float32)
        return np.asarray((intensity + noise).clip(0, 255), np.uint8)

    def _apply_defocus(self, volume: Array) -> Array:
        """Convolve `volume` with the point spread function, and fade the result to zero at its lateral edges."""
        plane_count, side_px, _ = volume.shape
        y_frequencies = fft.fftfreq(side_px, self.um_per_px)[:, None]
        squared_frequencies = y_frequencies**2 + fft.rfftfreq(side_px, self.um_per_px) ** 2
        plane_offsets = fft.fftfreq(2 * plane_count, 0.5 / plane_count)
        variances_um2 = self.in_focus_blur_um**2 + (self.defocus_blur_per_um * self.z_step_um * plane_offsets) ** 2
        # A transparent object only redistributes light, so low spatial frequencies cancel.
        high_pass = 1 - 0.9 * np.exp(-60 * squared_frequencies)
        transfer = np.exp(-2 * np.pi**2 * variances_um2[:, None, None] * squared_frequencies) * high_pass
        spectrum = fft.fft(fft.rfft2(volume), 2 * plane_count, axis=0) * fft.fft(transfer.astype(np.float32), axis=0)
        blurred = fft.irfft2(fft.ifft(spectrum, axis=0)[:plane_count], (side_px, side_px))
        edge_distances_um = np.minimum(np.arange(side_px), np.arange(side_px)[::-1]) * self.um_per_px
        ramp = np.clip(edge_distances_um / (_MARGIN_UM - 1), 0, 1)
        fade = np.sin(ramp * np.pi / 2).astype(np.float32) ** 2
        return np.asarray(blurred * fade * fade[:, None])
