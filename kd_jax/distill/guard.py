"""The teacher guard: distil only from a teacher that is more accurate than the baseline."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kd_jax.data import ArrayOrLazy, Dataset, is_imbalanced, take_rows
from kd_jax.distill.teacher_outputs import TeacherOutputs, compute_teacher_scores
from kd_jax.distill.teacher_quality import evaluate_teacher
from kd_jax.training import Stages
from kd_jax.training.cross_validation import (
    Fold,
    FoldPredictor,
    compare_on_folds,
    compute_selection_score,
    create_folds,
)
from kd_jax.training.linear_probe import fit_linear_probe
from kd_jax.zoo import Model, logits_of

_ACCEPTED_MESSAGE = "The teacher is used."
_REJECTED_MESSAGE = "The teacher is NOT used: the student is trained on the labels only."


class GuardResult(NamedTuple):
    """The distilled student after each stage, or [] if the teacher was rejected; and the reasons, as sentences."""

    students: list[Model]
    explanation: str


def _predict_fold(teacher_outputs: TeacherOutputs, fold: Fold) -> np.ndarray:
    """Returns the teacher's scores for `fold.held_out`: its logits, or those of a probe fitted to `fold.train`."""
    labelled_set = teacher_outputs.transfer_sets[0]
    if teacher_outputs.has_logits:
        return teacher_outputs.select_logits(labelled_set.outputs["logits"][fold.held_out])
    embedding, class_count = labelled_set.outputs["embedding"], len(teacher_outputs.classes)
    probe = fit_linear_probe(take_rows(embedding, fold.train), labelled_set.labels[fold.train], class_count)
    return probe.compute_logits(embedding[fold.held_out])


def train_with_guard(
    teacher_outputs: TeacherOutputs,
    train_students: Callable[[], list[Model]],
    *,
    predict_baseline: FoldPredictor | None = None,
    is_student_pretrained: bool = False,
    baseline: Model | None = None,
    val: Dataset | None = None,
    teacher_val_images: ArrayOrLazy | None = None,
    stages: Stages | None = None,
) -> GuardResult:
    """Calls `train_students` if the teacher is accepted, and discards a student that does not outscore the baseline.

    The first applicable check determines the result:

    1. A teacher that outscores `baseline` on `val` is accepted.
    2. A teacher that `evaluate_teacher` finds unacceptable is rejected.
    3. With `baseline` and `val`, the student is distilled, and is kept if it outscores the baseline on `val`.
    4. A teacher whose `evaluate_teacher` result `has_low_error` is accepted, unless `is_student_pretrained`.
    5. The teacher is accepted if it outscores `predict_baseline` in cross-validation on the training images.

    If none applies, the teacher is accepted. The score is that of `compute_selection_score`.

    Args:
        teacher_outputs: The result of `study` on the labelled training images.
        train_students: Distils the student and returns it after each stage, as `distil` does.
        predict_baseline: Trains the baseline on a fold of the labelled training images, and scores its held-out images.
        is_student_pretrained: Whether the student starts from trained weights.
        baseline: The student trained on the labels only.
        val: The validation split, at the student's input size.
        teacher_val_images: The same [N, H, W, C] images at the teacher's input size. By default, `val.images`.
        stages: The cache of the teacher's outputs for the validation images.

    Returns:
        The students and the explanation. If there are no students, use the baseline.
    """
    labels, explanation, baseline_score = teacher_outputs.transfer_sets[0].labels, "", 0.0
    if is_imbalanced(labels, len(teacher_outputs.classes)):
        explanation += "The classes are imbalanced, so held-out scores are balanced accuracy. "
    if baseline and val:
        images = val.images if teacher_val_images is None else teacher_val_images
        teacher_logits = compute_teacher_scores(teacher_outputs, images, stages or Stages(), "teacher on val images")
        teacher_score = compute_selection_score(teacher_logits, val.labels)
        baseline_score = compute_selection_score(logits_of(baseline, val.images), val.labels)
        explanation += (
            f"On validation images the teacher scores {teacher_score:.1%} and the baseline {baseline_score:.1%}. "
        )
        if teacher_score > baseline_score:
            return GuardResult(train_students(), explanation + _ACCEPTED_MESSAGE)
    if quality := evaluate_teacher(teacher_outputs):
        explanation += (
            f"The triplet error on the training images is {quality.teacher_error:.1%} for the teacher "
            f"and {quality.pixel_error:.1%} for raw pixels. "
        )
        if not quality.is_acceptable:
            return GuardResult([], explanation + _REJECTED_MESSAGE)
    if baseline and val:
        students = train_students()
        if (student_score := compute_selection_score(logits_of(students[-1], val.images), val.labels)) > baseline_score:
            return GuardResult(students, explanation + _ACCEPTED_MESSAGE)
        explanation += f"The distilled student scores {student_score:.1%} on validation images, "
        return GuardResult([], explanation + "so the teacher is NOT used: the baseline is kept.")
    if predict_baseline and (is_student_pretrained or not (quality and quality.has_low_error)):
        predict_teacher = functools.partial(_predict_fold, teacher_outputs)
        if comparison := compare_on_folds(predict_teacher, predict_baseline, labels, create_folds(labels)):
            explanation += (
                f"In cross-validation on {comparison.image_count:,} images the teacher scores "
                f"{comparison.first_score:.1%} and the baseline {comparison.second_score:.1%}. "
            )
            if comparison.first_score <= comparison.second_score:
                return GuardResult([], explanation + _REJECTED_MESSAGE)
    return GuardResult(train_students(), explanation + _ACCEPTED_MESSAGE)
