"""Adapting a whole backbone, and storing an adapted learner as a classifier."""

import dataclasses
import functools
import json

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from kd_jax import data, meta, models, parallel, zoo
from kd_jax.errors import UserError

PREPROCESSING = zoo.Preprocessing(data.Geometry(4, 4, 1))
IMAGES = np.random.default_rng(0).integers(256, size=(7, 4, 4, 1), dtype=np.uint8)
SUPPORT, QUERIES = IMAGES[:4], IMAGES[4:]
TARGETS, QUERY_TARGETS = np.eye(3, dtype="f")[[0, 1, 2, 0]], np.eye(3, dtype="f")
BACKBONE_ADAPTATION_SETTINGS = {"adapts_backbone": True, "steps": 2, "learning_rate": 1e-3}

jit = functools.partial(parallel.jit, fast_compile=True)


class TwoLayerBackbone(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        feature_map = nn.tanh(nn.BatchNorm(not train)(nn.Dense(3)(x)))
        embedding = nn.Dense(4)(feature_map.reshape(len(x), -1))
        return models.Outputs(embedding, embedding, (feature_map,))


@functools.cache
def create_backbone():
    return zoo.create(TwoLayerBackbone(), PREPROCESSING)


@functools.cache
def create_learner(head_name, has_backbone=True, **settings):
    backbone = create_backbone() if has_backbone else None
    return meta.create_learner(meta.build_head(head_name, **settings), backbone, PREPROCESSING)


@jit
def predict_after_adaptation(learner, queries):
    context = learner.adapt(learner.embed(SUPPORT), TARGETS)
    return context, learner.predict(context, learner.embed(queries))


@pytest.mark.parametrize("head_name", ["maml", "meta_lstm", "platipus"])
def test_inner_loop_updates_every_backbone_kernel(head_name):
    learner = create_learner(head_name, **BACKBONE_ADAPTATION_SETTINGS)
    # Without its forget gate's decay and without sampling noise, only gradients can change a weight.
    overrides = {key: np.float32(-30) for key in learner.params if "log_deviation" in key}
    if head_name == "meta_lstm":
        overrides = {"forget_head": learner.params["forget_head"] | {"bias": np.float32([30])}}
    context, _ = predict_after_adaptation(dataclasses.replace(learner, params=learner.params | overrides), QUERIES)
    initial_weights = enumerate(jax.tree.leaves(learner.backbone.variables["params"]))
    assert (
        min(np.abs(context[f"backbone{index}"] / 4 - array).max() for index, array in initial_weights if array.ndim > 1)
        > 1e-6
    )


def test_maml_meta_gradient_of_the_backbone_matches_a_reference_inner_loop():
    learner = create_learner("maml", **BACKBONE_ADAPTATION_SETTINGS)
    backbone = learner.backbone

    def compute_loss(params):
        updated_learner = learner.replace_variables(
            learner.variables | {"params": {"few_shot": learner.params, "backbone": params}}
        )
        episode = data.Episode(learner.embed(SUPPORT), TARGETS, learner.embed(QUERIES), QUERY_TARGETS)
        return updated_learner.loss(jax.tree.map(lambda x: x[None], episode), jax.random.key(0))

    def compute_cross_entropy(weights, examples):
        (params, kernel, bias), (images, targets) = weights, examples
        params = jax.tree.map(lambda x: x / 4, params)
        embedding = backbone.replace_variables(backbone.variables | {"params": params})(images).embedding
        return -(targets * jax.nn.log_softmax(16 * jax.nn.standardize(embedding) @ kernel + bias)).sum(1).mean()

    def compute_reference_loss(params):
        weights = jax.tree.map(lambda x: 4 * x, params), learner.params["start"]["head"].repeat(3, 1), np.zeros(3, "f")
        weights = meta.adapt(compute_cross_entropy, weights, (SUPPORT, TARGETS), steps=2, learning_rate=3e-3)
        return compute_cross_entropy(weights, (QUERIES, QUERY_TARGETS))

    actual, expected = (
        jit(jax.grad(loss_fn))(backbone.variables["params"]) for loss_fn in (compute_loss, compute_reference_loss)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert np.abs(actual["Dense_1"]["kernel"]).max() > 0.01


@pytest.mark.parametrize("transductive", [False, True])
def test_adapted_backbone_uses_other_queries_only_if_transductive(transductive):
    learner = create_learner("maml", **BACKBONE_ADAPTATION_SETTINGS)
    learner = dataclasses.replace(learner, head=learner.head.clone(transductive=transductive))
    logits, repeated_logits = (
        predict_after_adaptation(learner, queries)[1][0] for queries in (QUERIES, QUERIES[[0, 0, 0]])
    )
    assert np.allclose(logits, repeated_logits, atol=1e-5) != transductive


def test_create_learner_requires_a_backbone_to_adapt():
    with pytest.raises(UserError, match="adapts_backbone=True requires a backbone"):
        create_learner("maml", has_backbone=False, adapts_backbone=True)


def test_meta_lstm_rejects_a_backbone_above_its_weight_limit():
    with pytest.raises(UserError, match="at most 1,000,000 weights"):
        create_learner("meta_lstm", has_backbone=False, width=256)


@pytest.mark.parametrize(
    ("head_name", "settings"),
    [
        ("ridge", {}),
        ("lstm", {"width": 2}),
        ("maml", {"has_backbone": False, "width": 2}),
        ("platipus", BACKBONE_ADAPTATION_SETTINGS),
    ],
)
def test_saved_classifier_reproduces_the_adapted_learner(head_name, settings, tmp_path):
    learner = create_learner(head_name, **settings)
    context, expected = predict_after_adaptation(learner, QUERIES)
    zoo.save(meta.create_classifier(learner, context, "abc"), tmp_path)
    classifier = zoo.fold_batch_norm(zoo.load(tmp_path, TwoLayerBackbone()))
    assert classifier.classes == ("a", "b", "c")
    np.testing.assert_allclose(jit(zoo.Model.__call__)(classifier, QUERIES).logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("head_name", "field_name", "expected"), [("matching", "stacked_directions", True), ("mann", "clears_slot", False)]
)
def test_load_uses_the_legacy_default_of_an_absent_head_field(head_name, field_name, expected, tmp_path):
    learner = meta.Learner(meta.build_head(head_name), {}, create_backbone(), PREPROCESSING)
    shapes = jax.eval_shape(meta.learner.initialize_head_params, learner, 0)
    meta.save(dataclasses.replace(learner, params=jax.tree.map(lambda x: np.zeros(x.shape, "f"), shapes)), tmp_path)
    metadata = json.loads((tmp_path / "model.json").read_text())
    del metadata["head"][field_name]
    (tmp_path / "model.json").write_text(json.dumps(metadata))
    assert getattr(meta.load(tmp_path, TwoLayerBackbone()).head, field_name) == expected
