"""The images on which a student learns from a teacher, and the teacher's outputs for them."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from kd_jax import data, distill, zoo
from kd_jax.data.image_cache import read_decoded_rows
from kd_jax.data.lazy_array import concatenate_rows
from kd_jax.distill.teacher_outputs import add_labelled_images
from kd_jax.errors import UserError
from kd_jax.recipes.steps.datasets import choose_decode_geometry
from kd_jax.recipes.steps.intensity import measure_intensity_range
from kd_jax.recipes.steps.teachers import TeacherSettings, select_teacher_images
from kd_jax.training import Stages


class ImagePair(NamedTuple):
    """The same [N, H, W, C] uint8 images, decoded for the student and for the teacher."""

    student: data.ArrayOrLazy
    teacher: data.ArrayOrLazy


class UnlabelledImages(NamedTuple):
    """The images at `indices` of `source`, before decoding."""

    source: data.Source
    indices: np.ndarray


def select_unlabelled_images(
    source_spec: str, max_count: int, split_indices: data.SplitIndices, teacher_settings: TeacherSettings
) -> UnlabelledImages | None:
    """Selects unlabelled images that are in no split of `split_indices`, to prevent leakage of test images.

    Args:
        source_spec: A source; "spare" for the training images that `per_class` left unused; "teacher" for the teacher's
            training images; or "" for none.
        max_count: The size of the random subset to use. 0 uses all images.
        split_indices: The labelled images.
        teacher_settings: Selects the images of "teacher".
    """
    if not source_spec:
        return None
    labelled_source = split_indices.source
    source = labelled_source if source_spec in ("spare", "teacher") else data.open_unlabelled(source_spec)
    selected_indices = np.concatenate([split_indices.train, split_indices.val, split_indices.test])
    indices = data.find_disjoint_indices(source, labelled_source, selected_indices)
    if source_spec == "spare" and labelled_source.labels.ndim == 1:
        indices = indices[data.remap_labels(labelled_source, split_indices.classes)[indices] >= 0]
    if source_spec == "teacher":
        indices = np.intersect1d(indices, select_teacher_images(teacher_settings, split_indices).train)
    if not len(indices):
        raise UserError(
            f"config.data.unlabelled={source_spec!r} has no image that is not already in the labelled data."
        )
    if max_count:
        indices = np.sort(np.random.default_rng(0).permutation(indices)[:max_count])
    return UnlabelledImages(source, indices)


def load_transfer_images(
    source: data.Source, evaluation_source: data.Source | None, geometry: data.Geometry
) -> data.ArrayOrLazy:
    """Decodes the transfer images of the `data_free` recipe.

    Args:
        source: The source whose training split is read.
        evaluation_source: A source whose evaluation images are excluded, or None.
        geometry: The size and channel count. Its intensity range is replaced by that of `source`.

    Returns:
        [N, H, W, C] uint8 images.
    """
    indices = np.flatnonzero(source.splits == "train")
    if evaluation_source:
        indices = data.find_disjoint_indices(source, evaluation_source, data.get_evaluation_indices(evaluation_source))
    if not len(indices):
        raise UserError(
            f"config.transfer.source={source.name!r} contains only images that the student is evaluated on."
        )
    geometry = dataclasses.replace(geometry, intensity_range=measure_intensity_range(source))
    return data.take_rows(data.cache_decoded_images(source, geometry), indices)


def _concatenate_datasets(first_dataset: data.Dataset, second_dataset: data.Dataset) -> data.Dataset:
    if not second_dataset:
        return first_dataset
    images = concatenate_rows([first_dataset.images, second_dataset.images])
    return data.Dataset(images, np.concatenate([first_dataset.labels, second_dataset.labels]), first_dataset.classes)


@dataclasses.dataclass(frozen=True, eq=False)
class DistillationData:
    """The images and teacher outputs of a distillation run. Each is computed on first use.

    Attributes:
        split_indices: The labelled images.
        student_geometry: The student's input geometry.
        teacher: The trained teacher, in the precision in which it runs during training.
        unlabelled: Additional images without labels.
        mixed_image_count: The number of images to mix if `unlabelled` is None and the training split is smaller.
        augment: The augmentation of the images that are mixed.
        stages: The cache of the teacher's outputs.
        added_indices: The source indices of held-out images that a final fit also trains on. They are not mixed.
    """

    split_indices: data.SplitIndices
    student_geometry: data.Geometry
    teacher: zoo.Model
    unlabelled: UnlabelledImages | None
    mixed_image_count: int
    augment: data.Augment
    stages: Stages
    added_indices: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))

    @functools.cached_property
    def splits(self) -> data.Splits:
        """The labelled images, decoded for the student."""
        return self.split_indices.read(choose_decode_geometry(self.student_geometry, self.split_indices))

    @functools.cached_property
    def teacher_splits(self) -> data.Splits:
        """The labelled images, decoded for the teacher."""
        student_geometry, teacher_geometry = self._choose_decode_geometries()
        return self.splits if teacher_geometry == student_geometry else self.split_indices.read(teacher_geometry)

    @functools.cached_property
    def _added_datasets(self) -> list[data.Dataset]:
        """The images at `added_indices`, decoded for the student and for the teacher."""
        geometries = self._choose_decode_geometries()
        return [self.split_indices.read_datasets(geometry, self.added_indices)[0] for geometry in geometries]

    @property
    def labelled_images(self) -> data.Dataset:
        """The training split, followed by the images at `added_indices`, decoded for the student."""
        return _concatenate_datasets(self.splits.train, self._added_datasets[0])

    @property
    def labelled_teacher_images(self) -> data.Dataset:
        """`labelled_images`, decoded for the teacher."""
        return _concatenate_datasets(self.teacher_splits.train, self._added_datasets[1])

    @functools.cached_property
    def labelled_outputs(self) -> distill.TeacherOutputs:
        """The teacher's outputs for `labelled_images`. Those of the training split are cached separately."""
        teacher_images = self.teacher_splits.train.images
        outputs = distill.study(self.teacher, self.splits.train, teacher_images=teacher_images, stages=self.stages)
        if not len(self.added_indices):
            return outputs
        dataset, teacher_dataset = self._added_datasets
        return add_labelled_images(outputs, dataset, teacher_dataset.images, self.stages)

    @functools.cached_property
    def evaluation_outputs(self) -> distill.TeacherOutputs:
        """`labelled_outputs` with a float32 teacher, for the teacher's reported scores."""
        return dataclasses.replace(self.labelled_outputs, teacher=zoo.set_precision(self.teacher, "float32"))

    @functools.cached_property
    def all_outputs(self) -> distill.TeacherOutputs:
        """The teacher's outputs for the labelled images and for the unlabelled or mixed ones."""
        images = self._decode_images(self.unlabelled) if self.unlabelled else self._create_mixed_images()
        if images is None:
            return self.labelled_outputs
        return distill.add_unlabelled_images(self.labelled_outputs, images.student, images.teacher, self.stages)

    def describe_transfer_sets(self) -> list[str]:
        """Returns a note with the number of unlabelled or mixed images, if there are any."""
        image_kind = "unlabelled images" if self.unlabelled else "mixed training images"
        transfer_sets = self.all_outputs.transfer_sets[1:]
        return [
            f"The teacher also labelled {len(transfer_set.images):,} {image_kind}." for transfer_set in transfer_sets
        ]

    def _choose_decode_geometries(self) -> list[data.Geometry]:
        """Returns the geometries at which images are decoded for the student and for the teacher."""
        geometries = (self.student_geometry, self.teacher.preprocessing.geometry)
        return [choose_decode_geometry(geometry, self.split_indices) for geometry in geometries]

    def _decode_images(self, unlabelled_images: UnlabelledImages) -> ImagePair:
        source, indices = unlabelled_images
        intensity_range = measure_intensity_range(source)  # Another source may have another bit depth.
        geometries = [
            dataclasses.replace(geometry, intensity_range=intensity_range)
            for geometry in self._choose_decode_geometries()
        ]
        images_by_geometry = {
            geometry: read_decoded_rows(source, geometry, indices, len(indices)) for geometry in geometries
        }
        return ImagePair(*(images_by_geometry[geometry] for geometry in geometries))

    def _create_mixed_images(self) -> ImagePair | None:
        image_count = self.mixed_image_count
        if len(self.splits.train) >= image_count:
            return None
        student_images, teacher_images = (
            distill.create_mixed_images(splits.train.images, image_count, self.augment)
            for splits in (self.splits, self.teacher_splits)
        )
        student_images = data.take_rows(student_images, np.arange(image_count))
        return ImagePair(student_images, student_images if self.teacher_splits is self.splits else teacher_images)
