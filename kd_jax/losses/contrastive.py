"""The noise-contrastive loss of CRD, against a memory bank. Tian, Krishnan and Isola, 2020.

CRD samples K negatives per anchor, uniformly from the examples of other classes. These functions compute the
expectation over that sample: each of the M such examples has weight K / M. That requires one [B, N] matrix
product instead of a [B, K, D] gather, and no random numbers.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.losses._math import cast_and_detach_teacher, compute_gram_matrix, divide_safely


def _score_memory(
    embedding: Array, example_indices: Array, memory: Array, example_labels: Array, negative_count: int
) -> tuple[Array, Array, Array]:
    """Returns the [B] products with the positives, the [B, N] products with all rows, and their [B, N] weights."""
    embedding, memory = cast_and_detach_teacher(embedding, memory)
    example_labels = jnp.asarray(example_labels)
    is_negative = example_labels[example_indices][:, None] != example_labels
    negative_weights = is_negative * divide_safely(jnp.float32(negative_count), is_negative.sum(1, keepdims=True))
    return jnp.sum(embedding * memory[example_indices], 1), compute_gram_matrix(embedding, memory), negative_weights


def estimate_log_normalizer(
    embedding: Array,
    example_indices: Array,
    *,
    memory: Array,
    example_labels: Array,
    negative_count: int = 16384,
    temperature: float = 0.07,
) -> Array:
    """Estimates log Z, where Z is N times the mean of exp(v·m / T) over each anchor's positive and K negatives.

    Args:
        embedding: [B, D] L2-normalized anchors v.
        example_indices: [B] rows of `memory` that hold the anchors' positives.
        memory: [N, D] embeddings m of all examples.
        example_labels: [N] class indices of all examples.
        negative_count: K.
        temperature: T.

    Returns:
        A float32 scalar.
    """
    positive_scores, memory_scores, negative_weights = _score_memory(
        embedding, example_indices, memory, example_labels, negative_count
    )
    log_sum = jnp.logaddexp(
        jax.nn.logsumexp(positive_scores / temperature),
        jax.nn.logsumexp(memory_scores / temperature, b=negative_weights),
    )
    return log_sum + math.log(len(memory) / (len(embedding) * (negative_count + 1)))


def memory_contrast(
    embedding: Array,
    example_indices: Array,
    *,
    memory: Array,
    example_labels: Array,
    log_normalizer: Array | float,
    negative_count: int = 16384,
    temperature: float = 0.07,
) -> Array:
    """Minus the mean of log(P⁺ / (P⁺ + K/N)) + Σ log((K/N) / (P⁻ + K/N)), where P = exp(v·m / T) / Z.

    Args:
        embedding: [B, D] L2-normalized anchors v.
        example_indices: [B] rows of `memory` that hold the anchors' positives.
        memory: [N, D] embeddings m of all examples, from the other network. Gets no gradient.
        example_labels: [N] class indices of all examples.
        log_normalizer: log Z, from `estimate_log_normalizer`.
        negative_count: K, the number of terms in Σ.
        temperature: T.

    Returns:
        A float32 scalar.
    """
    positive_scores, memory_scores, negative_weights = _score_memory(
        embedding, example_indices, memory, example_labels, negative_count
    )
    logit_offset = log_normalizer + math.log(negative_count / len(memory))
    negative_losses = jnp.sum(negative_weights * jax.nn.softplus(memory_scores / temperature - logit_offset), 1)
    return jnp.mean(jax.nn.softplus(logit_offset - positive_scores / temperature) + negative_losses)
