"""Opening a model from any source: a saved classifier, a pretrained checkpoint, or another framework."""

import dataclasses
import inspect
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn

from kd_jax.errors import UserError
from kd_jax.plugins import load_object
from kd_jax.zoo import classifier_storage, hub, importers, serialization
from kd_jax.zoo.external import onnx_file, python_object, torch_libraries
from kd_jax.zoo.importers.checkpoint import (
    PYTORCH_FILENAME,
    SAFETENSORS_FILENAME,
    UnsupportedArchitectureError,
)
from kd_jax.zoo.model import Model
from kd_jax.zoo.source_metadata import SourceMetadata

logger = logging.getLogger(__name__)

_OBJECT_REFERENCE = re.compile(r"(.+\.py|[\w.]+):[A-Za-z_]\w*")


def is_pretrained_source(source: str | Path) -> bool:
    """Returns whether `source` is a hub name, or a directory with another library's weights."""
    directory = Path(source).expanduser()
    has_weights = any((directory / filename).is_file() for filename in (SAFETENSORS_FILENAME, PYTORCH_FILENAME))
    return hub.is_hub_name(source) or (has_weights and not (directory / serialization.METADATA_FILENAME).is_file())


def import_pretrained(source: str | Path, architecture: str | None = None) -> Model:
    """Converts a repository, or with `architecture` a weights file, to a float32 Flax model. It never runs PyTorch."""
    return importers.import_weights_file(source, architecture) if architecture else importers.import_repository(source)


def _import_or_wrap(source: str | Path, architecture: str | None, metadata: SourceMetadata) -> Model:
    """Converts a repository or a weights file to Flax if an importer supports it, and otherwise runs it in PyTorch."""
    try:
        model = import_pretrained(source, architecture)
    except UnsupportedArchitectureError as import_error:
        try:
            if architecture:
                model = torch_libraries.open_timm_weights_file(source, architecture, metadata)
            else:
                model = torch_libraries.open_torch_repository(source, metadata)
        except UserError as error:
            raise type(error)(f"{import_error} The fallback to a PyTorch teacher also failed. {error}") from error
        logger.info("%s runs in PyTorch, since it has no Flax importer. %s", source, import_error)
        return model
    return _update_preprocessing(model, metadata)


def _update_preprocessing(model: Model, metadata: SourceMetadata) -> Model:
    return dataclasses.replace(model, preprocessing=metadata.update_preprocessing(model.preprocessing))


def _open_object(model_name: str, source_object: Any, metadata: SourceMetadata) -> Model:
    """Opens a Python object. A function without parameters is called to create the object."""
    if inspect.isfunction(source_object) and not inspect.signature(source_object).parameters:
        source_object = source_object()
    if isinstance(source_object, Model):
        return _update_preprocessing(source_object, metadata)
    return python_object.open_python_object(model_name, source_object, metadata)


def _open_source(source: Any, architecture: str | None, module: nn.Module | None, metadata: SourceMetadata) -> Model:
    is_path = isinstance(source, str | os.PathLike)
    is_weights_file = is_path and importers.is_weights_file(source) and not Path(source).expanduser().is_dir()
    if is_weights_file and not architecture:
        raise UserError(f"{source} contains only weights. Set the architecture, such as teacher.architecture=resnet18.")
    if architecture and not is_weights_file:
        raise UserError(
            f"architecture={architecture!r} applies to a .pth, .pt, .bin or .safetensors file, got {source}."
        )
    if not is_path:
        return _open_object(getattr(source, "__name__", type(source).__name__), source, metadata)
    path = Path(source).expanduser()
    if _OBJECT_REFERENCE.fullmatch(str(source)) and not path.exists():
        return _open_object(str(source), load_object(str(source)), metadata)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return onnx_file.open_onnx_file(path, metadata)
    if is_weights_file or is_pretrained_source(source):
        return _import_or_wrap(source, architecture, metadata)
    return _update_preprocessing(classifier_storage.load(source, module), metadata)


def open_model(
    source: str | Path | Callable[..., Any],
    architecture: str | nn.Module | None = None,
    *,
    module: nn.Module | None = None,
    metadata: Mapping[str, Any] | str | Path | None = None,
) -> Model:
    """Opens a saved classifier, a pretrained model, or another framework's model.

    An ONNX file, a Python object, and a model that only PyTorch can compute give an external model; see `is_external`.

    Args:
        source: One of the following. An existing path takes precedence over a hub name.
            - A model directory or a run directory.
            - A timm or transformers repository: a hub name, or a directory with its files.
            - A .pth, .pt, .bin or .safetensors file of weights, with `architecture`.
            - An .onnx file.
            - A function, an NNX module or a PyTorch module; or a `module:name` reference to one, to a `Model`, or to a
              function without parameters that returns any of these.
        architecture: The name of a weights file's architecture, such as "resnet18". A module is used as `module`.
        module: The architecture, if a saved classifier has a user's module.
        metadata: The class names and the preprocessing, where the source lacks them or they differ: the fields of
            `SourceMetadata`, as a mapping or a JSON file.
    """
    if isinstance(architecture, nn.Module):
        architecture, module = None, architecture
    overrides = SourceMetadata.from_json(metadata)
    return overrides.update_classes(_open_source(source, architecture, module, overrides))
