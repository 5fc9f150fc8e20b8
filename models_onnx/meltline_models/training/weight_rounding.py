"""Round the weights of an ONNX file's convolutions to seven bits, so that the rounding errors cancel.

The method is GPTQ (Frantar et al., 2023): weights are rounded one at a time, and each error is compensated by the
weights that are not rounded yet, as far as their inputs are correlated. The bias takes what remains.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from meltline_core.types import Columns
from meltline_models.execution_providers import CPU_PROVIDER
from meltline_models.runtime import create_session, run_session

_MAX_LEVEL = 64
"""The integer to which ONNX Runtime's quantiser, with `reduce_range`, maps the largest weight of each filter."""
_DAMPING_FRACTION = 0.003
"""Added to the diagonal of the inputs' moment matrix, as a fraction of its mean."""


def round_convolution_weights(
    input_path: Path, example_batches: Sequence[Columns], excluded_node_names: Collection[str], output_path: Path
) -> None:
    """Write a float copy of an ONNX file whose weights `quantise_with_batches` represents exactly.

    Each convolution must have a bias, one group, no dilation and symmetric padding.
    """
    model = onnx.load(input_path)
    nodes = [node for node in model.graph.node if node.op_type == "Conv" and node.name not in excluded_node_names]
    initialisers = {initialiser.name: initialiser for initialiser in model.graph.initializer}
    for node, moments in zip(nodes, _compute_input_moments(input_path, nodes, example_batches), strict=True):
        kernel, bias = (numpy_helper.to_array(initialisers[name]) for name in node.input[1:])
        parameters = torch.from_numpy(np.column_stack([kernel.reshape(len(kernel), -1), bias]))
        rounded = round_with_error_feedback(parameters, moments).numpy()
        for name, values in zip(node.input[1:], (rounded[:, :-1].reshape(kernel.shape), rounded[:, -1]), strict=True):
            initialisers[name].CopyFrom(numpy_helper.from_array(values, name))
    onnx.save(model, output_path)


def round_with_error_feedback(parameters: Tensor, moments: Tensor) -> Tensor:
    """Return `parameters` of shape (filters, weights + 1) with all but the last column, the bias, rounded.

    `moments` is the sum of the outer products of the filters' inputs, each of which ends in a constant 1.
    """
    damping = _DAMPING_FRACTION * moments.diagonal().mean() * torch.eye(len(moments))
    inverse_factor = torch.linalg.cholesky(torch.linalg.inv((moments + damping).double()), upper=True).float()
    magnitudes, largest_indices = parameters[:, :-1].abs().max(dim=1)
    steps = magnitudes.clamp(min=1e-20) / _MAX_LEVEL
    rounded = parameters.T.contiguous()
    for index in range(len(rounded) - 1):
        nearest = (rounded[index] / steps).round().clamp(-_MAX_LEVEL, _MAX_LEVEL) * steps
        # The largest weight keeps its value, because the quantiser derives the step from it.
        nearest = torch.where(largest_indices == index, parameters[:, index], nearest)
        errors = (rounded[index] - nearest) / inverse_factor[index, index]
        rounded[index] = nearest
        rounded[index + 1 :].addr_(inverse_factor[index, index + 1 :], errors, alpha=-1)
    return rounded.T


def _compute_input_moments(
    model_path: Path, nodes: Sequence[onnx.NodeProto], example_batches: Sequence[Columns]
) -> list[Tensor]:
    """Return, for each convolution in `nodes`, the `moments` of `round_with_error_feedback`."""
    model = onnx.load(model_path)
    input_names = {node.input[0] for node in nodes} - example_batches[0].keys()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(input_names))
    session = create_session(model.SerializeToString(), CPU_PROVIDER)
    moments = [torch.zeros(()) for _ in nodes]
    for batch in example_batches:
        activations = batch | run_session(session, batch)
        for index, node in enumerate(nodes):
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            features = torch.from_numpy(activations[node.input[0]])
            patches = functional.unfold(
                features, attributes["kernel_shape"], padding=attributes["pads"][:2], stride=attributes["strides"]
            )
            inputs = functional.pad(patches.transpose(1, 2).flatten(0, 1), (0, 1), value=1)
            moments[index] = moments[index] + inputs.T @ inputs
    return moments
