import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import traverse_util

from kd_jax import data, models, parallel, zoo
from kd_jax.errors import UserError
from kd_jax.models import layers

PREPROCESSING = zoo.Preprocessing(data.Geometry(4, 4, 1))
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 4, 4, 1), np.uint8)
SMALL_NETWORK = models.build("small_2", 3)


class CustomNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.BatchNorm(not train)(nn.Dense(3)(x.reshape(len(x), -1)))


class DepthwiseNet(models.Network):
    def blocks(self):
        return [lambda x, train: layers.conv_norm(layers.conv_norm(x, train, 3, use_bias=True), train, None)]


MODULES = {
    # In WRN and DenseNet, the first convolution feeds a BatchNorm and also a shortcut, so it must not be scaled.
    "wrn": models.build("wrn_10_1", 3),
    "densenet": models.build("densenet_2", 3).clone(units=(1,)),
    "depthwise": DepthwiseNet(3),
    "deformable": models.build("deformable_conv4_2", 3),
    "repvgg": models.build("repvgg_2", 3, remat=True).clone(units=(2,)),
    "branched": models.Branched(
        3, trunk=SMALL_NETWORK, tails=(SMALL_NETWORK.clone(),), points=(2,), widths=(4,), columns=((0, 1, 2),)
    ),
    "probed": models.Probed(3, backbone=SMALL_NETWORK),
    "probed_custom": models.Probed(3, backbone=CustomNet()),
}


@functools.cache
def create_random_model(module):
    """Returns a model whose BatchNorm parameters and statistics are all far from their initial values."""
    rng = np.random.default_rng(0)

    def sample_array(path, leaf):
        if path[-1] == "kernel":
            return rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype(np.float32)
        lower_bound, upper_bound = {"var": (0.2, 2), "scale": (0.5, 2), "bias": (0, 1), "mean": (-0.5, 0.5)}[path[-1]]
        return rng.uniform(lower_bound, upper_bound, leaf.shape).astype(np.float32)

    model = zoo.create_abstract_model(module, PREPROCESSING)
    return model.replace_variables(traverse_util.path_aware_map(sample_array, model.variables))


@pytest.mark.parametrize("architecture", MODULES)
def test_fold_batch_norm_preserves_outputs(architecture):
    model = create_random_model(MODULES[architecture])
    with parallel.disable_cpu_kernels():  # XLA's convolutions compile faster.
        actual, expected = jax.jit(lambda *variants: [variant(IMAGES) for variant in variants])(
            zoo.fold_batch_norm(model), model
        )
    for actual_array, expected_array in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["wrn", "repvgg", "branched", "probed"])
def test_fold_batch_norm_removes_all_statistics(architecture):
    assert "batch_stats" not in zoo.fold_batch_norm(create_random_model(MODULES[architecture])).variables


def test_fold_batch_norm_leaves_one_bias_per_convolution():
    model = create_random_model(SMALL_NETWORK)
    channel_count = 2 + 4 + 4 + 8 + 8
    removed_byte_count = zoo.count_variable_bytes(model) - zoo.count_variable_bytes(zoo.fold_batch_norm(model))
    assert removed_byte_count == 3 * channel_count * 4


def test_folded_model_runs_block_ranges():
    def run_in_two_stages(model):
        features = model.module.apply(model.variables, model.preprocessing(IMAGES), stop=1).features[-1]
        return model.module.apply(model.variables, features, start=1).logits

    model = create_random_model(SMALL_NETWORK)
    actual, expected = jax.jit(lambda folded_model: (run_in_two_stages(folded_model), model(IMAGES).logits))(
        zoo.fold_batch_norm(model)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_fold_batch_norm_returns_custom_module_unchanged():
    model = create_random_model(CustomNet())
    assert zoo.fold_batch_norm(model) is model


def test_fold_batch_norm_is_idempotent():
    folded_model = zoo.fold_batch_norm(create_random_model(SMALL_NETWORK))
    assert zoo.fold_batch_norm(folded_model) is folded_model


def test_folded_model_rejects_training():
    folded_model = zoo.fold_batch_norm(create_random_model(SMALL_NETWORK))
    with pytest.raises(UserError, match="train=True"):
        jax.eval_shape(folded_model.train, IMAGES, jax.random.key(0))


def test_save_rejects_folded_model(tmp_path):
    with pytest.raises(UserError, match="fold_batch_norm cannot be saved"):
        zoo.save(zoo.fold_batch_norm(create_random_model(SMALL_NETWORK)), tmp_path / "model")
