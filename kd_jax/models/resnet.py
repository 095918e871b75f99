"""Residual networks: wide, CIFAR, ImageNet and ResNet-12."""

import functools
from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import (
    Conv,
    batch_norm,
    conv_norm,
    conv_norm_relu,
    max_pool,
    overlapping_max_pool,
    record_pre_activation,
)


def _compute_residual_sum(x: Array, train: bool, width: int, stride: int, use_bottleneck: bool) -> Array:
    if use_bottleneck:
        y = conv_norm_relu(conv_norm_relu(x, train, width, 1), train, width, 3, stride)
        y = conv_norm(y, train, 4 * width, 1)
    else:
        y = conv_norm(conv_norm_relu(x, train, width, 3, stride), train, width)
    if stride > 1 or x.shape != y.shape:
        x = conv_norm(x, train, y.shape[-1], 1, stride)
    return x + y


def _apply_stage(
    x: Array, train: bool, block_index: int, width: int, unit_count: int, use_bottleneck: bool = False
) -> Array:
    """Applies the residual units of block `block_index`, which halves the resolution unless it is the first."""
    x = _compute_residual_sum(x, train, width, 2 if block_index else 1, use_bottleneck)
    for _ in range(unit_count - 1):
        x = _compute_residual_sum(nn.relu(x), train, width, 1, use_bottleneck)
    return nn.relu(record_pre_activation(x, block_index))


class WideResNet(Network):
    """WRN-depth-width, with pre-activation. Zagoruyko and Komodakis, 2016."""

    depth: int = 16
    width: int = 1
    dropout: float = 0.0

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = Conv(16)(x) if block_index == 0 else x
            width = 16 * 2**block_index * self.width
            for unit_index in range((self.depth - 4) // 6):
                stride = 2 if block_index > 0 and unit_index == 0 else 1
                pre_activation = batch_norm(x, train)
                activation = nn.relu(
                    record_pre_activation(pre_activation, block_index - 1) if stride > 1 else pre_activation
                )
                y = conv_norm_relu(activation, train, width, 3, stride)
                y = Conv(width)(nn.Dropout(self.dropout, deterministic=not train)(y))
                x = y + (x if stride == 1 and x.shape == y.shape else Conv(width, 1, stride)(activation))
            return nn.relu(record_pre_activation(batch_norm(x, train), block_index)) if block_index == 2 else x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(3)]


class CifarResNet(Network):
    """ResNet-(6n + 2) for small images. He et al., 2016."""

    depth: int = 20
    width: int = 16

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = conv_norm_relu(x, train, self.width) if block_index == 0 else x
            return _apply_stage(x, train, block_index, self.width * 2**block_index, (self.depth - 2) // 6)

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(3)]


class ResNet(Network):
    """ResNet-18 to 152 for ImageNet, with timm's layout. He et al., 2016."""

    units: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            if block_index == 0:
                x = overlapping_max_pool(conv_norm_relu(x, train, 64, 7, 2))
            return _apply_stage(x, train, block_index, 64 * 2**block_index, self.units[block_index], self.bottleneck)

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(4)]


class ResNet12(Network):
    """The few-shot backbone of four three-layer blocks. Oreshkin et al., 2018."""

    width: int = 64

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, width: int) -> Array:
            y = conv_norm(conv_norm_relu(conv_norm_relu(x, train, width), train, width), train, width)
            return max_pool(nn.relu(y + conv_norm(x, train, width, 1)))

        return [functools.partial(apply_block, width=self.width * 2**block_index) for block_index in range(4)]
