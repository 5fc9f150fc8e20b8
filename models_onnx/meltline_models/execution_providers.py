"""Names and state of ONNX Runtime's execution providers. Importing this module does not load ONNX Runtime."""

import ctypes
from collections.abc import Iterable

from meltline_core.errors import ModelError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_ADVICE = "check the driver and install the 'cuda' extra"

used_providers: set[str] = set()
"""The providers that have completed an inference in this process."""
cuda_socket_path = ""
"""The socket of the CUDA server that does this process's GPU work. If it is empty, the process runs CUDA itself."""


class ProviderError(ModelError):
    """A provider that the settings require has failed. Neither the model nor the input is the cause."""


class CudaError(Exception):
    """CUDA has failed. `OnnxSession` then continues on the CPU, or raises `ProviderError`."""


def has_nvidia_driver() -> bool:
    """Return whether the driver loads. Without it, the CUDA libraries only cost seconds and memory."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def join_providers(providers: Iterable[str]) -> str:
    """Return the run file's `execution_provider` text. Each of `providers` may be such a text, or empty."""
    names = {name for text in providers for name in text.split(", ") if name}
    return ", ".join(sorted(names, reverse=True))
