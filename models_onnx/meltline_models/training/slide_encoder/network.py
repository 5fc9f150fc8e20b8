"""Build the slide encoder's ONNX network from the weights of DINOv2-small, which have timm's parameter names.

The network takes one view at a time: its activations are quantised at run time, so in a batch each row would depend on
the others.
"""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, helper

from meltline_core.types import Array
from meltline_models.training.slide_encoder.graph_builder import GraphBuilder
from meltline_models.training.slide_encoder.whitening import PoseWhitening

VIEW_SIDE_PX = 168
_PATCH_SIDE_PX = 14
_GRID_SIDE = VIEW_SIDE_PX // _PATCH_SIDE_PX
_PATCH_COUNT = _GRID_SIDE**2
_TOKEN_COUNT = 1 + _PATCH_COUNT
_TOKEN_DIMENSIONS = 384
_HEAD_COUNT = 6
_HEAD_DIMENSIONS = _TOKEN_DIMENSIONS // _HEAD_COUNT
_POOLED_BLOCKS = (5, 8, 10)
"""Early blocks describe texture and colour, and late ones shape. The twelfth block adds nothing, and is omitted."""
NETWORK_DIMENSIONS = _TOKEN_DIMENSIONS * (len(_POOLED_BLOCKS) + 1)

_MEAN_LEVELS = 255 * np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
_LEVEL_DEVIATIONS = 255 * np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]
_NORM_EPSILON = 1e-6
_CENTRE_WEIGHT_SIGMA = 0.25
_CORNER_RADIUS = 0.53
"""This and `_CENTRE_WEIGHT_SIGMA` are fractions of the view's side."""
_REFERENCE_SPAN_PX = 128
_LOG_SPAN_GAIN = 0.5

type Weights = Mapping[str, Array]


def build_slide_network(weights: Weights, whitening: PoseWhitening | None) -> bytes:
    """Return the content of the ONNX file. Without `whitening`, its `embedding` is the raw pooled tokens.

    `weights["pos_embed"]` must be that of a model for `VIEW_SIDE_PX`.
    """
    graph = GraphBuilder()
    tokens = _add_patch_embedding(graph, weights)
    block_outputs = []
    for block_index in range(_POOLED_BLOCKS[-1] + 1):
        prefix = f"blocks.{block_index}."
        block = {name.removeprefix(prefix): values for name, values in weights.items() if name.startswith(prefix)}
        tokens = graph.add_node("Add", tokens, _add_attention(graph, tokens, block))
        tokens = graph.add_node("Add", tokens, _add_feed_forward(graph, tokens, block))
        if block_index in _POOLED_BLOCKS:
            block_outputs.append(_add_layer_norm(graph, tokens, np.ones(_TOKEN_DIMENSIONS, np.float32)))
    features = _add_pooling(graph, block_outputs)
    if whitening:
        features = graph.add_node("Add", _add_whitening(graph, features, whitening), _add_span_offset(graph))
    inputs = [
        helper.make_tensor_value_info("view", TensorProto.UINT8, [1, 3, VIEW_SIDE_PX, VIEW_SIDE_PX]),
        helper.make_tensor_value_info("log_span_px", TensorProto.FLOAT, [1, 2]),
    ]
    output = helper.make_tensor_value_info("embedding", TensorProto.FLOAT, [1, NETWORK_DIMENSIONS])
    return graph.build_model(inputs, features, output)


def _add_patch_embedding(graph: GraphBuilder, weights: Weights) -> str:
    """Add the class token followed by the patch tokens, with their position embeddings."""
    levels = graph.add_node("Sub", graph.add_node("Cast", "view", to=TensorProto.FLOAT), _MEAN_LEVELS)
    levels = graph.add_node("Div", levels, _LEVEL_DEVIATIONS)
    kernel = graph.add_half_precision_constant(weights["patch_embed.proj.weight"])
    patches = graph.add_node("Conv", levels, kernel, weights["patch_embed.proj.bias"], strides=[_PATCH_SIDE_PX] * 2)
    patches = graph.add_node("Transpose", graph.add_reshape(patches, _TOKEN_DIMENSIONS, _PATCH_COUNT), perm=[1, 0])
    tokens = graph.add_node("Concat", weights["cls_token"][0], patches, axis=0)
    return graph.add_node("Add", tokens, weights["pos_embed"][0])


def _add_layer_norm(graph: GraphBuilder, tokens: str, *scale_and_bias: Array) -> str:
    return graph.add_node("LayerNormalization", tokens, *scale_and_bias, epsilon=_NORM_EPSILON)


def _add_scaled_linear(graph: GraphBuilder, values: str, block: Weights, layer_name: str, output_scales: Array) -> str:
    """Add a linear layer whose outputs are multiplied by `output_scales`, which are folded into its weights."""
    weight = block[f"{layer_name}.weight"] * output_scales[:, None]
    return graph.add_quantised_linear(values, weight, block[f"{layer_name}.bias"] * output_scales)


def _add_attention(graph: GraphBuilder, tokens: str, block: Weights) -> str:
    normalised = _add_layer_norm(graph, tokens, block["norm1.weight"], block["norm1.bias"])
    qkv_scales = np.repeat(np.array([_HEAD_DIMENSIONS**-0.5, 1, 1], np.float32), _TOKEN_DIMENSIONS)
    qkv = _add_scaled_linear(graph, normalised, block, "attn.qkv", qkv_scales)
    qkv = graph.add_reshape(qkv, _TOKEN_COUNT, 3 * _HEAD_COUNT, _HEAD_DIMENSIONS)
    qkv = graph.add_node("Transpose", qkv, perm=[1, 0, 2])
    queries, keys, values = graph.add_multi_output_node("Split", 3, qkv, axis=0, num_outputs=3)
    logits = graph.add_node("MatMul", queries, graph.add_node("Transpose", keys, perm=[0, 2, 1]))
    heads = graph.add_node("MatMul", graph.add_node("Softmax", logits, axis=-1), values)
    merged = graph.add_reshape(graph.add_node("Transpose", heads, perm=[1, 0, 2]), _TOKEN_COUNT, _TOKEN_DIMENSIONS)
    return _add_scaled_linear(graph, merged, block, "attn.proj", block["ls1.gamma"])


def _add_feed_forward(graph: GraphBuilder, tokens: str, block: Weights) -> str:
    normalised = _add_layer_norm(graph, tokens, block["norm2.weight"], block["norm2.bias"])
    hidden = graph.add_quantised_linear(normalised, block["mlp.fc1.weight"], block["mlp.fc1.bias"])
    return _add_scaled_linear(graph, graph.add_node("Gelu", hidden), block, "mlp.fc2", block["ls2.gamma"])


def _add_pooling(graph: GraphBuilder, block_outputs: list[str]) -> str:
    """Add the weighted mean of each block's patch tokens, followed by the last block's class token."""
    split_sizes = np.array([1, _PATCH_COUNT], np.int64)
    splits = [graph.add_multi_output_node("Split", 2, tokens, split_sizes, axis=0) for tokens in block_outputs]
    last_class_token, last_patches = splits[-1]
    patch_weights = _add_patch_weights(graph, last_patches)
    means = [graph.add_node("MatMul", patch_weights, patches) for _, patches in splits]
    return graph.add_node("Concat", *means, last_class_token, axis=1)


def _add_patch_weights(graph: GraphBuilder, patches: str) -> str:
    """Add a row of weights that sum to 1, and favour the patches that are central and unlike the view's corners.

    These show the particle, rather than its background and its neighbours.
    """
    coordinates = (np.arange(_GRID_SIDE, dtype=np.float32) + 0.5) / _GRID_SIDE - 0.5
    radii = np.hypot(coordinates[:, None], coordinates).reshape(1, _PATCH_COUNT)
    is_corner = (radii > _CORNER_RADIUS).astype(np.float32)
    differences = graph.add_node("Sub", patches, graph.add_node("MatMul", is_corner / is_corner.sum(), patches))
    squared_distances = graph.add_node("ReduceSumSquare", differences, np.array([1], np.int64))
    squared_distances = graph.add_node("Add", graph.add_reshape(squared_distances, 1, -1), np.ones(1, np.float32))
    centre_weights = np.exp(-0.5 * (radii / _CENTRE_WEIGHT_SIGMA) ** 2)
    weights = graph.add_node("Mul", graph.add_node("Mul", squared_distances, squared_distances), centre_weights)
    return graph.add_node("Div", weights, graph.add_node("ReduceSum", weights))


def _add_whitening(graph: GraphBuilder, features: str, whitening: PoseWhitening) -> str:
    z_scores = graph.add_node("Div", graph.add_node("Sub", features, whitening.mean), whitening.deviation)
    directions = graph.add_half_precision_constant(whitening.directions)
    components = graph.add_node("Mul", graph.add_node("MatMul", z_scores, directions), whitening.attenuations)
    return graph.add_node("Sub", z_scores, graph.add_node("Gemm", components, directions, transB=1))


def _add_span_offset(graph: GraphBuilder) -> str:
    """Add the crop's log length for the first half of the columns, and its log breadth for the second half.

    The view hides a grain's size, which separates many taxa. Two columns among so many would have too little weight.
    """
    log_ratios = graph.add_node("Sub", "log_span_px", np.log(np.full(1, _REFERENCE_SPAN_PX, np.float32)))
    gains = np.repeat(_LOG_SPAN_GAIN * np.eye(2, dtype=np.float32), NETWORK_DIMENSIONS // 2, axis=1)
    return graph.add_node("MatMul", log_ratios, gains)
