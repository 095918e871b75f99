"""Image augmentation on the device."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.data.mixing import mix_batch
from kd_jax.data.randaugment import (
    MAX_MAGNITUDE,
    Operations,
    apply_colour_operations,
    sample_operations,
    transform_coordinates,
)
from kd_jax.errors import UserError, get_option
from kd_jax.plugins import load_object

type AugmentFunction = Callable[[Array, Array], Array]

# Folded into the caller's key, so that each random component has an independent PRNG stream.
_RANDAUGMENT_STREAM, _FUNCTION_STREAM, _MIXING_STREAM = range(3)


def convert_to_float(images: Array) -> Array:
    """Converts uint8 images to float32 in [0, 1]. Returns images of any other dtype unchanged."""
    return images.astype(jnp.float32) / 255 if images.dtype == jnp.uint8 else images


@dataclasses.dataclass(frozen=True)
class Augment:
    """Random transformations, sampled independently for each image.

    Lengths are fractions of the image size, so one key gives the same view at any resolution.

    Attributes:
        shift: The maximum translation, as a fraction of the height and of the width.
        zoom: The minimum and maximum magnification.
        stretch: The maximum change of the aspect ratio's logarithm.
        rotate: The maximum rotation, in degrees.
        flip: Whether to flip horizontally, with probability 0.5.
        colour: The maximum relative change of brightness, contrast and saturation.
        padded_crop: Whether to translate by integer pixels, sample the nearest pixel and pad with black.
            Otherwise sampling is bilinear and repeats the edge pixels.
        randaugment: The magnitude, from 1 to 30, of two RandAugment operations per image. 0 disables them.
        function: A traceable `function(images, key) -> images`, applied last, to [B, H, W, C] floats in [0, 1].
        mixup: The Beta parameter of mixup in `mix`. 0 disables it.
        cutmix: The Beta parameter of CutMix in `mix`. 0 disables it.
    """

    shift: float = 0.0
    zoom: tuple[float, float] = (1.0, 1.0)
    stretch: float = 0.0
    rotate: float = 0.0
    flip: bool = False
    colour: float = 0.0
    padded_crop: bool = False
    randaugment: int = 0
    function: AugmentFunction | None = None
    mixup: float = 0.0
    cutmix: float = 0.0

    def __post_init__(self) -> None:
        for field_name in ("mixup", "cutmix"):
            if not 0 <= (field_value := getattr(self, field_name)) < math.inf:
                raise UserError(f"{field_name} must be finite and non-negative, got {field_value}.")
        if not 0 <= self.randaugment <= MAX_MAGNITUDE:
            raise UserError(f"randaugment must be in [0, {MAX_MAGNITUDE}], got {self.randaugment}.")

    @classmethod
    def create(cls, augment: AugmentFunction) -> Augment:
        """Returns an `Augment` unchanged, and wraps a `function(images, key)` in one."""
        if not callable(augment):
            raise UserError(f"augment must be an Augment or a function(images, key), got {augment!r}.")
        return augment if isinstance(augment, Augment) else cls(function=augment)

    @property
    def is_mixing(self) -> bool:
        """Whether `mix` changes its inputs."""
        return bool(self.mixup or self.cutmix)

    @property
    def is_identity(self) -> bool:
        """Whether `__call__` only converts images to float."""
        return self == Augment(mixup=self.mixup, cutmix=self.cutmix)

    def __call__(self, images: Array, key: Array) -> Array:
        """Applies every transformation except mixing.

        Args:
            images: [B, H, W, C] uint8 images, or floats in [0, 1].
            key: A PRNG key.

        Returns:
            [B, H, W, C] floats in [0, 1].
        """
        images = convert_to_float(images)
        if not dataclasses.replace(self, function=None).is_identity:
            images = _resample_images(images, *self._compute_source_coordinates(images, key), self.padded_crop)
        if self.colour:
            images = _apply_colour_jitter(images, 1 + self.colour * _sample_parameters(key, len(images))[6:, ..., None])
        if self.randaugment:
            images = apply_colour_operations(images, self._sample_operations(key, len(images)))
        if self.function is not None:
            images = _apply_user_function(self.function, images, jax.random.fold_in(key, _FUNCTION_STREAM))
        return images

    def mix[Targets: (Array, None)](self, images: Array, targets: Targets, key: Array) -> tuple[Array, Targets]:
        """Applies mixup or CutMix to each example. Returns the inputs unchanged unless `is_mixing`.

        Args:
            images: [B, H, W, C] float images.
            targets: [B, num_classes] float targets, or None.
            key: A PRNG key. It gives the same mixing at any image size, and may be the key given to `__call__`.

        Returns:
            The mixed images, and the targets mixed in the proportions of the pixels.
        """
        if not self.is_mixing:
            return images, targets
        return mix_batch(images, targets, jax.random.fold_in(key, _MIXING_STREAM), self.mixup, self.cutmix)

    def apply_with_masks(self, images: Array, masks: Array, key: Array, ignore_index: int) -> tuple[Array, Array]:
        """Augments images as `__call__` does, and applies the same geometric transformation to their masks.

        Args:
            images: [B, H, W, C] uint8 images, or floats in [0, 1].
            masks: [B, H, W] integer labels.
            key: A PRNG key.
            ignore_index: The label of pixels whose source lies outside the image.

        Returns:
            [B, H, W, C] float images and [B, H, W] masks.
        """
        if self.function is not None:
            raise UserError(
                f"The augmentation function {_get_function_name(self.function)} cannot transform segmentation masks: "
                "use a built-in augmentation."
            )
        row_coordinates, column_coordinates = self._compute_source_coordinates(images, key)
        labels, is_inside = _gather_pixels(masks[..., None], jnp.round(row_coordinates), jnp.round(column_coordinates))
        return self(images, key), jnp.where(is_inside, labels, ignore_index)[..., 0]

    def _sample_operations(self, key: Array, batch_size: int) -> Operations:
        return sample_operations(jax.random.fold_in(key, _RANDAUGMENT_STREAM), batch_size, self.randaugment)

    def _compute_source_coordinates(self, images: Array, key: Array) -> tuple[Array, Array]:
        """Returns the input row and column, each [B, H, W], of every output pixel."""
        batch_size, height, width = images.shape[:3]
        parameters = _sample_parameters(key, batch_size)
        y = jnp.arange(height)[:, None] - (height - 1) / 2
        x = jnp.arange(width) - (width - 1) / 2
        if self.randaugment:
            y, x = transform_coordinates(y, x, self._sample_operations(key, batch_size), height, width)
        zoom = self.zoom[0] * (self.zoom[1] / self.zoom[0]) ** ((parameters[0] + 1) / 2)
        stretch = jnp.exp(self.stretch * parameters[1] / 2)
        angle = jnp.deg2rad(self.rotate) * parameters[2]
        y = y * stretch / zoom
        x = x / stretch / zoom * (jnp.where(parameters[3] < 0, -1, 1) if self.flip else 1)

        def compute_centre(pixel_count: int, uniform_sample: Array) -> Array:
            max_shift = self.shift * pixel_count
            shift = (
                jnp.round((round(max_shift) + 0.499) * uniform_sample)
                if self.padded_crop
                else max_shift * uniform_sample
            )
            return (pixel_count - 1) / 2 + shift

        row_coordinates = y * jnp.cos(angle) - x * jnp.sin(angle) + compute_centre(height, parameters[4])
        return row_coordinates, y * jnp.sin(angle) + x * jnp.cos(angle) + compute_centre(width, parameters[5])


def _sample_parameters(key: Array, batch_size: int) -> Array:
    """Returns [9, batch_size, 1, 1] uniform samples in [-1, 1): six for the geometry, then three for colour jitter."""
    return jax.random.uniform(key, (batch_size, 9), minval=-1.0).T[:, :, None, None]


def _apply_colour_jitter(images: Array, factors: Array) -> Array:
    brightness, contrast, saturation = factors
    greyscale_images = images.mean(-1, keepdims=True)
    mean_intensity = greyscale_images.mean((1, 2), keepdims=True)
    return jnp.clip(
        (mean_intensity + contrast * (greyscale_images + saturation * (images - greyscale_images) - mean_intensity))
        * brightness,
        0,
        1,
    )


def _get_function_name(function: AugmentFunction) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _apply_user_function(function: AugmentFunction, images: Array, key: Array) -> Array:
    augmented_images = function(images, key)
    if (output_shape := getattr(augmented_images, "shape", type(augmented_images).__name__)) != images.shape:
        raise UserError(
            f"The augmentation function {_get_function_name(function)} must return an array of its input's shape "
            f"{images.shape}, got {output_shape}."
        )
    return convert_to_float(augmented_images)


def _gather_pixels(images: Array, row_coordinates: Array, column_coordinates: Array) -> tuple[Array, Array]:
    """Returns the pixels at integer coordinates, clipped to the image, and a [B, H, W, 1] mask of those in bounds."""
    batch_size, height, width, channel_count = images.shape
    clipped_rows, clipped_columns = row_coordinates.clip(0, height - 1), column_coordinates.clip(0, width - 1)
    flat_indices = (clipped_rows.astype(int) * width + clipped_columns.astype(int)).reshape(batch_size, -1)
    gather_image_pixels = jax.vmap(lambda image, indices: image.at[indices].get(mode="promise_in_bounds"))
    pixels = gather_image_pixels(images.reshape(batch_size, -1, channel_count), flat_indices)
    return pixels.reshape(images.shape), ((clipped_rows == row_coordinates) & (clipped_columns == column_coordinates))[
        ..., None
    ]


def _resample_images(images: Array, row_coordinates: Array, column_coordinates: Array, padded_crop: bool) -> Array:
    """Samples the nearest pixel with zero padding if `padded_crop`, and otherwise bilinearly with edge padding."""
    if padded_crop:
        return jnp.multiply(*_gather_pixels(images, jnp.round(row_coordinates), jnp.round(column_coordinates)))
    top, left = jnp.floor(row_coordinates), jnp.floor(column_coordinates)
    row_fraction, column_fraction = (row_coordinates - top)[..., None], (column_coordinates - left)[..., None]
    corners = [
        [_gather_pixels(images, top + row_offset, left + column_offset)[0] for column_offset in (0, 1)]
        for row_offset in (0, 1)
    ]
    top_row, bottom_row = (
        left_pixel + column_fraction * (right_pixel - left_pixel) for left_pixel, right_pixel in corners
    )
    return top_row + row_fraction * (bottom_row - top_row)


AUGMENTATIONS = {
    "none": Augment(),
    "drawing": Augment(shift=0.08, zoom=(0.88, 1.12), stretch=0.12, rotate=12),
    "photo": Augment(shift=0.125, zoom=(0.9, 1.3), stretch=0.15, flip=True, colour=0.25),
    "gentle": Augment(shift=0.06, padded_crop=True),
    # The standard recipes: a pad-4 crop of 32 pixels, and a resized crop relative to the model's centre crop.
    "cifar": Augment(shift=0.125, flip=True, padded_crop=True),
    "resized_crop": Augment(shift=0.15, zoom=(0.875, 2.5), stretch=0.29, flip=True),
    "randaugment": Augment(shift=0.125, flip=True, padded_crop=True, randaugment=9),
}


def choose_augment(augment_name: str, channels: int, *, mixup: float = 0.0, cutmix: float = 0.0) -> Augment:
    """Returns the augmentation that a config names.

    Args:
        augment_name: A key of `AUGMENTATIONS`, "auto", or a `function(images, key)` as "module:function" or
            "file.py:function".
        channels: The images' channel count. "auto" is "photo" for 3, and otherwise "drawing", which never flips.
        mixup: The Beta parameter of mixup. 0 disables it.
        cutmix: The Beta parameter of CutMix. 0 disables it.
    """
    augmentations_by_name = {"auto": AUGMENTATIONS["photo" if channels == 3 else "drawing"], **AUGMENTATIONS}
    augment = (
        Augment.create(load_object(augment_name))
        if ":" in augment_name
        else get_option("augmentation", augment_name, augmentations_by_name)
    )
    return dataclasses.replace(augment, mixup=mixup or augment.mixup, cutmix=cutmix or augment.cutmix)
