"""Calling a NumPy function from compiled JAX programs, as an external model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.zoo.external.network import ExternalNetwork, flatten_output, make_external_model_error, split_outputs
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing
from kd_jax.zoo.serialization import translate_load_errors

_MIN_PROBABILITY = 1e-30
_PROBABILITY_SUM_TOLERANCE = 0.02  # Allows for float16 and 8-bit outputs.


def create_sample_input(input_shape: tuple[int, ...]) -> np.ndarray:
    """Returns a fixed float32 batch of two (H, W, C) images of uniform noise in [0, 1]."""
    return np.random.default_rng(0).random((2, *input_shape), np.float32)


class HostRuntime:
    """A `Runtime` that calls `function` on the host, through `jax.pure_callback`.

    If the function returns probabilities for a sample input, they are always converted to logits. If it returns no
    embedding, the logits serve as one.

    Args:
        model_name: Identifies the model in messages.
        function: Maps a float32 batch of normalized images to an argument of `split_outputs`.
        input_shape: The (H, W, C) shape on which `function` is checked.
        layout: The layout that `function` takes: "NHWC" or "NCHW".
        content_hash: A hash of the code and weights that determine the outputs of `function`.
        multi_label: Whether probabilities come from a sigmoid instead of a softmax.
        byte_count: The size of the weights, or 0 if it is unknown.
        flop_counter: Maps the shape of a batch of one image, in `layout`, to its FLOPs.

    Attributes:
        sample_outputs: The logits and embedding that `function` returned for `create_sample_input`.
    """

    def __init__(
        self,
        model_name: str,
        function: Callable[[np.ndarray], Any],
        input_shape: tuple[int, ...],
        *,
        layout: str,
        content_hash: str,
        multi_label: bool = False,
        byte_count: int = 0,
        flop_counter: Callable[[tuple[int, ...]], int] | None = None,
    ) -> None:
        self.name, self.byte_count = model_name, byte_count
        self._function, self._flop_counter, self._multi_label = function, flop_counter, multi_label
        self._axes = ["NHWC".index(axis) for axis in layout]
        self._run_sample = functools.cache(self._run_sample_uncached)
        self.digest = compute_fingerprint(HostRuntime, content_hash, layout, multi_label)
        self.sample_outputs = scores, _ = self._run_sample(input_shape)
        is_normalized = multi_label or np.allclose(scores.sum(1), 1, atol=_PROBABILITY_SUM_TOLERANCE)
        self._returns_probabilities = is_normalized and np.all((scores >= 0) & (scores <= 1))

    def _call_function(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        scores, embedding = split_outputs(self._function(np.array(x.transpose(self._axes), order="C")))
        scores = flatten_output(np.asarray(scores), len(x))
        return scores, None if embedding is None else flatten_output(np.asarray(embedding), len(x))

    def _run_sample_uncached(self, input_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        message = f"{self.name} fails on images of (height, width, channels) {input_shape}"
        # `apply` calls this while JAX is tracing, and `function` may itself use JAX.
        with translate_load_errors(self.name, message), jax.core.eval_context():
            outputs = self._call_function(create_sample_input(input_shape))
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(outputs)):
            raise UserError(f"{message}: its outputs are not finite.")
        return outputs

    def _compute_outputs(self, x: Array) -> tuple[np.ndarray, np.ndarray]:
        logits, embedding = self._call_function(np.asarray(x))
        if self._returns_probabilities:
            complement = np.maximum(1 - logits, np.finfo(np.float32).epsneg) if self._multi_label else 1
            logits = np.log(np.maximum(logits, _MIN_PROBABILITY) / complement)
        return logits, logits if embedding is None else embedding

    def apply(self, params: dict[str, Any], x: Array) -> tuple[Array, Array]:
        """Implements `Runtime.apply`. `params` is empty."""
        logits, embedding = self._run_sample(x.shape[1:])
        output_shapes = tuple(
            jax.ShapeDtypeStruct((len(x), array.shape[1]), np.float32)
            for array in (logits, logits if embedding is None else embedding)
        )

        @jax.custom_jvp
        def call_host(x: Array) -> tuple[Array, Array]:
            return jax.pure_callback(self._compute_outputs, output_shapes, x, vmap_method="sequential")

        @call_host.defjvp
        def reject_gradient(primals: Any, tangents: Any) -> Any:
            raise make_external_model_error("A gradient with respect to the images", self.name)

        return call_host(x)

    def count_flops(self, input_shape: tuple[int, ...]) -> int:
        """Implements `Runtime.count_flops`."""
        batch_shape = tuple((1, *input_shape)[axis] for axis in self._axes)
        return self._flop_counter(batch_shape) if self._flop_counter else 0

    def create_model(self, preprocessing: Preprocessing, classes: tuple[str, ...] = ()) -> Model:
        """Returns the model that this runtime computes."""
        return Model(ExternalNetwork(self), {}, preprocessing, classes, self._multi_label)
