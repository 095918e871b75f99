"""Converters from other libraries' checkpoints: one module per architecture family, registered by name."""

from pathlib import Path

from kd_jax.errors import UserError, format_name_list
from kd_jax.parallel import disable_cpu_kernels
from kd_jax.zoo import serialization
from kd_jax.zoo.importers import cifar, convnext, efficientnet, resnet, timm, vit
from kd_jax.zoo.importers.checkpoint import Checkpoint, Converter, UnsupportedArchitectureError
from kd_jax.zoo.importers.weights_file import is_weights_file
from kd_jax.zoo.model import Model, create_abstract_model

__all__ = [
    "TIMM_CONVERTERS",
    "TRANSFORMERS_CONVERTERS",
    "UnsupportedArchitectureError",
    "get_converter",
    "import_repository",
    "import_weights_file",
    "is_weights_file",
]

# Converters by a regular expression for the `architecture` of a timm config.json.
TIMM_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(efficientnet.NAME_PATTERNS, efficientnet.convert_efficientnet),
    convnext.NAME_PATTERN: convnext.convert_convnext,
    resnet.NAME_PATTERN: resnet.convert_timm_resnet,
    vit.NAME_PATTERN: vit.convert_timm_vit,
}
# Converters by the `model_type` of a transformers config.json.
TRANSFORMERS_CONVERTERS: dict[str, Converter] = {
    "dinov2": vit.convert_dinov2,
    "resnet": resnet.convert_transformers_resnet,
    "vit": vit.convert_transformers_vit,
}


def get_converter(checkpoint: Checkpoint) -> Converter:
    """Returns the converter for the architecture that the checkpoint's config names."""
    config = checkpoint.config
    if "pretrained_cfg" in config:
        return timm.match_architecture(config["architecture"], TIMM_CONVERTERS)
    if "model_type" not in config:
        raise UserError(
            f"Cannot import {checkpoint.source}: its config.json has neither timm's pretrained_cfg nor the model_type "
            "of transformers."
        )
    if config["model_type"] not in TRANSFORMERS_CONVERTERS:
        raise UnsupportedArchitectureError(
            f"Unknown transformers model_type {config['model_type']!r}. The importable values are "
            f"{format_name_list(TRANSFORMERS_CONVERTERS)}."
        )
    return TRANSFORMERS_CONVERTERS[config["model_type"]]


def _convert_checkpoint(checkpoint: Checkpoint, converter: Converter) -> Model:
    model = converter(checkpoint)
    checkpoint.validate_all_used()
    with disable_cpu_kernels():  # XLA's convolutions are faster to trace.
        expected_variables = create_abstract_model(model.module, model.preprocessing).variables
    serialization.check_shapes(expected_variables, model.variables)
    return model


def import_repository(source: str | Path) -> Model:
    """Converts a timm or transformers repository to a float32 model with its preprocessing and class names.

    Args:
        source: A hub name, optionally followed by "@REVISION", or a directory with such a repository's files.

    Raises:
        UnsupportedArchitectureError: If the architecture or a setting is not implemented, or an array is unused.
        UserError: If a file or an array is missing, or an array has another shape.
    """
    with serialization.translate_load_errors(source, f"Cannot import {source}"):
        checkpoint = Checkpoint(source)
        return _convert_checkpoint(checkpoint, get_converter(checkpoint))


def import_weights_file(path: str | Path, architecture: str) -> Model:
    """Converts a file with a state dict to a float32 model without class names.

    Args:
        path: A .safetensors file, or a .pth, .pt or .bin file, which requires PyTorch.
        architecture: A network of the CIFAR-100 benchmark, such as "wrn_40_2"; a timm name, such as "resnet18", which
            gets its family's default preprocessing; or a source of `import_repository`, whose config is used.

    Raises:
        UnsupportedArchitectureError: If `architecture` is not implemented, or an array is unused.
        UserError: If the file is missing or is not a state dict, or an array is missing or has another shape.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"The weights file {path} does not exist.")
    with serialization.translate_load_errors(path, f"Cannot import {path} as {architecture}"):
        if cifar.is_cifar_architecture(architecture):
            checkpoint = Checkpoint(architecture, path, {"architecture": architecture})
            return _convert_checkpoint(checkpoint, cifar.convert_cifar_network)
        config = None if "/" in architecture else timm.create_default_config(architecture)
        checkpoint = Checkpoint(architecture, path, config)
        return _convert_checkpoint(checkpoint, get_converter(checkpoint))
