"""PARN's feature extractor, whose last two convolutions are deformable. Wu et al., 2019."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import batch_norm, conv_norm_relu, max_pool


class DeformableConv(nn.Module):
    """A 3x3 convolution with learned sampling offsets. Sampling takes O((HW)²) memory, so use small feature maps."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch_size, height, width, _ = x.shape
        offsets = nn.Conv(18, (3, 3), kernel_init=nn.initializers.zeros, dtype=x.dtype, name="offsets")(x)
        row_positions = jnp.arange(height)[:, None, None] + jnp.arange(9) // 3 - 1 + offsets[..., :9]
        column_positions = jnp.arange(width)[:, None] + jnp.arange(9) % 3 - 1 + offsets[..., 9:]

        def compute_interpolation_weights(positions: Array, axis_length: int) -> Array:
            lower_index = jnp.floor(positions)[..., None]
            fraction = positions[..., None] - lower_index
            return (jnp.arange(axis_length) == lower_index) * (1 - fraction) + (
                jnp.arange(axis_length) == lower_index + 1
            ) * fraction

        row_weights = compute_interpolation_weights(row_positions, height)
        column_weights = compute_interpolation_weights(column_positions, width)
        weights = row_weights[..., None] * column_weights[..., None, :]
        sampled_inputs = weights.reshape(batch_size, -1, height * width) @ x.reshape(batch_size, height * width, -1)
        sampled_inputs = sampled_inputs.reshape(batch_size, height, width, -1)
        return nn.Dense(self.features, use_bias=False, dtype=x.dtype, name="taps")(sampled_inputs)


class RelationConv4(Network):
    """Conv-4 that pools only twice, to keep the spatial resolution that relation heads compare."""

    width: int = 32
    deformable: bool = False

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, index: int) -> Array:
            if index >= 2 and self.deformable:
                conv = DeformableConv(self.width)
                return nn.relu(batch_norm(conv(x), train, fold_into=f"{conv.name}/taps"))
            x = conv_norm_relu(x, train, self.width)
            return max_pool(x) if index < 2 else x

        return [functools.partial(apply_block, index=index) for index in range(4)]
