"""Create the FlowCam inputs of the benchmarks. Long inputs repeat a pool of files as hard links, to save disk space."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import pandas as pd

import meltline
from meltline_simulators.flowcam.camera import FlowCellScene
from meltline_simulators.flowcam.simulator import simulate_flowcam

WORK_DIRECTORY = Path(os.environ.get("MELTLINE_BENCHMARK_FOLDER", Path(__file__).parent / ".work"))
FLOWCAM_DATA_DIRECTORY = Path(
    os.environ.get("MELTLINE_FLOWCAM_DATA", Path(__file__).parents[2] / "shared" / "data" / "flowcam")
)
LABELLED_DATA_DIRECTORY = FLOWCAM_DATA_DIRECTORY / "lifewatch-flowcam-labelled"
PROTIST_DIRECTORY = FLOWCAM_DATA_DIRECTORY / "vickot-vs4.19-runs"
LARGE_PARTICLE_RUN = FLOWCAM_DATA_DIRECTORY / "station40-vs4.0-run" / "416_Station40_09012015_10x"
OUTPUT_PATH = WORK_DIRECTORY / "output" / "run.h5"
_POOL_FRAME_COUNT = 300
_YEAR_COUNT = 25
_RARE_CLASS_NAMES = ("Asterionella", "Cryptomonas", "Staurastrum")
"""The classes of `LARGE_PARTICLE_RUN` with too few images to train on."""


def list_real_runs() -> list[Path]:
    """Return the directories of the real FlowCam runs that have a run summary."""
    return sorted(path.parent for path in FLOWCAM_DATA_DIRECTORY.glob("*/*/*_run_summary.txt"))


def read_protist_classes(run_path: Path) -> dict[int, str]:
    """Return the published class of each particle of a run of `PROTIST_DIRECTORY`, by particle id."""
    table = pd.read_csv(PROTIST_DIRECTORY / "initial_data_preparation.csv")
    class_by_source = table.set_index(["Image File", "Particle ID"])["Class"].to_dict()
    particles = meltline.open_run(run_path).particles
    return {row.particle_id: class_by_source[row.source_file, row.source_id] for row in particles.itertuples()}


def copy_real_runs(copy_count: int, run_directories: Sequence[Path] = ()) -> Path:
    """Return a directory with `copy_count` distinct copies of each of `run_directories`, by default all real runs."""
    directory = create_empty_directory("runs")
    for run_directory in run_directories or list_real_runs():
        for copy_index in range(copy_count):
            copy_directory = directory / str(copy_index) / run_directory.name
            copy_directory.mkdir(parents=True)
            for path in run_directory.iterdir():
                if path.suffix in (".lst", ".csv", ".ctx", ".txt"):
                    (copy_directory / path.name).write_bytes(_shift_dates(path.read_bytes(), copy_index))
                elif copy_index == 0:
                    shutil.copyfile(path, copy_directory / path.name)
                else:
                    (copy_directory / path.name).hardlink_to(directory / "0" / run_directory.name / path.name)
    return directory


def _shift_dates(content: bytes, copy_index: int) -> bytes:
    """Move every date to a month of the copy's own, because an exact copy of a run would be skipped as a duplicate."""
    month_index, year_offset = divmod(copy_index, _YEAR_COUNT)
    return re.sub(rb"\b20\d\d-\d\d(?=-\d\d)", b"%d-%02d" % (2024 - year_offset, 1 + month_index), content)


def train_real_run_model() -> str:
    """Return the directory of a linear classifier of the largest real run's own classes, trained on first use.

    No shipped model labels these runs: their pixel size is outside the range of `flowcam-general`.
    """
    directory = WORK_DIRECTORY / "real-run-model"
    if not directory.exists():
        arguments = ["train", "classifier", str(LARGE_PARTICLE_RUN), "--network", "linear", "-o", str(directory)]
        arguments += [f"--skip={name}" for name in _RARE_CLASS_NAMES]
        subprocess.run([sys.executable, "-m", "meltline", *arguments], check=True, stdout=subprocess.DEVNULL)
    return str(directory)


def extract_real_images() -> Path:
    """Return a directory with the labelled real images, unpacked."""
    directory = create_empty_directory("images")
    for archive in LABELLED_DATA_DIRECTORY.glob("*.zip"):
        with zipfile.ZipFile(archive) as zip_file:
            zip_file.extractall(directory / archive.stem)
    return directory


def create_frame_directory(particles_per_frame: int, frame_count: int, lzw: bool = False) -> Path:
    """Return a directory of `frame_count` simulated raw frames."""
    suffix = "-lzw" if lzw else ""
    pool_directory = WORK_DIRECTORY / f"pool-{particles_per_frame}{suffix}"
    if not (pool_directory / "truth.json").exists():
        simulate_flowcam(
            create_empty_directory(pool_directory.name),
            _POOL_FRAME_COUNT,
            FlowCellScene(particles_per_frame),
            output_format="frames",
            lzw=lzw,
        )
    directory = create_empty_directory("frames")
    shutil.copytree(pool_directory, directory, ignore=shutil.ignore_patterns("rawfile*"), dirs_exist_ok=True)
    for number, path in zip(range(frame_count), cycle(sorted(pool_directory.glob("rawfile*")))):
        (directory / f"rawfile_{number:06}.tif").hardlink_to(path)
    return directory


def prepare_output_path() -> Path:
    """Delete any earlier output, and return the path for a new run file."""
    return create_empty_directory(OUTPUT_PATH.parent.name) / OUTPUT_PATH.name


def create_empty_directory(name: str) -> Path:
    """Return the subdirectory `name` of the work directory, emptied."""
    shutil.rmtree(WORK_DIRECTORY / name, ignore_errors=True)
    (WORK_DIRECTORY / name).mkdir(parents=True)
    return WORK_DIRECTORY / name
