"""Export a PyTorch network to a verified ONNX file, and quantise such a file to int8."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static
from torch import nn

from meltline_core.errors import ModelError
from meltline_core.types import Columns
from meltline_models.onnx_session import load_session
from meltline_models.row_batches import slice_rows

_CLASSIFIER_OUTPUT_NAMES = ["logits", "embedding"]
_TRACING_ROW_COUNT = 2
_VERIFICATION_ROW_COUNT = 4
_QUANTISATION_BATCH_SIZE = 16
_MAX_RELATIVE_ERROR = 1e-3


class _QuantisationDataReader(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Columns]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Columns | None:
        return next(self._batches, None)


def export_classifier(network: nn.Module, example_inputs: Columns, output_path: Path) -> None:
    """Export a classifier with a dynamic batch size. `example_inputs` are the arguments of `forward`, in order."""
    tracing_inputs = slice_rows(example_inputs, slice(_TRACING_ROW_COUNT))
    verification_inputs = slice_rows(example_inputs, slice(_VERIFICATION_ROW_COUNT))
    dynamic_axes = {name: {0: "crops"} for name in (*example_inputs, *_CLASSIFIER_OUTPUT_NAMES)}
    export_and_verify(network, tracing_inputs, verification_inputs, _CLASSIFIER_OUTPUT_NAMES, dynamic_axes, output_path)


@torch.no_grad()
def export_and_verify(
    network: nn.Module,
    tracing_inputs: Columns,
    verification_inputs: Columns,
    output_names: list[str],
    dynamic_axes: dict[str, dict[int, str]],
    output_path: Path,
) -> None:
    """Export `network`. Raise `ModelError` unless the file and PyTorch agree on `verification_inputs`."""
    network = network.cpu().eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, tracing_inputs.values())),
            output_path,
            input_names=list(tracing_inputs),
            output_names=output_names,
            dynamic_axes=dynamic_axes,
            dynamo=False,
        )
    session = load_session(output_path, "cpu", 0)
    expected_outputs = network(*map(torch.from_numpy, verification_inputs.values()))
    session_inputs = {node.name: verification_inputs[node.name] for node in session.get_inputs()}
    actual_outputs = session.run(output_names, session_inputs)
    for name, actual, expected in zip(output_names, actual_outputs, expected_outputs, strict=True):
        relative_error = np.abs(actual - expected.numpy()).max() / max(np.abs(actual).max(), 1)
        if np.isnan(relative_error) or relative_error > _MAX_RELATIVE_ERROR:
            raise ModelError(
                f"the output '{name}' of the exported network differs from PyTorch's by {relative_error:.2g}"
            )


def quantise_to_int8(input_path: Path, example_inputs: Columns, output_path: Path) -> None:
    """Write a statically quantised copy of an ONNX file. `example_inputs` determine the range of each activation."""
    batches = (
        slice_rows(example_inputs, slice(start, start + _QUANTISATION_BATCH_SIZE))
        for start in range(0, len(example_inputs["view"]), _QUANTISATION_BATCH_SIZE)
    )
    quantise_with_batches(input_path, batches, output_path)


def quantise_with_batches(
    input_path: Path,
    example_batches: Iterable[Columns],
    output_path: Path,
    float_node_names: Sequence[str] = (),
    *,
    averages_ranges: bool = False,
) -> None:
    """Quantise all nodes of an ONNX file but `float_node_names`.

    Each activation's range covers all `example_batches`, or with `averages_ranges` is the mean of their ranges.
    """
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        warnings.catch_warnings(action="ignore"),
        _suppress_root_warnings(),
    ):
        fused_path = Path(temporary_directory, "fused.onnx")
        quant_pre_process(input_path, fused_path, skip_symbolic_shape=True)
        # Seven-bit weights cannot saturate on processors without VNNI, so every PC gives the same result.
        quantize_static(
            fused_path,
            output_path,
            _QuantisationDataReader(example_batches),
            nodes_to_exclude=list(float_node_names),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "GlobalAveragePool"],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={"CalibMovingAverage": averages_ranges},
        )


@contextlib.contextmanager
def _suppress_root_warnings() -> Iterator[None]:
    """Raise the root logger's level temporarily. ONNX Runtime's quantiser logs to it, but the host program owns it."""
    previous_level = logging.root.level
    logging.root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logging.root.setLevel(previous_level)
