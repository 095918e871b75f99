"""VoVNet for small images. The default depth and width are small enough to train on a CPU."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import conv_norm_relu, max_pool


class VoVNet(Network):
    """One-shot aggregation: each unit concatenates the outputs of its convolutions once. Lee et al., 2019.

    Attributes:
        units: The number of units in each block after the stem.
        layers: The number of 3x3 convolutions in a unit.
        width: The channels of the stem.
    """

    units: tuple[int, ...] = (1, 1)
    layers: int = 2
    width: int = 16

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, index: int) -> Array:
            x = max_pool(x)
            for _ in range(self.units[index]):
                feature_maps = [x]
                for _ in range(self.layers):
                    feature_maps.append(
                        conv_norm_relu(feature_maps[-1], train, self.width + index * max(self.width // 4, 8))
                    )
                x = conv_norm_relu(jnp.concatenate(feature_maps, -1), train, 2 * self.width * (index + 1), 1)
            return x

        blocks = [functools.partial(apply_block, index=index) for index in range(len(self.units))]
        return [lambda x, train: conv_norm_relu(x, train, self.width), *blocks]
