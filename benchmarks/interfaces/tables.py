"""Time the assemblage methods and figures on a table of counts. `benchmarks.assemblage` times `mixture`."""

import numpy as np
import pandas as pd

from benchmarks.interfaces.timing import WORKSPACE, Group, Timings, create_workspace, time_commands
from tests.helpers.archives import METADATA_PATH

_TAXON_COUNT = 80
_OBJECTS_PER_SAMPLE = 300
_SECTORS_PER_SLIDE = 10


def measure_timings(sample_count: int) -> Timings:
    """Yield the timings for `sample_count` samples."""
    create_workspace({"metadata.toml": METADATA_PATH})
    build_count_table(sample_count).to_csv(WORKSPACE / "counts.csv", index_label="Sample")
    yield from time_commands(
        *(f"assemblage {method} counts.csv -o out" for method in ("composition", "pca", "cluster", "chi-square")),
        "assemblage export counts.csv -o out.tlx --metadata metadata.toml",
        "plot diagram counts.csv --show-above 12 -o out.pdf",
        "plot pca counts.csv -o out.pdf",
        "plot tree counts.csv -o out.pdf",
    )


def build_count_table(sample_count: int) -> pd.DataFrame:
    """Return random counts. The sectors of each slide differ, so that `chi-square` draws all its random tables."""
    rng = np.random.default_rng(1)
    fractions = rng.dirichlet(9 / np.arange(1, _TAXON_COUNT + 1) ** 0.7, sample_count)
    table = pd.DataFrame(rng.multinomial(_OBJECTS_PER_SAMPLE, fractions)).add_prefix("Taxon ")
    table.insert(0, "Depth (cm)", table.index)
    table.insert(0, "Slide", [f"L{index // _SECTORS_PER_SLIDE}" for index in table.index])
    return table.rename(index="S{}".format)


GROUP = Group(measure_timings, f"synthetic samples of {_TAXON_COUNT} taxa", (20, 2000))
