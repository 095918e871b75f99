"""Losses between embeddings that require no labels."""

import math

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from kd_jax.losses._math import (
    cast_and_detach_teacher,
    compute_gram_matrix,
    compute_pairwise_distances,
    divide_safely,
    unit,
)

# `rkd_angle` processes a batch of up to 128 examples in one chunk.
_TRIPLES_PER_CHUNK = 128**3
_PKT_EPSILON = 1e-7


def _compute_distance_matrices(student_embedding: Array, teacher_embedding: Array) -> list[Array]:
    chex.assert_rank([student_embedding, teacher_embedding], 2)
    # Centring keeps the subtraction of dot products accurate.
    return [
        compute_pairwise_distances(embedding - embedding.mean(0))
        for embedding in cast_and_detach_teacher(student_embedding, teacher_embedding)
    ]


def rkd_distance(student_embedding: Array, teacher_embedding: Array) -> Array:
    """The Huber loss between distance matrices, each divided by its off-diagonal mean. Park et al., 2019.

    Args:
        student_embedding: [B, D].
        teacher_embedding: [B, E]. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    pair_count = max(len(student_embedding) * (len(student_embedding) - 1), 1)
    distance_matrices = _compute_distance_matrices(student_embedding, teacher_embedding)
    return optax.huber_loss(*(divide_safely(matrix, matrix.sum() / pair_count) for matrix in distance_matrices)).mean()


def _invert_distances(distance_matrix: Array) -> Array:
    return divide_safely(jnp.ones_like(distance_matrix), distance_matrix)


def _compute_cosines(vertex_distances: Array, all_distances: Array) -> Array:
    """Returns the [V, B, B] cosines at V vertices, from their [V, B] rows of the [B, B] distance matrix.

    The law of cosines makes the cost independent of the embedding width.
    """
    squared_distances, inverse_distances = vertex_distances * vertex_distances, _invert_distances(vertex_distances)
    numerator = squared_distances[:, :, None] + squared_distances[:, None] - all_distances * all_distances
    return numerator * (inverse_distances[:, :, None] * inverse_distances[:, None]) / 2


def _compute_angle_loss_and_gradient(student_distances: Array, teacher_distances: Array) -> tuple[Array, Array]:
    """Returns the angle loss of two [B, B] matrices, and its gradient with respect to `student_distances`."""
    batch_size = len(student_distances)
    triple_count = float(batch_size**3)

    def add_chunk(
        accumulators: tuple[Array, Array], chunk_rows: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        cosine_error = _compute_cosines(chunk_rows[0], student_distances) - _compute_cosines(
            chunk_rows[1], teacher_distances
        )
        huber_gradient = cosine_error.clip(-1, 1)

        def sum_weighted_cosines(vertex_distances: Array, all_distances: Array) -> Array:
            """Sums huber_gradient * cosines. The symmetry in an angle's two sides halves the passes over V·B²."""
            inverse_distances = _invert_distances(vertex_distances)
            adjacent_sums, opposite_sums = (
                jnp.einsum("ijk,ik->ij", weights, inverse_distances, precision="highest")
                for weights in (huber_gradient, huber_gradient * all_distances**2)
            )
            return jnp.sum(vertex_distances * adjacent_sums - inverse_distances * opposite_sums / 2) / triple_count

        row_gradient, matrix_gradient = jax.grad(sum_weighted_cosines, (0, 1))(chunk_rows[0], student_distances)
        loss = jnp.sum(huber_gradient * (cosine_error - huber_gradient / 2)) / triple_count
        return (accumulators[0] + loss, accumulators[1] + matrix_gradient), row_gradient

    chunk_count = min(math.ceil(batch_size**3 / _TRIPLES_PER_CHUNK), batch_size)
    # Padding rows have zero distances, hence zero cosines for both models, and add nothing to the loss.
    student_rows, teacher_rows = (
        jnp.pad(matrix, ((0, -batch_size % chunk_count), (0, 0))).reshape(chunk_count, -1, batch_size)
        for matrix in (student_distances, teacher_distances)
    )
    initial_accumulators = jnp.zeros_like(student_distances[0, 0]), jnp.zeros_like(student_distances)
    (loss, gradient), row_gradients = jax.lax.scan(
        add_chunk, initial_accumulators, (student_rows, teacher_rows), unroll=chunk_count == 1
    )
    return loss, gradient + row_gradients.reshape(-1, batch_size)[:batch_size]


@jax.custom_jvp
def _compute_angle_loss(student_distances: Array, teacher_distances: Array) -> Array:
    return _compute_angle_loss_and_gradient(student_distances, teacher_distances)[0]


@_compute_angle_loss.defjvp
def _compute_angle_loss_jvp(
    distance_matrices: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    loss, gradient = _compute_angle_loss_and_gradient(*distance_matrices)
    return loss, jnp.sum(gradient * tangents[0])


def rkd_angle(student_embedding: Array, teacher_embedding: Array) -> Array:
    """The Huber loss between the cosines at each vertex of all B³ triples. Park et al., 2019.

    The vertices are processed in chunks, so memory is O(B²) in the forward and backward passes.

    Args:
        student_embedding: [B, D].
        teacher_embedding: [B, E]. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    return _compute_angle_loss(*_compute_distance_matrices(student_embedding, teacher_embedding))


def probabilistic_transfer(student_embedding: Array, teacher_embedding: Array) -> Array:
    """The mean over B² pairs of t·log(t / s), for rows of (cosine + 1) / 2 that sum to 1. Passalis and Tefas, 2018.

    Args:
        student_embedding: [B, D].
        teacher_embedding: [B, E]. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    similarities = (
        compute_gram_matrix(embedding, embedding) + 1
        for embedding in map(unit, cast_and_detach_teacher(student_embedding, teacher_embedding))
    )
    student_probabilities, teacher_probabilities = (matrix / matrix.sum(1, keepdims=True) for matrix in similarities)
    # Rounding errors can make the cosine of antiparallel embeddings less than -1.
    student_probabilities, teacher_probabilities = (
        jnp.maximum(student_probabilities, 0),
        jnp.maximum(teacher_probabilities, 0),
    )
    return jnp.mean(
        teacher_probabilities * jnp.log((teacher_probabilities + _PKT_EPSILON) / (student_probabilities + _PKT_EPSILON))
    )


def cosine_distance(student_embedding: Array, teacher_embedding: Array) -> Array:
    """The mean of 1 - cosine similarity between corresponding embeddings.

    Args:
        student_embedding: [B, D].
        teacher_embedding: [B, D]. Gets no gradient.

    Returns:
        A float32 scalar.
    """
    chex.assert_equal_shape([student_embedding, teacher_embedding])
    student_directions, teacher_directions = map(unit, cast_and_detach_teacher(student_embedding, teacher_embedding))
    return jnp.mean(1 - jnp.sum(student_directions * teacher_directions, -1))
