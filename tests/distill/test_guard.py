import dataclasses

import numpy as np
import pytest

from kd_jax import distill, zoo
from kd_jax.distill.guard import train_with_guard


@pytest.fixture(scope="module")
def untrained_model(create_model):
    return create_model("small_8")


@pytest.fixture(scope="module")
def trained_teacher_outputs(teacher, digits):
    return distill.study(teacher, digits.train)


@pytest.fixture(scope="module")
def weak_teacher_outputs(trained_teacher_outputs):
    """The trained teacher, with training embeddings that carry no class information."""
    transfer_set = trained_teacher_outputs.transfer_sets[0]
    outputs = transfer_set.outputs | {"embedding": transfer_set.outputs["embedding"][:] * 0 + 1}
    return dataclasses.replace(
        trained_teacher_outputs, transfer_sets=(dataclasses.replace(transfer_set, outputs=outputs),)
    )


def fail_if_called(*_):
    pytest.fail("train_with_guard called a training callback that it should have skipped.")


def test_guard_accepts_teacher_that_outscores_baseline_without_other_checks(
    weak_teacher_outputs, untrained_model, digits
):
    students = [untrained_model]
    guard_result = train_with_guard(weak_teacher_outputs, lambda: students, baseline=untrained_model, val=digits.val)
    assert guard_result.students is students
    assert "triplet" not in guard_result.explanation


def test_guard_rejects_weak_teacher_that_ties_baseline_before_training(weak_teacher_outputs, teacher, digits):
    guard_result = train_with_guard(weak_teacher_outputs, fail_if_called, baseline=teacher, val=digits.val)
    accuracy = (zoo.logits_of(teacher, digits.val.images).argmax(1) == digits.val.labels).mean()
    assert guard_result.students == []
    assert f"the teacher scores {accuracy:.1%} and the baseline {accuracy:.1%}" in guard_result.explanation


def test_guard_rejects_weak_teacher_without_validation_images(weak_teacher_outputs, untrained_model):
    guard_result = train_with_guard(weak_teacher_outputs, fail_if_called, baseline=untrained_model)
    assert guard_result.students == []
    assert "50.0% for the teacher" in guard_result.explanation


def test_guard_accepts_teacher_with_low_triplet_error_without_baseline(
    trained_teacher_outputs, untrained_model, digits
):
    students = [untrained_model]
    assert train_with_guard(trained_teacher_outputs, lambda: students, val=digits.val).students is students


def test_guard_discards_student_that_ties_baseline(trained_teacher_outputs, teacher, digits):
    guard_result = train_with_guard(trained_teacher_outputs, lambda: [teacher], baseline=teacher, val=digits.val)
    assert guard_result.students == []
    assert guard_result.explanation.endswith("the baseline is kept.")


def test_guard_keeps_student_whose_last_stage_outscores_baseline(
    trained_teacher_outputs, teacher, untrained_model, digits
):
    # With its predictions as the labels, the last stage scores 100%.
    val = dataclasses.replace(digits.val, labels=zoo.logits_of(untrained_model, digits.val.images).argmax(1))
    students = [teacher, untrained_model]
    assert train_with_guard(trained_teacher_outputs, lambda: students, baseline=teacher, val=val).students is students


def test_guard_scores_teacher_on_teacher_val_images(weak_teacher_outputs, teacher, digits):
    # The baseline receives the images in the wrong order, and the teacher in the order of the labels.
    val = dataclasses.replace(digits.val, images=digits.val.images[:][::-1])
    students = [teacher]
    guard_result = train_with_guard(
        weak_teacher_outputs, lambda: students, baseline=teacher, val=val, teacher_val_images=digits.val.images
    )
    assert guard_result.students is students


def test_guard_accepts_teacher_when_labels_form_no_triplet(weak_teacher_outputs, untrained_model):
    transfer_set = weak_teacher_outputs.transfer_sets[0]
    single_class_set = dataclasses.replace(transfer_set, labels=transfer_set.labels * 0)
    single_class_outputs, students = (
        dataclasses.replace(weak_teacher_outputs, transfer_sets=(single_class_set,)),
        [untrained_model],
    )
    assert train_with_guard(single_class_outputs, lambda: students).students is students


def create_fold_predictor(labels, error_rate):
    """Returns a baseline that misclassifies the first `error_rate` of each fold's held-out images."""

    def predict_fold(fold):
        is_misclassified = np.arange(len(fold.held_out)) < error_rate * len(fold.held_out)
        return np.eye(10)[(labels[fold.held_out] + is_misclassified) % 10]

    return predict_fold


@pytest.mark.parametrize("has_logits", [True, False])
@pytest.mark.parametrize(("baseline_error_rate", "is_accepted"), [(0.0, False), (0.5, True)])
def test_guard_accepts_teacher_only_if_it_outscores_baseline_in_cross_validation(
    trained_teacher_outputs, teacher, digits, has_logits, baseline_error_rate, is_accepted
):
    outputs = dataclasses.replace(
        trained_teacher_outputs, teacher=teacher if has_logits else teacher.drop_class_names()
    )
    predict_baseline = create_fold_predictor(digits.train.labels, baseline_error_rate)
    guard_result = train_with_guard(
        outputs, lambda: [teacher], predict_baseline=predict_baseline, is_student_pretrained=True
    )
    assert bool(guard_result.students) == is_accepted
    assert f"and the baseline {1 - baseline_error_rate:.1%}" in guard_result.explanation


def test_guard_skips_cross_validation_for_separable_embeddings_and_untrained_student(
    trained_teacher_outputs, teacher, digits
):
    transfer_set = trained_teacher_outputs.transfer_sets[0]
    outputs = transfer_set.outputs | {"embedding": np.eye(10)[digits.train.labels]}
    separable_outputs = dataclasses.replace(
        trained_teacher_outputs, transfer_sets=(dataclasses.replace(transfer_set, outputs=outputs),)
    )
    assert train_with_guard(separable_outputs, lambda: [teacher], predict_baseline=fail_if_called).students
