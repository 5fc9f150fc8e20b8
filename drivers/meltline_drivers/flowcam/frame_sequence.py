"""Map the file names of raw frames to frame numbers and to units.

A frame number gives a frame's position in its run. A unit is the integer that identifies it in the run file, and stays
the same across restarts.
"""

import re

import numpy as np

from meltline_core.hashing import compute_stable_hash
from meltline_core.types import Array

# A prefix with four consecutive digits may hold a timestamp, and then differs from frame to frame.
_NUMBERED_FRAME_PATTERN = re.compile(r"((?:(?!\d{4}).)*?)(\d{1,12})(\D*)")
_MAX_DIGIT_COUNT = 12


def sort_naturally(names: list[str]) -> list[str]:
    """Return `names` sorted with digit sequences compared as numbers."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


class NumberedFrameSequence:
    """Frames whose names hold their numbers: `rawfile_000123.tif` has frame number and unit 123.

    The next name is predictable, so finding it needs no directory listing.
    """

    def __init__(self, prefix: str, digits: str, suffix: str) -> None:
        self._prefix = prefix
        self._digit_count = len(digits)
        self._suffix = suffix
        self.frame_numbers: Array = np.empty(0, np.int64)
        """The numbers of all frames that were added, in ascending order."""

    def get_unit(self, name: str) -> int | None:
        """Return the unit of `name`, or None if it does not follow this sequence's pattern."""
        digits = name[len(self._prefix) : -len(self._suffix)]
        is_number = digits.isascii() and digits.isdigit() and len(digits) <= _MAX_DIGIT_COUNT
        return int(digits) if is_number and name == self.get_name(int(digits)) else None

    def find_name(self, unit: int) -> str | None:
        """Return the file name of `unit`."""
        return self.get_name(unit)

    def add_names(self, names: list[str]) -> Array:
        """Add `names`, which must follow this sequence's pattern, and return their frame numbers."""
        new_numbers = np.unique(np.array(list(map(self.get_unit, names)), np.int64))
        if len(new_numbers) and len(self.frame_numbers) and new_numbers[0] > self.frame_numbers[-1]:
            self.frame_numbers = np.concatenate([self.frame_numbers, new_numbers])
        elif len(new_numbers):
            self.frame_numbers = np.union1d(self.frame_numbers, new_numbers)
        return new_numbers

    def get_name(self, frame_number: int) -> str:
        """Return the file name of `frame_number`."""
        return f"{self._prefix}{frame_number:0{self._digit_count}d}{self._suffix}"

    def to_units(self, frame_numbers: Array) -> Array:
        """Return the unit of each of `frame_numbers`."""
        return frame_numbers

    def get_next_name(self, offset: int) -> str | None:
        """Return the name that is `offset + 1` frames after the last frame, or None if there is no frame yet."""
        if not len(self.frame_numbers):
            return None
        return self.get_name(int(self.frame_numbers[-1]) + 1 + offset)


class RankedFrameSequence:
    """Frames with arbitrary names, which are numbered in the order of arrival. A unit is the hash of a name."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._numbers_by_unit: dict[int, int] = {}
        self.frame_numbers: Array = np.empty(0, np.int64)
        """The numbers of all frames that were added, in ascending order."""

    def get_unit(self, name: str) -> int:
        """Return the unit of `name`."""
        return compute_stable_hash(name)

    def find_name(self, unit: int) -> str | None:
        """Return the file name of `unit`, or None if this process has not added it."""
        return self._names[self._numbers_by_unit[unit]] if unit in self._numbers_by_unit else None

    def add_names(self, names: list[str]) -> Array:
        """Add `names` in natural order, and return their frame numbers."""
        frame_numbers = []
        for name in sort_naturally(names):
            unit = self.get_unit(name)
            if unit not in self._numbers_by_unit:
                self._numbers_by_unit[unit] = len(self._names)
                self._names.append(name)
            frame_numbers.append(self._numbers_by_unit[unit])
        self.frame_numbers = np.arange(len(self._names))
        return np.array(frame_numbers, np.int64)

    def get_name(self, frame_number: int) -> str:
        """Return the file name of `frame_number`."""
        return self._names[frame_number]

    def to_units(self, frame_numbers: Array) -> Array:
        """Return the unit of each of `frame_numbers`."""
        return np.array([self.get_unit(self._names[number]) for number in frame_numbers.tolist()], np.int64)

    def get_next_name(self, offset: int) -> str | None:
        """Return None, since these names are not predictable."""
        return None


FrameSequence = NumberedFrameSequence | RankedFrameSequence


def create_frame_sequence(first_frame_name: str) -> FrameSequence:
    """Create an empty sequence for frames that are named like `first_frame_name`."""
    match = _NUMBERED_FRAME_PATTERN.fullmatch(first_frame_name)
    return NumberedFrameSequence(*match.groups()) if match else RankedFrameSequence()
