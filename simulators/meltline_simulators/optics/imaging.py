"""Form the partially coherent image of a phase object by Abbe's method.

The image is the sum of the intensities that a few plane waves produce, each with its own direction and wavelength.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import scipy.fft

from meltline_core.types import Array
from meltline_simulators.optics.microscope import Microscope
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import compute_gradient_magnitude

MAX_IMAGE_SIDE_PX = 8192

_WATER_INDEX = 1.333
_WAVELENGTH_RATIOS = (0.88, 1.0, 1.14)
_SOURCE_COUNT = 15
_MAX_LAYER_COUNT = 3
# The pupil radius in cycles per pixel. The intensity has twice the field's bandwidth, and aliases above 0.25.
_MIN_PUPIL_RADIUS = 0.24
_MAX_PUPIL_RADIUS = 0.28


@dataclass(frozen=True)
class RenderedParticle:
    """The noise-free image of one particle, with a margin of background around it."""

    intensity: Array
    """The float32 intensity relative to the background. Refraction can raise it above 1."""
    mask: Array
    """True inside the particle's true outline."""
    um_per_px: float


@dataclass(frozen=True)
class _Grid:
    """The grid on which the field propagates."""

    shape: tuple[int, int]
    um_per_px: float
    margin_px: int
    wavelength_um: float

    def embed_map(self, values: Array, um_per_px: float) -> Array:
        """Return the real or complex `values`, resampled from `um_per_px` and surrounded by zeros."""
        scale = um_per_px / self.um_per_px
        if scale < 1:
            padding_px = math.ceil(1 / scale)
            channels: Array = values.view(np.float32).reshape(*values.shape, -1)
            channels = cv2.copyMakeBorder(channels, 0, padding_px, 0, padding_px, cv2.BORDER_CONSTANT)
            channels = cv2.resize(channels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            values = channels.view(values.dtype).reshape(channels.shape[:2])
        embedded = np.zeros(self.shape, values.dtype)
        row_count, column_count = values.shape
        embedded[self.margin_px : self.margin_px + row_count, self.margin_px : self.margin_px + column_count] = values
        return embedded


def render_particle(particle: PhaseObject, microscope: Microscope) -> RenderedParticle:
    """Return the image of `particle` through `microscope`, sampled at the microscope's pixel size."""
    grid = _plan_grid(particle, microscope)
    scale = grid.um_per_px / microscope.um_per_px
    if max(grid.shape) * scale > MAX_IMAGE_SIDE_PX:
        raise ValueError(
            f"a particle of {particle.diameter_um:.0f} µm at um_per_px={microscope.um_per_px} "
            f"needs an image side above {MAX_IMAGE_SIDE_PX} px"
        )
    intensity = _compute_intensity(particle, microscope, grid)
    # Each plane wave stands for a patch of the condenser, whose defocused images would overlap.
    patch_blur_um = 0.7 * microscope.defocus_um / _WATER_INDEX * microscope.condenser_aperture / _SOURCE_COUNT**0.5
    blur_px = math.hypot(microscope.blur_um, patch_blur_um) / grid.um_per_px
    if blur_px > 0:
        intensity = cv2.GaussianBlur(intensity, (0, 0), blur_px)
    glare_px = grid.wavelength_um / microscope.numerical_aperture / grid.um_per_px
    intensity += microscope.glare * (cv2.GaussianBlur(intensity, (0, 0), glare_px) - intensity)
    intensity = microscope.stray_light + (1 - microscope.stray_light) * intensity
    coverage = _resample_map(grid.embed_map(particle.coverage, particle.um_per_px), scale)
    mask = (coverage >= min(0.5, coverage.max())) & (coverage > 0)
    return RenderedParticle(np.maximum(_resample_map(intensity, scale), 0), mask, microscope.um_per_px)


def _resample_map(values: Array, scale: float) -> Array:
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(values, None, fx=scale, fy=scale, interpolation=interpolation)


def _plan_grid(particle: PhaseObject, microscope: Microscope) -> _Grid:
    """Return the smallest grid that holds the pupil's band and the particle's blurred image.

    A large particle's maps are too coarse for the pupil, so the wavelength is raised until the pupil fits. Refraction
    angles do not depend on the wavelength, and only the diffraction blur grows, to about one pixel of the maps.
    """
    aperture = microscope.numerical_aperture
    um_per_px = _MIN_PUPIL_RADIUS * microscope.wavelength_um / aperture
    if um_per_px < 1.15 * particle.um_per_px:
        um_per_px = particle.um_per_px
    wavelength_um = max(microscope.wavelength_um, um_per_px * aperture / _MAX_PUPIL_RADIUS)
    defocus_blur_um = abs(microscope.defocus_um) / _WATER_INDEX * aperture
    margin_um = 1.2 * wavelength_um / aperture + defocus_blur_um + 2 * microscope.blur_um + 4 * microscope.um_per_px
    margin_px = math.ceil(margin_um / um_per_px) + 2
    row_count, column_count = (
        scipy.fft.next_fast_len(math.ceil(side_px * particle.um_per_px / um_per_px) + 2 * margin_px, real=True)
        for side_px in particle.coverage.shape
    )
    return _Grid((row_count, column_count), um_per_px, margin_px, wavelength_um)


def _compute_phasor(phase: Array) -> Array:
    """Return exp(i phase) as complex64, several times faster than `np.exp` does."""
    phase = phase.astype(np.float32, copy=False)
    phasor = np.empty(phase.shape, np.complex64)
    phasor.real = np.cos(phase)
    phasor.imag = np.sin(phase)
    return phasor


def _split_layers(particle: PhaseObject, microscope: Microscope, grid: _Grid) -> list[tuple[float, Array]]:
    """Return the height in µm and the weight map of each layer. The weights sum to 1 across the particle."""
    heights_um = particle.height_um[particle.coverage > 0]
    lowest_um, highest_um = (float(heights_um.min()), float(heights_um.max())) if heights_um.size else (0.0, 0.0)
    depth_of_field_um = _WATER_INDEX * grid.wavelength_um / microscope.numerical_aperture**2
    layer_count = min(1 + int((highest_um - lowest_um) / depth_of_field_um), _MAX_LAYER_COUNT)
    if layer_count == 1:
        return [((lowest_um + highest_um) / 2, np.ones((1, 1), np.float32))]
    step_um = (highest_um - lowest_um) / layer_count
    position = ((particle.height_um - lowest_um) / step_um - 0.5).clip(0, layer_count - 1)
    return [
        (lowest_um + (index + 0.5) * step_um, np.maximum(1 - np.abs(position - index), 0))
        for index in range(layer_count)
    ]


def _compute_intensity(particle: PhaseObject, microscope: Microscope, grid: _Grid) -> Array:
    layers = _split_layers(particle, microscope, grid)
    path_step_um = compute_gradient_magnitude(particle.optical_path_um)
    # The directions form a sunflower spiral, which covers the condenser's disc evenly.
    source_indices = np.arange(_SOURCE_COUNT)
    directions = np.sqrt((source_indices + 0.5) / _SOURCE_COUNT) * np.exp(2.399963j * source_indices)
    directions = (directions - directions.mean()) * microscope.condenser_aperture
    intensity = np.zeros(grid.shape, np.float32)
    background = 0.0
    for band_index, wavelength_ratio in enumerate(_WAVELENGTH_RATIOS):
        wavelength_um = grid.wavelength_um * wavelength_ratio
        # Light from a phase slope above half a cycle a pixel misses the pupil, but would alias into it.
        aliasing = np.square(np.square(np.minimum(path_step_um / (0.55 * wavelength_um), 2)))
        amplitude = np.exp(-0.5 * particle.optical_depth - aliasing)
        scattered = amplitude * _compute_phasor(particle.optical_path_um * (2 * math.pi / wavelength_um)) - 1
        spectra = [
            (height_um, scipy.fft.fft2(grid.embed_map(scattered * weight, particle.um_per_px), overwrite_x=True))
            for height_um, weight in layers
        ]
        band_directions = directions[band_index :: len(_WAVELENGTH_RATIOS)]
        band_intensity, band_background = _render_band(spectra, band_directions, wavelength_um, microscope, grid)
        intensity += band_intensity
        background += band_background
    return intensity / background


def _render_band(
    spectra: list[tuple[float, Array]], directions: Array, wavelength_um: float, microscope: Microscope, grid: _Grid
) -> tuple[Array, float]:
    """Return the summed intensity of plane waves of one wavelength, and that intensity without a particle.

    `spectra` holds each layer's height and scattered spectrum, and `directions` each wave's sines as x + iy.
    """
    row_count, column_count = grid.shape
    step_y = wavelength_um / (row_count * grid.um_per_px)
    step_x = wavelength_um / (column_count * grid.um_per_px)
    sines_y = _list_pupil_sines(microscope, step_y)[:, None]
    sines_x = _list_pupil_sines(microscope, step_x)
    pupil = _build_pupil(microscope, sines_y**2 + sines_x**2)
    half_height = len(sines_y) // 2
    half_width = len(sines_x) // 2
    layers = []
    for height_um, spectrum in spectra:
        # The Fresnel propagator's phase is `curvature` times the squared sine.
        curvature = -math.pi * (microscope.defocus_um + height_um) / (_WATER_INDEX * wavelength_um)
        transfer = pupil * _compute_phasor(curvature * sines_y**2) * _compute_phasor(curvature * sines_x**2)
        layers.append((_crop_spectrum(spectrum, 2 * half_height, 2 * half_width), transfer, curvature))
    intensity = np.zeros(grid.shape, np.float32)
    background = 0.0
    for direction in directions:
        # Each direction is rounded to a frequency of the grid, so that tilting the wave only shifts the spectrum.
        shift_y = max(-half_height, min(round(direction.imag / step_y), half_height))
        shift_x = max(-half_width, min(round(direction.real / step_x), half_width))
        rows = slice(half_height - shift_y, 3 * half_height + 1 - shift_y)
        columns = slice(half_width - shift_x, 3 * half_width + 1 - shift_x)
        squared_sine = (shift_y * step_y) ** 2 + (shift_x * step_x) ** 2
        passband = np.zeros(pupil.shape, np.complex64)
        for spectrum, transfer, curvature in layers:
            # Phases are relative to the unscattered wave's at the layer.
            passband += spectrum[rows, columns] * transfer * complex(np.exp(-1j * curvature * squared_sine))
        source_index = half_height + shift_y, half_width + shift_x
        passband[source_index] += pupil[source_index] * row_count * column_count
        # The passband's offset in the padded spectrum is a phase ramp, which leaves the intensity unchanged.
        field = scipy.fft.ifft(scipy.fft.ifft(passband, row_count, axis=0), column_count, axis=1, overwrite_x=True)
        intensity += np.square(np.abs(field))
        background += abs(complex(pupil[source_index])) ** 2
    return intensity, background


def _crop_spectrum(spectrum: Array, half_height: int, half_width: int) -> Array:
    """Return the frequencies up to the indices `half_height` and `half_width`, centred, and zero beyond the grid's."""
    row_limit = min(half_height, (spectrum.shape[0] - 1) // 2)
    column_limit = min(half_width, (spectrum.shape[1] - 1) // 2)
    centred = np.zeros((2 * half_height + 1, 2 * half_width + 1), np.complex64)
    rows = slice(half_height - row_limit, half_height + row_limit + 1)
    columns = slice(half_width - column_limit, half_width + column_limit + 1)
    shifted = np.roll(spectrum, (row_limit, column_limit), axis=(0, 1))
    centred[rows, columns] = shifted[: 2 * row_limit + 1, : 2 * column_limit + 1]
    return centred


def _list_pupil_sines(microscope: Microscope, step: float) -> Array:
    """Return the multiples of `step` that span the pupil, as sines of the angle times the refractive index."""
    half_side = int(1.05 * microscope.numerical_aperture / step)
    return np.arange(-half_side, half_side + 1, dtype=np.float32) * step


def _build_pupil(microscope: Microscope, squared_sines: Array) -> Array:
    """Return the in-focus pupil function at `squared_sines`."""
    squared_radius = squared_sines / microscope.numerical_aperture**2
    # The soft edge stands for the wavelengths between the sampled ones.
    amplitude = ((1.1 - squared_radius) * 4).clip(0, 1)
    aberration = 2 * math.pi * microscope.spherical_aberration_waves * squared_radius * (squared_radius - 1)
    return np.asarray(amplitude * _compute_phasor(aberration))
