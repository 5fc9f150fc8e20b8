"""Pollen grains and spores: a sculptured exine with apertures, around granular cytoplasm."""

import math
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from meltline_core.types import Array
from meltline_simulators.optics.outlines import ANGLES, UNIT_CIRCLE, generate_blob, scale_outline
from meltline_simulators.optics.particles.request import ParticleRequest
from meltline_simulators.optics.phase_object import PhaseObject
from meltline_simulators.optics.random_fields import (
    compute_bump,
    compute_chord,
    compute_smooth_step,
    sample_log_uniform,
    sample_warped_noise,
)
from meltline_simulators.optics.silhouette import Silhouette


@dataclass(frozen=True)
class _PollenType:
    """The morphology of one type. Each pair is a range."""

    aperture: Literal["pore", "colpus", "scattered_pores", "trilete", "none"]
    aperture_counts: tuple[int, int] = (3, 3)
    axis_ratios: tuple[float, float] = (0.9, 1.1)
    """The polar axis divided by the equatorial diameter."""
    triangularities: tuple[float, float] = (0.0, 0.02)
    """The amplitude of the polar view's lobes, relative to the radius."""
    sculpture: Literal["smooth", "granular", "reticulate", "echinate"] = "smooth"
    oncus_size: float = 0.0
    """The radius of the clear thickening under each pore, relative to the grain's radius."""
    fresh_turbidities: tuple[float, float] | None = None
    """The cytoplasm's optical depth, for a taxon that is always fresh and intact."""


_TYPES = {
    "corylus": _PollenType("pore", (3, 3), (0.8, 0.92), (0.03, 0.065), "smooth", 0.72, (0.9, 1.6)),
    "quercus_robur": _PollenType("colpus", (3, 3), (0.95, 1.15), (0.01, 0.04), "granular", 0, (0.9, 1.5)),
    "quercus_suber": _PollenType("colpus", (3, 3), (0.97, 1.08), (0, 0.02), "granular", 0, (1.7, 2.6)),
    "triporate": _PollenType("pore", (3, 3), (0.7, 0.95), (0.02, 0.16), oncus_size=0.5),
    "stephanoporate": _PollenType("pore", (4, 6), (0.7, 0.95), (0.005, 0.035), oncus_size=0.35),
    "monoporate": _PollenType("pore", (1, 1), (0.85, 1.2), (0, 0.01)),
    "periporate": _PollenType("scattered_pores", (8, 24), triangularities=(0, 0.004), sculpture="granular"),
    "tricolpate": _PollenType("colpus", (3, 3), (0.9, 1.8), (0.01, 0.13), "granular"),
    "monocolpate": _PollenType("colpus", (1, 1), (1.2, 2.0), (0.02, 0.08)),
    "reticulate": _PollenType("colpus", (3, 3), (0.9, 1.5), (0, 0.08), "reticulate"),
    "echinate": _PollenType("pore", sculpture="echinate"),
    "trilete": _PollenType("trilete", (3, 3), (0.75, 0.95), (0.03, 0.15), "reticulate"),
    "inaperturate": _PollenType("none", axis_ratios=(0.85, 1.3), sculpture="granular"),
}
STYLES = (*_TYPES, "bisaccate", "polyad")


@dataclass(frozen=True)
class _Grain:
    """One grain in its orientation. Vectors are in the silhouette's frame, with z along the optical axis."""

    pollen_type: _PollenType
    pole: Array
    apertures: Array
    """The unit vector to each aperture's centre."""
    radii: Array
    """The radius of the outline at each of `ANGLES`, without the sculpture."""


def create_pollen(request: ParticleRequest) -> PhaseObject:
    """Return a grain in a random orientation: fresh, stained or empty, and sometimes folded or broken."""
    if request.style in ("bisaccate", "polyad"):
        return _create_compound_grain(request)
    rng = request.rng
    pollen_type = _TYPES[request.style]
    is_damaged = pollen_type.fresh_turbidities is None and rng.random() < 0.18
    grain = _sample_grain(rng, pollen_type, is_damaged)
    silhouette = request.rasterise_outline([_build_outline(rng, grain, is_damaged)])

    angle = np.arctan2(silhouette.y, silhouette.x)
    outline_radius = grain.radii.astype(np.float32)[
        ((angle + math.pi) * (len(ANGLES) / (2 * math.pi))).astype(int) % len(ANGLES)
    ]
    # `x`, `y` and `z` are the point of the unit sphere that each pixel shows on the near hemisphere.
    x = silhouette.x / outline_radius
    y = silhouette.y / outline_radius
    relative_radius = np.sqrt(x * x + y * y)
    z = np.sqrt(np.maximum(1 - relative_radius**2, 0))
    radius_um = silhouette.um_per_unit * float(grain.radii.mean())
    wall = min(max(rng.uniform(0.8, 2.2) / radius_um, 0.06), 0.2)
    interior = np.sqrt(np.maximum((1 - wall) ** 2 - relative_radius**2, 0))
    opening, annulus, oncus = _map_apertures(rng, grain, x, y, z)
    sculpture = _map_sculpture(rng, pollen_type, x, y, z, radius_um / silhouette.um_per_px)
    # The exine is in units of its path at the grain's centre, where the light crosses it twice.
    exine = (z - interior) / wall + compute_smooth_step(relative_radius, 0.97, 1.02) * 1.5
    exine *= np.maximum(1 - opening + annulus, 0.05)
    if is_damaged:
        exine += _map_folds(rng, silhouette)
    rim_line = compute_bump(relative_radius - (1 - wall), 0.3 * wall) * (1 - opening.clip(0, 1))

    turbidity, stain, index_scale = _sample_preparation(rng, pollen_type, is_damaged)
    cytoplasm = interior * (1 - 0.85 * compute_smooth_step(oncus, -0.05, 0.25))
    granule_scale_um = max(sample_log_uniform(rng, 0.3, 1.1), 0.8 * silhouette.um_per_px)
    granules = request.generate_texture(silhouette, granule_scale_um) * min(turbidity, 1) ** 0.5 * rng.uniform(0.4, 1.3)
    lumps = silhouette.generate_noise(rng, 0.18 * radius_um) * rng.uniform(0.05, 0.22)
    optical_path_um = (
        index_scale
        * (
            exine * (2 * wall * radius_um * rng.uniform(0.04, 0.09))
            + sculpture * (1 - opening.clip(0, 1)) * rng.uniform(0.03, 0.08)
            + interior * (2 * radius_um * rng.uniform(0.02, 0.06) * min(turbidity, 1))
        )
        + cytoplasm * granules * 0.035
    )
    optical_depth = (
        stain
        * exine
        * (1 + 0.3 * sculpture)
        * (1 - rng.uniform(0, 0.8) * compute_bump(relative_radius - (1 - 0.5 * wall), 0.3 * wall))
        + rim_line * rng.uniform(0, 0.7)
        + turbidity * np.sqrt(cytoplasm) * (1 + lumps + 0.15 * granules) * (1 - 0.5 * opening.clip(0, 1))
        + compute_bump(oncus, 0.09) * interior * (turbidity * rng.uniform(0.3, 1.2))
    )
    return silhouette.build_object(rng, optical_path_um, optical_depth)


def _sample_preparation(rng: Generator, pollen_type: _PollenType, is_damaged: bool) -> tuple[float, float, float]:
    """Return the cytoplasm's optical depth, the exine's optical depth, and the index contrast relative to water's."""
    if pollen_type.fresh_turbidities is not None:
        return rng.uniform(*pollen_type.fresh_turbidities), rng.uniform(0.08, 0.2), 1.0
    is_empty = is_damaged or rng.random() < 0.22
    turbidity = 0.02 if is_empty else sample_log_uniform(rng, 0.12, 2.2)
    # A mounting medium has nearly the exine's index, so that absorption dominates the image.
    index_scale = rng.uniform(0.15, 0.6) if rng.random() < 0.45 else rng.uniform(0.7, 1.2)
    return turbidity, sample_log_uniform(rng, 0.12 if is_empty else 0.05, 0.55), index_scale


def _sample_grain(rng: Generator, pollen_type: _PollenType, is_damaged: bool) -> _Grain:
    axis_ratio = rng.uniform(*pollen_type.axis_ratios)
    # An oblate grain tends to show its pole, and a prolate one its equator.
    tilt = math.acos(rng.random())
    if rng.random() < 0.55:
        tilt = rng.normal(0 if axis_ratio < 1.1 else math.pi / 2, 0.2)
    pole = np.array([math.sin(tilt), 0, math.cos(tilt)])
    aperture_count = int(rng.integers(*pollen_type.aperture_counts, endpoint=True))
    first_azimuth = rng.uniform(0, 2 * math.pi)
    indices = np.arange(aperture_count)
    if pollen_type.aperture == "scattered_pores":
        azimuths = first_azimuth + 2.399963 * indices
        polar_components = 1 - (2 * indices + 1) / aperture_count
    else:
        azimuths = first_azimuth + 2 * math.pi * indices / aperture_count
        polar_components = np.zeros(aperture_count)
    equatorial = np.outer(np.cos(azimuths), [pole[2], 0, -pole[0]]) + np.outer(np.sin(azimuths), [0, 1, 0])
    apertures = equatorial * np.sqrt(1 - polar_components**2)[:, None] + np.outer(polar_components, pole)

    projected_ratio = math.hypot(axis_ratio * pole[0], pole[2])
    radii = 1 / np.hypot(np.cos(ANGLES) / projected_ratio, np.sin(ANGLES))
    lobes = np.cos(min(aperture_count, 6) * (ANGLES - first_azimuth)) * pole[2] ** 2
    radii *= 1 + rng.uniform(*pollen_type.triangularities) * lobes
    # A pore on the outline protrudes, and a colpus is a notch.
    protrusion = {"pore": rng.uniform(0, 0.08), "colpus": -rng.uniform(0, 0.14)}.get(pollen_type.aperture, 0.0)
    alignment = np.outer(apertures[:, 0], np.cos(ANGLES)) + np.outer(apertures[:, 1], np.sin(ANGLES))
    radii *= 1 + protrusion * np.exp((alignment.max(axis=0) - 1) * 45)
    radii *= np.abs(generate_blob(rng, rng.uniform(0.04, 0.11) if is_damaged else rng.uniform(0.004, 0.025), 2.2))
    return _Grain(pollen_type, pole, apertures, radii)


def _build_outline(rng: Generator, grain: _Grain, is_damaged: bool) -> Array:
    radii = grain.radii.copy()
    if grain.pollen_type.sculpture == "echinate":
        phase = ANGLES * int(rng.integers(12, 26)) / (2 * math.pi) + 0.25 * np.sin(3 * ANGLES + 7 * rng.random())
        spines = np.maximum(1 - np.abs(phase % 1 - 0.5) * rng.uniform(2, 4), 0)
        radii *= 1 + spines * rng.uniform(0.08, 0.25) * np.abs(generate_blob(rng, 0.25, 0.3))
    elif grain.pollen_type.sculpture == "reticulate":
        radii *= np.abs(generate_blob(rng, rng.uniform(0.003, 0.014), 0.1))
    if is_damaged and rng.random() < 0.4:
        split = np.maximum(1 - np.abs(ANGLES - rng.uniform(-2.5, 2.5)) / rng.uniform(0.1, 0.45), 0)
        radii *= 1 - rng.uniform(0.4, 0.9) * split**0.6
    return np.asarray(radii * UNIT_CIRCLE)


def _map_apertures(rng: Generator, grain: _Grain, x: Array, y: Array, z: Array) -> tuple[Array, Array, Array]:
    """Return the exine's openings, their thickened margins, and the relative depth inside the nearest oncus."""
    pollen_type = grain.pollen_type
    opening = np.zeros_like(x)
    annulus = np.zeros_like(x)
    oncus = np.full_like(x, -1)
    if pollen_type.aperture == "none":
        return opening, annulus, oncus
    width = rng.uniform(0.07, 0.15)
    margin_strength = rng.uniform(0.1, 0.9)
    colpus_extent = rng.uniform(0.15, 0.5)
    for aperture in grain.apertures:
        aperture_x, aperture_y, aperture_z = aperture.tolist()
        # An aperture on the far hemisphere is mirrored onto the near one, and is fainter.
        side = math.copysign(1, aperture_z)
        weight = 1.0 if aperture_z > -0.3 else 0.5
        alignment = x * aperture_x + y * aperture_y + z * abs(aperture_z)
        if pollen_type.aperture in ("pore", "scattered_pores"):
            distance = np.sqrt(np.maximum(2 - 2 * alignment, 0))
            extent: Array | float = weight
        else:
            normal_x, normal_y, normal_z = np.cross(grain.pole, aperture).tolist()
            distance = np.abs(x * normal_x + y * normal_y + z * (side * normal_z))
            if pollen_type.aperture == "trilete":
                distance = 2.5 * distance
                extent = compute_smooth_step(alignment, -0.05, 0.05) * compute_smooth_step(alignment, 0.85, 0.7)
            else:
                extent = weight * compute_smooth_step(alignment, colpus_extent, colpus_extent + 0.4)
        opening += 0.8 * extent * compute_bump(distance, width)
        annulus += margin_strength * extent * compute_bump(distance - 1.7 * width, 0.7 * width)
        if pollen_type.oncus_size > 0:
            projected_distance = np.sqrt(np.square(x - 0.9 * aperture_x) + np.square(y - 0.9 * aperture_y))
            oncus = np.maximum(oncus, 1 - projected_distance / (pollen_type.oncus_size * rng.uniform(0.85, 1.05)))
    return opening, annulus, oncus


def _map_sculpture(rng: Generator, pollen_type: _PollenType, x: Array, y: Array, z: Array, radius_px: float) -> Array:
    """Return the exine's texture, with an amplitude of about 1, foreshortened towards the outline."""
    # The stereographic projection is conformal, so the pattern is isotropic on the sphere.
    x = 2 * x / (1 + z)
    y = 2 * y / (1 + z)
    if pollen_type.sculpture in ("smooth", "granular"):
        frequency = min(rng.uniform(12, 35), radius_px)
        amplitude = 0.2 if pollen_type.sculpture == "smooth" else rng.uniform(0.3, 0.9)
        return amplitude * sample_warped_noise(rng, x * frequency, y * frequency)
    frequency = min(rng.uniform(2.5, 5) if pollen_type.sculpture == "echinate" else rng.uniform(3, 9), radius_px / 5)
    distance = _sample_lattice_distance(rng, x * frequency, y * frequency)
    if pollen_type.sculpture == "echinate":
        return 3.5 * compute_bump(distance, 0.24)
    return np.asarray(3 * compute_smooth_step(distance, 0.25, 0.6) - 1.2)


def _sample_lattice_distance(rng: Generator, x: Array, y: Array) -> Array:
    """Return the distance from each point to the nearest node of a jittered hexagonal lattice of unit spacing."""
    cell_px = 8
    rows, columns = np.mgrid[:14, :12]
    nodes = np.stack([rows * 0.866, columns + 0.5 * (rows % 2)]) + rng.normal(0, 0.15, (2, *rows.shape))
    table = np.ones((12 * cell_px, 12 * cell_px), np.uint8)
    table[tuple(np.rint(nodes * cell_px).astype(int) % len(table))] = 0
    distance = cv2.distanceTransform(table, cv2.DIST_L2, cv2.DIST_MASK_5) / cell_px
    return cv2.remap(distance, (x + 6) * cell_px, (y + 6) * cell_px, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _map_folds(rng: Generator, silhouette: Silhouette) -> Array:
    """Return the additional exine in the crescent-shaped folds of a collapsed grain."""
    folds = np.zeros_like(silhouette.coverage)
    for _ in range(rng.integers(1, 5)):
        point = silhouette.sample_point(rng)
        radius = rng.uniform(0.6, 3)
        centre = point + radius * complex(np.exp(7j * rng.random()))
        offset = silhouette.compute_distance_um(centre) / silhouette.um_per_unit - radius
        extent = compute_bump(silhouette.compute_distance_um(point), silhouette.radius_um * rng.uniform(0.5, 1.2))
        folds += compute_bump(offset, rng.uniform(0.04, 0.12)) * extent * rng.uniform(1, 3)
    return folds


def _create_compound_grain(request: ParticleRequest) -> PhaseObject:
    """Return a conifer grain, which has a body and two air sacs, or a cluster of 4 to 16 cells."""
    rng = request.rng
    is_bisaccate = request.style == "bisaccate"
    # Each lobe is an ellipse: its centre, its radius along y, and its aspect ratio.
    lobes: list[tuple[complex, float, float]]
    if is_bisaccate:
        offset = complex(rng.uniform(0.55, 0.9), rng.uniform(0, 0.55))
        sac_radius = rng.uniform(0.58, 0.8)
        lobes = [(0j, rng.uniform(0.7, 0.9), 1.25), (offset, sac_radius, 0.95), (-offset.conjugate(), sac_radius, 0.95)]
    else:
        inner_count = int(rng.integers(3, 5))
        lobes = [(0.5 * complex(np.exp(2j * math.pi * index / inner_count)), 0.68, 1.0) for index in range(inner_count)]
        if rng.random() < 0.4:
            lobes += [(1.2 * complex(np.exp(0.25j * math.pi * index)), 0.6, 1.0) for index in range(8)]
    polygons = [
        centre + scale_outline(generate_blob(rng, 0.02), aspect_ratio) * radius * aspect_ratio**0.5
        for centre, radius, aspect_ratio in lobes
    ]
    silhouette = request.rasterise_outline(polygons)
    stain = sample_log_uniform(rng, 0.15, 0.9)
    sac_turbidity = sample_log_uniform(rng, 0.2, 6)
    alveoli = 0.8 - np.abs(request.generate_texture(silhouette, silhouette.radius_um * rng.uniform(0.03, 0.06)))
    optical_path_um = np.zeros_like(silhouette.coverage)
    optical_depth = np.zeros_like(silhouette.coverage)
    for index, (centre, radius, aspect_ratio) in enumerate(lobes):
        depth = 1 - silhouette.compute_distance_um(centre, aspect_ratio) / (radius * silhouette.um_per_unit)
        chord = compute_chord(depth, 1.0) / 2
        exine = (chord - compute_chord(depth - 0.12, 0.88) / 2) / 0.12
        if is_bisaccate and index > 0:
            optical_path_um += 0.08 * chord * alveoli
            optical_depth += sac_turbidity * chord * (1 + 0.4 * alveoli) + 0.4 * stain * exine
        else:
            # Cells that touch are flattened against each other, so their paths do not add.
            optical_path_um = np.maximum(optical_path_um, 0.08 * exine + 0.04 * chord * alveoli)
            optical_depth = np.maximum(optical_depth, stain * (0.5 * exine + chord * (1 + 0.4 * alveoli)))
    if is_bisaccate:
        optical_depth += 0.6 * sac_turbidity * np.minimum(silhouette.depth_um / 2, 1)
    return silhouette.build_object(rng, optical_path_um, optical_depth)
