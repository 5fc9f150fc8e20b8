"""Run each baseline script, in a virtual environment of its own where its dependencies need one."""

import subprocess
import sys
from pathlib import Path

from benchmarks.inputs import WORK_DIRECTORY

_UV = [sys.executable, "-m", "uv", "--quiet"]


def measure_morphocut_rate(run_directories: list[Path]) -> float:
    """Return the particles per second that MorphoCut measures in `run_directories`."""
    return _run_script(_create_environment("morphocut==0.1.2", "3.11"), "morphocut_runs", *run_directories)


def measure_pyopia_rate(frame_directory: Path) -> float:
    """Return the frames per second that PyOPIA processes in `frame_directory`."""
    return _run_script(_create_environment("pyopia==2.19.0", "3.12"), "pyopia_frames", frame_directory)


def measure_resnet18_rate() -> float:
    """Return the crops per second that ResNet-18 classifies in PyTorch."""
    return _run_script(Path(sys.executable), "resnet18_crops")


def measure_resnet18_cuda_rate() -> float:
    """Return the crops per second that ResNet-18 classifies in PyTorch on the GPU."""
    return _run_script(Path(sys.executable), "resnet18_cuda")


def measure_feng_rate() -> float:
    """Return the stacks per second that Feng et al.'s network processes in PyTorch."""
    return _run_script(Path(sys.executable), "feng_stacks")


def _create_environment(requirement: str, python_version: str) -> Path:
    directory = WORK_DIRECTORY / requirement.replace("==", "-")
    python = directory / "bin" / "python"
    subprocess.run([*_UV, "venv", "--allow-existing", "--python", python_version, directory], check=True)
    subprocess.run([*_UV, "pip", "install", "--python", python, requirement, "imagecodecs"], check=True)
    return python


def _run_script(python: Path, script: str, *paths: Path) -> float:
    return float(subprocess.check_output([python, Path(__file__).parent / "baselines" / f"{script}.py", *paths]))
