"""Merging an ensemble into any given student: on real images, on noise, or with a generator."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kd_jax import zoo
from kd_jax.amalgamate.calibration import Calibration, attach_gate, calibrate_ensemble
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator import BoundGenerator, ConcatenatedGenerator
from kd_jax.amalgamate.generator_task import DEFAULT_GENERATOR_CONFIG, GeneratorConfig, GeneratorTask
from kd_jax.amalgamate.tasks import EnsembleDistillationTask, GeneratorStudentTask, MergeConstants
from kd_jax.data import AUGMENTATIONS, ArrayOrLazy, Augment, Batches
from kd_jax.errors import UserError
from kd_jax.training import Plan, Stages, Task


class MergeResult(NamedTuple):
    """The result of merging.

    Attributes:
        student: The trained classifier of the ensemble's labels.
        generator: The trained generator, if the method has one.
        branch_indices: For the dual GAN, the number of shared blocks that precede each teacher's branch.
        losses: For the dual GAN, the [num_blocks, num_teachers] converged losses.
        calibrated_ensemble: The teachers with their gate, if they were calibrated.
    """

    student: zoo.Model
    generator: BoundGenerator | ConcatenatedGenerator | None = None
    branch_indices: tuple[int, ...] = ()
    losses: np.ndarray | None = None
    calibrated_ensemble: Ensemble | None = None


def train_stage(
    stages: Stages, stage_name: str, task: Task, constants: Any, plan: Plan, seed: int, batches: Any = None
) -> dict[str, Any]:
    """Trains `task` as a cached stage.

    Args:
        stages: The stage cache.
        stage_name: The stage name.
        task: The task to train.
        constants: The pytree that every step receives unchanged.
        plan: Provides `steps` and `steps_per_call`.
        seed: The random seed.
        batches: `Batches`, a tuple of them, or None if the task generates its inputs.

    Returns:
        The task's result.
    """
    return stages.train(
        stage_name, task, constants, batches, steps=plan.steps, steps_per_call=plan.steps_per_call, seed=seed
    )


def _train_on_batches(
    student: zoo.Model,
    ensemble: Ensemble,
    task: EnsembleDistillationTask,
    batches: Any,
    seed: int,
    stages: Stages,
    stage_name: str = "student",
) -> zoo.Model:
    constants = MergeConstants(student, ensemble.fold_batch_norm())
    return student.replace_variables(
        train_stage(stages, stage_name, task, constants, task.plan, seed, batches)["student"]
    )


def _validate_images(images: ArrayOrLazy | None, ensemble: Ensemble) -> None:
    shape = ensemble.geometry.shape
    if images is not None and (not len(images) or images.shape[1:] != shape):
        raise UserError(f"images must be one or more images of shape {shape}, got shape {images.shape}.")


def _create_pool_batches(
    calibration: Calibration, images: ArrayOrLazy | None, batch_size: int, seed: int
) -> Batches | tuple[Batches, Batches]:
    """Returns batches of the calibration's pools, paired with batches of `images` if there are any."""
    pool_batches = Batches(calibration.images, batch_size, seed)
    return pool_batches if images is None else (pool_batches, Batches(images, batch_size, seed))


def imitate(
    student: zoo.Model,
    ensemble: Ensemble,
    imitation: EnsembleDistillationTask,
    images: ArrayOrLazy | None = None,
    *,
    seed: int = 0,
    stages: Stages | None = None,
) -> MergeResult:
    """Distils an ensemble into a student without a generator. It requires no gradients of the teachers.

    Args:
        student: A classifier of `ensemble.labels`, with its initial weights.
        ensemble: The teachers, which this function does not calibrate.
        imitation: The student's plan, augmentation and loss.
        images: [N, H, W, C] unlabelled uint8 images. If None, Gaussian noise with the teachers' pixel statistics.
        seed: Determines the batch order and every PRNG key.
        stages: The cache of results and checkpoints. By default, a temporary one.

    Returns:
        The trained student.
    """
    batches = None if images is None else Batches(images, imitation.plan.batch_size, seed)
    return MergeResult(_train_on_batches(student, ensemble, imitation, batches, seed, stages or Stages()))


def synthesize(
    student: zoo.Model,
    ensemble: Ensemble,
    imitation: EnsembleDistillationTask,
    generation: GeneratorConfig = DEFAULT_GENERATOR_CONFIG,
    *,
    images: ArrayOrLazy | None = None,
    calibrate: bool = True,
    seed: int = 0,
    stages: Stages | None = None,
) -> MergeResult:
    """Distils an ensemble into a student on generated images.

    If the ensemble needs calibration, the student is trained on the images of `calibrate_ensemble`. Otherwise one
    generator is trained together with the student. DAFL is the special case with its loss weights and `replay=1`.

    Args:
        student: A classifier of `ensemble.labels`, with its initial weights.
        ensemble: The teachers.
        imitation: The student's plan, augmentation and loss.
        generation: The generator's hyperparameters.
        images: Optional [N, H, W, C] unlabelled uint8 images of `ensemble.geometry`, for half of each student batch.
        calibrate: If false, softmax teachers of different classes are merged by their centred logits.
        seed: Determines every PRNG key.
        stages: The cache of results and checkpoints. By default, a temporary one.

    Returns:
        The trained student and generator, and the calibrated ensemble if there is one.
    """
    ensemble.validate_differentiable()
    _validate_images(images, ensemble)
    geometry, plan, stages = ensemble.geometry, imitation.plan, stages or Stages()
    if calibrate and ensemble.needs_calibration:
        calibration = calibrate_ensemble(ensemble, generation, augment=imitation.augment, seed=seed, stages=stages)
        batches = _create_pool_batches(calibration, images, plan.batch_size, seed)
        student = _train_on_batches(student, calibration.ensemble, imitation, batches, seed, stages)
        return MergeResult(student, calibration.generator, calibrated_ensemble=calibration.ensemble)

    module = generation.create_generator(geometry, len(ensemble.labels), ensemble.multi_label)
    generator_task = GeneratorTask(
        module,
        generation.plan.replace(steps=plan.steps, accumulation_steps=plan.accumulation_steps),
        generation.weights,
        generation.compute_replay_capacity(geometry),
        AUGMENTATIONS["none" if Augment.create(imitation.augment).is_identity else "gentle"],
    )
    task = GeneratorStudentTask(generator_task, imitation)
    constants = MergeConstants(
        student, ensemble.fold_batch_norm(), unfolded_ensemble=ensemble if generation.weights.statistics else None
    )
    real_batches = None if images is None else Batches(images, task.student_batch_size, seed)
    variables = train_stage(stages, "generator and student", task, constants, plan, seed, real_batches)
    return MergeResult(student.replace_variables(variables["student"]), BoundGenerator(module, variables["generator"]))


def synthesize_branches(
    branches: Sequence[zoo.Model],
    ensemble: Ensemble,
    imitation: EnsembleDistillationTask,
    generation: GeneratorConfig = DEFAULT_GENERATOR_CONFIG,
    *,
    images: ArrayOrLazy | None = None,
    seed: int = 0,
    stages: Stages | None = None,
) -> MergeResult:
    """Distils each softmax teacher into its own branch, and calibrates the branches against each other.

    Every branch is trained on all pools of `calibrate_ensemble`, since the gate also depends on a teacher's outputs for
    the other teachers' images.

    Args:
        branches: For each of `ensemble.teachers`, a classifier of all its classes, with its initial weights.
        ensemble: Softmax teachers whose selected labels differ.
        imitation: The plan, augmentation and loss of each branch.
        generation: The hyperparameters of each generator.
        images: Optional [N, H, W, C] unlabelled uint8 images of `ensemble.geometry`, for half of each batch.
        seed: Determines every PRNG key.
        stages: The cache of results and checkpoints. By default, a temporary one.

    Returns:
        The branches and their gate as one student, the generators, and the calibrated teachers.
    """
    branch_classes, teacher_classes = ([model.classes for model in models] for models in (branches, ensemble.teachers))
    if branch_classes != teacher_classes:
        raise UserError(f"branches must have the teachers' classes, {teacher_classes}, got {branch_classes}.")
    _validate_images(images, ensemble)
    stages = stages or Stages()
    calibration = calibrate_ensemble(ensemble, generation, augment=imitation.augment, seed=seed, stages=stages)
    batches = _create_pool_batches(calibration, images, imitation.plan.batch_size, seed)
    trained_branches = []
    for index, branch in enumerate(branches):
        teacher = ensemble.isolate_teacher(index)
        student = dataclasses.replace(branch, classes=teacher.labels)
        student = _train_on_batches(student, teacher, imitation, batches, seed, stages, f"branch {index + 1}")
        trained_branches.append(branch.replace_variables(student.variables))
    branch_ensemble = Ensemble(tuple(trained_branches), ensemble.labels)
    augment = Augment.create(imitation.augment)
    branch_ensemble = attach_gate(branch_ensemble, calibration.images, augment, stages, "branch calibration")
    return MergeResult(
        branch_ensemble.convert_to_model(), calibration.generator, calibrated_ensemble=calibration.ensemble
    )
