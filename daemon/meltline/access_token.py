"""Reads the token that authenticates requests to the dashboard."""

import re
from pathlib import Path

from meltline_core.errors import SettingsError
from meltline_core.io.text_files import read_text_file
from meltline_core.settings.pipeline import DashboardSettings

_TOKEN_PATTERN = re.compile(r"[\w.~+/=-]{16,200}", re.ASCII)


def read_token(settings: DashboardSettings) -> str | None:
    """Return the token in `settings.token_file`, or None if no file is configured."""
    if settings.token_file is None:
        return None
    token = read_text_file(Path(settings.token_file), SettingsError).strip()
    if not _TOKEN_PATTERN.fullmatch(token):
        raise SettingsError(
            f"{settings.token_file} must hold one token of 16 to 200 letters and digits", code="invalid_token_file"
        )
    return token
