"""Markdown tables and escaping for model cards."""

import re
from collections.abc import Iterable, Sequence

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MARKUP_CHARACTER = re.compile(r"[\\`*<>|\[\]&~]|\b_|_\b")
"""An underscore inside a word is not markup."""


def format_markdown_table(column_names: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a padded table with escaped cells. The first column is left-aligned, and the others right-aligned."""
    table = [[escape_markdown(cell) for cell in row] for row in (column_names, *rows)]
    widths = [max(2, *map(len, column)) for column in zip(*table, strict=True)]
    delimiter_row = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    table.insert(1, delimiter_row)
    lines = []
    for row in table:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def escape_markdown(text: str) -> str:
    """Return `text` with markup escaped, and with spaces in place of terminal control characters."""
    return _MARKUP_CHARACTER.sub(r"\\\g<0>", _CONTROL_CHARACTER.sub(" ", text))
