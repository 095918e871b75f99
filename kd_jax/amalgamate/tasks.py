"""Tasks that distil an ensemble into a student: on given images, on noise, or on a generator's images."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kd_jax import losses, parallel
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.feature_matching import compute_feature_loss, initialize_regressors
from kd_jax.amalgamate.generator import BoundGenerator
from kd_jax.amalgamate.generator_task import GeneratorState, GeneratorTask
from kd_jax.data import Augment, convert_to_float
from kd_jax.data.augment import AugmentFunction
from kd_jax.errors import UserError
from kd_jax.training import Metrics, Plan, TrainState, Variables
from kd_jax.training.optimizers import label_parameters
from kd_jax.zoo import Model


class MergeConstants(NamedTuple):
    """The inputs of a task that training does not change.

    Attributes:
        student: The student, with its initial variables.
        ensemble: The teachers that label the student's inputs. Their BatchNorm layers may be folded.
        generator: A trained generator, for the tasks that sample from one.
        unfolded_ensemble: The teachers with their BatchNorm layers, if the generator's loss reads their statistics.
    """

    student: Model
    ensemble: Ensemble
    generator: BoundGenerator | None = None
    unfolded_ensemble: Ensemble | None = None


def _get_student_variables(variables: Variables) -> Variables:
    """Removes the regressors from the variables of an `EnsembleDistillationTask`."""
    return variables | {"params": variables["params"]["student"]}


def _interleave_batches(even_images: Array, odd_images: Array) -> Array:
    """Returns [B, H, W, C] floats with the even rows of `even_images` and the odd rows of `odd_images`."""
    is_even = jnp.arange(len(even_images))[:, None, None, None] % 2 == 0
    return jnp.where(is_even, convert_to_float(even_images), convert_to_float(odd_images))


@dataclasses.dataclass(frozen=True)
class EnsembleDistillationTask:
    """The task that minimizes the KL divergence between the ensemble's predictions and the student's.

    Attributes:
        plan: The student's step count, batch size and optimizer.
        augment: An `Augment` or a `function(images, key)`. The teachers label the augmented and mixed images.
        temperature: Divides the logits of both the ensemble and the student.
        feature_weight: The weight of `compute_feature_loss`, whose regressors are trained too and then discarded.
    """

    plan: Plan
    augment: Augment | AugmentFunction = Augment()
    temperature: float = 4.0
    feature_weight: float = 0.0

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise UserError(f"temperature must be positive, got {self.temperature}.")
        if not self.feature_weight >= 0:
            raise UserError(f"feature_weight must be non-negative, got {self.feature_weight}.")

    def init(self, constants: MergeConstants, key: Array) -> TrainState:
        """Returns one initial state for the student and the regressors."""
        student, regressors = constants.student, {}
        if self.feature_weight:
            teacher_shapes = [teacher.infer_output_shapes() for teacher in constants.ensemble.teachers]
            regressors = initialize_regressors(student.infer_output_shapes(), teacher_shapes)
        params = {"student": student.variables["params"], "regressors": regressors}
        labels = label_parameters(params, output_layers=("head", "regressors"))
        return TrainState.create_from_variables(student.variables | {"params": params}, self.plan, labels)

    def _sample_images(self, constants: MergeConstants, key: Array) -> Array:
        if constants.generator:
            return constants.generator(key, self.plan.batch_size).images
        noise = jax.random.normal(key, (self.plan.batch_size, *constants.ensemble.geometry.shape))
        mean, std = constants.ensemble.pixel_statistics
        return parallel.constrain_batch_sharding(jnp.clip(mean + std * noise, 0, 1))

    def step(
        self, state: TrainState, constants: MergeConstants, batch: Array | tuple[Array, Array] | None, key: Array
    ) -> tuple[TrainState, Metrics]:
        """Updates the student to match the ensemble on one batch.

        Args:
            state: The training state.
            constants: The teachers, the student and an optional generator.
            batch: [B, H, W, C] images, or two such batches, of which half of each is used. None samples
                `constants.generator`, or noise if there is no generator.
            key: The PRNG key of this step.

        Returns:
            The new state and the scalar metrics.
        """
        image_key, augment_key, dropout_key = jax.random.split(key, 3)
        augment, ensemble = Augment.create(self.augment), constants.ensemble
        batch = _interleave_batches(*batch) if isinstance(batch, tuple) else batch
        images = augment(self._sample_images(constants, image_key) if batch is None else batch, augment_key)
        images, _ = augment.mix(images, None, augment_key)
        teacher_outputs = ensemble.apply_teachers(images)
        teacher_logits = ensemble.merge_outputs(teacher_outputs)

        def compute_loss(variables: Variables) -> tuple[Array, Metrics, Any]:
            student = constants.student.replace_variables(_get_student_variables(variables))
            outputs, batch_stats = student.train(images, dropout_key)
            divergence = losses.prediction_kl(
                outputs.logits, teacher_logits, multi_label=ensemble.multi_label, temperature=self.temperature
            ).mean()
            if not self.feature_weight:
                return divergence, {}, batch_stats
            feature_loss = compute_feature_loss(variables["params"]["regressors"], outputs, teacher_outputs)
            terms = {"divergence": divergence, "features": feature_loss}
            return divergence + self.feature_weight * feature_loss, terms, batch_stats

        return state.minimize_loss(compute_loss)

    def result(self, state: TrainState) -> dict[str, Any]:
        """Returns the student's variables under "student"."""
        return {"student": _get_student_variables(state.variables)}


@dataclasses.dataclass(frozen=True)
class GeneratorStudentTask:
    """Trains the generator on one batch per step, and then the student on a sample of the replay buffer.

    Attributes:
        generator_task: The generator's step, with the student's `accumulation_steps`. If its `replay_batch_count` is 1,
            the student trains on the newest generated batch.
        student_task: The student's step.
    """

    generator_task: GeneratorTask
    student_task: EnsembleDistillationTask

    @property
    def student_batch_size(self) -> int:
        """The number of images in the student's batch."""
        return (
            self.student_task if self.generator_task.replay_batch_count > 1 else self.generator_task
        ).plan.batch_size

    def init(self, constants: MergeConstants, key: Array) -> tuple[GeneratorState, TrainState]:
        """Returns the initial states of the generator and the student."""
        return self.generator_task.init(constants.ensemble, key), self.student_task.init(constants, key)

    def step(
        self, state: tuple[GeneratorState, TrainState], constants: MergeConstants, batch: Array | None, key: Array
    ) -> tuple[tuple[GeneratorState, TrainState], Metrics]:
        """Updates the generator, writes its images to the replay buffer, and updates the student.

        Args:
            state: The training state.
            constants: The teachers and the student.
            batch: Optional [student_batch_size, H, W, C] real images, which replace half of the student's batch.
            key: The PRNG key of this step.

        Returns:
            The new state, and the generator's loss terms together with the student's.
        """
        generator_key, replay_key, student_key = jax.random.split(key, 3)
        (generator_state, student_state), generator_task = state, self.generator_task
        student = constants.student.replace_variables(_get_student_variables(student_state.variables))
        generator_state, terms, images = generator_task.update_generator(
            generator_state, constants.unfolded_ensemble or constants.ensemble, generator_key, student
        )
        if generator_task.replay_batch_count > 1:
            image_count = jnp.minimum(generator_state.batch_count, generator_task.replay_batch_count) * len(images)
            indices = jax.random.randint(replay_key, (self.student_batch_size,), 0, image_count)
            images = parallel.constrain_batch_sharding(generator_state.replay_buffer[indices])
        student_batch = images if batch is None else (images, batch)
        student_state, metrics = self.student_task.step(student_state, constants, student_batch, student_key)
        return (generator_state, student_state), terms | metrics

    def result(self, state: tuple[GeneratorState, TrainState]) -> dict[str, Any]:
        """Returns the student's variables under "student", and the generator's parameters under "generator"."""
        generator_state, student_state = state
        return self.student_task.result(student_state) | {"generator": generator_state.generator.params}
