"""Labels recorded rows with a run's current model. A row's label depends only on what the run file stores of it.

The recorded model is the one that the workers run. A row that has neither a crop (image) nor an embedding retains that
model's class.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from meltline.analysis.analyser import build_prediction_labels, classify_crops, remove_labels
from meltline.pipeline.relabelling.planning import has_stored_embeddings, resolve_retained_class
from meltline_core.crop_buffer import CropBuffer
from meltline_core.heartbeat import send_heartbeat
from meltline_core.schema.particle_columns import (
    FEATURE_COLUMNS,
    PARTICLE_DTYPE,
    build_feature_matrix,
    concatenate_records,
)
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import ResultBatch
from meltline_core.types import Array, Columns
from meltline_models.classification.classifier import Classifier
from meltline_models.classification.linear.head import LinearHead
from meltline_models.classification.manifest import ClassifierModel
from meltline_results.model_history import build_recorded_config
from meltline_results.run_config import RunConfig
from meltline_results.storage import image_reader
from meltline_results.storage.model_change import build_history_columns, read_recorded_labels
from meltline_results.storage.reader import RunFileReader
from meltline_results.storage.schema import LABEL_COLUMNS

_logger = logging.getLogger(__name__)

_CROPS_PER_CALL = 256
"""Few enough for the slowest encoder to return between two heartbeats."""
_FAILURE_ALARM_DURATION_S = 60.0
"""The alarm outlasts the failed batch, so that the operator sees it even if the next batch succeeds."""
_SCALAR_LABEL_COLUMNS = ("class_index", "score", "novelty")

type _CropReader = Callable[[Array], CropBuffer]
"""Returns the crops at some ascending indices into a block of rows."""


class Relabeller:
    """The current model of `config`, loaded from `model`, which is None if it is the recorded model.

    It runs on the CPU, so that every process computes the same labels, and needs no file after it is constructed.
    """

    def __init__(self, config: RunConfig, model: ClassifierModel | None) -> None:
        self._config = config
        recorded_config = build_recorded_config(config)
        self._recorded_widths = recorded_config.column_widths
        self._classifier = Classifier(model, "cpu") if model else None
        self._head = LinearHead(model) if model and model.manifest.linear else None
        self._has_stored_embeddings = bool(model and has_stored_embeddings(config, model))
        index_by_name = {name: index for index, name in enumerate(config.class_names)}
        retained_names = (resolve_retained_class(config.naming, name) for name in recorded_config.class_names)
        self._retained_indices = np.array([index_by_name.get(name, 0) for name in retained_names])
        """The current class index of each recorded class."""
        self._last_failure_s: float | None = None

    @property
    def alarm_text(self) -> str:
        """The alarm if `relabel_batch` has recently left rows unlabelled because of an error, or an empty string."""
        if self._last_failure_s is None or time.monotonic() - self._last_failure_s > _FAILURE_ALARM_DURATION_S:
            return ""
        assert self._config.model
        return (
            f"the model {self._config.model.name} failed on some particles, which are unclassified and missing from "
            "class counts and triggers; the log has the error"
        )

    def label_stored_rows(self, reader: RunFileReader, row_slice: slice, embeddings: Array | None = None) -> Columns:
        """Return a block of `ModelChange.label_blocks`. `embeddings`, by the model's encoder, spare it the crops."""
        column_names = ["particle_id", "sample", "has_pixels", "crop_channels"]
        if self._classifier and self._classifier.manifest.features:
            column_names += [column.name for column in FEATURE_COLUMNS]
        rows = {name: reader.read_column("particles", name, row_slice) for name in column_names}
        if embeddings is None and self._has_stored_embeddings:
            embeddings = reader.read_column("particles", "embedding", row_slice)

        def read_crops(indices: Array) -> CropBuffer:
            image_columns = reader.read_rows("particles", image_reader.IMAGE_COLUMNS, row_slice.start + indices)
            return image_reader.read_crop_buffer(reader, image_columns)

        can_label = self._find_labelled_samples(reader.samples)[rows["sample"]]
        labels = self._label_rows(rows, read_recorded_labels(reader, row_slice), can_label, embeddings, read_crops)
        return labels | {"particle_id": rows["particle_id"]}

    def relabel_batch(self, batch: ResultBatch, sample: Sample) -> ResultBatch:
        """Return a worker's `batch` with the current model's labels, and with its own in `history_columns`."""
        if not len(batch.particles):
            return batch
        particles = concatenate_records([batch.particles], PARTICLE_DTYPE)  # A writable copy.
        outputs = batch.build_output_columns(self._recorded_widths)
        recorded_labels = {name: batch.particles[name] for name in _SCALAR_LABEL_COLUMNS}
        recorded_labels["probabilities"] = outputs["probabilities"]
        rows = {name: particles[name] for name in PARTICLE_DTYPE.names or ()}
        can_label = self._find_labelled_samples([sample]).repeat(len(particles))
        embeddings = outputs["embedding"] if self._has_stored_embeddings else None
        read_crops = batch.crops.select_rows
        try:
            labels = self._label_rows(rows, recorded_labels, can_label, embeddings, read_crops)
        except Exception:  # A crop that the model cannot process must not stop the recording.
            _logger.exception(
                "the model failed on %d particles of %s, which stay unlabelled", len(particles), sample.name
            )
            self._last_failure_s = time.monotonic()
            labels = self._label_rows(rows, recorded_labels, np.zeros_like(can_label), None, read_crops)
        for name in _SCALAR_LABEL_COLUMNS:
            particles[name] = labels[name]
        return replace(
            batch,
            particles=particles,
            probabilities=labels["probabilities"],
            embeddings=outputs["embedding"],
            history_columns=build_history_columns(self._config, recorded_labels, labels),
        )

    def _find_labelled_samples(self, samples: Sequence[Sample]) -> Array:
        card = self._config.model
        return np.array([bool(card and card.can_label(s) and not card.is_out_of_range(s)) for s in samples], bool)

    def _label_rows(
        self,
        rows: Columns,
        recorded_labels: Columns,
        can_label: Array,
        embeddings: Array | None,
        read_crops: _CropReader,
    ) -> Columns:
        """Return the `LABEL_COLUMNS` and `model_index` of `rows`."""
        model_indices = np.full(len(can_label), self._config.model_index, np.int16)
        if self._classifier is None:
            labels = {name: values.copy() for name, values in recorded_labels.items()}
        else:
            has_embedding = np.zeros(len(can_label), bool) if embeddings is None else embeddings.any(axis=1)
            has_crop = rows["crop_channels"] > 0
            crop_indices = np.flatnonzero(can_label & has_crop & ~has_embedding)
            labels = self._predict_labels(rows, embeddings, crop_indices, read_crops)
            is_retained = can_label & rows["has_pixels"] & ~has_crop & ~has_embedding
            labels["class_index"][is_retained] = self._retained_indices[recorded_labels["class_index"][is_retained]]
            labels["score"][is_retained] = recorded_labels["score"][is_retained]
            model_indices[is_retained] = 0
        remove_labels(labels, ~can_label)
        return labels | {"model_index": model_indices}

    def _predict_labels(
        self, rows: Columns, embeddings: Array | None, crop_indices: Array, read_crops: _CropReader
    ) -> Columns:
        """Label the rows at `crop_indices` from their crops, and the others from any `embeddings`."""
        assert self._classifier
        manifest = self._classifier.manifest
        labels = _create_missing_labels(len(rows["has_pixels"]), self._config.column_widths["probabilities"])
        if self._head and embeddings is not None:
            predictions = self._head(embeddings, build_feature_matrix(rows) if manifest.features else None)
            self._store_labels(labels, slice(None), build_prediction_labels(manifest, predictions))
        for start in range(0, len(crop_indices), _CROPS_PER_CALL):
            send_heartbeat()
            indices = crop_indices[start : start + _CROPS_PER_CALL]
            selected_rows = {name: values[indices] for name, values in rows.items()}
            self._store_labels(labels, indices, classify_crops(self._classifier, read_crops(indices), selected_rows))
        return labels

    def _store_labels(self, labels: Columns, indices: Array | slice, new_labels: Columns) -> None:
        """Write `new_labels` at `indices`, with the run's retained classes between the model's own and `unknown`."""
        probabilities = new_labels["probabilities"]
        retained_count = labels["probabilities"].shape[1] - probabilities.shape[1]
        is_unknown = new_labels["class_index"] == probabilities.shape[1]
        retained_probabilities = np.repeat(probabilities[:, :1], retained_count, axis=1)  # 0, or NaN if unlabelled
        new_labels = new_labels | {
            "class_index": new_labels["class_index"] + np.where(is_unknown, retained_count, 0),
            "probabilities": np.concatenate([probabilities, retained_probabilities], axis=1),
        }
        for name in LABEL_COLUMNS:
            labels[name][indices] = new_labels[name]


def _create_missing_labels(row_count: int, probability_count: int) -> Columns:
    return {
        "class_index": np.zeros(row_count, np.int16),
        "score": np.full(row_count, np.nan, np.float32),
        "novelty": np.full(row_count, np.nan, np.float32),
        "probabilities": np.full((row_count, probability_count), np.nan, np.float32),
    }
