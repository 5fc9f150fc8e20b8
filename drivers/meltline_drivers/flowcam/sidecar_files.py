"""Find and parse the sidecar files of a run: its `.ctx` file, its summaries and its `.edg` file.

These accompany a FlowCam's list, its table of particles. The `.ctx` holds the run's settings, a summary holds its
totals, and the `.edg` holds its particles' outlines. `stem` is the list's file name without its suffix.
"""

from collections.abc import Callable
from pathlib import Path

from meltline_core.errors import InputError
from meltline_drivers.discovery.directory_listing import DirectoryListing, FileSignature, read_file_signature
from meltline_drivers.flowcam.ctx_file import FlowCamContext, read_ctx_file
from meltline_drivers.flowcam.summary import SUMMARY_SUFFIXES, FlowCamSummary, read_summary

_DEFAULT_EXPORT_STEM = "data_export"
_DEFAULT_SUMMARY_NAME = "summary_export.csv"


class SidecarFiles:
    """The parsed `.ctx` file and summary of the run named `stem`.

    In all methods, `sibling_lists` are the other lists in the directory.
    """

    def __init__(self, stem: str) -> None:
        self._stem = stem.lower()
        self._signatures: dict[str, FileSignature] = {}
        self.context: FlowCamContext | None = None
        self.summary: FlowCamSummary | None = None
        self.errors_by_name: dict[str, str] = {}
        """The error message of each file that could not be parsed."""

    def reload_if_changed(self, listing: DirectoryListing, sibling_lists: list[str], prefer_csv: bool = False) -> bool:
        """Parse the files again if any has changed, and return whether one has.

        With `prefer_csv`, a CSV summary takes precedence over a text summary.
        """
        context_names = self.find_sidecars(listing, sibling_lists, ".ctx")
        summary_names = self.find_summaries(listing, sibling_lists)
        signatures = {name: read_file_signature(listing.directory / name) for name in context_names + summary_names}
        if signatures == self._signatures:
            return False
        self.errors_by_name = {}
        contexts = self._parse_files(listing.directory, context_names, read_ctx_file)
        self.context = contexts[0] if contexts else None
        if prefer_csv:
            summary_names.reverse()
        summaries = self._parse_files(listing.directory, summary_names, read_summary)
        self.summary = _select_summary(summaries) if summaries else None
        self._signatures = signatures
        return True

    def find_summaries(self, listing: DirectoryListing, sibling_lists: list[str]) -> list[str]:
        """Return the names of this run's summaries, in the order of `SUMMARY_SUFFIXES`."""
        return [name for suffix in SUMMARY_SUFFIXES for name in self.find_sidecars(listing, sibling_lists, suffix)]

    def find_sidecars(self, listing: DirectoryListing, sibling_lists: list[str], suffix: str) -> list[str]:
        """Return the names of this run's files that end in `suffix`."""
        return _match_sidecar_names(listing, self._stem, suffix, has_sibling_lists=bool(sibling_lists))

    def _parse_files[Parsed](
        self, directory: Path, names: list[str], parse_file: Callable[[Path], Parsed]
    ) -> list[Parsed]:
        results = []
        for name in names:
            try:
                results.append(parse_file(directory / name))
            except InputError as error:
                self.errors_by_name[name] = str(error)
        return results


def is_summary_name(name: str) -> bool:
    """Return whether `name` is that of a run summary."""
    return _has_suffix(name, SUMMARY_SUFFIXES)


def has_named_summary(listing: DirectoryListing, stem: str) -> bool:
    """Return whether `listing` has a summary that is named after the list `stem`."""
    return any(_match_sidecar_names(listing, stem, suffix, has_sibling_lists=True) for suffix in SUMMARY_SUFFIXES)


def find_orphan_sidecars(listing: DirectoryListing, table_names: list[str], has_sibling_lists: bool) -> list[str]:
    """Return the summaries and `.edg` files that belong to none of `table_names`, and so indicate a missing list."""
    suffixes = (*SUMMARY_SUFFIXES, ".edg")
    matched_names: set[str] = set()
    for table_name in table_names:
        stem = Path(table_name).stem
        for suffix in suffixes:
            matched_names.update(_match_sidecar_names(listing, stem, suffix, has_sibling_lists=has_sibling_lists))
    names = _find_by_suffix(listing, *suffixes)
    return [name for name in names if name not in matched_names and _is_vendor_file(listing.directory / name)]


def read_particle_count(summary_path: Path) -> int | None:
    """Return the particle count that a summary states, or None if the file is invalid."""
    try:
        return read_summary(summary_path).particle_count
    except InputError:
        return None


def _select_summary(summaries: list[FlowCamSummary]) -> FlowCamSummary:
    """Return the first of `summaries`, unless a later one agrees with it and has a more precise volume."""
    selected = summaries[0]
    for candidate in summaries[1:]:
        if candidate.particle_count == selected.particle_count and candidate.volume_ml and not selected.is_triggered:
            is_more_precise = selected.volume_ml is None or candidate.rounding_ml < selected.rounding_ml
            if is_more_precise and selected.matches_volume(candidate.volume_ml):
                selected = candidate
    return selected


def _match_sidecar_names(listing: DirectoryListing, stem: str, suffix: str, *, has_sibling_lists: bool) -> list[str]:
    """Return the files named after the list `stem`, or else the only candidate, since users rename only the list."""
    candidate_names = _find_by_suffix(listing, suffix)
    stem = stem.lower()
    expected_names = [stem + suffix]
    if stem.endswith(_DEFAULT_EXPORT_STEM):
        expected_names.append(stem.removesuffix(_DEFAULT_EXPORT_STEM) + _DEFAULT_SUMMARY_NAME)
    if matching_names := [name for name in candidate_names if name.lower() in expected_names]:
        return matching_names
    return candidate_names if len(candidate_names) == 1 and not has_sibling_lists else []


def _find_by_suffix(listing: DirectoryListing, *suffixes: str) -> list[str]:
    return [name for name in listing.other_file_names if _has_suffix(name, suffixes)]


def _has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    name = name.lower()
    if name == _DEFAULT_SUMMARY_NAME:  # The vendor's default name has no run name and underscore before the suffix.
        name = f"_{name}"
    return name.endswith(suffixes)


def _is_vendor_file(path: Path) -> bool:
    """Return False for a user's table that is merely named `*_summary.csv`."""
    return path.suffix.lower() != ".csv" or read_particle_count(path) is not None
