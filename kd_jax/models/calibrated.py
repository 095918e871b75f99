"""Softmax classifiers of different classes, whose logits are rescaled and offset so that they are comparable."""

from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models import adapter
from kd_jax.models.base import Network, Outputs, apply_head
from kd_jax.models.branched import LabelIndices, merge_logits
from kd_jax.models.input_transform import transform_images


def merge_scaled_logits(teacher_outputs: Sequence[Outputs], logit_scales: Array, label_indices: LabelIndices) -> Array:
    """Returns `merge_logits` of softmax teachers, whose logits are multiplied by the [num_teachers] `logit_scales`."""
    scaled_logits = [scale * outputs.logits for scale, outputs in zip(logit_scales, teacher_outputs)]
    return merge_logits(scaled_logits, label_indices, multi_label=False)


def concatenate_embeddings(teacher_outputs: Sequence[Outputs]) -> Array:
    """Returns the gate's [B, E] input: all teachers' embeddings."""
    return jnp.concatenate([outputs.embedding for outputs in teacher_outputs], -1)


class CalibratedEnsemble(Network):
    """Adds a linear gate on the teachers' concatenated embeddings to their centred and rescaled logits.

    Its input is floats in [0, 1], to which it applies each teacher's preprocessing.

    Attributes:
        teachers: The softmax classifiers.
        transforms: For each teacher, the `decoded_shape`, `input_shape`, `mean` and `std` of `transform_images`.
        label_indices: [num_teachers, num_labels] indices into the teachers' logits, or -1.
    """

    has_replaceable_head: ClassVar[bool] = False
    teachers: tuple[nn.Module, ...] = ()
    transforms: tuple[tuple[tuple, ...], ...] = ()
    label_indices: LabelIndices = ()

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Outputs:  # type: ignore[override]
        teacher_outputs = [
            adapter.call_module(teacher, transform_images(x, *transform), train)
            for teacher, transform in zip(self.teachers, self.transforms)
        ]
        logit_scales = self.param("logit_scales", nn.initializers.ones, (len(self.teachers),))
        embedding = concatenate_embeddings(teacher_outputs)
        logits = merge_scaled_logits(teacher_outputs, logit_scales, self.label_indices)
        return Outputs(logits + apply_head(embedding, self.outputs), embedding)
