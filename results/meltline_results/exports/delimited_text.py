"""Encode Arrow tables as delimited text, with the same bytes as `pyarrow.csv.write_csv` but in less time.

Text is always quoted, and a null is an empty field. Numbers have the fewest digits that read back equal.
"""

import pyarrow as pa
import pyarrow.compute as pc

ROWS_PER_TASK = 4096
"""The number of rows to encode in one call. Their fields fit in the processor's cache."""


def encode_header(column_names: list[str]) -> pa.Buffer:
    """Return the line of quoted, comma-separated `column_names`, or no bytes if there are none."""
    if not column_names:
        return pa.py_buffer(b"")
    return encode_rows(pa.record_batch([[name] for name in column_names], column_names), ",")


def encode_rows(rows: pa.RecordBatch, delimiter: str) -> pa.Buffer:
    """Return a UTF-8 line for each of `rows`, which is not empty. This releases the GIL for most of its time."""
    fields = list(map(_format_column, rows.columns))
    fields[-1] = pc.binary_join_element_wise(fields[-1], "\n", "", null_handling="replace")
    lines = pc.binary_join_element_wise(*fields, delimiter, null_handling="replace")
    return lines.buffers()[2].slice(0, pc.sum(pc.binary_length(lines)).as_py())


def is_text_type(column_type: pa.DataType) -> bool:
    """Return whether `column_type` holds strings, with offsets of either width or in a dictionary."""
    value_type = column_type.value_type if pa.types.is_dictionary(column_type) else column_type
    return bool(pa.types.is_string(value_type) or pa.types.is_large_string(value_type))


def _format_column(values: pa.Array) -> pa.Array:
    if is_text_type(values.type):
        return pc.binary_join_element_wise('"', pc.replace_substring(values.cast(pa.string()), '"', '""'), '"', "")
    if pa.types.is_timestamp(values.type) and values.type.tz == "UTC":
        # Arrow formats a time with a zone ten times as slowly as one without.
        return pc.binary_join_element_wise(values.cast(pa.timestamp(values.type.unit)).cast(pa.string()), "Z", "")
    return values.cast(pa.string())
