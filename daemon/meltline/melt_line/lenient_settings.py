"""Reads a melt line's settings file despite its errors, for the `control` and `check` commands.

The file is edited while the melt line runs, and the pumps must remain stoppable whatever it contains.
"""

import codecs
import json
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meltline_core.errors import SettingsError
from meltline_core.limits import MAX_TEXT_FILE_BYTES
from meltline_core.settings.base import resolve_relative_path
from meltline_core.settings.line import LineSection

_MAX_STATEMENT_LINES = 50
_MAX_REPAIRED_LINES = 1000
_HEADER_PATTERN = re.compile(r"""\s*\[+\s*(?P<table_name>[\w.\-"' ]*)""")
_ASSIGNMENT_PATTERN = re.compile(r"""\s*(?P<key>[\w.\-]+|"[^"]*")\s*[=:]?\s*(?P<value>[^#]*)""")
_MULTILINE_VALUE_PATTERN = re.compile(r"""\[|"{3}|'{3}""")
_ARRAY_CONTINUATION_PATTERN = re.compile(r"\s*[]{}]")
_QUOTATION_MARKS = "\"'\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE_SPACE_PATTERN = re.compile("[\xa0\u202f\u200b]")


@dataclass(frozen=True)
class InvalidTomlLine:
    """A line of the file that has a TOML syntax error."""

    line_number: int
    text: str
    message: str
    key: str
    """The dotted key that the line sets, or the table that it opens."""
    is_repaired: bool
    """Whether `LenientSettings.values` holds a substitute for the line: its header, or its value as a string."""


@dataclass(frozen=True)
class LenientSettings:
    """The unvalidated contents of a settings file, with its syntax errors repaired or left out."""

    path: Path
    values: dict[str, Any]
    invalid_lines: list[InvalidTomlLine] = field(default_factory=list)

    def get_output_directory(self) -> Path:
        """Return the absolute path of `line.folder`, or of its default if the value is unusable."""
        section = self.values.get("line")
        if isinstance(section, list) and section:  # The header was written as [[line]].
            section = section[0]
        directory = section.get("folder") if isinstance(section, dict) else None
        if not isinstance(directory, str) or not directory:
            directory = LineSection().folder
        return self._resolve_path(directory)

    def get_device_tables(self) -> dict[str, Any]:
        """Return each device's table with an absolute `port`. A device that cannot be parsed is not a dictionary."""
        section = self.values.get("devices")
        tables = dict(section) if isinstance(section, dict) else {}
        tables |= _find_driver_tables(self.values, "")
        for line in self.invalid_lines:
            if line.key.partition(".")[0] == "devices" and not line.is_repaired:
                tables[f"the device in line {line.line_number}"] = None
        for name, table in tables.items():
            port = table.get("port") if isinstance(table, dict) else None
            if isinstance(port, str) and "://" not in port:
                tables[name] = table | {"port": str(self._resolve_path(port))}
        return tables

    def _resolve_path(self, text: str) -> Path:
        try:
            return resolve_relative_path(self.path, text)
        except RuntimeError:  # `text` starts with the home directory of an unknown user.
            return Path(text)


def read_lenient_settings(path: Path) -> LenientSettings:
    """Parse as much of the file at `path` as possible. Raise SettingsError only if it cannot be read at all."""
    try:
        with path.open("rb") as file:
            text = _decode_text(file.read(MAX_TEXT_FILE_BYTES))
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from error
    if _find_syntax_error(text) is None:
        return LenientSettings(path, tomllib.loads(text))
    return _recover_settings(path, re.split(r"\r\n?|\n", text))


def _decode_text(data: bytes) -> str:
    """Decode UTF-16 if there is a byte order mark, and otherwise each line as UTF-8 or else Latin-1."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    lines = []
    for line in data.removeprefix(codecs.BOM_UTF8).split(b"\n"):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            lines.append(line.decode("latin-1"))
    return "\n".join(lines)


def _recover_settings(path: Path, lines: list[str]) -> LenientSettings:
    """Build a valid document one statement at a time, so that a syntax error affects only its own statement."""
    document = ""
    table_name = ""
    is_table_skipped = False
    invalid_lines: list[InvalidTomlLine] = []
    if len(lines) > _MAX_REPAIRED_LINES:
        limit_message = f"a file with syntax errors is read only up to line {_MAX_REPAIRED_LINES}"
        invalid_lines.append(InvalidTomlLine(_MAX_REPAIRED_LINES, "", limit_message, "devices", is_repaired=False))
        lines = lines[:_MAX_REPAIRED_LINES]
    line_index = 0
    while line_index < len(lines):
        line = lines[line_index]
        line_number = line_index + 1
        line_count = _count_statement_lines(lines[line_index : line_index + _MAX_STATEMENT_LINES])
        statement = "\n".join(lines[line_index : line_index + line_count]) + "\n"
        line_index += line_count

        normalised_line = _INVISIBLE_SPACE_PATTERN.sub(" ", line)
        header = _HEADER_PATTERN.match(normalised_line)
        if header:
            table_name = header["table_name"].strip()
            is_table_skipped = False
        if is_table_skipped:
            continue
        error_message = _find_syntax_error(document + statement)
        if error_message is None:
            document += statement
            continue

        key, substitute = _build_substitute(normalised_line, table_name)
        is_repaired = bool(substitute) and _find_syntax_error(document + substitute) is None
        if is_repaired:
            document += substitute
        elif header:
            is_table_skipped = True
        invalid_lines.append(InvalidTomlLine(line_number, line, error_message, key, is_repaired))
    return LenientSettings(path, tomllib.loads(document), invalid_lines)


def _build_substitute(line: str, table_name: str) -> tuple[str, str]:
    """Return the dotted key of an invalid `line`, and a replacement statement, which may be empty."""
    key = table_name
    substitute = ""
    if _HEADER_PATTERN.match(line):
        substitute = f"[{table_name}]\n"
    elif assignment := _ASSIGNMENT_PATTERN.match(line):
        key = f"{table_name}.{assignment['key']}".lstrip(".").replace('"', "")
        value = assignment["value"].strip().strip(_QUOTATION_MARKS)
        substitute = f"{assignment['key']} = {json.dumps(value)}\n"
    if _find_syntax_error(line) is None:
        substitute = line + "\n"
    return key, substitute


def _count_statement_lines(lines: list[str]) -> int:
    """Return the length of the statement that starts at `lines[0]`, including an invalid multi-line array."""
    if _HEADER_PATTERN.match(lines[0]) or not _MULTILINE_VALUE_PATTERN.search(lines[0]):
        return 1
    for line_count in range(1, len(lines) + 1):
        if _find_syntax_error("\n".join(lines[:line_count])) is None:
            return line_count
    line_count = 1
    while line_count < len(lines) and _ARRAY_CONTINUATION_PATTERN.match(lines[line_count]):
        line_count += 1
    return line_count


def _find_syntax_error(text: str) -> str | None:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        return error.msg
    except RecursionError, ValueError:
        return "the value is too large or too deeply nested"
    return None


def _find_driver_tables(value: object, name: str) -> dict[str, Any]:
    """Return the tables with a `driver` key at any depth, such as under a misspelt `[device.main]`."""
    tables: dict[str, Any] = {}
    if isinstance(value, dict):
        if "driver" in value:
            return {name: value}
        for key, child in value.items():
            tables |= _find_driver_tables(child, key)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            tables |= _find_driver_tables(child, f"{name}[{index}]" if index else name)
    return tables
