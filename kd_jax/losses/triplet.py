"""ReFilled's first stage: match the teacher's relative distances within triplets.

Ye, Lu and Zhan, "Distilling Cross-Task Knowledge via Relationship Matching", CVPR 2020.
"""

from collections.abc import Callable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.errors import get_option
from kd_jax.losses._math import bernoulli_kl, cast_and_detach_teacher, compute_pairwise_distances, softmax_kl, unit
from kd_jax.parallel import should_use_cpu_kernels


def triplet_kl(
    student_embedding: Array,
    teacher_embedding: Array,
    labels: Array,
    *,
    student_temperature: float = 4.0,
    teacher_temperature: float = 4.0,
    negatives: Literal["nearest", "all"] = "nearest",
    margin: float = 0.2,
) -> Array:
    """The mean KL between the teacher's and the student's probability that a positive is nearer than a negative.

    Let d be the distance between L2-normalized embeddings. Each ordered pair (a, p) of one class takes the
    negative n with the smallest student distance d(a, n) > d(a, p), or else the farthest. Each model's probability
    is sigmoid((d(a, n) - d(a, p)) / temperature). A batch with no triplet gives zero. Memory is O(B²).

    Args:
        student_embedding: [B, D].
        teacher_embedding: [B, E], of any width. Gets no gradient.
        labels: [B] class indices.
        student_temperature: Divides the student's logits. 1 gives the paper's formula, which softens only the
            teacher.
        teacher_temperature: Divides the teacher's logits.
        negatives: "all" is the authors' later variant: one softmax over p and every negative with
            0 < d(a, n) - d(a, p) < `margin`.
        margin: Used only if `negatives` is "all".

    Returns:
        A float32 scalar.
    """
    chex.assert_rank([student_embedding, teacher_embedding, labels], [2, 2, 1])
    chex.assert_equal_shape_prefix([student_embedding, teacher_embedding, labels], 1)
    # Recomputing the distances in the backward pass avoids retaining several [B, B] matrices in memory.
    student_distances, teacher_distances = (
        jax.checkpoint(compute_pairwise_distances)(unit(embedding))
        for embedding in cast_and_detach_teacher(student_embedding, teacher_embedding)
    )
    labels = jnp.asarray(labels)
    compute_nearest_kl = _compute_kl_by_loop if should_use_cpu_kernels() else _compute_kl_by_sort
    compute_kl = get_option("negatives", negatives, {"nearest": compute_nearest_kl, "all": _compute_kl_over_semi_hard})
    return compute_kl(student_distances, teacher_distances, labels, (student_temperature, teacher_temperature), margin)


def _compute_kl_by_sort(
    student_distances: Array, teacher_distances: Array, labels: Array, temperatures: tuple[float, float], margin: float
) -> Array:
    """Mines the nearest negatives on accelerators, which sort quickly but synchronize in each loop iteration."""
    del margin
    indices = jnp.arange(len(labels))
    # Among equal distances negatives come first, so a later negative is strictly farther.
    sort_keys = jax.lax.stop_gradient(student_distances), labels[:, None] == labels
    _, is_positive, sort_indices = jax.lax.sort(
        (*sort_keys, jnp.broadcast_to(indices, student_distances.shape)), num_keys=2
    )
    farthest_ranks = jnp.where(is_positive, 0, indices).max(1, keepdims=True)
    negative_ranks = jax.lax.cummin(jnp.where(is_positive, farthest_ranks, indices), 1, reverse=True)
    sorted_matrices = (
        jnp.take_along_axis(matrix, sort_indices, 1) / temperature
        for matrix, temperature in zip((student_distances, teacher_distances), temperatures)
    )
    student_logits, teacher_logits = (
        jnp.take_along_axis(matrix, negative_ranks, 1) - matrix for matrix in sorted_matrices
    )
    is_valid = is_positive & (sort_indices != indices[:, None]) & ~is_positive.all()
    return jnp.sum(is_valid * bernoulli_kl(student_logits, teacher_logits)) / jnp.maximum(is_valid.sum(), 1)


def _index_positives(labels: Array) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    """Returns the largest class size, and a function from an offset to each anchor's positive and its validity.

    Looping over the offsets avoids the sort of a [B, B] matrix, which is slow on a CPU.
    """
    anchor_indices = jnp.arange(len(labels))
    sort_indices = jnp.argsort(labels)
    class_start = jnp.sum(labels[:, None] > labels, 1)
    class_sizes = jnp.sum(labels[:, None] == labels, 1)
    rank_in_class = jnp.zeros_like(sort_indices).at[sort_indices].set(anchor_indices) - class_start

    def get_positives(offset: Array) -> tuple[Array, Array]:
        is_valid = (offset < class_sizes) & (class_sizes < len(labels))
        return sort_indices[class_start + (rank_in_class + offset) % class_sizes], is_valid

    return class_sizes.max(), get_positives


def _gather_per_row(matrix: Array, column_indices: Array) -> Array:
    return matrix[jnp.arange(len(matrix)), column_indices]


def _compute_kl_by_loop(
    student_distances: Array, teacher_distances: Array, labels: Array, temperatures: tuple[float, float], margin: float
) -> Array:
    del margin
    detached_distances = jax.lax.stop_gradient(student_distances)
    anchor_indices = jnp.arange(len(labels))
    negative_distances = jnp.where(labels[:, None] != labels, detached_distances, -1.0)
    max_distances = negative_distances.max(1)
    max_class_size, get_positives = _index_positives(labels)

    def add_triplets(offset: Array, accumulators: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        loss, triplet_count, distance_gradients = accumulators
        positive_indices, is_valid = get_positives(offset)
        is_farther = negative_distances > _gather_per_row(detached_distances, positive_indices)[:, None]
        mined_distance = jnp.minimum(jnp.where(is_farther, negative_distances, jnp.inf).min(1), max_distances)
        # Two min reductions vectorize on a CPU, and an argmin does not.
        negative_indices = jnp.where(
            negative_distances == mined_distance[:, None], anchor_indices, len(labels) - 1
        ).min(1)
        student_logits, teacher_logits = (
            (_gather_per_row(matrix, negative_indices) - _gather_per_row(matrix, positive_indices)) / temperature
            for matrix, temperature in zip((detached_distances, teacher_distances), temperatures)
        )
        triplet_gradients = (
            is_valid * (jax.nn.sigmoid(student_logits) - jax.nn.sigmoid(teacher_logits)) / temperatures[0]
        )
        distance_gradients = (
            distance_gradients.at[anchor_indices, negative_indices]
            .add(triplet_gradients)
            .at[anchor_indices, positive_indices]
            .add(-triplet_gradients)
        )
        return (
            loss + jnp.sum(is_valid * bernoulli_kl(student_logits, teacher_logits)),
            triplet_count + is_valid.sum(),
            distance_gradients,
        )

    return _accumulate_mean_loss(student_distances, max_class_size, add_triplets)


def _compute_kl_over_semi_hard(
    student_distances: Array, teacher_distances: Array, labels: Array, temperatures: tuple[float, float], margin: float
) -> Array:
    detached_distances = jax.lax.stop_gradient(student_distances)
    max_class_size, get_positives = _index_positives(labels)

    def sum_kl(distance_matrix: Array, softmax_mask: Array, is_valid: Array) -> Array:
        return jnp.sum(
            is_valid
            * softmax_kl(-distance_matrix / temperatures[0], -teacher_distances / temperatures[1], softmax_mask)
        )

    def add_triplets(offset: Array, accumulators: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        positive_indices, is_valid = get_positives(offset)
        difference = detached_distances - _gather_per_row(detached_distances, positive_indices)[:, None]
        is_semi_hard = (labels[:, None] != labels) & (difference > 0) & (difference < margin)
        is_valid &= is_semi_hard.any(1)
        softmax_mask = is_semi_hard | (jnp.arange(len(labels)) == positive_indices[:, None])
        loss, gradients = jax.value_and_grad(sum_kl)(detached_distances, softmax_mask, is_valid)
        return accumulators[0] + loss, accumulators[1] + is_valid.sum(), accumulators[2] + gradients

    return _accumulate_mean_loss(student_distances, max_class_size, add_triplets)


def _accumulate_mean_loss(student_distances: Array, max_class_size: Array, add_triplets: Callable) -> Array:
    """Sums over the positives. A dynamic-length loop has no reverse mode, so it accumulates the gradient itself."""
    detached_distances = jax.lax.stop_gradient(student_distances)
    initial_accumulators = (
        jnp.zeros_like(detached_distances[0, 0]),
        jnp.zeros_like(max_class_size),
        jnp.zeros_like(detached_distances),
    )
    loss, triplet_count, gradients = jax.lax.fori_loop(1, max_class_size, add_triplets, initial_accumulators)
    return (loss + jnp.sum(gradients * (student_distances - detached_distances))) / jnp.maximum(triplet_count, 1)
