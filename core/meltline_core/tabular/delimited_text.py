"""Splitting of CSV and similar text into cells, with errors that carry a line number."""

import csv
import re
from collections.abc import Iterable, Iterator

DELIMITERS = ",;\t|"
_CODE_FENCE = "```"
_BLOCK_COMMENT_PATTERN = re.compile(r"\s*/\*.*?^\*/[^\n]*", re.DOTALL | re.MULTILINE)

CsvRecord = tuple[int, list[str]]
"""The 1-based number of a row's last line, and its cells."""


class TableLineError(ValueError):
    """One line of a table is malformed."""

    def __init__(self, line_number: int, reason: str) -> None:
        super().__init__(line_number, reason)
        self.line_number = line_number
        self.reason = reason

    def __str__(self) -> str:
        return f"line {self.line_number}: {self.reason}"


def format_table_error(location: object, error: ValueError) -> str:
    """Return the message of `error`, prefixed with `location` and with its line number if it has one."""
    if isinstance(error, TableLineError):
        return f"{location}, {error}"
    return f"{location}: {error}"


def iter_csv_records(lines: Iterable[str], delimiter: str, line_offset: int = 0) -> Iterator[CsvRecord]:
    """Yield the rows of `lines`, which must keep their line endings because a quoted cell may span lines.

    A Markdown code fence yields an empty row. Raise `TableLineError` for unbalanced quotation marks.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = line_offset
    try:
        for cells in reader:
            line_number = line_offset + reader.line_num
            if cells and cells[0].startswith(_CODE_FENCE):
                yield line_number, []
            else:
                yield line_number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise TableLineError(line_number + 1, "a quotation mark is not closed, or is followed by more text") from error


def split_comment_block(text: str, kept_line_count: int) -> tuple[str, list[str]]:
    """Return a leading `/* */` comment, and the lines of `text` with all leading comment lines emptied.

    The last `kept_line_count` lines of a leading block of `#` comments stay, because a header may start with `#`.
    """
    match = _BLOCK_COMMENT_PATTERN.match(text)
    comment = match[0] if match else ""
    lines = [""] * comment.count("\n") + text[len(comment) :].split("\n")
    content_index = next((index for index, line in enumerate(lines) if line.strip() and not line.startswith("#")), 0)
    comment_indices = [index for index in range(content_index) if lines[index].strip()]
    for index in comment_indices[:-kept_line_count]:
        lines[index] = ""
    return comment, lines
