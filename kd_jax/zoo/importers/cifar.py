"""The converter for the networks of the CIFAR-100 distillation benchmark, as RepDistiller and mdistiller save them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, cast

from kd_jax import models
from kd_jax.data import Geometry
from kd_jax.models import mobilenet, shufflenet
from kd_jax.models.residual import ResidualNetwork
from kd_jax.models.resnet import CifarResNet, WideResNet
from kd_jax.models.vgg import CifarVgg
from kd_jax.zoo.importers import resnet
from kd_jax.zoo.importers.checkpoint import Checkpoint, ConvNormNames, map_conv_norm_layers
from kd_jax.zoo.importers.classifier import attach_classifier
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing

_NAME_PATTERN = r"resnet(8|32)x4|resnet_\d+|wrn_\d+_\d+|vgg(8|13)|shufflenet_v[12]|(resnet50|mobilenetv2)_cifar"
_PREPROCESSING = Preprocessing(Geometry(32, 32, 3), (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))

# The PyTorch name of each Flax layer path, and that of the head.
type _LayerNames = tuple[dict[str, str], str]


def _map_numbered_layers(block_index: int, conv_names: Sequence[str], norm_names: Sequence[str]) -> dict[str, str]:
    """Maps the automatic names of a block, given its PyTorch layers in the order that Flax creates them."""
    return {
        f"block{block_index}/{class_name}_{layer_index}": torch_name
        for class_name, torch_names in (("Conv", conv_names), ("BatchNorm", norm_names))
        for layer_index, torch_name in enumerate(torch_names)
    }


def _map_cifar_resnet(checkpoint: Checkpoint, network: CifarResNet) -> _LayerNames:
    layer_names: dict[str, str] = {}
    for block_index in range(3):
        name_pairs: list[ConvNormNames] = [] if block_index else [("conv1", "bn1")]
        for unit_index in range((network.depth - 2) // 6):
            prefix = f"layer{block_index + 1}.{unit_index}"
            name_pairs += [(f"{prefix}.conv{layer_number}", f"{prefix}.bn{layer_number}") for layer_number in (1, 2)]
            if block_index and not unit_index:
                name_pairs.append((f"{prefix}.downsample.0", f"{prefix}.downsample.1"))
        layer_names |= _map_numbered_layers(block_index, *zip(*name_pairs))
    return layer_names, "fc"


def _map_wide_resnet(checkpoint: Checkpoint, network: WideResNet) -> _LayerNames:
    layer_names: dict[str, str] = {}
    for block_index in range(3):
        conv_names = [] if block_index else ["conv1"]
        norm_names: list[str] = []
        for unit_index in range((network.depth - 4) // 6):
            prefix = f"block{block_index + 1}.layer.{unit_index}"
            conv_names += [f"{prefix}.conv1", f"{prefix}.conv2"]
            norm_names += [f"{prefix}.bn1", f"{prefix}.bn2"]
            if not unit_index and (block_index or network.width > 1):
                conv_names.append(f"{prefix}.convShortcut")
        layer_names |= _map_numbered_layers(
            block_index, conv_names, [*norm_names, "bn1"] if block_index == 2 else norm_names
        )
    return layer_names, "fc"


def _map_residual_network(checkpoint: Checkpoint, network: ResidualNetwork) -> _LayerNames:
    if checkpoint.config["architecture"] == "resnet50_cifar":
        return resnet.read_resnet(checkpoint, resnet.ResNetNames(shortcut=("shortcut.0", "shortcut.1")))[1], "linear"
    return resnet.read_resnet(checkpoint, resnet.ResNetNames())[1], "fc"


def _map_vgg(checkpoint: Checkpoint, network: CifarVgg) -> _LayerNames:
    layer_names: dict[str, str] = {}
    # Each PyTorch block is a sequence of convolution, BatchNorm and ReLU.
    name_pairs = {
        f"conv{unit_index}": (str(3 * unit_index), str(3 * unit_index + 1)) for unit_index in range(network.unit_count)
    }
    for block_index in range(len(network.blocks())):
        layer_names |= map_conv_norm_layers(f"block{block_index}/", name_pairs, f"block{block_index}.")
    return layer_names, "classifier"


def _map_mobilenet(checkpoint: Checkpoint, network: mobilenet.CifarMobileNetV2) -> _LayerNames:
    layer_names = map_conv_norm_layers("", {"block0/stem": ("conv1.0", "conv1.1"), "hidden": ("conv2.0", "conv2.1")})
    name_pairs = {"expansion": ("0", "1"), "depthwise": ("3", "4"), "projection": ("6", "7")}
    stages = [(index, *stage) for index, block in enumerate(mobilenet.V2_STAGES) for stage in enumerate(block)]
    for torch_index, (block_index, stage_index, (_, _, unit_count, _)) in enumerate(stages):
        for unit_index in range(unit_count):
            path_prefix = f"block{block_index}/stage{stage_index}_unit{unit_index}_"
            layer_names |= map_conv_norm_layers(path_prefix, name_pairs, f"blocks.{torch_index}.{unit_index}.conv.")
    return layer_names, "classifier.0"


def _map_shufflenet(checkpoint: Checkpoint, network: models.Network) -> _LayerNames:
    is_version_2 = isinstance(network, shufflenet.ShuffleNetV2)
    outer_pairs = {"block0/stem": ("conv1", "bn1")} | ({"hidden": ("conv2", "bn2")} if is_version_2 else {})
    layer_names = map_conv_norm_layers("", outer_pairs)
    for block_index, unit_count in enumerate(shufflenet.UNIT_COUNTS):
        for unit_index in range(unit_count):
            flax_names = [
                *(["shortcut0", "shortcut1"] if is_version_2 and not unit_index else []),
                "conv0",
                "conv1",
                "conv2",
            ]
            name_pairs = {
                flax_name: (f"conv{layer_number}", f"bn{layer_number}")
                for layer_number, flax_name in enumerate(flax_names, 1)
            }
            layer_names |= map_conv_norm_layers(
                f"block{block_index}/unit{unit_index}_", name_pairs, f"layer{block_index + 1}.{unit_index}."
            )
    return layer_names, "linear"


_LAYER_MAPPERS: dict[type, Callable[[Checkpoint, Any], _LayerNames]] = {
    CifarResNet: _map_cifar_resnet,
    CifarVgg: _map_vgg,
    ResidualNetwork: _map_residual_network,
    WideResNet: _map_wide_resnet,
    mobilenet.CifarMobileNetV2: _map_mobilenet,
    shufflenet.ShuffleNetV1: _map_shufflenet,
    shufflenet.ShuffleNetV2: _map_shufflenet,
}


def is_cifar_architecture(name: str) -> bool:
    """Returns whether `name` is that of a benchmark network, of any depth and width that `models.build` accepts."""
    return re.fullmatch(_NAME_PATTERN, name) is not None


def convert_cifar_network(checkpoint: Checkpoint) -> Model:
    """Returns the network that `models.build` gives for the architecture, with the benchmark's preprocessing."""
    network = cast(models.Network, models.build(checkpoint.config["architecture"]))
    layer_names, head_name = _LAYER_MAPPERS[type(network)](checkpoint, network)
    return attach_classifier(checkpoint, network, checkpoint.take_layers(layer_names), _PREPROCESSING, head_name)
