"""Split, join and pad a network's inputs and outputs, which are arrays by name with one row for each crop."""

import math
from collections.abc import Sequence

import numpy as np

from meltline_core.types import Columns


def count_rows(columns: Columns) -> int:
    """Return the length of the arrays in `columns`."""
    return len(next(iter(columns.values())))


def compute_row_size(columns: Columns) -> int:
    """Return the number of values in one row of the widest array."""
    return max(math.prod(values.shape[1:]) for values in columns.values())


def slice_rows(columns: Columns, rows: slice) -> Columns:
    """Return a view of `rows` of each array."""
    return {name: values[rows] for name, values in columns.items()}


def split_rows(columns: Columns, batch_size: int) -> list[Columns]:
    """Return views of `batch_size` consecutive rows each. The last may have fewer."""
    starts = range(0, count_rows(columns), batch_size)
    return [slice_rows(columns, slice(start, start + batch_size)) for start in starts]


def concatenate_rows(batches: Sequence[Columns]) -> Columns:
    """Return the rows of all `batches`, in order."""
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def pad_rows(columns: Columns, row_count: int) -> Columns:
    """Return `columns` with rows of zeros appended, up to `row_count`."""
    missing_row_count = row_count - count_rows(columns)
    if not missing_row_count:
        return columns
    padding = {name: np.zeros((missing_row_count, *values.shape[1:]), values.dtype) for name, values in columns.items()}
    return concatenate_rows([columns, padding])
