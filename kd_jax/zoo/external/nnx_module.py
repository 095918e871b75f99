"""A Flax NNX module as an external model. It is traced into the calling program, so it runs on accelerators."""

from typing import Any

import jax
from flax import nnx
from jax import Array

from kd_jax.fingerprint import compute_fingerprint
from kd_jax.zoo.external.host_runtime import create_sample_input
from kd_jax.zoo.external.network import ExternalNetwork, flatten_output, split_outputs
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing
from kd_jax.zoo.serialization import translate_load_errors


class _NnxRuntime:
    """A `Runtime` for a copy of an NNX module in evaluation mode.

    Attributes:
        params: The module's arrays, by their index in its flattened state.
    """

    byte_count = 0

    def __init__(self, model_name: str, module: nnx.Module, input_shape: tuple[int, ...]) -> None:
        module = nnx.clone(module)
        module.eval()
        self.name = model_name
        partitions: Any = nnx.split(module, nnx.RngState, ...)
        self._graph, self._rng_state, state = partitions
        arrays, self._state_structure = jax.tree.flatten(state)
        self.params = {str(index): array for index, array in enumerate(jax.device_get(arrays))}
        # The traced program covers the module's code and attributes. The stage cache hashes `params` separately.
        program = jax.make_jaxpr(self.apply)(self.params, create_sample_input(input_shape))
        self.digest = compute_fingerprint(_NnxRuntime, type(module), str(program), program.consts)

    def apply(self, params: dict[str, Any], x: Array) -> tuple[Array, Array]:
        state = jax.tree.unflatten(
            self._state_structure, [jax.numpy.asarray(params[str(index)]) for index in range(len(params))]
        )
        message = f"{self.name} fails on images of (height, width, channels) {x.shape[1:]}"
        with translate_load_errors(self.name, message):
            logits, embedding = split_outputs(nnx.merge(self._graph, self._rng_state, state, copy=True)(x))
            return flatten_output(logits, len(x)), flatten_output(logits if embedding is None else embedding, len(x))

    def count_flops(self, input_shape: tuple[int, ...]) -> int:
        return 0


def open_nnx_module(model_name: str, module: nnx.Module, preprocessing: Preprocessing) -> Model:
    """Returns a model with the current weights of `module`, which maps NHWC images to logits; see `split_outputs`."""
    runtime = _NnxRuntime(model_name, module, preprocessing.input_shape)
    return Model(ExternalNetwork(runtime), {"params": runtime.params}, preprocessing)
