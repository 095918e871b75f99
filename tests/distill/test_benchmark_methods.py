"""CRD, ReviewKD, SimKD, MLKD and function matching against NumPy implementations of their definitions."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import expit, log_softmax, rel_entr, softmax

from kd_jax import data, distill, losses, models, training, zoo
from kd_jax.distill import simkd, task
from kd_jax.distill.batches import DistillationTransform
from kd_jax.distill.crd import CrdLoss
from kd_jax.distill.embedding_statistics import EmbeddingStatistics
from kd_jax.distill.reviewkd import ReviewLoss
from kd_jax.models.layers import Conv, record_pre_activation

rng = np.random.default_rng(0)
EXAMPLE_LABELS = np.array([0, 0, 0, 0, 1, 1, 1, 2, 2])
NEGATIVE_COUNT, TEMPERATURE = 210, 0.5  # 210 is a multiple of each class's number of negatives: 5, 6 and 7.


def sample_normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def sample_variables(module, *arguments):
    shapes = jax.eval_shape(module.init, jax.random.key(0), *arguments)
    return jax.tree.map(lambda array: sample_normal(*array.shape), shapes)


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def apply_dense(x, params):
    return x @ params["kernel"] + params["bias"]


def apply_conv_norm(x, params, layer_index):
    """Applies the layers `Conv_INDEX` and `BatchNorm_INDEX`, with batch statistics."""
    kernel, norm_params = params[f"Conv_{layer_index}"]["kernel"], params[f"BatchNorm_{layer_index}"]
    padding = [(0, 0), *[(len(kernel) // 2,) * 2] * 2, (0, 0)]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x.astype(float), padding), kernel.shape[:2], (1, 2))
    y = np.einsum("bhwcij,ijco->bhwo", windows, kernel)
    return (y - y.mean((0, 1, 2))) / np.sqrt(y.var((0, 1, 2)) + 1e-5) * norm_params["scale"] + norm_params["bias"]


def gather_crd_scores(anchors, bank, indices):
    """Returns [B, 1 + K] exponentiated scores: the positive, then K negatives that cover the other classes evenly."""
    negative_indices = (
        np.resize(np.flatnonzero(EXAMPLE_LABELS[index] != EXAMPLE_LABELS), NEGATIVE_COUNT) for index in indices
    )
    bank_rows = bank[[[index, *anchor_negatives] for index, anchor_negatives in zip(indices, negative_indices)]]
    return np.exp(np.einsum("bd,bkd->bk", anchors, bank_rows) / TEMPERATURE)


def run_reference_crd(variables, batches):
    """Returns the loss of each batch, and the final banks."""
    banks = {role: variables["memory"][f"{role}_bank"].astype(float) for role in ("student", "teacher")}
    noise_mass, normalizers, batch_losses = NEGATIVE_COUNT / len(EXAMPLE_LABELS), {}, []
    for *embeddings, indices in batches:
        anchors = {
            role: normalize_rows(apply_dense(embedding, variables["params"][f"{role}_projection"]))
            for role, embedding in zip(banks, embeddings)
        }
        batch_losses.append(0)
        for role, other_role in (("student", "teacher"), ("teacher", "student")):
            scores = gather_crd_scores(anchors[role], banks[other_role], indices)
            probabilities = scores / normalizers.setdefault(role, scores.mean() * len(EXAMPLE_LABELS))
            posteriors = probabilities / (probabilities + noise_mass)
            batch_losses[-1] -= np.mean(np.log(posteriors[:, 0]) + np.log(1 - posteriors[:, 1:]).sum(1))
        for role, bank in banks.items():
            bank[indices] = normalize_rows(0.5 * bank[indices] + 0.5 * anchors[role])
    return batch_losses, banks


@pytest.fixture(scope="module")
def crd_results():
    """The losses and banks of `CrdLoss` and of the reference, after batches that repeat examples."""
    module = CrdLoss(width=4, negative_count=NEGATIVE_COUNT, temperature=TEMPERATURE)
    batches = [(sample_normal(3, 5), sample_normal(3, 7), np.array(indices)) for indices in ([0, 4, 7], [8, 0, 5])]
    variables = sample_variables(module, *batches[0], EXAMPLE_LABELS)
    variables["memory"]["has_normalizers"] = np.False_
    expected = run_reference_crd(variables, batches)
    apply_module, batch_losses = jax.jit(lambda *arguments: module.apply(*arguments, mutable="memory")), []
    for batch in batches:
        loss, updates = apply_module(variables, *batch, EXAMPLE_LABELS)
        variables, batch_losses = variables | updates, [*batch_losses, loss]
    return (batch_losses, {role: variables["memory"][f"{role}_bank"] for role in expected[1]}), expected


def test_crd_matches_gathered_negatives_with_normalizer_of_first_batch(crd_results):
    (batch_losses, _), (expected_losses, _) = crd_results
    np.testing.assert_allclose(batch_losses, expected_losses, rtol=1e-5)


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_crd_updates_bank_rows_with_momentum(crd_results, role):
    (_, banks), (_, expected_banks) = crd_results
    np.testing.assert_allclose(banks[role], expected_banks[role], atol=1e-6)


def test_memory_contrast_is_finite_without_negatives():
    bank = normalize_rows(sample_normal(3, 4))
    options = {"memory": bank, "example_labels": np.zeros(3, int)}

    def compute_loss(anchors):
        log_normalizer = losses.estimate_log_normalizer(bank, np.arange(3), **options)
        return losses.memory_contrast(anchors, np.arange(3), log_normalizer=log_normalizer, **options)

    assert np.isfinite(jax.jit(jax.grad(compute_loss))(bank)).all()


def upsample_feature_map(x, spatial_size):
    return x.repeat(spatial_size // x.shape[1], 1).repeat(spatial_size // x.shape[2], 2)


def compute_reference_pyramid_error(error):
    spatial_sizes = [error.shape[1], *(spatial_size for spatial_size in (4, 2, 1) if spatial_size < error.shape[1])]
    levels = (
        error.reshape(len(error), spatial_size, -1, spatial_size, spatial_sizes[0] // spatial_size, error.shape[-1])
        for spatial_size in spatial_sizes
    )
    return np.average(
        [(level.mean((2, 4)) ** 2).mean() for level in levels], weights=0.5 ** np.arange(len(spatial_sizes))
    )


def test_reviewkd_matches_reference_with_fusion_from_deep_to_shallow():
    student_feature_maps = sample_normal(4, 4, 4, 2), sample_normal(4, 2, 2, 3)
    teacher_feature_maps = sample_normal(4, 8, 8, 3), sample_normal(4, 2, 2, 5)
    arguments = sample_normal(4, 3), student_feature_maps, sample_normal(4, 5), teacher_feature_maps
    variables = sample_variables(ReviewLoss(), *arguments)

    expected, fused_feature_map = 0, None
    levels = [
        (arguments[0][:, None, None], arguments[2][:, None, None]),
        *zip(student_feature_maps[::-1], teacher_feature_maps[::-1]),
    ]
    for params, (student_feature_map, target) in zip(variables["params"].values(), levels, strict=True):
        lateral_feature_map = apply_conv_norm(student_feature_map, params, 0)
        if fused_feature_map is None:
            fused_feature_map = lateral_feature_map
        else:
            deeper_feature_map = upsample_feature_map(fused_feature_map, lateral_feature_map.shape[1])
            gates = expit(
                apply_dense(np.concatenate([lateral_feature_map, deeper_feature_map], -1), params["attention"])
            )
            fused_feature_map = gates[..., :1] * lateral_feature_map + gates[..., 1:] * deeper_feature_map
        prediction = apply_conv_norm(upsample_feature_map(fused_feature_map, target.shape[1]), params, 1)
        expected += compute_reference_pyramid_error(prediction - target)

    loss, _ = jax.jit(lambda variables: ReviewLoss().apply(variables, *arguments, mutable="batch_stats"))(variables)
    assert loss == pytest.approx(expected, rel=1e-4)


CLASSES = ("a", "b", "c")
PREPROCESSING = zoo.Preprocessing(data.Geometry(4, 4, 1))
IMAGES, LABELS = rng.integers(0, 256, (4, 4, 4, 1), np.uint8), np.array([0, 2, 1, 2])


class OneBlockNetwork(models.Network):
    """A network without BatchNorm, so that the NumPy reference is the same in training and in inference."""

    width: int = 2

    def blocks(self):
        return [lambda x, train: jax.nn.relu(record_pre_activation(Conv(self.width, 1)(x), 0))]


def create_one_block_model(width):
    module = OneBlockNetwork(len(CLASSES), width=width)
    return zoo.Model(module, sample_variables(module, IMAGES), PREPROCESSING, CLASSES)


def compute_reference_outputs(model, images):
    """Returns the feature map before its ReLU, and the logits."""
    params = model.variables["params"]
    pre_activation = (np.asarray(images, float) - 0.5) / 0.25 @ params["block0"]["Conv_0"]["kernel"][0, 0]
    return pre_activation, apply_dense(pre_activation.clip(0).mean((1, 2)), params["head"])


STUDENT, TEACHER = create_one_block_model(2), create_one_block_model(4)


def run_first_step(method, student, transform):
    """Returns the first batch and its metrics."""
    statistics = EmbeddingStatistics(np.zeros(4, "f"), np.eye(4, dtype="f"), np.zeros((3, 4), "f"))
    constants = task.DistillationConstants(
        student, statistics, np.arange(3), LABELS, task.OutputShapes.from_model(TEACHER)
    )
    distillation_task = task.DistillationTask(method.terms, method.label_weight, training.Plan(optimizer="sgd"))

    def run_step(constants, transform, sub_batch, key):
        batch = transform((sub_batch,), key)
        return batch, distillation_task.step(distillation_task.init(constants, key), constants, batch, key)[1]

    sub_batch = {"images": IMAGES, "labels": LABELS, "example_indices": np.arange(4)}
    return jax.device_get(jax.jit(run_step)(constants, transform, sub_batch, jax.random.key(0)))


def compute_reference_kd(student_logits, teacher_logits, temperature):
    student_probabilities, teacher_probabilities = (
        softmax(logits / temperature, 1) for logits in (student_logits, teacher_logits)
    )
    return temperature**2 * rel_entr(teacher_probabilities, student_probabilities).sum(1).mean()


@pytest.fixture(scope="module")
def mlkd_step():
    transform = DistillationTransform(TEACHER, data.Augment(), 3, has_strong_view=True)
    return run_first_step(distill.parse_method("mlkd(gram_weight=0)"), STUDENT, transform)


def test_mlkd_second_view_has_randaugment(mlkd_step):
    batch, _ = mlkd_step
    assert abs(batch.strong_view.images - batch.images).max() > 0.1


def test_mlkd_sums_distillation_and_cross_entropy_over_both_views(mlkd_step):
    (batch, metrics), expected = mlkd_step, 0
    for images in (IMAGES / 255, batch.strong_view.images):
        student_logits, teacher_logits = (compute_reference_outputs(model, images)[1] for model in (STUDENT, TEACHER))
        expected += 0.9 * sum(
            compute_reference_kd(student_logits, teacher_logits, temperature) for temperature in range(2, 7)
        )
        expected -= 0.1 * log_softmax(student_logits, 1)[np.arange(4), LABELS].mean()
    assert metrics["loss"] == pytest.approx(expected, rel=1e-4)


def test_distillation_batch_contains_teacher_pre_activations(mlkd_step):
    expected, _ = compute_reference_outputs(TEACHER, IMAGES / 255)
    np.testing.assert_allclose(mlkd_step[0].teacher_pre_activations[0], expected, atol=1e-5)


def test_function_matching_loss_is_kl_on_mixed_image_shared_by_both_networks():
    method = distill.parse_method("function_matching")
    batch, metrics = run_first_step(method, STUDENT, DistillationTransform(TEACHER, data.Augment(mixup=1.0), 3))
    logits = (compute_reference_outputs(model, batch.images)[1] for model in (STUDENT, TEACHER))
    assert metrics["loss"] == pytest.approx(compute_reference_kd(*logits, 4), rel=1e-4)


@pytest.fixture(scope="module")
def simkd_student():
    return simkd.attach_teacher_head(dataclasses.replace(STUDENT, classes=("c", "a")), TEACHER, seed=0)


def test_simkd_loss_is_squared_error_between_projected_map_and_teacher_map(simkd_student):
    feature_map = compute_reference_outputs(STUDENT, IMAGES / 255)[0].clip(0)
    for layer_index in range(3):
        feature_map = apply_conv_norm(feature_map, simkd_student.variables["params"]["projector"], layer_index).clip(0)
    expected = np.mean((feature_map - compute_reference_outputs(TEACHER, IMAGES / 255)[0].clip(0)) ** 2)
    transform = DistillationTransform(TEACHER, data.Augment(), 3)
    _, metrics = run_first_step(distill.parse_method("simkd"), simkd_student, transform)
    assert metrics["loss"] == pytest.approx(expected, rel=1e-4)


def test_simkd_student_has_teacher_head_columns_of_its_classes(simkd_student):
    expected = TEACHER.variables["params"]["head"]["kernel"][:, [2, 0]]
    np.testing.assert_array_equal(simkd_student.variables["params"]["head"]["kernel"], expected)
