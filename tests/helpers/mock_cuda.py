"""A mock of ONNX Runtime's CUDA provider, which computes on the CPU and fails on demand."""

import os
import textwrap
import time

import onnxruntime

from meltline_models import execution_providers, onnx_session
from meltline_models.cuda import network
from meltline_models.execution_providers import CPU_PROVIDER, CUDA_PROVIDER
from tests.helpers.paths import REPOSITORY_ROOT


def install_mock_cuda(set_attribute, fault=None, successful_run_count=0):
    """Patch ONNX Runtime with `set_attribute`, and return a list that receives the input shape of each CUDA call.

    `fault` is "load" or "missing" to fail when a session is created. It is "raise", "abort", "hang" or "inexact" to
    fail after `successful_run_count` calls. Batches are small, and "auto" tries CUDA from the first call.
    """
    input_shapes = []

    class MockSession(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            is_cuda_requested = providers != [CPU_PROVIDER]
            if fault == "load" and is_cuda_requested:
                raise RuntimeError("CUDA failure 2: out of memory")
            super().__init__(model, options, providers=[CPU_PROVIDER])
            self.is_cuda = is_cuda_requested and fault != "missing"

        def get_providers(self):
            return [CUDA_PROVIDER, CPU_PROVIDER] if self.is_cuda else [CPU_PROVIDER]

        def run(self, output_names, inputs):
            outputs = super().run(output_names, inputs)
            if not self.is_cuda:
                return outputs
            input_shapes.append(next(iter(inputs.values())).shape)
            if fault is None or len(input_shapes) <= successful_run_count:
                return outputs
            if fault == "inexact":
                return [values // 2 for values in outputs]
            if fault == "abort":
                os.abort()
            if fault == "hang":
                time.sleep(3600)
            raise RuntimeError("CUDA failure 2: out of memory")

    set_attribute(onnxruntime, "InferenceSession", MockSession)
    set_attribute(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    set_attribute(onnxruntime, "preload_dlls", lambda: None)
    set_attribute(execution_providers, "has_nvidia_driver", lambda: True)
    set_attribute(network, "_MAX_BATCH_SIZE", 32)
    set_attribute(onnx_session, "_CPU_TIME_BEFORE_LOCAL_CUDA_S", 0)
    set_attribute(onnx_session, "_CPU_TIME_BEFORE_REMOTE_CUDA_S", 0)
    return input_shapes


def format_mock_cuda_code(fault=None, successful_run_count=0):
    """Return the code that calls `install_mock_cuda` in a child process."""
    return textwrap.dedent(f"""
        sys.path.append({str(REPOSITORY_ROOT)!r})
        from tests.helpers.mock_cuda import install_mock_cuda
        input_shapes = install_mock_cuda(setattr, {fault!r}, {successful_run_count})
    """)
