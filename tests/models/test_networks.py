import functools
import json

import jax
import numpy as np
import pytest
import scipy.stats

from kd_jax import data, models, parallel, zoo
from kd_jax.errors import UserError
from kd_jax.models.convnet import SmallNet
from kd_jax.models.dinov2 import Dinov2
from kd_jax.models.efficientnet import EfficientNet, MobileUnit
from kd_jax.models.vit import VisionTransformer
from kd_jax.zoo.model import remove_hidden_layer

PREPROCESSING = zoo.Preprocessing(data.Geometry(8, 8, 3))
ARCHITECTURE_NAMES = [
    pattern.replace("wrn_D", "wrn_10").translate(str.maketrans({"D": "8", "W": "4", "S": "2", "F": "0.25"}))
    for pattern in models.ARCHITECTURES
]
# Deeper variants of classes that a smaller architecture covers. They are slow to trace.
DEEP_ARCHITECTURE_NAMES = {
    "resnet34",
    "resnet101",
    "resnet152",
    "densenet121",
    "repvgg_a0",
    "vovnet57",
    "resnest50",
    "vgg16",
}
DEEP_ARCHITECTURE_NAMES |= {"resnet32x4", "resnet50_cifar", "vgg13"}


@functools.cache
def trace_network(architecture, class_count):
    """Returns the abstract outputs and variables of a bfloat16 network."""
    module = models.build(architecture, class_count, dtype="bfloat16")
    with parallel.disable_cpu_kernels():  # XLA's convolutions are faster to trace.
        return jax.eval_shape(module.init_with_output, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))


@pytest.mark.parametrize(
    ("architecture", "class_count", "expected_millions"),
    [
        ("wrn_40_2", 100, 2.26),
        ("wrn_16_2", 100, 0.70),
        ("resnet_20", 10, 0.27),
        ("resnet_56", 10, 0.86),
        ("mobilenet_1.0", 1000, 4.23),
        ("mobilenet_0.5", 1000, 1.33),
        ("resnet18", 1000, 11.69),
        ("resnet50", 1000, 25.56),
        ("mobilenetv2_100", 1000, 3.50),
        ("conv4", 0, 0.11),
    ],
)
def test_parameter_count_matches_publication(architecture, class_count, expected_millions):
    _, variables = trace_network(architecture, class_count)
    parameter_count = sum(array.size for array in jax.tree.leaves(variables["params"]))
    assert parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.006)


@pytest.mark.parametrize(
    ("architecture", "expected"), [("resnet32x4", 7_433_860), ("resnet50_cifar", 23_705_252), ("vgg13", 9_462_180)]
)
def test_parameter_count_matches_repdistiller(architecture, expected):
    _, variables = trace_network(architecture, 100)
    assert sum(array.size for array in jax.tree.leaves(variables["params"])) == expected


def test_count_flops_matches_mobilenet_paper():
    _, variables = trace_network("mobilenet_1.0", 1000)
    model = zoo.Model(models.build("mobilenet_1.0", 1000), variables, zoo.Preprocessing(data.Geometry(224, 224)))
    assert zoo.count_flops(model) / 2e6 == pytest.approx(569, abs=1)


@pytest.mark.parametrize(
    "architecture", [architecture for architecture in ARCHITECTURE_NAMES if architecture not in DEEP_ARCHITECTURE_NAMES]
)
def test_bfloat16_applies_to_feature_maps_only(architecture):
    outputs, variables = trace_network(architecture, 1000)
    assert {str(array.dtype) for array in outputs.features} == {"bfloat16"}
    assert {str(array.dtype) for array in jax.tree.leaves((outputs.logits, outputs.embedding, variables))} == {
        "float32"
    }


@pytest.mark.parametrize("architecture", ARCHITECTURE_NAMES)
def test_json_round_trip_restores_network_without_run_settings(architecture):
    network_json = json.dumps(models.NETWORKS.serialize(models.build(architecture, 7, dtype="bfloat16", remat=True)))
    assert models.NETWORKS.deserialize(json.loads(network_json)) == models.build(architecture, 7)


def test_module_registry_stores_id_instead_of_class_name():
    registry = models.ModuleRegistry({"stable_id": SmallNet})
    assert registry.serialize(SmallNet(3, width=4)) == {"class": "stable_id", "outputs": 3, "stride": 1, "width": 4}


def test_module_registry_treats_subclass_as_custom():
    subclass = type("CustomNet", (SmallNet,), {})
    assert models.NETWORKS.serialize(subclass()) == {"custom": "CustomNet"}


def test_module_registry_resolves_id_from_extension():
    registry = models.ModuleRegistry({}, extension="kd_jax.models:NETWORKS")
    assert registry.deserialize(registry.serialize(SmallNet(3))) == SmallNet(3)


def test_module_registry_rejects_unknown_id():
    with pytest.raises(UserError, match="Unknown architecture 'Path'"):
        models.NETWORKS.deserialize({"class": "Path"})


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("wrn_17_2", r"6n \+ 4.*got 17"), ("resnt18", "resnet18"), ("nonexistent:Net", "Cannot load")],
)
def test_build_rejects_invalid_name(architecture, message):
    with pytest.raises(UserError, match=message):
        models.build(architecture, 3)


@pytest.mark.parametrize(
    ("architecture", "alternative"),
    [
        ("vgg_13", "vgg13"),
        ("resnet_50", "resnet50_cifar"),
        ("densenet_121", "densenet121"),
        ("resnet_32_4", "resnet32x4"),
    ],
)
def test_build_rejects_name_of_standard_network_with_underscore(architecture, alternative):
    with pytest.raises(UserError, match=f"'{architecture}' is ambiguous.*{alternative}"):
        models.build(architecture)


@pytest.fixture(scope="module")
def compute_kernel_gradient(teacher, digits):
    @functools.cache
    def compute_gradient(**settings):
        def compute_loss(variables):
            model = zoo.Model(teacher.module.clone(**settings), variables, teacher.preprocessing)
            return (model.train(digits.val.images, jax.random.key(0))[0].logits ** 2).mean()

        return parallel.jit(
            lambda variables: jax.grad(compute_loss)(variables)["params"]["block1"]["Conv_0"]["kernel"]
        )(teacher.variables)

    return compute_gradient


def test_remat_preserves_gradient(compute_kernel_gradient):
    np.testing.assert_allclose(compute_kernel_gradient(remat=True), compute_kernel_gradient(), atol=1e-5)


def test_bfloat16_gradient_approximates_float32(compute_kernel_gradient):
    expected = np.asarray(compute_kernel_gradient())
    assert 0 < np.linalg.norm(compute_kernel_gradient(dtype="bfloat16") - expected) < 0.25 * np.linalg.norm(expected)


def compute_statistics_and_gradients(model, images):
    def compute_loss(params):
        outputs, batch_stats = model.replace_variables(model.variables | {"params": params}).train(
            images, jax.random.key(0)
        )
        return (outputs.logits**2).mean(), batch_stats

    with parallel.disable_cpu_kernels():
        gradients, batch_stats = jax.jit(jax.grad(compute_loss, has_aux=True))(model.variables["params"])
    return jax.device_get((batch_stats, gradients))


@pytest.mark.parametrize(
    ("settings", "expected_updated_blocks", "expected_trained_blocks"),
    [({"frozen_block_count": 2}, [2], [2]), ({"freeze_batch_norm": True}, [], [0, 1, 2])],
)
def test_freezing_limits_statistics_and_gradients(
    settings, expected_updated_blocks, expected_trained_blocks, teacher, digits
):
    model = zoo.replace_head(teacher, teacher.classes, **settings)
    batch_stats, gradients = compute_statistics_and_gradients(model, digits.val.images[:4])

    def is_updated(block_name):
        means = (
            statistics[block_name]["BatchNorm_0"]["mean"]
            for statistics in (batch_stats, teacher.variables["batch_stats"])
        )
        return not np.array_equal(*means)

    assert [index for index in range(3) if is_updated(f"block{index}")] == expected_updated_blocks
    assert [
        index for index in range(3) if gradients[f"block{index}"]["Conv_0"]["kernel"].any()
    ] == expected_trained_blocks


def test_convert_for_inference_resets_freezing(teacher):
    model = zoo.replace_head(teacher, teacher.classes, frozen_block_count=1, freeze_batch_norm=True)
    assert zoo.convert_for_inference(model).module == teacher.module


def test_replace_head_rejects_probed_model():
    with pytest.raises(UserError, match="Probed module has no single head"):
        zoo.replace_head(zoo.Model(models.Probed(3, backbone=SmallNet()), {}, PREPROCESSING), ("cat", "dog"))


def test_remove_hidden_layer_matches_network_built_without_hidden_layer():
    network = EfficientNet(3, units=((MobileUnit(expansion_width=4),),), hidden_width=8, hidden_norm=True)
    model = remove_hidden_layer(zoo.create_abstract_model(network, PREPROCESSING))
    assert model.variables == zoo.create_abstract_model(EfficientNet(units=network.units), PREPROCESSING).variables
    assert model.infer_output_shapes().embedding.shape == (1, 4)


def test_projected_replaces_last_feature_map():
    network = models.Projected(3, backbone=models.build("resnet_8_2"), width=6, map_size=(1, 1))
    model = zoo.create_abstract_model(network, PREPROCESSING)
    outputs, pre_activations = jax.eval_shape(zoo.Model.compute_pre_activations, model, model.create_dummy_images())
    expected = [(1, 8, 8, 2), (1, 4, 4, 4), (1, 1, 1, 6)]
    assert [array.shape for array in (*outputs.features, *pre_activations)] == 2 * expected


def test_stored_dinov2_keeps_last_feature_map_unnormalized():
    settings = {"width": 64, "depth": 1, "patch": 4, "grid": (2, 2)}
    abstract_model = zoo.create_abstract_model(Dinov2(**settings), PREPROCESSING)
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(np.float32), abstract_model.variables)
    raw_tokens, normalized_tokens = jax.jit(
        lambda x: [
            network_class(**settings).apply(variables, x).features[-1] for network_class in (Dinov2, VisionTransformer)
        ]
    )(rng.normal(size=(1, 8, 8, 3)))
    norm_params = variables["params"]["layernorm"]
    expected = scipy.stats.zscore(np.asarray(raw_tokens), -1) * norm_params["scale"] + norm_params["bias"]
    np.testing.assert_allclose(normalized_tokens, expected, atol=1e-4)


@pytest.fixture(scope="module")
def repvgg_model(create_model):
    model, rng = create_model("repvgg_4"), np.random.default_rng(0)
    return model.replace_variables(
        jax.tree.map(lambda x: x + rng.uniform(0, 0.2, x.shape).astype("f"), model.variables)
    )


def test_merged_repvgg_preserves_logits(repvgg_model, digits):
    actual = zoo.logits_of(zoo.convert_for_inference(repvgg_model), digits.val.images)
    np.testing.assert_allclose(actual, zoo.logits_of(repvgg_model, digits.val.images), rtol=1e-4)


def test_merged_repvgg_has_one_convolution_per_unit(repvgg_model):
    # Output pixels, input channels and output channels of the five 3x3 convolutions, and a 16x10 head.
    conv_sizes = [(64, 1, 4), (16, 4, 8), (16, 8, 8), (4, 8, 16), (4, 16, 16)]
    expected = 2 * (9 * np.prod(conv_sizes, axis=1).sum() + 16 * 10)
    assert zoo.count_flops(zoo.convert_for_inference(repvgg_model)) == expected
