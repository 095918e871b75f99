"""A PyTorch checkpoint in the Hugging Face layout, from which a converter takes arrays."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kd_jax.errors import UserError, format_name_list
from kd_jax.files import read_json
from kd_jax.zoo import hub
from kd_jax.zoo.importers.weights_file import load_arrays
from kd_jax.zoo.model import Model

SAFETENSORS_FILENAME, PYTORCH_FILENAME = "model.safetensors", "pytorch_model.bin"
# The Flax collection and name of the arrays that a PyTorch layer may have besides its weight.
_OPTIONAL_ARRAYS = {
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}

# Flax variables by path, such as "params/head/kernel".
type FlatVariables = dict[str, np.ndarray]
# The PyTorch names of a convolution and of its BatchNorm.
type ConvNormNames = tuple[str, str]
type Converter = Callable[[Checkpoint], Model]


class UnsupportedArchitectureError(UserError):
    """The checkpoint may be valid, but no Flax network implements its architecture or one of its settings."""


def map_conv_norm_layers(
    path_prefix: str, name_pairs: Mapping[str, ConvNormNames], name_prefix: str = ""
) -> dict[str, str]:
    """Returns the PyTorch name of each Flax layer that named calls of `layers.conv_norm` create.

    Args:
        path_prefix: The start of every Flax path.
        name_pairs: The PyTorch layers for each `name` argument of `conv_norm`.
        name_prefix: The start of every PyTorch name.
    """
    return {
        f"{path_prefix}{flax_name}{suffix}": f"{name_prefix}{torch_name}"
        for flax_name, name_pair in name_pairs.items()
        for suffix, torch_name in zip(("", "_norm"), name_pair)
    }


class Checkpoint:
    """Reads a repository's files on demand, and tracks which arrays have been used.

    Args:
        repository: A hub name, or a directory with a repository's files.
        weights_path: A file that replaces the repository's weights.
        config: Replaces the repository's config.json. With `weights_path` too, `repository` is only a name.
    """

    def __init__(
        self, repository: str | Path, weights_path: Path | None = None, config: dict[str, Any] | None = None
    ) -> None:
        self._repository = repository
        self.weights_path = weights_path
        self.source = f"{weights_path} as {repository}" if weights_path else str(repository)
        self.config = config or self.read_config("config.json")

    def read_config(self, filename: str) -> dict[str, Any]:
        """Returns the contents of one of the repository's JSON files."""
        if path := hub.find_file(self._repository, filename):
            return read_json(path)
        if hub.is_hub_name(self._repository):
            raise UserError(
                f"{self._repository} is not an existing path, and the Hugging Face hub has no {filename} for it."
            )
        raise UserError(f"Cannot import {self.source}: {self._repository} has no {filename}.")

    def validate_settings(
        self, prefix: str, settings: Mapping[str, Any], supported_values: Mapping[str, tuple]
    ) -> None:
        """Raises an `UnsupportedArchitectureError` for a value in `settings` that `supported_values` does not list.

        `prefix` is the location of `settings` in config.json, for the message. Keys of only one mapping are ignored.
        """
        for setting_name, valid_values in supported_values.items():
            if setting_name in settings and settings[setting_name] not in valid_values:
                expected_clause = f"; expected {' or '.join(map(repr, valid_values))}" if valid_values else ""
                raise UnsupportedArchitectureError(
                    f"Cannot import {self.source}: {prefix}{setting_name}={settings[setting_name]!r} "
                    f"is unsupported{expected_clause}."
                )

    @functools.cached_property
    def _unused_arrays(self) -> dict[str, np.ndarray]:
        # Read lazily, so that an unsupported config is rejected before the weights are downloaded.
        path = (
            self.weights_path
            or hub.find_file(self._repository, SAFETENSORS_FILENAME)
            or hub.find_file(self._repository, PYTORCH_FILENAME)
        )
        if not path:
            raise UserError(
                f"Cannot import {self.source}: it has neither {SAFETENSORS_FILENAME} nor {PYTORCH_FILENAME}."
            )
        return load_arrays(path)

    def remove_prefix(self, prefix: str) -> None:
        """Removes `prefix` from the name of every unused array that has it."""
        self._unused_arrays = {
            array_name.removeprefix(prefix): array for array_name, array in self._unused_arrays.items()
        }

    def _get_array(self, array_name: str) -> np.ndarray:
        if array_name not in self._unused_arrays:
            raise UserError(f"Cannot import {self.source}: its weights lack the array {array_name}.")
        return self._unused_arrays[array_name]

    def has_array(self, array_name: str) -> bool:
        """Returns whether the array `array_name` exists and is unused."""
        return array_name in self._unused_arrays

    def get_shape(self, array_name: str) -> tuple[int, ...]:
        """Returns the shape of the unused array `array_name`, in PyTorch's layout."""
        return self._get_array(array_name).shape

    def count_children(self, container: str) -> int:
        """Returns the length of the `Sequential` or `ModuleList` named `container`, from its unused arrays."""
        matches = (re.match(rf"{re.escape(container)}\.(\d+)\.", array_name) for array_name in self._unused_arrays)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def take_array(self, array_name: str) -> np.ndarray:
        """Returns the array `array_name` in float32, and marks it as used."""
        array = self._get_array(array_name)
        self.discard_array(array_name)
        return array.astype(np.float32, copy=False)

    def discard_array(self, array_name: str) -> None:
        """Marks as used an optional array that does not affect inference."""
        self._unused_arrays.pop(array_name, None)

    def take_layers(self, layer_names: Mapping[str, str]) -> FlatVariables:
        """Returns the arrays of dense, convolutional and normalization layers in Flax's layout, and marks them as used.

        Args:
            layer_names: The PyTorch name of each Flax layer path, such as {"block0/Conv_0": "conv1"}.
        """
        variables = {}
        for flax_path, torch_name in layer_names.items():
            weight = self.take_array(f"{torch_name}.weight")
            if weight.ndim == 1:
                variables[f"params/{flax_path}/scale"] = weight
            else:  # [O, I, H, W] -> [H, W, I, O], or [O, I] -> [I, O].
                kernel = weight.transpose(*range(2, weight.ndim), 1, 0)
                variables[f"params/{flax_path}/kernel"] = np.ascontiguousarray(kernel)
            for suffix, (collection, variable_name) in _OPTIONAL_ARRAYS.items():
                if self.has_array(f"{torch_name}.{suffix}"):
                    variables[f"{collection}/{flax_path}/{variable_name}"] = self.take_array(f"{torch_name}.{suffix}")
            self.discard_array(f"{torch_name}.num_batches_tracked")
        return variables

    def validate_all_used(self) -> None:
        """Raises an `UnsupportedArchitectureError` if an array is unused, which implies a different architecture."""
        if unused_names := sorted(self._unused_arrays):
            raise UnsupportedArchitectureError(
                f"Cannot import {self.source}: the architecture does not use the arrays "
                f"{format_name_list(unused_names, 4)}."
            )
