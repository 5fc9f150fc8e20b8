"""Recognise, open and fingerprint single-file slides. The file suffix selects the reader.

A scene is one scanned area of a slide file. A fingerprint is a hash that recognises a renamed or copied file.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.hashing import compute_stable_hash
from meltline_drivers.slides.lif_reader import open_lif_scenes
from meltline_drivers.slides.scene import Scene
from meltline_drivers.slides.slideio_reader import list_vsi_pixel_files, open_slideio_scenes
from meltline_drivers.slides.tiff import is_single_small_image, open_tiff_scenes

type _SceneReader = Callable[[Path, int | None], Sequence[Scene | InputError]]
"""Takes a path and a channel. Returns each scene of the file, or the error that makes that scene unreadable."""

_READERS_BY_SUFFIX: dict[str, _SceneReader] = {
    ".ndpi": open_tiff_scenes,
    ".btf": open_tiff_scenes,
    ".vsi": open_slideio_scenes,
    ".czi": open_slideio_scenes,
    ".lif": open_lif_scenes,
}
_UNSUPPORTED_SUFFIXES = (".svs", ".mrxs", ".scn", ".vms", ".nd2", ".oir", ".bif", ".isyntax")
_FINGERPRINT_BLOCK_COUNT = 32
_FINGERPRINT_BLOCK_BYTES = 1024


def is_slide_name(name: str) -> bool:
    """Return whether `name` has the suffix of a slide format, supported or not. A `.tif` suffix is inconclusive."""
    return name.lower().endswith((*_READERS_BY_SUFFIX, *_UNSUPPORTED_SUFFIXES))


def is_slide_file(path: Path) -> bool:
    """Return whether `path` is a slide file, as opposed to an image of one plane of one field."""
    return is_slide_name(path.name) or (path.suffix.lower() in (".tif", ".tiff") and not is_single_small_image(path))


def open_scenes(path: Path, channel: int | None = None) -> tuple[list[Scene], list[str]]:
    """Return the readable scenes of a slide file, and a rejection reason for each other scene.

    Raise InputError if the file is truncated, corrupt or unsupported, and OSError if it is unreachable.
    """
    results = _run_reader(path, channel)
    if not results:
        raise InputError("it holds only a preview, and no scan")
    if len(results) == 1 and isinstance(results[0], InputError):
        raise results[0]
    scenes = [result for result in results if isinstance(result, Scene)]
    size_bytes, _ = read_size_and_change_time(path)
    for scene_index, scene in enumerate(scenes):
        scene.slide = scene.slide.model_copy(update={"scene": scene_index, "file_bytes": size_bytes})
    return scenes, [result.message for result in results if isinstance(result, InputError)]


def _run_reader(path: Path, channel: int | None) -> Sequence[Scene | InputError]:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path.suffix} files are not read; export it as OME-TIFF")
    read_scenes = _READERS_BY_SUFFIX.get(suffix, open_tiff_scenes)
    try:
        return read_scenes(path, channel)
    except InputError:
        raise
    except Exception as error:  # Each library has different exception types.
        # An unreachable file raises OSError here, so that it is not rejected as corrupt.
        with path.open("rb") as file:
            file.read(1)
        first_line, _, _ = str(error).strip().partition("\n")
        raise InputError(f"it is truncated or corrupt ({first_line:.200})") from error


def compute_slide_fingerprint(path: Path) -> int:
    """Hash the slide's size and evenly spaced blocks of its file. The result does not depend on the file name."""
    last_offset = max(path.stat().st_size - _FINGERPRINT_BLOCK_BYTES, 0)
    offsets = np.linspace(0, last_offset, _FINGERPRINT_BLOCK_COUNT).astype(int).tolist()
    with path.open("rb") as file:
        total_bytes, _ = read_size_and_change_time(path)
        blocks = [os.pread(file.fileno(), _FINGERPRINT_BLOCK_BYTES, offset) for offset in offsets]
    return compute_stable_hash(b"%d" % total_bytes + b"".join(blocks))


def read_size_and_change_time(path: Path) -> tuple[int, float]:
    """Return a slide's size in bytes and the Unix time of its last change, including a VSI's pixel files.

    The time is the later of mtime and ctime, because a copy can preserve mtime but not ctime.
    """
    paths = [path]
    if path.suffix.lower() == ".vsi":
        paths += list_vsi_pixel_files(path)
    stat_results = [file_path.stat() for file_path in paths]
    size_bytes = sum(stat_result.st_size for stat_result in stat_results)
    changed_utc_s = max(max(stat_result.st_mtime, stat_result.st_ctime) for stat_result in stat_results)
    return size_bytes, changed_utc_s
