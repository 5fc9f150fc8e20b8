"""Measurement of an object's point cloud in µm, and its sampling and grouping for a PointNet++ classifier."""

import contextlib
from collections.abc import Sequence

import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array

_OUTLIER_PERCENT = 0.5
_MAX_HULL_POINTS = 2000


def measure_point_cloud(points_um: Array) -> dict[str, float]:
    """Return the 3D measurements of (n, 3) `points_um`, keyed by particle column name.

    A few points are assigned to a wrong plane, so the outermost are excluded from the extents and the hull.
    """
    from scipy.spatial import ConvexHull, QhullError

    centred = points_um - points_um.mean(axis=0)
    principal_axes = np.linalg.eigh(centred.T @ centred)[1]
    # The coordinates along the three principal axes, then along the optical axis.
    coordinates = np.column_stack([centred @ principal_axes, centred[:, 2]])
    minima, maxima = np.percentile(coordinates, (_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT), axis=0)
    extents_um = maxima - minima
    thickness_um, width_um, length_um = np.sort(extents_um[:3])
    inliers = coordinates[((coordinates >= minima) & (coordinates <= maxima)).all(axis=1), :3]
    hull_volume_um3 = 0.0
    with contextlib.suppress(QhullError, ValueError):  # A flat cloud has no 3D hull.
        hull_volume_um3 = ConvexHull(inliers[:: len(inliers) // _MAX_HULL_POINTS + 1]).volume
    return {
        "points": float(len(points_um)),
        "focus_um": float(points_um[:, 2].mean()),
        "height_um": float(extents_um[3]),
        "length_3d_um": float(length_um),
        "width_3d_um": float(width_um),
        "thickness_3d_um": float(thickness_um),
        "hull_volume_um3": float(hull_volume_um3),
    }


def sample_point_cloud(points_um: Array, point_count: int, centre_count: int) -> Array:
    """Return a deterministic sample of `point_count` points, centred and scaled to the unit sphere.

    The first `centre_count` points are in farthest-point order. Points repeat if the cloud is smaller than the sample.
    """
    permutation = np.random.default_rng(0).permutation(len(points_um))
    points = np.resize(points_um[permutation[:point_count]], (point_count, 3)).astype(np.float32)
    points -= points.mean(axis=0)
    points /= max(float(np.linalg.norm(points, axis=1).max()), 1e-6)
    _order_by_farthest_point(points, centre_count)
    return points


def find_neighbourhoods(
    points: Array, centre_counts: Sequence[int], radii: Sequence[float], neighbour_counts: Sequence[int]
) -> list[Array]:
    """Return, for each level, the (centres, neighbours) indices of the previous level's points within its radius."""
    neighbourhoods = []
    candidates = points
    for centre_count, radius, neighbour_count in zip(centre_counts, radii, neighbour_counts, strict=True):
        neighbourhoods.append(_find_neighbours_in_radius(candidates, centre_count, radius, neighbour_count))
        candidates = points[:centre_count]
    return neighbourhoods


@compile_kernel
def _compute_squared_distance(first: Array, second: Array) -> float:
    return float((first[0] - second[0]) ** 2 + (first[1] - second[1]) ** 2 + (first[2] - second[2]) ** 2)


@compile_kernel
def _order_by_farthest_point(points: Array, centre_count: int) -> None:
    """Reorder `points` in place so that each of the first `centre_count` is the farthest from those before it."""
    min_distances = np.full(len(points), np.inf)
    for rank in range(1, centre_count):
        for index in range(rank, len(points)):
            min_distances[index] = min(min_distances[index], _compute_squared_distance(points[index], points[rank - 1]))
        farthest_index = rank + min_distances[rank:].argmax()
        points[rank], points[farthest_index] = points[farthest_index].copy(), points[rank].copy()
        min_distances[farthest_index] = min_distances[rank]


@compile_kernel
def _find_neighbours_in_radius(points: Array, centre_count: int, radius: float, neighbour_count: int) -> Array:
    """Return the first neighbours of each centre. Each row starts with the centre's index and is padded with it."""
    neighbour_indices = np.empty((centre_count, neighbour_count), np.int32)
    for centre_index in range(centre_count):
        neighbour_indices[centre_index] = centre_index
        filled_count = 1
        for index in range(len(points)):
            if filled_count >= neighbour_count:
                break
            if index != centre_index and _compute_squared_distance(points[index], points[centre_index]) < radius**2:
                neighbour_indices[centre_index, filled_count] = index
                filled_count += 1
    return neighbour_indices
