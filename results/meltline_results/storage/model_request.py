"""The file through which any process asks the recorder of a live run to change its model.

The requester creates it atomically, and the recorder deletes it once the change is in the run's journal, or refused.
It is a file and not a socket message, so that it needs exactly the permission to write the run, and outlives a crash.
"""

import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

from meltline_core.errors import DiskError, OutputError, PipelineError
from meltline_results.storage.journal import Journal
from meltline_results.storage.model_change import ModelChange
from meltline_results.storage.run_paths import RunPaths


def write_model_request(run_paths: RunPaths, change: ModelChange) -> None:
    """Store `change` durably as the run's request. Raise `OutputError` if another request is waiting."""
    request_path = run_paths.model_request_path
    try:
        with tempfile.TemporaryDirectory(prefix=".meltline-draft-", dir=request_path.parent) as directory:
            temporary_path = Path(directory, request_path.name)
            with contextlib.closing(Journal(temporary_path)) as journal:
                journal.append_messages(change.to_messages())
            _rename_without_replacing(temporary_path, request_path)
        run_paths.sync_directory()
    except FileExistsError:
        raise OutputError(
            f"another model is being applied to {run_paths.path}; try again afterwards", code="model_request_pending"
        ) from None
    except (OSError, sqlite3.Error) as error:
        raise DiskError(f"{request_path} cannot be written: {error}") from error


def read_model_request(run_paths: RunPaths) -> ModelChange:
    """Return the run's request, which must exist. Raise `OutputError` if it is unreadable."""
    try:
        with contextlib.closing(Journal(run_paths.model_request_path, is_read_only=True)) as journal:
            return ModelChange.from_messages(journal)
    except (sqlite3.Error, PipelineError, ValueError, LookupError) as error:
        raise OutputError(f"{run_paths.model_request_path} cannot be read: {error}") from error


def _rename_without_replacing(source_path: Path, target_path: Path) -> None:
    try:
        os.link(source_path, target_path)
    except OSError:  # The target exists, or the file system has no hard links.
        if target_path.exists():
            raise FileExistsError(target_path) from None
        source_path.rename(target_path)
