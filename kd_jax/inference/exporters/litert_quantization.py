"""The int8 schemes for LiteRT flatbuffers, through ai-edge-quantizer."""

import contextlib
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer.qtyping import TFLOperationName
from ai_edge_quantizer.quantizer import Quantizer

from kd_jax.inference.exporters import program, weight_rounding

SIGNATURE_NAME = "serving_default"
_LAYER_OPERATIONS = (TFLOperationName.CONV_2D, TFLOperationName.FULLY_CONNECTED, TFLOperationName.BATCH_MATMUL)
# Not the final softmax or sigmoid, whose probabilities would have only 256 levels, and not the preprocessing.
_STATIC_OPERATIONS = (*_LAYER_OPERATIONS, "ADD", "DEPTHWISE_CONV_2D", "HARD_SWISH", "MAX_POOL_2D", "MEAN", "PAD")


def _apply_recipe(quantizer: Quantizer, calibration_inputs: np.ndarray | None = None) -> bytes:
    """Returns the quantized flatbuffer, and discards the library's progress bars and Python warnings."""
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        activation_ranges = None
        if calibration_inputs is not None:
            samples = [{program.INPUT_NAME: image[None]} for image in calibration_inputs]
            activation_ranges = quantizer.calibrate({SIGNATURE_NAME: samples}, num_threads=1)
        return bytes(quantizer.quantize(activation_ranges, enable_progress_report=False).quantized_model)


def quantize_statically(serialized_program: bytes, inputs: np.ndarray) -> bytes:
    """Returns the program with per-channel int8 weights, and int8 activations whose ranges are measured on `inputs`."""
    quantizer = Quantizer(bytearray(serialized_program))
    for operation in _STATIC_OPERATIONS:
        quantizer.add_static_config(".*", TFLOperationName(operation), activation_num_bits=8, weight_num_bits=8)
    return _apply_recipe(quantizer, inputs)


class _Layer(NamedTuple):
    """A convolution or a matrix product with constant weights.

    Attributes:
        input_index: The index of its input tensor.
        output_name: The name of its output tensor, by which the quantizer selects operations.
        kernel: A writable [O, I] or [O, H, W, I] view of its weights in the flatbuffer.
    """

    input_index: int
    output_name: str
    kernel: np.ndarray


def _find_layers(flatbuffer: bytearray) -> Iterator[_Layer]:
    """Yields the layers whose weights no other operation reads."""
    model, operator_codes = schema.Model.GetRootAs(flatbuffer), schema.BuiltinOperator
    graph = model.Subgraphs(0)
    operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]
    use_counts = Counter(index for operator in operators for index in operator.InputsAsNumpy().tolist())
    for operator in operators:
        operator_code = model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()
        if (
            operator_code not in (operator_codes.CONV_2D, operator_codes.FULLY_CONNECTED, operator_codes.BATCH_MATMUL)
            or use_counts[operator.Inputs(1)] > 1
        ):
            continue
        tensor = graph.Tensors(operator.Inputs(1))
        if (buffer := model.Buffers(tensor.Buffer())).DataLength() and tensor.ShapeLength() in (2, 4):
            kernel = buffer.DataAsNumpy().view(np.float32).reshape(tensor.ShapeAsNumpy())
            output_name = graph.Tensors(operator.Outputs(0)).Name().decode()
            yield _Layer(
                operator.Inputs(0), output_name, kernel.T if operator_code == operator_codes.BATCH_MATMUL else kernel
            )


def quantize_weights(serialized_program: bytes, inputs: np.ndarray) -> bytes:
    """Returns the program with per-channel int8 weights and float32 arithmetic.

    Each layer's rounding minimizes its output error on `inputs`. Depthwise and first layers stay in float32.
    """
    flatbuffer = bytearray(serialized_program)
    layers = [
        layer for layer in _find_layers(flatbuffer) if not weight_rounding.is_sensitive_kernel(layer.kernel.shape)
    ]
    accumulators = [weight_rounding.InputMoments(layer.kernel.shape) for layer in layers]
    interpreter = Interpreter(
        model_content=serialized_program,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for batch in program.iterate_input_batches(inputs):
        activations = []
        for image in batch:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image[None])
            interpreter.invoke()
            activations.append([interpreter.get_tensor(layer.input_index) for layer in layers])
        for accumulator, layer_inputs in zip(accumulators, zip(*activations)):
            accumulator.add_batch(np.concatenate(layer_inputs))
    # The quantizer rounds to the nearest level, so it keeps weights that are already multiples of its scales.
    for layer, accumulator in zip(layers, accumulators):
        layer.kernel[...] = np.multiply(*weight_rounding.round_kernel(layer.kernel, accumulator.moments))
    quantizer = Quantizer(flatbuffer)
    name_pattern = f"^({'|'.join(re.escape(layer.output_name) for layer in layers)});?$"
    for operation in _LAYER_OPERATIONS:
        quantizer.add_weight_only_config(name_pattern, operation, num_bits=8)
    return _apply_recipe(quantizer)
