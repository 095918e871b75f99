"""Folding BatchNorm into the weights of a frozen model."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from kd_jax.models import Network
from kd_jax.models.layers import FOLDED_COLLECTION, BatchNorm
from kd_jax.zoo.model import Model

type _Path = tuple[str, ...]


def _find_batch_norms(model: Model) -> dict[_Path, tuple[str | None, float]]:
    """Returns the `fold_into` and `epsilon` of each built-in BatchNorm by path, from an abstract evaluation."""
    layers = {}

    def record_layer(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if isinstance(layer := context.module, BatchNorm):
            layers[layer.path] = layer.fold_into, layer.epsilon
        return method(*args, **kwargs)

    with nn.intercept_methods(record_layer):
        # JAX caches traces by function, and a cached trace would not call the interceptor: hence a new lambda.
        jax.eval_shape(lambda model: model(model.create_dummy_images()), model)
    return layers


def fold_batch_norm(model: Model) -> Model:
    """Returns an inference-only model with the same outputs and activation dtype, and less arithmetic.

    A BatchNorm that is the only consumer of a convolution becomes a factor of that kernel and a bias. Any other
    becomes a precomputed scale and offset. The weights are computed in NumPy; nothing is compiled. The module is
    unchanged, so `start` and `stop` select the same blocks. The result cannot be trained or saved.

    A user's module, a network without BatchNorm and an already folded model are returned unchanged.
    """
    variables = model.variables
    if not isinstance(model.module, Network) or not variables.get("batch_stats") or FOLDED_COLLECTION in variables:
        return model
    arrays = traverse_util.flatten_dict(jax.device_get(variables))
    for path, (fold_into, epsilon) in _find_batch_norms(model).items():
        mean, variance = (arrays.pop(("batch_stats", *path, statistic_name)) for statistic_name in ("mean", "var"))
        scale = arrays.pop(("params", *path, "scale")) / np.sqrt(variance + epsilon)
        arrays[FOLDED_COLLECTION, *path, "offset"] = arrays.pop(("params", *path, "bias")) - mean * scale
        if fold_into:
            layer_path = ("params", *path[:-1], *fold_into.split("/"))
            for array_path in arrays.keys() & {(*layer_path, "kernel"), (*layer_path, "bias")}:
                arrays[array_path] = arrays[array_path] * scale
        else:
            arrays[FOLDED_COLLECTION, *path, "scale"] = scale
    return model.replace_variables(traverse_util.unflatten_dict(arrays))
