"""Write rows to one HDF5 dataset through h5py's low-level API.

A live commit appends a few rows to each of about 100 datasets. Creating h5py's dataspace and datatype objects costs
several times as much as such a write, so each dataset keeps its own.
"""

import h5py
import numpy as np

from meltline_core.heartbeat import send_heartbeat
from meltline_core.types import Array


class ColumnWriter:
    """Writes to `dataset`, which has one or two dimensions and can grow along the first."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset_id = dataset.id
        self._dtype = dataset.dtype
        self._memory_type = h5py.h5t.py_create(dataset.dtype)
        self._memory_space = dataset.id.get_space()
        self._file_space = dataset.id.get_space()

    def append_values(self, start_row: int, values: Array) -> None:
        """Write `values` from `start_row`, and make them the dataset's last rows."""
        shape = (start_row + len(values), *values.shape[1:])
        self._dataset_id.set_extent(shape)
        self._write_hyperslab(shape, start_row, values)

    def write_values(self, start_row: int, values: Array) -> None:
        """Write `values` from `start_row`, and extend the dataset if necessary."""
        shape = self._dataset_id.shape
        if start_row + len(values) > shape[0]:
            self.append_values(start_row, values)
        else:
            self._write_hyperslab(shape, start_row, values)

    def _write_hyperslab(self, dataset_shape: tuple[int, ...], start_row: int, values: Array) -> None:
        send_heartbeat()  # Rebuilding or sealing a large run is one long call of the recorder.
        if not values.size:
            return
        self._file_space.set_extent_simple(dataset_shape)
        self._file_space.select_hyperslab((start_row, 0)[: values.ndim], values.shape)
        self._memory_space.set_extent_simple(values.shape)
        contiguous_values = np.ascontiguousarray(values, self._dtype)
        self._dataset_id.write(self._memory_space, self._file_space, contiguous_values, self._memory_type)
