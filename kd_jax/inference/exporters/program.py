"""The program that an export contains, its metadata, and the interface of an export format."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from kd_jax import zoo
from kd_jax.data import Geometry
from kd_jax.data.intensity import quantize_intensities
from kd_jax.files import read_json, replace_path_atomically, write_json
from kd_jax.inference.classifier import compute_probabilities
from kd_jax.zoo.external.onnx_file import EXPORT_METADATA_KEYS
from kd_jax.zoo.serialization import serialize_geometry

INPUT_NAME, OUTPUT_NAME = "images", "probabilities"
SIDECAR_SUFFIX = ".json"
# The quantization schemes, as the metadata names them.
STATIC_SCHEME, WEIGHT_ONLY_SCHEME = "static", "weight_only"
_PILLOW_RESIZE_FUNCTIONS = {"crop": "PIL.ImageOps.fit", "pad": "PIL.ImageOps.pad", "stretch": "PIL.Image.Image.resize"}

# (serialized float program, [N, H, W, C] program inputs) -> the serialized int8 program.
type Quantizer = Callable[[bytes, np.ndarray], bytes]


class Exporter(Protocol):
    """The members of a format's module.

    Attributes:
        RECOGNIZERS: For each file of `write_program`, its suffix after `output_path`, and a function that returns
            whether an existing file is from an earlier export.
        QUANTIZERS: The function of each int8 scheme. It is empty if the format has none.
    """

    RECOGNIZERS: Mapping[str, Callable[[Path], bool]]
    QUANTIZERS: Mapping[str, Quantizer]

    def convert_function(self, function: Callable, image_spec: jax.ShapeDtypeStruct) -> bytes:
        """Returns the serialized program of `function`, which takes a batch of images like `image_spec`."""

    def run_program(self, serialized_program: bytes, inputs: np.ndarray) -> np.ndarray:
        """Returns the [N, num_classes] probabilities that the format's runtime computes from [N, H, W, C] `inputs`."""

    def write_program(self, serialized_program: bytes, metadata: dict[str, Any], output_path: Path) -> None:
        """Writes the program and its metadata atomically."""


def _describe_input(geometry: Geometry) -> dict[str, Any]:
    """Returns the steps of `data.read_image` that precede the program, in order."""
    preprocessing_steps = {
        "jpeg_draft_size": 2 * max(geometry.height, geometry.width),
        "exif_transpose": True,
        "alpha_background": "white",
        "color_mode": "L" if geometry.channels == 1 else "RGB",
        "resize_function": _PILLOW_RESIZE_FUNCTIONS[geometry.resize],
        "resize_filter": "bicubic",
        "antialias": True,
        "alignment": "center",
        "pad_value": 0,
        "layout": "NHWC",
        "dtype": "uint8",
    }
    if geometry.intensity_range is None:
        return preprocessing_steps
    min_intensity, max_intensity = geometry.intensity_range
    scaling_description = (
        f"Raw stored values, with each channel resized separately. The program clips them to "
        f"[{min_intensity}, {max_intensity}] and scales them. Convert a value v of an 8-bit image to "
        f"{min_intensity} + v * {max_intensity - min_intensity} / 255."
    )
    return preprocessing_steps | {
        "color_mode": "F",
        "pad_value": min_intensity,
        "dtype": "float32",
        "values": scaling_description,
    }


def create_metadata(model: zoo.Model) -> dict[str, Any]:
    """Returns the class names, and the description of the program's input."""
    geometry = model.preprocessing.geometry
    return {
        "classes": model.classes,
        "multi_label": model.multi_label,
        "geometry": serialize_geometry(geometry),
        "input": _describe_input(geometry),
    }


def compute_program_outputs(model: zoo.Model, inputs: jax.Array) -> jax.Array:
    """Maps [B, H, W, C] program inputs to [B, num_classes] probabilities. This is the function that is exported."""
    if intensity_range := model.preprocessing.geometry.intensity_range:
        inputs = quantize_intensities(inputs, intensity_range) / 255
    return compute_probabilities(model, inputs)


def convert_to_program_inputs(images: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Returns the program inputs that represent [N, H, W, C] uint8 `images`."""
    if geometry.intensity_range is None:
        return images
    min_intensity, max_intensity = geometry.intensity_range
    return (min_intensity + images / 255 * (max_intensity - min_intensity)).astype(np.float32)


def iterate_input_batches(inputs: np.ndarray, batch_size: int = 8) -> Iterator[np.ndarray]:
    """Yields consecutive batches of `inputs`. The last may be smaller."""
    return (inputs[start : start + batch_size] for start in range(0, len(inputs), batch_size))


def get_sidecar_path(output_path: Path) -> Path:
    """Returns the metadata file of an export whose format does not store the metadata."""
    return output_path.with_name(output_path.name + SIDECAR_SUFFIX)


def is_sidecar(path: Path) -> bool:
    """Returns whether the JSON file `path` is the metadata of an export."""
    return read_json(path).keys() >= EXPORT_METADATA_KEYS


def write_with_sidecar(serialized_program: bytes, metadata: dict[str, Any], output_path: Path) -> None:
    """Writes `serialized_program` to `output_path`, and `metadata` to OUTPUT.json."""
    with replace_path_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(serialized_program)
        write_json(get_sidecar_path(output_path), metadata)
