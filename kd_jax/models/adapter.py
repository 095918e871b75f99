"""Calling any Flax module as if it were a `Network`."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jax import Array

from kd_jax.models.base import Network, Outputs


def call_module(module: nn.Module, x: Array, train: bool = False) -> Outputs:
    """Calls a bound module, and converts its result to `Outputs`.

    Args:
        module: Returns an object with `logits` and `embedding`, or an array of logits. If that array has the shape of
            the last dense layer's output, that layer's input is the embedding; otherwise the array itself is.
        x: [B, H, W, C] normalized images.
        train: Passed as `train`, `training`, `is_training` or, negated, `deterministic`, if `module` accepts it.
    """
    if isinstance(module, Network):
        return module(x, train)
    mode_arguments = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    parameters = inspect.signature(module.__call__).parameters
    mode_arguments = {
        argument_name: argument_value
        for argument_name, argument_value in mode_arguments.items()
        if argument_name in parameters
    }
    last_dense_call: dict[str, Any] = {}

    def intercept_dense(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        layer_output = method(*args, **kwargs)
        if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
            last_dense_call.update(input=args[0], shape=layer_output.shape)
        return layer_output

    with nn.intercept_methods(intercept_dense):
        module_output = module(x, **mode_arguments)
    if hasattr(module_output, "embedding"):
        return Outputs(module_output.logits, module_output.embedding, tuple(getattr(module_output, "features", ())))
    embedding = last_dense_call["input"] if last_dense_call.get("shape") == module_output.shape else module_output
    return Outputs(module_output, embedding.reshape(module_output.shape[0], -1))
