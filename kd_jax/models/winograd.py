"""The 3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications. Lavin and Gray, 2016."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_OUTPUT_TILE_SIZE, _INPUT_TILE_SIZE = 4, 6
# Below these sizes, the transforms of the inputs and of the kernel cost more than the product saves.
_MIN_CHANNEL_COUNT, _MIN_TILE_COUNT, _MIN_PIXELS_PER_TILE = 64, 64, 10


def _expand_to_two_axes(matrix: list[list[float]]) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


# The interpolation points are 0, ±1, ±2 and infinity.
_INPUT_TRANSFORM = _expand_to_two_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = _expand_to_two_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = _expand_to_two_axes(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def should_use_winograd(x: Array, kernel: Array, stride: int) -> bool:
    """Returns whether `convolve_with_winograd` applies to these arguments, and is faster on a CPU than XLA's kernel."""
    batch_size, height, width, _ = x.shape
    tile_count = math.ceil(height / _OUTPUT_TILE_SIZE) * math.ceil(width / _OUTPUT_TILE_SIZE)
    return (
        (len(kernel), stride, x.dtype) == (3, 1, jnp.float32)
        and min(kernel.shape[2:]) >= _MIN_CHANNEL_COUNT
        and batch_size * tile_count >= _MIN_TILE_COUNT
        and height * width >= _MIN_PIXELS_PER_TILE * tile_count
    )


def _extract_tiles(x: Array, row_count: int, column_count: int) -> Array:
    """Returns the overlapping 6x6 input tiles as [36, B * row_count * column_count * I]."""
    batch_size, height, width, channels = x.shape
    padded_shape = (batch_size, _OUTPUT_TILE_SIZE * row_count + 2, _OUTPUT_TILE_SIZE * column_count + 2)
    pixels = jnp.pad(x, ((0, 0), (1, padded_shape[1] - height - 1), (1, padded_shape[2] - width - 1), (0, 0)))
    row_offset, column_offset, image_index, tile_row, tile_column = np.indices(
        (_INPUT_TILE_SIZE, _INPUT_TILE_SIZE, batch_size, row_count, column_count), sparse=True
    )
    coordinates = (
        image_index,
        _OUTPUT_TILE_SIZE * tile_row + row_offset,
        _OUTPUT_TILE_SIZE * tile_column + column_offset,
    )
    # Fused with the padding or with the reshape, the gather would copy single values instead of whole pixels.
    pixels = jax.lax.optimization_barrier(pixels.reshape(-1, channels))
    tiles = pixels.at[np.ravel_multi_index(coordinates, padded_shape).ravel()].get(mode="promise_in_bounds")
    return jax.lax.optimization_barrier(tiles).reshape(_INPUT_TILE_SIZE**2, -1)


def convolve_with_winograd(x: Array, kernel: Array) -> Array:
    """Convolves at stride 1 with padding 1. The rounding error is about ten times that of a direct convolution.

    Args:
        x: [B, H, W, I] float32 inputs.
        kernel: [3, 3, I, O] weights.

    Returns:
        [B, H, W, O] outputs.
    """
    (batch_size, height, width, channels), point_count = x.shape, _INPUT_TILE_SIZE**2
    row_count, column_count = (math.ceil(length / _OUTPUT_TILE_SIZE) for length in (height, width))
    transformed_inputs = _INPUT_TRANSFORM @ _extract_tiles(x, row_count, column_count)
    transformed_kernel = _KERNEL_TRANSFORM @ kernel.reshape(9, -1)
    products = transformed_inputs.reshape(point_count, -1, channels) @ transformed_kernel.reshape(
        point_count, channels, -1
    )
    tiles = _OUTPUT_TRANSFORM @ products.reshape(point_count, -1)
    tiles = tiles.reshape(_OUTPUT_TILE_SIZE, _OUTPUT_TILE_SIZE, batch_size, row_count, column_count, -1)
    output_shape = (batch_size, _OUTPUT_TILE_SIZE * row_count, _OUTPUT_TILE_SIZE * column_count, -1)
    return tiles.transpose(2, 3, 0, 4, 1, 5).reshape(output_shape)[:, :height, :width]
