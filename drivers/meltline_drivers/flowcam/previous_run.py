"""Find the instrument's previous run, whose `.ctx` file supplies the values that a run in progress still lacks.

A FlowCam's `.ctx` file holds a run's settings. Its volume correction factor (`volume_cf`) is final only when the run
has ended, but concentrations during the run need one.
"""

import math
import time
from pathlib import Path
from typing import NamedTuple

from meltline_core.errors import InputError
from meltline_drivers.flowcam.ctx_file import FlowCamContext, read_ctx_file

_MAX_EARLIER_RUNS = 20
_MAX_SCAN_TIME_FRACTION = 0.02


class PreviousRun(NamedTuple):
    """The directory name and the `.ctx` values of a finished run."""

    name: str
    context: FlowCamContext


def find_previous_run(directory: Path, recorded_directories: list[str], um_per_px: float | None) -> PreviousRun | None:
    """Return the newest finished run with `um_per_px`, among the siblings of `directory` and `recorded_directories`."""
    context_paths = set(_sibling_context_cache.find_newest(directory.parent))
    for recorded_directory in recorded_directories[-_MAX_EARLIER_RUNS:]:
        context_paths.update(Path(recorded_directory).glob("*.ctx"))
    finished_runs = []
    for path in sorted(context_paths, key=_read_mtime_s, reverse=True)[:_MAX_EARLIER_RUNS]:
        try:
            context = read_ctx_file(path)
        except InputError, OSError:
            continue
        if path.parent != directory and context.frame_count and context.volume_cf and context.um_per_px == um_per_px:
            finished_runs.append(PreviousRun(path.parent.name, context))
    return max(finished_runs, key=lambda run: run.context.start_utc_s or 0, default=None)


class _SiblingContextCache:
    """Caches a scan of many runs for so long that scans take at most `_MAX_SCAN_TIME_FRACTION` of the time."""

    def __init__(self) -> None:
        self._parent: Path | None = None
        self._expiry_s = -math.inf
        self._context_paths: list[Path] = []

    def find_newest(self, parent: Path) -> list[Path]:
        """Return the newest `.ctx` files in the subdirectories of `parent`."""
        if parent == self._parent and time.monotonic() <= self._expiry_s:
            return self._context_paths
        scan_started_s = time.process_time()
        context_paths = sorted(parent.glob("*/*.[cC][tT][xX]"), key=_read_mtime_s)[-_MAX_EARLIER_RUNS - 1 :]
        if len(context_paths) > _MAX_EARLIER_RUNS:
            lifetime_s = (time.process_time() - scan_started_s) / _MAX_SCAN_TIME_FRACTION
            self._parent = parent
            self._expiry_s = time.monotonic() + lifetime_s
            self._context_paths = context_paths
        return context_paths


_sibling_context_cache = _SiblingContextCache()


def _read_mtime_s(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0
