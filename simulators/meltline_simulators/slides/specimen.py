"""Generate the objects on a simulated slide: their classes, positions and staining.

A sprite is one object's optical density maps. A cutout is an object that was extracted from a real image.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from meltline_core.types import Array
from meltline_simulators.slides.cutouts import Cutout, CutoutLibrary
from meltline_simulators.slides.debris import draw_debris
from meltline_simulators.slides.grains import draw_grain, generate_random_morphology, generate_taxon_morphology
from meltline_simulators.slides.sprite import SPRITE_UM_PER_PX, Rng, Sprite, sample_log_uniform

GENERIC_POLLEN_CLASS = "pollen"
DEBRIS_CLASS = "debris"
TAXON_FRACTIONS = {
    "Pinus": 0.14,
    "Betula": 0.18,
    "Alnus": 0.1,
    "Quercus": 0.1,
    "Poaceae": 0.12,
    "Asteraceae": 0.06,
    "Urtica": 0.05,
    "Lycopodium": 0.25,
}
_STAINS = np.array([(0.25, 1, 0.45), (0.2, 1, 0.8), (0.4, 0.65, 1), (0.6, 1, 0.4), (0.85, 0.95, 1), (0.2, 0.45, 1)])
"""The relative RGB absorption of each stain: fuchsin, safranin, acetolysed brown, violet, none, yellow."""
_BROWN_STAIN = _STAINS[2]
_GREY_STAIN = np.ones(3)
_CUTOUT_PROBABILITY = 0.25
_MAX_PLACEMENT_ATTEMPTS = 20


@dataclass(frozen=True)
class SlidePreparation:
    """The abundance, staining and depth range of the objects on a slide."""

    grains_per_mm2: float = 60
    debris_per_mm2: float = 150
    specks_per_mm2: float = 1500
    stain: tuple[float, ...] = (0.25, 1, 0.45)
    """The stain's relative absorption of red, green and blue."""
    optical_density: float = 0.9
    stain_variation: float = 0.1
    """How much grains differ in stain and density."""
    thickness_um: float = 20
    taxon_fractions: Mapping[str, float] | None = field(default_factory=lambda: TAXON_FRACTIONS)
    """The relative abundance of each named taxon. If None, every grain has a random morphology."""
    clumping_probability: float = 0.0
    """The probability that a grain is positioned next to an earlier one instead of at random."""

    @classmethod
    def generate_random(cls, rng: Rng) -> SlidePreparation:
        """Return a random preparation without named taxa, for varied training data."""
        blend = rng.dirichlet(np.full(len(_STAINS), 0.2)) @ _STAINS
        return cls(
            grains_per_mm2=sample_log_uniform(rng, 40, 350),
            debris_per_mm2=sample_log_uniform(rng, 60, 1800),
            specks_per_mm2=sample_log_uniform(rng, 100, 12_000),
            stain=tuple(blend / blend.max()),
            optical_density=sample_log_uniform(rng, 0.3, 1.6),
            stain_variation=rng.uniform(0.1, 0.5),
            thickness_um=rng.uniform(4, 26),
            taxon_fractions=None,
            clumping_probability=rng.uniform(0, 0.3),
        )


@dataclass(frozen=True)
class SlideObject:
    """One grain or piece of debris, centred at (`x_um`, `y_um`, `z_um`)."""

    class_name: str
    x_um: float
    y_um: float
    z_um: float
    sprite: Sprite
    absorption_rgb: Array
    refraction: float
    """The relative strength, from 0 to 1, of the bright fringe at the object's edge."""

    @property
    def box_um(self) -> Array:
        """The mask's bounding box on the slide: (left, top, right, bottom)."""
        columns, rows = (np.flatnonzero(self.sprite.mask.any(axis=axis)) for axis in (0, 1))
        box_px = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) - len(self.sprite.mask) / 2
        return np.asarray(box_px * SPRITE_UM_PER_PX + (self.x_um, self.y_um) * 2)


def generate_slide_objects(
    rng: Rng, size_um: tuple[float, float], preparation: SlidePreparation, cutouts: CutoutLibrary | None = None
) -> list[SlideObject]:
    """Return random grains and debris for an area of `size_um` (width, height). Some are taken from `cutouts`."""
    area_mm2 = size_um[0] * size_um[1] / 1e6
    cutouts = cutouts or CutoutLibrary()
    grain_stain = np.array(preparation.stain)
    grains: list[SlideObject] = []
    for _ in range(rng.poisson(preparation.grains_per_mm2 * area_mm2)):
        class_name, sprite = _generate_grain(rng, preparation, cutouts)
        position_um = _find_free_position(rng, size_um, sprite, grains, preparation.clumping_probability)
        grains.append(_create_stained_object(rng, preparation, class_name, position_um, sprite, grain_stain))
    debris = []
    for _ in range(rng.poisson(preparation.debris_per_mm2 * area_mm2)):
        cutout = _sample_cutout(rng, cutouts.debris)
        sprite = cutout.to_sprite(rng, sample_log_uniform(rng, 8, 80)) if cutout else draw_debris(rng)
        stain = (grain_stain, _BROWN_STAIN, _GREY_STAIN)[rng.choice(3, p=(0.5, 0.3, 0.2))]
        debris.append(_create_stained_object(rng, preparation, DEBRIS_CLASS, rng.uniform(0, size_um), sprite, stain))
    return grains + [slide_object for slide_object in debris if slide_object.sprite.mask.any()]


def _generate_grain(rng: Rng, preparation: SlidePreparation, cutouts: CutoutLibrary) -> tuple[str, Sprite]:
    if preparation.taxon_fractions:
        fractions = np.array(list(preparation.taxon_fractions.values()))
        taxon = list(preparation.taxon_fractions)[rng.choice(len(fractions), p=fractions / fractions.sum())]
        return taxon, draw_grain(rng, generate_taxon_morphology(rng, taxon))
    if cutout := _sample_cutout(rng, cutouts.grains):
        return GENERIC_POLLEN_CLASS, cutout.to_sprite(rng, sample_log_uniform(rng, 16, 90))
    return GENERIC_POLLEN_CLASS, draw_grain(rng, generate_random_morphology(rng))


def _sample_cutout(rng: Rng, sources: list[list[Cutout]]) -> Cutout | None:
    if not sources or rng.random() > _CUTOUT_PROBABILITY:
        return None
    source = sources[rng.integers(len(sources))]
    return source[rng.integers(len(source))]


def _estimate_radius_um(sprite: Sprite) -> float:
    return len(sprite.mask) * SPRITE_UM_PER_PX / 3


def _find_free_position(
    rng: Rng, size_um: tuple[float, float], sprite: Sprite, grains: list[SlideObject], clumping_probability: float
) -> Array:
    """Return a position at which `sprite` may touch or slightly overlap `grains`, but hides none of them."""
    radius_um = _estimate_radius_um(sprite)
    centres_um = np.array([(grain.x_um, grain.y_um) for grain in grains]).reshape(-1, 2)
    contact_distances_um = np.array([_estimate_radius_um(grain.sprite) for grain in grains]) + radius_um
    for _ in range(_MAX_PLACEMENT_ATTEMPTS):
        position_um = rng.uniform(0, size_um)
        if grains and rng.random() < clumping_probability:
            neighbour_index = rng.integers(len(grains))
            angle = rng.uniform(0, 2 * np.pi)
            distance_um = contact_distances_um[neighbour_index] * rng.uniform(0.8, 1.1)
            position_um = centres_um[neighbour_index] + distance_um * np.array([np.cos(angle), np.sin(angle)])
        if (np.hypot(*(centres_um - position_um).T) > 0.75 * contact_distances_um).all():
            break
    return np.asarray(position_um)


def _create_stained_object(
    rng: Rng, preparation: SlidePreparation, class_name: str, position_um: Array, sprite: Sprite, stain: Array
) -> SlideObject:
    is_debris = class_name == DEBRIS_CLASS
    other_stain = _STAINS[rng.integers(len(_STAINS))]
    hue = stain + (other_stain - stain) * rng.uniform(0, preparation.stain_variation)
    density = preparation.optical_density * rng.lognormal(0, 0.5 if is_debris else preparation.stain_variation)
    z_um = rng.uniform(-0.5, 0.5) * preparation.thickness_um * (1.5 if is_debris else 1)
    x_um, y_um = position_um
    absorption_rgb = (hue * density).astype(np.float32)
    return SlideObject(class_name, x_um, y_um, z_um, sprite, absorption_rgb, refraction=rng.uniform(0, 1))
