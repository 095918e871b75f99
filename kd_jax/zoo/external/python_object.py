"""A user's function, PyTorch module or NNX module as an external model."""

import inspect
import logging
import sys
import uuid
from typing import Any

import flax.linen as nn

from kd_jax.data import Geometry
from kd_jax.errors import UserError, summarize_error
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.zoo.external.host_runtime import HostRuntime
from kd_jax.zoo.external.torch_module import call_with_embedding, create_torch_runtime
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing
from kd_jax.zoo.source_metadata import DEFAULT_INPUT_SIZE, SourceMetadata

logger = logging.getLogger(__name__)


def _is_library_module(python_object: Any, library_name: str) -> bool:
    """Returns whether `python_object` is a `Module` of `library_name`, without importing that library."""
    return library_name in sys.modules and isinstance(python_object, sys.modules[library_name].Module)


def _hash_function(model_name: str, function: Any) -> str:
    """Returns a hash of the function's code and bound values, or a random one if those cannot be hashed."""
    try:
        return compute_fingerprint(function)
    except Exception as error:  # A bound value may be an object of any library.
        logger.warning("Cannot hash %s (%s), so its outputs will not be reused.", model_name, summarize_error(error))
        return uuid.uuid4().hex


def open_python_object(model_name: str, python_object: Any, metadata: SourceMetadata) -> Model:
    """Returns the external model that `python_object` computes.

    Args:
        model_name: Identifies the model in messages.
        python_object: A function or an NNX module, which by default receives float32 NHWC images in [0, 1]; or a
            PyTorch module, which by default receives NCHW images with ImageNet's normalization. See `split_outputs` for
            what it may return.
        metadata: Overrides for the preprocessing and the layout.
    """
    if not callable(python_object) or inspect.isclass(python_object) or isinstance(python_object, nn.Module):
        raise UserError(
            f"{model_name} must be a zoo.Model, a function, or a PyTorch or NNX module with its weights, "
            f"got {'a class' if inspect.isclass(python_object) else type(python_object).__name__}."
        )
    is_torch_module, multi_label = _is_library_module(python_object, "torch.nn"), bool(metadata.multi_label)
    mean, std = (
        metadata.choose_normalization(model_name, metadata.channels or 3) if is_torch_module else ((0.0,), (1.0,))
    )
    geometry = Geometry(DEFAULT_INPUT_SIZE, DEFAULT_INPUT_SIZE)
    preprocessing = metadata.update_preprocessing(Preprocessing(geometry, mean, std))
    if _is_library_module(python_object, "flax.nnx"):
        from kd_jax.zoo.external.nnx_module import open_nnx_module  # Slow to import.

        return open_nnx_module(model_name, python_object, preprocessing)
    layout, input_shape = metadata.layout or ("NCHW" if is_torch_module else "NHWC"), preprocessing.input_shape
    if is_torch_module:
        runtime = create_torch_runtime(
            model_name, python_object, call_with_embedding, input_shape, layout=layout, multi_label=multi_label
        )
    else:
        content_hash = _hash_function(model_name, python_object)
        runtime = HostRuntime(
            model_name, python_object, input_shape, layout=layout, content_hash=content_hash, multi_label=multi_label
        )
    # The outputs also reflect what the hash omits, such as weights that a global variable or a file holds.
    runtime.digest = compute_fingerprint(runtime.digest, runtime.sample_outputs)
    return runtime.create_model(preprocessing)
