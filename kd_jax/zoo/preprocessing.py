"""Resizing, cropping and normalizing images for a network."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from kd_jax.data import ArrayOrLazy, Geometry, convert_to_float
from kd_jax.models.input_transform import transform_images


@struct.dataclass
class Preprocessing:
    """The conversion of images to a network's input.

    `mean` and `std` are pytree leaves, so that a model with other values reuses the same compiled program.

    Attributes:
        geometry: The size, channel count and resize rule with which image files are decoded.
        mean: The mean of pixels in [0, 1]: one value, or one per channel.
        std: The standard deviation of pixels in [0, 1]: one value, or one per channel.
        crop: The fraction of the height and width that the central crop keeps.
    """

    geometry: Geometry = struct.field(pytree_node=False)
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.25,)
    crop: float = struct.field(pytree_node=False, default=1.0)

    @classmethod
    def measure(cls, images: ArrayOrLazy, geometry: Geometry | None = None, crop: float = 1.0) -> Preprocessing:
        """Returns a preprocessing with the per-channel mean and std of evenly spaced samples of `images`.

        Args:
            images: [N, H, W, C] uint8 images.
            geometry: By default, the shape of `images`.
            crop: The fraction of the height and width to keep.
        """
        sample_count = min(len(images), max(16, 2**21 // int(np.prod(images.shape[1:]))))
        sampled_pixels = (
            images[np.linspace(0, len(images) - 1, sample_count).astype(int)].reshape(-1, images.shape[-1]) / 255
        )
        mean, std = (
            tuple(moments.round(4).tolist()) for moments in (sampled_pixels.mean(0), sampled_pixels.std(0).clip(0.01))
        )
        return cls(geometry or Geometry(*images.shape[1:]), mean, std, crop)

    @classmethod
    def from_center_crop(
        cls,
        input_shape: tuple[int, int, int],
        crop: float,
        mean: Sequence[float],
        std: Sequence[float],
        resize: str = "crop",
    ) -> Preprocessing:
        """Returns a preprocessing that decodes at `input_shape / crop`, and crops to `input_shape` (H, W, C).

        Args:
            input_shape: The (H, W, C) shape of the network's input.
            crop: The fraction of the decoded height and width to keep, in (0, 1].
            mean: The mean of pixels in [0, 1]: one value, or one per channel.
            std: The standard deviation of pixels in [0, 1]: one value, or one per channel.
            resize: The resize rule of decoding: "crop", "pad" or "stretch".
        """
        height, width, channels = input_shape
        decoded_height = int(height / crop)
        geometry = Geometry(decoded_height, round(width * decoded_height / height), channels, resize)
        preprocessing = cls(geometry, tuple(mean), tuple(std), height / decoded_height)
        preprocessing.validate()
        return preprocessing

    def validate(self) -> None:
        """Raises a `ValueError` if `mean`, `std` or `crop`, as read from a file, is invalid."""
        mean, std, crop, channels = self.mean, self.std, self.crop, self.geometry.channels
        if {len(mean), len(std)} - {1, channels} or not (min(std) > 0 and 0 < crop <= 1):
            raise ValueError(
                "preprocessing requires one mean and std, or one per channel, std > 0 and crop in (0, 1]; "
                f"got {mean=}, {std=}, {crop=}, {channels=}"
            )

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The (H, W, C) shape of one image after cropping."""
        height, width, channels = self.geometry.shape
        return round(height * self.crop), round(width * self.crop), channels

    def __call__(self, images: Array) -> Array:
        """Converts [B, H, W, C] images of any size, uint8 or floats in [0, 1], to normalized [B, *input_shape]."""
        return transform_images(
            convert_to_float(jnp.asarray(images)), self.geometry.shape, self.input_shape, self.mean, self.std
        )
