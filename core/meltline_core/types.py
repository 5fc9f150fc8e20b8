"""Type aliases for arrays, tables, byte buffers and progress callbacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Image = NDArray[np.uint8]
Columns = dict[str, Array]
"""A table: arrays of equal length, by column name."""

Integer = int | np.int64
"""An integer in a Numba kernel, where the two are the same type."""

Buffer = bytes | memoryview

ProgressCallback = Callable[[str, int, int], None]
"""Receives the name of the current step, its completed count and its total count."""


def ignore_progress(step_name: str, completed_count: int, total_count: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""
