"""Decoding of the LZW strips of an 8-bit TIFF (TIFF 6.0, sections 13 and 14), which is how a FlowCam stores images.

Every string in the code table has already been written to the output, so the table holds only its offset and length,
and decoding a code is one copy of whole 64-bit words.
"""

import math

import numpy as np

from meltline_core.errors import InputError
from meltline_core.jit import compile_kernel
from meltline_core.types import Array, Image, Integer
from meltline_imaging.kernel_views import UINT64_BYTES, create_uint64_view

_LITERAL_COUNT = 256
_CLEAR_CODE = 256
_END_CODE = 257
_FIRST_STRING_CODE = 258
_MIN_CODE_BITS = 9
_MAX_CODE_BITS = 12
_TABLE_SIZE = 1 << _MAX_CODE_BITS
_OVERRUN_BYTES = _TABLE_SIZE + UINT64_BYTES
"""The upper bound on what the last code writes past the end of a strip. No string is longer than the table."""


def decode_lzw_strips(
    data: memoryview,
    offsets: Array,
    byte_counts: Array,
    shape: tuple[int, ...],
    rows_per_strip: int,
    has_predictor: bool,
) -> Image:
    """Return the grey or RGB image of `shape` from the strips that have `offsets` and `byte_counts` in `data`.

    With `has_predictor`, each sample is stored as its difference from the one to its left. Raise `InputError` if a
    strip is missing, has an undefined code or ends before its last row.
    """
    height = shape[0]
    rows_per_strip = min(rows_per_strip, height)
    if rows_per_strip < 1 or len(offsets) != len(byte_counts) or len(offsets) * rows_per_strip < height:
        raise InputError("the TIFF is corrupt: it has too few strips")
    # The kernels check no index, so these bounds and the padding of both buffers make them memory-safe.
    starts = offsets.astype(np.int64).clip(0, len(data))
    stops = starts + byte_counts.astype(np.int64).clip(0, len(data) - starts)
    page_start = starts.min()
    page_bytes = np.frombuffer(data, np.uint8)[page_start : stops.max()]
    encoded = np.concatenate([page_bytes, np.zeros(UINT64_BYTES, np.uint8)])
    starts -= page_start
    stops -= page_start
    rows = np.empty((height, math.prod(shape[1:])), np.uint8)
    buffer = np.empty(_LITERAL_COUNT + rows[:rows_per_strip].size + _OVERRUN_BYTES, np.uint8)
    buffer[:_LITERAL_COUNT] = np.arange(_LITERAL_COUNT)
    buffer_uint64 = create_uint64_view(buffer)
    predictor_stride = math.prod(shape[2:]) if has_predictor else 0
    corrupt_index = _decode_strips(
        encoded, starts, stops, buffer, buffer_uint64, rows, rows_per_strip, predictor_stride
    )
    if corrupt_index >= 0:
        raise InputError(f"the TIFF is corrupt: strip {corrupt_index} is not valid LZW data")
    return rows.reshape(shape)


@compile_kernel
def _decode_strips(
    encoded: Array,
    starts: Array,
    stops: Array,
    buffer: Array,
    buffer_uint64: Array,
    rows: Array,
    rows_per_strip: int,
    predictor_stride: int,
) -> int:
    """Fill `rows`, and return the index of the first corrupt strip, or -1. `predictor_stride` is 0 for no predictor."""
    height, row_bytes = rows.shape
    table = np.empty(2 * (_TABLE_SIZE + 1), np.uint32)
    for code in range(_LITERAL_COUNT):
        table[2 * code] = code
        table[2 * code + 1] = 1
    for y in range(height):
        strip_index = y // rows_per_strip
        row_index = y % rows_per_strip
        if row_index == 0:
            output_stop = _LITERAL_COUNT + min(rows_per_strip, height - y) * row_bytes
            if not _decode_strip(
                encoded, starts[strip_index], stops[strip_index], table, buffer, buffer_uint64, output_stop
            ):
                return strip_index
        _undo_predictor(buffer[_LITERAL_COUNT + row_index * row_bytes :], rows[y], predictor_stride)
    return -1


@compile_kernel
def _decode_strip(
    encoded: Array, start: int, stop: int, table: Array, buffer: Array, buffer_uint64: Array, output_stop: int
) -> bool:
    """Decode `encoded[start:stop]` into `buffer`, after its literals, and return whether it reached `output_stop`.

    `table` has two values for each code: its string's offset in `buffer` and its length. Indices are
    unsigned, because Numba tests each signed index for being negative.
    """
    bit_offset = 8 * start
    code_bits = _MIN_CODE_BITS
    next_code = _FIRST_STRING_CODE
    output_offset: Integer = _LITERAL_COUNT
    while output_offset < output_stop:
        if bit_offset + code_bits > 8 * stop:
            return False
        byte_offset = bit_offset >> 3
        bits = (
            encoded[np.uint64(byte_offset)] << 24
            | encoded[np.uint64(byte_offset + 1)] << 16
            | encoded[np.uint64(byte_offset + 2)] << 8
            | encoded[np.uint64(byte_offset + 3)]
        )
        code = np.int64(np.uint32(bits << (bit_offset & 7))) >> (32 - code_bits)
        bit_offset += code_bits
        if code == _CLEAR_CODE:
            code_bits = _MIN_CODE_BITS
            next_code = _FIRST_STRING_CODE
            continue
        if code == _END_CODE or code >= next_code:
            return False
        offset = np.int64(table[np.uint64(2 * code)])
        length = np.int64(table[np.uint64(2 * code + 1)])
        # The newest string ends in the first byte of this one, so that byte is written before the copy.
        buffer[np.uint64(output_offset)] = buffer[np.uint64(offset)]
        buffer_uint64[np.uint64(output_offset)] = buffer_uint64[np.uint64(offset)]
        copied = UINT64_BYTES
        while copied < length:
            buffer_uint64[np.uint64(output_offset + copied)] = buffer_uint64[np.uint64(offset + copied)]
            copied += UINT64_BYTES
        # The new entry is this string and the first byte of the next. A full table overwrites its spare last entry.
        table[np.uint64(2 * next_code)] = output_offset
        table[np.uint64(2 * next_code + 1)] = length + 1
        output_offset += length
        next_code += 1
        if next_code >> code_bits:
            next_code = min(next_code, _TABLE_SIZE)
            code_bits = min(code_bits + 1, _MAX_CODE_BITS)
    return True


@compile_kernel
def _undo_predictor(differences: Array, row: Array, stride: int) -> None:
    """Write to `row` the cumulative sums of `differences` for each of `stride` channels, or a copy if `stride` is 0."""
    red = green = blue = 0
    if stride == 3:
        for x in range(len(row) // 3):
            red += differences[3 * x]
            green += differences[3 * x + 1]
            blue += differences[3 * x + 2]
            row[3 * x] = red
            row[3 * x + 1] = green
            row[3 * x + 2] = blue
    elif stride == 1:
        level = 0
        for x in range(len(row)):
            level += differences[x]
            row[x] = level
    else:
        for x in range(len(row)):
            row[x] = differences[x]
