"""Library telemetry is disabled before the library is imported. The probe itself imports none of the libraries."""

import os
import subprocess
import sys

import pytest

PROBE = """
import os, sys

class Probe:
    def find_spec(self, name, path=None, target=None):
        if name in ("onnxruntime", "huggingface_hub", "timm", "transformers"):
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), os.environ.get("HF_HUB_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Probe())
"""
"""Prints both telemetry variables and exits, as soon as the code after it first imports one of the libraries."""


@pytest.mark.parametrize(
    "code",
    [
        "import meltline_models.onnx_session",
        "import meltline, onnxruntime",
        "import meltline.cluster.dask_worker, onnxruntime",
        "import meltline_models.training, timm",
    ],
)
def test_telemetry_is_off_before_the_library_is_imported(code):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    result = subprocess.run([sys.executable, "-c", PROBE + code], env=environment, capture_output=True, text=True)
    assert result.stdout == "1 1\n", result.stderr


def test_running_a_model_leaves_no_device_identifier(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    code = "from meltline_models.model_set import ModelSet; ModelSet.open(['icecore-sim']).create_classifier('cpu')"
    environment |= {"HOME": str(tmp_path), "NUMBA_CACHE_DIR": os.environ.get("NUMBA_CACHE_DIR", "")}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert [path for path in tmp_path.rglob("*") if "numba" not in str(path) and path.is_file()] == []
