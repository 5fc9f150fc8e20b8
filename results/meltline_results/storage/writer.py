"""Append to a run file while other processes read it, with HDF5's single-writer, multiple-reader (SWMR) mode.

The `add_` methods only buffer rows. `commit_rows` writes them and makes them visible to readers.

A batch holds the results of some work items (frames, images or ranges of rows) of one sample.
"""

import os
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np

from meltline_core.io.message_codec import Message
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import ResultBatch
from meltline_core.types import Array, Columns
from meltline_results.run_config import RunConfig
from meltline_results.storage.batch_buffer import BatchBuffer
from meltline_results.storage.chunk_compression import CompressedChunkWriter
from meltline_results.storage.column_writer import ColumnWriter
from meltline_results.storage.hdf5_datasets import (
    add_missing_columns,
    append_provenance,
    create_datasets,
    encode_strings,
    write_class_naming,
    write_config_attributes,
)
from meltline_results.storage.image_reader import IMAGE_DATASETS
from meltline_results.storage.item_versions import VERSION_COLUMNS
from meltline_results.storage.reader import ROWS_PER_BLOCK, RunFileReader
from meltline_results.storage.schema import COMMIT_DTYPE, DERIVATION_VERSION, DERIVED_TABLES, RECORDED_TABLES

_COMMITS_PATH = "commits/rows"
_MIN_BYTES_PER_WRITE = 1 << 17
"""Smaller arrays of a dataset are joined, because copying them costs less than a call of HDF5 for each."""


class RunFileWriter:
    """Creates the run file at `path`, or appends to it if it is a copy of a sealed file.

    `provenance` holds root attributes. With `is_archive`, the file is new and compressed, and cannot be read while it
    is open.
    `path` can also be a file that is already open and has no other readers, which the caller closes.
    """

    def __init__(
        self, path: Path | h5py.File, config: RunConfig, provenance: dict[str, str], is_archive: bool = False
    ) -> None:
        self.file = _open_for_writing(path, "r+" if path.exists() else "x") if isinstance(path, Path) else path
        is_new = _COMMITS_PATH not in self.file
        if is_new:
            create_datasets(self.file, config, is_archive)
        else:
            write_class_naming(self.file, config)  # A resumed run's model may have other names but the same hash.
        if not is_archive:
            add_missing_columns(self.file["items"], VERSION_COLUMNS, len(self.file["items/start"]))
        self._write_attributes(config, provenance)
        self._datasets = self._open_datasets()
        self._column_writers: dict[str, ColumnWriter] = {}
        self.column_widths = config.column_widths
        """The widths of the two-dimensional columns in the file that receives the rows which are buffered next."""
        self._row_counts = {
            table: len(self._datasets[f"{table}/{columns[0].name}"]) for table, columns in RECORDED_TABLES.items()
        }
        """The number of rows in each table, including buffered rows, in the order of `COMMIT_DTYPE`."""
        self._buffered_batches = BatchBuffer()
        self._buffered_columns: defaultdict[str, list[Array]] = defaultdict(list)
        """The values that need no conversion, by dataset path."""
        self._buffered_column_bytes = 0
        self._chunk_writer = CompressedChunkWriter() if is_archive else None
        self._device_journal_row = 0 if is_new else int(self._datasets[_COMMITS_PATH][-1]["logbook_row"])
        if isinstance(path, Path) and not is_archive:
            self.file.swmr_mode = True

    @property
    def buffered_bytes(self) -> int:
        """The size of the rows that are not written yet."""
        return self._buffered_batches.byte_count + self._buffered_column_bytes

    def add_sample(self, sample: Sample, is_new: bool) -> None:
        """Buffer the current metadata of `sample`, and a row of /samples if it `is_new`."""
        # Omitting the fields that an older journal lacks gives a rebuilt file the same bytes for its live readers.
        json_line = sample.model_dump_json(exclude_unset=True).encode() + b"\n"
        self._buffer_columns("sample_log", {"json": np.frombuffer(json_line, np.uint8)})
        if is_new:
            self._buffer_columns("samples", {"name": encode_strings([sample.name])})

    def add_batch(self, batch: ResultBatch, sample_index: int) -> None:
        """Buffer the particles, images, tiles, frames, items and rejections of `batch`."""
        self._buffered_batches.add_batch(batch, sample_index, self._row_counts, self.column_widths)
        self._row_counts["particles"] += len(batch.particles)
        self._row_counts["tiles"] += len(batch.tiles)
        self._row_counts["frames"] += len(batch.frames)
        self._row_counts["items"] += len(batch.items)
        self._row_counts["rejections"] += sum(1 for item in batch.items if item.reason)
        image_data = (batch.crop_pixels, batch.mask_bits, batch.stack_jpegs, batch.cloud_points)
        for dataset, values in zip(IMAGE_DATASETS, image_data, strict=True):
            if len(values):
                self._buffer_columns(dataset.table, {dataset.dataset_name: values})

    def add_line_message(self, message: Message) -> None:
        """Buffer the readings, new channel names and events that `message` copies from the device journal."""
        self._buffer_columns("readings", message.arrays)
        if new_channel_names := message.fields["channels"][self._row_counts["channels"] :]:
            self._buffer_columns("channels", {"name": encode_strings(new_channel_names)})
        json_lines = "".join(f"{event}\n" for event in message.fields["events"])
        self._buffer_columns("events", {"json": np.frombuffer(json_lines.encode(), np.uint8)})
        self._device_journal_row = message.fields["reading_id"]

    def write_large_buffers(self) -> None:
        """Write the buffered values, mostly images, if they are worth a write. Readers ignore them until a commit."""
        if self._buffered_column_bytes >= _MIN_BYTES_PER_WRITE * len(IMAGE_DATASETS):
            self._write_buffered_columns()

    def commit_rows(self, seen_item_count: int, is_sealed: bool = False) -> None:
        """Write and flush the buffered rows, then append their row counts to /commits. This does not sync the file.

        HDF5 cannot update several datasets atomically, so readers rely on the commit being flushed last.
        """
        self._write_buffered_rows()
        if self._chunk_writer:
            self._chunk_writer.flush_chunks()
        self.file.flush()
        commit_values = (*self._row_counts.values(), seen_item_count, self._device_journal_row, is_sealed)
        self.write_values(_COMMITS_PATH, len(self._datasets[_COMMITS_PATH]), np.array([commit_values], COMMIT_DTYPE))
        self._datasets[_COMMITS_PATH].flush()

    def append_rows(self, table: str, columns: Columns) -> None:
        """Append `columns`, of equal length, that were copied from another file.

        They are written at once, except to an archive, which has them after `commit_rows`.
        """
        start_row = self._row_counts[table]
        appended_count = 0
        for name, values in columns.items():
            dataset_path = f"{table}/{name}"
            if self._chunk_writer and values.size:
                self._chunk_writer.append_values(self._datasets[dataset_path], values)
            else:
                self.write_values(dataset_path, start_row, values)
            appended_count = len(values)
        self._row_counts[table] += appended_count

    def filter_rows(self, table: str, keep_mask: Array) -> None:
        """Delete the rows of a committed table where `keep_mask` is false. Sealing rewrites the derived columns."""
        if keep_mask.all():
            return
        first_deleted_row = int(np.argmin(keep_mask))
        derived_names = {column.name for column in DERIVED_TABLES.get(table, ())}
        for name in self.file[table].keys() - derived_names:
            dataset_path = f"{table}/{name}"
            row_count = first_deleted_row
            for start_row in range(first_deleted_row, len(keep_mask), ROWS_PER_BLOCK):
                block = slice(start_row, start_row + ROWS_PER_BLOCK)
                values = self._datasets[dataset_path][block][keep_mask[block]]
                self.write_values(dataset_path, row_count, values)
                row_count += len(values)
            self.resize_dataset(dataset_path, row_count)
        self._row_counts[table] = int(np.count_nonzero(keep_mask))

    def truncate_table(self, table: str, row_count: int) -> None:
        """Delete the rows of a recorded table from `row_count` on."""
        for column in RECORDED_TABLES[table]:
            self.resize_dataset(f"{table}/{column.name}", row_count)
        self._row_counts[table] = row_count

    def get_row_count(self, table: str) -> int:
        """Return the number of rows in `table`, including uncommitted rows."""
        return self._row_counts[table]

    def write_values(self, dataset_path: str, start_row: int, values: Array) -> None:
        """Write `values` from `start_row`, and extend the dataset if necessary."""
        self._get_column_writer(dataset_path).write_values(start_row, values)

    def replace_dataset(self, dataset_path: str, values: Array | list[str]) -> None:
        """Replace the shape and contents of a dataset with those of `values`."""
        dataset = self.file[dataset_path]
        if isinstance(values, list):
            values = encode_strings(values)
        dataset.resize(values.shape)
        if values.size:
            dataset[...] = values

    def resize_dataset(self, dataset_path: str, row_count: int) -> None:
        """Truncate or extend a dataset to `row_count` rows."""
        self._datasets[dataset_path].resize(row_count, axis=0)

    def create_reader(self) -> RunFileReader:
        """Return a reader of the open file at its last commit."""
        return RunFileReader(self.file, datasets=self._datasets)

    def sync_file(self) -> None:
        """Wait until the flushed data are on disk, which HDF5 itself never does."""
        os.fsync(self.file.id.get_vfd_handle())

    def close(self) -> None:
        """Close the file, then sync it, including what HDF5 writes on closing. Buffered rows are not written."""
        if self._chunk_writer:
            self._chunk_writer.close()
        descriptor = os.dup(self.file.id.get_vfd_handle())
        try:
            self.file.close()
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def reopen_file(self, path: Path) -> None:
        """Continue in `path`, which has the rows of the file that `close` closed. The buffered rows are kept."""
        self.file = _open_for_writing(path, "r+")
        self._datasets = self._open_datasets()
        self._column_writers = {}
        self.file.swmr_mode = True

    def _write_attributes(self, config: RunConfig, provenance: dict[str, str]) -> None:
        # A run can be resumed with another release or execution provider, so each attribute lists all its values.
        append_provenance(self.file, provenance)
        write_config_attributes(self.file, config)
        self.file.attrs["derivation_version"] = DERIVATION_VERSION

    def _open_datasets(self) -> dict[str, h5py.Dataset]:
        datasets = {
            f"{table}/{name}": dataset
            for table in (*RECORDED_TABLES, *DERIVED_TABLES)
            for name, dataset in self.file[table].items()
        }
        datasets[_COMMITS_PATH] = self.file[_COMMITS_PATH]
        return datasets

    def _buffer_columns(self, table: str, columns: Columns) -> None:
        added_count = 0
        for name, values in columns.items():
            self._buffered_columns[f"{table}/{name}"].append(values)
            self._buffered_column_bytes += values.nbytes
            added_count = len(values)
        self._row_counts[table] += added_count

    def _write_buffered_rows(self) -> None:
        self._write_buffered_columns()
        for table, columns in self._buffered_batches.build_tables().items():
            for name, values in columns.items():
                start_row = self._row_counts[table] - len(values)
                self._get_column_writer(f"{table}/{name}").append_values(start_row, values)
        self._buffered_batches = BatchBuffer()

    def _write_buffered_columns(self) -> None:
        for dataset_path, arrays in self._buffered_columns.items():
            are_small = sum(values.nbytes for values in arrays) < _MIN_BYTES_PER_WRITE * len(arrays)
            start_row = self._row_counts[dataset_path.partition("/")[0]] - sum(map(len, arrays))
            for values in [np.concatenate(arrays)] if are_small else arrays:
                self._get_column_writer(dataset_path).append_values(start_row, values)
                start_row += len(values)
        self._buffered_columns = defaultdict(list)
        self._buffered_column_bytes = 0

    def _get_column_writer(self, dataset_path: str) -> ColumnWriter:
        if dataset_path not in self._column_writers:
            self._column_writers[dataset_path] = ColumnWriter(self._datasets[dataset_path])
        return self._column_writers[dataset_path]


def _open_for_writing(path: Path, mode: str) -> h5py.File:
    # Each row is written only once, so chunk caches would only grow memory use: 80 datasets, over hours.
    return h5py.File(path, mode, libver=("v110", "v110"), locking=False, rdcc_nbytes=0)
