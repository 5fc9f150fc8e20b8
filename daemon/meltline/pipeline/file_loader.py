"""Reads the files of a group of work items, just before the group is sent to a worker.

A work item is a frame, an image, a range of rows or a window of a slide. A background is the set of images with which
raw camera frames are compared to find particles.
"""

from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meltline_core.errors import InputError
from meltline_core.schema.work_items import LoadedWork, WorkItemGroup
from meltline_core.types import Image
from meltline_drivers.discovery.directory_listing import FileSignature, check_reachable, read_file_signature
from meltline_drivers.discovery.file_versions import read_file


class _LoadedFile(NamedTuple):
    content: bytes = b""
    modified_s: float = np.nan
    error_message: str = ""


def read_image(path: Path, may_end_black: bool = False) -> Image:
    """Read and decode the image file `path`. Raise InputError if it is unreadable, truncated or corrupt."""
    from meltline_imaging.decode import decode_specimen  # Most inputs are scanned without it, and it loads OpenCV.

    file = _read_work_file(path.parent, path.name)
    if file.error_message:
        raise InputError(file.error_message)
    return decode_specimen(file.content, may_end_black)


def load_work_files(
    work: WorkItemGroup, is_final: bool, with_background: bool, rejection_reason: str = ""
) -> LoadedWork:
    """Return `work` with the contents of its files. Raise OSError if its directory is unreachable.

    With `rejection_reason`, no file is read, and each is reported as unreadable for that reason.
    """
    if work.windows:
        check_reachable(work.directory)
    if rejection_reason:
        files = [_LoadedFile(error_message=rejection_reason)] * len(work.file_names)
    else:
        files = _load_files(work)
    if work.kind == "frames" and "times_s" not in work.arrays:
        work = replace(work, arrays=work.arrays | {"times_s": np.array([file.modified_s for file in files])})
    background_names = work.background_file_names if with_background else ()
    return LoadedWork(
        work,
        file_contents=[file.content for file in files],
        read_errors=[file.error_message for file in files],
        is_final=is_final,
        background_contents=[_read_work_file(work.directory, name).content for name in background_names],
    )


class FileLoader:
    """Loads the files for one worker, which is sent a background only when that differs from its last one."""

    def __init__(self) -> None:
        self._last_background_key: tuple[int, tuple[str, ...]] | None = None

    def __call__(
        self, work: WorkItemGroup, is_final: bool, rejection_reason: str = "", has_changed: bool = False
    ) -> LoadedWork:
        """Call `load_work_files`. With `has_changed`, the background is sent in any case."""
        background_key = self._last_background_key
        if work.kind == "frames":
            background_key = (work.sample.key, work.background_file_names)
        with_background = has_changed or background_key != self._last_background_key
        loaded_work = load_work_files(work, is_final, with_background, rejection_reason)
        self._last_background_key = background_key
        return loaded_work


def read_file_signatures(work: WorkItemGroup) -> list[FileSignature | None]:
    """Return a value that changes when any file of `work` does. An unreachable file gives None."""
    signatures: list[FileSignature | None] = []
    for name in _list_file_names(work):
        try:
            signatures.append(read_file_signature(work.directory / name))
        except OSError:
            signatures.append(None)
    return signatures


def list_work_paths(work: WorkItemGroup) -> list[str]:
    """Return every path that is opened to analyse `work`."""
    file_names = [*_list_file_names(work), *work.background_file_names]
    return [str(work.directory), *(f"{work.directory}/{name}" for name in file_names)]


def _list_file_names(work: WorkItemGroup) -> list[str]:
    plane_file_names = [plane_file.file_name for window in work.windows for plane_file in window.plane_files]
    return [name for name in (*work.file_names, *plane_file_names) if name]


def _read_work_file(directory: Path, name: str) -> _LoadedFile:
    file = read_file(directory, name)
    modified_s = np.nan if file.error_message else _to_seconds(file.version.modified_ns)
    return _LoadedFile(file.data or b"", modified_s, file.error_message)


def _load_files(work: WorkItemGroup) -> list[_LoadedFile]:
    """Reuse the bytes that an item was identified by, and read the other files."""
    files = []
    for index, (name, content) in enumerate(zip_longest(work.file_names, work.file_contents)):
        if name is None:
            files.append(_LoadedFile())
        elif content is None:
            files.append(_read_work_file(work.directory, name))
        else:
            files.append(_LoadedFile(content, _to_seconds(work.items[index].modified_ns)))
    return files


def _to_seconds(time_ns: int) -> float:
    """Convert `time_ns` to seconds, with the same rounding as `st_mtime`."""
    return time_ns // 10**9 + time_ns % 10**9 * 1e-9
