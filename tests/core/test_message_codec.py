"""Messages survive serialisation, and corrupt ones raise only `PipelineError`."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meltline_core.errors import PipelineError
from meltline_core.io.message_codec import Message, TypedMessage, decode_message
from meltline_core.schema.particle_columns import PARTICLE_DTYPE, create_particle_rows
from tests.helpers.file_corruption import BYTE_EDITS, corrupt_bytes

pytestmark = pytest.mark.unit


DTYPES = st.sampled_from(["?", "u1", "<i8", ">i2", "<f2", "<f8", [("a", "<f4"), ("b", "u1")]]).map(np.dtype)
ALPHABET = 'a"\\\0\né灌'
JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(ALPHABET, max_size=5)
BATCH_MESSAGE = Message(
    "batch", {"sample_key": 1, "items": []}, {"particles": create_particle_rows(2), "tiles": np.eye(2)}, [b"f"]
)


@dataclass(frozen=True)
class ExampleMessage(TypedMessage, kind="example", external_names={"task_id": "number"}):
    task_id: int
    text: str


def serialise_message(message):
    return [bytes(part) for part in message.to_parts()]


@given(
    st.dictionaries(st.text(ALPHABET, max_size=3), JSON_SCALARS | st.lists(JSON_SCALARS, max_size=2), max_size=3),
    st.lists(st.tuples(DTYPES, st.lists(st.integers(0, 3), max_size=3)), max_size=3),
    st.lists(st.binary(max_size=4), max_size=2),
)
def test_message_survives_serialisation(fields, array_layouts, file_contents):
    arrays = {
        str(index): np.arange(math.prod(shape)).astype(dtype).reshape(shape).T
        for index, (dtype, shape) in enumerate(array_layouts)
    }
    arrays["rows"] = np.zeros(2, PARTICLE_DTYPE)
    decoded = Message.from_parts(serialise_message(Message("work", fields, arrays, file_contents)))
    assert (decoded.kind, decoded.fields) == ("work", fields)
    assert list(decoded.file_contents) == file_contents
    assert list(decoded.arrays) == list(arrays)
    for expected, actual in zip(arrays.values(), decoded.arrays.values(), strict=True):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@settings(max_examples=200)
@given(st.sampled_from([0, 0, 0, 1, 2]), BYTE_EDITS)
def test_corrupt_message_raises_only_pipeline_error(part_index, edits):
    parts = serialise_message(BATCH_MESSAGE)
    parts[part_index] = corrupt_bytes(parts[part_index], edits)
    with contextlib.suppress(PipelineError):
        Message.from_parts(parts).to_batch()


@pytest.mark.parametrize(
    "parts", [[], serialise_message(BATCH_MESSAGE)[:2], [b"[]"], [b"[" * 100_000], [b'{"version": 1}']]
)
def test_incomplete_message_is_rejected(parts):
    with pytest.raises(PipelineError, match="damaged"):
        Message.from_parts(parts)


def test_typed_message_is_serialised_with_its_external_names():
    message = ExampleMessage(3, "a").to_message()
    assert message == Message("example", {"number": 3, "text": "a"})
    assert decode_message(message) == ExampleMessage(3, "a")


def test_message_of_unknown_kind_decodes_to_none():
    assert decode_message(Message("no such kind")) is None


def test_message_with_missing_field_is_rejected():
    with pytest.raises(PipelineError, match="'example' is damaged"):
        decode_message(Message("example", {"number": 3}))


def test_two_classes_cannot_share_one_kind():
    with pytest.raises(TypeError, match="already used by ExampleMessage"):

        class DuplicateMessage(TypedMessage, kind="example"):
            pass
