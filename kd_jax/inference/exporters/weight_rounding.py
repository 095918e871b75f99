"""Rounding a layer's kernel to int8, for any format. A kernel has the shape [O, I] or [O, H, W, I]."""

import math

import numpy as np
import scipy.linalg

_MAX_LEVEL = 127
_MAX_IMAGE_CHANNELS = 3
# The cost of compensation is cubic in H·W·I. Larger kernels are rounded to the nearest level.
_MAX_COMPENSATED_INPUTS = 2048
_PATCHES_PER_IMAGE = 32
_DAMPING_FRACTION = 0.01
_BLOCK_SIZE = 64
_MIN_SCALE = 1e-20


def is_sensitive_kernel(shape: tuple[int, ...]) -> bool:
    """Returns whether a kernel is depthwise or reads the image, where int8 reduces accuracy and saves few bytes."""
    return shape[-1] <= _MAX_IMAGE_CHANNELS


class InputMoments:
    """Accumulates x xᵀ over a sample of the flattened input patches x of a layer with `kernel_shape`.

    Attributes:
        moments: The [H·W·I, H·W·I] sum. It is None for a grouped convolution, or if the kernel is too large.
    """

    def __init__(self, kernel_shape: tuple[int, ...]) -> None:
        self._kernel_shape, self._rng = kernel_shape, np.random.default_rng(0)
        self.moments: np.ndarray | None = None

    def add_batch(self, inputs: np.ndarray) -> None:
        """Adds a batch of the layer's inputs: [B, H, W, I] for a convolution, and otherwise [..., I]."""
        _, *window_shape, channel_count = self._kernel_shape
        patch_size = math.prod(self._kernel_shape[1:])
        if inputs.shape[-1] != channel_count or patch_size > _MAX_COMPENSATED_INPUTS:
            return
        if patch_size == channel_count:
            patches = inputs.reshape(-1, channel_count)
            patches = patches[self._rng.permutation(len(patches))[: _PATCHES_PER_IMAGE * max(len(inputs), 8)]]
        else:
            padded_inputs = np.pad(inputs, [(0, 0), *((length // 2,) * 2 for length in window_shape), (0, 0)])
            windows = np.lib.stride_tricks.sliding_window_view(padded_inputs, self._kernel_shape[1:], (1, 2, 3))
            indices = self._rng.permutation(math.prod(windows.shape[:4]))[: _PATCHES_PER_IMAGE * len(inputs)]
            patches = windows[np.unravel_index(indices, windows.shape[:4])].reshape(-1, patch_size)
        if self.moments is None:
            self.moments = np.zeros((patch_size, patch_size))
        self.moments += patches.T @ patches


def _compute_max_magnitudes(kernel: np.ndarray, channel_axis: int) -> np.ndarray:
    reduced_axes = tuple(axis for axis in range(kernel.ndim) if axis != channel_axis)
    return np.maximum(np.abs(kernel).max(reduced_axes, keepdims=True), _MIN_SCALE).astype(np.float32)


def choose_input_scales(kernel: np.ndarray) -> np.ndarray:
    """Returns [1, ..., I] divisors with which every input channel of `kernel` uses the whole int8 range."""
    return _compute_max_magnitudes(kernel / _compute_max_magnitudes(kernel, 0), kernel.ndim - 1)


def _round_with_compensation(levels: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Rounds the columns of [O, K] `levels` sequentially, and updates later columns to cancel each output error.

    This is GPTQ (Frantar et al., 2023), except that each row's largest level stays at ±127, so that a quantizer that
    derives its scales from the result computes the same scales.
    """
    column_order = np.argsort(-np.diag(moments), stable=True)
    moments = moments[np.ix_(column_order, column_order)] / np.diag(moments).max()
    cholesky_factor = scipy.linalg.cholesky(
        np.linalg.inv(moments + np.diag(_DAMPING_FRACTION * np.diag(moments) + 1e-8))
    )
    cholesky_factor /= np.diag(cholesky_factor)[:, None]
    columns = np.ascontiguousarray(levels.T[column_order])
    largest_indices, nearest_levels = np.abs(columns).argmax(0), columns.round()
    for start in range(0, len(columns), _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, len(columns))
        rounding_errors = np.empty_like(columns[start:stop])
        for index in range(start, stop):
            column = columns[index] - cholesky_factor[start:index, index] @ rounding_errors[: index - start]
            rounded_column = column.round().clip(-_MAX_LEVEL, _MAX_LEVEL)
            columns[index] = np.where(largest_indices == index, nearest_levels[index], rounded_column)
            rounding_errors[index - start] = column - columns[index]
        columns[stop:] -= cholesky_factor[start:stop, stop:].T @ rounding_errors
    return columns[np.argsort(column_order)].T


def round_kernel(kernel: np.ndarray, moments: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Quantizes a kernel symmetrically, with one scale per output channel.

    Args:
        kernel: [O, I] or [O, H, W, I] weights.
        moments: `InputMoments.moments`, with which the rounding minimizes the error of the layer's output. If it is
            None, each weight is rounded to the nearest level.

    Returns:
        int8 levels with the shape of `kernel`, and [O, 1, ...] float32 scales. Their product approximates `kernel`.
    """
    scales = _compute_max_magnitudes(kernel, 0) / _MAX_LEVEL
    levels = (kernel / scales).astype(np.float64).reshape(len(kernel), -1)
    levels = levels.round() if moments is None or not moments.any() else _round_with_compensation(levels, moments)
    return levels.reshape(kernel.shape).astype(np.int8), scales
