"""`meta_train` on problems with closed-form results, and the precision of backbone features."""

from unittest import mock

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kd_jax import data, meta, models, training, zoo
from kd_jax.errors import UserError

PLAN = training.Plan(10, batch_size=1, optimizer="sgd", weight_decay=0.0, schedule="constant", warmup=0.0)
SHAPE = data.EpisodeShape(2, 1, 1)
PREPROCESSING = zoo.Preprocessing(data.Geometry(2, 2, 1), (0.0,), (1.0,))
WHITE_IMAGES = np.full((4, 2, 2, 1), 255, np.uint8)


class LinearLossHead(meta.Head):
    """The gradient of both parameters is the mean of the support features."""

    delayed_parameter_names = ("offsets",)

    @nn.compact
    def loss(self, support, targets, queries, query_targets):
        params = [
            self.param(parameter_name, nn.initializers.zeros, ()) for parameter_name in ("offsets", "offsets_scale")
        ]
        return sum(params) * jax.tree.leaves(support)[0].mean()


class ScalingBackbone(nn.Module):
    """Every output is the input times one parameter."""

    dtype: str = "float32"

    @nn.compact
    def __call__(self, x, train=False):
        x = (self.param("scale", nn.initializers.ones, ()) * x).astype(self.dtype)
        return models.Outputs(logits=x[:, 0, 0], embedding=x[:, 0, 0], features=(x, x, x))


def train_on_white_images(plan, backbone=None, **task_settings):
    episodes = data.ClassEpisodes.from_dataset(data.Dataset(WHITE_IMAGES, np.array([0, 0, 1, 1]), ("a", "b")), SHAPE)
    learner = meta.create_learner(LinearLossHead(), backbone, PREPROCESSING)
    return meta.meta_train(learner, episodes, meta.MetaTraining(plan, SHAPE, **task_settings))


def compute_sgd_displacement(update_count):
    """Returns the change of a parameter whose gradient is 1, under Nesterov momentum 0.9."""
    return -PLAN.learning_rate * sum((1 - 0.9 ** (update_index + 2)) / 0.1 for update_index in range(update_count))


@pytest.mark.parametrize("options", [{}, {"accumulation_steps": 2, "steps_per_call": 3}])
def test_meta_train_delays_exactly_named_parameters_for_a_fifth_of_the_updates(options):
    params = train_on_white_images(PLAN.replace(**options)).params
    assert params["offsets"] == pytest.approx(compute_sgd_displacement(8), rel=1e-5)
    assert params["offsets_scale"] == pytest.approx(compute_sgd_displacement(10), rel=1e-5)


def test_meta_train_applies_an_augmentation_function():
    params = train_on_white_images(PLAN, augment=lambda images, key: images / 4).params
    assert params["offsets_scale"] == pytest.approx(compute_sgd_displacement(10) / 4, rel=1e-5)


def test_meta_train_with_a_bfloat16_backbone_matches_float32():
    actual, expected = (
        train_on_white_images(PLAN.replace(steps_per_call=5), zoo.create(ScalingBackbone(dtype), PREPROCESSING))
        for dtype in ("bfloat16", "float32")
    )
    assert expected.backbone.variables["params"]["scale"] > 1.01
    np.testing.assert_allclose(jax.tree.leaves(actual.variables), jax.tree.leaves(expected.variables), rtol=5e-3)


def test_backbone_rate_factor_scales_only_the_backbone_updates():
    backbone = zoo.create(ScalingBackbone(), PREPROCESSING)
    # The backbone's first gradient is zero, so both runs compute the same gradients.
    scaled_learner, reference_learner = (
        train_on_white_images(PLAN.replace(steps=2, learning_rate=0.1), backbone, backbone_rate_factor=factor)
        for factor in (0.25, 1.0)
    )
    actual_change, reference_change = (
        learner.backbone.variables["params"]["scale"] - 1 for learner in (scaled_learner, reference_learner)
    )
    assert reference_change > 0.01
    assert actual_change == pytest.approx(reference_change / 4, rel=1e-3)
    chex.assert_trees_all_close(scaled_learner.params, reference_learner.params)


def test_episode_batches_sample_each_step_once(monkeypatch):
    sample_steps = mock.Mock(wraps=data.episodes._sample_steps)
    monkeypatch.setattr(data.episodes, "_sample_steps", sample_steps)
    labels = np.array([0, 0, 1, 1])
    class_index = data.ClassIndex.from_dataset(data.Dataset(WHITE_IMAGES, labels, ("a", "b")), SHAPE)
    classes, indices = (
        source.get_indices(0, 1) for source in data.create_episode_batches(class_index, labels, 1, SHAPE, 0)
    )
    np.testing.assert_array_equal(labels[indices[..., 0]], classes)
    assert sample_steps.call_count == 1


@pytest.mark.parametrize("field_name", ["mixup", "cutmix"])
def test_meta_training_rejects_mixup_and_cutmix(field_name):
    with pytest.raises(UserError, match=f"^{field_name} must be 0 .* got 0.4"):
        meta.MetaTraining(PLAN, SHAPE, data.Augment(**{field_name: 0.4}))


@pytest.fixture(scope="module")
def segmenter():
    backbone = zoo.create(ScalingBackbone(), PREPROCESSING)
    return meta.Learner(meta.build_head("panet", meta.SEGMENTERS), {}, backbone, PREPROCESSING)


def test_feature_map_gradients_do_not_underflow_in_training(segmenter):
    def compute_loss(learner):
        feature_maps, _ = learner.embed_in_training(WHITE_IMAGES, jax.random.key(0))
        return 1e-9 * feature_maps[-1].astype(jnp.float32).sum()  # The smallest positive float16 is 6e-8.

    gradient = jax.jit(jax.grad(compute_loss))(segmenter).backbone.variables["params"]["scale"]
    assert gradient == pytest.approx(1e-9 * WHITE_IMAGES.size, rel=1e-5)


def test_inference_rounds_feature_maps_as_the_feature_cache_does(segmenter):
    images = np.arange(16, dtype=np.uint8).reshape(WHITE_IMAGES.shape)
    expected = np.float16(images / 255)
    np.testing.assert_array_equal(meta.embed(segmenter, images)[-1], expected)
    np.testing.assert_array_equal(meta.cache_backbone_features(segmenter, images, training.Stages())[-1], expected)


def test_cached_features_of_a_bfloat16_backbone_approximate_float32_embeddings(teacher, digits):
    images = digits.test.images[:32]
    learner = meta.Learner(meta.build_head("protonet"), {}, zoo.set_precision(teacher, "bfloat16"))
    actual, expected = (
        meta.cache_backbone_features(learner, images, training.Stages()),
        zoo.embeddings_of(teacher, images),
    )
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert actual.dtype == np.float32
    assert 1e-4 < relative_error < 0.03
