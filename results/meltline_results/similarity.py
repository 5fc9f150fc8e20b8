"""Find similar particles by the cosine similarity of their embeddings."""

from collections.abc import Callable

import numpy as np

from meltline_core.errors import SettingsError
from meltline_core.types import Array, Columns
from meltline_results.aggregation.derived_columns import compute_row_depths_m
from meltline_results.depth.registry import read_depth_model
from meltline_results.run_config import RunConfig
from meltline_results.storage.reader import RunFileReader

type EmbeddingReader = Callable[[Array], Array]
"""Returns the embeddings of ascending rows of /particles, with zeros for a particle that has none."""

_INPUT_COLUMNS = ("particle_id", "class_index", "sample", "score", "diameter_abd_um", "frame", "instrument_time_s")
_VALUES_PER_BLOCK = 1 << 22


def has_model_embeddings(reader: RunFileReader) -> bool:
    """Return whether the model that recorded the run stored embeddings for all its samples."""
    model = reader.config.recorded_model
    if not (model and model.embedding_size):
        return False
    return all(model.can_label(sample) for sample in reader.samples if not sample.is_notes_only)


def find_similar_particles(
    reader: RunFileReader, config: RunConfig, read_embeddings: EmbeddingReader, row_index: int, max_count: int
) -> Columns:
    """Return the `max_count` other particles that are most similar to the one at `row_index`, most similar first."""
    query = read_embeddings(np.array([row_index]))[0]
    all_similarities = compute_cosine_similarities(read_embeddings, query, np.arange(reader.commit["particles"]))
    all_similarities[row_index] = np.nan
    row_indices = _find_highest_rows(all_similarities, max_count)
    similarities = all_similarities[row_indices].astype(float)
    rows = reader.read_rows("particles", _INPUT_COLUMNS, row_indices)
    columns = {
        "particle_id": rows["particle_id"],
        "similarity": similarities,
        "class_name": np.array(config.class_names, object)[rows["class_index"]],
        "sample": np.array([sample.name for sample in reader.samples], object)[rows["sample"]],
        "depth_m": compute_row_depths_m(rows, reader, read_depth_model(reader, config)),
        "score": rows["score"],
        "diameter_abd_um": rows["diameter_abd_um"],
    }
    sort_order = np.argsort(-similarities, kind="stable")
    return {name: values[sort_order] for name, values in columns.items()}


def compute_cosine_similarities(read_embeddings: EmbeddingReader, query: Array, rows: Array) -> Array:
    """Return the cosine similarity of the ascending `rows` to the embedding `query`; NaN for a row without one."""
    if not query.any():
        raise SettingsError("that particle has no embedding, because its image was not kept", code="missing_embeddings")
    query = query.astype(np.float32)
    similarities = np.empty(len(rows), np.float32)
    block_size = _VALUES_PER_BLOCK // len(query)
    for start in range(0, len(rows), block_size):
        block = slice(start, start + block_size)
        embeddings = read_embeddings(rows[block]).astype(np.float32)
        norm_products = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings)) * np.linalg.norm(query)
        similarities[block] = embeddings @ query / np.where(norm_products > 0, norm_products, np.nan)
    return similarities


def _find_highest_rows(similarities: Array, max_count: int) -> Array:
    """Return the ascending indices of the `max_count` highest finite `similarities`."""
    row_indices = np.flatnonzero(np.isfinite(similarities))
    if len(row_indices) <= max_count:
        return row_indices
    nearest = np.argpartition(-similarities[row_indices], max_count)[:max_count]
    return np.sort(row_indices[nearest])
