"""The conversion steps common to the models of transformers: config.json, the image processor and the classifier."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kd_jax.models import Network
from kd_jax.zoo.importers.checkpoint import Checkpoint, FlatVariables
from kd_jax.zoo.importers.classifier import attach_classifier
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing

_PROCESSOR_FILENAME = "preprocessor_config.json"
# From this size, the ConvNeXt processor, which ResNet uses, stretches the image instead of cropping it.
_MIN_STRETCHED_SIZE = 384


def validate_config(checkpoint: Checkpoint, class_prefix: str, supported_values: Mapping[str, tuple]) -> None:
    """Raises an `UnsupportedArchitectureError` for a model class or a setting that is not implemented.

    Args:
        checkpoint: A transformers checkpoint.
        class_prefix: The start of the family's class names, such as "ViT".
        supported_values: The implemented values of the family's settings.
    """
    architectures = (None, [f"{class_prefix}Model"], [f"{class_prefix}ForImageClassification"])
    common_values: dict[str, tuple] = {"architectures": architectures, "num_channels": (1, 3)}
    checkpoint.validate_settings("", checkpoint.config, {**common_values, **supported_values})


def _read_size(size_setting: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size_setting, int):
        return size_setting, size_setting
    if size_setting.get("height"):
        return size_setting["height"], size_setting["width"]
    return size_setting["shortest_edge"], size_setting["shortest_edge"]


def _read_resizing(settings: Mapping[str, Any]) -> tuple[tuple[int, int], float, str]:
    """Returns the input's (height, width), the cropped fraction, and the resize rule."""
    size_setting = settings["size"]
    height, width = _read_size(size_setting)
    if settings.get("crop_pct"):
        crop_fraction, resize_rule = (
            (settings["crop_pct"], "crop") if height < _MIN_STRETCHED_SIZE else (1.0, "stretch")
        )
        return (height, width), crop_fraction, resize_rule
    is_cropped = bool(settings.get("do_center_crop"))
    # An integer size is the shortest edge for the processors that crop, and otherwise both edges.
    keeps_aspect_ratio = is_cropped if isinstance(size_setting, int) else not size_setting.get("height")
    input_size = _read_size(settings["crop_size"]) if is_cropped else (height, width)
    return input_size, min(input_size) / min(height, width), "crop" if keeps_aspect_ratio else "stretch"


def _read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    settings = checkpoint.read_config(_PROCESSOR_FILENAME)
    checkpoint.validate_settings(
        f"{_PROCESSOR_FILENAME}: ", settings, {"do_rescale": (True,), "rescale_factor": (1 / 255,)}
    )
    input_size, crop_fraction, resize_rule = _read_resizing(settings)
    mean, std = (
        (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else ([0.0], [1.0])
    )
    channels = checkpoint.config.get("num_channels", 3)
    return Preprocessing.from_center_crop((*input_size, channels), crop_fraction, mean, std, resize_rule)


def create_model(checkpoint: Checkpoint, network: Network, variables: FlatVariables, head_name: str) -> Model:
    """Returns `network` with the checkpoint's head, preprocessing and class names.

    Args:
        checkpoint: A transformers checkpoint.
        network: The network, whose `outputs` is replaced.
        variables: All variables except those of the head.
        head_name: The PyTorch name of the head, which may be absent.
    """
    label_names = checkpoint.config.get("id2label") or {}
    if all(label_name == f"LABEL_{index}" for index, label_name in label_names.items()):
        label_names = {}  # "LABEL_0", "LABEL_1", ... are the default names in transformers.
    model = attach_classifier(checkpoint, network, variables, _read_preprocessing(checkpoint), head_name, label_names)
    is_multi_label = checkpoint.config.get("problem_type") == "multi_label_classification"
    return dataclasses.replace(model, multi_label=is_multi_label)
