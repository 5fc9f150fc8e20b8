"""Locale-tolerant parsing of numbers: either decimal mark, thousands separators, and a trailing unit."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from meltline_core.types import Array

MISSING_VALUE_TOKENS = frozenset({"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none"})
_ASCII_PUNCTUATION_TABLE = str.maketrans("\u2212\uff0d\uff0e\uff0c", "--.,")
_GROUP_SPACE_PATTERN = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))|(?<=^[-+])\s")
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"[-+]?\d[.,]\d+[eE][-+]?\d+")
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"([-+\u2212]?\d[\d.,\s]{0,30}?)\s*((?![eE][-+]?\d)[^\W\d_].*)")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_NUMBER_PATTERNS = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def is_numeric_text(cell: str) -> bool:
    """Return whether `cell` looks like a number with either decimal mark."""
    return bool(_NUMBER_PATTERN.fullmatch(_normalise_number_text(cell)))


def split_number_and_unit(cell: str) -> tuple[str, str]:
    """Split '12.5 cm' into '12.5' and 'cm'. Return any other `cell` unchanged, with the unit ''."""
    if match := _NUMBER_WITH_UNIT_PATTERN.fullmatch(cell):
        return match[1], match[2]
    return cell, ""


def detect_decimal_separator(cells: Iterable[str], delimiter: str) -> str:
    """Return '.' or ',', from the first unambiguous number in `cells` or else from the table's `delimiter`.

    Raise `ValueError` if the choice stays ambiguous and would change a value.
    """
    ambiguous_text = ""
    for cell in cells:
        text = _normalise_number_text(cell)
        separators = re.findall(r"[.,]", text)
        if not separators or not _NUMBER_PATTERN.fullmatch(text):
            continue
        if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
            if "," not in ambiguous_text:
                ambiguous_text = text
        elif separators.count(separators[-1]) == 1:
            return str(separators[-1])
    if "." in ambiguous_text and delimiter == ";":
        raise ValueError(
            f"'{ambiguous_text}' could have a decimal point or a thousands point; write it with a comma or none"
        )
    if "," not in ambiguous_text:
        return "."
    # Spreadsheets use the semicolon as delimiter in exactly those locales that have a decimal comma.
    if delimiter == ";":
        return ","
    raise ValueError(
        f"'{ambiguous_text}' could have a decimal comma or a thousands comma; write it with a point or none"
    )


def parse_number(cell: str, decimal_separator: str) -> float:
    """Return the value of `cell`, or NaN for a missing value. Raise `ValueError` unless it is a finite number."""
    text = _normalise_number_text(cell)
    if text.lower() in MISSING_VALUE_TOKENS:
        return math.nan
    group_separator = "," if decimal_separator == "." else "."
    if group_separator in text:
        if _GROUPED_NUMBER_PATTERNS[decimal_separator].fullmatch(text):
            text = text.replace(group_separator, "")
        elif _SCIENTIFIC_NOTATION_PATTERN.fullmatch(text):
            text = text.replace(group_separator, decimal_separator)
    if group_separator not in text and "_" not in text:
        try:
            value = float(text.replace(decimal_separator, "."))
        except ValueError:
            pass
        else:
            if not math.isinf(value):
                return value
    message = f"'{cell.strip()[:40]}' is not a number"
    if group_separator in text and is_numeric_text(text):
        message += f" with '{decimal_separator}' as the decimal mark, like the others"
    raise ValueError(message)


def parse_number_column(cells: Sequence[str], decimal_separator: str) -> tuple[Array, dict[int, str]]:
    """Return the values of `cells`, with NaN for invalid cells, and an error message for each invalid index."""
    if decimal_separator == ".":
        with contextlib.suppress(ValueError):
            values = np.array(cells, float)
            if not np.isinf(values).any():
                return values, {}
    values = np.full(len(cells), np.nan)
    error_messages = {}
    for index, cell in enumerate(cells):
        try:
            values[index] = parse_number(cell, decimal_separator)
        except ValueError as error:
            error_messages[index] = str(error)
    return values, error_messages


def _normalise_number_text(cell: str) -> str:
    text = cell.strip()
    if text.isascii() and " " not in text and "'" not in text:
        return text
    return _GROUP_SPACE_PATTERN.sub("", text.translate(_ASCII_PUNCTUATION_TABLE))
