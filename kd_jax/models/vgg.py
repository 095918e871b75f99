"""VGG for small images. The default depth and width are small enough to train on a CPU."""

import functools
from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import conv_norm, conv_norm_relu, max_pool, record_pre_activation


class Vgg(Network):
    """Sequential convolutions and pooling, with BatchNorm. Simonyan and Zisserman, 2015.

    Attributes:
        units: The number of convolutions in each block.
        width: The channels of the first block, which double in each of the next three.
    """

    units: tuple[int, ...] = (1, 2, 2)
    width: int = 16

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = max_pool(x) if block_index else x
            for _ in range(self.units[block_index]):
                x = conv_norm_relu(x, train, self.width * 2 ** min(block_index, 3))
            return x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(self.units))]


class CifarVgg(Network):
    """The CIFAR-100 distillation benchmark's VGG: five blocks of convolutions with biases, and three max poolings.

    Attributes:
        unit_count: The number of convolutions in each block: 1 for VGG-8, and 2 for VGG-13.
    """

    unit_count: int = 1

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int, width: int) -> Array:
            x = max_pool(x) if 1 <= block_index <= 3 else x
            for unit_index in range(self.unit_count):
                x = conv_norm(nn.relu(x) if unit_index else x, train, width, name=f"conv{unit_index}", use_bias=True)
            return nn.relu(record_pre_activation(x, block_index))

        widths = (64, 128, 256, 512, 512)
        return [
            functools.partial(apply_block, block_index=block_index, width=width)
            for block_index, width in enumerate(widths)
        ]
