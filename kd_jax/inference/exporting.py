"""Exporting a classifier: conversion, quantization, and comparison with the JAX model in the format's runtime."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import flax.linen as nn
import jax
import numpy as np

from kd_jax import data, metrics, parallel, runtime, zoo
from kd_jax.errors import UserError, import_extra, validate_choice
from kd_jax.inference.calibration import load_calibration_images
from kd_jax.inference.classifier import compute_probabilities
from kd_jax.inference.exporters import program
from kd_jax.inference.inputs import ImageSources
from kd_jax.zoo.serialization import find_model_directory, translate_load_errors

logger = logging.getLogger(__name__)

_FORMATS = ("onnx", "stablehlo", "litert")
# The values of `quantize`, with the schemes that each tries in order. The static scheme has faster inference.
_SCHEMES = {
    "int8": (program.STATIC_SCHEME, program.WEIGHT_ONLY_SCHEME),
    "int8_static": (program.STATIC_SCHEME,),
    "int8_weight_only": (program.WEIGHT_ONLY_SCHEME,),
}
_MAX_PROBABILITY_ERROR = 1e-3
# Relative logit errors. Below `_TARGET_LOGIT_ERROR`, a faster scheme is preferred to a more accurate one.
_TARGET_LOGIT_ERROR, _WARNING_LOGIT_ERROR, _MAX_LOGIT_ERROR = 0.05, 0.1, 0.3


def _check_replaceable(path: Path, is_export: Callable[[Path], bool], export_format: str) -> None:
    try:
        is_replaceable = not os.path.lexists(path) or (path.is_file() and is_export(path))
    except Exception:  # The parsers raise exceptions of many types on a file of another format.
        is_replaceable = False
    if not is_replaceable:
        raise UserError(
            f"{path} exists and is not an earlier {export_format} export. Choose another --output, or delete it."
        )


def _create_test_images(geometry: data.Geometry) -> np.ndarray:
    """Returns four uint8 images of noise, from coarse to fine."""
    rng = np.random.default_rng(0)
    grids = (rng.integers(256, size=(length, length, geometry.channels), dtype=np.uint8) for length in (2, 5, 12, 64))
    return np.stack([data.read_image(grid, geometry) for grid in grids])


def _run_both_programs(
    exporter: program.Exporter, serialized_program: bytes, model: zoo.Model, images: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the probabilities of the uint8 `images` from the exported program, and from JAX as in `predict`."""
    inputs = program.convert_to_program_inputs(images, model.preprocessing.geometry)
    return exporter.run_program(serialized_program, inputs), zoo.map_model_batches(compute_probabilities, model, images)


def _convert_model(exporter: program.Exporter, model: zoo.Model) -> tuple[bytes, float]:
    """Returns the float program, and the largest difference between its probabilities and the model's."""
    geometry = model.preprocessing.geometry
    images = _create_test_images(geometry)
    image_spec = jax.ShapeDtypeStruct(geometry.shape, program.convert_to_program_inputs(images, geometry).dtype)
    with parallel.disable_cpu_kernels():
        serialized_program = exporter.convert_function(lambda x: program.compute_program_outputs(model, x), image_spec)
    probability_error = float(
        np.abs(np.subtract(*_run_both_programs(exporter, serialized_program, model, images))).max()
    )
    if not probability_error <= _MAX_PROBABILITY_ERROR:
        raise UserError(
            f"The export was not written: its probabilities differ from the JAX model's by {probability_error:.2g}, "
            f"and the limit is {_MAX_PROBABILITY_ERROR}. Try another --format."
        )
    return serialized_program, probability_error


def _quantize_program(
    exporter: program.Exporter, float_content: bytes, model: zoo.Model, images: np.ndarray, schemes: Sequence[str]
) -> tuple[bytes, dict[str, Any]]:
    """Returns the program of the first scheme that reaches the target error, or else of the most accurate one.

    Args:
        exporter: The format.
        float_content: The float program.
        model: The classifier.
        images: [N, H, W, C] uint8 images. One half calibrates each scheme, and the other half measures its error.
        schemes: Keys of `exporter.QUANTIZERS`.

    Returns:
        The int8 program, and the metadata entry "quantization".
    """
    calibration_images, held_out_images = np.array_split(images, 2)
    calibration_inputs = program.convert_to_program_inputs(calibration_images, model.preprocessing.geometry)
    candidates = []
    for scheme in schemes:
        int8_content = exporter.QUANTIZERS[scheme](float_content, calibration_inputs)
        probabilities = _run_both_programs(exporter, int8_content, model, held_out_images)
        logit_error = float(np.nan_to_num(metrics.relative_logit_error(*probabilities, model.multi_label), nan=np.inf))
        agreement = metrics.prediction_agreement(*probabilities, model.multi_label)
        logger.info(
            "int8, %s: relative logit error %.3f, %.1f%% of predictions unchanged", scheme, logit_error, 100 * agreement
        )
        summary = {
            "scheme": scheme,
            "logit_error": logit_error,
            "agreement": agreement,
            "image_count": len(held_out_images),
        }
        candidates.append((logit_error, int8_content, summary))
        if logit_error <= _TARGET_LOGIT_ERROR:
            break
    logit_error, int8_content, summary = min(candidates, key=lambda candidate: candidate[0])
    if logit_error > _MAX_LOGIT_ERROR:
        raise UserError(
            f"The export was not written: the best int8 scheme has a relative logit error of {logit_error:.2g}, "
            f"and the limit is {_MAX_LOGIT_ERROR}. "
            "Export with another --quantize or none, or add images to --calibration."
        )
    if logit_error > _WARNING_LOGIT_ERROR:
        logger.warning(
            "WARNING: A relative logit error of %.2f may reduce accuracy by over one percentage point.", logit_error
        )
    return int8_content, summary


def export(
    model: str | Path,
    output: str | Path,
    format: str = "onnx",
    *,
    module: nn.Module | None = None,
    quantize: str | None = None,
    calibration: ImageSources | None = None,
) -> dict[str, Any]:
    """Writes a program that maps [batch, H, W, C] images to [batch, classes] probabilities.

    The images are uint8. If the model has an intensity range, they are instead the raw stored values as float32, and
    the program scales them as `predict` does. The program includes the model's central crop and normalization. It is
    written only after its runtime has reproduced the JAX model's outputs.

    Its metadata has "classes", "multi_label", "geometry" (the input size, resize rule and intensity range), "input"
    (the Pillow operations that convert an image file to the program's input) and, if it is quantized, "quantization".
    ONNX stores each as a JSON string; the other formats store them in OUTPUT.json.

    Args:
        model: A classifier's model directory or run directory.
        output: The file to write. An existing file is replaced only if it is an export in the same format.
        format: "onnx", "stablehlo" or "litert". A LiteRT program has a batch size of 1.
        module: The user's network, if the model has one.
        quantize: "int8", for ONNX and LiteRT. Activations are quantized too if the logit error is at most 0.05.
            "int8_static" always quantizes them, and "int8_weight_only" never does.
        calibration: At least 16 sample images for `quantize`, as `predict` takes them. They need no labels. By default
            they are the images that the run stored.

    Returns:
        "byte_count"; "probability_error", the float program's largest difference from the JAX model; and with
        `quantize`, the chosen "scheme", and its "logit_error" and "agreement" on "image_count" held-out images.
    """
    runtime.tune_process()
    validate_choice("format", format, _FORMATS)
    if quantize is not None:
        validate_choice("--quantize", quantize, _SCHEMES)
    elif calibration is not None:
        raise UserError("--calibration applies to --quantize, which is not set.")
    exporter = cast(program.Exporter, import_extra(f"kd_jax.inference.exporters.{format}_format", format))
    if quantize and not exporter.QUANTIZERS:
        raise UserError(f"--quantize {quantize} requires --format onnx or litert, got {format}.")
    output = Path(output).expanduser()
    if output.is_dir():
        raise UserError(f"--output must be a file, got the directory {output}.")
    for suffix, is_export in exporter.RECOGNIZERS.items():
        _check_replaceable(output.with_name(output.name + suffix), is_export, format)
    classifier = zoo.load(model, module)
    metadata, geometry = program.create_metadata(classifier), classifier.preprocessing.geometry
    images = load_calibration_images(find_model_directory(model), calibration, geometry) if quantize else None

    with translate_load_errors(model, f"Cannot export {model} to {format}"):
        serialized_program, probability_error = _convert_model(exporter, classifier)
        if quantize and images is not None:
            serialized_program, metadata["quantization"] = _quantize_program(
                exporter, serialized_program, classifier, images, _SCHEMES[quantize]
            )
    exporter.write_program(serialized_program, metadata, output)
    summary = {"byte_count": output.stat().st_size, "probability_error": probability_error}
    return summary | metadata.get("quantization", {})
