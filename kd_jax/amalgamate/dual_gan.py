"""The two tasks of the group-stack dual GAN: training the generator, and training one block of the student.

Ye, Ji, Wang, Gao and Song, CVPR 2020. The paper calls a feature adapter a "teacher-level filter".
A branch index counts blocks: at branch index k, a feature map is the output of a network's first k blocks.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import losses
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator import BoundGenerator, Generator
from kd_jax.amalgamate.objective import GeneratorLossWeights, compute_generator_losses
from kd_jax.amalgamate.tasks import MergeConstants
from kd_jax.models.branched import FeatureAdapter
from kd_jax.training import Metrics, Plan, TrainState, Variables
from kd_jax.zoo import Model

# The converged loss of a block is a moving average over about this fraction of its batches.
_LOSS_AVERAGE_FRACTION = 0.1


def get_channel_count(model: Model, branch_index: int) -> int:
    """Returns the number of channels in the output of the model's first `branch_index` blocks."""
    return model.infer_output_shapes().features[branch_index - 1].shape[-1]


def _initialize_adapters(ensemble: Ensemble, branch_index: int, input_channels: int, key: Array) -> dict[str, Any]:
    """Returns the parameters of one `FeatureAdapter` per teacher, keyed by the teacher's index as a string."""
    inputs = jnp.zeros((1, 1, 1, input_channels))
    adapters = (FeatureAdapter(get_channel_count(teacher, branch_index)) for teacher in ensemble.teachers)
    return {
        str(index): adapter.init(jax.random.fold_in(key, index), inputs)["params"]
        for index, adapter in enumerate(adapters)
    }


def _apply_teacher_branches(
    ensemble: Ensemble, adapter_params: dict[str, Any], features: Array, branch_index: int
) -> list[Array]:
    """Returns each teacher's logits when the adapted `features` replace the output of its first blocks."""
    logits = []
    for index, teacher in enumerate(ensemble.teachers):
        adapter = FeatureAdapter(get_channel_count(teacher, branch_index))
        adapted_features = adapter.apply({"params": adapter_params[str(index)]}, features)
        outputs = teacher.module.apply(teacher.variables, adapted_features, start=branch_index)
        logits.append(outputs.logits)  # type: ignore[union-attr]
    return logits


def _compute_prediction_kl(logits: Array, target_logits: Array, multi_label: bool) -> Array:
    """Returns the paper's cross-entropy minus the target's entropy, which has the same gradient and a minimum of 0."""
    divergence = losses.prediction_kl(logits, jax.lax.stop_gradient(target_logits), multi_label=multi_label).mean()
    return divergence / logits.shape[1] if multi_label else divergence


@dataclasses.dataclass(frozen=True)
class GroupStackTask:
    """Trains a generator so that the teachers' predictions from each of its feature maps match those from its image.

    Attributes:
        generator: A generator whose feature maps have the shapes of the teachers', in reverse order.
        plan: The generator's step count, batch size and optimizer.
        weights: The weights of the losses on the image. The "joint" loss on the feature maps has a weight of 1.
    """

    generator: Generator
    plan: Plan
    weights: GeneratorLossWeights

    @property
    def _branch_indices(self) -> range:
        """The branch index of each of the generator's feature maps."""
        return range(len(self.generator.feature_shapes), 0, -1)

    def init(self, ensemble: Ensemble, key: Array) -> TrainState:
        """Returns one state for the generator and the adapters of every feature map and teacher."""
        adapters = {
            str(branch_index): _initialize_adapters(
                ensemble, branch_index, shape[-1], jax.random.fold_in(key, branch_index)
            )
            for branch_index, shape in zip(self._branch_indices, self.generator.feature_shapes)
        }
        params = {"generator": self.generator.init(key, key, 1)["params"], "adapters": adapters}
        return TrainState.create_from_variables({"params": params}, self.plan)

    def step(self, state: TrainState, ensemble: Ensemble, batch: None, key: Array) -> tuple[TrainState, Metrics]:
        """Updates the generator and its adapters on one generated batch.

        Args:
            state: The training state.
            ensemble: The frozen teachers.
            batch: Unused, since the images are generated.
            key: The PRNG key of this step.

        Returns:
            The new state and the scalar loss terms.
        """

        def compute_loss(variables: Variables) -> tuple[Array, Metrics, Any]:
            params = variables["params"]
            generator_outputs = BoundGenerator(self.generator, params["generator"])(key, self.plan.batch_size)
            terms, teacher_outputs = compute_generator_losses(self.weights, ensemble, generator_outputs)
            divergences = []
            for branch_index, features in zip(self._branch_indices, generator_outputs.features):
                adapter_params = params["adapters"][str(branch_index)]
                branch_logits = _apply_teacher_branches(ensemble, adapter_params, features, branch_index)
                for logits, outputs in zip(branch_logits, teacher_outputs):
                    divergences.append(_compute_prediction_kl(logits, outputs.logits, ensemble.multi_label))
            joint_loss = jnp.stack(divergences).mean()
            return self.weights.compute_total(terms) + joint_loss, terms | {"joint": joint_loss}, {}

        return state.minimize_loss(compute_loss)

    def result(self, state: TrainState) -> dict[str, Any]:
        """Returns the generator's parameters."""
        return state.params["generator"]


class _BlockState(NamedTuple):
    block: TrainState
    average_losses: Array
    # The number of batches so far. With gradient accumulation it exceeds `block.step`, which counts updates.
    batch_count: Array


@dataclasses.dataclass(frozen=True)
class DualBlockTask:
    """Trains one block of the student and one adapter per teacher. Everything else is frozen.

    Attributes:
        branch_index: The block's position in the student, counted from 1.
        plan: The block's step count, batch size and optimizer.
        image_stream: The loss weight of the input that the student's earlier blocks compute from the image.
        feature_stream: The loss weight of the generator's feature map as input. The first block has only the image.
        teacher_weights: The paper's λ: the loss weight of each teacher.
    """

    branch_index: int
    plan: Plan
    image_stream: float
    feature_stream: float
    teacher_weights: tuple[float, ...]

    def init(self, constants: MergeConstants, key: Array) -> _BlockState:
        """Returns one state for the block and its adapters."""
        student, block_name = constants.student, f"block{self.branch_index - 1}"
        channel_count = get_channel_count(student, self.branch_index)
        adapters = _initialize_adapters(constants.ensemble, self.branch_index, channel_count, key)
        block_variables = {
            collection: {block_name: layers[block_name]} for collection, layers in student.variables.items()
        }
        variables = block_variables | {"params": {"student": block_variables["params"], "adapters": adapters}}
        return _BlockState(
            TrainState.create_from_variables(variables, self.plan), jnp.zeros(len(adapters)), jnp.zeros((), jnp.int32)
        )

    def _generate_inputs(self, constants: MergeConstants, key: Array) -> tuple[Array, list[tuple[Array, float]]]:
        """Returns generated images, and the block's input and loss weight for each stream whose weight is not 0."""
        generator_outputs = constants.generator(key, self.plan.batch_size)  # type: ignore[misc]
        if self.branch_index == 1:
            return generator_outputs.images, [(constants.student.preprocessing(generator_outputs.images), 1.0)]
        # The image stream is last, because the BatchNorm statistics of the last stream are the ones that are kept.
        streams = [
            (generator_outputs.features[1 - self.branch_index], self.feature_stream),
            (constants.student(generator_outputs.images).features[self.branch_index - 2], self.image_stream),
        ]
        return generator_outputs.images, [(inputs, weight) for inputs, weight in streams if weight]

    def step(
        self, state: _BlockState, constants: MergeConstants, batch: None, key: Array
    ) -> tuple[_BlockState, Metrics]:
        """Updates one student block and its adapters on one generated batch.

        Args:
            state: The training state.
            constants: The teachers, the student and the generator.
            batch: Unused, since the images are generated.
            key: The PRNG key of this step.

        Returns:
            The new state, and each teacher's loss on the last stream as "teacher_0", "teacher_1", and so on.
        """
        ensemble = constants.ensemble
        images, streams = self._generate_inputs(constants, key)
        teacher_outputs = ensemble.apply_teachers(images)
        class_indices = [np.array([index for index in indices if index >= 0]) for indices in ensemble.label_indices]
        metric_names = [f"teacher_{index}" for index in range(len(ensemble.teachers))]

        def compute_loss(variables: Variables) -> tuple[Array, Metrics, Any]:
            params, loss = variables["params"], jnp.zeros(())
            for inputs, stream_weight in streams:
                outputs, updates = constants.student.module.apply(
                    variables | {"params": params["student"]},
                    inputs,
                    train=True,
                    start=self.branch_index - 1,
                    stop=self.branch_index,
                    mutable=["batch_stats"],
                    rngs={"dropout": key},
                )
                branch_logits = _apply_teacher_branches(
                    ensemble, params["adapters"], outputs.features[0], self.branch_index
                )
                teacher_losses = [
                    _compute_prediction_kl(logits[:, indices], targets.logits[:, indices], ensemble.multi_label)
                    for logits, targets, indices in zip(branch_logits, teacher_outputs, class_indices)
                ]
                loss += jnp.sum(stream_weight * jnp.stack(teacher_losses) * jnp.array(self.teacher_weights))
            return loss, dict(zip(metric_names, teacher_losses)), updates.get("batch_stats", {})

        block, metrics = state.block.minimize_loss(compute_loss)
        batch_count = state.batch_count + 1
        window_size = max(1.0, _LOSS_AVERAGE_FRACTION * self.plan.steps * self.plan.accumulation_steps)
        ema_rate = 1 / jnp.minimum(batch_count, window_size)
        batch_losses = jnp.stack([metrics[metric_name] for metric_name in metric_names])
        average_losses = state.average_losses + ema_rate * (batch_losses - state.average_losses)
        return _BlockState(block, average_losses, batch_count), metrics

    def result(self, state: _BlockState) -> dict[str, Any]:
        """Returns the block's variables ("student"), the "adapters", and the [num_teachers] converged "losses"."""
        params = state.block.params
        return {
            "student": state.block.variables | {"params": params["student"]},
            "adapters": params["adapters"],
            "losses": state.average_losses,
        }
