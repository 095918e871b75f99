"""The built-in networks, by architecture name and by stored ID."""

import re
from collections.abc import Callable

import flax.linen as nn

from kd_jax.errors import UserError, make_unknown_name_error
from kd_jax.models.base import Network
from kd_jax.models.branched import Branched
from kd_jax.models.calibrated import CalibratedEnsemble
from kd_jax.models.convnet import Conv4, SmallNet
from kd_jax.models.convnext import ConvNeXt
from kd_jax.models.deformable import RelationConv4
from kd_jax.models.densenet import DenseNet
from kd_jax.models.dinov2 import Dinov2
from kd_jax.models.efficientnet import EfficientNet, MobileUnit
from kd_jax.models.mobilenet import CifarMobileNetV2, MobileNetV1, MobileNetV2
from kd_jax.models.module_registry import ModuleRegistry
from kd_jax.models.precision import resolve_precision
from kd_jax.models.probed import Probed
from kd_jax.models.projected import Projected
from kd_jax.models.repvgg import RepVgg
from kd_jax.models.residual import ResidualNetwork, ResidualUnit, create_small_image_resnet
from kd_jax.models.resnest import ResNeSt
from kd_jax.models.resnet import CifarResNet, ResNet, ResNet12, WideResNet
from kd_jax.models.shufflenet import ShuffleNetV1, ShuffleNetV2
from kd_jax.models.vgg import CifarVgg, Vgg
from kd_jax.models.vit import VisionTransformer
from kd_jax.models.vovnet import VoVNet
from kd_jax.plugins import load_object


def _validate_depth(depth: int, offset: int) -> int:
    if depth <= offset or (depth - offset) % 6:
        raise UserError(f"depth must be 6n + {offset}, such as {12 + offset} or {36 + offset}, got {depth}.")
    return depth


# Capital letters are placeholders for the factory's arguments: F for a decimal, any other for a positive integer.
ARCHITECTURES: dict[str, Callable[..., Network]] = {
    "small_W": lambda width: SmallNet(width=width),
    "small_W_stride_S": lambda width, stride: SmallNet(width=width, stride=stride),
    "conv4": Conv4,
    "conv4_W": lambda width: Conv4(width=width),
    "relation_conv4_W": lambda width: RelationConv4(width=width),
    "deformable_conv4_W": lambda width: RelationConv4(width=width, deformable=True),
    "wrn_D_W": lambda depth, width: WideResNet(depth=_validate_depth(depth, 4), width=width),
    "wrn_D_W_dropout_F": lambda depth, width, rate: WideResNet(
        depth=_validate_depth(depth, 4), width=width, dropout=rate
    ),
    "resnet12": ResNet12,
    "resnet12_W": lambda width: ResNet12(width=width),
    "resnet18": ResNet,
    "resnet34": lambda: ResNet(units=(3, 4, 6, 3)),
    "resnet50": lambda: ResNet(units=(3, 4, 6, 3), bottleneck=True),
    "resnet101": lambda: ResNet(units=(3, 4, 23, 3), bottleneck=True),
    "resnet152": lambda: ResNet(units=(3, 8, 36, 3), bottleneck=True),
    "resnet_D": lambda depth: CifarResNet(depth=_validate_depth(depth, 2)),
    "resnet_D_W": lambda depth, width: CifarResNet(depth=_validate_depth(depth, 2), width=width),
    "mobilenet_F": lambda multiplier: MobileNetV1(multiplier=multiplier),
    "mobilenetv2_100": MobileNetV2,
    "dinov2_small": VisionTransformer,
    "vgg16": lambda: Vgg(units=(2, 2, 3, 3, 3), width=64),
    "vgg_W": lambda width: Vgg(width=width),
    "densenet121": lambda: DenseNet(units=(6, 12, 24, 16), growth=32),
    "densenet_W": lambda growth: DenseNet(growth=growth),
    "repvgg_a0": lambda: RepVgg(units=(3, 4, 14, 1), width=48),
    "repvgg_W": lambda width: RepVgg(width=width),
    "vovnet57": lambda: VoVNet(units=(1, 1, 4, 3), layers=5, width=128),
    "vovnet_W": lambda width: VoVNet(width=width),
    "resnest50": lambda: ResNeSt(units=(3, 4, 6, 3), width=64),
    "resnest_W": lambda width: ResNeSt(width=width),
    # The CIFAR-100 distillation benchmark also uses `wrn_D_W` and `resnet_D`.
    "resnet8x4": lambda: create_small_image_resnet(32, (1, 1, 1)),
    "resnet32x4": lambda: create_small_image_resnet(32, (5, 5, 5)),
    "resnet50_cifar": lambda: create_small_image_resnet(64, (3, 4, 6, 3), bottleneck=True),
    "vgg8": CifarVgg,
    "vgg13": lambda: CifarVgg(unit_count=2),
    "mobilenetv2_cifar": CifarMobileNetV2,
    "shufflenet_v1": ShuffleNetV1,
    "shufflenet_v2": ShuffleNetV2,
}

# Names that match a pattern above, but that other libraries use for another network, with the built-in alternatives.
_AMBIGUOUS_NAMES = {
    r"vgg_(11|13|19)": "the number in vgg_W is a width. The standard networks are vgg8, vgg13 and vgg16",
    r"densenet_(100|121|161|169|201)": "the number in densenet_W is a growth rate. The standard network is densenet121",
    r"resnest_(50|101)": "the number in resnest_W is a width. The standard network is resnest50",
    r"vovnet_(39|57)": "the number in vovnet_W is a width. The standard network is vovnet57",
    r"resnet_(18|34|50|101|152)": (
        "resnet_D is the CIFAR ResNet of width 16, which resnet_D_16 also builds. The standard networks are resnet18 "
        "to resnet152, and resnet50_cifar"
    ),
    r"resnet_32_4": "the 4 in resnet_D_W is a channel count. The network of four times the width is resnet32x4",
    r"mobilenet_[234]": (
        "the number in mobilenet_F is MobileNetV1's width multiplier, so write it with a decimal point. MobileNetV2 is "
        "mobilenetv2_100, and V3 and V4 are imported from timm"
    ),
}


# The keys are stored in model.json, and must never change.
NETWORKS = ModuleRegistry(
    {
        "Branched": Branched,
        "CalibratedEnsemble": CalibratedEnsemble,
        "CifarMobileNetV2": CifarMobileNetV2,
        "CifarResNet": CifarResNet,
        "CifarVgg": CifarVgg,
        "Conv4": Conv4,
        "ConvNeXt": ConvNeXt,
        "DenseNet": DenseNet,
        "Dinov2": Dinov2,
        "EfficientNet": EfficientNet,
        "MobileNetV1": MobileNetV1,
        "MobileNetV2": MobileNetV2,
        "MobileUnit": MobileUnit,
        "Probed": Probed,
        "Projected": Projected,
        "RelationConv4": RelationConv4,
        "RepVgg": RepVgg,
        "ResidualNetwork": ResidualNetwork,
        "ResidualUnit": ResidualUnit,
        "ResNeSt": ResNeSt,
        "ResNet": ResNet,
        "ResNet12": ResNet12,
        "ShuffleNetV1": ShuffleNetV1,
        "ShuffleNetV2": ShuffleNetV2,
        "SmallNet": SmallNet,
        "Vgg": Vgg,
        "VisionTransformer": VisionTransformer,
        "VoVNet": VoVNet,
        "WideResNet": WideResNet,
    },
    extension="kd_jax.meta.registry:STORED_HEADS",
)


def _convert_to_regex(name_pattern: str) -> str:
    return re.sub("[A-Z]", lambda placeholder: r"(\d*\.?\d+)" if placeholder[0] == "F" else r"([1-9]\d*)", name_pattern)


def is_architecture_name(name: str) -> bool:
    """Returns whether `name` is an argument for `build`, rather than the path or hub name of trained weights."""
    return "/" not in name or ".py:" in name


def build(name: str, outputs: int = 0, *, dtype: str = "float32", remat: bool = False) -> nn.Module:
    """Returns a Linen module by name.

    Args:
        name: A key of `ARCHITECTURES` with its placeholders filled in, such as "wrn_16_2". "my_file:MyNet" returns
            the user's `MyNet(outputs)`, to which `dtype` and `remat` do not apply.
        outputs: The number of logits. With 0 there is no head.
        dtype: The activation dtype: "float32", "bfloat16", or "auto", which is bfloat16 on an accelerator and float32
            on a CPU.
        remat: Whether to recompute each block in the backward pass, to save memory.
    """
    if ":" in name:
        return load_object(name)(outputs)
    for pattern, explanation in _AMBIGUOUS_NAMES.items():
        if re.fullmatch(pattern, name):
            raise UserError(f"The model name {name!r} is ambiguous: {explanation}.")
    dtype = resolve_precision(dtype)
    for pattern, factory in ARCHITECTURES.items():
        if match := re.fullmatch(_convert_to_regex(pattern), name):
            factory_arguments = [
                float(numeric_token) if "." in numeric_token else int(numeric_token) for numeric_token in match.groups()
            ]
            return factory(*factory_arguments).clone(outputs=outputs, dtype=dtype, remat=remat)
    raise make_unknown_name_error("model", name, ARCHITECTURES)
