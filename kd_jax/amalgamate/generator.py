"""The image generator: a stack of upsampling groups, each of which outputs a feature map."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from kd_jax import parallel
from kd_jax.data import Geometry
from kd_jax.models.layers import Conv

type Shape = tuple[int, ...]

_NOISE_DIMENSION = 64
_LABEL_INPUT_SCALE = 5.0


class GeneratorOutputs(NamedTuple):
    """A generated batch.

    Attributes:
        images: [B, H, W, C] floats in [0, 1].
        features: Each group's [B, h, w, c] feature map, from the lowest resolution to the highest.
        target_labels: [B, num_labels] multi-hot labels on which the images are conditioned.
    """

    images: Array
    features: tuple[Array, ...]
    target_labels: Array


def _upsample_features(x: Array, height: int, width: int) -> Array:
    """Upsamples by integer factors with the nearest neighbour, and crops to [B, height, width, C]."""
    return x.repeat(math.ceil(height / x.shape[1]), 1).repeat(math.ceil(width / x.shape[2]), 2)[:, :height, :width]


class Generator(nn.Module):
    """Maps a PRNG key to a batch of images.

    Attributes:
        feature_shapes: The (height, width, channels) of each feature map, from the lowest resolution to the highest.
        image_shape: The (height, width, channels) of an image.
        num_labels: The number of labels to condition on. With 0 the generator is unconditional.
        label_rate: The probability of each target label. Every image has at least one, and with 0 exactly one.
    """

    feature_shapes: tuple[Shape, ...]
    image_shape: Shape
    num_labels: int = 0
    label_rate: float = 0.0

    def _normalize_batch(self, x: Array, layer_name: str, initial_scale: float = 1.0) -> Array:
        """Applies BatchNorm with the batch's statistics, which resists collapse to a single image."""
        scale = self.param(f"{layer_name}_scale", nn.initializers.constant(initial_scale), x.shape[-1:])
        bias = self.param(f"{layer_name}_bias", nn.initializers.zeros, x.shape[-1:])
        flat_features = x.reshape(-1, x.shape[-1])
        mean = flat_features.mean(0)
        variance = jnp.maximum(jnp.mean(flat_features * flat_features, 0) - mean**2, 0)
        return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + bias

    @nn.compact
    def __call__(self, key: Array, batch_size: int) -> GeneratorOutputs:
        """Samples noise and target labels from `key`, and generates `batch_size` images."""
        uniform_samples = jax.random.uniform(key, (batch_size, _NOISE_DIMENSION + self.num_labels))
        if batch_size > 1:
            uniform_samples = parallel.constrain_batch_sharding(uniform_samples)
        noise = (uniform_samples[:, :_NOISE_DIMENSION] - 0.5) * 12**0.5  # Standardizes U(0, 1) samples.
        label_samples = uniform_samples[:, _NOISE_DIMENSION:]
        is_minimum = label_samples == label_samples.min(-1, keepdims=True, initial=1.0)
        target_labels = (label_samples < self.label_rate) | is_minimum
        latent = jnp.concatenate([noise, _LABEL_INPUT_SCALE * target_labels], -1)
        # `training.label_parameters` assigns a layer named "head" to AdamW when the optimizer is Muon.
        x = nn.Dense(math.prod(self.feature_shapes[0]), name="head")(latent)
        x = x.reshape(batch_size, *self.feature_shapes[0])
        features = []
        for index, (height, width, channels) in enumerate(self.feature_shapes):
            x = Conv(channels)(_upsample_features(x, height, width)) if index else x
            x = nn.leaky_relu(self._normalize_batch(x, f"group{index}"), 0.2)
            features.append(x)
        x = Conv(self.image_shape[2])(_upsample_features(x, *self.image_shape[:2]))
        images = nn.sigmoid(self._normalize_batch(x, "image", initial_scale=1.5))
        return GeneratorOutputs(images, tuple(features), target_labels.astype(jnp.float32))


def compute_feature_shapes(geometry: Geometry, min_channels: int) -> tuple[Shape, ...]:
    """Returns `Generator.feature_shapes` that double in size from about 8 pixels up to that of `geometry`.

    The last has `min_channels` channels. Each earlier one has twice as many as the next, up to 8 times `min_channels`.
    """
    upsampling_count = max(1, (max(geometry.height, geometry.width) // 6).bit_length() - 1)
    return tuple(
        (math.ceil(geometry.height / 2**level), math.ceil(geometry.width / 2**level), min_channels * 2 ** min(level, 3))
        for level in range(upsampling_count, -1, -1)
    )


@struct.dataclass
class BoundGenerator:
    """A generator with its parameters, as a pytree."""

    module: Generator = struct.field(pytree_node=False)
    params: Any

    def __call__(self, key: Array, batch_size: int) -> GeneratorOutputs:
        """Generates `batch_size` images from `key`."""
        return self.module.apply({"params": self.params}, key, batch_size)  # type: ignore[return-value]


@struct.dataclass
class ConcatenatedGenerator:
    """Generators of one image shape, whose batches are concatenated."""

    generators: tuple[BoundGenerator, ...]

    def __call__(self, key: Array, batch_size: int) -> GeneratorOutputs:
        """Generates `batch_size` images with each generator. The outputs have no features and no target labels."""
        images = jnp.concatenate([generator(key, batch_size).images for generator in self.generators])
        return GeneratorOutputs(images, (), jnp.zeros((len(images), 0)))
