"""Replace the quantised operators that CUDA lacks by float ones, so that no node of a network falls back to the CPU."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from meltline_core.types import Array

_FLOAT_OPERATOR_BY_INTEGER_OPERATOR = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def replace_integer_operators(model: onnx.ModelProto) -> None:
    """Dequantise the constants of `model`, and make its dynamically quantised products float, in place."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type in _FLOAT_OPERATOR_BY_INTEGER_OPERATOR]
    dynamic_inputs = {node.output[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"}
    can_replace_products = all(node.input[0] in dynamic_inputs and node.input[1] in constants for node in products)
    nodes = []
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and constants.keys() >= set(node.input):
            values = _dequantise_constant(node, *(numpy_helper.to_array(constants[name]) for name in node.input))
            nodes.append(_build_constant(node.output[0], values))
        elif node.op_type == "DynamicQuantizeLinear" and products and can_replace_products:
            nodes.append(helper.make_node("Identity", [node.input[0]], [node.output[0]]))
            nodes.append(_build_constant(node.output[1], np.ones(())))
        elif node.op_type in _FLOAT_OPERATOR_BY_INTEGER_OPERATOR and can_replace_products:
            weights = numpy_helper.to_array(constants[node.input[1]]).astype(np.float32)
            if len(node.input) > 3:
                weights -= numpy_helper.to_array(constants[node.input[3]])
            weights_name = f"{node.output[0]}_weights"
            nodes.append(_build_constant(weights_name, weights))
            operator = _FLOAT_OPERATOR_BY_INTEGER_OPERATOR[node.op_type]
            nodes.append(helper.make_node(operator, [node.input[0], weights_name], [node.output[0]]))
            nodes[-1].attribute.extend(node.attribute)
        else:
            nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))


def _dequantise_constant(node: onnx.NodeProto, values: Array, scales: Array, zero_points: Array | int = 0) -> Array:
    shape = [1] * values.ndim
    if scales.size > 1:
        shape[next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)] = -1
    return np.asarray((values.astype(np.float32) - np.reshape(zero_points, shape)) * scales.reshape(shape))


def _build_constant(name: str, values: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values.astype(np.float32)))
