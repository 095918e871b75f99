"""The generator's hyperparameters, and the task that trains it and stores its images in a replay buffer."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator import BoundGenerator, Generator, compute_feature_shapes
from kd_jax.amalgamate.objective import GeneratorLossWeights, compute_generator_losses
from kd_jax.data import Augment, Geometry
from kd_jax.errors import UserError
from kd_jax.training import Metrics, Plan, TrainState
from kd_jax.zoo import Model

_MAX_REPLAY_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class GeneratorConfig:
    """The generator's hyperparameters.

    Attributes:
        weights: The weights of its loss terms.
        plan: The generator's batch size and optimizer. A generator that is trained together with the student uses the
            student's `steps` and `accumulation_steps`.
        width: The channel count of its highest-resolution feature map. The dual GAN uses the first teacher's.
        replay: The capacity of the replay buffer, in generated batches. It is reduced to fit in 256 MiB.
        label_rate: For multi-label teachers, the probability that each label is a target of an image.
    """

    weights: GeneratorLossWeights = GeneratorLossWeights(
        drawn=0.2, statistics=10.0, adversarial=2.0, pixel_spread=1.0, embedding_spread=2.0
    )
    plan: Plan = Plan(steps=500, batch_size=32, learning_rate=0.03, weight_decay=0.0, schedule="constant")
    width: int = 8
    replay: int = 500
    label_rate: float = 0.15

    def __post_init__(self) -> None:
        for field_name in ("width", "replay"):
            if (field_value := getattr(self, field_name)) < 1:
                raise UserError(f"The generator's {field_name} must be at least 1, got {field_value}.")
        if self.plan.batch_size < 2:
            raise UserError(f"The generator's batch_size must be at least 2, got {self.plan.batch_size}.")
        if not 0 <= self.label_rate < 1:
            raise UserError(f"The generator's label_rate must be in [0, 1), got {self.label_rate}.")

    def create_generator(self, geometry: Geometry, label_count: int, multi_label: bool = False) -> Generator:
        """Returns a generator of `geometry`. It is conditioned on `label_count` labels unless `weights.drawn` is 0."""
        return Generator(
            compute_feature_shapes(geometry, self.width),
            geometry.shape,
            num_labels=label_count if self.weights.drawn else 0,
            label_rate=self.label_rate if multi_label else 0.0,
        )

    def compute_replay_capacity(self, geometry: Geometry) -> int:
        """Returns `replay`, reduced to the number of batches of `geometry` that fit in 256 MiB, but not below 2."""
        return min(self.replay, max(2, _MAX_REPLAY_BYTES // (self.plan.batch_size * math.prod(geometry.shape))))


DEFAULT_GENERATOR_CONFIG = GeneratorConfig()


class GeneratorState(NamedTuple):
    """The state of a `GeneratorTask`.

    Attributes:
        generator: The generator's parameters and optimizer state.
        replay_buffer: [capacity, H, W, C] uint8 images.
        batch_count: The number of generated batches. With gradient accumulation it exceeds `generator.step`.
    """

    generator: TrainState
    replay_buffer: Array
    batch_count: Array


@dataclasses.dataclass(frozen=True)
class GeneratorTask:
    """Trains a generator against frozen teachers, and writes each generated batch to a ring buffer.

    Attributes:
        generator: The generator module.
        plan: The generator's batch size and optimizer.
        weights: The weights of the generator's loss terms.
        replay_batch_count: The capacity of the ring buffer, in batches.
        augment: The loss is computed on augmented images, so that the generator cannot minimize it with patterns that
            depend on exact pixel positions.
        target_indices: The index in `Ensemble.labels` of each label that the generator is conditioned on. By default,
            it is conditioned on all labels.
    """

    generator: Generator
    plan: Plan
    weights: GeneratorLossWeights
    replay_batch_count: int = 1
    augment: Augment = Augment()
    target_indices: tuple[int, ...] = ()

    def init(self, ensemble: Ensemble, key: Array) -> GeneratorState:
        """Returns the generator's initial state and an empty replay buffer."""
        capacity = self.replay_batch_count * self.plan.batch_size
        return GeneratorState(
            TrainState.create_from_variables(self.generator.init(key, key, 1), self.plan),
            replay_buffer=jnp.zeros((capacity, *self.generator.image_shape), jnp.uint8),
            batch_count=jnp.zeros((), jnp.int32),
        )

    def update_generator(
        self, state: GeneratorState, ensemble: Ensemble, key: Array, student: Model | None = None
    ) -> tuple[GeneratorState, Metrics, Array]:
        """Updates the generator on one batch, and writes that batch to the replay buffer.

        Args:
            state: The training state.
            ensemble: The teachers. If `weights.statistics` is not zero, their BatchNorm layers must not be folded.
            key: The PRNG key of this step.
            student: The student of the adversarial term, which is omitted if this is None.

        Returns:
            The new state, the unweighted loss terms, and the [B, H, W, C] generated images in [0, 1].
        """
        generator_key, augment_key = jax.random.split(key)

        def compute_loss(params: Any) -> tuple[Array, tuple[Metrics, Array]]:
            outputs = BoundGenerator(self.generator, params)(generator_key, self.plan.batch_size)
            if self.target_indices and self.generator.num_labels:
                one_hot_targets = np.eye(len(ensemble.labels), dtype=np.float32)[list(self.target_indices)]
                outputs = outputs._replace(target_labels=outputs.target_labels @ one_hot_targets)
            augmented_images = self.augment(outputs.images, augment_key)
            terms, _ = compute_generator_losses(self.weights, ensemble, outputs, student, augmented_images)
            return self.weights.compute_total(terms), (terms, outputs.images)

        gradients, (terms, images) = jax.grad(compute_loss, has_aux=True)(state.generator.params)
        write_offset = state.batch_count % self.replay_batch_count * self.plan.batch_size
        replay_buffer = jax.lax.dynamic_update_slice_in_dim(
            state.replay_buffer, jnp.round(images * 255).astype(jnp.uint8), write_offset, 0
        )
        generator_state = state.generator.apply_gradients(grads=gradients)
        return GeneratorState(generator_state, replay_buffer, state.batch_count + 1), terms, images

    def step(
        self, state: GeneratorState, ensemble: Ensemble, batch: None, key: Array
    ) -> tuple[GeneratorState, Metrics]:
        """Calls `update_generator` without a student.

        Args:
            state: The training state.
            ensemble: The teachers.
            batch: Unused, since the images are generated.
            key: The PRNG key of this step.

        Returns:
            The new state, and the loss terms together with their weighted sum, "loss".
        """
        state, terms, _ = self.update_generator(state, ensemble, key)
        return state, terms | {"loss": self.weights.compute_total(terms)}

    def result(self, state: GeneratorState) -> dict[str, Any]:
        """Returns the generator's parameters under "generator", and the replay buffer under "images"."""
        return {"generator": state.generator.params, "images": state.replay_buffer}
