"""Label a range of a run file's particles with another model. This runs in a thread, or on a worker of a cluster."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from meltline.analysis.analyser import build_prediction_labels, classify_crops
from meltline.pipeline.version_check import check_software_version, open_verified_models
from meltline_core.crop_buffer import CROP_SHAPE_COLUMNS, CropBuffer, stack_crop_shapes
from meltline_core.errors import ModelError, OutputError
from meltline_core.schema.particle_columns import build_feature_matrix
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array, Columns
from meltline_models.classification.linear.head import LinearHead
from meltline_models.execution_providers import join_providers
from meltline_results.storage import image_reader
from meltline_results.storage.reader import RunFileReader, open_run_file

if TYPE_CHECKING:
    from meltline_models.classification.classifier import Classifier
    from meltline_models.classification.two_stage import TwoStageClassifier

_load_lock = threading.Lock()
"""Makes the threads of a process share one loaded classifier."""


class ClassifierSpec(NamedTuple):
    """The arguments with which a worker loads and verifies the classifier. They are also its cache key."""

    locations: tuple[str, ...]
    sha256s: frozenset[str]
    device: ComputeDevice
    software_version: str


class LabelTask(NamedTuple):
    """The particle rows `row_slice` of the run file at `run_path`."""

    run_path: Path
    run_id: str
    classifier_spec: ClassifierSpec
    row_slice: slice
    can_label: Array
    features: Columns
    uses_stored_embeddings: bool
    """Whether the classifier is linear, and the run was recorded with its encoder."""


def label_rows(task: LabelTask) -> tuple[str, Columns]:
    """Return the execution provider, and the columns of `classify_crops` for the rows of `task`."""
    with _load_lock:
        classifier, head = _load_classifier(task.classifier_spec)
    if task.uses_stored_embeddings:
        assert head
        return _label_from_embeddings(task, head)
    with _open_run(task) as reader:
        crops = _read_crops(reader, task.row_slice, with_clouds=bool(classifier.manifest.cloud))
    labels = classify_crops(classifier, crops.filter_pixels(task.can_label), task.features)
    return classifier.provider, labels


def _label_from_embeddings(task: LabelTask, head: LinearHead) -> tuple[str, Columns]:
    """Return what `label_rows` does. Only a crop without a stored embedding passes through the encoder."""
    with _open_run(task) as reader:
        provider = reader.execution_provider
        has_crop = _read_crop_shapes(reader, task.row_slice)[:, 0] > 0
        embeddings = reader.read_column("particles", "embedding", task.row_slice)
    embeddings[~task.can_label] = 0
    is_missing = task.can_label & has_crop & ~embeddings.any(axis=1)
    if is_missing.any():
        new_provider, labels = label_rows(task._replace(can_label=is_missing, uses_stored_embeddings=False))
        embeddings[is_missing] = labels["embeddings"][is_missing]
        provider = join_providers([provider, new_provider])
    predictions = head(embeddings, build_feature_matrix(task.features) if head.manifest.features else None)
    return provider, build_prediction_labels(head.manifest, predictions)


@lru_cache(maxsize=1)
def _load_classifier(spec: ClassifierSpec) -> tuple[Classifier | TwoStageClassifier, LinearHead | None]:
    """Return the classifier of `spec`, and its head if it is linear."""
    check_software_version(spec.software_version)
    model_set = open_verified_models(spec.locations, spec.sha256s)
    model = model_set.classifier
    return model_set.create_classifier(spec.device), LinearHead(model) if model and model.manifest.linear else None


@contextlib.contextmanager
def _open_run(task: LabelTask) -> Iterator[RunFileReader]:
    if not task.run_path.exists():
        raise OutputError(f"{socket.gethostname()} cannot see {task.run_path}; workers need the same paths")
    with open_run_file(task.run_path) as reader:
        if reader.run_id != task.run_id:
            raise OutputError(f"a worker has another run at {task.run_path}")
        yield reader


def _read_crop_shapes(reader: RunFileReader, row_slice: slice) -> Array:
    """Return `CropBuffer.shapes` of the rows. Raise `ModelError` if a particle's crop was not stored."""
    shapes = stack_crop_shapes({name: reader.read_column("particles", name, row_slice) for name in CROP_SHAPE_COLUMNS})
    is_crop_missing = reader.read_column("particles", "has_pixels", row_slice) & (shapes[:, 0] == 0)
    if is_crop_missing.any():
        raise ModelError("some of this run's crops were not kept, so another model would miscount; process it again")
    return shapes


def _read_crops(reader: RunFileReader, row_slice: slice, with_clouds: bool) -> CropBuffer:
    shapes = _read_crop_shapes(reader, row_slice)
    start_offset = reader.read_column("particles", "crop_offset", row_slice)[0]
    pixels = reader.read_column("crops", "pixels", slice(start_offset, start_offset + shapes.prod(axis=1).sum()))
    clouds_um = []
    if with_clouds:
        column_names = (*image_reader.IMAGE_COLUMNS, *image_reader.CLOUD_COLUMNS)
        rows = {name: reader.read_column("particles", name, row_slice) for name in column_names}
        clouds_um = [points_um for _, points_um in image_reader.iter_clouds(reader, rows)]
    return CropBuffer(pixels, shapes, clouds_um)
