"""Training a student from a teacher, in one or two stages."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax import Array

from kd_jax.data import Augment, Dataset
from kd_jax.data.balancing import BalanceMode, compute_class_prior
from kd_jax.distill.batches import create_batches
from kd_jax.distill.methods import Method, parse_method
from kd_jax.distill.simkd import attach_teacher_head, validate_head_reuse
from kd_jax.distill.task import DistillationConstants, DistillationTask, OutputShapes
from kd_jax.distill.teacher_outputs import TeacherOutputs
from kd_jax.errors import UserError, format_name_list
from kd_jax.training import Plan, Stages, make_validation_fn
from kd_jax.zoo import Model

_FIRST_STAGE_SEED_OFFSET = 2**20
_TEACHER_LOGIT_INPUTS = ("teacher_logits", "teacher_strong_logits")


def validate_method(method: Method, student: Model, teacher: Model) -> None:
    """Checks that `student` and `teacher` provide the inputs that `method` requires.

    Raises:
        UserError: If a required input is unavailable. The message names the terms that require it.
    """
    missing_classes = [class_name for class_name in student.classes if class_name not in teacher.classes]
    classifier_terms = method.find_terms_requiring(*_TEACHER_LOGIT_INPUTS) + ["simkd"] * method.reuses_teacher_head
    if missing_classes and classifier_terms:
        usage_description = "reuses the teacher's head" if method.reuses_teacher_head else "compares logits"
        raise UserError(
            f"{format_name_list(classifier_terms)} {usage_description}, but the teacher lacks the classes "
            f"{format_name_list(missing_classes, 5)}. Use a method on embeddings, such as refilled or rkd."
        )
    if student.multi_label and (
        single_label_terms := classifier_terms + method.find_terms_requiring("labels", "example_labels")
    ):
        raise UserError(
            f"{format_name_list(single_label_terms)} requires one label per image, "
            "but student.multi_label is True. For multi-label data, use embedding or rkd."
        )
    if method.reuses_teacher_head:
        validate_head_reuse(student, teacher)
    for role, model in (("student", student), ("teacher", teacher)):
        if not any(term.count_required_feature_maps(role) for term in method.all_terms):
            continue
        feature_map_count = len(model.infer_output_shapes().features)
        for term in method.all_terms:
            if (required_feature_map_count := term.count_required_feature_maps(role)) > feature_map_count:
                raise UserError(
                    f"{term.name} requires at least {required_feature_map_count} feature maps, "
                    f"but the {role} returns {feature_map_count}."
                )


def _create_constants(
    student: Model, teacher_outputs: TeacherOutputs, method: Method, is_online: bool
) -> DistillationConstants:
    teacher = teacher_outputs.teacher
    compared_classes = student.classes if method.find_terms_requiring(*_TEACHER_LOGIT_INPUTS) else ()
    stored_shapes = OutputShapes((len(teacher.classes),), teacher_outputs.statistics.mean.shape)
    return DistillationConstants(
        student,
        teacher_outputs.statistics,
        teacher_class_indices=np.array(
            [teacher.classes.index(class_name) for class_name in compared_classes], np.int32
        ),
        example_labels=np.concatenate([transfer_set.labels for transfer_set in teacher_outputs.transfer_sets]),
        teacher_shapes=OutputShapes.from_model(teacher) if is_online else stored_shapes,
    )


def distil(
    student: Model,
    teaching: TeacherOutputs,
    method: Method | str = "refilled+2*embedding",
    val: Dataset | None = None,
    *,
    plan: Plan = Plan(),
    augment: Augment | Callable[[Array, Array], Array] = Augment(),
    smoothing: float = 0.0,
    balance: BalanceMode = "auto",
    online: bool = False,
    seed: int = 0,
    stages: Stages | None = None,
    name: str = "student",
) -> list[Model]:
    """Trains a student with a distillation method.

    Args:
        student: The initial model.
        teaching: The result of `study`.
        method: A `Method`, or a string for `parse_method`.
        val: Scored periodically during the last stage, for the log only.
        plan: The stages divide `plan.steps` between them, and each starts with a new optimizer state. Each step
            takes `plan.batch_size` labelled images, and as many unlabelled ones if there are any.
        augment: An `Augment`, or a `function(images, key)`.
        smoothing: The label smoothing of cross-entropy.
        balance: Whether to compensate for unequal class sizes by logit adjustment in the cross-entropy.
            "auto" does so if `data.is_imbalanced`.
        online: Run the teacher on every augmented batch, instead of reading its stored outputs for the unaugmented
            images. Mixup, CutMix and `Method.requires_online_teacher` enable it.
        seed: Determines the batch order, the augmentation and the initialization of the terms' modules.
        stages: The cache for results and checkpoints. By default it is temporary.
        name: The prefix of the stage names.

    Returns:
        The student after each stage. The last one is the trained student. With "simkd", each includes the projector
        and the teacher's head.
    """
    stages, augment = stages or Stages(), Augment.create(augment)
    method = parse_method(method) if isinstance(method, str) else method
    validate_method(method, student, teaching.teacher)
    online = online or augment.is_mixing or method.requires_online_teacher
    augment = dataclasses.replace(augment, mixup=augment.mixup or method.mixup)
    frozen_layers: tuple[str, ...] = ()
    if method.reuses_teacher_head:
        student, frozen_layers = attach_teacher_head(student, teaching.teacher, seed), ("head",)
    class_prior = compute_class_prior(balance, teaching.transfer_sets[0].labels, len(teaching.classes))
    constants = _create_constants(student, teaching, method, online)

    def train_stage(
        stage_name: str, model: Model, task: DistillationTask, stage_seed: int, stage_val: Dataset | None
    ) -> Model:
        batches = create_batches(
            teaching,
            augment,
            batch_size=plan.batch_size,
            online=online,
            seed=stage_seed,
            has_strong_view=Method(task.terms).requires_strong_view,
        )
        variables = stages.train(
            stage_name,
            task,
            constants.replace(student=model),  # type: ignore[attr-defined]
            batches,
            steps=task.plan.steps,
            steps_per_call=plan.steps_per_call,
            seed=stage_seed,
            evaluate=make_validation_fn(model, stage_val),
        )
        return model.replace_variables(variables)

    students = []
    first_stage_steps = min(round(method.first_stage * plan.steps), plan.steps - 1)
    if first_stage_steps:
        first_stage_plan = plan.replace(steps=first_stage_steps)
        task = DistillationTask(method.first_stage_terms, 0.0, first_stage_plan, frozen_layers=frozen_layers)
        student = train_stage(f"{name}, stage 1", student, task, seed + _FIRST_STAGE_SEED_OFFSET, None)
        students.append(student)
        name = f"{name}, stage 2"
    last_stage_plan = plan.replace(steps=plan.steps - first_stage_steps)
    task = DistillationTask(method.terms, method.label_weight, last_stage_plan, smoothing, class_prior, frozen_layers)
    # The last stage has the batches and keys of the baseline, which makes their comparison paired.
    return [*students, train_stage(name, student, task, seed, val)]
