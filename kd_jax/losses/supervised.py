"""The supervised classification loss."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array


def cross_entropy(logits: Array, labels: Array, *, multi_label: bool = False, smoothing: float = 0.0) -> Array:
    """Computes the mean cross-entropy.

    Args:
        logits: [..., C] scores.
        labels: [...] class indices, of which those outside [0, C) are ignored; or [..., C] target probabilities.
        multi_label: Apply a sigmoid to each logit instead of a softmax. Requires [..., C] labels.
        smoothing: The fraction of each softmax target that is replaced by the uniform distribution.

    Returns:
        A float32 scalar.
    """
    logits = jnp.asarray(logits, jnp.float32)
    if multi_label:
        chex.assert_equal_shape([logits, labels])
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()
    targets = labels if labels.ndim == logits.ndim else jax.nn.one_hot(labels, logits.shape[-1])
    is_valid = targets.sum(-1) > 0
    example_losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing))
    return jnp.sum(example_losses * is_valid) / jnp.maximum(is_valid.sum(), 1)
