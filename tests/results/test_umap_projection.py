"""The projection of a map keeps neighbours together, is repeatable, and accepts degenerate vectors."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from meltline_results.umap_projection import project_vectors

pytestmark = pytest.mark.unit


def test_clusters_that_overlap_in_two_principal_components_are_separated():
    rng = np.random.default_rng(0)
    labels = np.arange(720) % 12
    vectors = 8 * np.eye(12)[labels] + rng.normal(size=(720, 12))
    fitted_points, other_points = project_vectors(vectors[:600], vectors[600:])
    nearest_rows = cdist(fitted_points, fitted_points).argsort(axis=1)[:, 1]
    assert (labels[nearest_rows] == labels[:600]).mean() > 0.98
    assert (labels[cdist(other_points, fitted_points).argmin(axis=1)] == labels[600:]).mean() > 0.98
    assert (project_vectors(vectors[:600], vectors[:0])[0] == fitted_points).all()


def test_many_duplicates_do_not_spread_the_layout():
    vectors = np.random.default_rng(0).integers(-100, 100, (300, 64))
    vectors[:200] = 0
    points, _ = project_vectors(vectors, vectors[:0])
    assert np.ptp(points, axis=0).max() < 40


@pytest.mark.parametrize("vectors", [np.zeros((40, 8), "i1"), np.eye(3), np.arange(5)[:, None]])
def test_degenerate_vectors_get_finite_points(vectors):
    for points in project_vectors(vectors, vectors):
        assert points.shape == (len(vectors), 2)
        assert np.isfinite(points).all()
