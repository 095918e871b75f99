"""Export to LiteRT (formerly TensorFlow Lite), through the StableHLO converter of Google's litert-converter."""

import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kd_jax.errors import UserError
from kd_jax.inference.exporters import litert_quantization, program

_FILE_IDENTIFIER = b"TFL3"


def convert_function(function: Callable, image_spec: jax.ShapeDtypeStruct) -> bytes:
    """Returns a flatbuffer with a batch size of 1, and one signature."""
    try:
        from litert_converter.mlir import ir, passmanager
        from litert_converter.mlir._mlir_libs import converter_api_ext as converter
    except ImportError as error:
        # No extra can list litert-converter, because it pins a typing-extensions version that is too old for chex.
        raise UserError(
            f"Cannot import litert_converter ({error}): run `pip install --no-deps litert-converter`."
        ) from error

    batch_spec = jax.ShapeDtypeStruct((1, *image_spec.shape), image_spec.dtype)
    stablehlo_text = jax.export.export(jax.jit(function), platforms=("cpu",))(batch_spec).mlir_module()
    with ir.Context() as context:
        converter.prepare_mlir_context(context)
        module = ir.Module.parse(stablehlo_text)
        converter.set_signature(
            module.operation,
            signature_name=litert_quantization.SIGNATURE_NAME,
            input_names=[program.INPUT_NAME],
            output_names=[program.OUTPUT_NAME],
        )
        converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), converter.ConvertToTFLConfig())
        return converter.export_flatbuffer_to_bytes(module.operation)


def run_program(serialized_program: bytes, inputs: np.ndarray) -> np.ndarray:
    """Runs the flatbuffer with LiteRT's interpreter, on one image at a time."""
    run_signature = Interpreter(
        model_content=serialized_program, num_threads=os.process_cpu_count()
    ).get_signature_runner()
    return np.concatenate([run_signature(**{program.INPUT_NAME: image[None]})[program.OUTPUT_NAME] for image in inputs])


def _is_export(path: Path) -> bool:
    return program.is_sidecar(program.get_sidecar_path(path)) and path.read_bytes()[4:8] == _FILE_IDENTIFIER


write_program = program.write_with_sidecar
RECOGNIZERS = {"": _is_export, program.SIDECAR_SUFFIX: program.is_sidecar}
QUANTIZERS = {
    program.STATIC_SCHEME: litert_quantization.quantize_statically,
    program.WEIGHT_ONLY_SCHEME: litert_quantization.quantize_weights,
}
