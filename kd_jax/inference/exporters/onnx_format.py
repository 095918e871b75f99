"""Export to ONNX, through jax2onnx."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

from kd_jax.errors import import_extra
from kd_jax.files import replace_path_atomically
from kd_jax.inference.exporters import onnx_quantization, program
from kd_jax.inference.exporters.onnx_optimization import optimize_model
from kd_jax.zoo.external.onnx_file import EXPORT_METADATA_KEYS
from kd_jax.zoo.onnx_session import create_onnx_session


def convert_function(function: Callable, image_spec: jax.ShapeDtypeStruct) -> bytes:
    """Returns a graph of standard operators with a dynamic batch size."""
    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    batch_spec = jax.ShapeDtypeStruct(("batch", *image_spec.shape), image_spec.dtype)
    model = import_extra("jax2onnx", "onnx").to_onnx(
        function, [batch_spec], input_names=[program.INPUT_NAME], output_names=[program.OUTPUT_NAME]
    )
    return optimize_model(model).SerializeToString()


def run_program(serialized_program: bytes, inputs: np.ndarray) -> np.ndarray:
    """Runs the graph with ONNX Runtime."""
    session, batches = create_onnx_session(serialized_program), program.iterate_input_batches(inputs)
    return np.concatenate([session.run(None, {program.INPUT_NAME: batch})[0] for batch in batches])


def write_program(serialized_program: bytes, metadata: dict[str, Any], output_path: Path) -> None:
    """Writes the graph, with each entry of `metadata` as a JSON string."""
    model = onnx.load_model_from_string(serialized_program)
    onnx.helper.set_model_props(
        model, {key: json.dumps(metadata_value, ensure_ascii=False) for key, metadata_value in metadata.items()}
    )
    with replace_path_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def _is_export(path: Path) -> bool:
    model = onnx.load_model_from_string(path.read_bytes())
    return {metadata_property.key for metadata_property in model.metadata_props} >= EXPORT_METADATA_KEYS


RECOGNIZERS = {"": _is_export}
QUANTIZERS = {
    program.STATIC_SCHEME: onnx_quantization.quantize_statically,
    program.WEIGHT_ONLY_SCHEME: onnx_quantization.quantize_weights,
}
