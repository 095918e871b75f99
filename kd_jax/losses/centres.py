"""ReFilled's second stage: the teacher's embedding as a classifier of the student's classes."""

from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.errors import validate_choice
from kd_jax.losses._math import (
    cast_and_detach_teacher,
    compute_gram_matrix,
    compute_squared_distances,
    softmax_kl,
    unit,
)


def compute_class_centres(embedding: Array, labels: Array, num_classes: int) -> Array:
    """Computes the mean embedding of each class.

    Args:
        embedding: [B, D].
        labels: [B] class indices, or [B, num_classes] one-hot or multi-hot labels.
        num_classes: The number of classes.

    Returns:
        [num_classes, D] means. A class without examples has a zero mean.
    """
    membership = (labels if labels.ndim == 2 else jax.nn.one_hot(labels, num_classes)).T.astype(embedding.dtype)
    return compute_gram_matrix(membership, embedding.T) / jnp.maximum(membership.sum(1, keepdims=True), 1)


def local_ncm_kl(
    student_logits: Array,
    teacher_embedding: Array,
    labels: Array,
    *,
    temperature: float = 2.0,
    score: Literal["dot", "distance"] = "dot",
    centres: Array | None = None,
) -> Array:
    """The mean KL from the teacher's nearest-class-mean classifier, over the classes in the batch.

    There is no T² factor. Ye, Lu and Zhan, CVPR 2020.

    Args:
        student_logits: [B, C].
        teacher_embedding: [B, E]. Gets no gradient. Its L2 norm acts as a second temperature.
        labels: [B] class indices in [0, C).
        temperature: Divides the student's and the teacher's scores.
        score: "dot" is the product with the L2-normalized centre, as in the authors' code; "distance" is
            minus the squared distance to the centre, as in the paper.
        centres: [C, E] centres of the whole training set, the authors' later variant. The softmax
            then covers all classes.

    Returns:
        A float32 scalar.
    """
    chex.assert_rank([student_logits, teacher_embedding, labels], [2, 2, 1])
    logits, embedding = cast_and_detach_teacher(student_logits, teacher_embedding)
    is_present: Array | bool = True
    if centres is None:
        centres = compute_class_centres(embedding, labels, logits.shape[1])
        is_present = jax.nn.one_hot(labels, logits.shape[1], dtype=bool).any(0)
    validate_choice("score", score, ("dot", "distance"))
    centres = jax.lax.stop_gradient(centres)
    teacher_scores = (
        compute_gram_matrix(embedding, unit(centres))
        if score == "dot"
        else -compute_squared_distances(embedding, centres)
    )
    return softmax_kl(logits / temperature, teacher_scores / temperature, is_present).mean()
