"""Edit the particle table of a private copy of a sealed run file, as `recompute` does.

Recorded columns are written during a run. Derived ones, such as depths, are computed when it is sealed (finished).
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import h5py

from meltline_core.types import Columns
from meltline_results.run_config import RunConfig
from meltline_results.storage.hdf5_datasets import create_class_datasets
from meltline_results.storage.schema import HISTORY_COLUMNS, MODEL_FILES_GROUP


class RunFileEditor:
    """Overwrites recorded columns in place. The caller must then write the derived datasets again."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._column_by_name: dict[str, h5py.Dataset] = {}

    def assign_run_id(self, run_id: str) -> None:
        """Give the file a new `run_id`, and record the previous one as its origin."""
        self._file.attrs.update({"recomputed_from": self._file.attrs["run_id"], "run_id": run_id})

    def set_execution_provider(self, provider: str) -> None:
        """Record the execution provider on which the labels were computed."""
        self._file.attrs["execution_provider"] = provider

    def reset_class_datasets(self, config: RunConfig, particle_count: int) -> None:
        """Replace the classes, probabilities, embeddings and any applied models with empty datasets for `config`."""
        self._column_by_name.clear()
        self._file.pop(MODEL_FILES_GROUP, None)
        for name in (*config.column_widths, *(column.name for column in HISTORY_COLUMNS)):
            self._file["particles"].pop(name, None)
        create_class_datasets(self._file, config)
        for name in config.column_widths:
            self._file[f"particles/{name}"].resize(particle_count, axis=0)

    def read_particles(self, column_names: Iterable[str], row_slice: slice) -> Columns:
        """Return the named columns of the particles in `row_slice`, including earlier edits."""
        return {name: self._get_column(name)[row_slice] for name in column_names}

    def write_particles(self, columns: Columns, row_slice: slice) -> None:
        """Overwrite `columns` of the particles in `row_slice`. A column without values is skipped."""
        for name, values in columns.items():
            if values.size:
                self._get_column(name)[row_slice] = values

    def _get_column(self, name: str) -> h5py.Dataset:
        if name not in self._column_by_name:
            self._column_by_name[name] = self._file[f"particles/{name}"]
        return self._column_by_name[name]


@contextlib.contextmanager
def open_run_file_editor(path: Path) -> Iterator[RunFileEditor]:
    """Open the run file at `path` for editing. No other process may have it open."""
    with h5py.File(path, "r+", libver=("v110", "v110"), rdcc_nbytes=0) as file:
        yield RunFileEditor(file)
