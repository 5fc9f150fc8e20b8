"""Define which particles are counted, and with what weight.

Summaries, the dashboard, exports, bins, assemblages and audits all use these functions, so that their counts agree.

A row is one image (sighting) of a particle, and `flags` computes its `weight` and its `sighting` number. The size
window is the range of diameters that the user chose to count.
"""

import numpy as np

from meltline_core.settings.pipeline import ResultSettings
from meltline_core.types import Array, Columns


def is_in_size_window(diameters_um: Array, settings: ResultSettings) -> Array:
    """Return which diameters are in the inclusive size window. An unknown size is outside any window that is set."""
    diameters_um = np.asarray(diameters_um, np.float64)
    min_um, max_um = settings.size_range_um
    if not (min_um or max_um):
        return np.ones(len(diameters_um), bool)
    return np.asarray((diameters_um > 0) & (diameters_um >= (min_um or 0)) & (diameters_um <= (max_um or np.inf)))


def compute_row_weights(rows: Columns, settings: ResultSettings) -> Array:
    """Return each row's contribution to a concentration, from its `weight` and `diameter_abd_um`."""
    return np.asarray(rows["weight"].astype(np.float64) * is_in_size_window(rows["diameter_abd_um"], settings))


def is_counted(rows: Columns, settings: ResultSettings) -> Array:
    """Return which rows are in `counted`: the first sighting of each particle that contributes to a concentration.

    `rows` needs `weight`, `sighting` and `diameter_abd_um`. The caller selects the sample, bin or fluid type.
    """
    return np.asarray((compute_row_weights(rows, settings) > 0) & (rows["sighting"] == 1))


def compute_class_factors(class_weights: Array, is_labelled: bool) -> Array:
    """Return the factor that scales each class's weight to include its part of the unlabelled particles (class 0).

    `class_weights` is the summed weight of each class. The factor is 0 for a class that could not have been observed.
    If there are no particles, that is class 0 if `is_labelled` (a model classifies the sample), and else the others.
    """
    total_weight = class_weights.sum()
    labelled_weight = class_weights[1:].sum()
    factors = np.zeros(len(class_weights))
    if labelled_weight > 0:
        factors[1:] = total_weight / labelled_weight
    elif is_labelled and not total_weight:
        factors[1:] = 1
    else:
        factors[:1] = 1
    return factors


def compute_mean_densities(densities_g_cm3: Array, volumes_um3: Array) -> Array:
    """Return the class densities, with that of class 0 replaced by the labelled particles' mean, if there are any."""
    densities_g_cm3 = np.array(densities_g_cm3, float)
    if volumes_um3[1:].any():
        densities_g_cm3[0] = (densities_g_cm3[1:] * volumes_um3[1:]).sum() / volumes_um3[1:].sum()
    return densities_g_cm3
