"""MobileNetV1 and V2, to train from scratch. Imported MobileNets are instances of `EfficientNet`."""

import functools
from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import conv_norm, conv_norm_relu

# The widths of each block's units. Every block but the first begins with stride 2.
_V1_WIDTHS = ((64,), (128, 128), (256, 256), (512,) * 6, (1024, 1024))
# Each block's stages, as (expansion, width, unit_count, stride).
V2_STAGES = (
    ((1, 16, 1, 1), (6, 24, 2, 2)),
    ((6, 32, 3, 2),),
    ((6, 64, 4, 2), (6, 96, 3, 1)),
    ((6, 160, 3, 2), (6, 320, 1, 1)),
)


class MobileNetV1(Network):
    """Depthwise-separable convolutions with a width multiplier. Howard et al., 2017."""

    multiplier: float = 1.0

    def blocks(self) -> Sequence[Block]:
        def scale_width(width: int) -> int:
            return max(8, round(width * self.multiplier))

        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = conv_norm_relu(x, train, scale_width(32), stride=2) if block_index == 0 else x
            for unit_index, width in enumerate(_V1_WIDTHS[block_index]):
                x = conv_norm_relu(x, train, None, stride=2 if block_index > 0 and unit_index == 0 else 1)
                x = conv_norm_relu(x, train, scale_width(width), 1)
            return x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(_V1_WIDTHS))]


def _apply_inverted_residual(x: Array, train: bool, expansion: int, width: int, stride: int) -> Array:
    y = nn.relu6(conv_norm(x, train, x.shape[-1] * expansion, 1)) if expansion > 1 else x
    y = conv_norm(nn.relu6(conv_norm(y, train, None, stride=stride)), train, width, 1)
    return x + y if stride == 1 and x.shape == y.shape else y


class MobileNetV2(Network):
    """Inverted residuals, with the layout of timm's `mobilenetv2_100`. Sandler et al., 2018."""

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = nn.relu6(conv_norm(x, train, 32, stride=2)) if block_index == 0 else x
            for expansion, width, unit_count, stride in V2_STAGES[block_index]:
                for unit_index in range(unit_count):
                    x = _apply_inverted_residual(x, train, expansion, width, stride if unit_index == 0 else 1)
            return nn.relu6(conv_norm(x, train, 1280, 1)) if block_index == len(V2_STAGES) - 1 else x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(V2_STAGES))]


class CifarMobileNetV2(Network):
    """The CIFAR-100 distillation benchmark's MobileNetV2: half the width and a total stride of 16.

    It uses ReLU instead of ReLU6. The embedding is a pooled 1x1 convolution of the last block.
    """

    def blocks(self) -> Sequence[Block]:
        def apply_unit(x: Array, train: bool, unit_name: str, expansion: int, width: int, stride: int) -> Array:
            y = nn.relu(conv_norm(x, train, x.shape[-1] * expansion, 1, name=f"{unit_name}_expansion"))
            y = nn.relu(conv_norm(y, train, None, 3, stride, name=f"{unit_name}_depthwise"))
            y = conv_norm(y, train, width, 1, name=f"{unit_name}_projection")
            return x + y if stride == 1 and x.shape == y.shape else y

        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            x = x if block_index else nn.relu(conv_norm(x, train, 16, stride=2, name="stem"))
            for stage_index, (expansion, width, unit_count, stride) in enumerate(V2_STAGES[block_index]):
                for unit_index in range(unit_count):
                    unit_name = f"stage{stage_index}_unit{unit_index}"
                    x = apply_unit(
                        x, train, unit_name, expansion, width // 2, stride if block_index and not unit_index else 1
                    )
            return x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(V2_STAGES))]

    def compute_embedding(self, x: Array, train: bool) -> Array:
        return self.pool(nn.relu(conv_norm(x, train, 1280, 1, name="hidden")))
