"""Collects all errors in a melt line's settings, so that the user can correct them in one pass."""

import contextlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from meltline.melt_line.lenient_settings import read_lenient_settings
from meltline_core.errors import MeltlineError, SettingsError
from meltline_core.io.text_files import read_text_file
from meltline_core.settings.base import format_toml_hint
from meltline_core.settings.line import LineSettings
from meltline_core.user_message import join_messages
from meltline_core.validation_errors import list_validation_messages


class SettingsErrorCollector:
    """The errors of one settings file, without those that follow from another, such as a use of an invalid device."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._invalid_keys: set[str] = set()
        self.errors: list[MeltlineError] = []

    def add_message(self, message: str) -> None:
        """Add an error, unless its key is already invalid. `message` has the form `dotted.key: description`."""
        key = message.partition(":")[0]
        if not self.is_invalid(key):
            self.errors.append(SettingsError(t"{self._path}: {message}"))

    def mark_invalid(self, key: str) -> None:
        """Suppress further errors for the dotted `key` and the keys below it."""
        self._invalid_keys.add(key)

    def is_invalid(self, key: str) -> bool:
        """Return whether `key`, or a table that contains it, is marked as invalid."""
        return any(f"{key}.".startswith(f"{invalid_key}.") for invalid_key in self._invalid_keys)

    @contextlib.contextmanager
    def collect_errors(self, key: str = "") -> Iterator[None]:
        """Catch and add a MeltlineError from the block, and then mark `key` as invalid."""
        try:
            yield
        except MeltlineError as error:
            self.errors.append(error)
            if key:
                self.mark_invalid(key)

    def raise_errors(self) -> None:
        """Raise one exception with all messages, if there are any. It has the class and code of the first."""
        if self.errors:
            first_error = self.errors[0]
            message = join_messages("; ", (error.message for error in self.errors))
            raise type(first_error)(message, code=first_error.code)


def load_valid_settings(path: Path, error_collector: SettingsErrorCollector) -> LineSettings:
    """Return the settings without their invalid keys, each of which is reported to `error_collector`."""
    lenient_settings = read_lenient_settings(path)
    with error_collector.collect_errors():
        read_text_file(path, SettingsError)  # The lenient reader tolerates a wrong encoding or size; this one does not.
    for line in lenient_settings.invalid_lines:
        hint = format_toml_hint(line.text)
        error_collector.add_message(f"line {line.line_number}: {line.message}{hint}")
        if not line.is_repaired or "=" in line.text:
            error_collector.mark_invalid(line.key)
    values = deepcopy(lenient_settings.values)
    is_first_pass = True
    while True:
        try:
            return LineSettings.model_validate(values)
        except ValidationError as error:
            if is_first_pass:  # The errors of later passes result from the removed keys.
                for message in list_validation_messages(error):
                    error_collector.add_message(message)
            key_paths = [_find_existing_keys(values, details["loc"]) for details in error.errors()]
        for key_path in key_paths:
            error_collector.mark_invalid(".".join(key_path))
            _remove_key(values, key_path)
        is_first_pass = False


def _find_existing_keys(values: Any, location: Sequence[int | str]) -> list[str]:
    """Return the longest prefix of `location` that names a value through tables only."""
    key_path = []
    for key in map(str, location):
        if not isinstance(values, dict) or key not in values:
            break
        key_path.append(key)
        values = values[key]
    return key_path


def _remove_key(values: dict[str, Any], key_path: list[str]) -> None:
    if not key_path:
        values.clear()
    elif len(key_path) == 1:
        values.pop(key_path[0], None)
    else:
        _remove_key(values.get(key_path[0], {}), key_path[1:])
