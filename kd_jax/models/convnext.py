"""ConvNeXt and ConvNeXt V2. Liu et al., 2022; Woo et al., 2023."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import ACTIVATIONS, Conv, LayerNorm, PatchConv

_RESPONSE_NORM_EPSILON = 1e-6
_EXPANSION = 4


class _GlobalResponseNorm(nn.Module):
    """Scales each channel by its L2 norm over the image, relative to the mean norm of all channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale, bias = (
            self.param(parameter_name, nn.initializers.zeros, x.shape[-1:]) for parameter_name in ("scale", "bias")
        )
        # Adding 1e-20 keeps the gradient of `sqrt` finite for a channel of zeros.
        norms = jnp.sqrt(jnp.square(x.astype(jnp.float32)).sum((1, 2), keepdims=True) + 1e-20)
        factor = 1 + scale * norms / (norms.mean(-1, keepdims=True) + _RESPONSE_NORM_EPSILON)
        return (x * factor + bias).astype(x.dtype)


class _Unit(nn.Module):
    response_norm: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = LayerNorm(self.epsilon, name="norm")(Conv(None, 7, use_bias=True, name="depthwise")(x))
        y = ACTIVATIONS["gelu"](Conv(_EXPANSION * width, 1, use_bias=True, name="expansion")(y))
        y = _GlobalResponseNorm(name="response_norm")(y) if self.response_norm else y
        y = Conv(width, 1, use_bias=True, name="projection")(y)
        if not self.response_norm:
            y *= self.param("layer_scale", nn.initializers.constant(1e-6), (width,)).astype(y.dtype)
        return x + y


class ConvNeXt(Network):
    """Units of a 7x7 depthwise convolution, a LayerNorm and an MLP. The embedding is normalized after pooling.

    Attributes:
        units: The number of units in each block.
        widths: The number of channels in each block.
        stem_width: If positive, the stem is two 3x3 convolutions with this hidden width, instead of one of 4x4.
        response_norm: Whether the units have global response normalization instead of a layer scale, as in V2.
        epsilon: The epsilon of every LayerNorm.
    """

    units: tuple[int, ...] = (3, 3, 9, 3)
    widths: tuple[int, ...] = (96, 192, 384, 768)
    stem_width: int = 0
    response_norm: bool = False
    epsilon: float = 1e-6

    def blocks(self) -> Sequence[Block]:
        def apply_stem(x: Array) -> Array:
            if not self.stem_width:
                return PatchConv(self.widths[0], 4, name="stem0")(x)
            x = Conv(self.stem_width, stride=2, use_bias=True, name="stem0")(x)
            return Conv(self.widths[0], stride=2, use_bias=True, name="stem1")(x)

        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            norm = LayerNorm(self.epsilon, name="norm")
            x = (
                PatchConv(self.widths[block_index], 2, name="downsample")(norm(x))
                if block_index
                else norm(apply_stem(x))
            )
            for unit_index in range(self.units[block_index]):
                x = _Unit(self.response_norm, self.epsilon, name=f"unit{unit_index}")(x)
            return x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(self.units))]

    def compute_embedding(self, x: Array, train: bool) -> Array:
        return LayerNorm(self.epsilon, name="norm")(self.pool(x))
