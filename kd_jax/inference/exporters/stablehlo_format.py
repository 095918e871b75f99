"""Export to StableHLO, in the serialization of `jax.export`."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from kd_jax.inference.exporters import program


def convert_function(function: Callable, image_spec: jax.ShapeDtypeStruct) -> bytes:
    """Returns a program with a dynamic batch size, for CPUs, NVIDIA GPUs and TPUs."""
    batch_spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *image_spec.shape), image_spec.dtype)
    return bytes(jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(batch_spec).serialize())


def run_program(serialized_program: bytes, inputs: np.ndarray) -> np.ndarray:
    """Deserializes the program, and runs it with XLA."""
    return np.asarray(jax.export.deserialize(bytearray(serialized_program)).call(inputs))


def _is_export(path: Path) -> bool:
    has_sidecar = program.is_sidecar(program.get_sidecar_path(path))
    return has_sidecar and bool(jax.export.deserialize(bytearray(path.read_bytes())).in_avals)


write_program = program.write_with_sidecar
RECOGNIZERS = {"": _is_export, program.SIDECAR_SUFFIX: program.is_sidecar}
QUANTIZERS: dict[str, program.Quantizer] = {}
