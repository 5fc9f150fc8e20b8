"""Connected-component labelling on a run-length encoding, whose cost is almost zero for empty background.

In this module a run is a horizontal sequence of consecutive foreground pixels, stored as (y, first x, last x).
"""

import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array, Integer
from meltline_imaging.bitmap import MARGIN_ROWS

_DE_BRUIJN_SEQUENCE = np.uint64(0x03F79D71B4CB0A89)
"""Its top 6 bits differ for each of the 64 left shifts, so they identify the power of two that it is multiplied by."""
_BIT_INDEX_BY_HASH = np.argsort((_DE_BRUIJN_SEQUENCE << np.arange(64, dtype=np.uint64)) >> np.uint64(58))


@compile_kernel
def find_pixel_runs(bitmap: Array, max_run_count: Integer) -> Array:
    """Return the runs of `bitmap` in row-major order. Rows are skipped once there are more than `max_run_count`."""
    row_count, row_length = bitmap.shape
    runs = np.empty((min(max_run_count, 32 * bitmap.size) + 32 * row_length, 3), np.int32)
    edge_count = 0  # Each run has two edges.
    for y in range(row_count - 2 * MARGIN_ROWS):
        if edge_count > 2 * max_run_count:
            break
        carry = np.uint64(0)
        for index in range(row_length):
            bits = bitmap[MARGIN_ROWS + y, index]
            edges = bits ^ (bits << np.uint64(1) | carry)
            carry = bits >> np.uint64(63)
            while edges:
                other_edges = edges & (edges - np.uint64(1))
                x = 64 * index + _BIT_INDEX_BY_HASH[((edges ^ other_edges) * _DE_BRUIJN_SEQUENCE) >> np.uint64(58)]
                is_run_end = edge_count & 1
                runs[edge_count >> 1, 0] = y
                runs[edge_count >> 1, 1 + is_run_end] = x - is_run_end
                edge_count += 1
                edges = other_edges
    return runs[: edge_count >> 1]


@compile_kernel
def group_pixel_runs(runs: Array, max_distance_px: int) -> tuple[Array, Array]:
    """Group runs that are within `max_distance_px` of each other along both axes; 1 gives 8-connectivity.

    Return the runs sorted by group, and the index at which each group starts, followed by the number of runs. Both the
    groups and the runs of each group are in row-major order.
    """
    run_count = len(runs)
    labels = _link_nearby_runs(runs, max_distance_px)
    # This is a counting sort. A group's size is counted 2 elements after its start, and its write index is 1 after.
    group_starts = np.zeros(run_count + 2, np.int64)
    group_count = 0
    for run_index in range(run_count):
        parent = labels[run_index]
        if parent == run_index:
            labels[run_index] = group_count
            group_count += 1
        else:
            labels[run_index] = labels[parent]
        group_starts[labels[run_index] + 2] += 1
    for label in range(group_count):
        group_starts[label + 2] += group_starts[label + 1]
    sorted_runs = np.empty((run_count, 3), np.int32)
    for run_index in range(run_count):
        sorted_index = group_starts[labels[run_index] + 1]
        group_starts[labels[run_index] + 1] += 1
        for column in range(3):
            sorted_runs[sorted_index, column] = runs[run_index, column]
    return sorted_runs, group_starts[: group_count + 1]


@compile_kernel
def compute_run_bounds(runs: Array) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the bounding box of `runs`, which are in row-major order."""
    left = runs[0, 1]
    right = runs[0, 2]
    for run_index in range(len(runs)):
        left = min(left, runs[run_index, 1])
        right = max(right, runs[run_index, 2])
    return np.int64(left).item(), np.int64(runs[0, 0]).item(), right - left + 1, runs[-1, 0] - runs[0, 0] + 1


@compile_kernel
def draw_pixel_runs(runs: Array, pixels: Array, left: Integer, top: Integer, width: Integer) -> None:
    """Set `runs` to 1 in `pixels`, a flattened image of `width` whose first pixel is at (`left`, `top`)."""
    for run_index in range(len(runs)):
        row_start = (runs[run_index, 0] - top) * width - left
        for x in range(runs[run_index, 1], runs[run_index, 2] + 1):
            pixels[np.uint64(row_start + x)] = 1


@compile_kernel
def _link_nearby_runs(runs: Array, max_distance_px: int) -> Array:
    """Return the parents of a union-find forest in which each run's parent is itself or an earlier run."""
    run_count = len(runs)
    parents = np.empty(run_count, np.int64)
    row_count = runs[run_count - 1, 0] + 1 if run_count else 0
    row_starts = np.zeros(row_count + 1, np.int64)
    for run_index in range(run_count):
        parents[run_index] = run_index
        row_starts[runs[run_index, 0] + 1] += 1
    for y in range(row_count):
        row_starts[y + 1] += row_starts[y]
        for previous_y in range(max(y - max_distance_px, 0), y + 1):
            start = row_starts[previous_y]
            for run_index in range(row_starts[y], row_starts[y + 1]):
                stop = min(row_starts[previous_y + 1], run_index)
                while start < stop and runs[start, 2] < runs[run_index, 1] - max_distance_px:
                    start += 1
                neighbour_index = start
                while neighbour_index < stop and runs[neighbour_index, 1] <= runs[run_index, 2] + max_distance_px:
                    root = find_root(parents, run_index)
                    neighbour_root = find_root(parents, neighbour_index)
                    parents[max(root, neighbour_root)] = min(root, neighbour_root)
                    neighbour_index += 1
    return parents


@compile_kernel
def find_root(parents: Array, index: int) -> int:
    """Return the root of `index` in a union-find forest, halving its path in place."""
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index
