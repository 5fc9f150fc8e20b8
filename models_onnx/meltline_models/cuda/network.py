"""One ONNX file, loaded on the GPU of this process."""

import functools
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx

from meltline_core.types import Columns
from meltline_models.cuda.batching import RowBatcher
from meltline_models.cuda.float_graph import replace_integer_operators
from meltline_models.cuda.integer_graph import SplitGraph, split_integer_graph
from meltline_models.execution_providers import CPU_PROVIDER, CUDA_ADVICE, CUDA_PROVIDER, CudaError
from meltline_models.row_batches import compute_row_size, pad_rows, slice_rows
from meltline_models.runtime import Session, create_session, run_session

_MAX_VALUES_PER_BATCH = 1024 * 48 * 64
_MAX_BATCH_SIZE = 2048
_BATCH_SIZE_DIVISORS = (16, 4, 1)
_MAX_PLANNED_SHAPES = 6
_PROBE_ROW_COUNT = 32

type _Shapes = tuple[tuple[int, ...], ...]


class CudaNetwork:
    """A network on CUDA. Several threads may run it at once, and their rows then share batches."""

    def __init__(self, path: Path) -> None:
        """Raise `CudaError` or one of ONNX Runtime's errors if CUDA is not usable."""
        model = onnx.load(path)
        self._head: Session | None = None
        self._runner: _GraphRunner
        split_graph = split_integer_graph(model)
        self.is_exact = split_graph is not None and self._load_integer_graph(path, split_graph)
        """Whether its outputs equal the CPU's, bit for bit."""
        if not self.is_exact:
            replace_integer_operators(model)
            self._head = None
            self._runner = _GraphRunner(model, is_exact=False)

    def is_loaded(self) -> bool:
        """Return True, because the constructor has loaded the network."""
        return True

    def run(self, inputs: Columns, can_batch: bool) -> Columns:
        """Return all outputs by name. With `can_batch`, the rows of `inputs` may be split, joined and padded."""
        outputs = self._runner.run(inputs, can_batch)
        return run_session(self._head, inputs | outputs) if self._head else outputs

    def _load_integer_graph(self, path: Path, split_graph: SplitGraph) -> bool:
        """Load `split_graph`, and return whether it gives the CPU's outputs at every batch size.

        It does not where cuDNN selects an algorithm that is not a plain sum of products, such as Winograd's.
        """
        cpu_session = create_session(path, CPU_PROVIDER)
        inputs = _create_random_inputs(cpu_session)
        if inputs is None:
            return False
        self._runner = _GraphRunner(split_graph.convolutions, is_exact=True)
        self._head = create_session(split_graph.head.SerializeToString(), CPU_PROVIDER)
        expected_outputs = run_session(cpu_session, inputs)
        for batch_size in _select_batch_sizes(compute_row_size(inputs)):
            rows = slice(min(batch_size, _PROBE_ROW_COUNT))
            outputs = self.run(pad_rows(slice_rows(inputs, rows), batch_size), can_batch=True)
            if not all(np.array_equal(outputs[name][rows], values[rows]) for name, values in expected_outputs.items()):
                return False
        return True


class _GraphRunner:
    """Runs one graph on CUDA, with a session for each input shape, since a session keeps only its latest plan."""

    def __init__(self, model: onnx.ModelProto, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._serialised_model = model.SerializeToString()
        self._unused_sessions = [_create_cuda_session(self._serialised_model)]
        self._input_names = [node.name for node in self._unused_sessions[0].get_inputs()]
        self._lock = threading.Lock()
        self._session_by_shapes: OrderedDict[_Shapes, Session] = OrderedDict()
        self._get_batcher = functools.cache(self._create_batcher)

    def run(self, inputs: Columns, can_batch: bool) -> Columns:
        inputs = {name: inputs[name] for name in self._input_names}
        if not can_batch:
            return self._run_batch(inputs)
        with self._lock:
            batcher = self._get_batcher(_get_shapes(slice_rows(inputs, slice(1))), compute_row_size(inputs))
        return batcher.run(inputs)

    def _run_batch(self, inputs: Columns) -> Columns:
        with self._lock:
            session = self._get_session(_get_shapes(inputs))
        return run_session(session, inputs)

    def _get_session(self, shapes: _Shapes) -> Session:
        """Return the session for `shapes`. Beyond `_MAX_PLANNED_SHAPES`, the least recently used one plans again."""
        sessions = self._session_by_shapes
        if shapes in sessions:
            sessions.move_to_end(shapes)
        elif self._unused_sessions:
            sessions[shapes] = self._unused_sessions.pop()
        elif len(sessions) < _MAX_PLANNED_SHAPES:
            sessions[shapes] = _create_cuda_session(self._serialised_model)
        else:
            _, sessions[shapes] = sessions.popitem(last=False)
        return sessions[shapes]

    def _create_batcher(self, _row_shapes: _Shapes, row_size: int) -> RowBatcher:
        batch_sizes = _select_batch_sizes(row_size)
        # The rounding of float sums depends on the batch size, which would depend on the timing of other callers.
        return RowBatcher(self._run_batch, batch_sizes if self._is_exact else batch_sizes[-1:])


def _create_cuda_session(serialised_model: bytes) -> Session:
    session = create_session(serialised_model, CUDA_PROVIDER)
    if session.get_providers()[0] != CUDA_PROVIDER:
        raise CudaError(f"its libraries did not load; {CUDA_ADVICE}")
    return session


def _get_shapes(inputs: Columns) -> _Shapes:
    return tuple(values.shape for values in inputs.values())


def _select_batch_sizes(row_size: int) -> list[int]:
    """Return the ascending batch sizes for an input with `row_size` values in each row."""
    max_size = min(_MAX_VALUES_PER_BATCH // row_size, _MAX_BATCH_SIZE)
    return sorted({max(max_size // divisor, 1) for divisor in _BATCH_SIZE_DIVISORS})


def _create_random_inputs(session: Session) -> Columns | None:
    """Return seeded random rows, or None unless the batch axis alone is dynamic and each input is uint8 or float32."""
    random = np.random.default_rng(0)
    inputs = {}
    for node in session.get_inputs():
        shape = (_PROBE_ROW_COUNT, *node.shape[1:])
        if isinstance(node.shape[0], int) or not all(isinstance(size, int) for size in shape):
            return None
        if node.type == "tensor(uint8)":
            inputs[node.name] = random.integers(0, 256, shape, np.uint8)
        elif node.type == "tensor(float)":
            inputs[node.name] = random.standard_normal(shape, np.float32)
        else:
            return None
    return inputs
