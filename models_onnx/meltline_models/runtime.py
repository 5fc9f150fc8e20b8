"""Create ONNX Runtime's sessions, with the options that meltline uses on every provider."""

import contextlib
import io
import threading
from pathlib import Path
from typing import Any

import onnxruntime

from meltline_core.types import Columns
from meltline_models.execution_providers import CPU_PROVIDER, CUDA_PROVIDER

_LOG_SEVERITY_FATAL = 4
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}
"""Timing every algorithm takes seconds, and could select another one, with other rounding, in each run."""
_STDOUT_REDIRECT_LOCK = threading.Lock()
"""Two threads that redirect standard output concurrently could leave it redirected permanently."""

type Session = Any
"""An `onnxruntime.InferenceSession`, which has no type annotations."""


def create_session(model: Path | bytes, provider: str, thread_count: int = 1) -> Session:
    """Load `model`, a file or its contents. If CUDA does not load, the session's first provider is the CPU."""
    # This covers a host program that imported ONNX Runtime before meltline could set the environment.
    onnxruntime.disable_telemetry_events()
    # A machine without a GPU is normal, but requesting CUDA there logs and prints errors.
    onnxruntime.set_default_logger_severity(_LOG_SEVERITY_FATAL)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[object] = [CPU_PROVIDER]
    with _STDOUT_REDIRECT_LOCK, contextlib.redirect_stdout(io.StringIO()):
        if provider == CUDA_PROVIDER:
            onnxruntime.preload_dlls()
            # Folding a scale into the weights would make the sums of an integer graph inexact.
            options.add_session_config_entry("optimization.disable_specified_optimizers", "ConvMulFusion")
            # Otherwise the dequantised weights of a float graph are quantised again, more coarsely.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
            providers.insert(0, (CUDA_PROVIDER, _CUDA_OPTIONS))
        session = onnxruntime.InferenceSession(model, options, providers=providers)
    session.disable_fallback()
    return session


def run_session(session: Session, inputs: Columns, output_names: list[str] | None = None) -> Columns:
    """Return the outputs in `output_names`, by default all. Inputs that the session does not take are ignored."""
    output_names = output_names or [node.name for node in session.get_outputs()]
    outputs = session.run(output_names, {node.name: inputs[node.name] for node in session.get_inputs()})
    return dict(zip(output_names, outputs, strict=True))


def has_cuda_provider() -> bool:
    """Return whether this build of ONNX Runtime includes CUDA."""
    return CUDA_PROVIDER in onnxruntime.get_available_providers()
