"""An ONNX file as an external model."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax.data import Geometry
from kd_jax.errors import UserError, format_name_list, get_option, import_extra, validate_choice
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.zoo.external import onnx_graph
from kd_jax.zoo.external.host_runtime import HostRuntime
from kd_jax.zoo.model import Model
from kd_jax.zoo.onnx_session import create_onnx_session
from kd_jax.zoo.preprocessing import Preprocessing
from kd_jax.zoo.serialization import translate_load_errors
from kd_jax.zoo.source_metadata import DEFAULT_INPUT_SIZE, SourceMetadata

# Every export has had these metadata keys, and no other file that kd_jax writes has all of them.
EXPORT_METADATA_KEYS = frozenset({"classes", "multi_label", "geometry"})
_INPUT_DTYPES = {"FLOAT": np.float32, "FLOAT16": np.float16, "DOUBLE": np.float64, "UINT8": np.uint8}
_MAX_WEIGHT_BYTES = 2 * 10**9  # Protocol Buffers cannot serialize more than 2 GiB.


def _read_input(path: Path, graph: Any) -> tuple[str, type, list[int | None]]:
    """Returns the name, dtype and shape of the graph's image input. A dynamic axis has size None."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value_info for value_info in graph.input if value_info.name not in initializer_names]
    if len(inputs) != 1:
        input_names = format_name_list(value_info.name for value_info in inputs)
        raise UserError(f"{path} must have one input, a batch of images, got {len(inputs)} ({input_names}).")
    tensor_type = inputs[0].type.tensor_type
    shape = [dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor_type.shape.dim]
    if len(shape) != 4:
        raise UserError(f"The input of {path} must have 4 axes, as NCHW or NHWC, got the shape {shape}.")
    type_name = import_extra("onnx", "onnx").TensorProto.DataType.Name(tensor_type.elem_type)
    return inputs[0].name, get_option(f"input type of {path}:", type_name, _INPUT_DTYPES), shape


def _detect_layout(path: Path, shape: list[int | None]) -> str:
    layouts = [layout for layout in ("NCHW", "NHWC") if shape[layout.index("C")] in (1, 3)]
    if len(layouts) != 1:
        raise UserError(
            f"Cannot identify an axis of 1 or 3 channels in the input shape {shape} of {path}. "
            'Set "layout" to "NCHW" or "NHWC" in the metadata.'
        )
    return layouts[0]


def _choose_output_name(path: Path, graph: Any, requested_name: str | None) -> str:
    """Returns `requested_name` if it is set. Otherwise prefers "logits", and then the first output with two axes."""
    ranks = {value_info.name: len(value_info.type.tensor_type.shape.dim) for value_info in graph.output}
    if requested_name is not None:
        validate_choice(f"output of {path}:", requested_name, ranks)
        return requested_name
    return min(
        ranks, key=lambda output_name: (output_name != "logits", output_name == "embedding", ranks[output_name] != 2)
    )


def _create_export_preprocessing(geometry: Geometry) -> Preprocessing:
    """Returns the map from pixels in [0, 1] to the raw values that a kd_jax export takes."""
    min_intensity, max_intensity = geometry.intensity_range or (0, 255)
    return Preprocessing(
        geometry, (-min_intensity / (max_intensity - min_intensity),), (1 / (max_intensity - min_intensity),)
    )


def _run_session(
    session: Any, output_names: list[str], dtype: type, fixed_batch_size: int | None, x: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Returns the scores and any embedding of the batch `x`, which is split and padded to any `fixed_batch_size`."""
    x = (x.round().clip(0, 255) if dtype is np.uint8 else x).astype(dtype)
    batch_size = fixed_batch_size or len(x)
    batches = np.resize(x, (-(-len(x) // batch_size), batch_size, *x.shape[1:]))
    batch_outputs = [session.run(output_names, {session.get_inputs()[0].name: batch}) for batch in batches]
    scores, *embeddings = (np.concatenate(arrays)[: len(x)] for arrays in zip(*batch_outputs))
    # The input of the last linear layer is not an embedding if that layer is applied to each pixel or token.
    return scores, *(array for array in embeddings if array.size == len(x) * max(array.shape[1:], default=1))


def open_onnx_file(path: Path, metadata: SourceMetadata) -> Model:
    """Returns the model that ONNX Runtime computes from the file `path`.

    The embedding is the output named "embedding", or else the input of the last linear layer, or else the logits.

    Args:
        path: A graph with one NCHW or NHWC input, whose batch size may be fixed. A kd_jax export also provides its
            class names and preprocessing.
        metadata: Overrides for the preprocessing, the layout and the output.
    """
    onnx = import_extra("onnx", "onnx")
    with translate_load_errors(path, f"Cannot read the ONNX file {path}"):
        onnx_model = onnx.load(path, format="protobuf")
        graph = onnx_model.graph
        byte_count = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in graph.initializer)
        if byte_count > _MAX_WEIGHT_BYTES:
            raise UserError(f"{path} has {byte_count:,} bytes of weights, and the limit is {_MAX_WEIGHT_BYTES:,}.")
        input_name, input_dtype, input_shape = _read_input(path, graph)
        output_names = [_choose_output_name(path, graph, metadata.output)]
        graph_output_names = [value_info.name for value_info in graph.output]
        if "embedding" in graph_output_names:
            output_names.append("embedding")
        elif embedding_name := onnx_graph.find_embedding_name(graph, output_names[0]):
            output_names.append(embedding_name)
            if embedding_name not in graph_output_names:
                graph.output.add(name=embedding_name)
        serialized_model = onnx_model.SerializeToString()
        session = create_onnx_session(serialized_model)

        properties = {metadata_property.key: metadata_property.value for metadata_property in onnx_model.metadata_props}
        classes, multi_label = (), False
        if properties.keys() >= EXPORT_METADATA_KEYS:
            layout, classes = "NHWC", tuple(map(str, json.loads(properties["classes"])))  # type: ignore[assignment]
            multi_label = json.loads(properties["multi_label"])
            preprocessing = _create_export_preprocessing(Geometry(**json.loads(properties["geometry"])))
        else:
            layout = metadata.layout or _detect_layout(path, input_shape)
            height, width = (input_shape[layout.index(axis)] or DEFAULT_INPUT_SIZE for axis in "HW")
            geometry = Geometry(height, width, input_shape[layout.index("C")] or metadata.channels or 3)
            if input_dtype is np.uint8:
                preprocessing = _create_export_preprocessing(geometry)
            else:
                preprocessing = Preprocessing(geometry, *metadata.choose_normalization(str(path), geometry.channels))

    preprocessing = metadata.update_preprocessing(preprocessing)
    runtime = HostRuntime(
        str(path),
        functools.partial(_run_session, session, output_names, input_dtype, input_shape[0]),
        preprocessing.input_shape,
        layout=layout,
        content_hash=compute_fingerprint(np.frombuffer(serialized_model, np.uint8), output_names),
        multi_label=multi_label if metadata.multi_label is None else metadata.multi_label,
        byte_count=byte_count,
        flop_counter=functools.partial(onnx_graph.count_onnx_flops, serialized_model, input_name),
    )
    return runtime.create_model(preprocessing, classes)
