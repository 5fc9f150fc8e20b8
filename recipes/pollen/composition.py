"""Compose an annotated training field from cutouts, at the detector's working scale.

Grains and debris are stained, scaled and pasted by the same code, so that pasting is no cue. They lie in a few layers
of different depth, which `microscope` images.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np

from meltline_core.types import Array, Image
from meltline_models.detection.centre_decoding import build_views
from meltline_simulators.slides.scan import SimulatedScan
from meltline_simulators.slides.scanner import SimulatedScanner
from meltline_simulators.slides.specimen import DEBRIS_CLASS, SlidePreparation
from meltline_simulators.slides.sprite import Rng, sample_log_uniform
from recipes.pollen.cutouts import DENSITY_UNIT, MARGIN_FRACTION, Cutout
from recipes.pollen.library import ObjectLibrary
from recipes.pollen.microscope import LAYER_COUNT, render_view

WORKING_UM_PER_PX = 0.75
FIELD_SIDE_PX = 256
MAX_GRAIN_COUNT = 24
_GRAIN_LENGTH_RANGE_PX = (12, 125)
_MIN_DEFOCUSED_GRAIN_LENGTH_PX = 26
"""A smaller grain would be unrecognisable in the last layer."""
_VISIBLE_FRACTION_RANGE = (0.25, 0.5)
"""The target score of a grain that the field's edge cuts rises from 0 to 1 over this visible fraction of its box."""
_STAINS = np.array(
    [(0.2, 1, 0.45), (0.15, 1, 0.8), (0.4, 0.65, 1), (0.6, 1, 0.35), (0.85, 0.95, 1), (0.15, 0.4, 1), (1, 0.7, 0.3)]
)
"""The relative RGB absorption of fuchsin, safranin, brown, violet, grey, yellow and blue."""
_STAIN_CONCENTRATIONS = (0.3, 0.25, 0.25, 0.12, 0.15, 0.15, 0.04)
_BROWN = _STAINS[2]
_GREY = _STAINS[4]


class ComposedField(NamedTuple):
    """A view with its ground truth, which is padded with zero scores to `MAX_GRAIN_COUNT` rows."""

    view: Image
    boxes: Array
    """The left, top, right and bottom of the visible part of each grain."""
    target_scores: Array


@dataclass(frozen=True)
class _Preparation:
    """The staining of the objects in one field."""

    stain: Array
    stained_fraction: float
    """The weight of a cutout's stained density. Its unstained density has the remainder."""
    density: float
    variation: float
    refracted_fraction: float

    @classmethod
    def generate_random(cls, rng: Rng) -> Self:
        stain = rng.dirichlet(_STAIN_CONCENTRATIONS) @ _STAINS
        is_stained = rng.random() < 0.62
        return cls(
            stain=stain / stain.max(),
            stained_fraction=rng.uniform(0.55, 1) if is_stained else rng.uniform(0, 0.35),
            density=sample_log_uniform(rng, 0.25, 1.7),
            variation=rng.uniform(0.05, 0.45),
            refracted_fraction=rng.uniform(0, 0.35) if is_stained else rng.uniform(0.3, 0.9),
        )

    def sample_colour_matrix(self, rng: Rng, stain: Array, density_sigma: float) -> Array:
        """Return the matrix that maps a cutout's three channels to the density in red, green and blue."""
        hue_shift, fraction_shift, body_weight, tint_weight = rng.random(4)
        hue = stain + (_STAINS[int(rng.random() * 6)] - stain) * hue_shift * self.variation
        stained_fraction = min(max(self.stained_fraction + (fraction_shift - 0.5) * self.variation, 0), 1)
        unstained_hue = 1 + (hue - 1) * 0.5 * tint_weight
        matrix = np.array([hue * stained_fraction, unstained_hue * (1 - stained_fraction), hue * 0.35 * body_weight**3])
        return np.asarray(matrix.T * self.density * rng.lognormal(0, density_sigma))


def compose_field(rng: Rng, library: ObjectLibrary) -> ComposedField:
    """Return a random field."""
    preparation = _Preparation.generate_random(rng)
    layers = np.zeros((LAYER_COUNT, FIELD_SIDE_PX, FIELD_SIDE_PX, 3), np.float32)
    boxes = _add_grains(rng, library, preparation, layers)
    _add_debris(rng, library, preparation, layers, boxes)
    _add_droplets(rng, library, layers, boxes)
    _draw_specks(rng, layers)
    if library.backgrounds and rng.random() < 0.4:
        layers[rng.integers(LAYER_COUNT)] += _sample_background(rng, library, preparation)
    view = render_view(rng, layers, _draw_static_density(rng, library, preparation))
    return _crop_field(rng, view, boxes)


def simulate_field(rng: Rng) -> ComposedField:
    """Return a random field of the slide simulator, whose focal stacks are deeper than those of `compose_field`."""
    scanner = SimulatedScanner.generate_random(rng, WORKING_UM_PER_PX)
    preparation = replace(SlidePreparation.generate_random(rng), thickness_um=scanner.plane_count * scanner.z_step_um)
    scan = SimulatedScan.generate_random([int(rng.integers(2**62))], (FIELD_SIDE_PX,) * 2, scanner, preparation)
    boxes = scan.boxes_px[np.array([name != DEBRIS_CLASS for name in scan.class_names], bool)]
    return _crop_field(rng, build_views(scan.planes)[0], boxes[:MAX_GRAIN_COUNT])


def _add_grains(rng: Rng, library: ObjectLibrary, preparation: _Preparation, layers: Array) -> Array:
    """Paste grains, of which some touch, and return their boxes."""
    median_length_px = float(np.clip(rng.lognormal(math.log(32), 0.33), 15, 80))
    length_sigma = rng.uniform(0.05, 0.5)
    count = min(rng.poisson(sample_log_uniform(rng, 2, 18) * min(36 / median_length_px, 1)), MAX_GRAIN_COUNT)
    saccate_count = rng.binomial(count, 0.25 if rng.random() < 0.3 else 0)
    cutouts = library.sample_cutouts(rng, "saccate", saccate_count, preparation.refracted_fraction / 2)
    cutouts += library.sample_cutouts(rng, "grain", count - saccate_count, preparation.refracted_fraction)
    clumping_probability = rng.uniform(0, 0.75) ** 2
    boxes = np.empty((0, 4))
    for index, cutout in enumerate(cutouts):
        length_px = median_length_px * rng.lognormal(0, length_sigma)
        if index < saccate_count:
            length_px = max(2.2 * length_px, 45)
        length_px = float(np.clip(length_px, *_GRAIN_LENGTH_RANGE_PX))
        centre = _sample_position(rng, boxes, length_px, clumping_probability)
        if _overlaps_grain(centre, length_px, boxes, 0.68):
            continue
        layer_index = rng.choice(LAYER_COUNT, p=(0.55, 0.33, 0.12))
        if length_px < _MIN_DEFOCUSED_GRAIN_LENGTH_PX:
            layer_index = min(layer_index, LAYER_COUNT - 2)
        colour_matrix = preparation.sample_colour_matrix(rng, preparation.stain, preparation.variation)
        boxes = np.vstack([boxes, _add_cutout(rng, layers[layer_index], cutout, centre, length_px, colour_matrix)])
    return boxes


def _add_debris(rng: Rng, library: ObjectLibrary, preparation: _Preparation, layers: Array, boxes: Array) -> None:
    count = round(sample_log_uniform(rng, 4, 110))
    median_length_px = sample_log_uniform(rng, 12, 30)
    stains = [preparation.stain, _BROWN, _GREY]
    stain_indices = rng.choice(3, count, p=rng.dirichlet([2.5, 1, 1]))
    cutouts = library.sample_cutouts(rng, "debris", count, preparation.refracted_fraction)
    for cutout, stain_index in zip(cutouts, stain_indices, strict=True):
        length_px = min(median_length_px * rng.lognormal(0, 0.6) + 3, 170)
        centre = _sample_position(rng, boxes, length_px, 0.08)
        colour_matrix = preparation.sample_colour_matrix(rng, stains[stain_index], 0.55)
        # Debris may lie over a grain, but must not hide it.
        if _overlaps_grain(centre, length_px, boxes, 0.65):
            colour_matrix *= min(0.5 * preparation.density / colour_matrix.sum(axis=1).max(), 1)
        _add_cutout(rng, layers[int(rng.random() * LAYER_COUNT)], cutout, centre, length_px, colour_matrix)


def _add_droplets(rng: Rng, library: ObjectLibrary, layers: Array, boxes: Array) -> None:
    count = rng.integers(1, 7) if rng.random() < 0.3 else 0
    for cutout in library.sample_cutouts(rng, "droplet", count):
        length_px = sample_log_uniform(rng, 7, 90)
        centre = _sample_position(rng, boxes, length_px, 0.1)
        if not _overlaps_grain(centre, length_px, boxes, 0.8):
            colour_matrix = _sample_grey_matrix(rng, sample_log_uniform(rng, 0.4, 3.5))
            _add_cutout(rng, layers[rng.integers(LAYER_COUNT)], cutout, centre, length_px, colour_matrix)


def _draw_specks(rng: Rng, layers: Array) -> None:
    for layer in layers[:2]:
        specks = np.zeros(layer.shape[:2], np.uint8)
        max_radius_px = rng.uniform(1, 3)
        for x, y, width, height, angle, level in rng.random((round(sample_log_uniform(rng, 1, 250)), 6)).tolist():
            axes = (round(width**3 * max_radius_px * 1.5), round(height**3 * max_radius_px))
            centre = (int(x * FIELD_SIDE_PX), int(y * FIELD_SIDE_PX))
            cv2.ellipse(specks, centre, axes, 180 * angle, 0, 360, 20 + 235 * level**2, -1)
        hue = _STAINS[rng.choice([2, 4, 4])] * sample_log_uniform(rng, 0.3, 1.8) / 255
        layer += _apply_hue(specks.astype(np.float32), hue)


def _sample_background(rng: Rng, library: ObjectLibrary, preparation: _Preparation) -> Array:
    background = library.backgrounds[rng.integers(len(library.backgrounds))]
    side_px = round(len(background) * rng.uniform(0.35, 0.99))
    top, left = rng.integers(len(background) - side_px, size=2)
    crop = background[top : top + side_px, left : left + side_px]
    crop = cv2.resize(crop, (2 * FIELD_SIDE_PX,) * 2, interpolation=cv2.INTER_LINEAR)
    crop = cv2.resize(crop, (FIELD_SIDE_PX,) * 2, interpolation=cv2.INTER_AREA)
    hue = (preparation.stain, _BROWN, _GREY)[rng.integers(3)]
    return _apply_hue(crop, hue * preparation.density * sample_log_uniform(rng, 0.4, 1.8))


def _draw_static_density(rng: Rng, library: ObjectLibrary, preparation: _Preparation) -> Array:
    """Return what is the same in all planes: debris far from focus, and the shadows of dust on the optics."""
    density = np.zeros((FIELD_SIDE_PX // 4, FIELD_SIDE_PX // 4, 3), np.float32)
    for cutout in library.sample_cutouts(rng, "debris", rng.poisson(sample_log_uniform(rng, 0.3, 8))):
        colour_matrix = preparation.sample_colour_matrix(rng, (preparation.stain, _GREY)[rng.integers(2)], 0.4)
        centre = rng.uniform(0, len(density), 2)
        _add_cutout(rng, density, cutout, centre, sample_log_uniform(rng, 3, 35), 0.6 * colour_matrix)
    density = cv2.GaussianBlur(density, (0, 0), rng.uniform(0.7, 2))
    density = cv2.resize(density, (FIELD_SIDE_PX,) * 2, interpolation=cv2.INTER_CUBIC)
    dust_count = round(sample_log_uniform(rng, 1, 25)) if rng.random() < 0.5 else 0
    median_length_px = sample_log_uniform(rng, 9, 50)
    median_density = sample_log_uniform(rng, 0.04, 0.35) * min(preparation.density * 1.5, 1)
    for cutout in library.sample_cutouts(rng, "dust", dust_count):
        length_px = median_length_px * rng.lognormal(0, 0.35)
        colour_matrix = _sample_grey_matrix(rng, median_density * rng.lognormal(0, 0.5))
        _add_cutout(rng, density, cutout, rng.uniform(0, FIELD_SIDE_PX, 2), length_px, colour_matrix)
    return density


def _sample_grey_matrix(rng: Rng, density: float) -> Array:
    matrix = np.zeros((3, 3))
    matrix[:, 1] = density * rng.lognormal(0, 0.08, 3)
    return matrix


def _apply_hue(grey_density: Array, hue: Array) -> Array:
    return np.asarray(cv2.merge([grey_density * float(absorption) for absorption in hue]))


def _sample_position(rng: Rng, boxes: Array, length_px: float, touching_probability: float) -> Array:
    """Return a random centre, which with `touching_probability` is next to one of the grains in `boxes`."""
    if not len(boxes) or rng.random() > touching_probability:
        return rng.uniform(-0.02 * FIELD_SIDE_PX, 1.02 * FIELD_SIDE_PX, 2)
    left, top, right, bottom = boxes[rng.integers(len(boxes))]
    distance_px = ((right - left + bottom - top) / 4 + length_px / 2) * rng.uniform(0.7, 1.05)
    angle = rng.uniform(0, 2 * math.pi)
    return np.array([left + right, top + bottom]) / 2 + distance_px * np.array([math.cos(angle), math.sin(angle)])


def _overlaps_grain(centre: Array, length_px: float, boxes: Array, contact_fraction: float) -> bool:
    """Return whether an object is nearer to a grain than `contact_fraction` of the distance at which they touch."""
    for left, top, right, bottom in boxes.tolist():
        contact_distance_px = (right - left + bottom - top) / 4 + length_px / 2
        if math.dist(centre, ((left + right) / 2, (top + bottom) / 2)) < contact_fraction * contact_distance_px:
            return True
    return False


def _add_cutout(rng: Rng, layer: Array, cutout: Cutout, centre: Array, length_px: float, colour_matrix: Array) -> Array:
    """Add `cutout` to `layer` with a random rotation, reflection and stretch, and return its box."""
    angle, stretch, reflection = rng.random(3).tolist()
    cos, sin = math.cos(2 * math.pi * angle), math.sin(2 * math.pi * angle)
    scale = length_px / cutout.length_px
    x_scale = scale * math.exp(0.24 * (stretch - 0.5)) * (1 if reflection < 0.5 else -1)
    linear = np.array([[cos * x_scale, -sin * scale], [sin * x_scale, cos * scale]])
    hull = cutout.hull @ linear.T + centre
    box = np.concatenate([hull.min(axis=0) - scale / 2, hull.max(axis=0) + scale / 2])

    margin_px = MARGIN_FRACTION * length_px + 2
    left, top = (max(int(edge - margin_px), 0) for edge in box[:2])
    right, bottom = (min(int(edge + margin_px), len(layer)) for edge in box[2:])
    if right > left and bottom > top:
        level = cutout.select_level(scale)
        level_size = np.array(level.shape[1::-1])
        linear = linear * (np.array(cutout.levels[0].shape[1::-1]) / level_size)
        offset = centre - (left + 0.5, top + 0.5) - linear @ ((level_size - 1) / 2)
        patch = cv2.warpAffine(level, np.column_stack([linear, offset]), (right - left, bottom - top))
        layer[top:bottom, left:right] += cv2.transform(patch.astype(np.float32), colour_matrix / DENSITY_UNIT)
    return box


def _crop_field(rng: Rng, view: Image, boxes: Array) -> ComposedField:
    """Return the field, sometimes cut short and padded with its median colour, as the detector pads an image."""
    size_px = np.where(rng.random(2) < 0.2, FIELD_SIDE_PX - rng.integers(1, 32, 2), FIELD_SIDE_PX)
    median_colour = np.median(view[::8, ::8], axis=(0, 1))
    view[size_px[1] :] = median_colour
    view[:, size_px[0] :] = median_colour
    visible_boxes = boxes.clip(0, np.tile(size_px, 2))
    visible_fractions = ((visible_boxes[:, 2:] - visible_boxes[:, :2]) / (boxes[:, 2:] - boxes[:, :2])).prod(axis=1)
    target_scores = np.interp(visible_fractions, _VISIBLE_FRACTION_RANGE, (0, 1))
    padded_boxes = np.zeros((MAX_GRAIN_COUNT, 4), np.float32)
    padded_scores = np.zeros(MAX_GRAIN_COUNT, np.float32)
    padded_boxes[: len(boxes)] = visible_boxes
    padded_scores[: len(boxes)] = target_scores
    return ComposedField(view, padded_boxes, padded_scores)
