"""Contrastive representation distillation: two projection heads and two memory banks."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax import losses


class CrdLoss(nn.Module):
    """CRD: each network's projected embedding is contrasted with a memory bank of the other's.

    Attributes:
        width: The dimension of the projections.
        negative_count: K, the number of negatives per anchor.
        temperature: Divides the cosine similarities.
        momentum: The weight of a bank's previous row when its example occurs in a batch.
    """

    width: int = 128
    negative_count: int = 16384
    temperature: float = 0.07
    momentum: float = 0.5

    def _initialize_bank(self, example_count: int) -> Array:
        bound = (3 / self.width) ** 0.5  # The expected squared L2 norm of a row is 1.
        return jax.random.uniform(self.make_rng("params"), (example_count, self.width), minval=-bound, maxval=bound)

    @nn.compact
    def __call__(
        self, student_embedding: Array, teacher_embedding: Array, example_indices: Array, example_labels: Array
    ) -> Array:
        embeddings = {"student": student_embedding, "teacher": jax.lax.stop_gradient(teacher_embedding)}
        projections = {
            role: losses.unit(nn.Dense(self.width, precision="highest", name=f"{role}_projection")(embedding))
            for role, embedding in embeddings.items()
        }
        banks = {
            role: self.variable("memory", f"{role}_bank", self._initialize_bank, len(example_labels))
            for role in embeddings
        }
        log_normalizers = self.variable("memory", "log_normalizers", jnp.zeros, 2)
        has_normalizers = self.variable("memory", "has_normalizers", jnp.zeros, (), bool)
        if self.is_initializing():
            return jnp.zeros(())

        contrast_options: dict[str, Any] = {
            "example_indices": example_indices,
            "example_labels": example_labels,
            "negative_count": self.negative_count,
            "temperature": self.temperature,
        }
        anchor_bank_pairs = [
            (projections["student"], banks["teacher"].value),
            (projections["teacher"], banks["student"].value),
        ]

        def estimate_log_normalizers(detached_pairs: list[tuple[Array, Array]]) -> Array:
            return jnp.stack(
                [
                    losses.estimate_log_normalizer(anchors, memory=bank, **contrast_options)
                    for anchors, bank in detached_pairs
                ]
            )

        # The normalization constant Z is estimated on the first batch, and is constant afterwards.
        stored_log_normalizers = log_normalizers.value
        log_normalizers.value = jax.lax.cond(
            has_normalizers.value,
            lambda _: stored_log_normalizers,
            estimate_log_normalizers,
            jax.lax.stop_gradient(anchor_bank_pairs),
        )
        has_normalizers.value = jnp.ones((), bool)
        student_loss, teacher_loss = (
            losses.memory_contrast(anchors, memory=bank, log_normalizer=log_normalizer, **contrast_options)
            for (anchors, bank), log_normalizer in zip(anchor_bank_pairs, log_normalizers.value)
        )
        for role, bank in banks.items():
            updated_rows = self.momentum * bank.value[example_indices] + (1 - self.momentum) * projections[role]
            bank.value = bank.value.at[example_indices].set(losses.unit(jax.lax.stop_gradient(updated_rows)))
        return student_loss + teacher_loss
