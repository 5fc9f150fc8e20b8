"""Analyses a group of work items in a worker, and packs the particles into a batch for the recorder.

A work item is a frame, an image, a range of rows or a window of a slide. An `ItemAnalyser` finds and measures its
particles. This module does the rest: it assigns their ids, classifies them and selects the crops (images) to store.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from meltline.analysis.item_result import ItemAnalyser, ItemResult, concatenate_images
from meltline_calibration.particle_features import fill_missing_features
from meltline_core.crop_buffer import CropBuffer
from meltline_core.geometry import convert_points_to_um
from meltline_core.limits import MAX_PARTICLES_PER_FRAME
from meltline_core.schema.particle_columns import (
    FRAME_DTYPE,
    PARTICLE_DTYPE,
    PARTICLE_ID_RANGE,
    build_feature_matrix,
    concatenate_records,
)
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import LoadedWork, ResultBatch, WorkItem, WorkItemGroup
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.types import Array, Columns
from meltline_imaging.collage import pack_masks
from meltline_results.run_config import RunConfig

if TYPE_CHECKING:
    from meltline_models.classification.classifier import Classifier
    from meltline_models.classification.manifest import ClassifierManifest
    from meltline_models.classification.predictions import Predictions
    from meltline_models.classification.two_stage import TwoStageClassifier
    from meltline_models.model_set import ModelSet

_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FLOAT_MANTISSA_BITS = 53


class Analyser:
    """Turns loaded work into a batch for the recorder. A `Modality` creates it."""

    def __init__(
        self,
        run_config: RunConfig,
        model_set: ModelSet | None,
        item_analysers: Mapping[str, ItemAnalyser],
        detector_provider: str = "",
    ) -> None:
        """`item_analysers` gives, for each kind of work, the function that finds and measures its particles."""
        self._run_config = run_config
        self._item_analysers = {"rejected": _report_rejections, **item_analysers}
        keep_crops = run_config.settings.storage.keep_crops
        self._crop_keep_fractions = np.array([keep_crops.get(name, 1.0) for name in run_config.class_names])
        self._classifier = None
        self.provider = detector_provider
        """The ONNX Runtime execution provider of the detector, or else of the classifier; empty with no model."""
        if model_set and model_set.classifier:
            self._classifier = model_set.create_classifier(run_config.settings.pipeline.device)
            self.provider = detector_provider or self._classifier.provider

    def __call__(self, loaded_work: LoadedWork) -> tuple[ResultBatch | None, list[int]]:
        """Return the batch of finished items, if any, and the indices of the items to retry once their files change."""
        work = loaded_work.work
        items = []
        results = []
        retry_indices = []
        all_results = self._item_analysers[work.kind](loaded_work)
        for index, (item, result) in enumerate(zip(work.items, all_results, strict=True)):
            if result.is_unreachable or (result.error_message and not loaded_work.is_final):
                retry_indices.append(index)
                continue
            reason = replace_surrogates(result.error_message)
            items.append(item._replace(name=replace_surrogates(item.name), reason=reason))
            results.append(result)
        batch = self._build_batch(work, items, results) if items else None
        return batch, retry_indices

    def _build_batch(self, work: WorkItemGroup, items: list[WorkItem], results: list[ItemResult]) -> ResultBatch:
        sample = work.sample
        particles = concatenate_records([result.particles for result in results], PARTICLE_DTYPE)
        particle_counts = [len(result.particles) for result in results]
        particles["item"] = np.repeat(np.arange(len(items)), particle_counts)
        particles["particle_id"] = _compute_particle_ids(work, items, particle_counts)
        fill_missing_features(particles, sample.um_per_px, sample.fringe_px)

        crops = concatenate_images([result.crops for result in results])
        crops = replace(crops, point_clouds_um=_convert_clouds_to_um(sample, results))
        particles["has_pixels"] = crops.byte_counts > 0
        label_arrays = self._classify_particles(sample, crops, particles, results)

        is_kept = self._select_kept_crops(particles)
        crops = crops.filter_pixels(is_kept)
        kept_masks = concatenate_images([result.masks for result in results]).filter_pixels(is_kept)
        kept_shapes = np.where(is_kept, crops.shapes.T, 0)
        particles["crop_height_px"], particles["crop_width_px"], particles["crop_channels"] = kept_shapes
        particles["has_mask"] = kept_masks.byte_counts > 0
        slide_arrays = _build_slide_arrays(results, particles, is_kept) if work.windows else {}
        return ResultBatch(
            sample.key,
            items,
            particles,
            crop_pixels=crops.pixels,
            mask_bits=pack_masks(kept_masks),
            frames=concatenate_records([result.frames for result in results], FRAME_DTYPE),
            history_columns={},
            **label_arrays,
            **slide_arrays,
        )

    def _select_kept_crops(self, particles: Array) -> Array:
        """Return a mask of the crops to store. It depends on ids, so every run of the input keeps the same crops."""
        hashes = particles["particle_id"].astype(np.uint64) * _FIBONACCI_HASH_MULTIPLIER
        uniform_values = (hashes >> np.uint64(64 - _FLOAT_MANTISSA_BITS)) / 2.0**_FLOAT_MANTISSA_BITS
        is_sampled = uniform_values < self._crop_keep_fractions[particles["class_index"]]
        return np.asarray(particles["has_pixels"] & is_sampled)

    def _classify_particles(
        self, sample: Sample, crops: CropBuffer, particles: Array, results: list[ItemResult]
    ) -> Columns:
        """Label `particles` in place, and return their probabilities and embeddings."""
        model = self._run_config.model
        if not (model and model.can_label(sample) and crops.pixels.size):
            return {}
        detector_outputs = [result.class_probabilities for result in results if result.class_probabilities is not None]
        if self._classifier:
            labels = classify_crops(self._classifier, crops, particles)
            if model.is_out_of_range(sample):
                remove_labels(labels, np.ones(len(particles), bool))
        elif detector_outputs:
            probabilities = np.concatenate(detector_outputs).astype(np.float32)
            labels = _build_label_columns(probabilities, probabilities.argmax(axis=1) + 1)
        else:
            return {}
        for name in ("score", "novelty", "class_index"):
            particles[name] = labels.pop(name)
        return labels


def classify_crops(
    classifier: Classifier | TwoStageClassifier, crops: CropBuffer, particles: Array | Columns
) -> Columns:
    """Return the columns `class_index`, `score`, `novelty`, `probabilities` and `embeddings` for `crops`.

    Class 0, `unclassified`, is for crops that the model cannot process. The class after the model's own is `unknown`.
    """
    manifest = classifier.manifest
    predictions = classifier(crops, build_feature_matrix(particles) if manifest.features else None)
    return build_prediction_labels(manifest, predictions)


def build_prediction_labels(manifest: ClassifierManifest, predictions: Predictions) -> Columns:
    """Return the columns of `classify_crops` for the `predictions` of the model with `manifest`."""
    probabilities = predictions.probabilities
    max_novelty = manifest.novelty.unknown_above if manifest.novelty else 1
    model_indices = np.where(predictions.novelty > max_novelty, probabilities.shape[1], probabilities.argmax(axis=1))
    class_indices = np.where(predictions.is_labelled, model_indices + 1, 0)
    labels = _build_label_columns(probabilities, class_indices)
    return labels | {"novelty": predictions.novelty, "embeddings": predictions.embeddings}


def remove_labels(labels: Columns, row_mask: Array) -> None:
    """Make the rows of `labels` that `row_mask` selects unclassified, in place. Their embeddings are kept."""
    labels["class_index"][row_mask] = 0
    for name in ("score", "novelty", "probabilities"):
        labels[name][row_mask] = np.nan


def _report_rejections(loaded_work: LoadedWork) -> list[ItemResult]:
    return [ItemResult(error_message=item.reason) for item in loaded_work.work.items]


def _build_label_columns(class_probabilities: Array, class_indices: Array) -> Columns:
    """Return the label columns for probabilities of shape (particles, classes), with `unclassified` as column 0."""
    unclassified_probabilities = class_probabilities[:, :1] * 0  # 0, or NaN in a row that has no probabilities
    return {
        "score": class_probabilities.max(axis=1),
        "novelty": np.full(len(class_probabilities), np.nan),
        "class_index": class_indices,
        "probabilities": np.concatenate([unclassified_probabilities, class_probabilities], axis=1),
        "embeddings": np.empty((len(class_probabilities), 0), np.int8),
    }


def _build_slide_arrays(results: list[ItemResult], particles: Array, is_kept: Array) -> Columns:
    """Return the batch's stacks, point clouds and tiles, and set the `stack_bytes` of `particles` in place."""
    stacks = (stack for result in results for stack in result.stack_jpegs)
    kept_stacks = [stack if keep else b"" for stack, keep in zip(stacks, is_kept.tolist(), strict=True)]
    particles["stack_bytes"] = list(map(len, kept_stacks))
    tiles = np.concatenate([result.tiles for result in results])
    tiles["item"] = np.repeat(np.arange(len(results)), [len(result.tiles) for result in results])
    kept_clouds = compress((cloud.ravel() for result in results for cloud in result.clouds), is_kept)
    return {
        "stack_jpegs": np.frombuffer(b"".join(kept_stacks), np.uint8),
        "cloud_points": np.concatenate([np.empty(0, np.uint16), *kept_clouds]),
        "tiles": tiles,
    }


def _convert_clouds_to_um(sample: Sample, results: list[ItemResult]) -> list[Array]:
    depths_um = sample.slide.depths_um if sample.slide else ()
    return [
        convert_points_to_um(cloud, (row["crop_left_px"], row["crop_top_px"]), sample.um_per_px, depths_um)
        for result in results
        if result.clouds
        for cloud, row in zip(result.clouds, result.particles, strict=False)
    ]


def _compute_particle_ids(work: WorkItemGroup, items: list[WorkItem], particle_counts: list[int]) -> Array:
    """Return each particle's id, derived from the sample key and its position in the sample.

    The ids ascend, and are the same after a restart.
    """
    ids_per_unit = np.uint64(MAX_PARTICLES_PER_FRAME if work.kind in ("frames", "windows") else 1)
    item_offsets = np.array([item.start for item in items], np.int64).astype(np.uint64) * ids_per_unit
    first_rows = np.cumsum(particle_counts) - particle_counts
    indices_in_item = np.arange(sum(particle_counts)) - np.repeat(first_rows, particle_counts)
    offsets = np.repeat(item_offsets, particle_counts) + indices_in_item.astype(np.uint64)
    wrapped_offsets = offsets % np.uint64(PARTICLE_ID_RANGE)
    return np.asarray(work.sample.key % PARTICLE_ID_RANGE + wrapped_offsets.astype(np.int64))
