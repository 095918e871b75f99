"""Reading the arrays of a safetensors file or of a file from `torch.save`."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from kd_jax.errors import UserError, format_name_list, import_extra

_SAFETENSORS_SUFFIX = ".safetensors"
_SUFFIXES = (".bin", ".pt", ".pth", _SAFETENSORS_SUFFIX)
# The keys under which training scripts store the weights, beside the optimizer's state.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
# The prefixes that DataParallel, torch.compile and Lightning modules add to every name.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def is_weights_file(source: str | Path) -> bool:
    """Returns whether `source` has the suffix of a PyTorch or safetensors file. It need not exist."""
    return Path(source).suffix.lower() in _SUFFIXES


def _load_pytorch_file(path: Path) -> dict[str, np.ndarray]:
    try:
        torch = import_extra("torch", "torch")
    except UserError as error:
        raise UserError(f"Only PyTorch can read {path}. {error}") from error
    # With weights_only, unpickling builds tensors and containers, and runs no other code. A Namespace, in which
    # training scripts store their arguments, is such a container.
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is corrupt, or contains Python objects whose loading could run code. Save only the weights, with "
            "torch.save(model.state_dict(), path)."
        ) from error
    if not isinstance(contents, Mapping):
        raise UserError(f"{path} must contain a state dict, got a {type(contents).__name__}.")
    state_dict = next((contents[key] for key in _STATE_DICT_KEYS if isinstance(contents.get(key), Mapping)), contents)
    if non_tensor_names := [
        array_name for array_name, state_value in state_dict.items() if not torch.is_tensor(state_value)
    ]:
        raise UserError(
            f"{path} must contain a state dict, at the top level or under one of the keys "
            f"{format_name_list(_STATE_DICT_KEYS)}; got the non-tensor entries {format_name_list(non_tensor_names, 4)}."
        )
    return {array_name: tensor.detach().float().numpy() for array_name, tensor in state_dict.items()}


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns a file's arrays by name, without the prefixes of wrapper modules."""
    is_safetensors = path.suffix.lower() == _SAFETENSORS_SUFFIX
    arrays = safetensors.numpy.load_file(path) if is_safetensors else _load_pytorch_file(path)
    while arrays and any(all(array_name.startswith(prefix) for array_name in arrays) for prefix in _WRAPPER_PREFIXES):
        arrays = {array_name.partition(".")[2]: array for array_name, array in arrays.items()}
    return arrays
