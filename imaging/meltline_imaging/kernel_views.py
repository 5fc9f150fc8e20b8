"""Views that give an array the type that a compiled kernel expects."""

import numpy as np

from meltline_core.types import Array

UINT64_BYTES = 8


def to_read_only(array: Array) -> Array:
    """Return a contiguous read-only view. Numba compiles separately for writable arrays, and decoded images vary."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def create_uint64_view(buffer: Array) -> Array:
    """Return a view of the 1-D byte array `buffer` whose element i is the 8 bytes from offset i.

    A kernel copies a few dozen bytes several times as fast through it as in a loop over bytes.
    """
    return np.ndarray(max(len(buffer) - UINT64_BYTES + 1, 0), np.uint64, buffer, strides=1)
