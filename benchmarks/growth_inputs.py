"""Create the inputs of `benchmarks.growth` from real FlowCam runs: many sample directories, and a large run file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, timedelta
from importlib.metadata import version
from itertools import count
from pathlib import Path

import tifffile

from benchmarks.inputs import PROTIST_DIRECTORY, list_real_runs
from meltline.pipeline.config_builder import build_run_config
from meltline.pipeline.in_process import InProcessReader
from meltline_core.schema.samples import Sample
from meltline_core.schema.work_items import ResultBatch
from meltline_core.settings.pipeline import Settings
from meltline_models.model_set import ModelSet
from meltline_results.storage.finalise import write_derived_datasets
from meltline_results.storage.writer import RunFileWriter

_SHORT_RUN_ROW_COUNT = 10
_DATE_PATTERN = re.compile(rb"\b20\d\d-\d\d-\d\d")
_TEXT_SUFFIXES = (".lst", ".csv", ".ctx", ".txt")
_FIRST_DATE = date(2001, 1, 1)
_BYTES_PER_COMMIT = 2_500_000
"""About what the pipeline commits at a time on two cores."""


def read_real_run() -> dict[str, bytes]:
    """Return the files of a real run of 1,000 particles, by name."""
    directory = next(path for path in list_real_runs() if path.parent == PROTIST_DIRECTORY)
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def shorten_run(files: dict[str, bytes], scratch_path: Path) -> dict[str, bytes]:
    """Return a run's `files` with only its first `_SHORT_RUN_ROW_COUNT` particles. `scratch_path` is overwritten."""
    (list_name,) = (name for name in files if name.endswith(".lst"))
    stem = Path(list_name).stem
    lines = files[list_name].splitlines(keepends=True)
    header_count = 2 + int(lines[1].split(b"|")[1])
    rows = lines[header_count : header_count + _SHORT_RUN_ROW_COUNT]
    height_px = max(int(row.split(b"|")[2]) + int(row.split(b"|")[4]) for row in rows)  # image_y and image_h
    short_files = {name: content for name, content in files.items() if name.endswith(".ctx")}
    short_files[list_name] = b"".join(lines[:header_count] + rows)
    short_files[f"{stem}.csv"] = b"".join(files[f"{stem}.csv"].splitlines(keepends=True)[: 1 + len(rows)])
    for name in (f"{stem}_run_summary.txt", f"{stem}_summary.csv"):
        short_files[name] = re.sub(rb"(Count[:,] ?)1000", rb"\g<1>%d" % len(rows), files[name])
    for name in (f"{stem}_000001.tif", f"{stem}_000001_bin.tif"):
        scratch_path.write_bytes(files[name])
        tifffile.imwrite(scratch_path, tifffile.imread(scratch_path)[:height_px], compression="lzw")
        short_files[name] = scratch_path.read_bytes()
    return short_files


def write_run(directory: Path, files: dict[str, bytes], day_index: int) -> None:
    """Write a run's `files` to a new `directory`. Runs with different values of `day_index` are no duplicates."""
    directory.mkdir(parents=True)
    day = (_FIRST_DATE + timedelta(day_index)).isoformat().encode()
    for name, content in files.items():
        (directory / name).write_bytes(_DATE_PATTERN.sub(day, content) if name.endswith(_TEXT_SUFFIXES) else content)


def create_large_run_file(path: Path, input_directory: Path, size_bytes: int) -> None:
    """Write a sealed run of `input_directory` that repeats the rows of the real runs until it has `size_bytes`.

    The directories of its samples do not exist, as if they had been moved to an archive.
    """
    config = build_run_config((str(input_directory),), ModelSet.open([]), Settings())
    provenance = {"run_id": "growth", "software_version": version("meltline"), "execution_provider": ""}
    writer = RunFileWriter(path, config, provenance)
    for index, (sample, batches) in enumerate(_iter_repeated_samples(input_directory)):
        writer.add_sample(sample, is_new=True)
        for batch in batches:
            writer.add_batch(batch, index)
            if writer.buffered_bytes > _BYTES_PER_COMMIT:
                writer.commit_rows(0)
        if path.stat().st_size >= size_bytes:
            break
    writer.commit_rows(0)
    write_derived_datasets(writer)
    writer.commit_rows(writer.get_row_count("items"), is_sealed=True)
    writer.close()


def _iter_repeated_samples(input_directory: Path) -> Iterator[tuple[Sample, list[ResultBatch]]]:
    """Yield the real runs' samples with their results for ever, each time with other keys and particle ids."""
    reader = InProcessReader(build_run_config(tuple(map(str, list_real_runs())), ModelSet.open([]), Settings()))
    results = list(reader.iter_results())
    samples = {sample.key: sample for sample in reader.pop_sample_updates() if not sample.is_notes_only}
    for copy_index in count(1):
        for key, sample in samples.items():
            name = f"{copy_index}/{sample.name}"
            identity = {"key": key + copy_index, "fingerprint": sample.fingerprint + copy_index, "name": name}
            batches = [batch for _, batch in results if batch.sample_key == key]
            yield (
                sample.model_copy(update=identity | {"folder": str(input_directory / name)}),
                [_shift_particle_ids(batch, copy_index * 100_000) for batch in batches],
            )


def _shift_particle_ids(batch: ResultBatch, offset: int) -> ResultBatch:
    particles = batch.particles.copy()
    particles["particle_id"] += offset
    return replace(batch, particles=particles)
