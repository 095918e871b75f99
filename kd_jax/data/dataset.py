"""Decoded images with their labels."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from kd_jax.data.lazy_array import ArrayOrLazy, take_rows
from kd_jax.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Decoded images with their labels. The constructor validates shapes, dtypes and the label range.

    Attributes:
        images: [N, H, W, C] uint8 images, with C equal to 1 or 3.
        labels: [N] integer indices into `classes`, or [N, num_classes] multi-hot labels.
        classes: The distinct class names.
    """

    images: ArrayOrLazy
    labels: np.ndarray
    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", np.asarray(self.labels))
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))
        self._validate_images()
        self._validate_labels()

    def _validate_images(self) -> None:
        shape = getattr(self.images, "shape", None)
        if shape is None or len(shape) != 4 or shape[3] not in (1, 3):
            description = type(self.images).__name__ if shape is None else f"shape {shape}"
            raise UserError(f"images must be an array of shape [N, H, W, 1] or [N, H, W, 3], got {description}.")
        if self.images.dtype != np.uint8:
            raise UserError(f"images must have dtype uint8 with values in [0, 255], got {self.images.dtype}.")

    def _validate_labels(self) -> None:
        labels, image_count, class_count = self.labels, len(self.images), len(self.classes)
        if duplicate_classes := [
            class_name
            for class_name, occurrence_count in collections.Counter(self.classes).items()
            if occurrence_count > 1
        ]:
            raise UserError(f"classes must be distinct, got {duplicate_classes[0]!r} more than once.")
        if labels.shape not in ((image_count,), (image_count, class_count)):
            raise UserError(
                f"labels must have shape ({image_count},) or ({image_count}, {class_count}) for {image_count} images "
                f"and {class_count} classes, got {labels.shape}."
            )
        if self.multi_label:
            if len(invalid_labels := labels[~np.isin(labels, (0, 1))]):
                raise UserError(f"Multi-hot labels must be 0 or 1, got {invalid_labels[0]}.")
        elif labels.dtype.kind not in "iu":
            raise UserError(f"labels must be integer class indices, got dtype {labels.dtype}.")
        elif len(invalid_indices := np.flatnonzero((labels < 0) | (labels >= class_count))):
            raise UserError(
                f"labels must be in [0, {class_count - 1}] for {class_count} classes, "
                f"got labels[{invalid_indices[0]}]={labels[invalid_indices[0]]}."
            )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    def take(self, indices: np.ndarray) -> Dataset:
        """Returns the dataset of the examples at `indices`."""
        return Dataset(take_rows(self.images, indices), self.labels[indices], self.classes)


class Splits(NamedTuple):
    """The training, validation and test datasets. `val` and `test` may be empty."""

    train: Dataset
    val: Dataset
    test: Dataset


def group_indices_by_class(labels: np.ndarray, num_classes: int) -> list[np.ndarray]:
    """Returns the ascending indices of each class's examples. [N] labels outside [0, num_classes) are skipped."""
    sorted_indices = np.argsort(labels, kind="stable")
    return np.split(sorted_indices, np.searchsorted(labels[sorted_indices], np.arange(num_classes + 1)))[1:-1]
