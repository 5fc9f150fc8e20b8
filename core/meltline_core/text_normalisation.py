"""Normalisation of user-supplied names, for comparisons that ignore case, whitespace and Unicode form."""

import unicodedata
from collections.abc import Iterable

_INVISIBLE_CHARACTER_TABLE = dict.fromkeys(map(ord, "\0\xad\u200b\u2060\ufeff"))


def replace_surrogates(text: str) -> str:
    """Replace with '?' the surrogates that represent non-UTF-8 bytes of a file name, which cannot be encoded."""
    return text.encode(errors="replace").decode()


def find_name_ignoring_case(name: str, candidate_names: Iterable[str]) -> str | None:
    """Return the candidate that equals `name`, else the first that differs only in case, else None."""
    matches = [candidate for candidate in candidate_names if candidate.casefold() == name.casefold()]
    return name if name in matches else next(iter(matches), None)


def normalise_whitespace(text: str) -> str:
    """Collapse whitespace, remove invisible characters, and compose the accents that macOS decomposes (NFC)."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE_CHARACTER_TABLE).split())


def normalise_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, whitespace, Unicode form and a trailing full stop."""
    return normalise_whitespace(unicodedata.normalize("NFKC", name)).casefold().removesuffix(".")
