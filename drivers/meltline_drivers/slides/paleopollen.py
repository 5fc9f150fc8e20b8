"""Parse the `metadata.json` that paleopollen's tile cropper writes next to a slide's tile directories.

paleopollen is third-party software that cuts a scanned pollen slide into tiles, with one directory for each tile.
"""

import json
from dataclasses import dataclass
from typing import Self

from meltline_core.errors import InputError
from meltline_drivers.slides.scene import UM_PER_UNIT

METADATA_FILE_NAME = "metadata.json"


@dataclass(frozen=True)
class PaleopollenMetadata:
    """The scale and size of a slide. Values that the file lacks are None, or 0 in `size_px`.

    The file's count of processed tiles is not used: it is written late, and includes tiles with missing planes.
    """

    um_per_px: float | None = None
    plane_count: int | None = None
    tile_count: int | None = None
    size_px: tuple[int, int] = (0, 0)

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Parse the file's `content`. Raise InputError if it is malformed."""
        try:
            metadata = json.loads(content)
            ome_metadata = metadata.get("ome_metadata") or {}
            unit = str(ome_metadata.get("calibration_unit") or "µm").lower()
            units_per_px = max(float(ome_metadata.get("calibration") or 0), 0)
            return cls(
                um_per_px=units_per_px * UM_PER_UNIT.get(unit, 0) or None,
                plane_count=int(ome_metadata.get("z_plane") or 0) or None,
                tile_count=int(metadata.get("total_tile_count") or 0) or None,
                size_px=(int(ome_metadata.get("width") or 0), int(ome_metadata.get("height") or 0)),
            )
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise InputError(f"its {METADATA_FILE_NAME} is truncated or corrupt ({error})") from error
