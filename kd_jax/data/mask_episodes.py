"""Few-shot segmentation episodes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from kd_jax.constants import IGNORE_INDEX
from kd_jax.data.episodes import ClassEpisodes, ClassIndex, Episode, EpisodeShape, assemble_class_episode
from kd_jax.data.lazy_array import ArrayOrLazy


@struct.dataclass
class MaskEpisodes(ClassEpisodes):
    """One-way episodes, whose targets are 1 for the episode's class, `IGNORE_INDEX` where ignored, and otherwise 0.

    Attributes:
        examples: The [N, ...] images or their features, and the [N, H, W] masks.
        mask_values: The mask value of each class of the class index.
    """

    mask_values: np.ndarray

    @classmethod
    def create(
        cls,
        images: ArrayOrLazy,
        masks: ArrayOrLazy,
        class_presence: np.ndarray,
        classes: Mapping[str, int],
        shots: int,
        description: str = "data",
    ) -> MaskEpisodes:
        """Creates the episode source for `classes`.

        Args:
            images: [N, H, W, C] uint8 images.
            masks: [N, H, W] uint8 class indices.
            class_presence: [N, num_classes] booleans from `compute_class_presence`.
            classes: The mask value of each class to sample, by name.
            shots: The number of support images. Each class must be present in at least one more image.
            description: The name of the data in errors.

        Returns:
            The episodes.
        """
        indices_by_class = [np.flatnonzero(class_presence[:, mask_value]) for mask_value in classes.values()]
        class_index = ClassIndex.create(indices_by_class, list(classes), EpisodeShape(1, shots, 1), description)
        return cls(class_index, (images, masks), np.array(list(classes.values()), np.uint8))

    @property
    def inputs(self) -> Any:
        """The images or their features, without the masks."""
        return self.examples[0]

    def replace_inputs(self, inputs: Any, indices: np.ndarray | None = None) -> Self:
        """Returns a copy with other `inputs`, which belong to the examples at `indices`, or to all if that is None."""
        masks = self.examples[1]
        return dataclasses.replace(self, examples=(inputs, masks if indices is None else masks[indices]))

    def assemble_episodes(self, classes: Array, examples: Any, shape: EpisodeShape) -> Episode:
        """Builds episodes with binary targets.

        Args:
            classes: [tasks, 1] indices into `mask_values`.
            examples: The sampled inputs and masks, with the leading axes [tasks, 1, shots + queries].
            shape: The numbers of support and query examples.

        Returns:
            The episodes, whose targets have the height and width of the masks.
        """
        inputs, masks = examples
        class_values = jnp.asarray(self.mask_values)[classes][:, :, None, None, None]
        targets = jnp.where(masks == IGNORE_INDEX, jnp.uint8(IGNORE_INDEX), (masks == class_values).astype(jnp.uint8))
        episode = assemble_class_episode((inputs, targets), shape)
        return Episode(*episode.support, *episode.queries)
