"""The generator's loss terms and their weights."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from kd_jax import losses
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator import GeneratorOutputs
from kd_jax.models import Outputs
from kd_jax.training import Metrics
from kd_jax.zoo import Model


@dataclasses.dataclass(frozen=True)
class GeneratorLossWeights:
    """The weight of each term of the generator's loss. The first four terms are from DAFL and the dual GAN.

    Attributes:
        one_hot: Cross-entropy between the teachers' predictions and their hard labels.
        activation: The negative mean absolute value of the teachers' embeddings.
        entropy: The negative entropy of the batch's mean prediction.
        discrete: The mean label probability, which favours sparse labels. Multi-label teachers only.
        tone: The distance of the pixel statistics from those of the teachers' training images. It replaces the final
            BatchNorm of the papers' generators.
        drawn: The class-conditional loss: cross-entropy against the labels that the generator is conditioned on.
        statistics: The distance of the teachers' activation statistics from their BatchNorm running statistics.
        adversarial: The negative KL divergence between teachers and student, where they predict the same label.
        pixel_spread: The negative log distance from each image to its nearest neighbour in the batch.
        embedding_spread: The same for the teachers' embeddings.
    """

    one_hot: float = 0.0
    activation: float = 0.0
    entropy: float = 0.0
    discrete: float = 0.0
    tone: float = 0.0
    drawn: float = 0.0
    statistics: float = 0.0
    adversarial: float = 0.0
    pixel_spread: float = 0.0
    embedding_spread: float = 0.0

    def compute_total(self, terms: Metrics) -> Array:
        """Returns the weighted sum of scalar `terms`, whose keys are field names."""
        return sum((getattr(self, term_name) * term_value for term_name, term_value in terms.items()), jnp.zeros(()))


def compute_generator_losses(
    weights: GeneratorLossWeights,
    ensemble: Ensemble,
    generator_outputs: GeneratorOutputs,
    student: Model | None = None,
    augmented_images: Array | None = None,
) -> tuple[Metrics, list[Outputs]]:
    """Computes the loss terms whose weight is not zero.

    Args:
        weights: Selects the terms.
        ensemble: The teachers. If `weights.statistics` is not zero, their BatchNorm layers must not be folded.
        generator_outputs: The generated batch.
        student: The student. Without one there is no adversarial term.
        augmented_images: [B, H, W, C] inputs of the teachers and the student. By default, `generator_outputs.images`.

    Returns:
        The unweighted scalar terms by name, and each teacher's outputs.
    """
    images = generator_outputs.images if augmented_images is None else augmented_images
    teacher_outputs, statistics_loss = ensemble.apply_with_statistics_loss(images)
    multi_label = ensemble.multi_label
    merged_logits = ensemble.merge_outputs(teacher_outputs)
    embeddings = [outputs.embedding for outputs in teacher_outputs]
    # Every label of a multi-label teacher is evidence of a realistic image, including those outside `ensemble.labels`.
    all_logits = jnp.concatenate([outputs.logits for outputs in teacher_outputs], -1) if multi_label else merged_logits

    def compute_class_conditional_loss() -> Array:
        if multi_label:  # Summed over labels, to match the scale of a softmax cross-entropy.
            return losses.cross_entropy(merged_logits, generator_outputs.target_labels, multi_label=True) * len(
                ensemble.labels
            )
        return losses.cross_entropy(merged_logits, generator_outputs.target_labels.argmax(-1))

    def compute_pixel_statistics_loss() -> Array:
        mean, std = ensemble.pixel_statistics
        return losses.statistics_loss(generator_outputs.images, mean=mean, variance=std**2)

    loss_functions = {
        "one_hot": lambda: losses.one_hot_loss(all_logits, multi_label=multi_label),
        "activation": lambda: jnp.stack([losses.activation_loss(embedding) for embedding in embeddings]).mean(),
        "entropy": lambda: losses.entropy_loss(all_logits, multi_label=multi_label),
        "tone": compute_pixel_statistics_loss,
        "drawn": compute_class_conditional_loss,
        "pixel_spread": lambda: losses.spread_loss(generator_outputs.images),
        "embedding_spread": lambda: losses.spread_loss(jnp.concatenate(embeddings, -1)),
        "statistics": lambda: statistics_loss,
    }
    if multi_label:
        loss_functions["discrete"] = lambda: losses.discrete_loss(all_logits)
    if student:
        loss_functions["adversarial"] = lambda: losses.adversarial_loss(
            student(images).logits, merged_logits, multi_label=multi_label
        )
    return {
        term_name: loss_function() for term_name, loss_function in loss_functions.items() if getattr(weights, term_name)
    }, teacher_outputs
