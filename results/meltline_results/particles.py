"""Prepare the particle table for display and export: resolve indices to names, and restore the acquisition order."""

from collections.abc import Sequence

import numpy as np

from meltline_core.types import Array, Columns
from meltline_results.melt_line.line_record import FLUID_TYPE_NAMES
from meltline_results.run_config import RunConfig
from meltline_results.storage.reader import ROWS_PER_BLOCK, RunFileReader

LEADING_COLUMNS = ("particle_id", "sample", "source_file", "class_name", "score", "time_utc")
"""The first columns of every particle table, in order."""
NAMING_COLUMNS = ("class_display_name", "class_group")
"""The columns that a particle table has only if the model gives display names or groups."""
TIME_COLUMNS = ("time_utc", "melted_utc")
"""The timestamp columns. The run file stores each in seconds, with the suffix `_s`."""


def build_categorical_columns(
    reader: RunFileReader, config: RunConfig, rows: Columns
) -> dict[str, tuple[Sequence[str], Array]]:
    """Return each text column of `rows` as its categories, and each row's index into them."""
    item_indices, file_name_indices = np.unique(rows["item"], return_inverse=True)
    columns: dict[str, tuple[Sequence[str], Array]] = {
        "sample": ([sample.name for sample in reader.samples], rows["sample"]),
        "source_file": (_read_item_names(reader, item_indices), file_name_indices),
        "class_name": (config.class_names, rows["class_index"]),
        "water": (FLUID_TYPE_NAMES, rows["water"]),
        **_build_history_columns(config, rows),
    }
    naming = config.naming
    if naming.display_names:
        columns["class_display_name"] = (list(map(naming.get_display_name, config.class_names)), rows["class_index"])
    if naming.groups:
        columns["class_group"] = ([naming.groups.get(name, "") for name in config.class_names], rows["class_index"])
    return columns


def list_history_inputs(config: RunConfig) -> tuple[str, ...]:
    """Return the columns that `build_categorical_columns` also needs if a model was applied after recording."""
    return ("model_index", "class_index_by_model") if config.model_history else ()


def compute_instrument_order(reader: RunFileReader) -> Array:
    """Return the particles' row indices, sorted by sample name and then in order of acquisition.

    The run file stores rows in the order in which workers finished, which is not reproducible.
    """
    sample_indices = reader.read_column("particles", "sample")
    is_frame_order = np.array([sample.traits.order == "frame" for sample in reader.samples], bool)
    is_name_order = np.array([sample.traits.order == "file_name" for sample in reader.samples], bool)
    acquisition_keys = np.where(is_frame_order[sample_indices], reader.read_column("particles", "frame"), 0)
    if is_name_order.any():
        item_ranks = _rank_names(reader.read_strings("items", "name"))
        file_name_ranks = item_ranks[reader.read_column("particles", "item")]
        acquisition_keys = np.where(is_name_order[sample_indices], file_name_ranks, acquisition_keys)
    sample_ranks = _rank_names([sample.name for sample in reader.samples])
    return np.lexsort((reader.read_column("particles", "particle_id"), acquisition_keys, sample_ranks[sample_indices]))


def _build_history_columns(config: RunConfig, rows: Columns) -> dict[str, tuple[Sequence[str], Array]]:
    """Return the name of each row's model, and its class by each model. Category 0 is empty, and stands for none."""
    if config.model_history is None:
        return {}
    models = config.list_models()
    model_names = ["", *(model.name if model else "" for model in models)]
    columns: dict[str, tuple[Sequence[str], Array]] = {
        "model": (model_names, np.where(rows["class_index"] > 0, rows["model_index"] + 1, 0))
    }
    for index, model in enumerate(models):
        class_names = ["", *config.list_class_names(model)]
        columns[f"class_name_{index}"] = (class_names, rows["class_index_by_model"][:, index] + 1)
    return columns


def _read_item_names(reader: RunFileReader, item_indices: Array) -> list[str]:
    """Return the name of the input file of each work item at the ascending `item_indices`."""
    # Read in blocks, because a million fixed-width names would exhaust memory.
    names: list[str] = []
    for start in range(0, len(item_indices), ROWS_PER_BLOCK):
        encoded_names = reader.read_rows("items", ["name"], item_indices[start : start + ROWS_PER_BLOCK])["name"]
        names.extend(name.decode(errors="ignore") for name in encoded_names.tolist())
    return names


def _rank_names(names: list[str]) -> Array:
    return np.argsort(np.argsort(np.array(names, object), kind="stable"))
