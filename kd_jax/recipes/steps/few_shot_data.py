"""Splitting a source into the disjoint training, validation and test classes of few-shot learning."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from kd_jax import data
from kd_jax.data.class_splits import split_classes
from kd_jax.data.duplicates import drop_leaked_indices
from kd_jax.errors import UserError, get_option
from kd_jax.recipes.settings import AugmentSettings, ImageSettings, SourceSettings
from kd_jax.recipes.steps import datasets

logger = logging.getLogger(__name__)

# The name that `split_classes` gives to the standard split of Omniglot.
OMNIGLOT_SPLIT = "vinyals"
# The name of a random class split. Any other is predefined.
_SAMPLED_SPLIT = "drawn"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FewShotDataSettings(SourceSettings, ImageSettings, AugmentSettings):
    """The `data` group of the `few_shot` recipe."""

    classes: tuple[str, ...]
    val_classes: tuple[str, ...]
    test_classes: tuple[str, ...]
    per_class: int
    rotations: str


def _sample_per_class(labels: np.ndarray, class_count: int, sample_count: int, seed: int) -> np.ndarray:
    """Returns the sorted indices of up to `sample_count` random examples of each class."""
    rng = np.random.default_rng(seed)
    indices_by_class = data.group_indices_by_class(labels, class_count)
    return np.sort(np.concatenate([rng.permutation(indices)[:sample_count] for indices in indices_by_class]))


def select_class_splits(settings: FewShotDataSettings, ways: int, seed: int) -> tuple[list[data.SplitIndices], str]:
    """Opens `settings.source` and splits its classes for `ways`-way evaluation, and logs them.

    Returns:
        The training, validation and test class splits, each with the images of its classes in `train`, at most
        `settings.per_class` of each if that is set; and the name of the class split.
    """
    source = datasets.open_source(settings)
    requested_classes = (settings.classes, settings.val_classes, settings.test_classes)
    split_name, class_splits = split_classes(source, requested_classes, ways, seed)
    if len(class_splits[0]) < 2:
        raise UserError(
            f"{source.name} has {len(source.classes)} classes, too few for 2 training classes and "
            f"config.ways={ways} test classes."
        )
    indices_by_class_split = []
    for split_title, classes in zip(("Training", "Validation", "Test"), class_splits):
        labels = data.remap_labels(source, classes)
        indices = np.flatnonzero(labels >= 0)
        if classes and settings.per_class:
            indices = _sample_per_class(labels, len(classes), settings.per_class, seed)
        if classes:
            image_counts = np.bincount(labels[indices], minlength=len(classes))
            logger.info(
                "%s: %s images; %s", split_title, f"{len(indices):,}", datasets.format_counts(classes, image_counts)
            )
        indices_by_class_split.append(data.SplitIndices(source, classes, indices, indices[:0], indices[:0]))
    return indices_by_class_split, split_name


def find_leaked_images(
    test: data.SplitIndices, train_indices: np.ndarray, upstream_hashes: np.ndarray, split_name: str
) -> tuple[data.SplitIndices, np.ndarray]:
    """Finds the images of the test classes that duplicate a training image, and logs a warning with their count.

    They are excluded from a random class split. A predefined split keeps them, so that its scores stay comparable.

    Args:
        test: The split indices of the test classes, whose images are in `test.train`.
        train_indices: The source indices of this run's training images.
        upstream_hashes: [N] hashes of the backbone's training images.
        split_name: The name of the class split.

    Returns:
        The split indices to evaluate on, and a boolean for each image that marks the duplicates.
    """
    hashes = data.compute_image_hashes(test.source)
    duplicate_indices = test.train[data.compute_duplicate_mask(test.source, test.train, train_indices, upstream_hashes)]
    evaluation_indices = drop_leaked_indices(
        test.train, hashes, hashes[duplicate_indices], "test", keep_all=split_name != _SAMPLED_SPLIT
    )
    return dataclasses.replace(test, train=evaluation_indices), np.isin(evaluation_indices, duplicate_indices)


def read_class_splits(
    indices_by_class_split: Sequence[data.SplitIndices], geometry: data.Geometry, rotations: str, split_name: str
) -> list[data.Dataset]:
    """Decodes the images of each class split, and optionally adds rotated classes.

    Args:
        indices_by_class_split: The result of `select_class_splits`.
        geometry: The size and channel count of the decoded images.
        rotations: "true" or "false", or "auto" to add rotated classes only to Omniglot's standard split.
        split_name: The name of the class split.

    Returns:
        One dataset per class split.
    """
    rotation_modes = {"auto": split_name == OMNIGLOT_SPLIT, "true": True, "false": False}
    has_rotations = get_option("config.data.rotations value", rotations.lower(), rotation_modes)
    splits = [split_indices.read(geometry).train for split_indices in indices_by_class_split]
    return list(map(data.add_rotated_classes, splits)) if has_rotations else splits
