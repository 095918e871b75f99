"""Primitives whose values and gradients stay finite at zero."""

import jax
import jax.numpy as jnp
from jax import Array

# Used instead of -inf, because the difference of two infinities is NaN.
MASKED_LOGIT = -1e9


def cast_and_detach_teacher(student_array: Array, teacher_array: Array) -> tuple[Array, Array]:
    """Returns both arrays in float32, with `stop_gradient` applied to `teacher_array`."""
    return jnp.asarray(student_array, jnp.float32), jax.lax.stop_gradient(jnp.asarray(teacher_array, jnp.float32))


def compute_safe_sqrt(x: Array) -> Array:
    """Returns sqrt(x), with a value and gradient of zero where `x` is at most 1e-24."""
    is_positive = x > 1e-24
    return jnp.where(is_positive, jnp.sqrt(jnp.where(is_positive, x, 1.0)), 0.0)


def divide_safely(numerator: Array, denominator: Array) -> Array:
    """Divides by a non-negative `denominator`, and returns zero where it is zero."""
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1.0), 0.0)


def unit(x: Array, axis: int = -1) -> Array:
    """L2-normalizes `x` along `axis`. A zero vector stays zero, with a zero gradient."""
    return divide_safely(x, compute_safe_sqrt(jnp.sum(x * x, axis, keepdims=True)))


def compute_gram_matrix(x: Array, y: Array) -> Array:
    """Returns `x @ y.T` with float32 accuracy, also under TF32 and on TPUs, since distances subtract the products."""
    return jnp.matmul(x, y.T, precision="highest")


def compute_squared_distances(x: Array, y: Array) -> Array:
    """Returns the [N, M] squared Euclidean distances between the rows of [N, D] `x` and [M, D] `y`."""
    return jnp.maximum(jnp.sum(x * x, -1)[:, None] + jnp.sum(y * y, -1) - 2 * compute_gram_matrix(x, y), 0.0)


def compute_pairwise_distances(x: Array) -> Array:
    """Returns the [B, B] Euclidean distances between the rows of [B, D] `x`, exactly zero for identical rows."""
    dot_products = compute_gram_matrix(x, x)
    squared_norms = jnp.diagonal(dot_products)
    return compute_safe_sqrt(squared_norms[:, None] + squared_norms - 2 * dot_products)


def softmax_kl(student_scores: Array, teacher_scores: Array, mask: Array | bool = True) -> Array:
    """KL(softmax(teacher) || softmax(student)) along the last axis.

    Args:
        student_scores: [..., C] logits.
        teacher_scores: [..., C] logits.
        mask: Booleans broadcastable to [..., C]. False entries are excluded from both distributions.

    Returns:
        [...] divergences.
    """
    student_log_probs = jax.nn.log_softmax(jnp.where(mask, student_scores, MASKED_LOGIT))
    teacher_log_probs = jax.nn.log_softmax(jnp.where(mask, teacher_scores, MASKED_LOGIT))
    return jnp.sum(jnp.exp(teacher_log_probs) * (teacher_log_probs - student_log_probs), -1)


def bernoulli_kl(student_logit: Array, teacher_logit: Array) -> Array:
    """KL(Bernoulli(sigmoid(teacher)) || Bernoulli(sigmoid(student))), elementwise."""
    log_normalizer_difference = jax.nn.softplus(student_logit) - jax.nn.softplus(teacher_logit)
    return jax.nn.sigmoid(teacher_logit) * (teacher_logit - student_logit) + log_normalizer_difference
