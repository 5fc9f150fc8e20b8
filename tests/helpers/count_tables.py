"""Build small `Counts` matrices, and mixtures of real leaf counts with known weights."""

import numpy as np

from meltline_results.assemblage.counts import Counts


def create_counts(amounts, **labels):
    """Return `amounts` as counts of the samples s0, s1, ... and the taxa t0, t1, ..."""
    amounts = np.array(amounts, float)
    sample_count, taxon_count = amounts.shape
    samples = [f"s{index}" for index in range(sample_count)]
    taxa = [f"t{index}" for index in range(taxon_count)]
    return Counts("made", samples, taxa, amounts, labels=labels)


def sample_leaf_mixture(leaf_counts, species_weights, object_count, rng, plants_per_species=1):
    """Return a mixture that is drawn equally from some leaves of each species, and the other leaves as references."""
    rows_by_species = leaf_counts.group_rows_by_label("Species")
    held_out_rows = [rng.choice(rows, plants_per_species, replace=False) for rows in rows_by_species.values()]
    amounts = np.zeros(len(leaf_counts.taxa))
    for weight, rows in zip(species_weights, held_out_rows, strict=True):
        objects_per_leaf = round(weight * object_count / plants_per_species)
        for row in rows:
            amounts += rng.multivariate_hypergeometric(leaf_counts.amounts[row].astype(int), objects_per_leaf)
    references = leaf_counts.select_samples(~np.isin(np.arange(len(leaf_counts.samples)), held_out_rows))
    return Counts("blend", ["blend"], leaf_counts.taxa, amounts[None]), references
