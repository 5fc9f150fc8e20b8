"""The cores and the memory that this process may use, within the limits of its Linux control groups (cgroups).

systemd's `CPUQuota` and `MemoryMax`, containers and Slurm all set such limits, which `os` and `psutil` do not report.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP_PATH = "proc/self/cgroup"
_MOUNT_PATH = "sys/fs/cgroup"
_MEMORY_LIMIT_NAMES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def read_core_count(root: Path = Path("/")) -> int:
    """Return the number of cores that the CPU affinity and quota allow. `root` is the file system's root."""
    core_count = os.process_cpu_count() or 1
    for directory in _iter_cgroup_directories(root, "cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota_us, period_us]:
                core_count = min(core_count, math.ceil(quota_us / period_us))
    return core_count


def read_available_memory_bytes(root: Path = Path("/")) -> int:
    """Return the available memory, or the memory limit if that is lower. `root` is the file system's root."""
    available_bytes = int(psutil.virtual_memory().available)
    for directory in _iter_cgroup_directories(root, "memory"):
        available_bytes = min([available_bytes, *_read_integers(directory, *_MEMORY_LIMIT_NAMES)])
    return available_bytes


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller` and of their ancestors, which limit it too."""
    for line in _read_text_or_empty(root / _MEMBERSHIP_PATH).splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one hierarchy, whose `controllers` is empty. Version 1 mounts each under its controllers' name.
        if not controllers or controller in controllers.split(","):
            group_path = PurePosixPath(group.lstrip("/"))
            yield from (root / _MOUNT_PATH / controllers / path for path in (group_path, *group_path.parents))


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the numbers in those of `file_names` that exist, without `max` and -1, which mean no limit."""
    tokens = (token for name in file_names for token in _read_text_or_empty(directory / name).split())
    return [int(token) for token in tokens if token.isdecimal()]


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
