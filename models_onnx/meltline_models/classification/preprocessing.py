"""Convert crops, measurements and point clouds to network inputs. Training and inference both use these functions.

A crop is the image of one particle, and its view is the network's image input. `features` are measurements, with one
row for each crop and one column for each of `FEATURE_NAMES`.
"""

import logging
from collections.abc import Mapping

import numpy as np

from meltline_core.crop_buffer import CropBuffer
from meltline_core.schema.particle_columns import FEATURE_COLUMNS
from meltline_core.types import Array, Columns
from meltline_imaging.point_clouds import find_neighbourhoods, sample_point_cloud
from meltline_imaging.preprocessing.aligned import align_crops
from meltline_imaging.preprocessing.resized import resize_crops
from meltline_models.classification.manifest import CloudSampling, FeatureScaling, Preprocessing

_logger = logging.getLogger(__name__)

FEATURE_NAMES = [column.name for column in FEATURE_COLUMNS]
_MAX_MISSING_FEATURE_FRACTION = 0.1
UNPORTABLE_FEATURE_NAMES = ("feret_angle_max_deg", "feret_angle_min_deg", "circle_fit", "symmetry")
"""The angles depend only on a particle's orientation. The other two differ between the vendor and meltline."""
_MIN_MEASURED_FRACTION = 0.98
"""A feature is used only if at least this fraction of every class's images have a value for it."""
_MAX_LISTED_FEATURES = 3
_MAX_Z_SCORE = 6.0


def build_network_inputs(
    crops: CropBuffer,
    features: Array | None,
    preprocessing: Preprocessing,
    scaling: Mapping[str, FeatureScaling],
    cloud_sampling: CloudSampling | None = None,
) -> Columns:
    """Return the inputs by name, with one row for each crop.

    `view` is uint8, with one channel unless the network uses colour; apply `normalise_view` to each batch of it.
    `log_span_px` holds the log length and log breadth.
    """
    if preprocessing.method == "aligned":
        view, log_span_px = align_crops(crops, preprocessing.height_px, preprocessing.width_px)
    else:
        channel_count = 1 if preprocessing.is_grey else 3
        is_padded = preprocessing.method == "padded"
        view = resize_crops(crops, channel_count, preprocessing.height_px, preprocessing.width_px, is_padded)
        descending_sides_px = -np.sort(-crops.shapes[:, :2])
        log_span_px = np.log(np.maximum(descending_sides_px, 1)).astype(np.float32)
    inputs = {"view": view, "log_span_px": log_span_px}
    if cloud_sampling:
        inputs |= _build_cloud_inputs(crops, cloud_sampling)
    if scaling:
        inputs["features"] = np.nan_to_num(standardise_features(features, len(crops), scaling))
    return inputs


def normalise_view(view: Array, preprocessing: Preprocessing) -> Array:
    """Convert uint8 views of shape (crops, channels, height, width) to the network's channels, scaling and layout."""
    if view.shape[1] != preprocessing.channels:
        view = view.repeat(preprocessing.channels, axis=1)
    if preprocessing.deviation:
        mean = np.array(preprocessing.mean, np.float32)[:, None, None]
        deviation = np.array(preprocessing.deviation, np.float32)[:, None, None]
        view = (view - mean) / deviation
    if preprocessing.channels_last:
        view = view.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(view)


def has_clouds(crops: CropBuffer) -> Array:
    """Return for each crop whether it has a non-empty point cloud."""
    if not len(crops.point_clouds_um):
        return np.zeros(len(crops), bool)
    return np.array([len(cloud) > 0 for cloud in crops.point_clouds_um], bool)


def has_features(features: Array | None, row_count: int, scaling: Mapping[str, FeatureScaling]) -> Array:
    """Return for each row whether it has enough of the features in `scaling` to be classified.

    A very small particle can lack one or two shape features, which are then replaced by their means.
    """
    missing_counts = np.isnan(_select_features(features, row_count, scaling)).sum(axis=1)
    return np.asarray(missing_counts <= _MAX_MISSING_FEATURE_FRACTION * len(scaling))


def describe_missing_features(features: Array | None, row_count: int, scaling: Mapping[str, FeatureScaling]) -> str:
    """Return the names of the missing features if no row can be classified, and otherwise an empty string."""
    if not row_count or has_features(features, row_count, scaling).any():
        return ""
    is_missing = np.isnan(_select_features(features, row_count, scaling)).any(axis=0)
    names = [name for index, name in enumerate(scaling) if np.ravel(is_missing)[index]]
    description = ", ".join(names[:_MAX_LISTED_FEATURES])
    if len(names) > _MAX_LISTED_FEATURES:
        description += f" and {len(names) - _MAX_LISTED_FEATURES} more"
    return description


def warn_about_estimated_features(model_name: str, missing_features: str) -> None:
    """Log that a linear classifier estimates the features that `describe_missing_features` named."""
    _logger.warning(
        "%s takes measurements that this input lacks (%s); it estimates them from the images, which is less accurate",
        model_name,
        missing_features,
    )


def list_measured_features(features: Array, labels: Array) -> list[str]:
    """Return the features that every class has. One that only some classes have would leak their labels."""
    fractions_by_class = [np.isfinite(features[labels == label]).mean(axis=0) for label in np.unique(labels)]
    min_fractions = np.min(fractions_by_class, axis=0)
    return [
        name for name, fraction in zip(FEATURE_NAMES, min_fractions, strict=True) if fraction >= _MIN_MEASURED_FRACTION
    ]


def fit_feature_scaling(
    features: Array, feature_names: list[str], use_asinh: bool, weights: Array | None = None
) -> dict[str, FeatureScaling]:
    """Return the scaling of each of `feature_names`, from its finite values and the row `weights`."""
    scaling = {}
    for name in feature_names:
        column = features[:, FEATURE_NAMES.index(name)].astype(np.float64)
        is_finite = np.isfinite(column)
        values = column[is_finite]
        value_weights = None if weights is None else weights[is_finite]
        knee = None
        if use_asinh:
            knee = float(np.median(np.abs(values))) or 1.0
            values = np.arcsinh(values / knee)
        mean = np.average(values, weights=value_weights)
        deviation = np.sqrt(np.average((values - mean) ** 2, weights=value_weights))
        scaling[name] = FeatureScaling(mean=mean, deviation=deviation if np.ptp(values) else 1.0, knee=knee)
    return scaling


def _build_cloud_inputs(crops: CropBuffer, sampling: CloudSampling) -> Columns:
    """Return the inputs of PointNet++, with zeros for crops that have no point cloud."""
    points = np.zeros((len(crops), sampling.points, 3), np.float32)
    log_point_counts = np.zeros((len(crops), 1), np.float32)
    near_indices = np.zeros((len(crops), sampling.centres[0], sampling.neighbours[0]), np.int32)
    far_indices = np.zeros((len(crops), sampling.centres[1], sampling.neighbours[1]), np.int32)
    for row in np.flatnonzero(has_clouds(crops)).tolist():
        cloud_um = crops.point_clouds_um[row]
        points[row] = sample_point_cloud(cloud_um, sampling.points, sampling.centres[0])
        log_point_counts[row] = np.log10(len(cloud_um))
        near_indices[row], far_indices[row] = find_neighbourhoods(
            points[row], sampling.centres, sampling.radii, sampling.neighbours
        )
    return {"points": points, "near": near_indices, "far": far_indices, "log_points": log_point_counts}


def _select_features(features: Array | None, row_count: int, scaling: Mapping[str, FeatureScaling]) -> Array:
    """Return the columns in `scaling`, with NaN for every missing or infinite value."""
    if features is None:
        return np.full((row_count, len(scaling)), np.nan)
    values = features[:, [FEATURE_NAMES.index(name) for name in scaling]]
    return np.where(np.isfinite(values), values, np.nan)


def standardise_features(features: Array | None, row_count: int, scaling: Mapping[str, FeatureScaling]) -> Array:
    """Return the z-scores of the columns in `scaling`, with NaN for every missing value."""
    values = _select_features(features, row_count, scaling)
    parameters = [(feature.knee or np.nan, feature.mean, feature.deviation) for feature in scaling.values()]
    knees, means, deviations = np.array(parameters).reshape(-1, 3).T
    has_knee = np.isfinite(knees)
    z_scores = (np.where(has_knee, np.arcsinh(values / knees), values) - means) / deviations
    z_scores = np.where(has_knee, z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE), z_scores)
    return np.asarray(z_scores, np.float32)
