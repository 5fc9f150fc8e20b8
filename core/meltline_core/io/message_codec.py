"""The serialised form of every message between processes, and of every journal entry.

A `Message` is a versioned JSON header followed by raw buffers. Nothing is pickled, so decoding executes no code.
Senders and receivers work with subclasses of `TypedMessage`, which convert to and from that form.

The journal is the SQLite file to which each result is written before it is added to the run file.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from meltline_core.errors import PipelineError
from meltline_core.limits import MAX_MESSAGE_HEADER_BYTES, MAX_MESSAGE_PART_BYTES
from meltline_core.schema.work_items import ResultBatch, WorkItem
from meltline_core.types import Array, Buffer

MESSAGE_FORMAT_VERSION = 1
_DECODING_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, SyntaxError)
_BATCH_ARRAY_NAMES = (
    "particles",
    "probabilities",
    "embeddings",
    "crop_pixels",
    "mask_bits",
    "frames",
    "stack_jpegs",
    "cloud_points",
    "tiles",
)
_MAX_CAUSE_LENGTH = 200
_message_class_by_kind: dict[str, type[TypedMessage]] = {}


@dataclass(frozen=True)
class Message:
    """A message or a journal entry in its generic form: a kind, JSON fields, NumPy arrays and file contents."""

    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    file_contents: Sequence[Buffer] = ()

    def to_parts(self) -> list[Buffer]:
        """Return the header, then one buffer for each array, then the file contents."""
        array_layouts = [(name, _format_dtype(array.dtype), array.shape) for name, array in self.arrays.items()]
        header = json.dumps(
            {"version": MESSAGE_FORMAT_VERSION, "kind": self.kind, "fields": self.fields, "arrays": array_layouts}
        )
        buffers = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in self.arrays.values()]
        parts = [header.encode(), *buffers, *self.file_contents]
        _check_part_sizes(parts)
        return parts

    @classmethod
    def from_parts(cls, parts: Sequence[Buffer]) -> Self:
        """Decode the output of `to_parts` without copying the buffers. Raise PipelineError if it is corrupt."""
        try:
            _check_part_sizes(parts)
            header = json.loads(bytes(parts[0]))
            if header["version"] != MESSAGE_FORMAT_VERSION:
                raise PipelineError(
                    f"a message has version {header['version']}; this meltline reads {MESSAGE_FORMAT_VERSION}",
                    code="unsupported_message_version",
                )
            kind = header["kind"]
            fields = header["fields"]
            array_layouts = header["arrays"]
            if not (isinstance(kind, str) and isinstance(fields, dict)) or len(parts) <= len(array_layouts):
                raise ValueError("it lacks its kind, its fields or an array")
            arrays = {
                name: np.frombuffer(buffer, _parse_dtype(dtype_description)).reshape(shape)
                for (name, dtype_description, shape), buffer in zip(array_layouts, parts[1:], strict=False)
            }
        except _DECODING_ERRORS as error:
            raise _build_decoding_error("a message is damaged", error) from error
        return cls(kind, fields, arrays, parts[1 + len(array_layouts) :])

    @classmethod
    def from_batch(cls, batch: ResultBatch, **fields: Any) -> Self:
        """Encode `batch` as a message of kind `batch`, with `fields` added to its header."""
        arrays = {name: getattr(batch, name) for name in _BATCH_ARRAY_NAMES}
        if batch.history_columns:
            arrays |= batch.history_columns
            fields["history_columns"] = list(batch.history_columns)
        return cls("batch", {"sample_key": batch.sample_key, "items": batch.items, **fields}, arrays)

    def to_batch(self) -> ResultBatch:
        """Decode the output of `from_batch`. Raise PipelineError if the message has other contents."""
        try:
            items = [WorkItem(*item_fields) for item_fields in self.fields["items"]]
            arrays = dict(self.arrays)
            history_columns = {name: arrays.pop(name) for name in self.fields.get("history_columns", ())}
            return ResultBatch(self.fields["sample_key"], items, history_columns=history_columns, **arrays)
        except _DECODING_ERRORS as error:
            raise _build_decoding_error("a message is not a valid batch", error) from error


class TypedMessage:
    """The base class of the frozen dataclasses that processes exchange. Receivers `match` on the subclass.

        @dataclass(frozen=True)
        class TaskCrashed(TypedMessage, kind="crashed", external_names={"task_id": "number"}):
            task_id: int

    `kind` identifies the class in serialised form, and is unique in the project. `external_names` maps attribute
    names to serialised field names where they differ. A subclass with an attribute that is not a JSON value
    overrides `to_message` and `from_message`.
    """

    kind: ClassVar[str]
    _external_names: ClassVar[Mapping[str, str]]
    _attribute_names: ClassVar[Mapping[str, str]]

    def __init_subclass__(cls, *, kind: str, external_names: Mapping[str, str] | None = None) -> None:
        if kind in _message_class_by_kind:
            raise TypeError(f"kind={kind!r} is already used by {_message_class_by_kind[kind].__name__}")
        _message_class_by_kind[kind] = cls
        cls.kind = kind
        cls._external_names = external_names or {}
        cls._attribute_names = {external_name: name for name, external_name in cls._external_names.items()}

    def to_message(self) -> Message:
        """Convert to the generic form."""
        return Message(self.kind, _rename_keys(vars(self), self._external_names))

    @classmethod
    def from_message(cls, message: Message) -> Self:
        """Convert from the generic form."""
        return cls(**_rename_keys(message.fields, cls._attribute_names))


def decode_message(message: Message) -> TypedMessage | None:
    """Return `message` as an instance of the class that is registered for its kind.

    Return None if this process has imported no such class, and so cannot have a handler for it. Raise PipelineError
    if the fields do not fit the class.
    """
    message_class = _message_class_by_kind.get(message.kind)
    if message_class is None:
        return None
    try:
        return message_class.from_message(message)
    except _DECODING_ERRORS as error:
        raise _build_decoding_error(f"a message of kind {message.kind!r} is damaged", error) from error


def _rename_keys(fields: dict[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _build_decoding_error(summary: str, cause: Exception) -> PipelineError:
    first_line = str(cause).partition("\n")[0]
    return PipelineError(f"{summary} ({first_line[:_MAX_CAUSE_LENGTH]})", code="corrupt_message")


def _check_part_sizes(parts: Sequence[Buffer]) -> None:
    """Enforce the size limits. The sender does so too, because ZeroMQ silently disconnects on an oversized part."""
    for index, part in enumerate(parts):
        max_bytes = MAX_MESSAGE_HEADER_BYTES if index == 0 else MAX_MESSAGE_PART_BYTES
        if len(part) > max_bytes:
            raise PipelineError(
                f"a part of a message has {len(part):,} bytes; the limit is {max_bytes:,}", code="message_too_large"
            )


@cache
def _format_dtype(dtype: np.dtype[Any]) -> str:
    return " ".join(f"{name}:{type_code}" for name, type_code, *_ in dtype.descr)


@cache
def _parse_dtype(description: str) -> np.dtype[Any]:
    fields = [(name, type_code) for name, type_code in (part.split(":") for part in description.split())]
    first_name, first_type_code = fields[0]
    is_structured = first_name != ""
    return np.dtype(fields) if is_structured else np.dtype(first_type_code)
