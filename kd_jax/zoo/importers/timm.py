"""The conversion steps common to timm's families: the architecture name, config.json and the classifier."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kd_jax.errors import UserError
from kd_jax.models import Network
from kd_jax.zoo.importers.checkpoint import Checkpoint, FlatVariables, UnsupportedArchitectureError
from kd_jax.zoo.importers.classifier import attach_classifier
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing

_AVERAGE_POOLS = ("avg", "fast", "fastavg")
_RESIZE_RULE_BY_CROP_MODE = {"center": "crop", "squash": "stretch"}
# The timm model arguments that affect only initialization and training.
_TRAINING_ARGUMENTS = {
    *("attn_drop_rate", "bn_momentum", "drop_block_rate", "drop_path_rate", "drop_rate", "head_init_scale"),
    *("patch_drop_rate", "pos_drop_rate", "proj_drop_rate", "weight_init", "zero_init_last"),
}
# The pixel mean and std that most of timm's weights for an architecture use, by the first matching name.
_DEFAULT_STATISTICS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    ".*_clip_.*": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ".*_miil": ((0.0,), (1.0,)),
    r"vit_.*_\d+|tf_mobilenetv3_.*|tf_efficientnet_lite\d|tf_efficientnetv2_(s|m|l|xl)": ((0.5,), (0.5,)),
    ".*": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def match_architecture[T](architecture: str, options: Mapping[str, T]) -> T:
    """Returns the value of the first key of `options` that, as a regular expression, matches all of `architecture`."""
    for pattern, option in options.items():
        if re.fullmatch(pattern, architecture):
            return option
    raise UnsupportedArchitectureError(
        f"Unknown timm architecture {architecture!r}. The importable families are MobileNetV2 to V4, EfficientNet, "
        "ConvNeXt, ResNet and ViT, and the CIFAR-100 benchmark's networks. docs/models.md lists their "
        "members."
    )


def create_default_config(architecture: str) -> dict[str, Any]:
    """Returns a config.json for the weights of `architecture`, with its family's default preprocessing."""
    mean, std = match_architecture(architecture, _DEFAULT_STATISTICS)
    size_match = re.search(r"_patch\d+_.*?(\d{3})", architecture)
    image_size = int(size_match[1]) if size_match else 518 if architecture.endswith("dinov2") else 224
    pretrained_config = {
        "input_size": (3, image_size, image_size),
        "crop_pct": 0.875 if image_size == 224 else 1.0,
        "mean": mean,
        "std": std,
    }
    return {"architecture": architecture, "pretrained_cfg": pretrained_config}


def read_model_args(
    checkpoint: Checkpoint, supported_values: Mapping[str, tuple], configurable_arguments: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the config's `model_args`, after rejecting every setting that the Flax network does not implement.

    Args:
        checkpoint: A timm checkpoint.
        supported_values: The values of the family's constructor arguments that the Flax network implements.
        configurable_arguments: The arguments whose value the converter applies, or reads from the arrays' shapes.
    """
    model_args = checkpoint.config.get("model_args") or {}
    unsupported_arguments = dict.fromkeys(
        sorted(model_args.keys() - {*configurable_arguments, "num_classes", *_TRAINING_ARGUMENTS}), ()
    )
    pool_values = {"global_pool": supported_values.get("global_pool", _AVERAGE_POOLS)}
    checkpoint.validate_settings("", checkpoint.config, pool_values)
    checkpoint.validate_settings(
        "model_args.", model_args, {**unsupported_arguments, **supported_values, **pool_values, "in_chans": (1, 3)}
    )
    return model_args


def _read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    pretrained_config = checkpoint.config["pretrained_cfg"]
    checkpoint.validate_settings("pretrained_cfg.", pretrained_config, {"crop_mode": tuple(_RESIZE_RULE_BY_CROP_MODE)})
    channels, height, width = pretrained_config["input_size"]
    channels = (checkpoint.config.get("model_args") or {}).get("in_chans", channels)
    resize_rule = _RESIZE_RULE_BY_CROP_MODE[pretrained_config.get("crop_mode", "center")]
    return Preprocessing.from_center_crop(
        (height, width, channels),
        pretrained_config["crop_pct"],
        pretrained_config["mean"],
        pretrained_config["std"],
        resize_rule,
    )


def create_model(checkpoint: Checkpoint, network: Network, variables: FlatVariables, head_name: str) -> Model:
    """Returns `network` with the checkpoint's head, preprocessing and class names.

    Args:
        checkpoint: A timm checkpoint.
        network: The network, whose `outputs` is replaced.
        variables: All variables except those of the head.
        head_name: The PyTorch name of the head.
    """
    config = checkpoint.config
    label_names = config.get("label_names") or config["pretrained_cfg"].get("label_names") or ()
    model = attach_classifier(checkpoint, network, variables, _read_preprocessing(checkpoint), head_name, label_names)
    if not checkpoint.weights_path and model.module.outputs != config["num_classes"]:
        raise UserError(
            f"Cannot import {checkpoint.source}: num_classes={config['num_classes']}, but its head has "
            f"{model.module.outputs} outputs."
        )
    return model
