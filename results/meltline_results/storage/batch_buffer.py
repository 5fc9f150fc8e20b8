"""Collect the rows of many batches, and convert them to the run file's columns all at once.

A batch of a few particles would otherwise cost dozens of NumPy calls. Image data need no conversion, and are not kept.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from meltline_core.schema.particle_columns import FRAME_DTYPE, PARTICLE_DTYPE, TILE_DTYPE, concatenate_records
from meltline_core.schema.work_items import ResultBatch, WorkItem
from meltline_core.types import Array, Columns
from meltline_results.storage.hdf5_datasets import encode_strings
from meltline_results.storage.image_reader import IMAGE_DATASETS, compute_stored_lengths

_ITEM_BYTES = 500
"""The approximate memory of a `WorkItem`."""


class BatchBuffer:
    """The rows of consecutive batches. It copies only the particles, so no other array may change afterwards."""

    def __init__(self) -> None:
        self.byte_count = 0
        self._particles: list[Array] = []
        self._model_outputs: defaultdict[str, list[Array]] = defaultdict(list)
        self._tiles: list[Array] = []
        self._frames: list[Array] = []
        self._items: list[list[WorkItem]] = []
        self._sample_indices: list[int] = []
        self._start_rows: defaultdict[str, list[int]] = defaultdict(list)
        """For /items and each image table, the row at which each batch begins."""

    def add_batch(
        self, batch: ResultBatch, sample_index: int, row_counts: Mapping[str, int], column_widths: Mapping[str, int]
    ) -> None:
        """Add `batch`, which follows `row_counts` rows in each table."""
        model_outputs = batch.build_output_columns(column_widths) | batch.history_columns
        for name, values in model_outputs.items():
            self._model_outputs[name].append(values)
        self._particles.append(concatenate_records([batch.particles], PARTICLE_DTYPE))
        self._tiles.append(batch.tiles)
        self._frames.append(batch.frames)
        self._items.append(batch.items)
        self._sample_indices.append(sample_index)
        for table in ("items", *(dataset.table for dataset in IMAGE_DATASETS)):
            self._start_rows[table].append(row_counts[table])
        arrays = (batch.particles, batch.tiles, batch.frames, *model_outputs.values())
        self.byte_count += sum(array.nbytes for array in arrays) + len(batch.items) * _ITEM_BYTES

    def build_tables(self) -> dict[str, Columns]:
        """Return the new rows of each table that has any."""
        tables = {}
        if any(map(len, self._particles)):
            tables["particles"] = self._build_particle_columns()
        if any(map(len, self._tiles)):
            tables["tiles"] = self._build_columns(self._tiles, np.concatenate(self._tiles, dtype=TILE_DTYPE))
        if any(map(len, self._frames)):
            tables["frames"] = self._build_columns(self._frames, np.concatenate(self._frames, dtype=FRAME_DTYPE))
        if self._items:
            tables |= self._build_item_tables()
        return tables

    def _build_columns(self, record_arrays: list[Array], records: Array) -> Columns:
        """Split `records`, the concatenated `record_arrays`, and make `sample` and `item` index the run's tables."""
        row_counts = list(map(len, record_arrays))
        columns = {name: records[name] for name in records.dtype.names or ()}
        columns["sample"] = np.repeat(self._sample_indices, row_counts)
        if "item" in columns:
            columns["item"] = columns["item"] + np.repeat(self._start_rows["items"], row_counts)
        return columns

    def _build_particle_columns(self) -> Columns:
        columns = self._build_columns(self._particles, concatenate_records(self._particles, PARTICLE_DTYPE))
        row_counts = np.array(list(map(len, self._particles)))
        first_rows = np.repeat(np.cumsum(row_counts) - row_counts, row_counts)
        for dataset, lengths in zip(IMAGE_DATASETS, compute_stored_lengths(columns), strict=True):
            offsets = np.cumsum(lengths) - lengths
            batch_offsets = np.repeat(self._start_rows[dataset.table], row_counts)
            columns[dataset.offset_column] = batch_offsets + offsets - offsets[first_rows]
        return columns | {name: np.concatenate(arrays) for name, arrays in self._model_outputs.items()}

    def _build_item_tables(self) -> dict[str, Columns]:
        items = [item for batch_items in self._items for item in batch_items]
        values_by_field = dict(zip(WorkItem._fields, zip(*items, strict=True), strict=True))
        names = values_by_field.pop("name")
        reasons = values_by_field.pop("reason")
        columns: Columns = {field: np.array(values, np.int64) for field, values in values_by_field.items()}
        columns["sample"] = np.repeat(self._sample_indices, list(map(len, self._items)))
        columns["name"] = encode_strings(names)
        tables = {"items": columns}
        if rejected_indices := [index for index, reason in enumerate(reasons) if reason]:
            tables["rejections"] = {
                "item": self._start_rows["items"][0] + np.array(rejected_indices),
                "reason": encode_strings(reasons[index] for index in rejected_indices),
            }
        return tables
