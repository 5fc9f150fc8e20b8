"""Selects the embeddings by which the particles of a run are compared with each other."""

from collections.abc import Callable
from pathlib import Path

from meltline.embeddings.run_embeddings import RunEmbeddings
from meltline_core.types import Array
from meltline_results.similarity import has_model_embeddings
from meltline_results.views.column_cache import open_locked


class SimilarityEmbeddings:
    """The embeddings that a run's model stored, which are available at once, or else those of the shipped encoder.

    `open_encoder_embeddings` is called only in the second case.
    """

    def __init__(
        self, run_path: Path, open_encoder_embeddings: Callable[[Path], RunEmbeddings] = RunEmbeddings.from_run_path
    ) -> None:
        self._run_path = run_path
        self._encoder_embeddings = None
        with open_locked(run_path) as reader:
            is_stored = has_model_embeddings(reader)
        if not is_stored:
            self._encoder_embeddings = open_encoder_embeddings(run_path)

    def read_rows(self, rows: Array, timeout_s: float | None = None) -> Array:
        """Return the embeddings of the ascending `rows`, as `RunEmbeddings.read_rows` does."""
        if self._encoder_embeddings:
            return self._encoder_embeddings.read_rows(rows, timeout_s)
        with open_locked(self._run_path) as reader:
            return reader.read_rows("particles", ["embedding"], rows)["embedding"]
