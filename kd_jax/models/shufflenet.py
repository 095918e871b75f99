"""ShuffleNet V1 and V2 for 32x32 images, as in the CIFAR-100 distillation benchmark.

Zhang et al., 2018; Ma et al., 2018.
"""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import conv_norm, overlapping_average_pool, record_pre_activation

UNIT_COUNTS = (4, 8, 4)
_STEM_WIDTH = 24
_V1_WIDTHS, _V1_GROUP_COUNT = (240, 480, 960), 3
_V2_WIDTHS, _V2_EMBEDDING_WIDTH = (116, 232, 464), 1024


def _shuffle_channels(x: Array, group_count: int) -> Array:
    return x.reshape(*x.shape[:3], group_count, -1).swapaxes(3, 4).reshape(x.shape)


class _ShuffleNet(Network):
    """A 1x1 stem and three blocks, each of which begins with a unit of stride 2."""

    def apply_unit(self, x: Array, train: bool, unit_name: str, block_index: int, stride: int) -> Array:
        """Returns a unit's output before its last ReLU."""
        raise NotImplementedError

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = x if block_index else nn.relu(conv_norm(x, train, _STEM_WIDTH, 1, name="stem"))
            x = self.apply_unit(x, train, "unit0", block_index, 2)
            for unit_index in range(1, UNIT_COUNTS[block_index]):
                x = self.apply_unit(nn.relu(x), train, f"unit{unit_index}", block_index, 1)
            return nn.relu(record_pre_activation(x, block_index))

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(UNIT_COUNTS))]


class ShuffleNetV1(_ShuffleNet):
    """Bottlenecks of grouped 1x1 convolutions, with a channel shuffle between them."""

    @nn.nowrap
    def apply_unit(self, x: Array, train: bool, unit_name: str, block_index: int, stride: int) -> Array:
        width = _V1_WIDTHS[block_index] - (x.shape[-1] if stride > 1 else 0)
        group_count = 1 if x.shape[-1] == _STEM_WIDTH else _V1_GROUP_COUNT
        y = nn.relu(conv_norm(x, train, width // 4, 1, name=f"{unit_name}_conv0", groups=group_count))
        y = nn.relu(conv_norm(_shuffle_channels(y, group_count), train, None, 3, stride, name=f"{unit_name}_conv1"))
        y = conv_norm(y, train, width, 1, name=f"{unit_name}_conv2", groups=_V1_GROUP_COUNT)
        if stride == 1:
            return x + y
        return jnp.concatenate([y, overlapping_average_pool(x)], -1)


class ShuffleNetV2(_ShuffleNet):
    """Units that transform half of their channels. The embedding is a pooled 1x1 convolution of the last block."""

    @nn.nowrap
    def apply_unit(self, x: Array, train: bool, unit_name: str, block_index: int, stride: int) -> Array:
        width = _V2_WIDTHS[block_index] // 2
        if stride == 1:
            shortcut, y = jnp.split(x, 2, -1)
        else:
            shortcut, y = conv_norm(x, train, None, 3, stride, name=f"{unit_name}_shortcut0"), x
            shortcut = conv_norm(shortcut, train, width, 1, name=f"{unit_name}_shortcut1")
        y = nn.relu(conv_norm(y, train, width, 1, name=f"{unit_name}_conv0"))
        y = conv_norm(y, train, None, 3, stride, name=f"{unit_name}_conv1")
        y = conv_norm(y, train, width, 1, name=f"{unit_name}_conv2")
        return _shuffle_channels(jnp.concatenate([shortcut, y], -1), 2)

    def compute_embedding(self, x: Array, train: bool) -> Array:
        return self.pool(nn.relu(conv_norm(x, train, _V2_EMBEDDING_WIDTH, 1, name="hidden")))
