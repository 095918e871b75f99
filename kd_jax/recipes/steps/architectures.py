"""Logging the networks that a run uses."""

import logging

import jax

from kd_jax import zoo

logger = logging.getLogger(__name__)


def log_architecture(model_name: str, model: zoo.Model) -> None:
    """Logs the class, input shape and parameter count of `model`, which was built from or opened as `model_name`."""
    parameter_count = sum(array.size for array in jax.tree.leaves(model.variables.get("params", {})))
    size_text = f"{parameter_count:,} parameters" if parameter_count else "an unknown number of parameters"
    shape_text = "x".join(map(str, model.preprocessing.input_shape))
    logger.info(
        "Network %s: %s with %s, for %s inputs.", model_name, type(model.module).__name__, size_text, shape_text
    )
