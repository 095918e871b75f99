"""The stages of the group-stack dual GAN: the generator, each block of the student, regrouping and fine-tuning."""

import dataclasses
import functools

import numpy as np
import optax

from kd_jax import zoo
from kd_jax.amalgamate import regroup
from kd_jax.amalgamate.dual_gan import DualBlockTask, GroupStackTask
from kd_jax.amalgamate.ensemble import Ensemble
from kd_jax.amalgamate.generator import BoundGenerator, Generator, Shape
from kd_jax.amalgamate.generator_task import GeneratorConfig
from kd_jax.amalgamate.merge import MergeResult, train_stage
from kd_jax.amalgamate.tasks import EnsembleDistillationTask, MergeConstants
from kd_jax.errors import UserError
from kd_jax.models import Network
from kd_jax.training import Plan, Stages

# The branches start from the teachers' trained weights, which the full learning rate would destroy.
_FINE_TUNING_RATE_DIVISOR = 10


def _get_block_shapes(ensemble: Ensemble) -> list[Shape]:
    """Returns the (height, width, channels) after each block of the first teacher, once all teachers are validated."""
    for module in (teacher.module for teacher in ensemble.teachers):
        if not isinstance(module, Network) or type(module).blocks is Network.blocks:
            raise UserError(
                f"dual_gan requires teachers that are sequences of blocks, got {type(module).__name__}. "
                "Use the default value of config.method."
            )
    teacher_shapes = [
        [feature_map.shape[1:] for feature_map in teacher.infer_output_shapes().features]
        for teacher in ensemble.teachers
    ]
    spatial_sizes = {", ".join(f"{height}x{width}" for height, width, _ in shapes) for shapes in teacher_shapes}
    if len(spatial_sizes) > 1:
        raise UserError(
            "dual_gan requires teachers whose feature maps have the same sizes, "
            f"got {' and '.join(sorted(spatial_sizes))}. Use the default value of config.method."
        )
    return teacher_shapes[0]


def _compute_fine_tuning_rate(schedule: optax.Schedule, step: int) -> float:
    return schedule(step) / _FINE_TUNING_RATE_DIVISOR


def _create_fine_tuning_plan(plan: Plan) -> Plan:
    """Returns `plan` with half the steps and a reduced learning rate, in whichever field defines that rate."""
    plan = plan.replace(steps=max(1, plan.steps // 2))
    if isinstance(plan.optimizer, optax.GradientTransformation):
        return plan.replace(optimizer=optax.chain(plan.optimizer, optax.scale(1 / _FINE_TUNING_RATE_DIVISOR)))
    if callable(plan.schedule):
        return plan.replace(schedule=functools.partial(_compute_fine_tuning_rate, plan.schedule))
    return plan.replace(learning_rate=plan.learning_rate / _FINE_TUNING_RATE_DIVISOR)


def dual_gan(
    ensemble: Ensemble,
    imitation: EnsembleDistillationTask,
    generation: GeneratorConfig,
    *,
    streams: tuple[float, float] = (1.0, 1.0),
    teacher_weights: tuple[float, ...] = (),
    budget: float = 0.0,
    seed: int = 0,
    stages: Stages | None = None,
) -> MergeResult:
    """Merges teachers by the group-stack dual GAN of Ye, Ji, Wang, Gao and Song, CVPR 2020.

    The student's shared blocks have the architecture and dtype of the first teacher.

    Args:
        ensemble: Teachers that are sequences of blocks, whose feature maps have the same spatial sizes.
        imitation: The student's settings. Half of its steps are divided among the blocks. The other half fine-tune
            the regrouped network at a tenth of the learning rate, and only they use its other fields.
        generation: The generator's loss weights and plan. The generator is unconditional, so `drawn` is unused.
        streams: The loss weights of the image stream and of the generator's feature stream.
        teacher_weights: The paper's λ: one loss weight per teacher. By default, all are 1.
        budget: The maximum ratio of the student's FLOPs to the ensemble's. 0 is no limit.
        seed: Determines the student's initial weights and every PRNG key.
        stages: The cache of results and checkpoints. By default, a temporary one.

    Returns:
        The branched student, the generator, the branch indices and each block's converged losses.
    """
    ensemble.validate_differentiable()
    stages = stages or Stages()
    block_shapes = _get_block_shapes(ensemble)
    block_count, teacher_count = len(block_shapes), len(ensemble.teachers)
    teacher_weights = tuple(teacher_weights) or (1.0,) * teacher_count
    if len(teacher_weights) != teacher_count:
        raise UserError(
            f"teacher_weights must have one value per teacher with a selected label ({teacher_count}), "
            f"got {teacher_weights}."
        )
    if not any(streams):
        raise UserError(f"streams (image_stream, feature_stream) must have a non-zero weight, got {streams}.")
    first_teacher = ensemble.teachers[0]
    backbone = zoo.create(first_teacher.module.clone(outputs=0), first_teacher.preprocessing, seed=seed)
    if budget and budget < (
        min_flops_ratio := regroup.compute_flops_ratio(backbone, ensemble, [block_count] * teacher_count)
    ):
        raise UserError(
            f"budget must be at least {min_flops_ratio:.3f}, dual_gan's FLOPs with all blocks shared, got {budget}."
        )
    folded_ensemble = ensemble.fold_batch_norm()

    # The generator's feature maps mirror the teachers', from the input of the last block back to the first block.
    module = Generator(tuple(block_shapes[-2::-1]), ensemble.geometry.shape)
    plan = generation.plan.replace(steps_per_call=generation.plan.steps_per_call or imitation.plan.steps_per_call)
    generator_task = GroupStackTask(module, plan, dataclasses.replace(generation.weights, drawn=0.0))
    generator_ensemble = ensemble if generation.weights.statistics else folded_ensemble
    generator = BoundGenerator(module, train_stage(stages, "generator", generator_task, generator_ensemble, plan, seed))

    plan = imitation.plan.replace(steps=max(1, imitation.plan.steps // 2 // block_count))
    block_results = []
    for branch_index in range(1, block_count + 1):
        block_task = DualBlockTask(branch_index, plan, *streams, teacher_weights)
        constants = MergeConstants(backbone, folded_ensemble, generator)
        block_result = train_stage(stages, f"block {branch_index}", block_task, constants, plan, seed + branch_index)
        block_results.append(block_result)
        backbone = backbone.replace_variables(
            {
                collection: layers | block_result["student"].get(collection, {})
                for collection, layers in backbone.variables.items()
            }
        )

    block_losses = np.stack([block_result["losses"] for block_result in block_results])
    branch_indices = regroup.choose_branch_indices(backbone, ensemble, block_losses, budget)
    adapter_params = [block_result["adapters"] for block_result in block_results]
    student = regroup.assemble_branched_model(backbone, ensemble, adapter_params, branch_indices)

    fine_tuning = dataclasses.replace(imitation, plan=_create_fine_tuning_plan(imitation.plan))
    constants = MergeConstants(student, folded_ensemble, generator)
    variables = train_stage(stages, "fine-tuning", fine_tuning, constants, fine_tuning.plan, seed)
    return MergeResult(student.replace_variables(variables["student"]), generator, branch_indices, block_losses)
