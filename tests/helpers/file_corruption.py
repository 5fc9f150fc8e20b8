"""A Hypothesis strategy that corrupts bytes, for fuzzing the parsers of files, messages and device replies."""

from typing import NamedTuple

from hypothesis import strategies as st

_SEPARATORS = [b"", b"\0", b"\n", b"\r", b" ", b",", b".", b"|", b":", b'"']
_EXTREME_NUMBERS = [b"-", b"0", b"9" * 12, b"9" * 5000, b"1e999", b"nan"]
_NON_NUMBERS = [b"null", b"[]", b"\xff", "²".encode()]


class ByteEdit(NamedTuple):
    """The replacement of `deleted_count` bytes at `offset` with `inserted_bytes`."""

    offset: int
    deleted_count: int
    inserted_bytes: bytes


_BYTE_EDIT = st.tuples(
    st.integers(0, 9999),
    st.sampled_from([0, 1, 1, 2, 4, 30, 10**6]),
    st.sampled_from([*_SEPARATORS, *_EXTREME_NUMBERS, *_NON_NUMBERS]) | st.binary(max_size=3),
).map(ByteEdit._make)
BYTE_EDITS = st.lists(_BYTE_EDIT, min_size=1, max_size=3)
"""Generates the `edits` argument of `corrupt_bytes`."""


def corrupt_bytes(data, edits):
    """Return `data` with each `ByteEdit` applied in turn. An offset beyond the end wraps around."""
    for offset, deleted_count, inserted_bytes in edits:
        start = offset % (len(data) + 1)
        data = data[:start] + inserted_bytes + data[start + deleted_count :]
    return data
