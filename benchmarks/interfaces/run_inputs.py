"""Prepare the run files and tables that several groups read."""

import shutil
from pathlib import Path

import meltline
from benchmarks import inputs
from benchmarks.interfaces.timing import WORKSPACE, create_workspace
from benchmarks.long_run import create_long_run
from tests.helpers.archives import METADATA_PATH

AGE_OPTIONS = "--ages ages.csv --accumulation 170 --accumulation-unit kg/m2/yr"
REAL_RUN_COPY_COUNTS = (1, 10, 100)
_AGE_TABLE = "depth (m),age (yr b2k)\n1199,8000\n1260,8610\n"


def create_melt_workspace(particle_count: int) -> Path:
    """Put the simulated melt `run.h5`, `ages.csv` and `metadata.toml` in the workspace, and return the run's path."""
    create_workspace({"run.h5": create_long_run(particle_count), "metadata.toml": METADATA_PATH})
    (WORKSPACE / "ages.csv").write_text(_AGE_TABLE)
    return WORKSPACE / "run.h5"


def copy_protist_runs(copy_count: int) -> Path:
    """Return a directory with `copy_count` copies of three real FlowCam runs, which have 3,000 labelled particles."""
    return inputs.copy_real_runs(
        copy_count, sorted(path for path in inputs.PROTIST_DIRECTORY.iterdir() if path.is_dir())
    )


def create_protist_workspace(copy_count: int) -> Path:
    """Put `run.h5`, a recording of `copy_protist_runs` without a model, in the workspace, and return its path."""
    create_workspace()
    return meltline.process(copy_protist_runs(copy_count), WORKSPACE / "run.h5").path


def copy_run_file(path: Path, name: str) -> Path:
    """Return a copy of `path` in the workspace, for the steps that modify a run."""
    return Path(shutil.copyfile(path, WORKSPACE / name))
