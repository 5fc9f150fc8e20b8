"""Parse the header of a particle list or a data CSV into a `ListLayout`.

Both are tables with one row per particle: a FlowCam writes the list (`.lst`), and its software exports the CSV. A
legacy list, from before format version 017, has a row count in place of field names.
"""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from meltline_core.errors import InputError
from meltline_core.tabular.number_parsing import detect_decimal_separator
from meltline_core.tabular.reader import (
    HEADER_SEARCH_LINES,
    MissingColumnsError,
    TableHeader,
    is_empty_row,
    normalise_column_name,
    split_line,
)
from meltline_drivers.flowcam.column_mapping import (
    COLUMNS_BY_CSV_HEADER,
    COLUMNS_BY_LIST_FIELD,
    LEGACY_FIELDS_BY_COUNT,
    TEXT_COLUMNS,
)

_REQUIRED_LIST_FIELDS = ("id", "abd_diameter", "cal_const")
_REQUIRED_CSV_HEADERS = {"diameter_abd_um": "Diameter (ABD)"}
_DEFAULT_LEGACY_FIELDS = LEGACY_FIELDS_BY_COUNT[44]
_MIN_NUMERIC_COLUMN_COUNT = 3
_MAX_COUNT_DIGITS = 9


@dataclass(frozen=True)
class ListLayout:
    """The parameters for splitting and parsing the data lines of a list or data CSV."""

    header_line_count: int
    separator: str
    column_names: list[str]
    """The names of all columns, as the file spells them."""
    column_indices: dict[str, int]
    """The index of each recognised column, by meltline's column name."""
    decimal_separator: str = "."
    declared_row_count: int | None = None
    """The number of rows that the header states. Only legacy lists state one."""


class _HeaderLine(NamedTuple):
    line_number: int
    text: str


def parse_list_header(lines: list[str]) -> ListLayout | None:
    """Return the layout of a list that starts with `lines`, or None while its header is incomplete."""
    non_empty_lines = (_HeaderLine(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    version_line = next(non_empty_lines, None)
    count_line = next(non_empty_lines, None)
    if version_line is None or count_line is None:
        return None
    if not version_line.text.isdigit():
        raise InputError(f"it starts with '{version_line.text[:20]}', not with a list version such as 017")
    if _is_count(count_line.text):  # A legacy list states its row count in place of its fields.
        first_row = next(non_empty_lines, None)
        field_count = first_row.text.count(":") + 1 if first_row else 0
        fields = LEGACY_FIELDS_BY_COUNT.get(field_count, _DEFAULT_LEGACY_FIELDS)
        return _build_layout(lines, count_line.line_number, ":", fields, declared_row_count=int(count_line.text))

    key, _, count_text = count_line.text.partition("|")
    if key.lower() != "num-fields" or not _is_count(count_text.strip()) or not int(count_text):
        raise InputError(f"its second line is '{count_line.text[:30]}', not 'num-fields|N'")
    field_count = int(count_text)
    field_lines = list(islice(non_empty_lines, field_count))
    if any(line.text.count("|") != 1 for line in field_lines):
        raise InputError(f"it announces {field_count} fields but names fewer")
    if len(field_lines) < field_count:
        return None
    fields = [line.text.partition("|")[0].strip().lower() for line in field_lines]
    if missing_fields := [field for field in _REQUIRED_LIST_FIELDS if field not in fields]:
        raise InputError(f"it lacks the field {', '.join(missing_fields)}")
    return _build_layout(lines, field_lines[-1].line_number, "|", fields, declared_row_count=None)


def parse_csv_header(lines: list[str]) -> ListLayout:
    """Return the layout of a data CSV that starts with `lines`. Raise `InputError` if it has no usable header."""
    aliases = dict(COLUMNS_BY_CSV_HEADER)
    # Version 1 calls the collage column Filename. Next to Image File, Filename is a column that the lab added.
    if any("imagefile" in normalise_column_name(line) for line in lines[:HEADER_SEARCH_LINES]):
        del aliases["filename"]
    try:
        header = TableHeader.from_lines(lines, aliases, _REQUIRED_CSV_HEADERS)
    except MissingColumnsError as error:
        vendor_headers = [_REQUIRED_CSV_HEADERS[column] for column in error.missing_columns]
        raise InputError(str(MissingColumnsError(vendor_headers, error.header_names))) from error
    except ValueError as error:
        raise InputError(str(error)) from error
    line_count = header.line_index + 1
    decimal_separator = _detect_row_decimal_separator(lines[line_count:], header.delimiter, header.column_indices)
    return ListLayout(line_count, header.delimiter, header.column_names, header.column_indices, decimal_separator)


def is_data_csv(lines: list[str]) -> bool:
    """Return whether `lines` start a FlowCam data CSV, even an invalid one, which is then rejected with a reason."""
    try:
        header = TableHeader.from_lines(lines, COLUMNS_BY_CSV_HEADER, [])
    except ValueError:
        return True
    return len(header.column_indices.keys() - TEXT_COLUMNS) >= _MIN_NUMERIC_COLUMN_COUNT


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MAX_COUNT_DIGITS


def _build_layout(
    lines: list[str], header_line_count: int, separator: str, fields: list[str], declared_row_count: int | None
) -> ListLayout:
    columns_by_field = COLUMNS_BY_LIST_FIELD | {"time_high": "time_high", "time_low": "time_low"}
    column_indices = {columns_by_field[field]: index for index, field in enumerate(fields) if field in columns_by_field}
    decimal_separator = _detect_row_decimal_separator(lines[header_line_count:], separator, column_indices)
    return ListLayout(header_line_count, separator, fields, column_indices, decimal_separator, declared_row_count)


def _detect_row_decimal_separator(lines: list[str], separator: str, column_indices: dict[str, int]) -> str:
    records = (split_line(line, separator) for line in lines)
    non_empty_records = (cells for cells in records if not is_empty_row(cells))
    numeric_indices = [index for name, index in column_indices.items() if name not in TEXT_COLUMNS]
    numeric_cells = (cells[index] for cells in non_empty_records for index in numeric_indices if index < len(cells))
    try:
        return detect_decimal_separator(numeric_cells, separator)
    except ValueError as error:
        raise InputError(str(error)) from error
