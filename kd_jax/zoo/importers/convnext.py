"""The converter for timm's ConvNeXt and ConvNeXt V2. Depths and widths are read from the arrays."""

from kd_jax.models.convnext import ConvNeXt
from kd_jax.zoo.importers import timm
from kd_jax.zoo.importers.checkpoint import Checkpoint, FlatVariables
from kd_jax.zoo.model import Model

NAME_PATTERN = "convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|large|xlarge|huge)(_ols)?"

_BLOCK_COUNT = 4
_SUPPORTED_MODEL_ARGS: dict[str, tuple] = {
    "act_layer": ("gelu",),
    "conv_bias": (True,),
    "head_hidden_size": (None,),
    "head_norm_first": (False,),
    "kernel_sizes": (7,),
    "norm_layer": (None, "layernorm"),
    "output_stride": (32,),
    "patch_size": (4,),
    "stem_type": ("patch", "overlap", "overlap_tiered"),
}
_CONFIGURABLE_ARGUMENTS = ("conv_mlp", "depths", "dims", "ls_init_value", "norm_eps", "use_grn")
_UNIT_LAYERS = {"depthwise": "conv_dw", "norm": "norm", "expansion": "mlp.fc1", "projection": "mlp.fc2"}


def _convert_unit(checkpoint: Checkpoint, network: ConvNeXt, flax_path: str, torch_prefix: str) -> FlatVariables:
    layer_names = _UNIT_LAYERS | ({"response_norm": "mlp.grn"} if network.response_norm else {})
    variables = checkpoint.take_layers(
        {f"{flax_path}/{flax_name}": f"{torch_prefix}.{torch_name}" for flax_name, torch_name in layer_names.items()}
    )
    for flax_name in ("expansion", "projection"):  # timm stores both as dense layers or as 1x1 convolutions.
        kernel = variables[f"params/{flax_path}/{flax_name}/kernel"]
        variables[f"params/{flax_path}/{flax_name}/kernel"] = kernel.reshape(1, 1, *kernel.shape[-2:])
    if not network.response_norm:
        variables[f"params/{flax_path}/layer_scale"] = checkpoint.take_array(f"{torch_prefix}.gamma")
    return variables


def convert_convnext(checkpoint: Checkpoint) -> Model:
    """Converts a timm model whose name matches `NAME_PATTERN`."""
    model_args = timm.read_model_args(checkpoint, _SUPPORTED_MODEL_ARGS, _CONFIGURABLE_ARGUMENTS)
    stem_conv_count = 2 if checkpoint.has_array("stem.2.weight") else 1
    network = ConvNeXt(
        units=tuple(checkpoint.count_children(f"stages.{index}.blocks") for index in range(_BLOCK_COUNT)),
        widths=tuple(checkpoint.get_shape(f"stages.{index}.blocks.0.norm.weight")[0] for index in range(_BLOCK_COUNT)),
        stem_width=checkpoint.get_shape("stem.0.weight")[0] if stem_conv_count == 2 else 0,
        response_norm=checkpoint.has_array("stages.0.blocks.0.mlp.grn.weight"),
        epsilon=model_args.get("norm_eps") or ConvNeXt.epsilon,
    )
    layer_names = {f"block0/stem{index}": f"stem.{index}" for index in range(stem_conv_count)}
    layer_names |= {"block0/norm": f"stem.{stem_conv_count}", "norm": "head.norm"}
    for index in range(1, _BLOCK_COUNT):
        prefix = f"stages.{index}.downsample"
        layer_names |= {f"block{index}/norm": f"{prefix}.0", f"block{index}/downsample": f"{prefix}.1"}
    variables = checkpoint.take_layers(layer_names)
    for index, unit_count in enumerate(network.units):
        for unit_index in range(unit_count):
            variables |= _convert_unit(
                checkpoint, network, f"block{index}/unit{unit_index}", f"stages.{index}.blocks.{unit_index}"
            )
    return timm.create_model(checkpoint, network, variables, "head.fc")
