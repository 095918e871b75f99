"""The Flax module that wraps another framework's model, and the checks for operations that it cannot support."""

from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.errors import UserError
from kd_jax.models import Outputs
from kd_jax.zoo.model import Model


class Runtime(Protocol):
    """Computes an external model's outputs.

    Attributes:
        name: Identifies the model in messages.
        digest: A hash of the model's content, which represents it in the keys of the stage cache.
        byte_count: The size of the weights that are not in `Model.variables`, or 0 if it is unknown.
    """

    name: str
    digest: str
    byte_count: int

    def apply(self, params: dict[str, Any], x: Array) -> tuple[Array, Array]:
        """Maps [B, H, W, C] normalized images to [B, num_classes] logits and [B, D] embeddings, also under `jit`."""

    def count_flops(self, input_shape: tuple[int, ...]) -> int:
        """Returns the FLOPs outside JAX for one (H, W, C) image, or 0 if they are unknown."""


def make_external_model_error(usage: str, model_name: str) -> UserError:
    """Returns the error for an operation, described by `usage`, that the external model `model_name` cannot support."""
    return UserError(
        f"{usage} requires a Flax Linen model, but {model_name} is an external model, which can only be a teacher."
    )


class ExternalNetwork(nn.Module):
    """Returns the logits and the embedding of `runtime`, and no feature maps."""

    runtime: Runtime

    def __call__(self, x: Array, train: bool = False) -> Outputs:
        if train:
            raise make_external_model_error("Training", self.runtime.name)
        return Outputs(*self.runtime.apply(dict(self.variables.get("params", {})), x.astype(jnp.float32)))


def find_runtimes(module: Any) -> list[Runtime]:
    """Returns the runtime of each `ExternalNetwork` in `module` and its fields, such as the backbone of a probe."""
    if isinstance(module, ExternalNetwork):
        return [module.runtime]
    if not isinstance(module, nn.Module):
        return []
    fields = [getattr(module, field_name, None) for field_name in module.__dataclass_fields__ if field_name != "parent"]
    return [runtime for field in jax.tree.leaves(fields) for runtime in find_runtimes(field)]


def is_external(model: Model) -> bool:
    """Returns whether another framework computes `model`, or a part of it."""
    return bool(find_runtimes(model.module))


def require_native(model: Model, usage: str) -> None:
    """Raises a `UserError` if `is_external(model)`. `usage`, such as "Fine-tuning", is the message's subject."""
    if runtimes := find_runtimes(model.module):
        raise make_external_model_error(usage, runtimes[0].name)


def split_outputs(outputs: Any) -> tuple[Any, Any]:
    """Returns the logits, and the embedding or None.

    Args:
        outputs: An array of logits, a (logits, embedding) tuple, or a mapping or object with "logits" and optionally
            "embedding".
    """
    if hasattr(outputs, "keys"):
        return outputs["logits"], outputs.get("embedding")
    if hasattr(outputs, "logits"):
        return outputs.logits, getattr(outputs, "embedding", None)
    if isinstance(outputs, tuple):
        return outputs[0], outputs[1] if len(outputs) > 1 else None
    return outputs, None


def flatten_output(array: Any, batch_size: int) -> Any:
    """Converts an output of shape [B, N], with any further axes of size 1, to float32 [B, N]."""
    if array.shape[:1] != (batch_size,) or sum(length != 1 for length in array.shape[1:]) > 1:
        raise ValueError(f"expected an output of shape [{batch_size}, N], got {list(array.shape)}")
    return array.reshape(batch_size, array.size // batch_size).astype("float32")
