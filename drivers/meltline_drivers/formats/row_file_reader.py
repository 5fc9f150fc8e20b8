"""Calls the parser of a `RowFileFormat`, and validates and hashes what it returns.

A fault of one sample's files, or of the parser, becomes an InputError, so that it rejects only that sample.
"""

import errno
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.hashing import compute_stable_hash
from meltline_core.heartbeat import send_heartbeat
from meltline_core.limits import MAX_IMAGE_PIXELS
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.types import Array
from meltline_drivers.discovery.directory_listing import check_reachable
from meltline_drivers.discovery.file_versions import hash_bytes, stat_file
from meltline_drivers.formats.row_files import ImageRow, RowFileFormat, SampleContent

_TRANSIENT_ERRNOS = frozenset(
    (
        *(errno.EIO, errno.ESTALE, errno.ENODEV, errno.EAGAIN, errno.EBUSY, errno.ENOMEM, errno.EMFILE, errno.ENFILE),
        *(errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    )
)
"""Faults of the storage or the system. They say nothing about the file, so it is read again and not rejected."""
_INT64_LIMIT = 2**63
_MAX_FRAME_NUMBER = 2**31 - 1
_MAX_POSITION_PX = 2**24
"""Positions are stored as float32, which holds every integer up to this one."""
_MAX_TIME_S = 9e9
"""A timestamp in nanoseconds overflows int64 a little above this."""
_MAX_UTC_OFFSET_S = 86_399


@dataclass(frozen=True)
class ParsedSample:
    """The valid content of one sample's files, with the hashes that identify it."""

    content: SampleContent
    row_digests: Array
    fingerprint: int
    """Equal for all files that can be copies of one sample. It does not prove that they are."""

    def hash_rows(self, start: int, stop: int) -> int:
        """Return the hash of the rows from index `start` to before `stop`."""
        return hash_bytes(self.row_digests[start:stop].tobytes())


def parse_files(input_format: RowFileFormat, directory: Path, names_by_suffix: Mapping[str, str]) -> ParsedSample:
    """Parse one sample. Raise InputError if it is incomplete or invalid, and OSError if its storage fails."""
    missing_suffixes = [suffix for suffix in input_format.suffixes if suffix not in names_by_suffix]
    if missing_suffixes:
        raise InputError(f"its sample has no {' or '.join(missing_suffixes)} file", code="missing_file")
    content = _read_content(input_format, directory, names_by_suffix)
    try:
        content = _validate_content(content)
    except (TypeError, OverflowError) as error:  # such as a timedelta64, which NumPy declares an integer
        raise InputError(f"read_sample returned a value that is not a valid number ({error})") from error
    row_digests = np.array([_hash_row(row) for row in content.rows], np.int64)
    if content.unique_id:
        fingerprint = compute_stable_hash(content.unique_id)
    elif content.rows:
        fingerprint = int(row_digests[0])
    else:  # a move keeps all three
        main_name = names_by_suffix[input_format.suffixes[0]]
        modified_ns = stat_file(directory, main_name).modified_ns
        fingerprint = compute_stable_hash(f"{replace_surrogates(main_name)}/{modified_ns}/{content.volume_ml}")
    return ParsedSample(content, row_digests, fingerprint)


def _read_content(input_format: RowFileFormat, directory: Path, names_by_suffix: Mapping[str, str]) -> SampleContent:
    file_names = " or ".join(names_by_suffix.values())
    try:
        content = input_format.read_sample({suffix: directory / name for suffix, name in names_by_suffix.items()})
        if not isinstance(content, SampleContent):
            raise InputError(f"read_sample returned a {type(content).__name__}; expected a SampleContent")
        return replace(content, rows=list(content.rows))  # a lazy sequence can fail too
    except InputError:
        raise
    except OSError as error:
        if error.errno in _TRANSIENT_ERRNOS:
            raise
        check_reachable(directory)
        raise InputError(f"{error.filename or file_names} cannot be read: {error.strerror or error}") from error
    except Exception as error:  # a parser that fails on one file must not stop the recording
        raise InputError(f"{file_names} is truncated or corrupt ({type(error).__name__}: {error})") from error


def _validate_content(content: SampleContent) -> SampleContent:
    """Return `content` with built-in types in place of NumPy's, which JSON cannot store."""
    for index, row in enumerate(content.rows):
        _validate_row(row, index)
    if isinstance(content.notes, str) or not isinstance(content.notes, Sequence):
        raise InputError(f"its notes is {content.notes!r:.80}; expected a tuple of str")
    utc_offset_s = content.utc_offset_s
    if utc_offset_s is not None:
        _check_number("its utc_offset_s", utc_offset_s, _MAX_UTC_OFFSET_S)
        utc_offset_s = float(utc_offset_s)
    return replace(
        content,
        um_per_px=_validate_positive_number("um_per_px", content.um_per_px),
        volume_ml=_validate_positive_number("volume_ml", content.volume_ml),
        no_volume_reason=_validate_text("no_volume_reason", content.no_volume_reason),
        utc_offset_s=utc_offset_s,
        notes=tuple(_validate_text("note", note) for note in content.notes),
        unique_id=_validate_text("unique_id", content.unique_id),
    )


def _validate_positive_number(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"its {name} is {value!r:.80}; expected a positive number or None")
    return float(value)


def _validate_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"its {name} is {value!r:.80}; expected a str")
    return replace_surrogates(value)


def _validate_row(row: object, index: int) -> None:
    if not isinstance(row, ImageRow):
        raise InputError(f"row {index} is a {type(row).__name__}; expected an ImageRow")
    _check_image(row.image, index)
    _check_integer(f"the source_id of row {index}", row.source_id, -_INT64_LIMIT, _INT64_LIMIT - 1)
    _check_integer(f"the frame of row {index}", row.frame, -1, _MAX_FRAME_NUMBER)
    limits = {"instrument_time_s": _MAX_TIME_S, "left_px": _MAX_POSITION_PX, "top_px": _MAX_POSITION_PX}
    for name, limit in limits.items():
        value = getattr(row, name)
        is_unknown = isinstance(value, float | np.floating) and math.isnan(value)
        if not is_unknown:
            _check_number(f"the {name} of row {index}", value, limit)


def _check_image(image: object, index: int) -> None:
    if not isinstance(image, np.ndarray):
        raise InputError(f"the image of row {index} is a {type(image).__name__}; expected a NumPy array of uint8")
    has_valid_shape = image.ndim >= 2 and image.shape[2:] in ((), (3,))
    if not (image.dtype == np.uint8 and has_valid_shape and 0 < math.prod(image.shape[:2]) <= MAX_IMAGE_PIXELS):
        raise InputError(
            f"the image of row {index} has dtype {image.dtype} and shape {image.shape}; "
            f"expected 1 to {MAX_IMAGE_PIXELS:,} grey or RGB pixels of uint8"
        )


def _check_integer(description: str, value: object, minimum: int, maximum: int) -> None:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise InputError(f"{description} is {value!r:.80}; expected an integer from {minimum} to {maximum}")


def _check_number(description: str, value: object, limit: float) -> None:
    if not (isinstance(value, Real) and abs(float(value)) <= limit):
        raise InputError(f"{description} is {value!r:.80}; expected a number from {-limit:,.0f} to {limit:,.0f}")


def _hash_row(row: ImageRow) -> int:
    send_heartbeat()
    position = f"{int(row.frame)}/{float(row.left_px)}/{float(row.top_px)}"
    description = f"{int(row.source_id)}/{float(row.instrument_time_s)}/{position}/{row.image.shape}"
    return hash_bytes(description.encode() + row.image.tobytes())
