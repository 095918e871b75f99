"""The outputs of every network, and the base class of the built-in ones."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.models.layers import add_cpu_fusion_barrier
from kd_jax.models.precision import match_matmul_precision

# (x, train) -> x. Each block is called inside a separate module, so it may create layers.
type Block = Callable[[Array, bool], Array]


class Outputs(NamedTuple):
    """The result of a forward pass.

    Attributes:
        logits: [B, num_classes].
        embedding: [B, D], the input of the classification head.
        features: Each block's [B, H, W, C] feature map.
    """

    logits: Array
    embedding: Array
    features: tuple[Array, ...] = ()


class _BlockScope(nn.Module):
    block: Block

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        return self.block(x, train)


def apply_head(embedding: Array, output_count: int) -> Array:
    """Applies the calling module's linear head: [B, D] -> [B, output_count]. With 0 outputs there are no parameters.

    The product keeps float32 accuracy under TF32 and on TPUs.
    """
    if not output_count:
        return embedding[:, :0]
    return nn.Dense(output_count, precision=jax.lax.Precision.HIGHEST, name="head")(embedding)


class Network(nn.Module):
    """A sequence of blocks, pooling, and a linear head. A subclass implements `blocks`.

    Attributes:
        outputs: The number of logits. With 0 there is no head.
        dtype: The activation dtype. Parameters, logits and the embedding stay in float32.
        remat: Whether to recompute each block in the backward pass, to save memory.
        frozen_block_count: The number of leading blocks that run in inference mode and receive no gradient.
        freeze_batch_norm: Whether every layer runs in inference mode during training: BatchNorm uses its running
            statistics, and dropout is disabled.
    """

    # Whether the logits are a linear function of the embedding, with the parameters "head".
    has_replaceable_head: ClassVar[bool] = True
    outputs: int = 0
    dtype: Any = "float32"
    remat: bool = False
    frozen_block_count: int = 0
    freeze_batch_norm: bool = False

    def blocks(self) -> Sequence[Block]:
        """Returns the blocks in order, as functions `(x, train) -> x`."""
        raise NotImplementedError

    def pool(self, x: Array) -> Array:
        """Reduces the last [B, H, W, C] feature map to the [B, D] embedding."""
        return add_cpu_fusion_barrier(x).mean((1, 2), dtype=jnp.float32)

    def compute_embedding(self, x: Array, train: bool) -> Array:
        """Returns the head's [B, D] input for the last feature map. Override it to add layers after `pool`."""
        return self.pool(x)

    @nn.compact
    def __call__(self, x: Array, train: bool = False, start: int = 0, stop: int | None = None) -> Outputs:
        """Runs the blocks `start:stop`.

        Args:
            x: [B, H, W, C] normalized images or, if `start > 0`, the output of block `start - 1`.
            train: Whether to use batch statistics and dropout.
            start: The index of the first block to run.
            stop: The index of the first block to omit. If given, the logits have shape [B, 0].
        """
        scope_class = nn.remat(_BlockScope, static_argnums=2) if self.remat else _BlockScope
        x, features, train = x.astype(self.dtype), [], train and not self.freeze_batch_norm
        with match_matmul_precision(self.dtype):
            for block_index, block in list(enumerate(self.blocks()))[start:stop]:
                is_frozen = block_index < self.frozen_block_count
                x = scope_class(block, name=f"block{block_index}")(x, train and not is_frozen)
                x = jax.lax.stop_gradient(x) if is_frozen else x
                features.append(x)
        embedding = (self.compute_embedding(x, train) if stop is None else self.pool(x)).astype(jnp.float32)
        return Outputs(apply_head(embedding, self.outputs if stop is None else 0), embedding, tuple(features))


def configure_networks(module: nn.Module, **settings: Any) -> nn.Module:
    """Sets `Network` fields, such as `dtype`, on `module` and on the networks in its fields.

    A module that is not a `Network` is returned unchanged.
    """
    if not isinstance(module, Network):
        return module
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module) if field.name != "parent"}
    return module.clone(
        **jax.tree.map(lambda field_value: configure_networks(field_value, **settings), fields) | settings
    )
