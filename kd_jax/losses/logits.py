"""Losses between [B, C] student and teacher logits, for a teacher with the student's classes."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.losses._math import (
    MASKED_LOGIT,
    bernoulli_kl,
    cast_and_detach_teacher,
    compute_gram_matrix,
    softmax_kl,
    unit,
)


def _apply_temperature(student_logits: Array, teacher_logits: Array, temperature: float) -> tuple[Array, Array]:
    chex.assert_rank(student_logits, 2)
    chex.assert_equal_shape([student_logits, teacher_logits])
    student_logits_float32, detached_teacher_logits = cast_and_detach_teacher(student_logits, teacher_logits)
    return student_logits_float32 / temperature, detached_teacher_logits / temperature


def _normalize_centred_values(x: Array, axis: int) -> Array:
    return unit(x - x.mean(axis, keepdims=True), axis)


def soft_target_kl(student_logits: Array, teacher_logits: Array, *, temperature: float = 4.0) -> Array:
    """T² times the mean KL between the softened predictions. Hinton, Vinyals and Dean, 2015.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C]. Gets no gradient.
        temperature: T, which divides the student's and the teacher's logits.

    Returns:
        A float32 scalar.
    """
    return temperature**2 * softmax_kl(*_apply_temperature(student_logits, teacher_logits, temperature)).mean()


def standardized_kl(student_logits: Array, teacher_logits: Array, *, temperature: float = 2.0) -> Array:
    """`soft_target_kl` on logits that are z-scored per example, with Bessel's correction. Sun et al., 2024.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C]. Gets no gradient.
        temperature: T, which divides the z-scores.

    Returns:
        A float32 scalar.
    """
    scale = (student_logits.shape[-1] - 1) ** 0.5
    student_z_scores, teacher_z_scores = (
        scale * _normalize_centred_values(logits, -1)
        for logits in cast_and_detach_teacher(student_logits, teacher_logits)
    )
    return soft_target_kl(student_z_scores, teacher_z_scores, temperature=temperature)


def multi_level_kl(
    student_logits: Array,
    teacher_logits: Array,
    *,
    temperatures: Sequence[float] = (2.0, 3.0, 4.0, 5.0, 6.0),
    gram_weight: float = 1.0,
    standardize: bool = False,
) -> Array:
    """MLKD's instance, batch and class levels for one view, summed over temperatures. Jin, Wang and Lin, 2023.

    The instance level is `soft_target_kl`. The other two are the summed squared differences of the [B, B] and the
    [C, C] Gram matrices of the softened predictions, divided by B and by C.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C]. Gets no gradient.
        temperatures: The values of T, which divides the student's and the teacher's logits.
        gram_weight: The weight of the batch and class levels.
        standardize: Whether the instance level is `standardized_kl`.

    Returns:
        A float32 scalar.
    """
    instance_loss_fn = standardized_kl if standardize else soft_target_kl

    def compute_gram_error(student_probabilities: Array, teacher_probabilities: Array) -> Array:
        return jnp.sum(
            (
                compute_gram_matrix(student_probabilities, student_probabilities)
                - compute_gram_matrix(teacher_probabilities, teacher_probabilities)
            )
            ** 2
        ) / len(student_probabilities)

    def sum_levels(temperature: Any) -> Array:
        student_probabilities, teacher_probabilities = map(
            jax.nn.softmax, _apply_temperature(student_logits, teacher_logits, temperature)
        )
        gram_error = compute_gram_error(student_probabilities, teacher_probabilities) + compute_gram_error(
            student_probabilities.T, teacher_probabilities.T
        )
        return instance_loss_fn(student_logits, teacher_logits, temperature=temperature) + gram_weight * gram_error

    return jax.vmap(sum_levels)(jnp.array(temperatures, jnp.float32)).sum()


def decoupled_kl(
    student_logits: Array,
    teacher_logits: Array,
    labels: Array,
    *,
    temperature: float = 4.0,
    target_weight: float = 1.0,
    non_target_weight: float = 8.0,
) -> Array:
    """T² times a weighted sum of the target and non-target KL divergences. Zhao et al., 2022.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C]. Gets no gradient.
        labels: [B] class indices y.
        temperature: T, which divides the student's and the teacher's logits.
        target_weight: The weight of the KL on [p_y, 1 - p_y].
        non_target_weight: The weight of the KL over the classes other than y.

    Returns:
        A float32 scalar.
    """
    scaled_student_logits, scaled_teacher_logits = _apply_temperature(student_logits, teacher_logits, temperature)
    is_target = jax.nn.one_hot(labels, scaled_student_logits.shape[1], dtype=bool)

    def compute_target_logit(scores: Array) -> Array:
        non_target_logit = jax.nn.logsumexp(jnp.where(is_target, MASKED_LOGIT, scores), -1)
        return jnp.sum(scores * is_target, -1) - non_target_logit

    target_kl = bernoulli_kl(compute_target_logit(scaled_student_logits), compute_target_logit(scaled_teacher_logits))
    non_target_kl = softmax_kl(scaled_student_logits, scaled_teacher_logits, ~is_target)
    return temperature**2 * jnp.mean(target_weight * target_kl + non_target_weight * non_target_kl)


def dist_correlation(student_logits: Array, teacher_logits: Array, *, temperature: float = 4.0) -> Array:
    """T² · (2 - mean row Pearson - mean column Pearson) of the probabilities. Huang et al., 2022.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C]. Gets no gradient.
        temperature: T, which divides the student's and the teacher's logits.

    Returns:
        A float32 scalar.
    """
    student_probabilities, teacher_probabilities = map(
        jax.nn.softmax, _apply_temperature(student_logits, teacher_logits, temperature)
    )

    def compute_pearson(axis: int) -> Array:
        return jnp.sum(
            _normalize_centred_values(student_probabilities, axis)
            * _normalize_centred_values(teacher_probabilities, axis),
            axis,
        ).mean()

    return temperature**2 * (2 - compute_pearson(0) - compute_pearson(1))
