"""Formulations of convolutions and their gradients that are faster on a CPU than XLA's defaults.

All take [B, H, W, I] inputs and [K, K, I, O] kernels, and pad by K // 2 on every side.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax.models.winograd import convolve_with_winograd, should_use_winograd

# Up to this many output channels, XLA's convolution does not fill the vector registers.
_MAX_PAIRED_OUTPUTS = 24
# The maximum number of channels that one product with the identity matrix transposes.
_MAX_TRANSPOSE_BLOCK = 32
# From this size, a depthwise kernel is applied in a loop over its rows. XLA would otherwise split the sum into several
# passes, and repeat it in each layer that reads the result.
_MIN_LOOPED_KERNEL_SIZE = 5
_LAYOUT = ("NHWC", "HWIO", "NHWC")


def convolve_patches(x: Array, kernel: Array, stride: int = 1) -> Array:
    """Convolves by one matrix product (im2col), which stays fast under `vmap` over kernels and inside `scan`.

    Args:
        x: [B, H, W, I] inputs.
        kernel: [K, K, I, O] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, O] outputs.
    """
    patches = jnp.concatenate(_extract_shifted_slices(x, len(kernel), stride), -1)
    # With more than one leading axis, XLA makes a transposed copy of the patches for the kernel's gradient.
    products = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return products.reshape(*patches.shape[:3], -1)


def convolve_grouped(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves by one batched matrix product, with the channel groups as the batch.

    Args:
        x: [B, H, W, I] inputs.
        kernel: [K, K, I / groups, O] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, O] outputs.
    """
    slices, group_count = _extract_shifted_slices(x, len(kernel), stride), x.shape[3] // kernel.shape[2]
    patches = jnp.concatenate([input_slice.reshape(-1, group_count, kernel.shape[2]) for input_slice in slices], -1)
    products = jnp.einsum("ngi,igo->ngo", patches, kernel.reshape(patches.shape[-1], group_count, -1))
    return products.reshape(*slices[0].shape[:3], -1)


def convolve_with_lax(x: Array, kernel: Array, stride: int, padding: tuple[int, int] | None = None) -> Array:
    """Applies XLA's convolution, which is grouped if the kernel has fewer input channels than `x`.

    Args:
        x: [B, H, W, I] inputs.
        kernel: [K, K, I / groups, O] weights.
        stride: The stride along both spatial axes.
        padding: The (before, after) padding of both spatial axes. By default K // 2 for both.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, O] outputs, with the default padding.
    """
    padding = padding or (len(kernel) // 2, len(kernel) // 2)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        (padding, padding),
        dimension_numbers=_LAYOUT,
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_standard(x: Array, kernel: Array, stride: int) -> Array:
    """Applies an ungrouped convolution with faster gradients. It supports reverse-mode differentiation only.

    Args:
        x: [B, H, W, I] inputs.
        kernel: [K, K, I, O] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, O] outputs.
    """
    if should_use_winograd(x, kernel, stride):
        return convolve_with_winograd(x, kernel)
    kernel_size, _, _, output_channels = kernel.shape
    if stride > 1 or output_channels > _MAX_PAIRED_OUTPUTS or x.shape[2] % 2:
        return convolve_with_lax(x, kernel, stride)
    # Compute two adjacent pixels per window, with a kernel that is one column wider and has twice the output channels.
    paired_kernel = jnp.concatenate(
        [jnp.pad(kernel, ((0, 0), padding, (0, 0), (0, 0))) for padding in ((0, 1), (1, 0))], -1
    )
    paired_outputs = jax.lax.conv_general_dilated(
        x, paired_kernel, (1, 2), [(kernel_size // 2, kernel_size // 2)] * 2, dimension_numbers=_LAYOUT
    )
    return paired_outputs.reshape(*x.shape[:3], output_channels)


def _compute_input_gradient(x: Array, kernel: Array, gradient: Array, stride: int) -> Array:
    if stride == 1:
        return convolve_standard(gradient, kernel[::-1, ::-1].swapaxes(2, 3), 1)
    if (len(kernel), stride) != (3, 2):
        return jax.linear_transpose(lambda x: convolve_with_lax(x, kernel, stride), x)(gradient)[0]
    # XLA would convolve a gradient that is three quarters zeros. One 2x2 convolution gives the
    # four phases (even and odd rows and columns) instead.
    (batch_size, height, width, _), channels = gradient.shape, x.shape[-1]
    taps = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).reshape(2, 2, 2, 2, channels, -1)[::-1, :, ::-1]
    taps = taps.transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, -1, 4 * channels)
    phases = convolve_with_lax(gradient, taps, 1, (0, 1)).reshape(batch_size, height, width, 2, 2, channels)
    input_gradient = phases.transpose(0, 1, 3, 2, 4, 5).reshape(batch_size, 2 * height, 2 * width, channels)
    return input_gradient[:, : x.shape[1], : x.shape[2]]


def _compute_kernel_gradient(x: Array, kernel_size: int, gradient: Array, stride: int) -> Array:
    """Convolves the input with the output gradient, contracting over the batch axis instead of the channels."""
    batch_size, height, width, channels = x.shape
    # XLA's transposition thrashes the cache. Transpose each block of channels by a product with the identity.
    block_size = max(divisor for divisor in range(1, _MAX_TRANSPOSE_BLOCK + 1) if channels % divisor == 0)
    blocks = x.reshape(batch_size, height, width, -1, block_size).transpose(3, 1, 2, 0, 4).reshape(-1, block_size)
    x = jnp.einsum("dc,mc->dm", jnp.eye(block_size, dtype=x.dtype), blocks).reshape(channels, height, width, batch_size)
    padding = [(kernel_size // 2, kernel_size // 2 - (length - 1) % stride) for length in (height, width)]
    tap_gradients = jax.lax.conv_general_dilated(
        x, gradient, (1, 1), padding, rhs_dilation=(stride, stride), dimension_numbers=("NHWC", "IHWO", "HWNC")
    )
    return (
        tap_gradients.reshape(kernel_size, kernel_size, block_size, channels // block_size, -1)
        .swapaxes(2, 3)
        .reshape(tap_gradients.shape)
    )


def _compute_standard_vjp(stride: int, inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    input_gradient = _compute_input_gradient(x, kernel, gradient, stride)
    return input_gradient, _compute_kernel_gradient(x, len(kernel), gradient, stride)


convolve_standard.defvjp(
    lambda x, kernel, stride: (convolve_standard(x, kernel, stride), (x, kernel)), _compute_standard_vjp
)


def _pad_spatially(x: Array, kernel_size: int) -> Array:
    return jnp.pad(x, ((0, 0), (kernel_size // 2,) * 2, (kernel_size // 2,) * 2, (0, 0)))


def _extract_shifted_slices(x: Array, kernel_size: int, stride: int) -> list[Array]:
    """Returns the input slice that each kernel tap multiplies, in row-major order."""
    _, height, width, channels = x.shape
    padded_inputs, taps = _pad_spatially(x, kernel_size), list(itertools.product(range(kernel_size), repeat=2))
    if stride > 1:
        return [
            jax.lax.slice(
                padded_inputs,
                (0, tap_row, tap_column, 0),
                (len(x), tap_row + height, tap_column + width, channels),
                (1, stride, stride, 1),
            )
            for tap_row, tap_column in taps
        ]
    # Slicing flattened rows keeps XLA from aliasing the centre slice to x and updating it in place, unvectorized.
    rows = padded_inputs.reshape(*padded_inputs.shape[:2], -1)
    return [
        rows[:, tap_row : tap_row + height, tap_column * channels : (tap_column + width) * channels].reshape(x.shape)
        for tap_row, tap_column in taps
    ]


def _compute_weighted_sum(slices: list[Array], kernel: Array) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, slices, kernel.reshape(-1, kernel.shape[-1])))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def convolve_single_channel(x: Array, kernel: Array, stride: int) -> Array:
    """Sums weighted slices. In inference, XLA fuses this into the next layers and never stores the large result.

    Args:
        x: [B, H, W, 1] inputs.
        kernel: [K, K, 1, O] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, O] outputs.
    """
    return _compute_weighted_sum(_extract_shifted_slices(x, len(kernel), stride), kernel)


@convolve_single_channel.defjvp
def _compute_single_channel_jvp(
    stride: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return jax.jvp(functools.partial(convolve_patches, stride=stride), primals, tangents)


def _create_tap_mask(length: int, kernel_size: int, stride: int) -> np.ndarray:
    """Returns [K, ⌈length / stride⌉, length], which is 1 where a tap connects an output index to an input index."""
    input_indices = np.arange(kernel_size)[:, None] - kernel_size // 2 + np.arange(0, length, stride)
    return (input_indices[..., None] == np.arange(length)).astype(np.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_depthwise_by_slices(x: Array, kernel: Array, stride: int) -> Array:
    """Sums weighted slices, since XLA's grouped convolution is 70 times slower on a CPU.

    Args:
        x: [B, H, W, C] inputs.
        kernel: [K, K, 1, C] weights.
        stride: The stride along both spatial axes.

    Returns:
        [B, ⌈H / stride⌉, ⌈W / stride⌉, C] outputs.
    """
    kernel_size, (_, height, width, _) = len(kernel), x.shape
    if stride > 1 or kernel_size < _MIN_LOOPED_KERNEL_SIZE:
        return _compute_weighted_sum(_extract_shifted_slices(x, kernel_size, stride), kernel)
    padded_inputs = _pad_spatially(x, kernel_size)

    def add_kernel_row(row: Array, sums: Array) -> Array:
        input_rows = jax.lax.dynamic_slice_in_dim(padded_inputs, row, height, 1)
        slices = [input_rows[:, :, column : column + width] for column in range(kernel_size)]
        return sums + _compute_weighted_sum(slices, kernel[row])

    return jax.lax.fori_loop(0, kernel_size, add_kernel_row, jnp.zeros_like(x))


def _compute_strided_depthwise_input_gradient(x: Array, kernel: Array, gradient: Array, stride: int) -> Array:
    """Sums only the taps that reach each of the stride² phases, instead of convolving a gradient dilated with zeros."""
    (batch_size, height, width, channels), radius = gradient.shape, len(kernel) // 2
    # The input index stride * h + phase receives gradient[h + offset] through tap radius + phase - stride * offset.
    offsets = range(-(radius // stride), (radius + stride - 1) // stride + 1)
    padding = (-offsets[0], offsets[-1])
    padded_gradient = jnp.pad(gradient, ((0, 0), padding, padding, (0, 0)))
    tap_indices = radius + np.arange(stride) - stride * np.array(offsets)[:, None]
    mask = (tap_indices[..., None] == np.arange(len(kernel))).astype(kernel.dtype)
    phase_kernels = jnp.einsum("rpi,sqj,ijc->rspqc", mask, mask, kernel[:, :, 0])
    terms = (
        padded_gradient[:, row : row + height, None, column : column + width, None]
        * phase_kernels[row, column, :, None]
        for row, column in itertools.product(range(len(offsets)), repeat=2)
    )
    input_gradient = functools.reduce(jnp.add, terms).reshape(batch_size, stride * height, stride * width, channels)
    return input_gradient[:, : x.shape[1], : x.shape[2]]


def _compute_kernel_gradient_by_columns(x: Array, kernel_size: int, gradient: Array, stride: int) -> Array:
    """Returns the [K, K, C] gradient of a depthwise kernel from one reduction over all pairs of columns."""
    padded_inputs = jnp.pad(x, ((0, 0), (kernel_size // 2,) * 2, (0, 0), (0, 0)))
    input_rows = padded_inputs[:, np.arange(kernel_size)[:, None] + stride * np.arange(gradient.shape[1])]
    # The axes are the batch, the tap row, the output row, the output column, the input column and the channel.
    correlations = (input_rows[:, :, :, None] * gradient[:, None, :, :, None]).sum((0, 2), jnp.float32)
    column_mask = _create_tap_mask(x.shape[2], kernel_size, stride)
    return jnp.einsum("jxw,ixwc->ijc", column_mask, correlations).astype(x.dtype)


def _compute_kernel_gradient_by_rows(x: Array, kernel_size: int, gradient: Array, stride: int) -> Array:
    """Returns the [K², C] gradient of a depthwise kernel, summed row by row to keep the products in the cache."""
    padded_inputs, width = _pad_spatially(x, kernel_size), x.shape[2]

    def add_row(row: Array, sums: list[Array]) -> list[Array]:
        input_rows = jax.lax.dynamic_slice_in_dim(padded_inputs, row * stride, kernel_size, 1)
        inputs_by_tap = [
            jax.lax.slice_in_dim(input_rows[:, tap_row], tap_column, tap_column + width, stride, 1)
            for tap_row in range(kernel_size)
            for tap_column in range(kernel_size)
        ]
        gradient_row = jax.lax.dynamic_index_in_dim(gradient, row, 1, keepdims=False)
        return [partial_sum + tap_inputs * gradient_row for partial_sum, tap_inputs in zip(sums, inputs_by_tap)]

    sums = jax.lax.fori_loop(
        0, gradient.shape[1], add_row, [jnp.zeros_like(gradient[:, 0], jnp.float32)] * kernel_size**2
    )
    return jnp.stack(sums).sum((1, 2)).astype(x.dtype)


def _compute_depthwise_vjp(stride: int, inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    # On a narrow input, `_compute_kernel_gradient_by_columns` is as fast as `_compute_kernel_gradient_by_rows`, and
    # compiles in half the time.
    is_narrow = x.shape[2] <= 2 * (len(kernel) - 1)
    compute_kernel_gradient = _compute_kernel_gradient_by_columns if is_narrow else _compute_kernel_gradient_by_rows
    kernel_gradient = compute_kernel_gradient(x, len(kernel), gradient, stride)
    if stride > 1:
        input_gradient = _compute_strided_depthwise_input_gradient(x, kernel, gradient, stride)
    else:
        input_gradient = convolve_depthwise_by_slices(gradient, kernel[::-1, ::-1], 1)
    return input_gradient, kernel_gradient.reshape(kernel.shape)


convolve_depthwise_by_slices.defvjp(
    lambda x, kernel, stride: (convolve_depthwise_by_slices(x, kernel, stride), (x, kernel)), _compute_depthwise_vjp
)
