"""Small convolutional networks without residual connections."""

import functools
from collections.abc import Sequence

from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import conv_norm_relu, max_pool


class SmallNet(Network):
    """Five convolutions in three blocks, which train in a minute on a CPU. `stride` downsamples in the stem."""

    width: int = 16
    stride: int = 1

    def blocks(self) -> Sequence[Block]:
        def apply_stem(x: Array, train: bool) -> Array:
            return conv_norm_relu(x, train, self.width, 3 if self.stride == 1 else 2 * self.stride + 1, self.stride)

        def apply_downsampling_block(x: Array, train: bool, width: int) -> Array:
            return conv_norm_relu(conv_norm_relu(x, train, width, stride=2), train, width)

        return [
            apply_stem,
            *(functools.partial(apply_downsampling_block, width=self.width * factor) for factor in (2, 4)),
        ]


class Conv4(Network):
    """Four convolutions, each followed by pooling, as in few-shot learning. Vinyals et al., 2016."""

    width: int = 64

    def blocks(self) -> Sequence[Block]:
        return [lambda x, train: max_pool(conv_norm_relu(x, train, self.width))] * 4

    def pool(self, x: Array) -> Array:
        return x.reshape(x.shape[0], -1)
