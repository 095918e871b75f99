"""The int8 schemes for ONNX graphs from `optimize_model`."""

import contextlib
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from kd_jax.inference.exporters import program, weight_rounding
from kd_jax.inference.exporters.onnx_optimization import remove_unused_entries
from kd_jax.zoo.onnx_session import create_onnx_session

_LAYER_OPERATORS = ("Conv", "Gemm", "MatMul")


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, inputs: np.ndarray) -> None:
        self._feeds = ({program.INPUT_NAME: batch} for batch in program.iterate_input_batches(inputs))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


@contextlib.contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppresses the warnings that ONNX Runtime's quantizer logs to the root logger."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)


def quantize_statically(serialized_program: bytes, inputs: np.ndarray) -> bytes:
    """Returns the graph with per-channel int8 weights, and uint8 activations whose ranges are measured on `inputs`."""
    with tempfile.TemporaryDirectory(prefix="kd_jax-export-") as directory, _suppress_warnings():
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        float_path.write_bytes(serialized_program)
        quantization.quantize_static(
            float_path,
            int8_path,
            _CalibrationReader(inputs),
            op_types_to_quantize=[*_LAYER_OPERATORS, "Add", "Clip", "MaxPool", "Relu"],
            per_channel=True,
            reduce_range=True,  # The kernels of x86 CPUs without VNNI overflow with 8-bit weights.
            activation_type=quantization.QuantType.QUInt8,
        )
        model = onnx.load(int8_path)
    remove_unused_entries(model)
    return model.SerializeToString()


class _Layer(NamedTuple):
    """A convolution or a matrix product with constant weights.

    Attributes:
        input_name: The name of its input tensor.
        tensor: The initializer that holds its weights.
        axes: The permutation from the initializer's axes to [O, I] or [O, H, W, I].
    """

    input_name: str
    tensor: onnx.TensorProto
    axes: tuple[int, ...]

    @property
    def kernel(self) -> np.ndarray:
        """The [O, I] or [O, H, W, I] weights."""
        return numpy_helper.to_array(self.tensor).transpose(self.axes)


def _find_layers(graph: onnx.GraphProto) -> Iterator[_Layer]:
    """Yields the layers whose float32 weights no other node reads."""
    use_counts = Counter(tensor_name for node in graph.node for tensor_name in node.input)
    tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    for node in (node for node in graph.node if node.op_type in _LAYER_OPERATORS):
        tensor = tensors.get(node.input[1])
        if tensor is None or use_counts[tensor.name] > 1 or len(tensor.dims) != (4 if node.op_type == "Conv" else 2):
            continue
        is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        axes = (0, 2, 3, 1) if node.op_type == "Conv" else (0, 1) if is_transposed else (1, 0)
        yield _Layer(node.input[0], tensor, axes)


def _measure_input_moments(
    serialized_program: bytes, layers: list[_Layer], inputs: np.ndarray
) -> list[np.ndarray | None]:
    """Returns the input moments of each layer, from a run of the float graph on `inputs`."""
    model, tensor_names = (
        onnx.load_model_from_string(serialized_program),
        sorted({layer.input_name for layer in layers}),
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=tensor_name) for tensor_name in tensor_names)
    session = create_onnx_session(model.SerializeToString())
    accumulators = [weight_rounding.InputMoments(layer.kernel.shape) for layer in layers]
    for batch in program.iterate_input_batches(inputs):
        activations = dict(zip(tensor_names, session.run(tensor_names, {program.INPUT_NAME: batch})))
        for layer, accumulator in zip(layers, accumulators):
            activation = activations[layer.input_name]
            accumulator.add_batch(activation.transpose(layer.axes) if len(layer.axes) == 4 else activation)
    return [accumulator.moments for accumulator in accumulators]


def _replace_weights(graph: onnx.GraphProto, layer: _Layer, stored_kernel: np.ndarray, *scales: np.ndarray) -> None:
    """Stores the arrays, which have the axes of `layer.kernel`, and adds the nodes that multiply them in float32.

    Runtimes fold Cast and Mul nodes when they load a graph, whereas DequantizeLinear would run in every call.
    """
    kernel_name, inverse_axes = layer.tensor.name, np.argsort(layer.axes).tolist()
    layer.tensor.CopyFrom(numpy_helper.from_array(stored_kernel.transpose(inverse_axes), f"{kernel_name}_stored"))
    output_names = [*(f"{kernel_name}_{index}" for index in range(len(scales))), kernel_name]
    graph.node.insert(0, helper.make_node("Cast", [layer.tensor.name], output_names[:1], to=onnx.TensorProto.FLOAT))
    for index, scale in enumerate(scales):
        scale_name = f"{kernel_name}_scale{index}"
        graph.initializer.append(numpy_helper.from_array(scale.transpose(inverse_axes), scale_name))
        graph.node.insert(
            index + 1, helper.make_node("Mul", [output_names[index], scale_name], [output_names[index + 1]])
        )


def quantize_weights(serialized_program: bytes, inputs: np.ndarray) -> bytes:
    """Returns the graph with int8 weights and float32 arithmetic.

    Each layer has one scale per output channel and one per input channel, and its rounding minimizes its output error
    on `inputs`. Depthwise and first layers, which are small and sensitive, are stored in float16.
    """
    model = onnx.load_model_from_string(serialized_program)
    int8_layers = []
    for layer in list(_find_layers(model.graph)):
        if weight_rounding.is_sensitive_kernel(layer.kernel.shape):
            _replace_weights(model.graph, layer, layer.kernel.astype(np.float16))
        else:
            int8_layers.append(layer)
    moments_by_layer = _measure_input_moments(serialized_program, int8_layers, inputs) if int8_layers else []
    for layer, moments in zip(int8_layers, moments_by_layer):
        kernel = layer.kernel
        input_scales = weight_rounding.choose_input_scales(kernel)
        column_scales = np.broadcast_to(input_scales, (1, *kernel.shape[1:])).ravel()
        scaled_moments = None if moments is None else moments * np.outer(column_scales, column_scales)
        levels, output_scales = weight_rounding.round_kernel(kernel / input_scales, scaled_moments)
        _replace_weights(model.graph, layer, levels, output_scales, input_scales)
    return model.SerializeToString()
