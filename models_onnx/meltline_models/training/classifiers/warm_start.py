"""Initialise a student from its parent's ONNX file, so that a cascade can be fine-tuned without PyTorch weights.

A student is one of the two networks of the architecture "fast". The parent is the model that is fine-tuned.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from meltline_core.errors import ModelError
from meltline_models.training.classifiers.student_networks import StudentNetwork

_LINEAR_LAYER_COUNT = 3
_BATCH_NORM_EPSILON = 1e-5


class _LayerWeights(NamedTuple):
    weight: Tensor
    bias: Tensor


@torch.no_grad()
def load_student_from_onnx(
    student: StudentNetwork, onnx_path: Path, parent_class_indices: Sequence[int | None], views: Tensor
) -> None:
    """Set the weights of `student` so that its outputs equal those of the ONNX file.

    `parent_class_indices` has each class's index in the parent, or None for a new class. `views` are a sample of the
    new training images, for the batch normalisation statistics.
    """
    layers = _read_layer_weights(onnx_path)
    convolution_layers = layers[:-_LINEAR_LAYER_COUNT]
    convolutions = [module for module in student.picture if isinstance(module, nn.Conv2d)]
    batch_norms = [module for module in student.picture if isinstance(module, nn.BatchNorm2d)]
    if [layer.weight.shape for layer in convolution_layers] != [module.weight.shape for module in convolutions]:
        raise ModelError(f"{onnx_path} does not contain the fast network, and cannot be fine-tuned")
    for convolution, batch_norm, layer in zip(convolutions, batch_norms, convolution_layers, strict=True):
        convolution.weight.copy_(layer.weight)
        batch_norm.reset_parameters()
        batch_norm.bias.copy_(layer.bias)

    hooks = [batch_norm.register_forward_pre_hook(_set_batch_norm_statistics) for batch_norm in batch_norms]
    student.eval().extract_image_features(views)
    for hook in hooks:
        hook.remove()

    size_layer, fusion_layer, output_layer = layers[-_LINEAR_LAYER_COUNT:]
    _load_linear_layer(student.size[0], size_layer)
    _load_linear_layer(student.join[0], fusion_layer)
    for class_index, parent_index in enumerate(parent_class_indices):
        student.logits.weight[class_index] = 0 if parent_index is None else output_layer.weight[parent_index]
        student.logits.bias[class_index] = 0 if parent_index is None else output_layer.bias[parent_index]


def _load_linear_layer(linear: nn.Module, layer: _LayerWeights) -> None:
    """Copy `layer` into a linear module that may be larger. Inputs that the parent lacked get zero weights."""
    assert isinstance(linear, nn.Linear)
    output_count, input_count = layer.weight.shape
    linear.weight[:output_count] = 0
    linear.weight[:output_count, :input_count] = layer.weight
    linear.bias[:output_count] = layer.bias


def _set_batch_norm_statistics(batch_norm: nn.Module, inputs: tuple[Tensor]) -> None:
    """Adopt the statistics of `inputs`, with a scale and bias that cancel them, so training starts without a jump."""
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
    state = batch_norm.state_dict()
    state["running_mean"].copy_(mean)
    state["running_var"].copy_(variance)
    state["weight"].copy_((variance + _BATCH_NORM_EPSILON).sqrt())
    state["bias"].add_(mean)


def _read_layer_weights(onnx_path: Path) -> list[_LayerWeights]:
    """Return the dequantised weights of the convolutions, followed by those of the linear layers."""
    graph = onnx.load(onnx_path).graph
    tensors = {
        initialiser.name: torch.tensor(numpy_helper.to_array(initialiser)).float() for initialiser in graph.initializer
    }
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
        elif node.op_type == "DequantizeLinear" and node.input[0] in tensors:
            quantised, scale, zero_point = (tensors[name] for name in node.input)
            per_channel_shape = (-1, *[1] * (quantised.ndim - 1))
            offsets = quantised - zero_point.reshape(per_channel_shape)
            tensors[node.output[0]] = offsets * scale.reshape(per_channel_shape)
    nodes = [node for op_type in ("Conv", "Gemm") for node in graph.node if node.op_type == op_type]
    return [_LayerWeights(tensors[node.input[1]], tensors[node.input[2]]) for node in nodes]
