"""Collect the real and drawn objects of the training fields, in parallel, with the weight of each source."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from meltline_core.types import Array, ProgressCallback
from meltline_simulators import optics
from meltline_simulators.slides.sprite import Rng
from recipes.pollen import drawn_objects, real_objects
from recipes.pollen.cutouts import Cutout

Role = Literal["grain", "saccate", "debris", "droplet", "dust"]


class SourceSpec(NamedTuple):
    """One source of cutouts."""

    role: Role
    weight: float
    """The frequency of the source relative to the others of its role."""
    load_cutouts: Callable[[], list[Cutout]]
    refracted_count: int = 0
    """The number of refracting variants that are made from its cutouts."""


class CutoutSource(NamedTuple):
    """The loaded cutouts of a `SourceSpec`."""

    role: Role
    weight: float
    cutouts: list[Cutout]
    refracted_cutouts: list[Cutout]


@dataclass(frozen=True)
class ObjectLibrary:
    """Everything that a field is composed of."""

    sources: Sequence[CutoutSource]
    backgrounds: Sequence[Array]
    """Grey optical densities of real fields without pollen."""

    def sample_cutouts(self, rng: Rng, role: Role, count: int, refracted_fraction: float = 0) -> list[Cutout]:
        """Return `count` cutouts for one field, which has its own random mixture of the sources of `role`."""
        sources = [source for source in self.sources if source.role == role]
        weights = np.array([source.weight for source in sources])
        probabilities = rng.dirichlet(4 * weights / weights.sum())
        cutouts = []
        for source_index in rng.choice(len(sources), count, p=probabilities):
            source = sources[source_index]
            candidates = source.cutouts
            if source.refracted_cutouts and rng.random() < refracted_fraction:
                candidates = source.refracted_cutouts
            cutouts.append(candidates[int(rng.random() * len(candidates))])
        return cutouts


def list_drawn_sources(count: int = 500) -> list[SourceSpec]:
    """Return the sources that need no data. Each has at most `count` cutouts, so that they load in parallel."""

    def create_spec(role: Role, weight: float, draw: Callable[[Rng], Cutout], seed: int) -> SourceSpec:
        refracted_count = count // 2 if role in ("grain", "debris") else 0
        return SourceSpec(role, weight, partial(_draw_cutouts, draw, count, seed), refracted_count)

    def render_particles(kind: str, *styles: str) -> Callable[[Rng], Cutout]:
        return partial(drawn_objects.render_particle_cutout, kind, styles or optics.get_styles(kind))

    round_styles = [style for style in optics.get_styles("pollen") if "saccate" not in style]
    rendered_sources: list[tuple[Role, float, Callable[[Rng], Cutout]]] = [
        ("grain", 5, render_particles("pollen", *round_styles)),
        ("grain", 5, render_particles("pollen", *round_styles)),
        ("grain", 5, render_particles("pollen", *round_styles)),
        ("debris", 4, render_particles("dust")),
        ("debris", 3, render_particles("tephra")),
        ("debris", 2, render_particles("fibre")),
        ("droplet", 15, render_particles("bubble")),
    ]
    return [
        *(
            SourceSpec(role, weight, partial(_draw_cutouts, draw, count // 3, seed))
            for seed, (role, weight, draw) in enumerate(rendered_sources, start=20)
        ),
        *(create_spec("grain", 8, drawn_objects.draw_grain_cutout, seed) for seed in range(4)),
        *(create_spec("debris", 10, drawn_objects.draw_debris_cutout, seed) for seed in range(5, 9)),
        SourceSpec("saccate", 20, partial(_draw_cutouts, drawn_objects.draw_saccate_cutout, count // 4, 9)),
        create_spec("droplet", 80, drawn_objects.draw_droplet, 10),
        create_spec("dust", 80, drawn_objects.draw_dust_shadow, 11),
    ]


def list_real_sources(data_directory: Path) -> list[SourceSpec]:
    """Return the sources that are cut from the photographs in `data_directory`."""
    read_bazenova = partial(real_objects.read_bazenova_objects, data_directory)
    read_durand = partial(real_objects.read_durand_fossil_objects, data_directory)
    read_lifewatch = partial(real_objects.read_lifewatch_objects, data_directory)
    return [
        SourceSpec("grain", 18, partial(real_objects.read_durand_reference_grains, data_directory), 500),
        SourceSpec("grain", 14, partial(real_objects.read_olsson_grains, data_directory), 200),
        SourceSpec("grain", 11, partial(real_objects.read_nepal_grains, data_directory), 200),
        SourceSpec("grain", 7, partial(read_bazenova, "grain"), 150),
        SourceSpec("grain", 6, partial(read_durand, "grain"), 150),
        SourceSpec("saccate", 30, partial(read_bazenova, "saccate")),
        SourceSpec("saccate", 45, partial(read_durand, "saccate"), 80),
        SourceSpec("saccate", 5, partial(read_lifewatch, "Pollen", 240)),
        SourceSpec("debris", 20, partial(read_lifewatch, "Detritus", 900), 300),
        SourceSpec("debris", 18, partial(read_bazenova, "debris"), 150),
        SourceSpec("debris", 9, partial(read_durand, "debris"), 150),
        SourceSpec("debris", 8, partial(real_objects.read_ash_grains, data_directory, 4), 300),
        SourceSpec("debris", 4, partial(read_lifewatch, "Fibers", 300)),
        SourceSpec("debris", 3, partial(read_lifewatch, "Crustaceae-part", 200)),
        SourceSpec("debris", 2, partial(read_lifewatch, "Faecal_pellet", 200)),
        SourceSpec("droplet", 20, partial(read_lifewatch, "Bubbles", 200)),
        SourceSpec("dust", 20, partial(read_lifewatch, "Artefact", 500)),
    ]


def load_library(data_directory: Path, executor: Executor, report_progress: ProgressCallback) -> ObjectLibrary:
    """Return the library of all real and drawn sources."""
    background_futures = [
        executor.submit(read_backgrounds, data_directory)
        for read_backgrounds in (real_objects.read_diatom_backgrounds, real_objects.read_olsson_backgrounds)
    ]
    specs = list_real_sources(data_directory) + list_drawn_sources()
    sources = []
    for source in executor.map(load_source, specs, range(len(specs))):
        sources.append(source)
        report_progress("object sources", len(sources), len(specs))
    return ObjectLibrary(sources, [background for future in background_futures for background in future.result()])


def load_source(spec: SourceSpec, seed: int) -> CutoutSource:
    """Load the cutouts of `spec`, and make their refracting variants."""
    rng = np.random.default_rng([1, seed])
    cutouts = spec.load_cutouts()
    refracted_cutouts = [
        drawn_objects.render_refraction(rng, cutouts[index % len(cutouts)]) for index in range(spec.refracted_count)
    ]
    return CutoutSource(spec.role, spec.weight, cutouts, refracted_cutouts)


def _draw_cutouts(draw_cutout: Callable[[Rng], Cutout], count: int, seed: int) -> list[Cutout]:
    rng = np.random.default_rng([0, seed])
    return [draw_cutout(rng) for _ in range(count)]
