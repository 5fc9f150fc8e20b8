"""Decides whether the files of a `RowFileFormat` are a copy of a recorded sample, by comparing all shared rows."""

from pathlib import Path

import numpy as np

from meltline_core.errors import InputError
from meltline_core.schema.samples import Sample
from meltline_core.text_normalisation import replace_surrogates
from meltline_core.types import Array
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.discovery.source_state import SourceState
from meltline_drivers.formats.row_file_reader import ParsedSample, parse_files
from meltline_drivers.formats.row_files import RowFileFormat


class CopyDetector:
    """Finds the sample whose rows are a prefix of a file set's rows, or the reverse."""

    def __init__(self, source_state: SourceState, input_format: RowFileFormat) -> None:
        self._source_state = source_state
        self._format = input_format
        self._row_digests_by_hash: dict[int, Array] = {}
        """For each `Sample.rows_digest` whose files had to be parsed again, the hash of each row."""

    def find_original(self, parsed: ParsedSample, excluded_sample: Sample | None) -> Sample | None:
        """Return the sample that `parsed` repeats or continues. Raise InputError if that cannot be decided."""
        unverified_sample = None
        for sample in self._source_state.find_samples_by_fingerprint(parsed.fingerprint, self._format.kind):
            if sample is excluded_sample or not self.matches_dispatched_items(sample, parsed):
                continue
            is_match = self._compare_shared_rows(sample, parsed)
            if is_match:
                return sample
            if is_match is None:
                unverified_sample = sample
        if unverified_sample:
            raise InputError(
                f"it may be a partial copy of {unverified_sample.name}, whose files are gone or changed and cannot be "
                "compared; restore them, or process it into a new file",
                code="unverified_copy",
            )
        return None

    def matches_dispatched_items(self, sample: Sample, parsed: ParsedSample) -> bool:
        """Return whether `parsed` equals each item of `sample` that it covers entirely. There may be no such item."""
        return sample.fingerprint == parsed.fingerprint and all(
            item.rows_digest == parsed.hash_rows(item.start, item.stop)
            for item in self._source_state.item_index.get_items(sample.key)
            if item.rows_digest and item.stop <= len(parsed.row_digests)
        )

    def _compare_shared_rows(self, sample: Sample, parsed: ParsedSample) -> bool | None:
        """Return whether all rows that both have are equal, or None if those of `sample` are unavailable."""
        row_count = len(parsed.row_digests)
        sample_row_count = sample.vendor_rows or 0
        if not row_count:  # without rows or an id, nothing tells a copy from another blank
            return bool(parsed.content.unique_id) or not has_main_file(sample)
        if row_count >= sample_row_count:
            return parsed.hash_rows(0, sample_row_count) == sample.rows_digest
        row_digests = self._read_row_digests(sample)
        if row_digests is None:
            return None
        return np.array_equal(row_digests[:row_count], parsed.row_digests)

    def _read_row_digests(self, sample: Sample) -> Array | None:
        """Parse the files of `sample` again, because a run file stores no hash of a single row."""
        if sample.rows_digest not in self._row_digests_by_hash:
            parsed = self._parse_recorded_files(sample)
            if parsed is None or parsed.hash_rows(0, sample.vendor_rows or 0) != sample.rows_digest:
                return None
            self._row_digests_by_hash[sample.rows_digest] = parsed.row_digests
        return self._row_digests_by_hash[sample.rows_digest]

    def _parse_recorded_files(self, sample: Sample) -> ParsedSample | None:
        directory = Path(sample.folder)
        try:
            listing = DirectoryListing.from_directory(directory)
            for names_by_suffix in self._format.group_file_names(self._format.select_file_names(listing)).values():
                if sample.first_file in map(replace_surrogates, names_by_suffix.values()):
                    return parse_files(self._format, directory, names_by_suffix)
        except InputError, FileNotFoundError, NotADirectoryError, PermissionError:
            return None
        return None


def has_main_file(sample: Sample) -> bool:
    """Return whether the file that names the work items of `sample` is still where it was read."""
    return Path(sample.folder, sample.first_file).exists()
