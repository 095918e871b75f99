"""RepVGG, whose parallel branches fold into one convolution for inference. Ding et al., 2021."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from kd_jax.models.base import Block, Network
from kd_jax.models.layers import BATCH_NORM_EPSILON, Conv, batch_norm


class _Unit(nn.Module):
    width: int
    stride: int
    folded: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = Conv(self.width, 3, self.stride, name="wide")(x)
        if self.folded:
            return nn.relu(y + self.param("bias", nn.initializers.zeros, (self.width,)).astype(y.dtype))
        pointwise_output = Conv(self.width, 1, self.stride, name="point")(x)
        y = batch_norm(y, train, "wide_norm", "wide") + batch_norm(pointwise_output, train, "point_norm", "point")
        return nn.relu(y + batch_norm(x, train, "skip_norm") if self.stride == 1 and x.shape == y.shape else y)


class RepVgg(Network):
    """Each unit sums a 3x3 convolution, a 1x1 convolution and the identity, each with a BatchNorm.

    Attributes:
        units: The number of units in each block.
        width: The channels of the first block, which double in each later one.
        folded: Whether `merge_branches` has reduced each unit to one 3x3 convolution and a bias.
    """

    units: tuple[int, ...] = (1, 2, 2)
    width: int = 16
    folded: bool = False

    def blocks(self) -> Sequence[Block]:
        def apply_block(x: Array, train: bool, block_index: int) -> Array:
            for unit_index in range(self.units[block_index]):
                stride = 2 if block_index and not unit_index else 1
                x = _Unit(self.width * 2**block_index, stride, self.folded, name=f"unit{unit_index}")(x, train)
            return x

        return [functools.partial(apply_block, block_index=block_index) for block_index in range(len(self.units))]


def _merge_unit(params: dict[str, Any], statistics: dict[str, Any]) -> dict[str, Any]:
    pointwise_kernel = np.asarray(params["point"]["kernel"])
    identity_kernel = np.eye(*pointwise_kernel.shape[2:], dtype=np.float32)[None, None]
    pad_to_3x3 = functools.partial(np.pad, pad_width=((1, 1), (1, 1), (0, 0), (0, 0)))
    kernels = {
        "wide_norm": params["wide"]["kernel"],
        "point_norm": pad_to_3x3(pointwise_kernel),
        "skip_norm": pad_to_3x3(identity_kernel),
    }
    scales = {
        norm_name: params[norm_name]["scale"] / np.sqrt(moments["var"] + BATCH_NORM_EPSILON)
        for norm_name, moments in statistics.items()
    }
    return {
        "wide": {"kernel": sum(kernels[norm_name] * scale for norm_name, scale in scales.items())},
        "bias": sum(
            params[norm_name]["bias"] - statistics[norm_name]["mean"] * scale for norm_name, scale in scales.items()
        ),
    }


def merge_branches(module: RepVgg, variables: dict[str, Any]) -> tuple[RepVgg, dict[str, Any]]:
    """Returns a module and variables with one convolution per unit, and the same outputs in inference mode."""
    params = variables["params"]
    merged_params = {
        block_name: {
            unit_name: _merge_unit(params[block_name][unit_name], unit_statistics)
            for unit_name, unit_statistics in block_statistics.items()
        }
        for block_name, block_statistics in variables["batch_stats"].items()
    }
    return module.clone(folded=True), {"params": params | merged_params}
