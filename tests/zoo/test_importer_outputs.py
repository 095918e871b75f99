"""Imported networks against the outputs of their original implementations, for reproducible random weights."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from kd_jax import models, parallel, zoo
from kd_jax.zoo import importers

# From timm 1.1.0 and transformers 5, by experiments/pretrained/write_test_references.py.
REFERENCES = json.loads(Path(__file__).with_name("reference_outputs.json").read_text())
# The first logits of the first image, from RepDistiller (Tian et al., 2020).
CIFAR_LOGITS = {
    "resnet_20": [-3.10146, -0.153477, 3.70168, 1.45114],
    "resnet8x4": [0.382137, -1.37512, -0.0256764, -0.0567398],
    "wrn_16_2": [2.49435, 1.03554, -0.881928, -0.72302],
    "vgg8": [0.449302, 0.826508, -1.30546, 0.861117],
    "mobilenetv2_cifar": [0.693025, -0.247381, -0.235704, 0.355119],
    "shufflenet_v1": [-0.878402, 1.6478, -1.2662, 2.09064],
    "shufflenet_v2": [0.257041, -0.251585, 0.136591, 0.442852],
}

sample_reference_inputs = runpy.run_path(Path(__file__).with_name("reference_inputs.py"))["sample_reference_inputs"]


@pytest.fixture(scope="module", autouse=True)
def accelerator_kernels():
    """Selects XLA's convolutions, which compile faster. test_layers.py compares the CPU kernels to them."""
    with parallel.disable_cpu_kernels():
        yield


@pytest.fixture(scope="module", params=REFERENCES)
def imported_network(request, tmp_path_factory):
    """Returns the imported model, its normalized input images, and its entry of `REFERENCES`."""
    reference, directory = REFERENCES[request.param], tmp_path_factory.mktemp("repository")
    images, state_dict = sample_reference_inputs(reference["shapes"], reference["image_size"])
    safetensors.numpy.save_file(state_dict, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(reference["config"]))
    (directory / "preprocessor_config.json").write_text(json.dumps({"size": 32, "do_normalize": False}))
    return importers.import_repository(directory), images / np.float32(128) - 1, reference


def test_folded_import_matches_original_library(imported_network):
    model, images, reference = imported_network
    outputs = jax.device_get(jax.jit(model.module.apply)(zoo.fold_batch_norm(model).variables, images))
    actual = np.concatenate([outputs.logits, outputs.features[-1][:, 0, 0, :4]], 1)
    expected = np.concatenate([reference["logits"], reference["first_token"]], 1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def test_imported_module_is_equal_after_json_round_trip(imported_network):
    module = imported_network[0].module
    assert models.NETWORKS.deserialize(json.loads(json.dumps(models.NETWORKS.serialize(module)))) == module


class StateDictShapes(dict):
    """The names and shapes of a PyTorch state dict, in the order in which layers are added."""

    def add_layer(self, layer_name, *shape, use_bias=False):
        self.update({f"{layer_name}.weight": shape} | ({f"{layer_name}.bias": shape[:1]} if use_bias else {}))

    def add_norm(self, layer_name, width):
        self.update(
            {f"{layer_name}.{array_name}": (width,) for array_name in ("weight", "bias", "running_mean", "running_var")}
        )

    def add_conv_norms(self, prefix, *kernel_shapes, layer_names=None, use_bias=False):
        """Adds a convolution and a BatchNorm per (output_width, input_width, kernel_size), by default conv1, bn1..."""
        layer_names = layer_names or [(f"conv{layer_number}", f"bn{layer_number}") for layer_number in range(1, 6)]
        for (conv_name, norm_name), (output_width, input_width, kernel_size) in zip(layer_names, kernel_shapes):
            self.add_layer(
                f"{prefix}{conv_name}", output_width, input_width, kernel_size, kernel_size, use_bias=use_bias
            )
            self.add_norm(f"{prefix}{norm_name}", output_width)


def iterate_units(stem_width, widths, unit_counts):
    """Yields each unit's stage number, index, input width and output width."""
    for stage_number, (input_width, width, unit_count) in enumerate(zip((stem_width, *widths), widths, unit_counts), 1):
        for unit_index in range(unit_count):
            yield stage_number, unit_index, width if unit_index else input_width, width


def add_resnet(shapes, stem_width, widths, unit_count):
    shapes.add_conv_norms("", (stem_width, 3, 3))
    for stage, unit_index, input_width, width in iterate_units(stem_width, widths, [unit_count] * 3):
        shapes.add_conv_norms(f"layer{stage}.{unit_index}.", (width, input_width, 3), (width, width, 3))
        if input_width != width:
            shapes.add_conv_norms(
                f"layer{stage}.{unit_index}.downsample.", (width, input_width, 1), layer_names=[(0, 1)]
            )
    shapes.add_layer("fc", 100, widths[-1], use_bias=True)


def add_wide_resnet(shapes):
    shapes.add_layer("conv1", 16, 3, 3, 3)
    for stage, unit_index, input_width, width in iterate_units(16, (32, 64, 128), [2] * 3):
        for layer_number, conv_input_width in ((1, input_width), (2, width)):
            shapes.add_norm(f"block{stage}.layer.{unit_index}.bn{layer_number}", conv_input_width)
            shapes.add_layer(f"block{stage}.layer.{unit_index}.conv{layer_number}", width, conv_input_width, 3, 3)
        if not unit_index:
            shapes.add_layer(f"block{stage}.layer.0.convShortcut", width, input_width, 1, 1)
    shapes.add_norm("bn1", 128)
    shapes.add_layer("fc", 100, 128, use_bias=True)


def add_vgg(shapes):
    for stage, _, input_width, width in iterate_units(3, (64, 128, 256, 512, 512), [1] * 5):
        shapes.add_conv_norms(f"block{stage - 1}.", (width, input_width, 3), layer_names=[(0, 1)], use_bias=True)
    shapes.add_layer("classifier", 100, 512, use_bias=True)


def add_mobilenet(shapes):
    shapes.add_conv_norms("conv1.", (16, 3, 3), layer_names=[(0, 1)])
    for stage, unit_index, input_width, width in iterate_units(16, (8, 12, 16, 32, 48, 80, 160), (1, 2, 3, 4, 3, 3, 1)):
        hidden_width = input_width * (6 if stage > 1 else 1)
        kernel_shapes = (hidden_width, input_width, 1), (hidden_width, 1, 3), (width, hidden_width, 1)
        shapes.add_conv_norms(
            f"blocks.{stage - 1}.{unit_index}.conv.", *kernel_shapes, layer_names=[(0, 1), (3, 4), (6, 7)]
        )
    shapes.add_conv_norms("conv2.", (1280, 160, 1), layer_names=[(0, 1)])
    shapes.add_layer("classifier.0", 100, 1280, use_bias=True)


def add_shufflenet_v1(shapes):
    shapes.add_conv_norms("", (24, 3, 1))
    for stage, unit_index, input_width, width in iterate_units(24, (240, 480, 960), (4, 8, 4)):
        branch_width = width if unit_index else width - input_width
        hidden_width, group_width = branch_width // 4, 24 if input_width == 24 else input_width // 3
        kernel_shapes = (hidden_width, group_width, 1), (hidden_width, 1, 3), (branch_width, hidden_width // 3, 1)
        shapes.add_conv_norms(f"layer{stage}.{unit_index}.", *kernel_shapes)
    shapes.add_layer("linear", 100, 960, use_bias=True)


def add_shufflenet_v2(shapes):
    shapes.add_conv_norms("", (24, 3, 1))
    for stage, unit_index, input_width, width in iterate_units(24, (116, 232, 464), (4, 8, 4)):
        branch_width = width // 2
        shortcut_shapes = [] if unit_index else [(input_width, 1, 3), (branch_width, input_width, 1)]
        first_conv_shape = (branch_width, branch_width if unit_index else input_width, 1)
        kernel_shapes = first_conv_shape, (branch_width, 1, 3), (branch_width, branch_width, 1)
        shapes.add_conv_norms(f"layer{stage}.{unit_index}.", *shortcut_shapes, *kernel_shapes)
    shapes.add_conv_norms("", (1024, 464, 1), layer_names=[("conv2", "bn2")])
    shapes.add_layer("linear", 100, 1024, use_bias=True)


CIFAR_LAYER_BUILDERS = {
    "resnet_20": lambda shapes: add_resnet(shapes, 16, (16, 32, 64), 3),
    "resnet8x4": lambda shapes: add_resnet(shapes, 32, (64, 128, 256), 1),
    "wrn_16_2": add_wide_resnet,
    "vgg8": add_vgg,
    "mobilenetv2_cifar": add_mobilenet,
    "shufflenet_v1": add_shufflenet_v1,
    "shufflenet_v2": add_shufflenet_v2,
}


@pytest.fixture(scope="module", params=CIFAR_LOGITS)
def cifar_outputs(request, tmp_path_factory):
    """Returns the architecture name, and the outputs and pre-activations of the imported network for one image."""
    shapes, path = StateDictShapes(), tmp_path_factory.mktemp("cifar") / "weights.safetensors"
    CIFAR_LAYER_BUILDERS[request.param](shapes)
    images, state_dict = sample_reference_inputs(shapes)
    safetensors.numpy.save_file(state_dict, path)
    model = importers.import_weights_file(path, request.param)
    return request.param, *jax.device_get(jax.jit(zoo.Model.compute_pre_activations)(model, images[:1]))


def test_cifar_import_matches_repdistiller(cifar_outputs):
    architecture, outputs, _ = cifar_outputs
    np.testing.assert_allclose(outputs.logits[0, :4], CIFAR_LOGITS[architecture], rtol=1e-4, atol=1e-4)


def test_pre_activations_are_signed_inputs_of_last_relu(cifar_outputs):
    architecture, outputs, pre_activations = cifar_outputs
    assert all(array.min() < 0 for array in pre_activations)
    # MobileNetV2's blocks end without a ReLU.
    expected_feature_map = (
        pre_activations[-1] if architecture == "mobilenetv2_cifar" else np.maximum(pre_activations[-1], 0)
    )
    np.testing.assert_allclose(expected_feature_map, outputs.features[-1], atol=1e-5)
