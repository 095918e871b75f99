"""The input pipeline: mixing, and its independence of the method."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from kd_jax import data, distill, training, zoo
from kd_jax.distill.batches import DistillationTransform
from kd_jax.fingerprint import compute_fingerprint

SUB_BATCH_SIZE = 6


class ChannelMean(nn.Module):
    def __call__(self, images):
        return images.mean((1, 2))


class RecordingStages:
    """Records the batches of each stage instead of training."""

    def __init__(self):
        self.batches = []

    def train(self, name, task, constants, batches, **options):
        self.batches.append(batches)
        return constants.student.variables


def record_last_batches(*arguments, **options):
    stages = RecordingStages()
    distill.distil(*arguments, stages=stages, **options)
    return stages.batches[-1]


def test_online_batches_have_one_fingerprint_for_all_methods(teacher_outputs, create_model):
    run_configs = [("kd", "sgd", 0), ("at", "adamw", 1), ("rkd", "muon", 2), ("dkd", "sgd", 3), ("refilled", "sgd", 4)]
    batches = [
        record_last_batches(
            create_model(seed=student_seed),
            teacher_outputs,
            method,
            plan=training.Plan(optimizer=optimizer),
            online=True,
        )
        for method, optimizer, student_seed in run_configs
    ]
    assert len(set(map(compute_fingerprint, batches))) == 1


@pytest.mark.parametrize(
    ("method", "options", "is_online"),
    [
        ("kd", {}, False),
        ("kd", {"augment": lambda images, key: 1 - images}, False),
        ("kd", {"online": True}, True),
        ("kd", {"augment": data.Augment(mixup=1.0)}, True),
        ("at", {}, True),
        ("reviewkd", {}, True),
        ("mlkd", {}, True),
        ("function_matching", {}, True),
    ],
)
def test_batches_are_shareable_if_teacher_is_online(teacher_outputs, create_model, method, options, is_online):
    batches = record_last_batches(create_model(), teacher_outputs, method, **options)
    assert (batches.is_shareable, batches.transform.teacher is not None) == (is_online, is_online)


@pytest.mark.parametrize(
    ("method", "mixup", "expected_mixup"),
    [
        ("function_matching", 0.0, 1.0),
        ("function_matching", 0.2, 0.2),
        ("dkd(mixup=0.5)+rkd", 0.0, 0.5),
        ("kd", 0.0, 0.0),
    ],
)
def test_method_enables_mixup_unless_augment_sets_mixup(teacher_outputs, create_model, method, mixup, expected_mixup):
    batches = record_last_batches(create_model(), teacher_outputs, method, augment=data.Augment(flip=True, mixup=mixup))
    assert batches.transform.augment == data.Augment(flip=True, mixup=expected_mixup)


@pytest.mark.parametrize(("method", "expected"), [("mlkd", True), ("at+standardized_mlkd", True), ("at", False)])
def test_batches_have_strong_view_only_for_mlkd(teacher_outputs, create_model, method, expected):
    assert record_last_batches(create_model(), teacher_outputs, method).transform.has_strong_view == expected


@pytest.fixture(scope="module")
def mixed_batch():
    """Example i has class i and is 1 in channel i only, so the channel means of an image are its mixing weights."""
    example_count = 2 * SUB_BATCH_SIZE
    identity, example_indices = np.eye(example_count, dtype=np.float32)[:, None, None], np.arange(example_count)
    arrays = {
        "images": np.tile(identity, (1, 4, 4, 1)),
        "teacher_images": np.tile(identity, (1, 6, 6, 1)),
        "labels": example_indices,
        "example_indices": 100 + example_indices,
    }
    sub_batches = tuple(
        {array_name: np.split(array, 2)[sub_batch_index] for array_name, array in arrays.items()}
        for sub_batch_index in range(2)
    )
    teacher = zoo.Model(ChannelMean(), {}, lambda images: images)
    transform = DistillationTransform(teacher, data.Augment(mixup=1.0, cutmix=1.0), example_count)
    return jax.device_get(jax.jit(lambda sub_batches: transform(sub_batches, jax.random.key(0)))(sub_batches))


def test_mixing_pairs_examples_within_their_sub_batch(mixed_batch):
    mixing_weights = mixed_batch.images.mean((1, 2))
    assert ((mixing_weights > 0).sum(1) == 2).all()
    assert not mixing_weights[:SUB_BATCH_SIZE, SUB_BATCH_SIZE:].any()
    assert not mixing_weights[SUB_BATCH_SIZE:, :SUB_BATCH_SIZE].any()


def test_mixing_targets_match_pixel_proportions(mixed_batch):
    np.testing.assert_allclose(mixed_batch.targets, mixed_batch.images[:SUB_BATCH_SIZE].mean((1, 2)), atol=1e-5)


def test_mixing_selects_label_and_index_of_dominant_example(mixed_batch):
    dominant_indices = mixed_batch.images.mean((1, 2)).argmax(1)
    assert (dominant_indices != np.arange(2 * SUB_BATCH_SIZE)).any()
    np.testing.assert_array_equal(mixed_batch.labels, dominant_indices)
    np.testing.assert_array_equal(mixed_batch.example_indices, 100 + dominant_indices)


def test_mixing_applies_same_weights_to_teacher_images(mixed_batch):
    np.testing.assert_allclose(mixed_batch.teacher.embedding, mixed_batch.images.mean((1, 2)), atol=1e-5)
