"""A teacher's outputs for the training images, computed once and cached."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from kd_jax import zoo
from kd_jax.data import ArrayOrLazy, Dataset
from kd_jax.data.lazy_array import concatenate_rows
from kd_jax.distill.embedding_statistics import (
    EmbeddingStatistics,
    compute_centre_scores,
    compute_embedding_statistics,
)
from kd_jax.training import Stages
from kd_jax.training.linear_probe import fit_linear_probe


@dataclasses.dataclass(frozen=True, eq=False)
class TransferSet:
    """Training images with precomputed teacher outputs.

    Attributes:
        images: [N, H, W, C] uint8 images at the student's input size.
        teacher_images: The same images at the teacher's input size. It is `images` itself if the sizes are equal.
        labels: [N] class indices, or [N, num_classes] multi-hot labels. Pseudo-labels for unlabelled images.
        outputs: float32 "embedding" of shape [N, E] and, if the teacher has named classes, "logits".
    """

    images: ArrayOrLazy
    teacher_images: ArrayOrLazy
    labels: np.ndarray
    outputs: dict[str, ArrayOrLazy]


@dataclasses.dataclass(frozen=True, eq=False)
class TeacherOutputs:
    """A teacher with its outputs for the student's training images.

    Attributes:
        teacher: The model as it was passed to `study`.
        classes: The class names of the student's task.
        statistics: The statistics of the teacher's embeddings of the labelled images.
        transfer_sets: The labelled set, followed by any unlabelled sets.
    """

    teacher: zoo.Model
    classes: tuple[str, ...]
    statistics: EmbeddingStatistics
    transfer_sets: tuple[TransferSet, ...]

    @property
    def has_logits(self) -> bool:
        """Whether the teacher has a logit for every class of the student's task."""
        return set(self.classes) <= set(self.teacher.classes)

    def select_logits(self, teacher_logits: np.ndarray) -> np.ndarray:
        """Returns the [N, num_classes] columns of the teacher's logits for `classes`. Requires `has_logits`."""
        return teacher_logits[:, [self.teacher.classes.index(class_name) for class_name in self.classes]]


def _apply_teacher(teacher: zoo.Model, images: jax.Array) -> dict[str, jax.Array]:
    outputs = teacher(images)
    arrays = {"embedding": outputs.embedding} | ({"logits": outputs.logits} if teacher.classes else {})
    return {output_name: array.astype(jnp.float32) for output_name, array in arrays.items()}


def study(
    teacher: zoo.Model,
    train: Dataset,
    unlabelled: ArrayOrLazy | None = None,
    *,
    teacher_images: ArrayOrLazy | None = None,
    teacher_unlabelled: ArrayOrLazy | None = None,
    stages: Stages | None = None,
) -> TeacherOutputs:
    """Runs the teacher once over the unaugmented images, with BatchNorm folded and in the teacher's dtype.

    Args:
        teacher: Any model. Its classes and architecture need not match the student's.
        train: The student's labelled training set.
        unlabelled: [M, H, W, C] additional images at the student's input size.
        teacher_images: `train.images` decoded at the teacher's input size. By default they are resized.
        teacher_unlabelled: `unlabelled` decoded at the teacher's input size. By default they are resized.
        stages: The cache for the outputs. By default it is temporary.

    Returns:
        The argument that `distil`, `fit_probe` and `evaluate_teacher` take.
    """
    stages = stages or Stages()
    teacher_images = train.images if teacher_images is None else teacher_images
    outputs = stages.cache_model_outputs(
        "teacher's outputs", _apply_teacher, zoo.fold_batch_norm(teacher), teacher_images
    )
    statistics = compute_embedding_statistics(outputs["embedding"], train.labels, len(train.classes))
    labelled_set = TransferSet(train.images, teacher_images, train.labels, outputs)
    teacher_outputs = TeacherOutputs(teacher, train.classes, statistics, (labelled_set,))
    if unlabelled is None:
        return teacher_outputs
    return add_unlabelled_images(teacher_outputs, unlabelled, teacher_unlabelled, stages)


def add_labelled_images(
    teacher_outputs: TeacherOutputs, dataset: Dataset, teacher_images: ArrayOrLazy, stages: Stages
) -> TeacherOutputs:
    """Appends examples to the labelled transfer set, and runs the teacher on these only.

    Args:
        teacher_outputs: The result of `study`.
        dataset: The additional examples, at the student's input size.
        teacher_images: The same images at the teacher's input size.
        stages: The cache for the teacher's outputs.

    Returns:
        A copy of `teacher_outputs` with the enlarged labelled set and its statistics. Pseudo-labels are unchanged.
    """
    labelled_set, *unlabelled_sets = teacher_outputs.transfer_sets
    added_outputs = stages.cache_model_outputs(
        "teacher's outputs, held-out", _apply_teacher, zoo.fold_batch_norm(teacher_outputs.teacher), teacher_images
    )
    outputs = {
        output_name: concatenate_rows([array, added_outputs[output_name]])
        for output_name, array in labelled_set.outputs.items()
    }
    labels = np.concatenate([labelled_set.labels, dataset.labels])
    images = all_teacher_images = concatenate_rows([labelled_set.images, dataset.images])
    if labelled_set.teacher_images is not labelled_set.images:
        all_teacher_images = concatenate_rows([labelled_set.teacher_images, teacher_images])
    return dataclasses.replace(
        teacher_outputs,
        statistics=compute_embedding_statistics(outputs["embedding"], labels, len(teacher_outputs.classes)),
        transfer_sets=(TransferSet(images, all_teacher_images, labels, outputs), *unlabelled_sets),
    )


def add_unlabelled_images(
    teacher_outputs: TeacherOutputs, images: ArrayOrLazy, teacher_images: ArrayOrLazy | None, stages: Stages
) -> TeacherOutputs:
    """Appends a transfer set whose pseudo-labels are the teacher's nearest class centres.

    Args:
        teacher_outputs: The result of `study`.
        images: [M, H, W, C] images at the student's input size.
        teacher_images: The same images at the teacher's input size, or None to resize `images`.
        stages: The cache for the teacher's outputs.

    Returns:
        A copy of `teacher_outputs` with the additional transfer set.
    """
    teacher_images = images if teacher_images is None else teacher_images
    outputs = stages.cache_model_outputs(
        "teacher's outputs, unlabelled", _apply_teacher, zoo.fold_batch_norm(teacher_outputs.teacher), teacher_images
    )
    true_labels = teacher_outputs.transfer_sets[0].labels
    centre_scores = compute_centre_scores(outputs["embedding"], teacher_outputs.statistics)
    pseudo_labels = centre_scores.argmax(1)
    if true_labels.ndim == 2:
        pseudo_labels = pseudo_labels[:, None] == np.arange(len(teacher_outputs.classes))
    unlabelled_set = TransferSet(images, teacher_images, pseudo_labels.astype(true_labels.dtype), outputs)
    return dataclasses.replace(teacher_outputs, transfer_sets=(*teacher_outputs.transfer_sets, unlabelled_set))


def compute_teacher_scores(
    teacher_outputs: TeacherOutputs, images: ArrayOrLazy, stages: Stages, stage_name: str
) -> np.ndarray:
    """Classifies images into the student's classes with the teacher, which runs in float32.

    Args:
        teacher_outputs: The result of `study`.
        images: [N, H, W, C] images at the teacher's input size.
        stages: The cache for the teacher's outputs.
        stage_name: The name of the stage.

    Returns:
        [N, num_classes] logits if the teacher has all of the classes, and otherwise those of a linear probe that
        is fitted to the labelled images.
    """
    teacher = zoo.convert_for_inference(teacher_outputs.teacher)
    outputs = stages.cache_model_outputs(stage_name, _apply_teacher, teacher, images)
    if teacher_outputs.has_logits:
        return teacher_outputs.select_logits(outputs["logits"][:])
    labelled_set = teacher_outputs.transfer_sets[0]
    probe = fit_linear_probe(labelled_set.outputs["embedding"], labelled_set.labels, len(teacher_outputs.classes))
    return probe.compute_logits(outputs["embedding"][:])
