"""Rotated copies of classes as additional classes, as is standard for Omniglot."""

import numpy as np

from kd_jax.data.dataset import Dataset
from kd_jax.data.lazy_array import LazyArray, concatenate_rows
from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint


def add_rotated_classes(dataset: Dataset) -> Dataset:
    """Returns a dataset of square images with each class also rotated by 90, 180 and 270 degrees, as new classes."""
    images, class_count = dataset.images, len(dataset.classes)
    if images.shape[1] != images.shape[2]:
        raise UserError(
            f"data.rotations requires square images, got {images.shape[1]}x{images.shape[2]}. Set data.size."
        )

    def rotate_images(quarter_turn_count: int) -> LazyArray:
        return LazyArray(
            lambda indices: np.rot90(images[indices], quarter_turn_count, (1, 2)),
            np.arange(len(images)),
            images.shape[1:],
            images.dtype,
            compute_fingerprint(images, quarter_turn_count),
        )

    return Dataset(
        concatenate_rows([rotate_images(quarter_turn_count) for quarter_turn_count in range(4)]),
        np.concatenate([dataset.labels + class_count * quarter_turn_count for quarter_turn_count in range(4)]),
        tuple(
            f"{class_name} at {90 * quarter_turn_count}°" if quarter_turn_count else class_name
            for quarter_turn_count in range(4)
            for class_name in dataset.classes
        ),
    )
