"""A domain: a set of classes and the expert classifiers trained on them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import zoo
from kd_jax.data import ArrayOrLazy, Dataset
from kd_jax.route import scores

# Keeps the weighted average defined when no expert classifies any validation image correctly.
_MIN_EXPERT_WEIGHT = 1e-3


def _compute_expert_probabilities(experts: tuple[zoo.Model, ...], images: Array) -> Array:
    return jnp.stack([jax.nn.softmax(expert(images).logits) for expert in experts], 1)


def run_experts(experts: tuple[zoo.Model, ...], images: ArrayOrLazy) -> np.ndarray:
    """Runs experts in float32, in one compiled program whose batches are sharded over the local devices.

    Args:
        experts: Classifiers with the same number of outputs.
        images: [N, H, W, C] uint8 images.

    Returns:
        [num_experts, N, num_outputs] probabilities.
    """
    experts = tuple(zoo.set_precision(expert, "float32").drop_class_names() for expert in experts)
    batch_size = zoo.choose_inference_batch_size(images.shape[1:])
    return zoo.map_batches(_compute_expert_probabilities, experts, images, batch_size).swapaxes(0, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """A weighted ensemble of classifiers with the same classes.

    Attributes:
        name: The domain's name.
        experts: The classifiers. They may have padding outputs after those of their classes.
        weights: [num_experts] weights of the experts' probabilities, normally their validation accuracies.
    """

    name: str
    experts: tuple[zoo.Model, ...]
    weights: np.ndarray

    @classmethod
    def from_validation_accuracy(cls, domain_name: str, experts: tuple[zoo.Model, ...], val: Dataset) -> Domain:
        """Creates a domain whose `weights` are the accuracies of `experts` on the validation dataset `val`."""
        predictions = run_experts(experts, val.images)[..., : len(val.classes)].argmax(-1)
        accuracies = (predictions == val.labels).mean(1)
        return cls(domain_name, experts, np.maximum(accuracies, _MIN_EXPERT_WEIGHT).astype(np.float32))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the experts' outputs."""
        return self.experts[0].classes

    def fuse_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the [N, num_classes] weighted mean of [num_experts, N, num_outputs] `probabilities`, unpadded."""
        return scores.average_probabilities(probabilities, self.weights)[:, : len(self.classes)]

    def __call__(self, images: ArrayOrLazy) -> np.ndarray:
        """Returns the ensemble's [N, num_classes] probabilities for [N, H, W, C] uint8 images."""
        return self.fuse_probabilities(run_experts(self.experts, images))
