"""Select and standardise the measurements that a linear head takes beside the embedding, and estimate missing ones."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from meltline_core.types import Array
from meltline_models.classification.linear.exact_products import round_for_exact_products
from meltline_models.classification.linear.examples import LabelledEmbeddings
from meltline_models.classification.linear.solver import LinearMap, fit_linear_map
from meltline_models.classification.linear.weights import LinearWeights, impute_measurements
from meltline_models.classification.manifest import FeatureScaling
from meltline_models.classification.novelty import select_example_rows
from meltline_models.classification.preprocessing import (
    FEATURE_NAMES,
    UNPORTABLE_FEATURE_NAMES,
    fit_feature_scaling,
    list_measured_features,
    standardise_features,
)

_EXCLUDED_FEATURE_NAMES = (*UNPORTABLE_FEATURE_NAMES, "intensity", "sum_intensity")
"""The intensities follow the lamp. The embedding has the contrast with the background instead."""


@dataclass(frozen=True)
class MeasurementModel:
    """The scaling of the selected measurements, and the regression that estimates them from an embedding."""

    scaling: dict[str, FeatureScaling]
    imputation: LinearMap

    @classmethod
    def from_examples(cls, examples: LabelledEmbeddings) -> Self:
        """Select the measurements that vary and that every class has. Their values are not compared with the labels."""
        scaling = {}
        if examples.features is not None:
            names = list_measured_features(examples.features, examples.labels)
            names = [
                name
                for name in names
                if name not in _EXCLUDED_FEATURE_NAMES and _has_variation(examples.features, name)
            ]
            scaling = fit_feature_scaling(examples.features, names, use_asinh=True)
        if not scaling:
            return cls({}, LinearMap(np.empty((examples.embeddings.shape[1], 0)), np.empty(0)))
        assert examples.features is not None
        rows = select_example_rows(examples.labels)
        measurements = np.nan_to_num(standardise_features(examples.features[rows], len(rows), scaling))
        imputation = fit_linear_map(examples.embeddings[rows], measurements)
        return cls(scaling, LinearMap(round_for_exact_products(imputation.weights), imputation.bias))

    def compute_measurements(self, examples: LabelledEmbeddings) -> Array:
        """Return the standardised measurements of `examples`, with estimates for the missing ones."""
        measurements = standardise_features(examples.features, len(examples.labels), self.scaling)
        return impute_measurements(examples.embeddings, measurements, *self.imputation)

    def add_imputation(self, weights: LinearWeights) -> LinearWeights:
        """Return `weights` with this model's regression."""
        return replace(weights, imputation_weights=self.imputation.weights, imputation_bias=self.imputation.bias)


def _has_variation(features: Array, name: str) -> bool:
    values = features[:, FEATURE_NAMES.index(name)]
    values = values[np.isfinite(values)]
    return not np.allclose(values, values[0], rtol=1e-4, atol=0)
