"""The activation dtype of a network, and the corresponding matmul precision."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from kd_jax.errors import get_option


def resolve_precision(precision: str) -> str:
    """Returns the name of the activation dtype for `precision`.

    Args:
        precision: "float32", "bfloat16", or "auto", which is bfloat16 on an accelerator and float32 on a CPU.
    """
    automatic_dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return get_option("precision", precision, {"auto": automatic_dtype, "float32": "float32", "bfloat16": "bfloat16"})


def match_matmul_precision(dtype: Any) -> contextlib.AbstractContextManager:
    """Returns a context in which bfloat16 layers use the fastest matmul, and float32 layers the caller's precision."""
    return jax.default_matmul_precision(None) if jnp.dtype(dtype) == jnp.bfloat16 else contextlib.nullcontext()
