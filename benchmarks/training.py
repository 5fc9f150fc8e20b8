"""Train each network from scratch, on a GPU if there is one: `python -m benchmarks.training [ROW...]`.

All data are simulated, and each model is scored through ONNX on data of another seed.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.slide_inputs import run_cached_command

_SIMULATE_ARGUMENTS = {
    "particles": ("labelled", "--per-class", 600),
    "fields": ("fields", "--count", 100, "--no-varied"),
    "morphotypes": ("morphotypes", "--per-class", 60),
}
_CLASSIFIER_ARGUMENTS = ("classifier", "--no-teacher", "--um-per-px", 0.2752, "--network")
_DETECTOR_ARGUMENTS = ("detector", "--no-pretrained", "--steps", 300, "--network")
_MULTIMODAL_ARGUMENTS = ("classifier", "--no-teacher", "--network")
ROWS = {
    "fast": ("particles", *_CLASSIFIER_ARGUMENTS, "fast"),
    "paper": ("particles", *_CLASSIFIER_ARGUMENTS, "paper"),
    "detector": ("fields", "detector", "--from", "pollen-detector"),
    "feng": ("fields", *_DETECTOR_ARGUMENTS, "feng"),
    "multifocal": ("fields", *_DETECTOR_ARGUMENTS, "multifocal"),
    "cloud": ("morphotypes", *_MULTIMODAL_ARGUMENTS, "cloud"),
    "image": ("morphotypes", *_MULTIMODAL_ARGUMENTS, "image"),
    "fusion": ("morphotypes", *_MULTIMODAL_ARGUMENTS, "fusion"),
    "full-size": ("morphotypes", *_MULTIMODAL_ARGUMENTS, "fusion", "--full-size", "--epochs", 3),
}


def simulate_dataset(dataset_name: str, seed: int) -> Path:
    """Return the directory of a simulated data set, which is written on first use."""
    return run_cached_command(
        f"training-{dataset_name}-{seed}", "simulate", *_SIMULATE_ARGUMENTS[dataset_name], "--seed", seed
    )


def _run_meltline(*arguments: object) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "meltline", *map(str, arguments)])


if __name__ == "__main__":
    for row in sys.argv[1:] or ROWS:
        dataset_name, kind, *options = ROWS[row]
        train_directory = simulate_dataset(dataset_name, 0)
        test_directory = simulate_dataset(dataset_name, 1)
        model_directory = inputs.create_empty_directory(f"training-{row}") / "model"
        start_s = time.monotonic()
        _run_meltline("train", kind, train_directory, *options, "-o", model_directory)
        duration_s = time.monotonic() - start_s
        scores = json.loads(_run_meltline("evaluate", model_directory, test_directory, "--json"))
        score = f"accuracy {scores['accuracy']:.1%}" if "accuracy" in scores else f"AP {scores['map']:.2f}"
        print(f"| `{row}` | {duration_s:.0f} s | {score} |", flush=True)
