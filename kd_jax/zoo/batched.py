"""Inference over any number of images, in batches of a fixed shape, so that compilation is reused."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from kd_jax import parallel
from kd_jax.data import ArrayOrLazy
from kd_jax.zoo.model import Model

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 1024
_WEIGHT_BYTES_PER_PIXEL = 400


@functools.partial(parallel.jit, static_argnums=0)
def _apply_to_batch(function: Callable[[Any, Any], Any], weights: Any, batch: Any) -> Any:
    # By default, float32 products run in TF32 on a GPU and in bfloat16 on a TPU. bfloat16 networks override this.
    with jax.default_matmul_precision("highest"):
        return function(weights, batch)


def choose_inference_batch_size(shape: tuple[int, ...], weight_byte_count: int = 0) -> int:
    """Returns the per-device batch size for inference.

    Args:
        shape: The (H, W, C) shape of an image. On a CPU, the batch is small enough for its activations to stay cached.
        weight_byte_count: The size of the weights. On a CPU, a batch is large enough to amortize reading them.
    """
    cpu_pixel_count = max(2**16, weight_byte_count // _WEIGHT_BYTES_PER_PIXEL)
    pixel_count = cpu_pixel_count if parallel.should_use_cpu_kernels() else 2**23
    return 2 ** int(math.log2(np.clip(pixel_count / (shape[0] * shape[1]), _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)))


def iterate_batch_outputs(
    function: Callable[[Any, Any], Any], weights: Any, inputs: Any, batch_size: int
) -> Iterator[Any]:
    """Yields `function(weights, batch)` as NumPy arrays for each batch, computed on this process's devices.

    float32 products keep float32 accuracy on accelerators. The last batch is padded, and its outputs are truncated.

    Args:
        function: Returns a pytree of [B, ...] arrays. Define it once, at module level: each new function is compiled.
        weights: A pytree, which is replicated on the devices.
        inputs: A pytree of [N, ...] arrays, which may be lazy.
        batch_size: The number of examples per device.
    """
    example_count, device_count = len(jax.tree.leaves(inputs)[0]), jax.local_device_count()
    # At most two shapes are compiled, regardless of the number of examples.
    total_batch_size = device_count * (
        batch_size if example_count > _MIN_BATCH_SIZE * device_count else _MIN_BATCH_SIZE
    )
    weights = jax.device_put(weights, parallel.get_replicated_sharding(local=True))

    def dispatch_batch(offset: int) -> Any:
        indices = np.minimum(np.arange(offset, offset + total_batch_size), example_count - 1)
        batch = jax.tree.map(lambda array: array[indices], inputs)
        return _apply_to_batch(function, weights, jax.device_put(batch, parallel.get_batch_sharding(local=True)))

    pending_outputs = dispatch_batch(0)
    for offset in range(0, example_count, total_batch_size):
        # Read and dispatch the next batch before blocking on this one.
        outputs, pending_outputs = (
            pending_outputs,
            dispatch_batch(offset + total_batch_size) if offset + total_batch_size < example_count else None,
        )
        yield jax.tree.map(lambda array, offset=offset: np.asarray(array)[: example_count - offset], outputs)


def map_batches(function: Callable[[Any, Any], Any], weights: Any, inputs: Any, batch_size: int) -> Any:
    """Returns the outputs of `iterate_batch_outputs`, concatenated into a pytree of [N, ...] arrays.

    Args:
        function: Maps `(weights, batch)` to a pytree of [B, ...] arrays. Each new function object is compiled.
        weights: A pytree, which is replicated on the devices.
        inputs: A pytree of [N, ...] arrays, which may be lazy.
        batch_size: The number of examples per device.
    """
    batch_outputs = iterate_batch_outputs(function, weights, inputs, batch_size)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batch_outputs)


def map_model_batches(function: Callable[[Model, Array], Any], model: Model, images: ArrayOrLazy) -> Any:
    """Calls `map_batches` with a batch size chosen from the model's input shape and weight size.

    Args:
        function: Maps `(model, batch)` to a pytree of [B, ...] arrays.
        model: The first argument of `function`.
        images: [N, H, W, C] images, which may be lazy.

    Returns:
        A pytree of [N, ...] NumPy arrays.
    """
    weight_byte_count = sum(array.nbytes for array in jax.tree.leaves(model.variables))
    batch_size = choose_inference_batch_size(model.preprocessing.input_shape, weight_byte_count)
    return map_batches(function, model, images, batch_size)


def _compute_logits(model: Model, images: Array) -> Array:
    return model(images).logits


def _compute_embeddings(model: Model, images: Array) -> Array:
    return model(images).embedding


def logits_of(model: Model, images: ArrayOrLazy) -> np.ndarray:
    """Returns the [N, num_classes] logits of [N, H, W, C] `images`, which are uint8 or floats in [0, 1]."""
    return map_model_batches(_compute_logits, model, images)


def embeddings_of(model: Model, images: ArrayOrLazy) -> np.ndarray:
    """Returns the [N, D] embeddings of [N, H, W, C] `images`, which are uint8 or floats in [0, 1]."""
    return map_model_batches(_compute_embeddings, model, images)
