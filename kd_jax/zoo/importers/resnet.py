"""The converters for the ResNets of timm and transformers. Depths, widths and groups are read from the arrays."""

import dataclasses
from collections.abc import Mapping, Sequence

from kd_jax.models.residual import ResidualNetwork, ResidualUnit
from kd_jax.zoo.importers import timm, transformers
from kd_jax.zoo.importers.checkpoint import Checkpoint, ConvNormNames, map_conv_norm_layers
from kd_jax.zoo.model import Model

NAME_PATTERN = r"(se)?resnet\d+[cdst]?|(se)?resnext\d+[dt]?_\d+x\d+d|wide_resnet(50|101)_2"

_SUPPORTED_MODEL_ARGS: dict[str, tuple] = {
    "act_layer": ("relu",),
    "aa_layer": (None,),
    "block_args": (None, {}, {"attn_layer": "se"}),
    "down_kernel_size": (1,),
    "output_stride": (32,),
    "replace_stem_pool": (False,),
}
_CONFIGURABLE_ARGUMENTS = (
    *("avg_down", "base_width", "block_reduce_first", "cardinality"),
    *("channels", "layers", "stem_type", "stem_width"),
)
_GATE_LAYERS = {"squeeze": "se.fc1", "excite": "se.fc2"}


@dataclasses.dataclass(frozen=True)
class ResNetNames:
    """A library's names for the layers of a ResNet. The defaults are those of timm and torchvision.

    Attributes:
        stem: The layers of the stem.
        stages: The PyTorch module name of each stage. Names that are absent from the checkpoint are ignored.
        convs: The layers of a bottleneck, of which a basic unit has the first two.
        shortcut: The layers of a unit's projection shortcut.
    """

    stem: Sequence[ConvNormNames] = (("conv1", "bn1"),)
    stages: Sequence[str] = tuple(f"layer{stage_number}" for stage_number in range(1, 7))
    convs: Sequence[ConvNormNames] = (("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3"))
    shortcut: ConvNormNames = ("downsample.0", "downsample.1")


_DEEP_STEM = (("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1"))
_POOLED_SHORTCUT = ("downsample.1", "downsample.2")
_TRANSFORMERS_NAMES = ResNetNames(
    stem=[("embedder.embedder.convolution", "embedder.embedder.normalization")],
    stages=[f"encoder.stages.{index}.layers" for index in range(6)],
    convs=[(f"layer.{index}.convolution", f"layer.{index}.normalization") for index in range(3)],
    shortcut=("shortcut.convolution", "shortcut.normalization"),
)


def _read_unit(checkpoint: Checkpoint, layer_names: Mapping[str, str]) -> ResidualUnit:
    shapes = {flax_name: checkpoint.get_shape(f"{torch_name}.weight") for flax_name, torch_name in layer_names.items()}
    return ResidualUnit(
        widths=tuple(shapes[flax_name][0] for flax_name in ("conv0", "conv1", "conv2") if flax_name in shapes),
        groups=shapes["conv0"][0] // shapes["conv1"][1],
        squeeze_width=shapes["squeeze"][0] if "squeeze" in shapes else 0,
    )


def read_resnet(checkpoint: Checkpoint, torch_names: ResNetNames) -> tuple[ResidualNetwork, dict[str, str]]:
    """Returns the network that matches the checkpoint's arrays, and the PyTorch name of each of its layers.

    The fields that the arrays do not determine have their defaults.
    """
    layer_names = map_conv_norm_layers(
        "block0/", {f"stem{index}": conv_norm_names for index, conv_norm_names in enumerate(torch_names.stem)}
    )
    stem_widths = tuple(checkpoint.get_shape(f"{conv_name}.weight")[0] for conv_name, _ in torch_names.stem)
    name_pairs = {f"conv{index}": conv_norm_names for index, conv_norm_names in enumerate(torch_names.convs)} | {
        "shortcut": torch_names.shortcut
    }
    blocks = []
    for block_index, stage_name in enumerate(filter(checkpoint.count_children, torch_names.stages)):
        units = []
        for index in range(checkpoint.count_children(stage_name)):
            unit_layers = map_conv_norm_layers("", name_pairs, f"{stage_name}.{index}.")
            unit_layers |= {
                flax_name: f"{stage_name}.{index}.{torch_name}" for flax_name, torch_name in _GATE_LAYERS.items()
            }
            unit_layers = {
                flax_name: torch_name
                for flax_name, torch_name in unit_layers.items()
                if checkpoint.has_array(f"{torch_name}.weight")
            }
            units.append(_read_unit(checkpoint, unit_layers))
            layer_names |= {
                f"block{block_index}/unit{index}_{flax_name}": torch_name
                for flax_name, torch_name in unit_layers.items()
            }
        blocks.append(tuple(units))
    return ResidualNetwork(units=tuple(blocks), stem_widths=stem_widths), layer_names


def convert_timm_resnet(checkpoint: Checkpoint) -> Model:
    """Converts a timm model whose name matches `NAME_PATTERN`."""
    timm.read_model_args(checkpoint, _SUPPORTED_MODEL_ARGS, _CONFIGURABLE_ARGUMENTS)
    has_deep_stem = checkpoint.has_array("conv1.0.weight")
    has_pooled_shortcuts = checkpoint.has_array("layer2.0.downsample.2.weight")
    torch_names = ResNetNames(
        stem=_DEEP_STEM if has_deep_stem else ResNetNames.stem,
        shortcut=_POOLED_SHORTCUT if has_pooled_shortcuts else ResNetNames.shortcut,
    )
    network, layer_names = read_resnet(checkpoint, torch_names)
    network = network.clone(stem_size=3 if has_deep_stem else 7, pool_shortcuts=has_pooled_shortcuts)
    return timm.create_model(checkpoint, network, checkpoint.take_layers(layer_names), "fc")


def convert_transformers_resnet(checkpoint: Checkpoint) -> Model:
    """Converts a `ResNetModel` or a `ResNetForImageClassification`."""
    supported_values: dict[str, tuple] = {"hidden_act": ("relu",), "downsample_in_first_stage": (False,)}
    transformers.validate_config(checkpoint, "ResNet", supported_values)
    checkpoint.remove_prefix("resnet.")
    network, layer_names = read_resnet(checkpoint, _TRANSFORMERS_NAMES)
    network = network.clone(stride_first=checkpoint.config.get("downsample_in_bottleneck", False))
    return transformers.create_model(checkpoint, network, checkpoint.take_layers(layer_names), "classifier.1")
