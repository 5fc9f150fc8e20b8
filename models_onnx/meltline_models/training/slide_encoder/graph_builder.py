"""Assemble an ONNX graph from NumPy weights."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from meltline_core.types import Array

_OPSET_VERSION = 20
_IR_VERSION = 10
_MAX_WEIGHT_STEPS = 63
"""Without VNNI, a processor sums pairs of products in 16 bits, which eight-bit weights would saturate."""


class GraphBuilder:
    """The nodes and constants of one graph. Each method returns the names of the values that it adds."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | Array, **attributes: object) -> str:
        """Add a node with one output. An array among `inputs` becomes a constant."""
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *inputs: str | Array, **attributes: object
    ) -> list[str]:
        """Add a node with `output_count` outputs."""
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output_names = [f"{operator}_{len(self._nodes)}_{index}" for index in range(output_count)]
        node = helper.make_node(operator, input_names, output_names)
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        self._nodes.append(node)
        return output_names

    def add_reshape(self, values: str, *shape: int) -> str:
        """Add `values` in a new `shape`."""
        return self.add_node("Reshape", values, np.array(shape, np.int64))

    def add_half_precision_constant(self, values: Array) -> str:
        """Add a float constant that is stored as float16. ONNX Runtime converts it once, on loading."""
        return self.add_node("Cast", values.astype(np.float16), to=TensorProto.FLOAT)

    def add_quantised_linear(self, values: str, weight: Array, bias: Array) -> str:
        """Add `values @ weight.T + bias` in int8. All rows of `values` share one scale, which is found at run time."""
        weight_steps = np.maximum(np.abs(weight).max(axis=1) / _MAX_WEIGHT_STEPS, np.float32(1e-12))
        quantised_weight = np.rint(weight.T / weight_steps).astype(np.int8)
        quantised_values, step, zero_point = self.add_multi_output_node("DynamicQuantizeLinear", 3, values)
        products = self.add_node("MatMulInteger", quantised_values, quantised_weight, zero_point)
        products = self.add_node("Cast", products, to=TensorProto.FLOAT)
        products = self.add_node("Mul", products, self.add_node("Mul", step, weight_steps))
        return self.add_node("Add", products, bias)

    def build_model(self, inputs: list[onnx.ValueInfoProto], result: str, output: onnx.ValueInfoProto) -> bytes:
        """Return the content of an ONNX file whose only `output` is the value `result`."""
        nodes = [*self._nodes, helper.make_node("Identity", [result], [output.name])]
        graph = helper.make_graph(nodes, "encoder", inputs, [output], self._constants)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", _OPSET_VERSION)], ir_version=_IR_VERSION
        )
        onnx.checker.check_model(model)
        return bytes(model.SerializeToString())

    def _add_constant(self, values: Array) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(values, name))
        return name
