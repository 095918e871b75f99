"""Calibration of softmax teachers of different classes."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest

from kd_jax import amalgamate, data, training, zoo
from kd_jax.amalgamate.calibration import attach_gate, compute_gate
from kd_jax.errors import UserError

SGD_PLAN = training.Plan(steps=60, batch_size=32, optimizer="sgd", learning_rate=0.05, weight_decay=0.0)
GENERATOR_CONFIG = amalgamate.GeneratorConfig(
    amalgamate.GeneratorLossWeights(drawn=1.0, statistics=10.0),
    SGD_PLAN.replace(optimizer="adamw", learning_rate=0.02),
    width=4,
)


class LinearClassifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(x.reshape(len(x), -1))


def select_classes(teacher, class_slice, logit_scale=1.0):
    """Returns `teacher` with a slice of its classes, whose logits are multiplied by `logit_scale`."""
    params = teacher.variables["params"]
    head = {parameter_name: logit_scale * array[..., class_slice] for parameter_name, array in params["head"].items()}
    classes = teacher.classes[class_slice]
    return dataclasses.replace(
        teacher,
        module=teacher.module.clone(outputs=len(classes)),
        variables=teacher.variables | {"params": params | {"head": head}},
        classes=classes,
    )


def compute_accuracy(logits, dataset):
    return np.mean(logits.argmax(1) == dataset.labels)


@pytest.fixture(scope="module")
def ensemble(teacher):
    """Two teachers that share the digits 4 and 5. The second one is overconfident."""
    return amalgamate.Ensemble.from_teachers(
        [select_classes(teacher, slice(6)), select_classes(teacher, slice(4, 10), logit_scale=8.0)]
    )


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    return training.Stages(tmp_path_factory.mktemp("stages"))


@pytest.fixture(scope="module")
def merge_result(ensemble, teacher, stages):
    student = zoo.create(LinearClassifier(), teacher.preprocessing, ensemble.labels)
    task = amalgamate.EnsembleDistillationTask(SGD_PLAN.replace(steps=300), data.Augment())
    return amalgamate.synthesize(student, ensemble, task, GENERATOR_CONFIG, stages=stages)


def test_compute_gate_scales_mean_top_centred_logit_to_three():
    pool_logits = [np.array([[11.0, 9.0], [7.0, 13.0]]), np.array([[0.0, 0.0, 9.0], [0.0, 9.0, 0.0]])]
    gate = compute_gate(np.eye(2)[:, None], pool_logits, ((0, 1, -1), (-1, 0, 1)))
    np.testing.assert_allclose(gate.logit_scales, [3 / 2, 3 / 6])


def test_compute_gate_offsets_teachers_by_distance_to_their_centroids():
    rng = np.random.default_rng(0)
    embeddings, embedding = rng.normal(size=(3, 5, 4)) + rng.normal(size=(3, 1, 4)), rng.normal(size=4)
    distances = np.mean(((embedding - embeddings.mean(1)) / embeddings.std((0, 1))) ** 2, 1)
    # The first two teachers share the second label.
    gate = compute_gate(embeddings, [np.eye(2)] * 3, ((0, 1, -1, -1), (-1, 0, 1, -1), (-1, -1, -1, 0)))
    actual = embedding @ gate.kernel + gate.bias
    expected = -4.5 / 2 * np.array([distances[0], distances[:2].mean(), distances[1], distances[2]])
    np.testing.assert_allclose(actual - actual[0], expected - expected[0], atol=1e-5)


def test_compute_gate_is_finite_for_constant_channel_and_constant_logits():
    gate = compute_gate(np.array([[[0.0, 1.0]], [[0.0, 2.0]]]), [np.zeros((1, 2))] * 2, ((0, -1), (-1, 0)))
    assert all(np.isfinite(array).all() for array in gate)


@pytest.mark.parametrize(("labels", "expected"), [((), True), (("4", "5"), False), (("0", "4"), True)])
def test_ensemble_needs_calibration_only_if_teachers_labels_differ(ensemble, labels, expected):
    assert amalgamate.Ensemble.from_teachers(ensemble.teachers, labels).needs_calibration == expected


def test_calibration_corrects_overconfident_teacher(ensemble, merge_result, digits):
    uncalibrated_accuracy, calibrated_accuracy = (
        compute_accuracy(amalgamate.compute_ensemble_logits(candidate, digits.test.images), digits.test)
        for candidate in (ensemble, merge_result.calibrated_ensemble)
    )
    assert calibrated_accuracy > uncalibrated_accuracy + 0.15


def test_student_of_calibrated_ensemble_predicts_both_teachers_classes(merge_result, digits):
    predictions = zoo.logits_of(merge_result.student, digits.test.images).argmax(1)
    assert np.mean(predictions < 4) > 0.2
    assert np.mean(predictions > 5) > 0.2


def test_calibrated_logits_do_not_depend_on_teachers_logit_scale(ensemble, teacher, digits):
    rescaled_teachers = [select_classes(teacher, slice(6), logit_scale=0.2), select_classes(teacher, slice(4, 10))]
    actual, expected = (
        amalgamate.compute_ensemble_logits(
            attach_gate(candidate, digits.train.images[:64], data.Augment(shift=0.1), training.Stages(), "calibration"),
            digits.val.images,
        )
        for candidate in (amalgamate.Ensemble.from_teachers(rescaled_teachers), ensemble)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_synthesize_branches_trains_each_branch_to_match_its_teacher(ensemble, teacher, stages, digits):
    # The branches start with their teachers' negated logits, which no gate can correct.
    branches = [select_classes(teacher, class_slice, logit_scale=-0.1) for class_slice in (slice(6), slice(4, 10))]
    plan = SGD_PLAN.replace(optimizer="adamw", learning_rate=0.02)
    task = amalgamate.EnsembleDistillationTask(plan, temperature=1.0)
    merge_result = amalgamate.synthesize_branches(
        branches, ensemble, task, GENERATOR_CONFIG, images=digits.train.images, stages=stages
    )
    assert compute_accuracy(zoo.logits_of(merge_result.student, digits.test.images), digits.test) > 0.75


def test_synthesize_branches_rejects_branches_of_other_classes(ensemble):
    task = amalgamate.EnsembleDistillationTask(SGD_PLAN)
    with pytest.raises(UserError, match="branches must have the teachers' classes"):
        amalgamate.synthesize_branches(ensemble.teachers[::-1], ensemble, task)


def test_saved_ensemble_applies_each_teachers_preprocessing(merge_result, digits, tmp_path):
    first_teacher, second_teacher = merge_result.calibrated_ensemble.teachers
    preprocessing = zoo.Preprocessing(data.Geometry(10, 10, 1), (0.1,), (0.7,), crop=0.8)
    teachers = (first_teacher, dataclasses.replace(second_teacher, preprocessing=preprocessing))
    ensemble = dataclasses.replace(merge_result.calibrated_ensemble, teachers=teachers)
    zoo.save(ensemble.convert_to_model(), tmp_path)
    images = np.pad(digits.val.images[:4], ((0, 0), (1, 1), (1, 1), (0, 0)))
    expected = amalgamate.compute_ensemble_logits(ensemble, images)
    np.testing.assert_allclose(zoo.logits_of(zoo.load(tmp_path), images), expected, atol=1e-3)


def test_convert_to_model_separates_teachers_that_share_module_instance(merge_result, digits):
    first_teacher, second_teacher = merge_result.calibrated_ensemble.teachers
    teachers = (first_teacher, dataclasses.replace(second_teacher, module=first_teacher.module))
    ensemble = dataclasses.replace(merge_result.calibrated_ensemble, teachers=teachers)
    expected = amalgamate.compute_ensemble_logits(ensemble, digits.val.images)
    np.testing.assert_allclose(zoo.logits_of(ensemble.convert_to_model(), digits.val.images), expected, atol=1e-3)


def test_convert_to_model_rejects_uncalibrated_ensemble(ensemble):
    with pytest.raises(UserError, match="got gate=None"):
        ensemble.convert_to_model()


def test_calibrate_ensemble_rejects_external_teacher_by_name(teacher):
    def classify_images(images):
        return np.zeros((len(images), 2), np.float32)

    metadata = {"classes": ["x", "y"], "size": 8, "channels": 1, "mean": [0.0], "std": [1.0]}
    ensemble = amalgamate.Ensemble.from_teachers([teacher, zoo.open_model(classify_images, metadata=metadata)])
    with pytest.raises(UserError, match="classify_images is an external model"):
        amalgamate.calibrate_ensemble(ensemble)
