"""One configurable network for ResNet, its C, D and T variants, ResNeXt and SE-ResNet.

He et al., 2016 and 2019; Xie et al., 2017; Hu et al., 2018.
"""

import dataclasses
import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import (
    apply_channel_gate,
    average_pool,
    conv_norm,
    overlapping_max_pool,
    record_pre_activation,
)

BOTTLENECK_EXPANSION = 4


@dataclasses.dataclass(frozen=True)
class ResidualUnit:
    """The layers of one unit.

    Attributes:
        widths: The output channels of two 3x3 convolutions, or of a bottleneck's 1x1, 3x3 and 1x1 convolutions.
        groups: The number of channel groups of the second convolution.
        squeeze_width: The hidden width of a squeeze-and-excitation gate. 0 omits the gate.
    """

    widths: tuple[int, ...]
    groups: int = 1
    squeeze_width: int = 0


def _pool_shortcut(x: Array) -> Array:
    """Applies 2x2 average pooling, in which an odd last row or column forms separate windows."""
    # jax2onnx cannot convert `jnp.pad` with mode="edge" for a symbolic batch size.
    x = jnp.concatenate([x, x[:, -1:]], 1) if x.shape[1] % 2 else x
    return average_pool(jnp.concatenate([x, x[:, :, -1:]], 2) if x.shape[2] % 2 else x)


class ResidualNetwork(Network):
    """A stem and blocks of `ResidualUnit`s. The first unit of every block but the first has stride 2.

    Attributes:
        units: The units of each block.
        stem_widths: The output channels of each of the stem's convolutions.
        stem_size: The kernel size of those convolutions.
        downsample_stem: Whether the stem begins with stride 2 and ends with max pooling.
        pool_shortcuts: Whether a shortcut downsamples by average pooling, instead of by its convolution's stride.
        stride_first: Whether a bottleneck's stride is in its first convolution, instead of its second.
    """

    units: tuple[tuple[ResidualUnit, ...], ...] = ()
    stem_widths: tuple[int, ...] = (64,)
    stem_size: int = 7
    downsample_stem: bool = True
    pool_shortcuts: bool = False
    stride_first: bool = False

    @nn.nowrap
    def _apply_stem(self, x: Array, train: bool) -> Array:
        for index, width in enumerate(self.stem_widths):
            stride = 2 if self.downsample_stem and not index else 1
            x = nn.relu(conv_norm(x, train, width, self.stem_size, stride, name=f"stem{index}"))
        return overlapping_max_pool(x) if self.downsample_stem else x

    @nn.nowrap
    def _compute_residual_sum(self, x: Array, train: bool, unit_name: str, unit: ResidualUnit, stride: int) -> Array:
        is_bottleneck, y = len(unit.widths) == 3, x
        strided_index = int(is_bottleneck and not self.stride_first)
        for conv_index, (width, kernel_size) in enumerate(zip(unit.widths, (1, 3, 1) if is_bottleneck else (3, 3))):
            y = conv_norm(
                nn.relu(y) if conv_index else y,
                train,
                width,
                kernel_size,
                stride if conv_index == strided_index else 1,
                name=f"{unit_name}_conv{conv_index}",
                groups=unit.groups if conv_index == 1 else 1,
            )
        if unit.squeeze_width:
            y = apply_channel_gate(y, unit_name, unit.squeeze_width, "relu", "sigmoid")
        if stride == 1 and x.shape == y.shape:
            return x + y
        if stride > 1 and self.pool_shortcuts:
            x, stride = _pool_shortcut(x), 1
        return conv_norm(x, train, y.shape[-1], 1, stride, name=f"{unit_name}_shortcut") + y

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = x if block_index else self._apply_stem(x, train)
            for index, unit in enumerate(self.units[block_index]):
                stride = 2 if block_index and not index else 1
                x = self._compute_residual_sum(nn.relu(x) if index else x, train, f"unit{index}", unit, stride)
            return nn.relu(record_pre_activation(x, block_index))

        return [functools.partial(apply_block, block_index=index) for index in range(len(self.units))]


def create_small_image_resnet(stem_width: int, unit_counts: Sequence[int], bottleneck: bool = False) -> ResidualNetwork:
    """Returns a ResNet with a 3x3 stem at full resolution, whose blocks have the base widths 64, 128, 256 and so on.

    Args:
        stem_width: The output channels of the stem.
        unit_counts: The number of units in each block.
        bottleneck: Whether the units are bottlenecks, whose outputs have four times the base width.
    """
    factors = (1, 1, BOTTLENECK_EXPANSION) if bottleneck else (1, 1)
    units = tuple(
        (ResidualUnit(tuple(64 * 2**index * factor for factor in factors)),) * unit_count
        for index, unit_count in enumerate(unit_counts)
    )
    return ResidualNetwork(units=units, stem_widths=(stem_width,), stem_size=3, downsample_stem=False)
