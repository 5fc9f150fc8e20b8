"""The interface of an export format: its declaration, and the options and output paths of its `write` function."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from meltline_core.io.atomic_output import open_atomic_output
from meltline_results.exports.context import ExportContext

type OptionName = Literal[
    "table",
    "bin_mm",
    "bin_yr",
    "crops",
    "category_ids",
    "by_group",
    "metadata",
    "counts",
    "allow_provisional",
    "paths",
    "pooled",
]


@dataclass(frozen=True)
class ExportOptions:
    """The options that only some formats accept. They are named as in `Run.export`."""

    table: str = "particles"
    bin_mm: float | None = None
    crops: bool = True
    category_ids: Path | None = None
    by_group: bool = False
    metadata: Path | None = field(default=None, kw_only=True)
    counts: str | None = field(default=None, kw_only=True)
    paths: bool = field(default=True, kw_only=True)
    allow_provisional: bool = field(default=False, kw_only=True)
    bin_yr: float | None = field(default=None, kw_only=True)
    pooled: bool = field(default=False, kw_only=True)


class ExportResult(NamedTuple):
    """The paths that an export wrote, and its number of particles or rows."""

    paths: list[Path]
    row_count: int


class ExportOutput:
    """Provides temporary paths, which are renamed to their final paths only if the whole export succeeds.

    An export has one part (a file or a directory), or several if its format limits the size of a file.
    """

    def __init__(self, path: Path, exit_stack: contextlib.ExitStack) -> None:
        self.path = path
        self.part_paths: list[Path] = []
        self.temporary_part_paths: list[Path] = []
        self._exit_stack = exit_stack

    def create_part(self) -> Path:
        """Return the temporary path of the next part. Parts after the first have `-2`, `-3`, ... in their names."""
        number = len(self.part_paths) + 1
        part_path = self.path if number == 1 else self.path.with_stem(f"{self.path.stem}-{number}")
        self.part_paths.append(part_path)
        self.temporary_part_paths.append(self.create_sidecar(part_path))
        return self.temporary_part_paths[-1]

    def create_sidecar(self, path: Path) -> Path:
        """Return the temporary path of a file that accompanies the export and is not listed in its result."""
        return self._exit_stack.enter_context(open_atomic_output(path))


@dataclass(frozen=True)
class ExportFormat:
    """An export format. The module of the same `name` defines it as `FORMAT`."""

    name: str
    write: Callable[[ExportContext, ExportOptions, ExportOutput], int]
    """Writes the export and returns its number of particles or rows."""
    suffixes: tuple[str, ...] = ()
    """The lower-case suffixes of the output path that select this format."""
    accepted_options: tuple[OptionName, ...] = ()
    check_request: Callable[[ExportContext, ExportOptions], None] | None = None
    """Raises `SettingsError` for an unsupported combination of options and selection, before anything is written."""
    can_write_directory: bool = False
    required_input: str = ""
    """Completes the message "NAME is for ..." if the run's modality does not list the format."""
    required_metadata_keys: tuple[str, ...] = ()
