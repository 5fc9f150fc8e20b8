"""The user's directory for files that meltline can compute again."""

import os
from pathlib import Path


def find_user_cache_directory() -> Path | None:
    """Return the directory, which may not exist yet, or None if the account has no home directory."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meltline")
    except RuntimeError:
        return None
