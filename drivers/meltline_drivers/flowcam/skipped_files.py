"""Explain why a file in a FlowCam directory is not read. These reasons are stored in run files."""

import re

from meltline_core.simulation_marker import SIMULATION_MARKER_NAME
from meltline_drivers.discovery.directory_listing import DirectoryListing
from meltline_drivers.flowcam.sidecar_files import is_summary_name

ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
VBD_EXPORT_ADVICE = (
    "open the run in VisualSpreadsheet, and export its data as CSV, its summary as CSV and its particle images "
    "into one directory"
)
"""For a `.vbd` file, the binary format of VisualSpreadsheet (the FlowCam's software)."""
SNAPSHOT_SKIP_REASON = 'not read: taken for a screenshot or photograph; set prefer = "images" to measure such images'
_SCREENSHOT_NAME_PATTERN = re.compile(
    r"screen[ _-]?(shot|cap)|bildschirmfoto|capture d.[eé]|captura de pantalla|schermata|sk[aäæ]rm(bild|billede|avbild)"
    r"|schermafbeelding|スクリーンショット|屏幕截图"
)
_SIDECAR_SUFFIXES = (".ctx", ".edg", ".cla", "_notes.txt")
_SIMULATOR_FILE_NAMES = (SIMULATION_MARKER_NAME, "truth.tsv", "truth.json")
_RUN_FILE_PATTERN = re.compile(r"\.(h5|hdf5)(\.|$)", re.IGNORECASE)


def is_screenshot_name(name: str) -> bool:
    """Return whether `name` contains the word for a screenshot in one of several languages."""
    return _SCREENSHOT_NAME_PATTERN.search(name.lower()) is not None


def describe_skipped_files(listing: DirectoryListing, used_names: set[str]) -> dict[str, str]:
    """Return skip reasons by file name, except for images, `used_names`, sidecar files and meltline's output."""
    simulator_names = _SIMULATOR_FILE_NAMES if SIMULATION_MARKER_NAME in listing.other_file_names else ()
    reasons = {}
    for name in listing.other_file_names:
        lower_name = name.lower()
        if lower_name.endswith(ARCHIVE_SUFFIXES):
            reasons[name] = "not read: archives must be unpacked first"
        elif lower_name.endswith(".vbd"):
            reasons[name] = f"not read: a .vbd is in VisualSpreadsheet's binary format; {VBD_EXPORT_ADVICE}"
        elif name in used_names or name in simulator_names or _RUN_FILE_PATTERN.search(name):
            continue
        elif not (lower_name.endswith(_SIDECAR_SUFFIXES) or is_summary_name(name)):
            reasons[name] = "not read: not a FlowCam list or data CSV, nor a TIFF, PNG, JPEG or BMP image"
    return reasons
