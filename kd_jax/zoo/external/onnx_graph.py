"""Static analysis of an ONNX graph: its embedding, and its FLOPs."""

import math
from typing import Any

from kd_jax.errors import import_extra

_PRODUCT_OPERATORS = ("Conv", "Gemm", "MatMul")
# The operators that may lie between a classification layer and the graph's output.
_OUTPUT_OPERATORS = {"Add", "Cast", "Flatten", "Identity", "LogSoftmax", "Reshape", "Sigmoid", "Softmax", "Squeeze"}
_OUTPUT_OPERATORS |= {"DequantizeLinear", "QuantizeLinear"}


def find_embedding_name(graph: Any, output_name: str) -> str | None:
    """Returns the input tensor of the linear layer that computes `output_name`, or None if another operator does."""
    producers = {tensor_name: node for node in graph.node if node.op_type != "Constant" for tensor_name in node.output}
    node = producers.get(output_name)
    while node is not None and node.op_type in _OUTPUT_OPERATORS:
        node = next((producers[tensor_name] for tensor_name in node.input if tensor_name in producers), None)
    is_linear_layer = node is not None and node.op_type in _PRODUCT_OPERATORS and node.input[0] in producers
    return node.input[0] if node is not None and is_linear_layer else None


def count_onnx_flops(serialized_model: bytes, input_name: str, input_shape: tuple[int, ...]) -> int:
    """Returns twice the multiplications in convolutions and matrix products for one image, or 0 if a shape is unknown.

    Args:
        serialized_model: The ONNX model.
        input_name: The name of its input.
        input_shape: The shape of a batch of one image. It is used for the input's dynamic axes.
    """
    onnx = import_extra("onnx", "onnx")
    model = onnx.load_model_from_string(serialized_model)
    dimensions = next(
        value_info for value_info in model.graph.input if value_info.name == input_name
    ).type.tensor_type.shape.dim
    for dimension, length in zip(dimensions, input_shape):
        dimension.dim_value = dimension.dim_value if dimension.dim_value > 0 else length
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        value_info.name: [dimension.dim_value for dimension in value_info.type.tensor_type.shape.dim]
        for value_info in (*graph.input, *graph.output, *graph.value_info)
    } | {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    multiplication_counts = []
    for node in (node for node in graph.node if node.op_type in _PRODUCT_OPERATORS):
        input_dims, weight_dims, output_dims = (
            shapes.get(tensor_name) or [0] for tensor_name in (*node.input[:2], node.output[0])
        )
        contracted_size = math.prod(weight_dims[1:]) if node.op_type == "Conv" else input_dims[-1]
        multiplication_counts.append(math.prod(output_dims) * contracted_size)
    return 2 * sum(multiplication_counts) // dimensions[0].dim_value if all(multiplication_counts) else 0
