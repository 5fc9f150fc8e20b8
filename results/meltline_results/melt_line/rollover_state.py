"""Track the instrument data that a melt line's sealed run files hold, so that the next file does not record it again.

The state is a journal in the line's directory, with one entry for each sealed run file.

A roll-over seals (finishes) the current run file and starts the next. A work item is the smallest part of a sample that
is recorded, such as a frame or a range of rows.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from meltline_core.io.message_codec import Message
from meltline_core.range_set import RangeSet
from meltline_core.schema.item_versions import ITEM_VERSION_DTYPE
from meltline_core.schema.samples import PreviousFileOffsets, Sample
from meltline_core.types import Array
from meltline_results.storage.item_versions import read_item_versions
from meltline_results.storage.journal import Journal
from meltline_results.storage.reader import RunFileReader
from meltline_results.storage.run_totals import RunTotals, SampleTotals

_FILE_NAME = "line.carry"
_MESSAGE_KIND = "carry"
_VERSIONS_ARRAY_NAME = "versions"
"""Every other array of a journal entry is named after a sample key, and holds that sample's recorded ranges."""
_MAX_ROLLOVER_VERSIONS = 200_000


@dataclass
class RolloverState:
    """The samples and work items of all sealed run files. Both dictionaries are keyed by sample key."""

    samples: dict[int, Sample] = field(default_factory=dict)
    recorded_ranges: dict[int, RangeSet] = field(default_factory=dict)
    """The frame numbers, row indices or file-name hashes that each sample's recorded items cover."""
    run_ids: list[str] = field(default_factory=list)
    item_versions: Array = field(default_factory=lambda: np.empty(0, ITEM_VERSION_DTYPE))
    """The content hashes of the most recent work items, with which a changed input file is detected."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Replay the journal in the line's `directory`."""
        state = cls()
        with contextlib.closing(Journal(directory / _FILE_NAME)) as journal:
            for message in journal:
                state._apply_message(message)
        return state

    def add_sealed_run(self, directory: Path, reader: RunFileReader) -> None:
        """Add the run of `reader` to this state and to the journal in `directory`, unless it was already added."""
        run_id = reader.file.attrs["run_id"]
        if run_id in self.run_ids:
            return
        samples = [
            _add_previous_file_offsets(sample, reader, index).model_dump()
            for index, sample in enumerate(reader.samples)
        ]
        recorded_ranges = RunTotals(reader).recorded_ranges
        arrays = {str(sample_key): range_set.to_array() for sample_key, range_set in recorded_ranges.items()}
        arrays[_VERSIONS_ARRAY_NAME] = read_item_versions(reader, _MAX_ROLLOVER_VERSIONS)
        message = Message(_MESSAGE_KIND, {"run_id": run_id, "samples": samples}, arrays)
        with contextlib.closing(Journal(directory / _FILE_NAME)) as journal:
            journal.append_messages([message])
        self._apply_message(message)

    def _apply_message(self, message: Message) -> None:
        self.run_ids.append(message.fields["run_id"])
        self.samples |= {sample.key: sample for sample in map(Sample.model_validate, message.fields["samples"])}
        for name, rows in message.arrays.items():
            if name == _VERSIONS_ARRAY_NAME:
                self.item_versions = np.concatenate([self.item_versions, rows])[-_MAX_ROLLOVER_VERSIONS:]
                continue
            for start, stop in rows.tolist():
                self.recorded_ranges.setdefault(int(name), RangeSet()).add_range(start, stop)


def _add_previous_file_offsets(sample: Sample, reader: RunFileReader, sample_index: int) -> Sample:
    """Return `sample` with the row and frame at which the next run file continues its table of particles, if any."""
    if not sample.traits.has_numbered_rows:
        return sample
    totals = SampleTotals.from_reader(reader, sample_index)
    if not totals.row_count:
        return sample
    last_frame, last_calibration = totals.imaged_frame_counter.last_frame_and_calibration or (-1, 0)
    previous_frame_count = sample.earlier.frames if sample.earlier else 0
    offsets = PreviousFileOffsets(
        rows=totals.max_item_stop,
        frames=totals.count_frames(sample) + previous_frame_count,
        last_frame=last_frame,
        last_calibration=last_calibration,
    )
    return sample.model_copy(update={"earlier": offsets})
