"""The teachers and the initial student of the `data_free` recipe."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from kd_jax import amalgamate, models, zoo
from kd_jax.errors import UserError
from kd_jax.models.convnet import SmallNet
from kd_jax.recipes.settings import RunSettings
from kd_jax.recipes.steps.architectures import log_architecture
from kd_jax.recipes.steps.initialization import (
    choose_default_architecture,
    is_checkpoint_reference,
    prepare_for_fine_tuning,
    set_input_size,
)
from kd_jax.training import Plan

_STUDENT_WIDTHS = (8, 12, 16, 24, 32, 48, 64, 96)
# The default learning rate suits training from scratch, and would overwrite a pretrained student's weights.
_PRETRAINED_LEARNING_RATE_DIVISOR = 10
# Pretrained networks downsample by up to 32, so this leaves a last feature map of 2x2.
_MIN_PRETRAINED_INPUT_SIZE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudentSettings:
    """The `student` group of the `data_free` recipe."""

    model: str
    warm_start: bool | None


class InitialStudent(NamedTuple):
    """An untrained student, the plan to train it with, and notes on both."""

    model: zoo.Model
    plan: Plan
    notes: list[str]


def open_teachers(sources: Sequence[str]) -> list[zoo.Model]:
    """Opens saved or pretrained classifiers. A single teacher without class names gets its logit indices as names."""
    teachers = []
    for source in sources:
        teacher = zoo.open_model(source)
        log_architecture(source, teacher)
        if not teacher.classes:
            logit_count = teacher.infer_output_shapes().logits.shape[1]
            if not logit_count:
                raise UserError(f"The teacher {source} has no classification head. Fine-tune it as a classifier first.")
            if len(sources) > 1:
                raise UserError(f"The teacher {source} has no class names to match with those of the other teachers.")
            teacher = dataclasses.replace(teacher, classes=tuple(map(str, range(logit_count))))
        teachers.append(teacher)
    return teachers


def describe_missing_batch_norm(teachers: Sequence[zoo.Model]) -> list[str]:
    """Returns a note for each teacher that has no BatchNorm statistics for the generator to match."""
    return [
        f"Teacher {teacher_number} ({type(teacher.module).__name__}) has no BatchNorm statistics to constrain "
        "the generator. Unlabelled images in transfer.source can compensate for that."
        for teacher_number, teacher in enumerate(teachers, 1)
        if not teacher.variables.get("batch_stats")
    ]


def _choose_architecture(budget: float, ensemble: amalgamate.Ensemble) -> tuple[str, list[str]]:
    """Returns the widest default network within `budget`. If none is, returns the narrowest, and a note."""

    def count_student_flops(architecture: str) -> int:
        module = models.build(architecture, len(ensemble.labels))
        return zoo.count_flops(zoo.create_abstract_model(module, ensemble.preprocessing))

    architectures = [choose_default_architecture(ensemble.geometry, width) for width in _STUDENT_WIDTHS]
    max_flops = (budget or 1.0) * ensemble.count_flops()
    if feasible_count := bisect.bisect_right(architectures, max_flops, key=count_student_flops):
        return architectures[feasible_count - 1], []
    return architectures[0], [f"The narrowest default student exceeds {budget=}. Set student.model."] if budget else []


def _limit_input_size(student: zoo.Model, ensemble: amalgamate.Ensemble) -> zoo.Model:
    """Reduces the student's input size to the teachers', since upsampled images only cost more FLOPs."""
    student_pixel_count, teacher_pixel_count = (
        math.prod(model.preprocessing.input_shape[:2]) for model in (student, ensemble)
    )
    input_size = max(math.isqrt(teacher_pixel_count), _MIN_PRETRAINED_INPUT_SIZE)
    return set_input_size(student, input_size) if input_size**2 < student_pixel_count else student


def create_student(
    settings: StudentSettings, budget: float, ensemble: amalgamate.Ensemble, plan: Plan, run_settings: RunSettings
) -> InitialStudent:
    """Creates a student of `ensemble.labels`.

    Args:
        settings: `model` is "auto", an architecture, or saved or pretrained weights, whose input size is reduced to
            the teachers'. A `warm_start` of None is true for softmax teachers only.
        budget: For "auto", the student's maximum FLOPs as a fraction of the teachers'. 0 means 1.
        ensemble: The teachers.
        plan: The student's plan. Its learning rate is reduced for saved or pretrained weights.
        run_settings: The seed, precision and `remat`.
    """
    labels, multi_label = ensemble.labels, ensemble.multi_label
    if settings.model != "auto" and is_checkpoint_reference(settings.model):
        student = _limit_input_size(zoo.open_model(settings.model), ensemble)
        student = prepare_for_fine_tuning(student, labels, run_settings, multi_label=multi_label)
        log_architecture(settings.model, student)
        plan = plan.replace(learning_rate=plan.learning_rate / _PRETRAINED_LEARNING_RATE_DIVISOR)
        note = f"The student starts from {settings.model}, so its learning rate is reduced to {plan.learning_rate:g}."
        return InitialStudent(student, plan, [note])
    architecture, notes = _choose_architecture(budget, ensemble) if settings.model == "auto" else (settings.model, [])
    module = models.build(architecture, len(labels), **run_settings.module_options)
    student = zoo.create(module, ensemble.preprocessing, labels, multi_label=multi_label, seed=run_settings.seed)
    log_architecture(architecture, student)
    should_warm_start = not multi_label if settings.warm_start is None else settings.warm_start
    if should_warm_start and (teacher := amalgamate.find_matching_teacher(student, ensemble)):
        student = amalgamate.copy_teacher_weights(student, teacher)
        notes.append(f"The student, {architecture}, starts from a teacher's weights.")
    return InitialStudent(student, plan, notes)


def _choose_branch_width(teacher: zoo.Model, budget: float) -> int:
    """Returns the largest width of a `SmallNet` teacher's copy within `budget`, or 0 if there is no such copy."""
    if not isinstance(teacher.module, SmallNet):
        return 0

    def count_branch_flops(width: int) -> int:
        return zoo.count_flops(zoo.create_abstract_model(teacher.module.clone(width=width), teacher.preprocessing))

    max_flops = (budget or 1.0) * zoo.count_flops(teacher)
    return (0, *_STUDENT_WIDTHS)[bisect.bisect_right(_STUDENT_WIDTHS, max_flops, key=count_branch_flops)]


def create_branches(
    settings: StudentSettings, budget: float, ensemble: amalgamate.Ensemble, run_settings: RunSettings
) -> list[zoo.Model]:
    """Creates a narrower copy of each teacher, for `amalgamate.synthesize_branches`.

    Args:
        settings: Branches require the "auto" model, and a `warm_start` that is not false.
        budget: Each branch's maximum FLOPs as a fraction of its teacher's. 0 means 1.
        ensemble: Softmax teachers, whose precision the branches keep.
        run_settings: The seed and `remat`.

    Returns:
        The branches, or an empty list unless every teacher is a `SmallNet` that has a copy within `budget`.
    """
    if settings.model != "auto" or settings.warm_start is False:
        return []
    widths = [_choose_branch_width(teacher, budget) for teacher in ensemble.teachers]
    if not all(widths):
        return []
    branches = []
    for teacher_number, (teacher, width) in enumerate(zip(ensemble.teachers, widths), 1):
        module = teacher.module.clone(width=width, remat=run_settings.remat)
        branch = zoo.create(module, teacher.preprocessing, teacher.classes, seed=run_settings.seed)
        log_architecture(f"branch {teacher_number}", branch)
        branches.append(amalgamate.copy_teacher_weights(branch, teacher))
    return branches
