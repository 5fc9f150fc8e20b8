"""Read particle outlines from a FlowCam run's `.edg` file, which has one line per particle in ascending order of id.

Workers draw a particle's mask from its outline if the run saved no mask images.
"""

from pathlib import Path

import numpy as np

from meltline_core.types import Array

_MAX_OUTLINE_BYTES = 1 << 22
_MAX_ID_BYTES = 16


class OutlineReader:
    """Reads an `.edg` file incrementally, and rewinds only when the requested ids do not ascend."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last_requested_id = 0

    def read_outlines(self, particle_ids: Array) -> Array:
        """Return the unparsed lines from the smallest to the largest of `particle_ids`, as a uint8 array."""
        min_id = particle_ids.min()
        max_id = particle_ids.max()
        if min_id <= self._last_requested_id:
            self._offset = 0
        self._last_requested_id = max_id
        selected_lines = []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while line := file.readline(_MAX_OUTLINE_BYTES):
                id_field = line[:_MAX_ID_BYTES].partition(b",")[0].strip()
                if id_field.isdigit():
                    particle_id = int(id_field)
                    if particle_id > max_id:
                        break
                    if particle_id >= min_id:
                        selected_lines.append(line)
                self._offset += len(line)
        return np.frombuffer(b"".join(selected_lines), np.uint8)
