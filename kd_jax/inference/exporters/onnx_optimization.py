"""Simplifying the graph that jax2onnx emits, so that runtimes can fuse its layers and quantizers can find them."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kd_jax.zoo.onnx_session import create_onnx_session


def _read_scalars(graph: onnx.GraphProto) -> dict[str, float]:
    """Returns the value of each float32 initializer that has one element."""
    return {
        tensor.name: numpy_helper.to_array(tensor).item()
        for tensor in graph.initializer
        if np.prod(tensor.dims) == 1 and tensor.data_type == onnx.TensorProto.FLOAT
    }


def _remove_zero_biases(graph: onnx.GraphProto) -> None:
    """Removes the scalar bias of 0 from Gemm nodes, since ONNX Runtime's quantizer requires one bias per channel."""
    scalars = _read_scalars(graph)
    for node in graph.node:
        if node.op_type == "Gemm" and len(node.input) == 3 and scalars.get(node.input[2]) == 0:
            del node.input[2]


def _replace_activations(graph: onnx.GraphProto) -> None:
    """Rewrites Max(x, 0) as Relu(x), and Min(Max(x, low), high) as Clip(x, low, high), for float32 scalar bounds."""
    scalars = _read_scalars(graph)
    use_counts = Counter(tensor_name for node in graph.node for tensor_name in node.input)
    lower_bound_nodes = {}
    for node in list(graph.node):
        if node.op_type not in ("Max", "Min") or sorted(tensor_name in scalars for tensor_name in node.input) != [
            False,
            True,
        ]:
            continue
        operand, bound_name = sorted(node.input, key=scalars.__contains__)
        if node.op_type == "Max":
            lower_bound_nodes[node.output[0]] = node, operand, scalars[bound_name]
            if scalars[bound_name] == 0:
                node.CopyFrom(helper.make_node("Relu", [operand], list(node.output), node.name))
        elif operand in lower_bound_nodes and use_counts[operand] == 1:
            lower_bound_node, operand, lower_bound = lower_bound_nodes[operand]
            bounds = {f"{node.output[0]}_low": lower_bound, f"{node.output[0]}_high": scalars[bound_name]}
            graph.initializer.extend(
                numpy_helper.from_array(np.array(bound, np.float32), tensor_name)
                for tensor_name, bound in bounds.items()
            )
            node.CopyFrom(helper.make_node("Clip", [operand, *bounds], list(node.output), node.name))
            graph.node.remove(lower_bound_node)


def optimize_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns an equivalent model of standard operators, with constants, transposes and BatchNorm folded."""
    del model.graph.value_info[:]  # jax2onnx leaves channels-last shapes on tensors that it has transposed.
    with tempfile.TemporaryDirectory(prefix="kd_jax-export-") as directory:
        path = Path(directory, "model.onnx")
        create_onnx_session(model.SerializeToString(), optimized_path=path)
        model = onnx.load(path)
    _replace_activations(model.graph)
    _remove_zero_biases(model.graph)
    remove_unused_entries(model)
    return model


def remove_unused_entries(model: onnx.ModelProto) -> None:
    """Removes the inferred shapes, the unused initializers and the unused operator sets of `model`."""
    graph = model.graph
    del graph.value_info[:]
    if any(attribute.type == onnx.AttributeProto.GRAPH for node in graph.node for attribute in node.attribute):
        return  # A subgraph, such as a loop body, may use any initializer or operator set.
    used_names, used_domains = (
        {tensor_name for node in graph.node for tensor_name in node.input},
        {node.domain for node in graph.node},
    )
    for repeated_field, is_used in (
        (graph.initializer, lambda tensor: tensor.name in used_names),
        (model.opset_import, lambda opset: opset.domain in used_domains),
    ):
        for index in reversed(range(len(repeated_field))):
            if not is_used(repeated_field[index]):
                del repeated_field[index]
