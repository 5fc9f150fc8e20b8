"""A record of arrays that is stored as an NPZ file."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True)
class ArrayArchive:
    """The base class of dataclasses whose fields are all arrays. The field names are the keys of the file."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the arrays from an NPZ file."""
        with np.load(path) as archive:
            return cls(**{field.name: archive[field.name] for field in fields(cls)})

    def save(self, path: Path) -> None:
        """Write the arrays to an NPZ file."""
        np.savez_compressed(path, **asdict(self))
