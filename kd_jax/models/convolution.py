"""Convolutions, dispatched to the fastest formulation for the backend.

All are NHWC with K // 2 of padding on every side, as in PyTorch: at stride 2, "SAME" padding is shifted by one pixel.
"""

import math

from jax import Array

from kd_jax.models.cpu_kernels import (
    convolve_depthwise_by_slices,
    convolve_grouped,
    convolve_patches,
    convolve_single_channel,
    convolve_standard,
    convolve_with_lax,
)
from kd_jax.parallel import should_use_cpu_kernels

# On a CPU, XLA's convolution is slow to gather patches of up to this many values, as in a first layer.
_MAX_SMALL_PATCH_SIZE = 32
# From this many output channels, storing a single-channel layer's output costs more than computing it.
_MIN_MEMORY_BOUND_OUTPUTS = 64


def convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Applies a convolution, with the implementation selected by the backend and the kernel shape.

    Args:
        x: [B, H, W, I] inputs.
        kernel: [K, K, I / groups, O] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, O] outputs.
    """
    if not should_use_cpu_kernels():
        return convolve_with_lax(x, kernel, stride)
    if kernel.shape[2] < x.shape[3]:
        return convolve_grouped(x, kernel, stride)
    if kernel.shape[:3] == (3, 3, 1) and kernel.shape[3] >= _MIN_MEMORY_BOUND_OUTPUTS:
        return convolve_single_channel(x, kernel, stride)
    if len(kernel) == 1 or math.prod(kernel.shape[:3]) <= _MAX_SMALL_PATCH_SIZE:
        return convolve_patches(x, kernel, stride)
    return convolve_standard(x, kernel, stride)


def convolve_depthwise(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Convolves each channel with its slice of the kernel.

    Args:
        x: [B, H, W, C] inputs.
        kernel: [K, K, 1, C] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, C] outputs.
    """
    return (convolve_depthwise_by_slices if should_use_cpu_kernels() else convolve_with_lax)(x, kernel, stride)
