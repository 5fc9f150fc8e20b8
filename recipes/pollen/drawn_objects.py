"""Draw grains, debris, droplets and the shadows of dust on the optics, and image any object as a refracting one."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from meltline_core.types import Array
from meltline_simulators import optics
from meltline_simulators.slides.debris import draw_debris
from meltline_simulators.slides.grains import draw_grain, generate_random_morphology
from meltline_simulators.slides.sprite import Rng, Sprite, blur_image, generate_smooth_noise, sample_log_uniform
from recipes.pollen.cutouts import DENSITY_UNIT, Cutout, compute_support, find_largest_region

_CANVAS_SIDE_PX = 80
_REFRACTED_LENGTH_PX = 60


def draw_grain_cutout(rng: Rng) -> Cutout:
    """Return a grain of the slide simulator, with a random morphology and no air sacs."""
    morphology = generate_random_morphology(rng)
    while morphology.has_sacs or morphology.diameter_um > 55:
        morphology = generate_random_morphology(rng)
    return _convert_sprite(rng, draw_grain(rng, morphology))


def draw_saccate_cutout(rng: Rng) -> Cutout:
    """Return a grain of the slide simulator that has air sacs."""
    morphology = generate_random_morphology(rng)
    while not morphology.has_sacs:
        morphology = generate_random_morphology(rng)
    return _convert_sprite(rng, draw_grain(rng, morphology))


def draw_debris_cutout(rng: Rng) -> Cutout:
    """Return a piece of debris of the slide simulator."""
    sprite = draw_debris(rng, sample_log_uniform(rng, 12, 60))
    while find_largest_region(sprite.mask) is None:
        sprite = draw_debris(rng, sample_log_uniform(rng, 12, 60))
    return _convert_sprite(rng, sprite)


def draw_droplet(rng: Rng) -> Cutout:
    """Return an air bubble or an oil droplet: a smooth dark rim, round or lobed, around an empty interior."""
    relative_radius = _generate_relative_radius(rng, 0.0 if rng.random() < 0.5 else sample_log_uniform(rng, 0.03, 0.3))
    mask = relative_radius < 1
    rim_width = sample_log_uniform(rng, 0.05, 0.75)
    rim = np.clip((relative_radius - 1 + rim_width) / (rim_width * rng.uniform(0.2, 0.9)), 0, 1) * mask
    halo = np.exp(-(((relative_radius - rng.choice([1.07, 0.93 - rim_width])) / 0.06) ** 2))
    density = rim - rng.uniform(0, 0.2) * halo + rng.uniform(-0.08, 0.12) * mask
    density = blur_image(density.astype(np.float32), rng.uniform(0.5, 1.5))
    return Cutout.from_maps(density, density, mask)


def draw_dust_shadow(rng: Rng) -> Cutout:
    """Return the image of dust far from focus: a soft disc, an annulus, or a spot inside diffraction rings."""
    relative_radius = _generate_relative_radius(rng, sample_log_uniform(rng, 0.003, 0.08))
    disc = 1 / (1 + np.exp(np.clip((relative_radius - 0.9) / sample_log_uniform(rng, 0.03, 0.2), -30, 30)))
    annulus = np.exp(-(((relative_radius - 0.8) / sample_log_uniform(rng, 0.08, 0.3)) ** 2))
    ring_phase = sample_log_uniform(rng, 3, 20) * relative_radius ** rng.uniform(1, 2) + rng.uniform(0, 2 * np.pi)
    rings = np.cos(ring_phase) * np.exp(-((relative_radius / rng.uniform(0.5, 0.9)) ** 2))
    density = np.tensordot(rng.dirichlet([0.4, 0.4, 0.6]), [disc, annulus, rings], 1)
    texture = 1 + rng.uniform(0, 0.3) * generate_smooth_noise(rng, _CANVAS_SIDE_PX, rng.uniform(4, 15))
    mask = relative_radius < 1
    density = blur_image((density * texture * compute_support(mask, 14)).astype(np.float32), 1.2)
    return Cutout.from_maps(density, density, mask)


def render_refraction(rng: Rng, cutout: Cutout) -> Cutout:
    """Return `cutout` as a transparent body under a narrow condenser, which is how unstained material looks.

    The phase has a dome over the mask, the object's own structure, and granules.
    """
    scale = _REFRACTED_LENGTH_PX / cutout.length_px
    level = cutout.levels[0] / np.float32(DENSITY_UNIT)
    transform = np.column_stack([np.eye(2) * scale, (_CANVAS_SIDE_PX - scale * np.array(level.shape[1::-1])) / 2])
    stained_density, wall, coverage = cv2.split(cv2.warpAffine(level, transform, (_CANVAS_SIDE_PX,) * 2))
    mask = coverage > 0.5
    if find_largest_region(mask) is None:
        return cutout
    depth = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5)
    depth /= depth.max()
    dome = blur_image(np.sqrt(depth * (2 - depth)), 1)
    granules = generate_smooth_noise(rng, _CANVAS_SIDE_PX, sample_log_uniform(rng, 0.8, 3)) * dome
    phase = sample_log_uniform(rng, 0.5, 9) * dome + sample_log_uniform(rng, 0.4, 2.5) * wall
    phase = rng.choice([-1, 1, 1]) * phase + sample_log_uniform(rng, 0.03, 0.4) * granules
    um_per_px = rng.uniform(0.3, 0.45)
    microscope = _sample_slide_microscope(rng, um_per_px)
    particle = optics.PhaseObject(
        optical_path_um=(phase * microscope.wavelength_um / (2 * np.pi)).astype(np.float32),
        optical_depth=sample_log_uniform(rng, 0.15, 1.4) * stained_density.clip(0),
        height_um=np.zeros_like(coverage),
        coverage=coverage,
        um_per_px=um_per_px,
    )
    return _render_phase_object(rng, particle, microscope)


def render_particle_cutout(kind: str, styles: Sequence[str], rng: Rng) -> Cutout:
    """Return a particle of the wave-optics renderer in one of `styles`, mounted in glycerine or in oil."""
    diameter_um = sample_log_uniform(rng, 18, 40)
    particle = optics.create_particle(kind, diameter_um, rng, style=styles[rng.integers(len(styles))])
    if kind != "bubble":
        # The renderer's medium is water. A mounting medium's refractive index is nearer to the particle's.
        particle = replace(
            particle,
            optical_path_um=particle.optical_path_um * sample_log_uniform(rng, 0.2, 1),
            optical_depth=particle.optical_depth * rng.uniform(0.4, 1),
        )
    return _render_phase_object(rng, particle, _sample_slide_microscope(rng, diameter_um / _REFRACTED_LENGTH_PX))


def _sample_slide_microscope(rng: Rng, um_per_px: float) -> optics.Microscope:
    aperture = rng.uniform(0.22, 0.45)
    return optics.Microscope(
        um_per_px=um_per_px,
        numerical_aperture=aperture,
        condenser_aperture=aperture * rng.uniform(0.2, 0.8),
        defocus_um=rng.normal(0, 0.55 / aperture**2),
        stray_light=rng.uniform(0.05, 0.3),
    )


def _render_phase_object(rng: Rng, particle: optics.PhaseObject, microscope: optics.Microscope) -> Cutout:
    rendered = optics.render_particle(particle, microscope)
    density = -np.log(rendered.intensity) * compute_support(rendered.mask, 12)
    body = blur_image(rendered.mask.astype(np.float32), 1)
    return Cutout.from_maps(density + sample_log_uniform(rng, 0.1, 0.8) * body, density, rendered.mask)


def _generate_relative_radius(rng: Rng, irregularity: float) -> Array:
    """Return each pixel's distance from the centre, in units of a radius that varies by `irregularity`."""
    offsets_px = np.arange(_CANVAS_SIDE_PX, dtype=np.float32) - (_CANVAS_SIDE_PX - 1) / 2
    angle = np.arctan2(offsets_px[:, None], offsets_px)
    log_radius = sum(
        rng.normal(0, 2 * irregularity / order) * np.cos(order * angle + rng.uniform(0, 7)) for order in (2, 3, 4)
    )
    radius_px = np.exp(log_radius - np.max(log_radius)) * _CANVAS_SIDE_PX / 3
    return np.asarray(np.hypot(offsets_px[:, None], offsets_px) / radius_px)


def _convert_sprite(rng: Rng, sprite: Sprite) -> Cutout:
    """Return the sprite with its equator or its surface slightly out of focus."""
    blur_px = rng.uniform(0, 1.5)
    equator_blur_px, surface_blur_px = (0, blur_px) if rng.random() < 0.7 else (blur_px, 0)
    density = blur_image(sprite.equator_density, equator_blur_px) + blur_image(sprite.surface_density, surface_blur_px)
    return Cutout.from_density(density, sprite.mask)
