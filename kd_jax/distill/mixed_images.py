"""Synthetic unlabelled images, mixed from pairs of labelled ones.

On the labelled images, a teacher's outputs add little information to the labels. On mixed images they show how its
embedding varies between images, which the student cannot learn from the labels.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax import data, zoo
from kd_jax.fingerprint import compute_fingerprint


@dataclasses.dataclass(frozen=True)
class _ImageMixer:
    augment: data.Augment

    def _mix_pair(self, image_pair: Array, pair_index: Array) -> Array:
        """Mixes two augmented images with a sigmoid mask whose boundary has a random offset, angle and width."""
        augment_key, mask_key = jax.random.split(jax.random.fold_in(jax.random.key(0), pair_index))
        first_image, second_image = self.augment(image_pair, augment_key)
        angle, offset, boundary_width = jax.random.uniform(mask_key, (3,))
        y, x = (jnp.linspace(-1, 1, axis_length) for axis_length in first_image.shape[:2])
        projection = y[:, None] * jnp.cos(2 * jnp.pi * angle) + x * jnp.sin(2 * jnp.pi * angle)
        mask = jax.nn.sigmoid((projection + 1.2 * offset) / (0.05 + 0.6 * boundary_width**2))[..., None]
        return jnp.round(255 * (mask * first_image + (1 - mask) * second_image)).astype(jnp.uint8)

    def __call__(self, _: None, batch: tuple[Array, Array]) -> Array:
        return jax.vmap(self._mix_pair)(*batch)


def create_mixed_images(
    images: data.ArrayOrLazy, image_count: int, augment: data.Augment | Callable[[Array, Array], Array]
) -> data.ArrayOrLazy:
    """Mixes random image pairs. Pairs, views and masks do not depend on the image size.

    Args:
        images: [N, H, W, C] uint8 images.
        image_count: The number of mixed images.
        augment: An `Augment` or a `function(images, key)`, applied to each image before mixing.

    Returns:
        A lazy [count, H, W, C] uint8 array, whose rows are computed when they are read.
    """
    pair_indices = np.random.default_rng(0).integers(len(images), size=(image_count, 2))
    mixer, image_shape = _ImageMixer(data.Augment.create(augment)), images.shape[1:]

    def read_rows(indices: np.ndarray) -> np.ndarray:
        image_pairs = images[pair_indices[indices].ravel()].reshape(len(indices), 2, *image_shape)
        return zoo.map_batches(mixer, None, (image_pairs, indices), zoo.choose_inference_batch_size(image_shape))

    content_hash = compute_fingerprint(images, image_count, mixer)
    return data.LazyArray(read_rows, np.arange(image_count), image_shape, np.dtype(np.uint8), content_hash)
