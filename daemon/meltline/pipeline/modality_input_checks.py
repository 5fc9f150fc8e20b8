"""Checks, from file names alone, that an input holds what the selected kind of analysis reads: particles or slides."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from meltline_core.errors import InputError
from meltline_core.user_message import Setting, UserMessage
from meltline_drivers.formats.input_format import InputContent
from meltline_drivers.formats.registry import list_input_formats

DETECTOR_REQUIRED_HINT = UserMessage(
    t"which need a detector: give {Setting('model', 'pollen-detector')} or your own; "
    t"or {Setting('in_3d')}, for focus stacking"
)


@contextlib.contextmanager
def _check_readable(path: Path, is_live: bool) -> Iterator[None]:
    """Check that the input `path` can be opened, and turn an OSError within the block into an InputError."""
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_dir():
            os.scandir(path).close()
        elif is_live:
            raise InputError(f"{path} is not a directory")
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def check_contains_slides(path: Path, is_live: bool) -> None:
    """Raise InputError if `path` holds particle data, or if it is a finished input without slides."""
    with _check_readable(path, is_live):
        for directory, file_names in walk_directory(path):
            for format_class in list_input_formats("particles"):
                if name := format_class.find_distinctive_name(directory, file_names):
                    raise InputError(
                        t"{directory / name} is {format_class.file_description}, "
                        t"and a detector or {Setting('in_3d')} is for slides"
                    )
            if _can_read_directory("slides", directory, file_names):
                return
    if not is_live:
        raise InputError(f"{path} holds no slides, tiles or images")


def check_contains_particles(path: Path, is_live: bool) -> None:
    """Raise InputError if `path` holds slides, or if it is a finished input that no format of particles reads."""
    with _check_readable(path, is_live):
        for directory, file_names in walk_directory(path):
            for format_class in list_input_formats("slides"):
                if name := format_class.find_distinctive_name(directory, file_names):
                    raise InputError(t"{path} holds slides, such as {name}, {DETECTOR_REQUIRED_HINT}")
            if path.is_file() and is_input_name(path.name, "particles"):
                return
            if path.is_dir() and _can_read_directory("particles", directory, file_names):
                return
        if not is_live:
            raise InputError(_describe_unreadable_input(path))


def _describe_unreadable_input(path: Path) -> str:
    file_paths = [directory / name for directory, file_names in walk_directory(path) for name in file_names]
    for file_path in file_paths:
        for format_class in list_input_formats("particles"):
            if description := format_class.describe_unsupported_file(file_path.name):
                return f"{file_path} {description}"
    if path.is_dir():
        message = f"{path} holds no FlowCam runs, exports, frames or images"
    else:
        message = f"{path} is not a directory, a list (.lst, .flb), a data CSV or an image"
    if any(file_path.name.lower().endswith(".zip") for file_path in file_paths):
        message += "; archives are not read, so unpack them first"
    return message


def is_input_name(file_name: str, content: InputContent | None = None) -> bool:
    """Return whether any format for `content`, or any format at all if that is None, accepts `file_name`."""
    return any(format_class.is_input_name(file_name) for format_class in list_input_formats(content))


def _can_read_directory(content: InputContent, directory: Path, file_names: list[str]) -> bool:
    # Later formats are asked first: they accept more, and need not open a file to answer.
    format_classes = reversed(list_input_formats(content))
    return any(format_class.can_read_directory(directory, file_names) for format_class in format_classes)


def walk_directory(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory below `path` with its file names; for a file, its directory with only that name."""
    if path.is_file():
        yield path.parent, [path.name]
    visited_paths = set()
    for directory, subdirectory_names, file_names in os.walk(path, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_paths:
            subdirectory_names.clear()
        visited_paths.add(real_path)
        yield Path(directory), file_names
