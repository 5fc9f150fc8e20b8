"""Draw random contingency tables with given margins, as they arise if rows and columns are independent."""

from collections.abc import Iterator

import numpy as np
import scipy

from meltline_core.jit import compile_kernel
from meltline_core.types import Array

_MAX_SHUFFLED_OBJECTS_PER_CELL = 30
"""Shuffling takes time for each object, and Patefield's algorithm for each cell. Above this ratio the latter wins."""


def iter_random_table_batches(row_totals: Array, column_totals: Array, batch_size: int) -> Iterator[Array]:
    """Yield arrays of shape (`batch_size`, rows, columns) without end. The sequence depends only on the arguments."""
    rng = np.random.Generator(np.random.SFC64(0))
    shape = (batch_size, len(row_totals), len(column_totals))
    if row_totals.sum() > _MAX_SHUFFLED_OBJECTS_PER_CELL * len(row_totals) * len(column_totals):
        distribution = scipy.stats.random_table(row_totals, column_totals, seed=rng)
        while True:
            yield distribution.rvs(batch_size, method="patefield")
    # `MAX_CONTINGENCY_CELLS` keeps the number of columns within 16 bits, and that of objects within 20.
    object_columns = np.repeat(np.arange(len(column_totals), dtype=np.uint16), column_totals)
    while True:
        tables = np.zeros(shape, np.int32)
        tables[:, -1] = column_totals
        _distribute_objects(object_columns, row_totals, rng, tables)
        yield tables


@compile_kernel
def _distribute_objects(object_columns: Array, row_totals: Array, rng: np.random.Generator, tables: Array) -> None:
    """Move random objects from the last row of each of `tables` to the others, as in Boyett's algorithm.

    The objects are drawn by a partial Fisher-Yates shuffle of `object_columns`.
    """
    for table_index in range(len(tables)):
        remaining_count = len(object_columns)
        fraction = rng.random()
        for row in range(len(row_totals) - 1):
            row_counts = tables[table_index, row]
            for _ in range(row_totals[row]):
                position = fraction * remaining_count
                drawn_index = np.uint32(position)
                # The 53 bits of one random number are enough for two indices.
                fraction = rng.random() if remaining_count % 2 else position - drawn_index
                remaining_count -= 1
                column = object_columns[drawn_index]
                object_columns[drawn_index] = object_columns[np.uint32(remaining_count)]
                object_columns[np.uint32(remaining_count)] = column
                row_counts[column] += 1
            for column_index in range(len(row_counts)):
                tables[table_index, -1, column_index] -= row_counts[column_index]
