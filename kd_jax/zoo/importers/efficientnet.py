"""The converter for timm's EfficientNet and MobileNetV3 classes, which include MobileNetV2 and MobileNetV4.

Depths, widths and kernel sizes are read from the arrays. The name determines the strides and activations.
"""

import dataclasses

from kd_jax.errors import UserError
from kd_jax.models.efficientnet import EfficientNet, MobileUnit
from kd_jax.models.layers import BATCH_NORM_EPSILON
from kd_jax.zoo.importers import timm
from kd_jax.zoo.importers.checkpoint import Checkpoint
from kd_jax.zoo.model import Model

_TENSORFLOW_EPSILON = 1e-3
# The stem and the stages up to a total stride of 4 form the first block.
_FIRST_BLOCK_STRIDE = 4


@dataclasses.dataclass(frozen=True)
class _Family:
    """The settings that a family's members share.

    Attributes:
        strides: The stride of each of timm's stages.
        activation: The activation of the stem, the head and the stages after `relu_stage_count`.
        has_gates: Whether any unit has a squeeze-and-excitation gate.
        relu_stage_count: The number of leading stages that use ReLU.
        has_head_after_pooling: Whether `conv_head` follows the pooling, as in timm's MobileNetV3 class.
    """

    strides: tuple[int, ...]
    activation: str
    has_gates: bool = False
    relu_stage_count: int = 0
    has_head_after_pooling: bool = False


_SEVEN_STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_V3_SMALL_STRIDES = (2, 2, 2, 1, 2, 1)
_FAMILIES = {
    "mobilenetv2_(035|050|075|100|140|110d|120d)": _Family(_SEVEN_STAGE_STRIDES, "relu6"),
    "(tf_)?mobilenetv3_small_(050|075|100)": _Family(_V3_SMALL_STRIDES, "hard_swish", True, 2, True),
    "(tf_)?mobilenetv3_large_(075|100|150d)": _Family(_SEVEN_STAGE_STRIDES, "hard_swish", True, 3, True),
    "tf_mobilenetv3_small_minimal_100": _Family(_V3_SMALL_STRIDES, "relu", has_head_after_pooling=True),
    "tf_mobilenetv3_large_minimal_100": _Family(_SEVEN_STAGE_STRIDES, "relu", has_head_after_pooling=True),
    "mobilenetv4_conv_(small|small_035|small_050|medium|large)": _Family(
        (2, 2, 2, 2, 1), "relu", has_head_after_pooling=True
    ),
    "(tf_)?efficientnet_b[0-8]": _Family(_SEVEN_STAGE_STRIDES, "silu", True),
    "(tf_)?efficientnet_lite[0-4]": _Family(_SEVEN_STAGE_STRIDES, "relu6"),
    "(tf_)?efficientnetv2_(s|b[0-3]|rw_[tsm])": _Family(_SEVEN_STAGE_STRIDES[:6], "silu", True),
    "(tf_)?efficientnetv2_(m|l|xl)": _Family(_SEVEN_STAGE_STRIDES, "silu", True),
    "tinynet_[a-e]": _Family(_SEVEN_STAGE_STRIDES, "silu", True),
}
NAME_PATTERNS = tuple(_FAMILIES)

# For each of timm's unit classes, the convolution and BatchNorm of each Flax layer. The first class whose
# convolutions all exist applies; MobileNetV4's depthwise layers are optional.
_UNIT_LAYOUTS = (
    {"expansion": ("conv_pw", "bn1"), "depthwise": ("conv_dw", "bn2"), "projection": ("conv_pwl", "bn3")},
    {"depthwise": ("conv_dw", "bn1"), "projection": ("conv_pw", "bn2")},
    {"expansion": ("conv_exp", "bn1"), "projection": ("conv_pwl", "bn2")},
    {"expansion": ("pw_exp.conv", "pw_exp.bn"), "projection": ("pw_proj.conv", "pw_proj.bn")},
    {"expansion": ("conv", "bn1")},
)
_OPTIONAL_LAYERS = {"start": ("dw_start.conv", "dw_start.bn"), "depthwise": ("dw_mid.conv", "dw_mid.bn")}
_GATE_LAYERS = {"squeeze": "se.conv_reduce", "excite": "se.conv_expand"}

# The PyTorch name of each Flax layer of a unit.
type _UnitLayers = dict[str, str]


def _find_unit_layers(checkpoint: Checkpoint, prefix: str) -> _UnitLayers:
    def has_layer(torch_name: str) -> bool:
        return checkpoint.has_array(f"{prefix}.{torch_name}.weight")

    matching_layouts = (
        layout for layout in _UNIT_LAYOUTS if all(has_layer(conv_name) for conv_name, _ in layout.values())
    )
    layout = next(matching_layouts, _UNIT_LAYOUTS[0])
    layer_names = {flax_name: torch_name for flax_name, torch_name in _GATE_LAYERS.items() if has_layer(torch_name)}
    for flax_name, (conv_name, norm_name) in (*layout.items(), *_OPTIONAL_LAYERS.items()):
        if (conv_name, norm_name) in layout.values() or has_layer(conv_name):
            layer_names |= {flax_name: conv_name, f"{flax_name}_norm": norm_name}
    return {flax_name: f"{prefix}.{torch_name}" for flax_name, torch_name in layer_names.items()}


def _read_unit(checkpoint: Checkpoint, layer_names: _UnitLayers, stride: int, activation: str) -> MobileUnit:
    def get_axis_length(flax_name: str, axis: int, default: int = 0) -> int:
        return checkpoint.get_shape(f"{layer_names[flax_name]}.weight")[axis] if flax_name in layer_names else default

    return MobileUnit(
        start_size=get_axis_length("start", -1),
        expansion_width=get_axis_length("expansion", 0),
        expansion_size=get_axis_length("expansion", -1, 1),
        depthwise_size=get_axis_length("depthwise", -1),
        squeeze_width=get_axis_length("squeeze", 0),
        projection_width=get_axis_length("projection", 0),
        stride=stride,
        activation=activation,
    )


def _get_output_width(unit: MobileUnit) -> int:
    return unit.projection_width or unit.expansion_width


def _read_units(checkpoint: Checkpoint, family: _Family) -> list[tuple[MobileUnit, _UnitLayers]]:
    """Returns the stem, the units of all stages and, if it precedes the pooling, `conv_head`."""
    layer_names = {"expansion": "conv_stem", "expansion_norm": "bn1"}
    units = [(_read_unit(checkpoint, layer_names, 2, family.activation), layer_names)]
    for stage_index, stride in enumerate(family.strides):
        activation = "relu" if stage_index < family.relu_stage_count else family.activation
        for unit_index in range(max(1, checkpoint.count_children(f"blocks.{stage_index}"))):
            layer_names = _find_unit_layers(checkpoint, f"blocks.{stage_index}.{unit_index}")
            unit = _read_unit(checkpoint, layer_names, 1 if unit_index else stride, activation)
            preserves_shape = unit.stride == 1 and _get_output_width(unit) == _get_output_width(units[-1][0])
            # A single convolution has a shortcut in EfficientNetV2, but not in the MobileNets.
            has_shortcut = bool(unit.projection_width) or not family.has_head_after_pooling
            units.append((dataclasses.replace(unit, residual=preserves_shape and has_shortcut), layer_names))
    if not family.has_head_after_pooling:
        layer_names = {"expansion": "conv_head", "expansion_norm": "bn2"}
        units.append((_read_unit(checkpoint, layer_names, 1, family.activation), layer_names))
    if any(unit.squeeze_width for unit, _ in units) != family.has_gates:
        raise UserError(
            f"Cannot import {checkpoint.source}: {checkpoint.config['architecture']} has "
            f"{'' if family.has_gates else 'no '}squeeze-and-excitation layers, which does not match the weights."
        )
    return units


def convert_efficientnet(checkpoint: Checkpoint) -> Model:
    """Converts a timm model whose name matches one of `NAME_PATTERNS`."""
    architecture = checkpoint.config["architecture"]
    family = timm.match_architecture(architecture, _FAMILIES)
    supported_values: dict[str, tuple] = {
        "act_layer": (None, family.activation),
        "aa_layer": (None,),
        "output_stride": (32,),
        "pad_type": ("", "same"),
    }
    model_args = timm.read_model_args(
        checkpoint, supported_values, ("bn_eps", "channel_multiplier", "depth_multiplier", "stem_kernel_size")
    )
    blocks: list[list[MobileUnit]] = [[]]
    layer_names: dict[str, str] = {}
    total_stride = 1
    for unit, unit_layers in _read_units(checkpoint, family):
        total_stride *= unit.stride
        if unit.stride > 1 and total_stride > _FIRST_BLOCK_STRIDE:
            blocks.append([])
        unit_path = f"block{len(blocks) - 1}/unit{len(blocks[-1])}"
        layer_names |= {f"{unit_path}_{flax_name}": torch_name for flax_name, torch_name in unit_layers.items()}
        blocks[-1].append(unit)
    is_from_tensorflow = architecture.startswith("tf_")
    network = EfficientNet(
        units=tuple(map(tuple, blocks)),
        same_padding=model_args.get("pad_type", "same" if is_from_tensorflow else "") == "same",
        epsilon=model_args.get("bn_eps") or BATCH_NORM_EPSILON,
    )
    if is_from_tensorflow and "bn_eps" not in model_args:
        network = network.clone(epsilon=_TENSORFLOW_EPSILON)
    if family.has_head_after_pooling:
        network = network.clone(
            hidden_width=checkpoint.get_shape("conv_head.weight")[0],
            hidden_norm=checkpoint.has_array("norm_head.weight"),
            squeeze_activation="relu",
            gate_activation="hard_sigmoid",
        )
        layer_names |= {"hidden": "conv_head"} | ({"hidden_norm": "norm_head"} if network.hidden_norm else {})
    return timm.create_model(checkpoint, network, checkpoint.take_layers(layer_names), "classifier")
