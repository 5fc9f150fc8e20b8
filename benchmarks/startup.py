"""Time a short command from its launch to its exit, and the import of the libraries that any such program needs."""

import subprocess
import sys
import time

from benchmarks import inputs

_BASELINE_CODE = "import numpy, h5py, pandas, onnxruntime, zmq"


def measure_process_duration_s() -> float:
    """Return the wall time of `meltline process` for one real run of 1,000 particles."""
    run_directory = min(path for path in inputs.PROTIST_DIRECTORY.iterdir() if path.is_dir())
    options = ["-o", str(inputs.prepare_output_path()), "--model", "flowcam-general"]
    return _measure_python_duration_s("-m", "meltline", "process", str(run_directory), *options)


def measure_import_duration_s() -> float:
    """Return the wall time of a Python process that only imports the libraries."""
    return _measure_python_duration_s("-c", _BASELINE_CODE)


def _measure_python_duration_s(*arguments: str) -> float:
    start_s = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_s
