"""Read FlowCam runs and libraries as classifier examples.

A particle's class comes from the run's `.cla` file, in which VisualSpreadsheet stores manual sorting. Particles of an
unsorted run get no class here; the caller derives one from the directory names. A library (`.flb`) is a set of particle
images that was saved from VisualSpreadsheet, the FlowCam's software.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.in_process import InProcessReader
from meltline.training_data.example import LabelledExample, WarningCallback
from meltline.training_data.files import FileEntry, add_error_location, get_root_directory
from meltline_core.crop_buffer import CropBuffer
from meltline_core.errors import InputError
from meltline_core.schema.particle_columns import build_feature_matrix
from meltline_core.schema.samples import Sample
from meltline_core.settings.pipeline import Settings
from meltline_core.types import Array
from meltline_drivers.discovery.directory_listing import DirectoryListing, is_list_name, is_raw_frame_name
from meltline_drivers.flowcam.cla_file import read_cla_file
from meltline_drivers.flowcam.format_detection import find_compiled_tables, find_tables
from meltline_models.model_set import ModelSet

type _ClassAssignments = dict[int, str]
"""Class names by the vendor's particle id."""


def find_run_directories(entries: Sequence[FileEntry]) -> set[Path]:
    """Return the directories that contain FlowCam output, whose image files are not one particle each."""
    run_directories = set()
    candidate_directories = set()
    for entry in entries:
        file_name = entry.path.name.lower()
        if is_list_name(file_name) or is_raw_frame_name(file_name):
            if entry.zip_member:
                raise InputError(
                    f"{entry.path}: runs are not read from archives, so unpack them first", code="unsupported_archive"
                )
            run_directories.add(entry.path.parent)
        elif entry.path.suffix.lower() in (".ctx", ".csv") and not entry.zip_member:
            candidate_directories.add(entry.path.parent)
    for directory in candidate_directories - run_directories:
        listing = DirectoryListing.from_directory(directory)
        if listing.find_by_suffix(".ctx") or find_tables(listing) != find_compiled_tables(listing):
            run_directories.add(listing.directory)
    return run_directories


def read_run_examples(
    input_path: Path, run_directories: Sequence[Path], warn: WarningCallback
) -> Iterator[LabelledExample]:
    """Yield the particles of the runs in `run_directories`. Those of an unsorted run have an empty `class_name`."""
    if not run_directories:
        return
    root_directory = get_root_directory(input_path).resolve()
    selected_directories = {directory.resolve() for directory in run_directories}
    assignments_by_sample: dict[int, _ClassAssignments | None] = {}
    run_config = build_run_config((str(input_path.resolve()),), ModelSet(), Settings())
    for sample, batch in InProcessReader(run_config).iter_results():
        sample_directory = Path(sample.folder)
        resolved_directory = sample_directory.resolve()
        if selected_directories.isdisjoint((resolved_directory, *resolved_directory.parents)):
            continue
        for item in batch.items:
            if item.reason:
                warn(f"skipped {sample_directory / item.name}: {item.reason}")
        if not len(batch.particles):
            continue
        if sample.key not in assignments_by_sample:
            assignments_by_sample[sample.key] = _read_class_assignments(sample_directory / sample.first_file, warn)
        directory_names = _list_directory_names(sample, root_directory)
        assignments = assignments_by_sample[sample.key]
        yield from _iter_batch_examples(sample, batch.particles, batch.crops, directory_names, assignments)


def _read_class_assignments(list_path: Path, warn: WarningCallback) -> _ClassAssignments | None:
    """Read the `.cla` file that has the stem of `list_path`. Return None if there is none."""
    cla_name = f"{list_path.stem.lower()}.cla"
    cla_path = next((path for path in list_path.parent.iterdir() if path.name.lower() == cla_name), None)
    if cla_path is None:
        return None
    with add_error_location(cla_path):
        assignments, skip_reasons = read_cla_file(cla_path)
    for reason in skip_reasons:
        warn(f"{cla_path}: skipped {reason}")
    return assignments


def _list_directory_names(sample: Sample, root_directory: Path) -> tuple[str, ...]:
    """Return the directories between `root_directory` and `sample`. A library (`.flb`) counts as a directory."""
    sample_directory = Path(sample.folder)
    directory_names: tuple[str, ...] = ()
    if sample_directory.is_relative_to(root_directory):
        directory_names = sample_directory.relative_to(root_directory).parts
    if sample.first_file.lower().endswith(".flb"):
        directory_names += (Path(sample.first_file).stem,)
    return directory_names


def _iter_batch_examples(
    sample: Sample,
    rows: Array,
    crops: CropBuffer,
    directory_names: tuple[str, ...],
    assignments: _ClassAssignments | None,
) -> Iterator[LabelledExample]:
    """Yield the particles in `rows` that have a crop, except those that a manually sorted run left unassigned."""
    features = build_feature_matrix(rows)
    # A `.cla` that only filters have filled gives no assignments. Such a run probably mixes classes, unless its
    # directory is inside a class directory.
    can_use_directory_class = assignments is None or len(directory_names) > 1
    for row_index in np.flatnonzero(crops.byte_counts).tolist():
        class_name = assignments.get(int(rows["source_id"][row_index])) if assignments else ""
        if class_name is None or not (class_name or can_use_directory_class):
            continue
        yield LabelledExample(
            crops[row_index],
            Path(sample.folder),
            directory_names=directory_names,
            class_name=class_name,
            run_name=sample.name,
            features=features[row_index],
            um_per_px=sample.um_per_px or np.nan,
        )
