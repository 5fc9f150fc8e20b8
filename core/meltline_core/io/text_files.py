"""Size-limited reading of small text files that users or instruments write."""

import codecs
from pathlib import Path

from meltline_core.errors import InputError, MeltlineError
from meltline_core.limits import MAX_TEXT_FILE_BYTES


def read_text_file(path: Path, error_type: type[MeltlineError], max_bytes: int = MAX_TEXT_FILE_BYTES) -> str:
    """Return the text of a user-written UTF-8 file. Raise `error_type` if it is unreadable or too large."""
    try:
        if path.stat().st_size > max_bytes:
            raise error_type(f"{path} is larger than the limit of {max_bytes:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise error_type(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise error_type(f"{path} is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from error


def read_instrument_text(path: Path) -> str:
    """Return the text of a small file that an instrument wrote.

    Raise `InputError` if it is too large. `OSError` propagates, because a network share may reconnect.
    """
    if path.stat().st_size > MAX_TEXT_FILE_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_TEXT_FILE_BYTES:,} bytes")
    return decode_instrument_text(path.read_bytes())


def decode_instrument_text(data: bytes) -> str:
    """Decode `data` as Latin-1, which VisualSpreadsheet writes, with all line endings as LF."""
    return data.removeprefix(codecs.BOM_UTF8).decode("latin-1").replace("\r\n", "\n").replace("\r", "\n")
