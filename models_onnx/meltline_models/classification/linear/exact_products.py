"""Round matrices so that BLAS multiplies int8 embeddings by them exactly.

BLAS sums in an order that depends on the row count, the CPU and the thread count. If every product and partial sum is
representable in float64, the order has no effect, and a stored row gets the same result as it did in a live batch.
"""

from collections.abc import Iterator

import numpy as np

from meltline_core.types import Array

_SIGNIFICANT_BITS = 22
"""With factors of up to 16 bits and sums of up to 4,096 terms, a result needs 50 of the 53 bits of a float64."""
_VALUES_PER_CHUNK = 1 << 16
"""Few enough for a chunk's float64 copies to stay in the cache."""


def round_for_exact_products(matrix: Array) -> Array:
    """Return `matrix` as float64 multiples of one power of two."""
    _, exponent = np.frexp(np.abs(matrix).max(initial=0.0))
    step = 2.0 ** (int(exponent) - _SIGNIFICANT_BITS)
    return np.ascontiguousarray(np.rint(matrix.astype(np.float64) / step) * step)


def iter_row_chunks(embeddings: Array) -> Iterator[slice]:
    """Yield consecutive slices that cover the rows of `embeddings`."""
    row_count, column_count = embeddings.shape
    chunk_size = max(_VALUES_PER_CHUNK // column_count, 128)
    for start in range(0, row_count, chunk_size):
        yield slice(start, start + chunk_size)


def multiply_exactly(embeddings: Array, matrix: Array) -> Array:
    """Return the product of integer-valued `embeddings` and a `matrix` from `round_for_exact_products`."""
    product = np.empty((len(embeddings), matrix.shape[1]))
    for rows in iter_row_chunks(embeddings):
        np.matmul(embeddings[rows].astype(np.float64), matrix, out=product[rows])
    return product
