"""Contour tracing that reproduces VisualSpreadsheet: outer contours only, through pixel centres.

VisualSpreadsheet is the FlowCam vendor's software. A contour is stored as steps from one pixel to a neighbouring one.
A run is a horizontal sequence of foreground pixels, as in `run_length`.
"""

import numpy as np

from meltline_core.jit import compile_kernel
from meltline_core.types import Array, Integer
from meltline_imaging.run_length import draw_pixel_runs

CHAIN_CODE_DX = np.array([1, 1, 0, -1, -1, -1, 0, 1])
CHAIN_CODE_DY = np.array([0, -1, -1, -1, 0, 1, 1, 1])
"""The x and y steps of the vendor's directions 1 to 8, with y pointing down."""

MIN_CONTOUR_STEPS = 9
"""The vendor drops a blob with a shorter contour (a speck), although it still links its neighbours."""

# Bits of a pixel in a patch
_FOREGROUND = 1
_ON_CONTOUR = 2
_OUTSIDE_TO_RIGHT = 4
_ON_SPECK_CONTOUR = 8


@compile_kernel
def trace_contours(runs: Array, bounds: tuple[int, int, int, int]) -> tuple[Array, int, Array]:
    """Return (x, y, direction) for each step of each contour, the number of contours, and the runs with holes filled.

    `bounds` is the `compute_run_bounds` of `runs`. In place, each run of a speck is given a length of 0.
    """
    # The patch is a flattened image of `bounds`, with a margin of one pixel.
    left = bounds[0] - 1
    top = bounds[1] - 1
    width = bounds[2] + 2
    patch = np.zeros(width * (bounds[3] + 2), np.uint8)
    draw_pixel_runs(runs, patch, left, top, width)
    steps = np.empty((4 * (bounds[2] + bounds[3]), 3), np.int32)
    filled_runs = np.empty((len(runs), 3), np.int32)
    step_count = contour_count = filled_count = 0
    is_inside = is_speck = False
    for run_index in range(len(runs)):
        y = np.int64(runs[run_index, 0])
        x = np.int64(runs[run_index, 1])
        row_start = (y - top) * width - left
        if not is_inside:
            while patch[row_start + x] == _FOREGROUND:
                new_step_count = _trace_contour(patch, width, row_start + x, x, y, steps[step_count:])
                if step_count + new_step_count > len(steps):
                    steps = _copy_steps(steps[:step_count], 2 * (step_count + new_step_count))
                    patch[row_start + x] = _FOREGROUND  # This repeats the loop, with room for all steps.
                elif new_step_count >= MIN_CONTOUR_STEPS:
                    step_count += new_step_count
                    contour_count += 1
                else:
                    patch[row_start + x] |= _ON_SPECK_CONTOUR  # A single pixel has no steps.
                    for index in range(step_count, step_count + new_step_count):
                        patch[(steps[index, 1] - top) * width + steps[index, 0] - left] |= _ON_SPECK_CONTOUR
            is_speck = (patch[row_start + x] & _ON_SPECK_CONTOUR) != 0
            filled_runs[filled_count, 0] = y
            filled_runs[filled_count, 1] = x
        is_inside = (patch[row_start + runs[run_index, 2]] & _OUTSIDE_TO_RIGHT) == 0
        if is_speck:
            runs[run_index, 2] = x - 1
        elif not is_inside:
            filled_runs[filled_count, 2] = runs[run_index, 2]
            filled_count += 1
    return steps[:step_count], contour_count, filled_runs[:filled_count]


@compile_kernel
def _copy_steps(steps: Array, capacity: int) -> Array:
    """Return an array of `capacity` steps that starts with `steps`."""
    copy = np.empty((capacity, 3), np.int32)
    for step_index in range(len(steps)):
        for column in range(3):
            copy[step_index, column] = steps[step_index, column]
    return copy


@compile_kernel
def _trace_contour(patch: Array, width: int, start_index: Integer, x: Integer, y: Integer, steps: Array) -> int:
    """Trace anticlockwise from a blob's top-left pixel, at (`x`, `y`), until the first step would repeat.

    Return the number of steps, and write as many of them as fit to `steps`.
    """
    index = start_index
    search_direction = 5
    first_direction = -1
    step_count = 0
    while True:
        direction = -1
        flags = _ON_CONTOUR
        for turn in range(8):
            candidate = (search_direction + turn) & 7
            if patch[np.uint64(index + CHAIN_CODE_DX[candidate] + CHAIN_CODE_DY[candidate] * width)]:
                direction = candidate
                break
            if candidate == 0:
                flags |= _OUTSIDE_TO_RIGHT
        patch[np.uint64(index)] |= flags
        if direction < 0 or (index == start_index and direction == first_direction):
            return step_count
        if first_direction < 0:
            first_direction = direction
        if step_count < len(steps):
            steps[step_count, 0] = x
            steps[step_count, 1] = y
            steps[step_count, 2] = direction
        step_count += 1
        index += CHAIN_CODE_DX[direction] + CHAIN_CODE_DY[direction] * width
        x += CHAIN_CODE_DX[direction]
        y += CHAIN_CODE_DY[direction]
        search_direction = (direction + 5) & 7


@compile_kernel
def compute_convex_hull(contour_steps: Array, top: int, height: int) -> Array:
    """Return the (x, y) vertices of the hull in order, by a monotone chain over each row's extreme pixels.

    All steps are in the `height` rows from `top`.
    """
    x_extremes = np.empty((2, height), np.int64)  # the minimum and the maximum x of each row
    for y in range(height):
        x_extremes[0, y] = 1 << 30
        x_extremes[1, y] = -1
    for step_index in range(len(contour_steps)):
        x = np.int64(contour_steps[step_index, 0])
        y = contour_steps[step_index, 1] - top
        x_extremes[0, y] = min(x_extremes[0, y], x)
        x_extremes[1, y] = max(x_extremes[1, y], x)
    hull = np.empty((2 * height, 2), np.int64)
    vertex_count = 0
    for side in range(2):  # down the left side, then up the right side
        chain_start = vertex_count
        for row in range(height):
            y = height - 1 - row if side else row
            if x_extremes[1, y] < 0:
                continue
            x = x_extremes[side, y]
            while vertex_count >= chain_start + 2:
                x0, y0 = hull[vertex_count - 2, 0], hull[vertex_count - 2, 1]
                x1, y1 = hull[vertex_count - 1, 0], hull[vertex_count - 1, 1]
                if (x1 - x0) * (top + y - y0) < (y1 - y0) * (x - x0):
                    break
                vertex_count -= 1
            hull[vertex_count, 0] = x
            hull[vertex_count, 1] = top + y
            vertex_count += 1
    return hull[:vertex_count]
