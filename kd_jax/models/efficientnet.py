"""One configurable network for EfficientNet, EfficientNetV2 and MobileNetV2 to V4.

Tan and Le, 2019 and 2021; Sandler et al., 2018; Howard et al., 2019; Qin et al., 2024.
"""

import dataclasses
import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import ACTIVATIONS, BATCH_NORM_EPSILON, Conv, apply_channel_gate, batch_norm


@dataclasses.dataclass(frozen=True)
class MobileUnit:
    """The layers of one unit, in the order of these attributes. A size or width of 0 omits that layer.

    Attributes:
        start_size: The kernel size of a depthwise convolution without activation.
        expansion_width: The output channels of a dense convolution with activation.
        expansion_size: The kernel size of that convolution.
        depthwise_size: The kernel size of a depthwise convolution with activation.
        squeeze_width: The hidden width of a squeeze-and-excitation gate.
        projection_width: The output channels of a 1x1 convolution without activation.
        stride: The stride of the last depthwise convolution or, if there is none, of the expansion.
        activation: A key of `layers.ACTIVATIONS`.
        residual: Whether the unit's input is added to its output.
    """

    start_size: int = 0
    expansion_width: int = 0
    expansion_size: int = 1
    depthwise_size: int = 0
    squeeze_width: int = 0
    projection_width: int = 0
    stride: int = 1
    activation: str = "relu"
    residual: bool = False


class EfficientNet(Network):
    """Blocks of `MobileUnit`s, of which the first is the stem, and an optional hidden layer after pooling.

    Attributes:
        units: The units of each block.
        hidden_width: The width of the hidden layer, which has the last unit's activation. 0 omits the layer.
        hidden_norm: Whether the hidden layer has a BatchNorm instead of a bias.
        squeeze_activation: The activation inside the squeeze-and-excitation gates.
        gate_activation: The activation that produces the gates' factors.
        same_padding: Whether strided convolutions use TensorFlow's asymmetric "SAME" padding.
        epsilon: The epsilon of every BatchNorm.
    """

    units: tuple[tuple[MobileUnit, ...], ...] = ()
    hidden_width: int = 0
    hidden_norm: bool = False
    squeeze_activation: str = "silu"
    gate_activation: str = "sigmoid"
    same_padding: bool = False
    epsilon: float = BATCH_NORM_EPSILON

    @nn.nowrap
    def _apply_conv_norm(
        self, x: Array, train: bool, layer_name: str, width: int | None, kernel_size: int = 1, stride: int = 1
    ) -> Array:
        conv = Conv(width, kernel_size, stride, name=layer_name)
        if self.same_padding and stride > 1:
            # Along an axis of even length, "SAME" centres the windows on the odd indices.
            top, left = (1 - length % 2 for length in x.shape[1:3])
            x = conv(jnp.pad(x, ((0, 0), (top, 0), (left, 0), (0, 0))))[:, top:, left:]
        else:
            x = conv(x)
        return batch_norm(x, train, f"{layer_name}_norm", layer_name, self.epsilon)

    @nn.nowrap
    def _apply_unit(self, x: Array, train: bool, unit_name: str, unit: MobileUnit) -> Array:
        activate, y = ACTIVATIONS[unit.activation], x
        if unit.start_size:
            stride = 1 if unit.depthwise_size else unit.stride
            y = self._apply_conv_norm(y, train, f"{unit_name}_start", None, unit.start_size, stride)
        if unit.expansion_width:
            stride = 1 if unit.start_size or unit.depthwise_size else unit.stride
            y = self._apply_conv_norm(
                y, train, f"{unit_name}_expansion", unit.expansion_width, unit.expansion_size, stride
            )
            y = activate(y)
        if unit.depthwise_size:
            y = activate(
                self._apply_conv_norm(y, train, f"{unit_name}_depthwise", None, unit.depthwise_size, unit.stride)
            )
        if unit.squeeze_width:
            y = apply_channel_gate(y, unit_name, unit.squeeze_width, self.squeeze_activation, self.gate_activation)
        if unit.projection_width:
            y = self._apply_conv_norm(y, train, f"{unit_name}_projection", unit.projection_width)
        return x + y if unit.residual else y

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, units: tuple[MobileUnit, ...]) -> Array:
            for index, unit in enumerate(units):
                x = self._apply_unit(x, train, f"unit{index}", unit)
            return x

        return [functools.partial(apply_block, units=units) for units in self.units]

    def compute_embedding(self, x: Array, train: bool) -> Array:
        if not self.hidden_width:
            return self.pool(x)
        pooled_features = self.pool(x)[:, None, None]
        if self.hidden_norm:
            hidden_features = self._apply_conv_norm(pooled_features, train, "hidden", self.hidden_width)
        else:
            hidden_features = Conv(self.hidden_width, 1, use_bias=True, name="hidden")(pooled_features)
        return ACTIVATIONS[self.units[-1][-1].activation](hidden_features[:, 0, 0])
