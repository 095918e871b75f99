"""Losses that train a generator to produce in-distribution inputs for a teacher.

Chen et al., "Data-Free Learning of Student Networks", 2019, and Ye et al., "Data-Free Knowledge
Amalgamation via Group-Stack Dual-GAN", 2020. Gradients flow through the teacher's outputs.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.losses._math import bernoulli_kl, compute_safe_sqrt, compute_squared_distances, softmax_kl
from kd_jax.losses.supervised import cross_entropy


def one_hot_loss(logits: Array, *, multi_label: bool = True) -> Array:
    """The cross-entropy of logits against their hard predictions.

    Args:
        logits: [B, C].
        multi_label: Threshold each sigmoid at 0.5 instead of taking the argmax.

    Returns:
        A float32 scalar.
    """
    chex.assert_rank(logits, 2)
    labels = (logits >= 0).astype(jnp.float32) if multi_label else logits.argmax(-1)
    return cross_entropy(logits, labels, multi_label=multi_label)


def discrete_loss(logits: Array) -> Array:
    """The mean sigmoid probability, which favours few labels per image.

    The paper's formula has a minus sign, which would favour many labels, contrary to its stated aim.

    Args:
        logits: [B, C].

    Returns:
        A float32 scalar.
    """
    return jax.nn.sigmoid(jnp.asarray(logits, jnp.float32)).mean()


def activation_loss(embedding: Array) -> Array:
    """The negative mean absolute value of the teacher's embedding.

    Args:
        embedding: [B, E].

    Returns:
        A float32 scalar.
    """
    return -jnp.abs(jnp.asarray(embedding, jnp.float32)).mean()


def entropy_loss(logits: Array, *, multi_label: bool = True) -> Array:
    """Σ p log p of the batch's mean prediction p, which is minimal when labels are used evenly.

    Args:
        logits: [B, C].
        multi_label: Apply a sigmoid to each logit instead of a softmax.

    Returns:
        A float32 scalar.
    """
    chex.assert_rank(logits, 2)
    mean_probabilities = (jax.nn.sigmoid if multi_label else jax.nn.softmax)(jnp.asarray(logits, jnp.float32)).mean(0)
    return jnp.sum(mean_probabilities * jnp.log(mean_probabilities + 1e-12))


def spread_loss(features: Array) -> Array:
    """The negative mean log distance from each example to its nearest neighbour in the batch.

    This is the negated Kozachenko-Leonenko entropy estimate. Its gradient grows as two examples converge.

    Args:
        features: [B, ...], flattened per example.

    Returns:
        A float32 scalar.
    """
    x = jnp.asarray(features, jnp.float32).reshape(len(features), -1)
    x -= x.mean(0)
    nearest_squared_distances = jnp.where(jnp.eye(len(x), dtype=bool), jnp.inf, compute_squared_distances(x, x)).min(1)
    return -jnp.log(nearest_squared_distances / x.shape[1] + 1e-6).mean() / 2


def statistics_loss(activations: Array, *, mean: Array, variance: Array) -> Array:
    """The RMS difference of the activations' means and standard deviations from BatchNorm's running statistics.

    After Yin et al., "Dreaming to Distill", 2020, but in units of the running standard deviation, so that the
    loss weight is independent of the teacher.

    Args:
        activations: [..., C] inputs of a BatchNorm layer.
        mean: [C] running means.
        variance: [C] running variances.

    Returns:
        A float32 scalar.
    """
    x = jnp.asarray(activations, jnp.float32).reshape(-1, activations.shape[-1])
    batch_mean, running_std = x.mean(0), jnp.sqrt(variance + 1e-5)
    batch_std = jnp.sqrt(jnp.maximum(jnp.mean(x * x, 0) - batch_mean**2, 0) + 1e-5)
    mean_error, std_error = (batch_mean - mean) / running_std, batch_std / running_std - 1
    return compute_safe_sqrt(jnp.mean(mean_error**2 + std_error**2))


def prediction_kl(
    student_logits: Array, teacher_logits: Array, *, multi_label: bool, temperature: float = 1.0
) -> Array:
    """T² times the KL from the teacher's prediction to the student's, per example.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C].
        multi_label: Sum the Bernoulli KL over the labels instead of comparing softmaxes.
        temperature: T, which divides the student's and the teacher's logits.

    Returns:
        [B] divergences.
    """
    scaled_student_logits, scaled_teacher_logits = student_logits / temperature, teacher_logits / temperature
    return temperature**2 * (
        bernoulli_kl(scaled_student_logits, scaled_teacher_logits).sum(-1)
        if multi_label
        else softmax_kl(scaled_student_logits, scaled_teacher_logits)
    )


def adversarial_loss(student_logits: Array, teacher_logits: Array, *, multi_label: bool = False) -> Array:
    """The negative KL over the predictions on which student and teacher agree.

    It moves generated images towards decision boundaries that the student has not learned. Where the two already
    disagree, more divergence would only move the images out of distribution.

    Args:
        student_logits: [B, C].
        teacher_logits: [B, C].
        multi_label: Apply a sigmoid to each logit instead of a softmax.

    Returns:
        A float32 scalar.
    """
    student_logits_float32, teacher_logits_float32 = (
        jnp.asarray(logits, jnp.float32) for logits in (student_logits, teacher_logits)
    )
    if multi_label:
        return -jnp.mean(
            bernoulli_kl(student_logits_float32, teacher_logits_float32)
            * ((student_logits_float32 > 0) == (teacher_logits_float32 > 0))
        )
    return -jnp.mean(
        softmax_kl(student_logits_float32, teacher_logits_float32)
        * (student_logits_float32.argmax(-1) == teacher_logits_float32.argmax(-1))
    )
