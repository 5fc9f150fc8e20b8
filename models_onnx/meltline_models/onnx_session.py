"""Run one ONNX file on the CPU or on CUDA, as the setting `device` says."""

import logging
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meltline_core.errors import ModelError
from meltline_core.heartbeat import mark_provider_call
from meltline_core.settings.base import ComputeDevice
from meltline_core.types import Array, Columns
from meltline_core.user_message import Setting
from meltline_models import execution_providers
from meltline_models.cuda.provider_selection import ProviderSelector
from meltline_models.execution_providers import (
    CPU_PROVIDER,
    CUDA_ADVICE,
    CUDA_PROVIDER,
    CudaError,
    ProviderError,
    used_providers,
)
from meltline_models.row_batches import compute_row_size, concatenate_rows, count_rows, pad_rows, slice_rows, split_rows
from meltline_models.runtime import create_session, has_cuda_provider, run_session

if TYPE_CHECKING:
    from meltline_models.cuda.client import RemoteNetwork
    from meltline_models.cuda.network import CudaNetwork

_logger = logging.getLogger(__name__)
_CPU_VALUES_PER_BATCH = 16 * 48 * 64
"""Few enough input values for the activations to stay in the cache."""
_MAX_SMALL_NETWORK_BYTES = 2_000_000
"""A network for crops up to this size is fast enough on the CPU that starting CUDA can cost more than it saves."""
_CPU_TIME_BEFORE_LOCAL_CUDA_S = 3.0
"""About the time that starting CUDA takes, during which the caller waits."""
_CPU_TIME_BEFORE_REMOTE_CUDA_S = 0.2
"""The caller does not wait for the CUDA server, so this only keeps a short run from starting CUDA."""


class OnnxSession:
    """A loaded ONNX file. Any failure raises `ModelError`, which ends the run and rejects no input.

    With `device` "auto", the CPU takes over whenever CUDA fails. A large network always runs on the GPU. A small one
    starts on the CPU, and uses the GPU for the calls that are faster there, provided that its outputs are identical.
    """

    def __init__(self, path: Path, device: ComputeDevice, thread_count: int) -> None:
        self._path = path
        self._device = device
        try:
            self._file_version = _read_file_version(path)
            self._cpu_session = create_session(path, CPU_PROVIDER, thread_count)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise ModelError(f"{path} is not a usable ONNX model ({error})") from error
        self._can_use_cuda = device != "cpu" and has_cuda_provider() and execution_providers.has_nvidia_driver()
        if device == "cuda" and not self._can_use_cuda:
            raise ProviderError(f"the settings require CUDA, but it did not load; {CUDA_ADVICE}")

        image_shapes = [node.shape for node in self.get_inputs() if len(node.shape) == 4]
        main_shape = (image_shapes or [node.shape for node in self.get_inputs()] or [[]])[0]
        self._fixed_batch_size: int = main_shape[0] if main_shape and isinstance(main_shape[0], int) else 0
        is_small = not self._fixed_batch_size and path.stat().st_size <= _MAX_SMALL_NETWORK_BYTES
        self._selector = ProviderSelector() if device == "auto" and is_small else None
        self._cpu_duration_s = 0.0
        self._cuda_lock = threading.RLock()
        self._cuda_network: CudaNetwork | RemoteNetwork | None = None
        self._is_cuda_verified = False
        if self._can_use_cuda and not self._selector:
            self._poll_cuda_network(should_wait=True)

    @property
    def provider(self) -> str:
        """The provider that determines the outputs."""
        return CUDA_PROVIDER if self._can_use_cuda and not self._selector else CPU_PROVIDER

    def get_inputs(self) -> list[Any]:
        """Return the name, shape and type of each input, as ONNX Runtime's `NodeArg`."""
        return list(self._cpu_session.get_inputs())

    def get_outputs(self) -> list[Any]:
        """Return the name, shape and type of each output, as ONNX Runtime's `NodeArg`."""
        return list(self._cpu_session.get_outputs())

    def run(self, output_names: list[str] | None, inputs: Columns) -> list[Array]:
        """Return the outputs in `output_names`, or all of them for None, from one call with `inputs` as they are."""
        outputs = self._run_on_cuda(inputs, can_batch=False) if self.provider == CUDA_PROVIDER else None
        outputs = outputs or self._run_on_cpu(output_names, inputs)
        return [outputs[name] for name in output_names or outputs]

    def run_rows(self, output_names: list[str], inputs: Columns) -> Columns:
        """Return the outputs by name for one or more rows of `inputs`, which it batches to suit the provider."""
        row_count = count_rows(inputs)
        if self._fixed_batch_size:
            batches = [pad_rows(batch, self._fixed_batch_size) for batch in split_rows(inputs, self._fixed_batch_size)]
            batch_outputs = [dict(zip(output_names, self.run(output_names, batch), strict=True)) for batch in batches]
            return slice_rows(concatenate_rows(batch_outputs), slice(row_count))

        provider = self._select_provider(row_count)
        start_s = time.perf_counter()
        outputs = self._run_on_cuda(inputs, can_batch=True) if provider == CUDA_PROVIDER else None
        if outputs is None:
            batches = split_rows(inputs, max(_CPU_VALUES_PER_BATCH // compute_row_size(inputs), 1))
            outputs = concatenate_rows([self._run_on_cpu(output_names, batch) for batch in batches])
            self._cpu_duration_s += time.perf_counter() - start_s
        if self._selector:
            self._selector.record_call(provider, row_count, time.perf_counter() - start_s)
        return outputs

    def _select_provider(self, row_count: int) -> str:
        if not (self._can_use_cuda and self._selector):
            return self.provider
        has_server = bool(execution_providers.cuda_socket_path)
        min_cpu_duration_s = _CPU_TIME_BEFORE_REMOTE_CUDA_S if has_server else _CPU_TIME_BEFORE_LOCAL_CUDA_S
        if self._cpu_duration_s < min_cpu_duration_s or not self._poll_cuda_network(should_wait=False):
            return CPU_PROVIDER
        return self._selector.select_provider(row_count)

    def _poll_cuda_network(self, should_wait: bool) -> bool:
        """Start to load the network on CUDA, unless that has begun, and return whether it is ready for use."""
        with self._cuda_lock:
            try:
                with mark_provider_call():
                    if self._can_use_cuda and self._cuda_network is None:
                        self._cuda_network = _load_cuda_network(self._path)
                    if self._cuda_network is None or not (should_wait or self._cuda_network.is_loaded()):
                        return False
                    if not self._is_cuda_verified:
                        self._verify_cuda_network(self._cuda_network.is_exact)
            except Exception as error:
                self._handle_cuda_failure(error)
            return self._can_use_cuda

    def _verify_cuda_network(self, is_exact: bool) -> None:
        """Check that the loaded network may replace the CPU's session, which can be hours older."""
        if _read_file_version(self._path) != self._file_version:
            raise CudaError(f"{self._path} was replaced while it was in use")
        if self._selector and not is_exact:
            _logger.info("%s gives other outputs on this GPU, so it stays on the CPU", self._path)
            self._disable_cuda()
        self._is_cuda_verified = True

    def _run_on_cuda(self, inputs: Columns, can_batch: bool) -> Columns | None:
        """Return the outputs, or None if the CPU must take over."""
        cuda_network = self._cuda_network
        if cuda_network is None:
            return None
        try:
            with mark_provider_call():
                outputs = cuda_network.run(inputs, can_batch)
        except Exception as error:
            # If the CPU fails too, CUDA is not the cause.
            self._run_on_cpu(None, slice_rows(inputs, slice(1)) if can_batch else inputs)
            self._handle_cuda_failure(error)
            return None
        used_providers.add(CUDA_PROVIDER)
        return outputs

    def _run_on_cpu(self, output_names: list[str] | None, inputs: Columns) -> Columns:
        try:
            outputs = run_session(self._cpu_session, inputs, output_names)
        except Exception as error:
            raise ModelError(f"{self._path} cannot be run: {' '.join(str(error).split())}") from error
        used_providers.add(CPU_PROVIDER)
        return outputs

    def _handle_cuda_failure(self, error: Exception) -> None:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        if self._device == "cuda":
            raise ProviderError(
                t"the settings require CUDA, but it failed ({cause}); {Setting('device', 'auto')} would use the CPU"
            ) from error
        with self._cuda_lock:
            if self._can_use_cuda:
                _logger.warning("CUDA failed (%s); continuing on the CPU", cause)
            self._disable_cuda()

    def _disable_cuda(self) -> None:
        self._can_use_cuda = False
        self._cuda_network = None


def load_session(path: Path, device: ComputeDevice, thread_count: int) -> OnnxSession:
    """Load the ONNX file at `path`. A `thread_count` of 0 lets ONNX Runtime use all cores."""
    return OnnxSession(path, device, thread_count)


def _read_file_version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _load_cuda_network(path: Path) -> CudaNetwork | RemoteNetwork:
    if execution_providers.cuda_socket_path:
        from meltline_models.cuda.client import RemoteNetwork

        return RemoteNetwork(path, execution_providers.cuda_socket_path)
    from meltline_models.cuda.network import CudaNetwork

    return CudaNetwork(path)
