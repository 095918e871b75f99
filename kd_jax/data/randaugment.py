"""RandAugment (Cubuk et al., 2020) on the device: the standard 14 operations, with static shapes.

The geometric operations of an image are composed into one coordinate transform, so that the image is resampled once.
Its colour operations follow in their sampled order, and treat the black fill as part of the image.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

OPERATIONS_PER_IMAGE = 2
MAX_MAGNITUDE = 30

# The parameters of the operations at MAX_MAGNITUDE.
_MAX_SHEAR = 0.3
_MAX_TRANSLATION = 150 / 331
_MAX_ROTATION_DEGREES = 30
_MAX_ENHANCEMENT = 0.9
_MAX_DROPPED_BITS = 4

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def _convert_to_greyscale(images: Array) -> Array:
    """Returns the [B, H, W, 1] ITU-R 601 luma of RGB images, or the channel mean of other images."""
    if images.shape[-1] != len(_LUMA_WEIGHTS):
        return images.mean(-1, keepdims=True)
    return jnp.sum(images * jnp.array(_LUMA_WEIGHTS), -1, keepdims=True)


def _quantize_levels(images: Array) -> Array:
    """Converts floats in [0, 1] to int32 levels in [0, 255]."""
    return jnp.round(255 * images).clip(0, 255).astype(jnp.int32)


def _scale_difference(images: Array, baseline: Array | float, strength: Array) -> Array:
    """Scales the difference between `images` and `baseline`, as `PIL.ImageEnhance` does."""
    return jnp.clip(baseline + (1 + _MAX_ENHANCEMENT * strength) * (images - baseline), 0, 1)


def _adjust_brightness(images: Array, strength: Array) -> Array:
    return _scale_difference(images, 0.0, strength)


def _adjust_saturation(images: Array, strength: Array) -> Array:
    return _scale_difference(images, _convert_to_greyscale(images), strength)


def _adjust_contrast(images: Array, strength: Array) -> Array:
    return _scale_difference(images, _convert_to_greyscale(images).mean((1, 2), keepdims=True), strength)


def _adjust_sharpness(images: Array, strength: Array) -> Array:
    """Scales the difference from Pillow's SMOOTH filter (3x3 ones with 5 at the centre), except at the border."""
    row_sums = images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    window_sums = row_sums[:, :, :-2] + row_sums[:, :, 1:-1] + row_sums[:, :, 2:]
    smoothed_images = images.at[:, 1:-1, 1:-1].set((window_sums + 4 * images[:, 1:-1, 1:-1]) / 13)
    return _scale_difference(images, smoothed_images, strength)


def _posterize_images(images: Array, strength: Array) -> Array:
    dropped_bits = jnp.round(_MAX_DROPPED_BITS * abs(strength)).astype(jnp.int32)
    return (_quantize_levels(images) >> dropped_bits << dropped_bits) / 255


def _solarize_images(images: Array, strength: Array) -> Array:
    return jnp.where(images >= 1 - abs(strength), 1 - images, images)


def _apply_autocontrast(images: Array, strength: Array) -> Array:
    """Stretches each channel to [0, 1]. A constant channel is unchanged."""
    minimum = images.min((1, 2), keepdims=True)
    value_range = images.max((1, 2), keepdims=True) - minimum
    is_constant = value_range < 0.5 / 255
    return jnp.where(is_constant, images, (images - minimum) / jnp.where(is_constant, 1, value_range))


def _equalize_histograms(images: Array, strength: Array) -> Array:
    """Equalizes each channel's histogram as `PIL.ImageOps.equalize` does, which needs at least 256 pixels."""

    def equalize_channel(channel: Array) -> Array:
        levels = _quantize_levels(channel)
        histogram = jnp.bincount(levels.ravel(), length=256)
        pixels_per_level = (levels.size - histogram[levels.max()]) // 255
        lookup_table = (jnp.cumsum(histogram) - histogram + pixels_per_level // 2) // jnp.maximum(pixels_per_level, 1)
        return jnp.where(pixels_per_level > 0, jnp.minimum(lookup_table, 255)[levels] / 255, channel)

    return jax.vmap(jax.vmap(equalize_channel, -1, -1))(images)


# Each operation maps [B, H, W, C] images in [0, 1] and [B, 1, 1, 1] strengths in [-1, 1] to images in [0, 1].
COLOUR_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "brightness": _adjust_brightness,
    "saturation": _adjust_saturation,
    "contrast": _adjust_contrast,
    "sharpness": _adjust_sharpness,
    "posterize": _posterize_images,
    "solarize": _solarize_images,
    "autocontrast": _apply_autocontrast,
    "equalize": _equalize_histograms,
}
OPERATION_NAMES = ("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", *COLOUR_OPERATIONS)


class Operations(NamedTuple):
    """The operations of a batch, in the order of application.

    Attributes:
        indices: [operation_count, B] indices into `OPERATION_NAMES`.
        strengths: [operation_count, B] signed magnitudes in [-1, 1], as fractions of `MAX_MAGNITUDE`.
    """

    indices: Array
    strengths: Array


def sample_operations(key: Array, batch_size: int, magnitude: int) -> Operations:
    """Samples `OPERATIONS_PER_IMAGE` operations per image, uniformly with replacement, each with a random sign.

    Args:
        key: A PRNG key.
        batch_size: The number of images, B.
        magnitude: The strength, from 0 to `MAX_MAGNITUDE`.

    Returns:
        Indices into `OPERATION_NAMES` and strengths in [-1, 1], both of shape [OPERATIONS_PER_IMAGE, B].
    """
    index_key, sign_key = jax.random.split(key)
    shape = (OPERATIONS_PER_IMAGE, batch_size)
    signs = jax.random.rademacher(sign_key, shape, jnp.float32)
    return Operations(jax.random.randint(index_key, shape, 0, len(OPERATION_NAMES)), signs * magnitude / MAX_MAGNITUDE)


def transform_coordinates(y: Array, x: Array, operations: Operations, height: int, width: int) -> tuple[Array, Array]:
    """Maps output coordinates to input coordinates through the geometric operations.

    Args:
        y: Vertical offsets from the image centre, in pixels, broadcastable to [B, height, width].
        x: Horizontal offsets from the image centre, in pixels, broadcastable to [B, height, width].
        operations: The operations of the batch. Colour operations leave the coordinates unchanged.
        height: The image height, which scales vertical translations.
        width: The image width, which scales horizontal translations.

    Returns:
        The input's `y` and `x`, each [B, height, width].
    """
    is_selected = operations.indices[..., None] == jnp.arange(len(OPERATION_NAMES))
    # The inverse mapping applies the last operation first.
    for strengths in (is_selected * operations.strengths[..., None])[::-1]:
        strengths_by_operation = dict(zip(OPERATION_NAMES, strengths.T[:, :, None, None], strict=True))
        angle = jnp.deg2rad(_MAX_ROTATION_DEGREES) * strengths_by_operation["rotate"]
        y_offset = (
            _MAX_SHEAR * strengths_by_operation["shear_y"] * x
            + _MAX_TRANSLATION * strengths_by_operation["translate_y"] * height
        )
        x_offset = (
            _MAX_SHEAR * strengths_by_operation["shear_x"] * y
            + _MAX_TRANSLATION * strengths_by_operation["translate_x"] * width
        )
        y, x = y * jnp.cos(angle) + x * jnp.sin(angle) + y_offset, x * jnp.cos(angle) - y * jnp.sin(angle) + x_offset
    return y, x


def apply_colour_operations(images: Array, operations: Operations) -> Array:
    """Applies each image's colour operations to [B, H, W, C] float images in [0, 1].

    To keep shapes static, every operation is computed for the whole batch and each image selects one result.
    """
    for indices, strengths in zip(*(array[..., None, None, None] for array in operations), strict=True):
        input_images = images
        for operation_name, operation in COLOUR_OPERATIONS.items():
            images = jnp.where(
                indices == OPERATION_NAMES.index(operation_name), operation(input_images, strengths), images
            )
    return images
