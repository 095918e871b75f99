"""The ensemble, the losses and the training tasks of data-free merging."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from kd_jax import amalgamate, data, training, zoo
from kd_jax.amalgamate import regroup
from kd_jax.amalgamate.dual_gan import DualBlockTask
from kd_jax.amalgamate.dual_gan_training import _create_fine_tuning_plan
from kd_jax.amalgamate.feature_matching import compute_feature_loss
from kd_jax.amalgamate.generator import BoundGenerator, Generator, GeneratorOutputs
from kd_jax.amalgamate.generator_task import GeneratorTask
from kd_jax.amalgamate.objective import compute_generator_losses
from kd_jax.amalgamate.tasks import MergeConstants, _interleave_batches
from kd_jax.errors import UserError
from kd_jax.models import Outputs
from kd_jax.models.branched import merge_logits
from kd_jax.training.optimizers import create_optimizer

KEY = jax.random.key(0)
SGD_PLAN = training.Plan(steps=40, batch_size=8, optimizer="sgd", learning_rate=0.05, weight_decay=0.0)
SMALL_GENERATOR = Generator(((8, 8, 2),), (8, 8, 1))

apply_with_statistics_loss = jax.jit(amalgamate.Ensemble.apply_with_statistics_loss)


class LinearClassifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x.reshape(len(x), -1))


class RecordingStages:
    """Records the arguments of `Stages.train` and raises `InterruptedError`."""

    def train(self, name, task, constants, batches, **options):
        self.task, self.constants, self.batches, self.options = task, constants, batches, options
        raise InterruptedError


def create_linear_model(seed=0, shape=(8, 8, 1), **options):
    preprocessing = zoo.Preprocessing(data.Geometry(*shape), (0.3,), (0.4,))
    return zoo.create(LinearClassifier(), preprocessing, tuple("xyz"), seed=seed, **options)


def scan_task(task, constants, batch_count):
    """Runs `task` in one compiled loop, and returns its final state and the metrics of each batch."""

    def run_task(constants):
        keys = jax.random.split(KEY, batch_count)
        return jax.lax.scan(lambda state, key: task.step(state, constants, None, key), task.init(constants, KEY), keys)

    return jax.device_get(jax.jit(run_task)(constants))


@pytest.fixture(scope="module")
def ensemble(teacher):
    return amalgamate.Ensemble.from_teachers([teacher])


@pytest.fixture(scope="module")
def mixed_ensemble(teacher):
    """A greyscale 8x8 teacher with BatchNorm, and an RGB 12x12 teacher without."""
    return amalgamate.Ensemble.from_teachers([teacher, create_linear_model(shape=(12, 12, 3))])


def test_merge_logits_averages_shared_labels():
    logits = [np.array([[1.0, 3.0]]), np.array([[5.0, 9.0]])]
    assert merge_logits(logits, ((0, 1, -1), (-1, 0, 1)), True).tolist() == [[1, 4, 9]]


def test_merge_logits_removes_softmax_offsets():
    logits = [np.array([[101.0, 103.0]]), np.array([[5.0, 9.0]])]
    assert merge_logits(logits, ((0, 1, -1), (-1, 0, 1)), False).tolist() == [[-1, -0.5, 2]]


def test_ensemble_uses_largest_teacher_geometry(mixed_ensemble):
    assert mixed_ensemble.geometry.shape == (12, 12, 3)


def test_ensemble_applies_each_teachers_preprocessing(mixed_ensemble, digits):
    outputs, _ = apply_with_statistics_loss(mixed_ensemble, digits.val.images)
    for actual, teacher in zip(outputs, mixed_ensemble.teachers, strict=True):
        np.testing.assert_allclose(actual.logits, zoo.logits_of(teacher, digits.val.images), atol=1e-4)


def test_ensemble_drops_teacher_without_selected_labels(mixed_ensemble):
    selected_ensemble = amalgamate.Ensemble.from_teachers(mixed_ensemble.teachers, ["x", "z"])
    assert [teacher.classes for teacher in selected_ensemble.teachers] == [("x", "y", "z")]


@pytest.mark.parametrize(
    ("labels", "message"), [(["1", "cat"], r"'cat'.*0, 1, 2"), (["1"], r"at least 2 classes .* got \['1'\]")]
)
def test_ensemble_rejects_invalid_labels(teacher, labels, message):
    with pytest.raises(UserError, match=message):
        amalgamate.Ensemble.from_teachers([teacher], labels)


def test_ensemble_rejects_multi_label_with_softmax_teachers(teacher):
    with pytest.raises(UserError, match=r"cannot be merged.*multi_label=\[False, True\]"):
        amalgamate.Ensemble.from_teachers([teacher, dataclasses.replace(teacher, multi_label=True)])


def test_compute_ensemble_logits_runs_bfloat16_teachers_in_float32(teacher, digits):
    bfloat16_ensemble = amalgamate.Ensemble.from_teachers([zoo.set_precision(teacher, "bfloat16")])
    actual = amalgamate.compute_ensemble_logits(bfloat16_ensemble, digits.val.images)
    expected = zoo.logits_of(teacher, digits.val.images)
    np.testing.assert_allclose(actual, expected - expected.mean(1, keepdims=True), atol=1e-4)


def test_statistics_loss_is_lower_for_training_distribution(mixed_ensemble, digits):
    _, real_loss = apply_with_statistics_loss(mixed_ensemble, digits.val.images)
    _, inverted_loss = apply_with_statistics_loss(mixed_ensemble, 255 - digits.val.images)
    assert 0 < real_loss < inverted_loss


def test_statistics_loss_is_zero_without_batch_norm(digits):
    assert (
        apply_with_statistics_loss(amalgamate.Ensemble.from_teachers([create_linear_model()]), digits.val.images)[1]
        == 0
    )


@pytest.mark.parametrize(("mean", "std", "expected"), [(0.3, 0.4, 0.0), (0.6, 0.8, 1.25)])
def test_pixel_statistics_loss_matches_expected_values(mean, std, expected):
    # The teacher's pixel mean is 0.3, and its std is 0.4.
    ensemble = amalgamate.Ensemble.from_teachers([create_linear_model()])
    generator_outputs = GeneratorOutputs(
        mean + std * np.resize(np.float32([1, -1]), (2, 8, 8, 1)), (), np.zeros((2, 0))
    )
    loss_terms, _ = jax.jit(compute_generator_losses, static_argnums=0)(
        amalgamate.GeneratorLossWeights(tone=1.0), ensemble, generator_outputs
    )
    assert loss_terms == {"tone": pytest.approx(expected, abs=1e-3)}


def test_multi_label_conditional_loss_sums_over_labels(digits):
    teacher, images = create_linear_model(multi_label=True), digits.val.images[:2]
    target_labels = np.float32([[1, 0, 1], [0, 1, 0]])
    loss_terms, (outputs,) = jax.jit(compute_generator_losses, static_argnums=0)(
        amalgamate.GeneratorLossWeights(drawn=1.0),
        amalgamate.Ensemble.from_teachers([teacher]),
        GeneratorOutputs(images, (), target_labels),
    )
    expected = np.logaddexp(0, (1 - 2 * target_labels) * np.asarray(outputs.logits)).sum(1).mean()
    assert loss_terms["drawn"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("multi_label", [False, True])
def test_imitate_on_noise_recovers_linear_teacher(multi_label, digits):
    ensemble = amalgamate.Ensemble.from_teachers([create_linear_model(multi_label=multi_label)])
    plan = SGD_PLAN.replace(steps=300, learning_rate=0.1, steps_per_call=50, accumulation_steps=2, ema_decay=0.5)
    merge_result = amalgamate.imitate(
        create_linear_model(1, multi_label=multi_label), ensemble, amalgamate.EnsembleDistillationTask(plan)
    )
    actual = zoo.logits_of(merge_result.student, digits.val.images)
    actual = actual if multi_label else actual - actual.mean(1, keepdims=True)
    np.testing.assert_allclose(actual, amalgamate.compute_ensemble_logits(ensemble, digits.val.images), atol=0.05)


@pytest.mark.parametrize(
    ("augment", "is_input_changed"),
    [(data.Augment(), False), (data.Augment(mixup=1.0), True), (lambda images, key: 1 - images, True)],
    ids=["none", "mixup", "function"],
)
def test_imitation_gives_teacher_and_student_same_augmented_images(augment, is_input_changed, digits):
    teacher, images = create_linear_model(), digits.val.images[:8]
    ensemble, task = (
        amalgamate.Ensemble.from_teachers([teacher]),
        amalgamate.EnsembleDistillationTask(SGD_PLAN, augment, temperature=1.0),
    )

    @jax.jit
    def compute_loss(student):
        constants = MergeConstants(student, ensemble)
        return task.step(task.init(constants, KEY), constants, images, KEY)[1]["loss"]

    # A student with zero weights predicts the uniform distribution, so its loss depends only on the teacher's input.
    uniform_student = teacher.replace_variables(jax.tree.map(np.zeros_like, teacher.variables))
    probabilities = np.exp(zoo.logits_of(teacher, images))
    probabilities /= probabilities.sum(1, keepdims=True)
    unaugmented_loss = np.sum(probabilities * np.log(3 * probabilities), 1).mean()
    assert compute_loss(teacher) == pytest.approx(0, abs=1e-6)
    assert (compute_loss(uniform_student) != pytest.approx(unaugmented_loss, abs=1e-4)) == is_input_changed


def test_replay_buffer_stores_every_batch_under_gradient_accumulation():
    task = GeneratorTask(
        SMALL_GENERATOR, SGD_PLAN.replace(accumulation_steps=4), amalgamate.GeneratorLossWeights(one_hot=1.0), 4
    )
    state, _ = scan_task(task, amalgamate.Ensemble.from_teachers([create_linear_model()]), batch_count=3)
    assert state.replay_buffer.reshape(4, -1).any(1).tolist() == [True, True, True, False]


def test_interleave_batches_alternates_rows_of_different_dtypes():
    images = _interleave_batches(np.full((4, 1, 1, 1), 0.5, np.float32), np.full((4, 1, 1, 1), 255, np.uint8))
    assert images.ravel().tolist() == [0.5, 1, 0.5, 1]


def test_synthesize_passes_unlabelled_images_in_student_batches(teacher, ensemble, digits):
    stages, task = RecordingStages(), amalgamate.EnsembleDistillationTask(SGD_PLAN)
    with pytest.raises(InterruptedError):
        amalgamate.synthesize(teacher, ensemble, task, images=digits.val.images, stages=stages)
    assert stages.batches.columns is digits.val.images
    assert stages.batches.size == SGD_PLAN.batch_size


def test_generator_student_step_accepts_unlabelled_images():
    stages, task = RecordingStages(), amalgamate.EnsembleDistillationTask(SGD_PLAN, feature_weight=1.0)
    student, images = create_linear_model(), np.zeros((8, 8, 8, 1), np.uint8)
    ensemble = amalgamate.Ensemble.from_teachers([student])
    with pytest.raises(InterruptedError):
        amalgamate.synthesize(student, ensemble, task, images=images, stages=stages)

    def run_step(constants):
        return stages.task.step(stages.task.init(constants, KEY), constants, images, KEY)[1]

    assert {"drawn", "divergence", "features"} <= jax.eval_shape(run_step, stages.constants).keys()


def test_synthesize_rejects_unlabelled_images_of_another_shape(teacher, ensemble):
    task = amalgamate.EnsembleDistillationTask(SGD_PLAN)
    with pytest.raises(UserError, match=r"shape \(8, 8, 1\), got shape \(2, 4, 4, 1\)"):
        amalgamate.synthesize(teacher, ensemble, task, images=np.zeros((2, 4, 4, 1), np.uint8))


@pytest.mark.parametrize(("kernel_scale", "expected"), [(0.0, 1.0), (1.0, 0.25), (2.0, 0.0)])
def test_feature_loss_is_unexplained_fraction_of_teacher_variance(kernel_scale, expected):
    student_feature_map = np.random.default_rng(0).normal(size=(4, 2, 2, 3)).astype(np.float32)
    teacher_feature_map = (2 * student_feature_map + 7).repeat(2, 1).repeat(2, 2)
    student_outputs, teacher_outputs = (
        Outputs(None, None, (feature_map,)) for feature_map in (student_feature_map, teacher_feature_map)
    )
    regressors = {"teacher0_map0": kernel_scale * np.eye(3, dtype=np.float32)}
    assert jax.jit(compute_feature_loss)(regressors, student_outputs, [teacher_outputs]) == pytest.approx(
        expected, abs=1e-5
    )


def test_copy_teacher_weights_gives_narrower_student_leading_channels(teacher, create_model):
    student = amalgamate.copy_teacher_weights(create_model("small_4"), teacher)
    actual, expected = (model.variables["params"]["block1"]["Conv_0"]["kernel"] for model in (student, teacher))
    np.testing.assert_array_equal(actual, expected[..., :4, :8])


def test_copy_teacher_weights_preserves_logits_in_wider_student(teacher, create_model, digits):
    narrow_teacher = amalgamate.copy_teacher_weights(create_model("small_4"), teacher)
    student = amalgamate.copy_teacher_weights(teacher, narrow_teacher)
    actual, expected = (zoo.logits_of(model, digits.val.images) for model in (student, narrow_teacher))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_copy_teacher_weights_keeps_head_of_other_classes(teacher, create_model):
    student = dataclasses.replace(create_model("small_4"), classes=teacher.classes[::-1])
    actual = amalgamate.copy_teacher_weights(student, teacher).variables["params"]["head"]["kernel"]
    np.testing.assert_array_equal(actual, student.variables["params"]["head"]["kernel"])


def test_find_matching_teacher_skips_other_architecture_families(mixed_ensemble):
    assert amalgamate.find_matching_teacher(create_linear_model(), mixed_ensemble) is mixed_ensemble.teachers[1]


def test_block_loss_is_batch_mean_before_first_update(create_model):
    teacher = create_model()
    module = Generator(((4, 4, 8), (8, 8, 4)), (8, 8, 1))
    generator = BoundGenerator(module, jax.jit(module.init, static_argnums=2)(KEY, KEY, 1)["params"])
    task = DualBlockTask(3, SGD_PLAN.replace(accumulation_steps=4), 1.0, 0.0, (1.0,))
    state, metrics = scan_task(
        task, MergeConstants(teacher, amalgamate.Ensemble.from_teachers([teacher]), generator), 3
    )
    np.testing.assert_allclose(state.average_losses, [metrics["teacher_0"].mean()], rtol=1e-5)


@pytest.mark.parametrize("statistics_weight", [0.0, 1.0])
def test_synthesize_folds_batch_norm_unless_statistics_are_read(teacher, ensemble, statistics_weight):
    stages = RecordingStages()
    generator_config = amalgamate.GeneratorConfig(amalgamate.GeneratorLossWeights(statistics=statistics_weight))
    with pytest.raises(InterruptedError):
        amalgamate.synthesize(
            teacher, ensemble, amalgamate.EnsembleDistillationTask(SGD_PLAN), generator_config, stages=stages
        )
    assert "batch_stats" not in stages.constants.ensemble.teachers[0].variables
    assert stages.constants.unfolded_ensemble is (ensemble if statistics_weight else None)


def test_synthesize_applies_student_loop_settings_to_generator(teacher, ensemble):
    stages, task = (
        RecordingStages(),
        amalgamate.EnsembleDistillationTask(SGD_PLAN.replace(accumulation_steps=3, steps_per_call=7)),
    )
    with pytest.raises(InterruptedError):
        amalgamate.synthesize(teacher, ensemble, task, stages=stages)
    assert stages.task.generator_task.plan.accumulation_steps == 3
    assert stages.options["steps_per_call"] == 7


@pytest.mark.parametrize(
    "plan_overrides",
    [{"learning_rate": 0.5}, {"schedule": optax.constant_schedule(0.5)}, {"optimizer": optax.sgd(0.5)}],
    ids=["learning_rate", "schedule", "optimizer"],
)
def test_fine_tuning_uses_one_tenth_of_learning_rate(plan_overrides):
    plan = _create_fine_tuning_plan(SGD_PLAN.replace(warmup=0.0, nesterov=False, **plan_overrides))
    optimizer, parameter = create_optimizer(plan, "vector"), np.float32(0)
    update, _ = optimizer.update(np.float32(1), optimizer.init(parameter), parameter)
    assert update == pytest.approx(-0.05)


@pytest.mark.parametrize(("budget", "expected"), [(0.0, (1, 2)), (0.3, (3, 3))])
def test_choose_branch_indices_minimizes_loss_within_budget(create_model, teacher, budget, expected):
    ensemble = amalgamate.Ensemble.from_teachers([create_model(), teacher])
    block_losses = np.array([[0.1, 0.2], [0.3, 0.1], [0.2, 0.3]])
    assert regroup.choose_branch_indices(ensemble.teachers[0], ensemble, block_losses, budget) == expected


def test_branched_model_with_identity_adapter_matches_teacher(teacher, ensemble, digits):
    # Zero gate weights give a gate of 0.5, which the adapter doubles.
    kernels = {"Dense_0": np.zeros((16, 4), "f"), "Dense_1": np.zeros((4, 16), "f"), "Dense_2": np.eye(16, dtype="f")}
    identity_adapter_params = {
        layer_name: {"kernel": kernel, "bias": 0 * kernel[0]} for layer_name, kernel in kernels.items()
    }
    model = regroup.assemble_branched_model(teacher, ensemble, [{}, {"0": identity_adapter_params}], [2])
    expected = amalgamate.compute_ensemble_logits(ensemble, digits.val.images)
    np.testing.assert_allclose(zoo.logits_of(model, digits.val.images), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_weights": (1.0, 2.0)}, r"teacher_weights .* got \(1.0, 2.0\)"),
        ({"streams": (0.0, 0.0)}, r"streams .* got \(0.0, 0.0\)"),
        ({"budget": 0.01}, r"budget must be at least 1\.\d+.* got 0.01"),
    ],
)
def test_dual_gan_rejects_invalid_option(ensemble, options, message):
    with pytest.raises(UserError, match=message):
        amalgamate.dual_gan(
            ensemble, amalgamate.EnsembleDistillationTask(SGD_PLAN), amalgamate.GeneratorConfig(), **options
        )


def test_dual_gan_rejects_teacher_without_blocks(mixed_ensemble):
    with pytest.raises(UserError, match="sequences of blocks, got LinearClassifier"):
        amalgamate.dual_gan(mixed_ensemble, amalgamate.EnsembleDistillationTask(SGD_PLAN), amalgamate.GeneratorConfig())


def test_dual_gan_rejects_different_feature_map_sizes(teacher, create_model):
    ensemble = amalgamate.Ensemble.from_teachers([teacher, create_model("conv4_4")])
    with pytest.raises(UserError, match="same sizes"):
        amalgamate.dual_gan(ensemble, amalgamate.EnsembleDistillationTask(SGD_PLAN), amalgamate.GeneratorConfig())


@pytest.mark.parametrize(
    ("select_images", "expected"),
    [
        (lambda dataset: dataset.images, ""),
        (lambda dataset: dataset.images[:1].repeat(30, 0), "one image"),
        (lambda dataset: dataset.images[dataset.labels == 0], "one label"),
        (lambda dataset: dataset.images[dataset.labels < 3], "few labels"),
    ],
)
def test_diagnose_detects_mode_collapse(teacher, ensemble, digits, select_images, expected):
    assert amalgamate.diagnose(select_images(digits.train), ensemble, teacher).collapse == expected
