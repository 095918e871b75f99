"""DenseNet for small images. The default depth and width are small enough to train on a CPU."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import Conv, average_pool, batch_norm, conv_norm_relu


class DenseNet(Network):
    """DenseNet-BC. Huang et al., 2017.

    Attributes:
        units: The number of dense layers in each block.
        growth: The channels that each layer concatenates to its input.
    """

    units: tuple[int, ...] = (1, 2, 3)
    growth: int = 12

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, index: int) -> Array:
            if index == 0:
                x = Conv(2 * self.growth)(x)
            else:
                x = Conv(max(x.shape[-1] // 2, 2 * self.growth), 1)(average_pool(nn.relu(batch_norm(x, train))))
            for _ in range(self.units[index]):
                y = conv_norm_relu(nn.relu(batch_norm(x, train)), train, 4 * self.growth, 1)
                x = jnp.concatenate([x, Conv(self.growth)(y)], -1)
            return nn.relu(batch_norm(x, train)) if index == len(self.units) - 1 else x

        return [functools.partial(apply_block, index=index) for index in range(len(self.units))]
