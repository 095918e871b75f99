"""The input pipeline of distillation: augmentation, mixing and the online teacher.

Nothing here depends on the loss terms, the student's weights or the optimizer, so runs that differ only in those can
share one pipeline, and with it one forward pass of the teacher per batch.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from kd_jax import zoo
from kd_jax.data import Augment, Batches
from kd_jax.distill.teacher_outputs import TeacherOutputs
from kd_jax.models import Outputs
from kd_jax.training import TransformedBatches

_STRONG_VIEW_MAGNITUDE = 10
# Folded into the augmentation key. `Augment` folds in small integers.
_STRONG_VIEW_STREAM = 2**10


class DistillationBatch(NamedTuple):
    """B examples: L labelled ones, followed by any unlabelled ones.

    Attributes:
        images: [B, H, W, C] augmented images in [0, 1].
        targets: The cross-entropy targets of the labelled examples: [L] class indices or [L, num_classes] floats.
        labels: [B] class indices or [B, num_classes] multi-hot labels. A mixed image has its dominant example's.
        example_indices: [B] indices into the concatenated transfer sets. A mixed image has its dominant example's.
        teacher: The teacher's outputs. Stored outputs have no feature maps, and no logits if it has no classes.
        teacher_pre_activations: The online teacher's feature maps before the last ReLU of each block.
        strong_view: The same examples and mixing weights, with an independent augmentation that includes RandAugment.
    """

    images: Array
    targets: Array
    labels: Array
    example_indices: Array
    teacher: Outputs
    teacher_pre_activations: tuple[Array, ...] = ()
    strong_view: DistillationBatch | None = None


@struct.dataclass
class DistillationTransform:
    """Converts one batch of each transfer set into a `DistillationBatch`, on the device.

    Attributes:
        teacher: The online teacher, or None if the batches hold its stored outputs.
        augment: The augmentation. Mixing requires an online teacher.
        num_classes: The number of classes of the student's task.
        has_strong_view: Whether to populate `DistillationBatch.strong_view`. It requires an online teacher.
    """

    teacher: zoo.Model | None
    augment: Augment = struct.field(pytree_node=False)
    num_classes: int = struct.field(pytree_node=False)
    has_strong_view: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, sub_batches: tuple[dict[str, Array], ...], key: Array) -> DistillationBatch:
        """Transforms `sub_batches`, one per transfer set of `create_batches`. `key` is the step's key."""
        augment_key, _ = jax.random.split(key)  # `DistillationTask.step` uses the second key.
        batch = self._create_view(sub_batches, self.augment, augment_key, augment_key)
        if not self.has_strong_view:
            return batch
        strong_augment = dataclasses.replace(
            self.augment, randaugment=self.augment.randaugment or _STRONG_VIEW_MAGNITUDE
        )
        strong_key = jax.random.fold_in(augment_key, _STRONG_VIEW_STREAM)
        return batch._replace(strong_view=self._create_view(sub_batches, strong_augment, strong_key, augment_key))

    def _create_view(
        self, sub_batches: tuple[dict[str, Array], ...], augment: Augment, augment_key: Array, mixing_key: Array
    ) -> DistillationBatch:
        arrays = jax.tree.map(lambda *sub_batch_arrays: jnp.concatenate(sub_batch_arrays), *sub_batches)
        labels, example_indices = arrays["labels"], arrays["example_indices"]
        targets = sub_batches[0]["labels"]
        # Equal keys give the same view at the student's and the teacher's size.
        views = {
            array_name: augment(arrays[array_name], augment_key)
            for array_name in ("images", "teacher_images")
            if array_name in arrays
        }
        if self.augment.is_mixing:
            for array_name, images in views.items():
                views[array_name], mixing_weights = self._mix_sub_batches(images, len(targets), mixing_key)
            soft_targets = targets if targets.ndim == 2 else jax.nn.one_hot(targets, self.num_classes)
            targets = jnp.matmul(mixing_weights, soft_targets, precision="highest")
            dominant_indices = (
                len(mixing_weights) * jnp.arange(len(sub_batches))[:, None] + mixing_weights.argmax(1)
            ).ravel()
            labels, example_indices = labels[dominant_indices], example_indices[dominant_indices]
        if self.teacher is None:
            stored_outputs = Outputs(arrays.get("logits"), arrays["embedding"])
            return DistillationBatch(views["images"], targets, labels, example_indices, stored_outputs)
        # All outputs are returned regardless of the method. XLA removes those that no loss term reads.
        teacher_outputs, pre_activations = self.teacher.compute_pre_activations(
            views.get("teacher_images", views["images"])
        )
        return DistillationBatch(views["images"], targets, labels, example_indices, teacher_outputs, pre_activations)

    def _mix_sub_batches(self, images: Array, sub_batch_size: int, key: Array) -> tuple[Array, Array]:
        """Mixes each sub-batch separately, so that no labelled image is paired with an unlabelled one.

        Returns:
            The mixed images, and the [S, S] weight of each source image (column) in each result (row), where S is
            `sub_batch_size`. All sub-batches have the same weights, since they have the same key.
        """
        sub_batches = jnp.split(images, len(images) // sub_batch_size)
        mixed_sub_batches, mixing_weights = zip(
            *(self.augment.mix(sub_batch, jnp.eye(sub_batch_size), key) for sub_batch in sub_batches)
        )
        return jnp.concatenate(mixed_sub_batches), mixing_weights[0]


def create_batches(
    teacher_outputs: TeacherOutputs,
    augment: Augment,
    *,
    batch_size: int,
    online: bool,
    seed: int,
    has_strong_view: bool = False,
) -> TransformedBatches:
    """Creates the batches of a distillation stage.

    Args:
        teacher_outputs: The result of `study`.
        augment: The augmentation.
        batch_size: The number of examples that each step takes from each transfer set.
        online: Run the teacher, with BatchNorm folded, on every augmented batch instead of reading stored outputs.
        seed: Determines the order of the examples.
        has_strong_view: Whether each batch has a second view with RandAugment. It requires `online`.

    Returns:
        Batches that become `DistillationBatch`es. They are shareable between runs if the teacher is online.
    """
    sub_batches, offset = [], 0
    for transfer_set in teacher_outputs.transfer_sets:
        example_indices = offset + np.arange(len(transfer_set.labels), dtype=np.int32)
        arrays = {"images": transfer_set.images, "labels": transfer_set.labels, "example_indices": example_indices}
        if not online:
            arrays |= transfer_set.outputs
        elif transfer_set.teacher_images is not transfer_set.images:
            arrays["teacher_images"] = transfer_set.teacher_images
        sub_batches.append(Batches(arrays, batch_size, seed))
        offset += len(example_indices)
    teacher = zoo.fold_batch_norm(teacher_outputs.teacher).drop_class_names() if online else None
    transform = DistillationTransform(teacher, augment, len(teacher_outputs.classes), has_strong_view)
    return TransformedBatches(tuple(sub_batches), transform, is_shareable=online)
