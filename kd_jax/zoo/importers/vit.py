"""The converters for vision transformers: timm's ViT class, and the ViT and DINOv2 of transformers."""

import math
from collections.abc import Mapping

import numpy as np

from kd_jax.errors import UserError
from kd_jax.models.vit import VisionTransformer
from kd_jax.zoo.importers import timm, transformers
from kd_jax.zoo.importers.checkpoint import Checkpoint, FlatVariables
from kd_jax.zoo.model import Model

_TIMM_HEAD_COUNTS = {"tiny": 3, "xsmall": 4, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16}
NAME_PATTERN = (
    rf"(vit|deit|deit3)_({'|'.join(_TIMM_HEAD_COUNTS)})_patch\d+_((clip_(quickgelu_)?)?\d+|224_miil|(reg4_)?dinov2)"
)

_CLIP_EPSILON = 1e-5
_TIMM_SUPPORTED_MODEL_ARGS: dict[str, tuple] = {
    "class_token": (True,),
    "dynamic_img_pad": (False,),
    "fc_norm": (None, False),
    "final_norm": (True,),
    "global_pool": ("token",),
    "qk_norm": (False,),
}
_TIMM_CONFIGURABLE_ARGUMENTS = (
    *("depth", "dynamic_img_size", "embed_dim", "img_size", "init_values", "mlp_ratio"),
    *("no_embed_class", "num_heads", "patch_size", "pre_norm", "qkv_bias", "reg_tokens"),
)
_QKV_NAMES = ("query", "key", "value")
# The PyTorch name of each Flax layer, or of each layer scale, in one transformer layer.
_MLP_AND_NORM_LAYERS = {"norm1": "norm1", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
_TIMM_LAYERS = _MLP_AND_NORM_LAYERS | {"qkv": "attn.qkv", "dense": "attn.proj"}
_ATTENTION_LAYERS = {name: f"attention.attention.{name}" for name in _QKV_NAMES} | {"dense": "attention.output.dense"}
_DINOV2_LAYERS = _MLP_AND_NORM_LAYERS | _ATTENTION_LAYERS
_VIT_LAYERS = _ATTENTION_LAYERS | {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}


def _take_transformer_layers(
    checkpoint: Checkpoint, container: str, layer_names: Mapping[str, str], layer_scale_template: str
) -> FlatVariables:
    """Returns the variables of every layer in `container`, with any fused query, key and value split."""
    variables: FlatVariables = {}
    for index in range(max(1, checkpoint.count_children(container))):
        flax_path, torch_prefix = f"layer{index}", f"{container}.{index}"
        variables |= checkpoint.take_layers(
            {
                f"{flax_path}/{flax_name}": f"{torch_prefix}.{torch_name}"
                for flax_name, torch_name in layer_names.items()
            }
        )
        for scale_number in (1, 2):
            if checkpoint.has_array(array_name := f"{torch_prefix}.{layer_scale_template.format(scale_number)}"):
                variables[f"params/{flax_path}/layer_scale{scale_number}"] = checkpoint.take_array(array_name)
    for fused_path in [flax_path for flax_path in variables if "/qkv/" in flax_path]:
        for flax_name, array in zip(_QKV_NAMES, np.split(variables.pop(fused_path), 3, -1)):
            variables[fused_path.replace("qkv", flax_name)] = np.ascontiguousarray(array)
    return variables


def _create_network(variables: FlatVariables) -> VisionTransformer:
    """Returns a network with the fields that `variables` determine, and a square grid."""
    patch_size, _, _, width = variables["params/projection/kernel"].shape
    grid_size = math.isqrt(variables["params/position_embeddings"].shape[1] - 1)
    return VisionTransformer(
        width=width,
        depth=sum(path.endswith("/fc1/kernel") for path in variables),
        patch=patch_size,
        grid=(grid_size, grid_size),
        mlp_width=variables["params/layer0/fc1/kernel"].shape[1],
        layer_scale="params/layer0/layer_scale1" in variables,
        qkv_bias="params/layer0/query/bias" in variables,
        pre_norm="params/input_norm/scale" in variables,
        register_count=variables["params/register_tokens"].shape[1] if "params/register_tokens" in variables else 0,
    )


def _take_timm_tokens(checkpoint: Checkpoint, patch_count: int) -> FlatVariables:
    """Returns the class token, any registers, and position embeddings for the class token and the patches."""
    position_embeddings, prefix_tokens = checkpoint.take_array("pos_embed"), checkpoint.take_array("cls_token")
    if checkpoint.has_array("reg_token"):
        prefix_tokens = np.concatenate([prefix_tokens, checkpoint.take_array("reg_token")], 1)
    if position_embeddings.shape[1] == prefix_tokens.shape[1] + patch_count:
        prefix_tokens = prefix_tokens + position_embeddings[:, :-patch_count]
    elif position_embeddings.shape[1] != patch_count:
        raise UserError(
            f"Cannot import {checkpoint.source}: pos_embed has {position_embeddings.shape[1]} tokens, but the input "
            f"size of {checkpoint.config['architecture']} gives {patch_count} patches."
        )
    return {
        "params/cls_token": prefix_tokens[:, :1],
        "params/position_embeddings": np.pad(position_embeddings[:, -patch_count:], ((0, 0), (1, 0), (0, 0))),
    } | ({"params/register_tokens": prefix_tokens[:, 1:]} if prefix_tokens.shape[1] > 1 else {})


def convert_timm_vit(checkpoint: Checkpoint) -> Model:
    """Converts a timm model whose name matches `NAME_PATTERN`."""
    model_args = timm.read_model_args(checkpoint, _TIMM_SUPPORTED_MODEL_ARGS, _TIMM_CONFIGURABLE_ARGUMENTS)
    name_parts = checkpoint.config["architecture"].split("_")
    layer_names = {"projection": "patch_embed.proj", "layernorm": "norm"}
    variables = checkpoint.take_layers(
        layer_names | ({"input_norm": "norm_pre"} if checkpoint.has_array("norm_pre.weight") else {})
    )
    image_size = model_args.get("img_size") or checkpoint.config["pretrained_cfg"]["input_size"][1:]
    row_count, column_count = (np.broadcast_to(image_size, 2) // len(variables["params/projection/kernel"])).tolist()
    variables |= _take_timm_tokens(checkpoint, row_count * column_count)
    variables |= _take_transformer_layers(checkpoint, "blocks", _TIMM_LAYERS, "ls{}.gamma")
    network = _create_network(variables).clone(
        grid=(row_count, column_count),
        antialias=True,
        head_count=model_args.get("num_heads", _TIMM_HEAD_COUNTS[name_parts[1]]),
        activation="quick_gelu" if "quickgelu" in name_parts else "gelu",
        epsilon=_CLIP_EPSILON if "clip" in name_parts else VisionTransformer.epsilon,
    )
    if "embed_dim" not in model_args and network.width // _TIMM_HEAD_COUNTS[name_parts[1]] not in (64, 80):
        raise UserError(
            f"Cannot import {checkpoint.source}: its width of {network.width} does not match "
            f"{checkpoint.config['architecture']}."
        )
    return timm.create_model(checkpoint, network, variables, "head")


def _read_transformers_network(
    checkpoint: Checkpoint, class_prefix: str, layer_names: Mapping[str, str], default_epsilon: float
) -> tuple[VisionTransformer, FlatVariables]:
    config = checkpoint.config
    transformers.validate_config(checkpoint, class_prefix, {"hidden_act": ("gelu",), "use_swiglu_ffn": (False,)})
    if not isinstance(config.get("image_size", 0), int):
        checkpoint.validate_settings("", config, {"image_size": ()})
    checkpoint.remove_prefix(f"{class_prefix.lower()}.")
    # Only masked pretraining reads the mask token, and the classifier reads the class token instead of the pooler.
    for array_name in ("embeddings.mask_token", "pooler.dense.weight", "pooler.dense.bias"):
        checkpoint.discard_array(array_name)
    variables = checkpoint.take_layers(
        {"projection": "embeddings.patch_embeddings.projection", "layernorm": "layernorm"}
    )
    for array_name in ("cls_token", "position_embeddings"):
        variables[f"params/{array_name}"] = checkpoint.take_array(f"embeddings.{array_name}")
    variables |= _take_transformer_layers(checkpoint, "encoder.layer", layer_names, "layer_scale{}.lambda1")
    network = _create_network(variables).clone(
        head_count=config["num_attention_heads"], epsilon=config.get("layer_norm_eps", default_epsilon)
    )
    return network, variables


def convert_transformers_vit(checkpoint: Checkpoint) -> Model:
    """Converts a `ViTModel` or a `ViTForImageClassification`."""
    network, variables = _read_transformers_network(checkpoint, "ViT", _VIT_LAYERS, 1e-12)
    return transformers.create_model(checkpoint, network, variables, "classifier")


def convert_dinov2(checkpoint: Checkpoint) -> Model:
    """Converts a `Dinov2Model`, or a `Dinov2ForImageClassification`, whose head also reads the mean patch token."""
    network, variables = _read_transformers_network(checkpoint, "Dinov2", _DINOV2_LAYERS, 1e-6)
    network = network.clone(concatenate_mean=checkpoint.has_array("classifier.weight"))
    return transformers.create_model(checkpoint, network, variables, "classifier")
